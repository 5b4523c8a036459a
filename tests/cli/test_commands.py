import inspect
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
import typer
from typer.main import get_command

import trajframe as tj
from tests.running import COUNTER, WITH_TOY_ENVS, assert_sound, background, run_in_this_process, wait_until
from trajframe.cli.app import COMMANDS, app
from trajframe.cli.options import count


def test_the_import_and_the_help_load_no_heavy_library():
    code = """
import sys, trajframe
from trajframe.cli.app import app
app(["train", "--help"], standalone_mode=False)
print({"numpy", "polars", "pyarrow", "numba", "gymnasium", "altair"} & set(sys.modules))
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--max-kl" in printed
    assert printed.endswith("set()\n")


def test_a_command_loads_no_other_and_runs_with_the_garbage_collector_on(tmp_path):
    code = """
import gc, sys
from trajframe.cli.app import COMMANDS, app
app(["collect", "--env", "CartPole-v1", "--episodes", "1", "--out", sys.argv[1]], standalone_mode=False)
print([name for name in COMMANDS if f"trajframe.cli.{name}" in sys.modules], "polars" in sys.modules, gc.isenabled())
"""
    printed = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True).stdout
    assert printed.endswith("['collect'] False True\n")


def test_every_public_name_resolves_to_its_object():
    for name in tj.__all__:
        assert getattr(tj, name).__name__.rpartition(".")[2] == name


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_options_are_its_functions_keywords_and_their_help_has_its_defaults(name):
    function = {"advantages": tj.recompute, "plot": tj.plot.save, "suite": tj.run_suite}.get(name) or getattr(tj, name)
    keywords = inspect.signature(function).parameters
    for option in get_command(app).commands[name].params:
        # An eager one prints and exits, and `describe --columns` calls another function.
        if option.required or option.is_eager or option.name in ("as_json", "by_entry"):
            continue
        default = keywords[option.name].default
        assert option.default is None
        if default is not None and default is not False and default != ():
            shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
            assert f"Default: {shown}." in option.help


@pytest.mark.parametrize(
    "arguments",
    [
        ("describe", "odd.csv"),
        ("describe", "odd.csv", "--run", "absent"),
        ("describe", "header.csv"),
        ("check", "odd.csv"),
        ("suite", "suite.txt", "--dry-run"),
        ("convert", "plain.csv", "--out", "\x1b[2Jruns"),
    ],
    ids=lambda arguments: "-".join(arguments[:2]),
)
def test_no_control_code_reaches_the_terminal(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "odd.csv").write_text("run,obs,action,reward,done\n\x1b[2Jx,1,0,inf,1\n")
    (tmp_path / "header.csv").write_text("\x1b[2Jx,b\n1,2\n")
    (tmp_path / "plain.csv").write_text("obs,action,reward,done\n1,0,1,1\n")
    (tmp_path / "suite.txt").write_text("trajframe train --env '\x1b[2Jx' --name odd\n")
    result = run_in_this_process(arguments)
    assert "[2J" in result.stdout + result.stderr
    assert "\x1b" not in result.stdout + result.stderr


def test_json_is_one_document_that_tells_the_truth(cli, tmp_path):
    trained = json.loads(cli("train", "--env", "CartPole-v1", "--steps", "4k", "--out", "runs", "--json").stdout)
    assert trained["steps"] == tj.read(tmp_path / trained["path"]).height
    evaluated = json.loads(cli("evaluate", trained["path"], "--episodes", 3, "--json").stdout)
    assert evaluated == tj.evaluate(tmp_path / trained["path"], n_episodes=3)
    options = ("--policy", trained["path"], "--episodes", 5, "--tag", "note=a=b", "--out", "runs", "--json")
    collected = json.loads(cli("collect", "--env", "CartPole-v1", *options).stdout)
    assert collected["mean_return"] == pytest.approx(tj.read(tmp_path / collected["path"])["reward"].sum() / 5)
    assert tj.runs(tmp_path / collected["path"])["tags"][0] == {"note": "a=b"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("collect", "--env", "Cartpole-v1", "--out", "runs"), "Did you mean 'CartPole-v1'?"),
        (("train", "--env", "CartPole-v1", "--out", "runs", "--gamma", "nan"), "gamma must be"),
        (("collect", "--env", COUNTER, "--env-arg", "at={1:'raise'}", "--out", "runs"), "the simulator diverged"),
        (("collect", "--env", "CartPole-v1", "--out", "runs", "--tag", "a"), "--tag takes KEY=VALUE"),
        (("collect", "--env", "CartPole-v1", "--out", "runs", "--address", "a"), "Add --backend ray."),
        (("train", "--env", "CartPole-v1", "--out", "runs", "--steps", "0"), "--steps must be"),
        (("evaluate", "."), "no trained policy"),
    ],
)
def test_a_mistake_gets_status_2_and_a_message(cli, arguments, message):
    result = cli(*arguments, status=2)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_real_process_ends_as_the_fixture_says(cli):
    arguments = ("collect", "--env", "CartPole-v1", "--out", "runs", "--backend", "threads")
    real, here = cli(*arguments, status=2, env=WITH_TOY_ENVS), cli(*arguments, status=2)
    assert (real.stdout, real.stderr) == (here.stdout, here.stderr)


def test_counts_are_read_as_people_type_them():
    assert [count(text) for text in ("1500000", "1_500_000", "1,500,000", "1.5e6", "1500k", "1.5M")] == [1_500_000] * 6
    for text in ("1,5", "1.5", "nan", "inf", "", "many"):
        with pytest.raises(typer.BadParameter):
            count(text)


def test_closing_the_terminal_stores_what_was_collected(tmp_path):
    terminal, device = pty.openpty()
    with background(
        "collect", "--env", "CartPole-v1", "--steps", "1e9", "--lanes", 2, "--out", tmp_path, stderr=device
    ) as process:
        os.close(device)
        wait_until(lambda: b"episodes" in os.read(terminal, 2**16))
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 128 + signal.SIGHUP
    assert tj.runs(tmp_path)["status"].to_list() == ["interrupted"]
    assert_sound(tj.read(tmp_path))


@pytest.mark.slow
def test_collectors_that_share_a_folder_each_leave_a_readable_run_however_they_are_stopped(tmp_path):
    command = ("collect", "--env", "CartPole-v1", "--steps", "1e9", "--lanes", 2, "--out", tmp_path)
    with background(*command) as first, background(*command) as second, background(*command) as third:
        wait_until(lambda: len(list(tmp_path.glob("*/part-000000.parquet"))) == 3)
        for process, number in ((first, signal.SIGINT), (second, signal.SIGTERM), (third, signal.SIGKILL)):
            process.send_signal(number)
        assert [process.wait(60) for process in (first, second, third)] == [130, 143, -9]
        assert "What was collected is in" in first.stderr.read()
    runs = tj.runs(tmp_path)
    assert sorted(runs["status"]) == ["interrupted", "interrupted", "unfinished"]
    assert_sound(tj.read(tmp_path))
    for run in runs.filter(status="interrupted")["run"]:
        clock = tj.read(tmp_path, run=run)["global_step"]
        assert clock.max() + 1 == len(clock)


def test_train_says_which_tuned_settings_it_applies(cli):
    command = ("train", "--env", "Pendulum-v1", "--steps", 64, "--out", "runs")
    assert "tuned settings for Pendulum-v1: --gamma 0.95, --anneal. " in cli(*command).stderr
    assert "tuned settings for Pendulum-v1: --anneal. " in cli(*command, "--gamma", 0.9).stderr
    assert "tuned" not in cli(*command, "--no-tuned").stderr
