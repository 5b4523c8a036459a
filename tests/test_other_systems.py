"""What differs on Windows and macOS, simulated."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from tests.running import ROOT, wait_until
from trajframe.store import files
from trajframe.workers import interrupts, threads
from trajframe.workers.processes import Processes

WINDOWS = SimpleNamespace(platform="win32")


def test_a_pipe_in_cp1252_gets_greek_letters_by_name():
    def run(*arguments):
        command = [sys.executable, "-m", "trajframe", *arguments]
        return subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, cwd=ROOT)

    assert run("advantages", "--help").returncode == 0
    assert b"lambdagamma-\xe9-\\u65e5" in run("λγ-é-日").stderr


@pytest.mark.parametrize("address", ["s3://bucket/runs/a", "hf://datasets/lab/steps@v1/a", "https://host/a.csv"])
def test_an_address_survives_a_windows_path(address):
    assert str(files.user_path(PureWindowsPath(address))) == address


def test_workers_are_kept_from_ctrl_c_by_a_process_group(monkeypatch):
    flags, start = [], subprocess.Popen

    def on_windows(*arguments, creationflags=0, **others):
        flags.append(creationflags)
        return start(*arguments, **others)

    monkeypatch.setattr(interrupts, "sys", WINDOWS)
    monkeypatch.setattr(subprocess, "Popen", on_windows)
    Processes(1).close()
    assert flags == [0x200]


def test_a_worker_winds_up_where_terminate_would_kill_it(monkeypatch, tmp_path):
    def work(_):
        try:
            with interrupts.deferred_interrupts() as check:
                (tmp_path / "begun").touch()
                for _ in range(2000):
                    time.sleep(0.01)
                    check()
        except KeyboardInterrupt:
            return "wound up"

    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)
    with closing(Processes(1)) as pool, threads.on_new_thread(lambda: pool.call(work, [()])) as answers:
        wait_until((tmp_path / "begun").exists)
        pool.interrupt()
    assert answers.result() == ["wound up"]


def test_a_file_that_a_reader_has_open_is_replaced_once_it_is_closed(monkeypatch, tmp_path):
    refusals, replace = [PermissionError(13, "in use")] * 2, Path.replace

    def on_windows(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    monkeypatch.setattr(files, "sys", WINDOWS)
    monkeypatch.setattr(Path, "replace", on_windows)
    assert files.replace_file(tmp_path / "a", b"new").read_bytes() == b"new"


def test_accelerate_is_held_to_one_thread_on_each_of_ours(monkeypatch):
    own = threading.local()
    accelerate = SimpleNamespace(
        BLASGetThreading=lambda: getattr(own, "mode", 0), BLASSetThreading=lambda mode: setattr(own, "mode", mode)
    )
    monkeypatch.setattr(threads, "_accelerate", lambda: accelerate)
    with threads.one_blas_thread(), threads._pool.__wrapped__() as pool:
        assert accelerate.BLASGetThreading() == pool.submit(accelerate.BLASGetThreading).result() == 1
    assert accelerate.BLASGetThreading() == 0


@pytest.mark.slow
def test_every_module_imports_without_what_only_posix_has():
    program = """
import importlib, os, pkgutil, signal, sys
import altair, gymnasium, numba, polars, pyarrow.parquet, typer
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
sys.modules.update(dict.fromkeys(extras := ["torch", "stable_baselines3", "pettingzoo"]))
del signal.SIGHUP, signal.SIGKILL, signal.SIGUSR1, os.fork, os.register_at_fork, os.killpg
import trajframe
for module in pkgutil.walk_packages(trajframe.__path__, "trajframe."):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ImportError as error:
        assert error.name.partition(".")[0] in extras, error
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
