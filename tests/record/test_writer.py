"""`tj.Writer`, held against the recorder and against the loops' own advantages."""

import os
import subprocess
import sys
import tempfile
from collections import namedtuple
from contextlib import nullcontext
from itertools import pairwise

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import ROOT
from trajframe.table.flags import flags

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning", "error::trajframe.TrajframeNote")


class Wanderer(gym.Env):
    """Random states and rewards, and endings of every kind at random."""

    observation_space = spaces.Dict(cell=spaces.Discrete(9), view=spaces.Box(0, 1, (2, 3)))
    action_space = spaces.Box(0, 1, (2,))

    def observe(self):
        return {"cell": self.np_random.integers(9), "view": self.np_random.random((2, 3), np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), self.np_random.normal(), *(self.np_random.random(2) < 0.15), {}


def record(out, lanes, mode, iterations, seed):
    """Record a tick for each of `iterations`, and return the same ticks as a loop would have kept them."""
    ticks, rng = [], np.random.default_rng(seed)
    with tj.Recorder(SyncVectorEnv([Wanderer] * lanes, autoreset_mode=mode), out, name="run") as env:
        state, _ = env.reset(seed=seed)
        for iteration in iterations:
            action, own = rng.random((lanes, 2), np.float32), rng.random((lanes, 2), np.float32)
            known = {"logprob": rng.normal(size=lanes), "value": state["view"][:, 0, 0] + iteration, "own": own}
            env.annotate(**known, iteration=iteration)
            following, reward, terminated, truncated, _ = env.step(action)
            next_value = env.next_state["view"][:, 0, 0] + iteration
            env.annotate_last(final_value=next_value)
            outcome = {"reward": reward, "terminated": terminated, "truncated": truncated, "next_value": next_value}
            ticks.append({"state": state, "action": action, "next_state": env.next_state, **known, **outcome})
            state = following
            if mode is AutoresetMode.DISABLED and (ended := terminated | truncated).any():
                state, _ = env.reset(options={"reset_mask": ended})
    return ticks


def stacked(ticks):
    if isinstance(ticks[0], dict):
        return {name: stacked([tick[name] for tick in ticks]) for name in ticks[0]}
    return np.stack(ticks)


def overwrite(chunk):
    for values in chunk.values():
        overwrite(values) if isinstance(values, dict) else values.fill(1)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    lanes=st.integers(1, 4),
    mode=st.sampled_from(AutoresetMode),
    changes=st.lists(st.sampled_from(["", "", "chunk", "iteration", "chunk iteration"]), min_size=1, max_size=25),
    gives_next=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_random_chunks_give_the_rows_that_the_recorder_stores(lanes, mode, changes, gives_next, seed):
    iterations = np.cumsum(["iteration" in change for change in changes]).tolist()
    is_argument = seed % 2
    cuts = [t for t, change in enumerate(changes) if t and ("chunk" in change or (change and is_argument))]
    with tempfile.TemporaryDirectory() as out:
        ticks = record(f"{out}/recorded", lanes, mode, iterations, seed)
        with tj.Writer(f"{out}/written", name="run", env="Wanderer", autoreset=mode) as writer:
            for start, stop in pairwise([0, *cuts, len(ticks)]):
                chunk = stacked(ticks[start:stop])
                if not gives_next:
                    del chunk["next_state"], chunk["next_value"]
                if not is_argument:
                    chunk["iteration"] = np.repeat(np.array(iterations[start:stop])[:, None], lanes, 1)
                writer.add(chunk, iterations[start] if is_argument else None)
                overwrite(chunk)
        expected, written = tj.read(f"{out}/recorded"), tj.read(f"{out}/written")
    if not gives_next:
        # Only the row that resets a lane then tells a final state, and its value if the critic is the same.
        rows = [
            (t, iterations[t + 1 : t + 2])
            for t, tick in enumerate(ticks)
            for lane in range(lanes)
            if not (
                t and mode is AutoresetMode.NEXT_STEP and (ticks[t - 1]["terminated"] | ticks[t - 1]["truncated"])[lane]
            )
        ]
        later = pl.Series([next(iter(rows[step][1]), None) for step in expected["global_step"]], dtype=pl.Int32)
        has_reset_row = pl.col("done") & later.is_not_null() & (mode is AutoresetMode.NEXT_STEP)
        expected = expected.with_columns(
            pl.when(has_reset_row).then("final_state"),
            pl.when(pl.col("terminated") | (has_reset_row & (pl.col("iteration") == later))).then("final_value"),
        )
    assert written.schema == expected.schema and written.rows() == expected.rows()


def random_chunk(ticks=3, lanes=2, seed=0, **changes):
    rng = np.random.default_rng(seed)
    chunk = {name: rng.normal(size=(ticks, lanes)).astype(np.float32) for name in ("reward", "value", "next_value")}
    chunk |= {name: rng.random((ticks, lanes, 4), np.float32) for name in ("state", "next_state")}
    chunk |= {name: rng.random((ticks, lanes)) < 0.1 for name in ("terminated", "truncated")}
    chunk |= {"action": rng.integers(3, size=(ticks, lanes), dtype=np.int32)}
    return {name: values for name, values in (chunk | changes).items() if values is not None}


def test_gae_gives_each_iterations_own_advantages(tmp_path):
    own = []
    with tj.Writer(tmp_path, gamma=0.9, group="mine", tags={"lr": 0.1}, state_names=list("abcd")) as writer:
        for iteration, ticks in enumerate([20, 1, 0, 13]):
            chunk = random_chunk(ticks, 5, seed=iteration)
            goes_on = ~(chunk["terminated"] | chunk["truncated"])
            chunk["next_value"][:-1][goes_on[:-1]] = chunk["value"][1:][goes_on[:-1]]
            advantages = chunk["reward"] + 0.9 * ~chunk["terminated"] * chunk["next_value"] - chunk["value"]
            for t in reversed(range(ticks - 1)):
                advantages[t] += 0.9 * 0.8 * goes_on[t] * advantages[t + 1]
            own.append(advantages)
            writer.add(chunk, np.int32(iteration))
            if ticks:
                writer.log(kl=np.float32(iteration))
    steps = tj.read(writer.path).with_columns(tj.gae(0.9, 0.8)).sort("global_step")
    np.testing.assert_allclose(steps["advantage"], np.concatenate(own).ravel(), atol=1e-5)
    assert tj.metrics(tmp_path).select("iteration", "global_step", "kl").rows() == [
        (0, 100, 0),
        (1, 105, 1),
        (3, 170, 3),
    ]
    assert tj.runs(tmp_path).select("group", "status").rows() == [("mine", "finished")]
    assert set("abcd") <= set(tj.unnest_state(writer.path).lazy().collect_schema())


def test_a_named_tuple_may_have_its_own_names_nested_arrays_and_further_columns(tmp_path):
    chunk, grid = random_chunk(), np.arange(6).reshape(3, 2)
    own = {
        "obs": (chunk["state"].astype(np.float16), {"cell": grid}),
        "action": chunk["action"],
        "next": {"reward": grid[..., None], "terminated": np.zeros((3, 2)), "truncated": grid == 3},
        "info": {"task": np.full((3, 2), "lift"), "goal": np.ones((3, 2, 2), np.uint8)},
        "step": grid + 7,
        "hidden": None,
    }
    columns = {"state": "obs", "tick": "step", **{name: f"next.{name}" for name in own["next"]}}
    with tj.Writer(tmp_path, columns=columns) as writer:
        writer.add(namedtuple("Transition", own)(**own))
    steps = tj.read(tmp_path).sort("global_step")
    assert steps.schema["state"] == pl.Struct({"0": pl.Array(pl.Float32, 4), "1": pl.Struct({"cell": pl.Int64})})
    assert steps.schema["action"] == pl.Int64 and steps["final_state"].is_null().all()
    assert steps.select("reward", "tick", "info.task", "info.goal", "step").rows() == [
        (n, n + 7, "lift", [1, 1], step) for n, step in enumerate([0, 0, 1, 1, 2, 0])
    ]


@pytest.mark.parametrize("names", ["terminated", "truncated", "done terminated", "done truncated", "done"])
def test_missing_flags_are_worked_out_as_for_a_table(tmp_path, names):
    every = {"done": [0, 1, 1, 1], "terminated": [0, 1, 0, 1], "truncated": [0, 0, 1, 1]}
    table = pl.DataFrame({name: every[name] for name in names.split()})
    chunk = random_chunk(4, 1, terminated=None, truncated=None)
    told = pytest.warns(tj.TrajframeNote, match="done alone") if names == "done" else nullcontext()
    with told, tj.Writer(tmp_path) as writer:
        writer.add(chunk | {column.name: column.to_numpy()[:, None] for column in table})
    assert_frame_equal(tj.read(tmp_path).select(*every), table.select(**flags(table.schema)))


def test_a_name_that_seems_meant_for_a_role_is_told_of_and_not_guessed(tmp_path):
    chunk = random_chunk(truncated=None, terminated=np.zeros((3, 2)), truncation=np.ones((3, 2)))
    with pytest.warns(tj.TrajframeWarning, match="columns={'truncated': 'truncation'}"), tj.Writer(tmp_path) as writer:
        writer.add(chunk)
    assert not tj.read(tmp_path)["done"].any()


BAD_CHUNKS = {
    "reward has shape \\(2, 3\\), and needs \\(3, 2\\)": {"reward": np.zeros((2, 3))},
    "state has shape \\(4, 2, 4\\)": {"state": np.zeros((4, 2, 4))},
    "state has shape \\(3, 2, 5\\)": {"state": np.zeros((3, 2, 5))},
    "next_state has shape \\(2, 4\\)": {"next_state": np.zeros((2, 4))},
    "next_value has shape \\(2,\\)": {"next_value": np.zeros(2)},
    "has shape \\(3, 5\\), and needs \\(3, 2\\)": random_chunk(lanes=5),
    "lacks value": {"value": None},
    "lacks state": {"state": {"part": np.zeros((3, 2, 4))}},
    "extra is unexpected": {"extra": np.zeros((3, 2))},
    "terminated holds 0.5": {"terminated": np.full((3, 2), 0.5)},
    "action holds float64": {"action": np.full((3, 2), 0.5)},
    "state holds float64": {"state": np.full((3, 2, 4), 0.1)},
    "reward must be an array of numbers": {"reward": np.full((3, 2), "one")},
    "value must be an array of numbers": {"value": np.ma.masked_all((3, 2))},
    "rows of reward differ": {"reward": [[1, 2], [3], [4]]},
}


def test_a_bad_chunk_is_refused_by_name_and_costs_nothing(tmp_path):
    first, second = random_chunk(), random_chunk(seed=1)
    second["state"][0] = first["next_state"][-1]
    with tj.Writer(tmp_path / "plain", name="run") as plain, tj.Writer(tmp_path / "tried", name="run") as writer:
        for each in (plain, writer):
            each.add(first, 1)
        for message, changes in BAD_CHUNKS.items():
            with pytest.raises(tj.TrajframeError, match=message):
                writer.add(random_chunk(**changes))
        with pytest.raises(tj.TrajframeError, match="iteration"):
            writer.add(second, 0)
        for each in (plain, writer):
            each.add(second)
    assert_frame_equal(tj.read(writer.path), tj.read(plain.path))
    with pytest.raises(tj.TrajframeError, match="closed"):
        writer.add(second)


@pytest.mark.parametrize(
    ("message", "changes", "options"),
    [
        ("columns={'state': 'obs'}", {"state": None, "obs": np.zeros((3, 2))}, {}),
        ("columns={'state': 'obs'}", {"state": None, "obs": {"part": np.zeros((3, 2))}}, {}),
        ("columns={'reward': 'next.reward'}", {"reward": None, "next": {"reward": np.zeros((3, 2))}}, {}),
        ("no terminated", {"terminated": None, "truncated": None}, {}),
        ("columns names 'obs'", {}, {"columns": {"state": "obs"}}),
        ("the name value", {}, {"columns": {"value": "next_value"}}),
        ("columns={'my_step': 'step'}", {"step": np.zeros((3, 2))}, {}),
        ("made from next_value", {"final_value": np.zeros((3, 2))}, {}),
        ("done is not", {"done": np.ones((3, 2))}, {}),
        ("Sum it", {"logprob": np.zeros((3, 2, 4))}, {}),
        ("next_state has shape", {"next_state": np.zeros((3, 2, 5))}, {}),
        ("must never fall", {"iteration": -np.arange(6).reshape(3, 2)}, {}),
        ("only resets", {"terminated": np.ones((3, 2))}, {"autoreset": "next_step"}),
        ("state_names has 1 name", {}, {"state_names": ["x"]}),
    ],
)
def test_a_bad_first_chunk_leaves_no_run(tmp_path, message, changes, options):
    with pytest.raises(tj.TrajframeError, match=message), tj.Writer(tmp_path, **options) as writer:
        writer.add(random_chunk(**changes))
    assert not list(tmp_path.iterdir())


def test_leaving_python_stores_everything(tmp_path):
    script = (
        "import sys, numpy as np, trajframe as tj; flags = np.eye(2)\n"
        "tj.Writer(sys.argv[1], autoreset='next_step').add(dict(state=flags, action=flags, reward=flags, done=flags))\n"
        "1 / 0"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, cwd=ROOT, timeout=60)
    assert tj.runs(tmp_path).select("steps", "status").rows() == [(3, "failed")]


@pytest.mark.slow
def test_torch_tensors_may_have_gradients_or_be_bfloat16(tmp_path):
    torch = pytest.importorskip("torch")
    chunk = {name: torch.as_tensor(values) for name, values in random_chunk().items()}
    chunk |= {"state": chunk["state"].bfloat16(), "value": chunk["value"].requires_grad_()}
    states, values = chunk["state"].flatten(0, 1).tolist(), chunk["value"].flatten().tolist()
    with tj.Writer(tmp_path) as writer:
        writer.add(chunk)
        chunk["value"].detach().zero_()
    steps = tj.read(tmp_path).sort("global_step")
    assert steps["state"].to_list() == states and steps["value"].to_list() == values


@pytest.mark.slow
@pytest.mark.jax
def test_the_jax_example_gives_its_own_advantages_back(tmp_path):
    if os.environ.get("REQUIRE_JAX") is None:
        pytest.importorskip("gymnax")
    from examples import jax_ppo

    assert len((ROOT / "examples" / "jax_ppo.py").read_text(encoding="utf-8").splitlines()) < 150
    run, own = jax_ppo.train(tmp_path, iterations=40)
    steps = tj.read(run).with_columns(tj.gae(jax_ppo.GAMMA, jax_ppo.LAM)).sort("global_step")
    np.testing.assert_allclose(steps["advantage"], own, rtol=0, atol=1e-4)
    assert steps["terminated"].any() and steps["truncated"].any() and len(tj.metrics(run)) == 40
