import shutil

import polars as pl
import pytest

import trajframe as tj
from trajframe.store.metrics_log import append_metrics


def logged_run(out, name):
    run = tj.write(pl.DataFrame({"reward": [1.0], "done": [True]}), out, name=name)
    append_metrics(run, {"iteration": 0, "global_step": 1})
    return run


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("runs", ["linked", "nested", "plain", "renamed"]),
        ("runs/_old", ["old"]),
        ("runs/_old/old", ["old"]),
        ("runs/*", ["linked", "nested", "old", "plain", "renamed"]),
        ("runs/plain/*.parquet", ["plain"]),
    ],
)
def test_runs_and_metrics_find_the_same_runs(tmp_path, source, names):
    runs = tmp_path / "runs"
    for folder, name in {".": "plain", "a/b": "nested", "_old": "old", ".trash": "binned"}.items():
        logged_run(runs / folder, name)
    logged_run(runs, "renamed").rename(runs / "elsewhere")
    (runs / "link").symlink_to(logged_run(tmp_path, "linked"))
    for verb in (tj.runs, tj.metrics):
        assert sorted(verb(tmp_path / source)["run"]) == names


def test_a_run_with_no_steps_yet_has_metrics_wherever_runs_are_looked_for(tmp_path):
    for folder in ("runs/starting", "runs/_old/skipped", "outside/linked"):
        (tmp_path / folder).mkdir(parents=True)
        append_metrics(tmp_path / folder, {"iteration": 0})
    (tmp_path / "runs/link").symlink_to(tmp_path / "outside")
    assert sorted(tj.metrics(tmp_path / "runs")["run"]) == ["linked", "starting"]


def test_metrics_belong_to_the_folders_own_run_and_not_to_a_table_beside_it(tmp_path):
    run = logged_run(tmp_path, "own")
    for name in ("before", "some"):
        tj.read(run / "part-000000.parquet").with_columns(run=pl.lit(name)).write_parquet(run / f"{name}.parquet")
    assert tj.metrics(tmp_path)["run"].to_list() == ["own"]


@pytest.mark.parametrize("verb", [tj.runs, tj.metrics, tj.read])
def test_every_verb_refuses_two_runs_of_one_name(tmp_path, verb):
    shutil.copytree(logged_run(tmp_path, "twin"), tmp_path / "copy")
    with pytest.raises(tj.TrajframeError, match=r"two runs are named 'twin': one in .*copy.* and one in .*twin"):
        verb(tmp_path)
