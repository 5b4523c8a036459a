import shlex

import pytest
import typer

import trajframe as tj
from trajframe.cli.app import app
from trajframe.jobs.suite.experiments import load_suite
from trajframe.jobs.suite.flags import combinations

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


@pytest.mark.slow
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


def loaded(tmp_path, flags):
    (tmp_path / "suite.txt").write_text(f"trajframe train {flags}")
    return load_suite(tmp_path / "suite.txt")


def test_a_line_names_the_entries_of_states_and_actions(tmp_path):
    (tmp_path / "suite.txt").write_text("trajframe train --env CartPole-v1 --state-names x,v,a,w --action-names l,r")
    options = load_suite(tmp_path / "suite.txt")[0].options
    assert (options["state_names"], options["action_names"]) == (["x", "v", "a", "w"], ["l", "r"])


def test_a_line_takes_every_flag_of_train():
    for option in typer.main.get_command(app).commands["train"].params:
        for flag in (*option.opts, *option.secondary_opts):
            (flags,) = combinations([flag] if option.is_flag else [flag, "1"])
            assert [each.keyword for each in flags] == [option.name.removeprefix("as_")]


def test_a_line_gives_train_what_the_command_would(tmp_path, cli, monkeypatch):
    flags = (
        "--steps 40k --batch-steps 1,024 --group 007 --tag a=1 --tag 'b=two words' --env-arg g=9.5 --hidden 8,8 "
        """--env-arg "map={'x': 1, 'y': [2, 3]}" --info x --info y --lane-column --no-tuned --workers 2 --lam=1e-1"""
    )
    passed = {}
    monkeypatch.setattr("trajframe.cli.train.train_and_report", lambda _, __, keywords, **___: passed.update(keywords))
    cli("train", *shlex.split(flags))
    (experiment,) = loaded(tmp_path, f"--env A-v0 --out elsewhere --json {flags}")
    assert experiment.options == passed
    assert (passed["n_steps"], passed["group"], experiment.name) == (40_000, "007", "A-v0-007")


def test_sweeps_multiply_and_name_their_runs_and_groups(tmp_path):
    sweep = loaded(tmp_path, "--env {A-v0,B-v0} --group 'my try' --seed {0,5} --algo {trpo,ppo} --env-arg g={[1,2],3}")
    assert len({(each.name, each.seed) for each in sweep}) == 16
    assert len({each.options["group"] for each in sweep}) == 4
    assert (sweep[-2].name, sweep[-2].env, sweep[-2].seed) == ("B-v0-my_try-algo_ppo-g_1_2", "B-v0", 5)
    assert sweep[-2].options == {"algo": "ppo", "env_args": {"g": [1, 2]}, "group": "my try algo_ppo g_1_2"}
    switched = loaded(tmp_path, "--env A-v0 --name a --anneal {true,false} --hidden {8,'8 8'}")
    assert [(each.name, each.options["anneal"]) for each in switched[1:3]] == [
        ("a-anneal_true-hidden8_8", True),
        ("a-anneal_false-hidden8", False),
    ]


@pytest.mark.slow
def test_a_sweep_trains_a_group_for_each_value_and_resumes(tmp_path):
    loaded(tmp_path, "--env Pendulum-v1 --steps 0.2k --lam {0,0.9} --group try --tag who=me --env-arg g=5")
    assert set(tj.run_suite(tmp_path / "suite.txt", tmp_path / "runs")["status"]) == {"finished"}
    runs = tj.runs(tmp_path / "runs").sort("lam")
    assert runs["group", "lam"].rows() == [("try lam0", 0), ("try lam0.9", 0.9)]
    assert set(tj.run_suite(tmp_path / "suite.txt", tmp_path / "runs")["status"]) == {"skipped"}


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
        ("trajframe train --env A-v0 --lam 0.9,0.95", "use braces"),
        ("trajframe train --env A-v0 --lam {0.9, 0.95}", "no spaces"),
        ("trajframe train --env A-v0 --lam {0.9,2}", "lam must be"),
        ("trajframe train --env A-v0 --lam {0.9,}", "empty or repeated"),
        ("trajframe train --env A-v0 --steps 40kk", "whole number"),
        ("trajframe train --env A-v0 --group", "needs a value"),
        ("trajframe train --env A-v0 --tag big", "KEY=VALUE"),
        ("trajframe train --env A-v0 --resume runs/a", "by itself"),
        ("trajframe train --env A-v0" + " --tag a={0,1,2,3,4,5,6,7,8,9}" * 6, "Sweep fewer"),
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
