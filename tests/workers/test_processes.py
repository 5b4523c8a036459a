import signal
import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import COUNTER, assert_sound, background, is_gone, wait_until
from tests.toy_envs import Counter
from trajframe.envs.task import find_task
from trajframe.rollout.driver import _workers_pay
from trajframe.workers.pool import map_items
from trajframe.workers.processes import Processes


@pytest.mark.slow
@pytest.mark.parametrize(("env", "options"), [("CartPole-v1", {"block_lanes": 2}), ("Pendulum-v1", {})])
def test_one_or_two_workers_collect_the_same_rows(tmp_path, env, options):
    collect = partial(tj.collect, env, n_steps=2000, lanes=6, name="a", **options)
    alone = collect(workers=1)
    alone.select(tj.gae(0.9, 0.9))  # a fork after polars has run would hang
    assert_frame_equal(collect(workers=2), alone, check_exact=True)
    assert_sound(written := collect(workers=2, shared_disk=True, out=tmp_path).collect())
    assert_frame_equal(written.drop("episode").sort("global_step"), alone.drop("episode").sort("global_step"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"reuse": 1, "data_parallel": True}, {"algo": "ppo", "data_parallel": True}], ids=str
)
def test_one_or_two_workers_train_the_same_weights(tmp_path, options):
    train = partial(tj.train, "Pendulum-v1", n_iterations=3, batch_steps=512, out=tmp_path, **options)
    assert tj.Policy.load(train(workers=1)).digest() == tj.Policy.load(train(workers=2)).digest()


@pytest.mark.slow
def test_a_data_parallel_step_equals_the_single_process_step(tmp_path):
    train = partial(tj.train, "Pendulum-v1", n_iterations=1, batch_steps=3000, lanes=12, out=tmp_path)
    single, parallel = tj.Policy.load(train(workers=1)), tj.Policy.load(train(workers=2, data_parallel=True))
    assert parallel.parameters == pytest.approx(single.parameters, abs=2e-5)
    assert np.abs(single.log_std - np.log(0.5)).max() > 1e-3


def test_a_worker_whose_parameters_differ_stops_the_run(tmp_path):
    class Meddling(Counter):
        def step(self, action):
            frame = sys._getframe()
            while "actor" not in frame.f_locals:
                frame = frame.f_back
            frame.f_locals["actor"].policy.policy.network.parameters[0] += 1e-3
            return super().step(action)

    with pytest.raises(tj.TrajframeError, match="other parameters than the driver"):
        tj.train(Meddling, n_steps=500, max_episode_steps=9, workers=2, out=tmp_path)


@pytest.mark.parametrize("shared_disk", [False, True])
@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_collect_stays_exact(tmp_path, shared_disk):
    make = partial(Counter, length=7, at={30: "die"}, once=tmp_path / "died")
    with pytest.warns(tj.TrajframeWarning, match="died"):
        steps = tj.collect(
            make, n_episodes=40, lanes=4, workers=2, max_episode_steps=9, shared_disk=shared_disk, out=tmp_path / "runs"
        ).collect()
    assert_sound(steps)
    assert steps["state"].to_list() == [[step] for step in range(7)] * 40


@pytest.mark.slow
def test_training_outlives_a_killed_worker(tmp_path):
    make = partial(Counter, length=7, at={100: "die"}, once=tmp_path / "died")
    with pytest.warns(tj.TrajframeWarning, match="died"):
        run = tj.train(
            make,
            n_iterations=4,
            batch_steps=256,
            lanes=4,
            workers=2,
            data_parallel=True,
            max_episode_steps=9,
            out=tmp_path / "runs",
        )
    assert_sound(steps := tj.read(run))
    assert steps.select(
        (pl.col("state").arr.first() == pl.col("step")).all() & (pl.col("done") == (pl.col("step") == 6)).all()
    ).item()
    assert tj.metrics(run)["outcome"].to_list() == ["accepted", "worker lost", "accepted", "accepted"]


@pytest.mark.parametrize(
    ("mishap", "message"), [("raise", r"(?s)ZeroDivisionError.*in suffer"), ("die", "died 3 times")]
)
@pytest.mark.filterwarnings("ignore:worker . died")
@pytest.mark.slow
def test_a_failure_that_repeats_is_not_retried_for_ever(mishap, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.collect(partial(Counter, at={2: mishap}), "random", n_episodes=4, workers=2, max_episode_steps=9)


def test_map_items_tries_a_lost_item_again(tmp_path):
    def square(number):
        Counter(once=tmp_path / "died").suffer("die")
        return number * number

    with closing(Processes(2)) as pool:
        assert sorted(map_items(pool, square, range(5))) == [0, 1, 4, 9, 16]


def test_workers_start_by_default_only_for_a_long_slow_job():
    slow = find_task(partial(Counter, pause=0.002), max_episode_steps=9)
    assert _workers_pay(slow, 100_000)
    assert not _workers_pay(slow, 10)
    assert not _workers_pay(find_task("CartPole-v1"), 10**9)


SCRIPT = """
import os, gymnasium as gym, trajframe as tj
print("started")

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None): return 0, {}
    def step(self, action):
        print("noise")
        return 1, 1.0, True, False, {"pid": os.getpid()}

gym.register("Mine-v0", "__main__:Mine", max_episode_steps=5)
pids = set(tj.collect("Mine-v0", n_episodes=4, workers=2, info=["pid"])["pid"])
print(len(pids - {os.getpid()}))
"""


def test_a_script_with_no_main_guard_can_use_its_own_environment(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["started", "2"], result.stderr


@pytest.mark.slow
def test_so_can_a_notebook(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SCRIPT)])
    nbclient.execute(notebook, cwd=tmp_path)
    printed = "".join(output.text for output in notebook.cells[0].outputs if output.get("name") == "stdout")
    assert printed.split() == ["started", "2"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.slow
def test_a_stopped_driver_leaves_readable_files_and_no_orphans(tmp_path, stop):
    options = ("--env-arg", "pause=0.01", "--steps", "1e8", "--workers", 2)
    with background("collect", "--env", COUNTER, *options, "--out", tmp_path) as driver:
        wait_until(lambda: list(tmp_path.glob("*/*.parquet")))
        workers = driver.children(recursive=True)
        assert len(workers) == 2
        driver.send_signal(stop)
        wait_until(lambda: all(map(is_gone, [driver, *workers])), 20)
    assert_sound(tj.read(tmp_path))
