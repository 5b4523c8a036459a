"""A fault at each hand-over from a taken step to a published file, held against the steps that were really taken."""

import errno
import itertools
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import trajframe as tj
from tests.running import wait_until
from trajframe.record import recording
from trajframe.store import sink, writer
from trajframe.store.remote import RemoteError
from trajframe.table import assembler
from trajframe.table.batch import StepBatch

pytestmark = pytest.mark.filterwarnings("ignore::trajframe.TrajframeWarning", "ignore::trajframe.TrajframeNote")
LENGTH, STEPS, FAULT_AT = 7, 240, 101
FULL_DISK, FAILED_UPLOAD = OSError(errno.ENOSPC, "full"), RemoteError("the server does not answer.")


class Taken(NamedTuple):
    episode: int
    step: int


class World:
    """The log of the steps that its environments took. Step number `FAULT_AT` meets `fault` once it is taken."""

    def __init__(self, fault=None):
        self.taken, self.episodes, self.fault = [], itertools.count(), fault


class Walk(gym.Env):
    """The state is the episode and the step, and the reward is the step's place in the world's log."""

    observation_space, action_space = spaces.Box(0, 1e6, (2,), np.float32), spaces.Discrete(2)

    def __init__(self, world):
        self.world = world

    def reset(self, *, seed=None, options=None):
        self.at = Taken(next(self.world.episodes), 0)
        self.misfits = False
        return self.observe(), {}

    def observe(self):
        return np.zeros(3, np.float32) if self.misfits else np.array(self.at, np.float32)

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(len(self.world.taken))
        self.world.taken.append(self.at)
        self.at = Taken(self.at.episode, self.at.step + 1)
        fault = self.world.fault if reward == FAULT_AT else None
        if isinstance(fault, type):
            raise fault
        self.misfits = fault == "misfit"
        return self.observe(), reward, self.at.step >= LENGTH, False, {}


class Walkers:
    metadata, possible_agents, render_mode = {"name": "walkers"}, ("a", "b"), None

    def __init__(self, world):
        self.walks = {agent: Walk(world) for agent in self.possible_agents}

    def observation_space(self, agent):
        return Walk.observation_space

    def action_space(self, agent):
        return Walk.action_space


class WalkTogether(Walkers, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.agents = list(self.walks)
        return {agent: walk.reset()[0] for agent, walk in self.walks.items()}, {}

    def step(self, actions):
        results = [self.walks[agent].step(actions[agent]) for agent in self.agents]
        result = tuple(dict(zip(self.agents, column, strict=True)) for column in zip(*results, strict=True))
        self.agents = [] if any(result[2].values()) else self.agents
        return result


class WalkInTurn(Walkers, AECEnv):
    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.walks), "a"
        for walk in self.walks.values():
            walk.reset()
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.walks[agent].observe()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self.agents.remove(agent)
        else:
            _, self._cumulative_rewards[agent], self.terminations[agent], *_ = self.walks[agent].step(action)
        self.agent_selection = next((other for other in self.agents if other != agent), agent)


def step_single(env):
    if env.unwrapped.at.step >= LENGTH:
        env.reset()
    env.step(0)


def step_together(env):
    if not env.unwrapped.agents:
        env.reset()
    env.step({"a": 0, "b": 0})


def step_in_turn(env):
    if not env.unwrapped.agents:
        env.reset()
    env.step(None if env.last()[2] else 0)


class Walks:
    """Two walks that reset in the same step, as a loop of chunks steps them."""

    def __init__(self, world):
        self.walks = [Walk(world), Walk(world)]
        for walk in self.walks:
            walk.reset()

    def chunk(self, ticks=4):
        rows = []
        for walk in self.walks * ticks:
            state = np.array(walk.at, np.float32)
            next_state, reward, terminated, *_ = walk.step(0)
            rows.append((state, 0, next_state, reward, terminated))
            if terminated:
                walk.reset()
        names = ("state", "action", "next_state", "reward", "terminated")
        columns = map(np.array, zip(*rows, strict=True))
        return {name: x.reshape(ticks, 2, *x.shape[1:]) for name, x in zip(names, columns, strict=True)}


RECORDERS = {
    "single": (Walk, step_single),
    "vector": (lambda world: gym.vector.SyncVectorEnv([partial(Walk, world)] * 2), lambda env: env.step([0, 0])),
    "parallel": (WalkTogether, step_together),
    "turns": (WalkInTurn, step_in_turn),
}
KINDS = [*RECORDERS, "writer", "collect", "train", pytest.param("sb3", marks=pytest.mark.slow)]


def run(kind, world, out):
    """Take at least `STEPS` steps in `world`."""
    if kind in RECORDERS:
        make, step = RECORDERS[kind]
        with tj.Recorder(make(world), out) as env:
            env.reset()
            while len(world.taken) < STEPS:
                step(env)
    elif kind == "writer":
        with tj.Writer(out) as chunks:
            walks = Walks(world)
            while len(world.taken) < STEPS:
                chunks.add(walks.chunk(ticks=1 if world.fault else 8))
    elif kind == "sb3":
        from stable_baselines3 import DQN

        model = DQN("MlpPolicy", Walk(world), learning_starts=STEPS, buffer_size=STEPS)
        model.learn(STEPS, callback=tj.SB3Recorder(out))
    else:
        options = {"n_steps": STEPS, "out": out, "lanes": 2, "workers": 1, "max_episode_steps": 99}
        (tj.collect if kind == "collect" else partial(tj.train, batch_steps=80))(lambda: Walk(world), **options)


def missing_steps(world, out):
    """The places in the log that are not stored. Each stored row must be a step that was taken, in its own place."""
    steps = tj.read(out)
    places = [int(reward) for reward in steps["reward"]]
    assert len(set(places)) == len(places) == steps["global_step"].n_unique()
    assert [Taken(*state) for state in steps["state"].to_list()] == [world.taken[place] for place in places]
    complete = dict(tj.episodes(steps).select("episode", "complete").rows())
    for (number,), rows in steps.group_by("episode"):
        episode, first = rows["state"][0]
        assert rows["state"].to_list() == [[episode, first + later] for later in range(len(rows))]
        assert rows["step"][0] == 1 or rows["step"][0] == first == 0
        assert not complete[number] or (first == 0 and len(rows) >= LENGTH)
    return sorted(set(range(len(world.taken))) - set(places))


def status(out):
    return tj.runs(out)["status"].item()


def fail(monkeypatch, owner, name, error, when):
    """Make `owner.name` raise `error` on the calls for which `when(number, *arguments)` holds."""
    real, calls = getattr(owner, name), itertools.count()

    def failing(*arguments, **keywords):
        if when(next(calls), *arguments):
            with writer.writing("the run"):
                raise error
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path_factory):
    """So that a short run has several batches and files."""
    monkeypatch.setattr(recording, "BATCH_BYTES", 2000)
    monkeypatch.setattr(writer, "FILE_SECONDS", 0)
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0)
    monkeypatch.setattr(sink, "RETRY_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("spare")))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt, "misfit"])
def test_a_fault_in_the_environment_loses_only_the_step_in_hand(tmp_path, kind, fault):
    world = World(fault)
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt, ValueError, tj.TrajframeError)):
        run(kind, world, tmp_path)
    assert set(missing_steps(world, tmp_path)) <= {FAULT_AT - 1, FAULT_AT, FAULT_AT + 1}
    assert status(tmp_path) == ("interrupted" if fault is KeyboardInterrupt else "failed")


@pytest.mark.parametrize("kind", RECORDERS)
@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_a_loop_that_goes_on_after_a_fault_has_no_episode_with_a_hidden_gap(tmp_path, kind, fault):
    world, (make, step) = World(fault), RECORDERS[kind]
    with pytest.warns(tj.TrajframeWarning, match="moved unseen"), tj.Recorder(make(world), tmp_path) as env:
        env.reset()
        while len(world.taken) < STEPS:
            with suppress(fault):
                step(env)
    missing = missing_steps(world, tmp_path)
    assert FAULT_AT in missing and set(missing) <= set(range(FAULT_AT - 1, FAULT_AT + 4))
    assert status(tmp_path) == ("interrupted" if fault is KeyboardInterrupt else "failed")


def test_an_action_that_the_environment_refuses_leaves_its_episode_whole(tmp_path):
    with tj.Recorder(Walk(world := World()), tmp_path) as env:
        env.reset()
        for _ in range(LENGTH):
            with pytest.raises(AssertionError):
                env.step(5)
            env.step(0)
    assert missing_steps(world, tmp_path) == [] and status(tmp_path) == "finished"
    assert tj.episodes(tj.read(tmp_path))["complete"].to_list() == [True]


def interrupted(call, moment):
    """Raise Ctrl-C at the `moment`th place in trajframe where Python looks for signals. Returns whether it came."""
    moments = itertools.count()

    def watch(frame, event, _):
        is_ours = frame.f_globals["__name__"].startswith("trajframe.")
        if event in ("call", "c_return") and is_ours and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("kind", RECORDERS)
@pytest.mark.parametrize("resets", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C in a generator's clean-up
def test_ctrl_c_anywhere_in_a_recorder_loses_at_most_the_steps_beside_it(tmp_path, monkeypatch, kind, resets):
    monkeypatch.setattr(recording, "BATCH_BYTES", 0)
    monkeypatch.setattr(writer, "FILE_SECONDS", 60)
    world, (make, step), at_risk = World(), RECORDERS[kind], set()
    with tj.Recorder(make(world), tmp_path) as env:
        env.reset()
        for moment in range(130):
            before = len(world.taken)
            if interrupted(partial(step, env), moment):
                if resets or not getattr(env, "_is_started", True):
                    env.reset()
                else:
                    step(env)
                # A turn-based game tells a step's reward on the agent's next turn, which may be the one interrupted.
                at_risk.update(range(before - 2 * (kind == "turns"), len(world.taken)))
            step(env)
            step(env)
    assert set(missing_steps(world, tmp_path)) <= at_risk


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_writer_loses_at_most_the_chunk_in_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_SECONDS", 60)
    world, at_risk = World(), set()
    with tj.Writer(tmp_path) as chunks:
        walks = Walks(world)
        chunks.add(walks.chunk())
        for moment in itertools.count(2):  # the first two are on the way in, as if add had not been called
            before = len(world.taken)
            if not interrupted(partial(chunks.add, walks.chunk(ticks=1)), moment):
                break
            at_risk.update(range(before, len(world.taken)))
            chunks.add(walks.chunk(ticks=2))
    assert set() < set(missing_steps(world, tmp_path)) <= at_risk and status(tmp_path) == "interrupted"


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_refused_chunk_splits_the_episodes_only_if_it_is_skipped(tmp_path, is_mended):
    walks = Walks(world := World())
    with tj.Writer(tmp_path) as chunks:
        chunks.add(walks.chunk())
        chunk = walks.chunk(ticks=1)
        with pytest.raises(tj.TrajframeError, match="reward has shape"):
            chunks.add(chunk | {"reward": chunk["reward"].T})
        if is_mended:
            chunks.add(chunk)
        chunks.add(walks.chunk(ticks=2))
    assert missing_steps(world, tmp_path) == ([] if is_mended else [8, 9])
    assert tj.episodes(tj.read(tmp_path))["complete"].to_list() == ([True] * 2 if is_mended else [False] * 4)
    assert status(tmp_path) == ("finished" if is_mended else "failed")


@pytest.mark.parametrize("kind", [*RECORDERS, "writer"])
def test_ctrl_c_while_closing_waits_for_the_steps(tmp_path, monkeypatch, kind):
    fail(monkeypatch, sink.Sink, "close", KeyboardInterrupt, lambda call, *_: call == 0)
    with pytest.raises(KeyboardInterrupt):
        run(kind, world := World(), tmp_path)
    assert missing_steps(world, tmp_path) == []


@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_while_waiting_for_the_sink_loses_nothing(tmp_path, monkeypatch, kind):
    fail(monkeypatch, sink.Sink, "check", KeyboardInterrupt, lambda call, *_: call == 1)
    with pytest.raises(KeyboardInterrupt):
        run(kind, world := World(), tmp_path)
    assert missing_steps(world, tmp_path) == [] and status(tmp_path) == "interrupted"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stage", [(StepBatch, "to_arrow"), (assembler.Assembler, "add")], ids=["convert", "assemble"])
def test_a_batch_that_is_lost_is_counted_and_splits_its_episodes(tmp_path, monkeypatch, kind, stage):
    fail(monkeypatch, *stage, MemoryError, lambda call, *_: call == 1)
    with pytest.raises(tj.TrajframeError, match="MemoryError") as caught:
        run(kind, world := World(), tmp_path)
    assert f"lost {len(missing_steps(world, tmp_path))} steps" in str(caught.value)
    assert status(tmp_path) == "failed"


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_cannot_be_gathered_once_stay_held(tmp_path, monkeypatch, kind):
    fail(monkeypatch, assembler, "_take", MemoryError, lambda call, *_: call == 3)
    with pytest.raises(MemoryError):
        run(kind, world := World(), tmp_path)
    assert missing_steps(world, tmp_path) == [] and status(tmp_path) == "failed"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("error", "calls"), [(FULL_DISK, [1]), (FAILED_UPLOAD, [0, 1, 2])], ids=["disk", "upload"])
def test_a_file_that_fails_for_a_while_is_tried_again(tmp_path, monkeypatch, kind, error, calls):
    fail(monkeypatch, writer, "write_part", error, lambda call, *_: call in calls)
    with pytest.warns(tj.TrajframeWarning, match="tried again"):
        run(kind, world := World(), tmp_path)
    assert len(world.taken) >= STEPS and missing_steps(world, tmp_path) == [] and status(tmp_path) == "finished"


@pytest.mark.parametrize("kind", KINDS)
def test_a_disk_that_stays_full_gives_the_number_of_steps_lost(tmp_path, monkeypatch, kind):
    fail(monkeypatch, writer, "write_part", FULL_DISK, lambda call, *_: call > 0)
    with pytest.raises(tj.TrajframeError, match="No space left") as caught:
        run(kind, world := World(), tmp_path)
    assert f"lost {len(missing_steps(world, tmp_path))} steps" in str(caught.value)
    assert status(tmp_path) == "unfinished" and not list(Path(tempfile.gettempdir()).glob("trajframe-unsent-*"))


@pytest.mark.parametrize("kind", KINDS)
def test_uploads_that_keep_failing_leave_the_rest_in_a_local_folder(tmp_path, monkeypatch, kind):
    fail(monkeypatch, writer, "write_part", FAILED_UPLOAD, lambda call, path, *_: call and tmp_path in path.parents)
    with pytest.raises(tj.TrajframeError, match="does not answer") as caught:
        run(kind, world := World(), tmp_path)
    count, spare, folder = re.search(
        r"\((\d+) steps\) is kept in (\S+): copy it into (\S+)\.", str(caught.value)
    ).groups()
    assert len(missing_steps(world, tmp_path)) == int(count)
    shutil.copytree(spare, folder, dirs_exist_ok=True)
    assert missing_steps(world, tmp_path) == []


@pytest.mark.parametrize("stays_full", [False, True])
def test_files_that_are_written_beside_the_assembling_fail_in_the_same_way(tmp_path, monkeypatch, stays_full):
    monkeypatch.setattr(sink, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(assembler.Assembler, "is_worth_taking", True)
    fail(monkeypatch, writer, "write_part", FULL_DISK, lambda call, *_: call == 1 or (stays_full and call > 1))
    with pytest.raises(tj.TrajframeError) if stays_full else pytest.warns(tj.TrajframeWarning) as caught:
        run("writer", world := World(), tmp_path)
    missing = missing_steps(world, tmp_path)
    assert f"lost {len(missing)} steps" in str(caught.value) if stays_full else missing == []


def test_an_error_on_the_timers_thread_is_raised_by_the_next_call(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BATCH_SECONDS", 0.01)
    fail(monkeypatch, sink.Sink, "add_lazily", MemoryError, lambda call, *_: call == 0)
    with pytest.raises(MemoryError), tj.Recorder(Walk(world := World()), tmp_path) as env:
        env.reset()
        env.step(0)
        env.step(0)
        wait_until(lambda: env._recording._untold)
        env.step(0)
    assert len(world.taken) == 2 and missing_steps(world, tmp_path) == [] and status(tmp_path) == "failed"


def test_an_annotation_that_cannot_be_stored_loses_no_step(tmp_path):
    with pytest.raises(tj.TrajframeError, match="annotations"), tj.Recorder(Walk(world := World()), tmp_path) as env:
        env.reset()
        env.annotate(text="\ud800")
        env.step(0)
    assert missing_steps(world, tmp_path) == [] and status(tmp_path) == "failed"


def exit_code_of_fork(env, step):
    """0 if a fork could record five calls of `step`, and 3 if it was refused."""

    def work():
        try:
            with env:
                if not isinstance(env, tj.Writer):
                    env.reset()
                for _ in range(5):
                    step(env)
        except tj.TrajframeError as error:
            os._exit(3 if "Make a recorder in each process" in str(error) else 4)

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(60)
    child.kill()
    return child.exitcode


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("kind", RECORDERS)
def test_a_fork_is_refused_a_recorder_that_is_in_use(tmp_path, kind):
    world, (make, step) = World(), RECORDERS[kind]
    with tj.Recorder(make(world), tmp_path) as env:
        env.reset()
        step(env)
        assert exit_code_of_fork(env, step) == 3
        step(env)
    assert missing_steps(world, tmp_path) == [] and status(tmp_path) == "finished"


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_writer_belongs_to_the_first_process_that_uses_it(tmp_path):
    walks = Walks(world := World())

    def add(chunks):
        chunks.add(walks.chunk())

    with tj.Writer(tmp_path / "used") as chunks:
        add(chunks)
        assert exit_code_of_fork(chunks, add) == 3
        add(chunks)
    assert missing_steps(world, tmp_path / "used") == []
    with tj.Writer(tmp_path / "unused") as chunks:
        assert [exit_code_of_fork(chunks, add) for _ in range(2)] == [0, 3]
    assert tj.runs(tmp_path / "unused").select("steps", "status").rows() == [(40, "finished")]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_an_unused_recorder_belongs_to_the_first_fork_that_uses_it(tmp_path):
    with tj.Recorder(Walk(World()), tmp_path) as env:
        assert [exit_code_of_fork(env, step_single) for _ in range(2)] == [0, 3]
    assert tj.runs(tmp_path).select("steps", "status").rows() == [(5, "finished")]
