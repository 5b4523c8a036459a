import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy.stats import trim_mean

import trajframe as tj
from tests.analysis.tables import counting, earning, store


def damage(path, column):
    """Overwrite one column's pages, and leave the rest of the file sound."""
    group = pq.read_metadata(path).row_group(0)
    chunk = next(c for c in map(group.column, range(group.num_columns)) if c.path_in_schema.startswith(column))
    with path.open("r+b") as file:
        file.seek(chunk.data_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)


def test_returns_are_of_complete_episodes_and_the_others_are_counted():
    steps = counting([9, 1, 2, 3, 10, 50], endings=["terminated"] * 4 + ["truncated", "unfinished"])[1:]
    assert tj.describe(steps).row(0, named=True) == {
        **{"run": "a", "env": None, "steps": 74, "episodes": 6},
        **{"terminated": 4, "truncated": 1, "unfinished": 1, "incomplete": 2, "mean_length": 4},
        **{"mean_return": 4, "std_return": approx(np.std([1, 2, 3, 10], ddof=1)), "min_return": 1},
        **{"iqm_return": trim_mean([1, 2, 3, 10], 0.25), "max_return": 10, "last_100_return": 4},
    }


def test_the_last_hundred_are_those_that_ended_last():
    steps = earning(range(150))
    assert tj.describe(steps.drop("global_step").reverse())["last_100_return"].item() == 99.5
    assert tj.describe(steps.with_columns(pl.col("global_step").reverse()))["last_100_return"].item() == 49.5


def test_the_last_hundred_of_a_collected_run_are_not_its_longest(tmp_path):
    tj.collect("CartPole-v1", n_steps=20_000, out=tmp_path, workers=1)
    summary = tj.describe(tmp_path)
    ended_last = tj.episodes(tj.read(tmp_path)).top_k(100, by="global_step")["episode_return"].mean()
    assert summary["last_100_return"].item() == approx(summary["mean_return"].item())
    assert ended_last > summary["mean_return"].item()
    for table in (tj.scan(tmp_path), tj.read(tmp_path).reverse()):
        assert_frame_equal(tj.describe(table), summary)


def test_a_source_and_its_table_agree_and_a_run_without_rows_is_listed(tmp_path):
    store(counting([2, 3]), tmp_path, "a", env="A-v0")
    store(counting([4]), tmp_path, "b", env="B-v0")
    assert_frame_equal(tj.describe(tmp_path), tj.describe(tj.scan(tmp_path)))
    assert_frame_equal(tj.describe(tmp_path, env="B-v0"), tj.describe(tj.read(tmp_path), run="b"))
    store(counting([4]).clear(), tmp_path, "c")
    assert tj.describe(tmp_path).select("run", "steps", "mean_return").row(2) == ("c", 0, None)
    assert tj.describe(counting([4]).clear()).shape == (0, 15)


def test_the_bare_columns_are_enough():
    steps = pl.DataFrame({"reward": [1, 2, 3, 4], "done": [1, 1, 0, 1]})
    assert tj.describe(steps).select("episodes", "max_return").row(0) == (3, 7)


def test_states_are_never_read_and_a_damaged_file_is_named(tmp_path):
    part = store(counting([200, 300]), tmp_path, "a") / "part-000000.parquet"
    damage(part, "state")
    assert tj.describe(tmp_path)["mean_return"].item() == 250
    assert tj.episodes(tj.scan(tmp_path)).collect().height == 2
    damage(part, "reward")
    with pytest.raises(tj.TrajframeError, match="part-000000"):
        tj.describe(tmp_path)
