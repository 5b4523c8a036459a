import pytest

import trajframe as tj
from trajframe.jobs.suite.experiments import load_suite

pytestmark = pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")

LINES = """# two kinds of line
"python run_pg.py --gamma=0.9 --n_iter=2 --timesteps_per_batch=200 --env=Pendulum-v0 --outfile=$(>ran)/swing.h5"
trajframe train --env Nowhere-v0
trajframe train --env CartPole-v1 --algo ppo --no-anneal \\
    --iterations 2 --batch-steps 200 --seed 4
"""


def test_the_gist_has_72_experiments_that_all_map_to_todays_ids():
    plan = tj.run_suite("trpo-gae", dry_run=True)
    assert plan.height == 72
    assert plan.filter(env="Humanoid-v5")["steps"].item() == 250 * 50_000
    assert not plan["env"].str.contains("-ram").any()
    chosen = tj.run_suite("trpo-gae", only=["hopper", "Pong*"], seeds=2, n_iter=3, dry_run=True)
    assert chosen["run"].to_list() == ["Hopper-v0-s0", "Hopper-v0-s1", "Pong-ram-v0-s0", "Pong-ram-v0-s1"]


def test_a_suite_outlives_a_failure_skips_what_is_finished_and_uses_no_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "suite.txt").write_text(LINES)
    first = tj.run_suite("suite.txt", "runs", jobs=2)
    assert first["run", "status"].rows() == [
        ("swing-s0", "finished"),
        ("Nowhere-v0-s0", "failed"),
        ("CartPole-v1-s4", "finished"),
    ]
    assert "no environment named" in first["error"][1]
    swing = tj.runs("runs").filter(run="swing-s0").row(0, named=True)
    assert (swing["env"], swing["gamma"], swing["settings"]["critic_time"]) == ("Pendulum-v1", 0.9, True)
    assert tj.run_suite("suite.txt", "runs")["status"].to_list() == ["skipped", "failed", "skipped"]
    assert tj.run_suite("suite.txt", "runs", only="swing", n_iter=3)["status", "iterations"].rows() == [("finished", 3)]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "clean.txt").write_text(LINES)
    (tmp_path / "windows.txt").write_text(LINES, encoding=encoding, newline="\r\n")
    assert load_suite(tmp_path / "windows.txt") == load_suite(tmp_path / "clean.txt")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("echo hello", "expected"),
        ("python run_pg.py --env=A-v0 --gama=0.9", "Did you mean --gamma"),
        ("python run_pg.py --env=A-v0 --gamma=2", "gamma must be"),
        ("python run_pg.py --env=A-v0 --gamma=0.9 ; echo", "not an option"),
        ("python run_pg.py --env=os:A-v0", "cannot import"),
        ("python run_pg.py --gamma=0.9", "no --env"),
        ('"python run_pg.py --env=A-v0', "quotation"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "suite.txt").write_text(f"\n{line}\n")
    with pytest.raises(tj.TrajframeError, match=f"line 2: .*{message}"):
        load_suite(tmp_path / "suite.txt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--seeds", 10**9), "Give --seeds fewer"),
        (("--seeds", "0-999999999999"), "Give --seeds fewer"),
        (("--seeds", f"1,{2**63}"), "64 bits"),
        (("--n-iter", 2**62, "--batch-steps", 1000), "64 bits"),
        (("--n-iter", 0), "--n-iter must be"),
        (("--jobs", 10**6), "--jobs 1000000 is far too many"),
    ],
)
def test_absurd_sizes_are_refused(cli, options, message):
    assert message in cli("suite", "tuned", "--dry-run", *options, status=2).stderr


def test_in_python_a_mistake_names_keywords():
    with pytest.raises(tj.TrajframeError, match=r"only='none' matches no experiment\. dry_run=True lists"):
        tj.run_suite("tuned", only="none", dry_run=True)
