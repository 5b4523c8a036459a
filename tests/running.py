"""Starting the real command in the background, and judging the runs that it leaves."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import psutil

ROOT = Path(__file__).parent.parent
WITH_TOY_ENVS = os.environ | {"PYTHONPATH": str(ROOT)}
COUNTER = "tests.toy_envs:Counter-v0"


@contextmanager
def background(*arguments, launcher=()):
    command = [*launcher, sys.executable, "-m", "trajframe", *map(str, arguments)]
    process = psutil.Popen(command, env=WITH_TOY_ENVS, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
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
