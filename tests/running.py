"""Running the command, here or in the background, and judging the runs that it leaves."""

import io
import os
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import polars as pl
import psutil
import pytest

from trajframe.cli import app
from trajframe.errors import use_flags

ROOT = Path(__file__).parent.parent
WITH_TOY_ENVS = os.environ | {"PYTHONPATH": str(ROOT)}
COUNTER = "tests.toy_envs:Counter-v0"


def run_in_this_process(arguments):
    """What the command would give in a process of its own, which saves two seconds. This one is left as it was."""
    with (
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        patch.object(sys, "path", sys.path[:]),
        patch.dict(os.environ),
        warnings.catch_warnings(),
    ):
        warnings.resetwarnings()
        for hidden in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", hidden)
        warnings.showwarning = lambda *warning: sys.stderr.write(warnings.formatwarning(*warning[:4]))
        try:
            with pytest.raises(SystemExit) as ended:
                app.run(arguments)
        finally:
            use_flags({})
    return subprocess.CompletedProcess(arguments, ended.value.code or 0, stdout.getvalue(), stderr.getvalue())


@contextmanager
def background(*arguments, launcher=(), stderr=subprocess.PIPE):
    command = [*launcher, sys.executable, "-m", "trajframe", *map(str, arguments)]
    process = psutil.Popen(command, env=WITH_TOY_ENVS, stdout=subprocess.PIPE, stderr=stderr, text=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()
        process.communicate()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_sound(steps):
    """No repeated key or clock reading, no hole, nothing after `done`, and a final state where an episode stops."""
    assert steps.height
    assert not steps.select("run", "episode", "step").is_duplicated().any()
    assert not steps.select("run", "global_step").is_duplicated().any()
    episodes = steps.group_by("run", "episode").agg(
        in_order=(pl.col("step") == pl.int_range(pl.len())).all(),
        ends_last=~pl.col("done").shift(1, fill_value=False).any(),
        has_final=pl.col("final_state").last().is_not_null(),
    )
    assert episodes.select(pl.all_horizontal("in_order", "ends_last", "has_final").all()).item()
