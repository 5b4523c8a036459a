import inspect
import itertools
import json
from functools import partial

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import assert_sound
from tests.toy_envs import Counter, Echo, Fixed, FixedVector
from trajframe.envs.task import find_task
from trajframe.rollout import driver
from trajframe.table.space_json import space_from_json, space_to_json
from trajframe.workers.engines import Engine, Launcher
from trajframe.workers.pool import InProcess

pytestmark = pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")

NUMERIC = [
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(0, 255, (4, 4, 3), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -2]]),
    spaces.MultiBinary(3),
]
NESTED = spaces.Dict(
    [("z", spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2, 2))])), ("a", spaces.MultiBinary(2))]
)
SHAPELESS = [
    spaces.Text(5),
    spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    spaces.Dict(mission=spaces.Text(4), at=spaces.Discrete(2)),
]


@pytest.mark.parametrize(("limit", "flags"), [(9, (True, False)), (3, (True, True))])
def test_a_counter_that_reuses_its_array_is_stored_step_by_step(limit, flags):
    steps = tj.collect(Counter, n_episodes=7, lanes=3, max_episode_steps=limit)
    assert steps["episode"].to_list() == np.repeat(range(7), 3).tolist()
    assert steps["state"].to_list() == [[0], [1], [2]] * 7
    assert steps["final_state"].to_list() == [None, None, [3]] * 7
    assert steps["final_value"].to_list() == [None, None, 0] * 7
    assert steps.filter("done").select("terminated", "truncated").unique().rows() == [flags]
    assert sorted(steps["global_step"]) == list(range(21))


def test_a_time_limit_stores_the_value_of_the_final_state():
    critic = tj.Critic.new(Counter.observation_space, time_limit=2, seed=5)
    steps = tj.collect(Counter, n_episodes=2, max_episode_steps=2, critic=critic)
    first, second, final = critic([[0], [1], [2]], step=[0, 1, 2])
    assert steps["value"].to_list() == pytest.approx([first, second] * 2, abs=1e-6)
    assert steps["final_value"].to_list() == pytest.approx([None, final] * 2, abs=1e-6)


@pytest.mark.parametrize("vectorize", [True, False])
def test_stored_cartpole_steps_replay_in_gymnasium(vectorize):
    steps = tj.collect("CartPole-v1", n_steps=500, lanes=5, max_episode_steps=15, vectorize=vectorize)
    assert_sound(steps)
    assert sorted(steps["global_step"]) == list(range(steps.height))
    env, rows = gym.make("CartPole-v1").unwrapped, steps.to_dicts()
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        env.reset()
        env.state = np.array(row["state"])
        state, reward, terminated, _, _ = env.step(row["action"])
        assert state == pytest.approx(row["final_state"] if row["done"] else following["state"], abs=1e-5)
        assert (reward, terminated, row["step"] == 14) == (row["reward"], row["terminated"], row["truncated"])


def test_the_vector_form_is_used_only_where_it_is_the_same_task():
    assert find_task("CartPole-v1").is_vectorized
    assert not find_task("ALE/Pong-v5").is_vectorized
    assert not find_task(lambda: gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5)).is_vectorized


@pytest.mark.parametrize(("env", "limit"), [("CartPole-v1", 500), ("Pendulum-v1", 200)])
@pytest.mark.parametrize("wanted", [1, 900, 4100])
def test_steps_gives_whole_episodes_and_overshoots_little(env, limit, wanted):
    steps = tj.collect(env, n_steps=wanted)
    assert wanted <= steps.height <= wanted + max(wanted / 4, limit)
    assert steps["done"].sum() == steps["episode"].n_unique()


def test_episodes_does_not_favour_the_short_lanes():
    lengths = itertools.cycle([2, 50])
    steps = tj.collect(lambda: Counter(next(lengths)), n_episodes=20, lanes=4, workers=1)
    assert sorted(steps.group_by("episode").len()["len"]) == [2] * 10 + [50] * 10


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_seed_decides_the_table_however_the_rounds_fall(env, tmp_path, monkeypatch):
    run = partial(tj.collect, env, n_steps=1500, lanes=6, block_lanes=3, name="a")
    first = run(seed=1)
    assert not first["state"].head(5).equals(run(seed=2)["state"].head(5))
    monkeypatch.setattr(driver, "ROUND_SECONDS", 0)
    assert_frame_equal(run(seed=1, out=tmp_path).collect(), first, check_exact=True)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("workers", [3, 64])
def test_the_number_of_workers_never_changes_the_lanes(env, workers, monkeypatch):
    run = partial(tj.collect, env, "random", n_steps=2000, max_episode_steps=10, name="a")
    alone = run(workers=1)
    monkeypatch.setattr(Engine, "run", lambda self, job: job(Launcher(self.workers, lambda *_: InProcess())))
    with pytest.warns(tj.TrajframeNote, match=r"workers have none.*lanes=\d+ and block_lanes=\d+"):
        assert_frame_equal(run(workers=workers), alone, check_exact=True)


def test_help_shows_the_keywords_and_their_defaults():
    signature = inspect.signature(tj.collect)
    assert [signature.parameters[name].default for name in ("seed", "backend", "lanes")] == [0, "process", None]
    assert "LazyFrame" in signature.return_annotation
    with pytest.raises(TypeError, match=r"collect\(\) got an unexpected keyword argument 'steps'"):
        tj.collect("CartPole-v1", steps=5)


GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def fixed(monkeypatch, state, *, vectorized):
    """An id whose states are `state`, under a Box of shape (2, 3)."""
    spec = gym.envs.registration.EnvSpec("Fixed-v0", Fixed, max_episode_steps=2, kwargs={"state": state})
    spec.vector_entry_point = FixedVector if vectorized else None
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert find_task(spec.id).is_vectorized == vectorized
    return spec.id


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("state", [GRID.T, GRID.T[None], GRID[0], GRID[0, 0]], ids=lambda state: str(state.shape))
def test_a_state_of_another_shape_is_refused(monkeypatch, state, vectorized):
    with pytest.raises(tj.TrajframeError, match=r"state that does not fit Box.*its shape is"):
        tj.collect(fixed(monkeypatch, state, vectorized=vectorized), "random", n_episodes=4, lanes=4)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("state", [GRID, GRID.ravel(), GRID[None]], ids=lambda state: str(state.shape))
def test_a_state_that_is_flat_or_has_a_spare_axis_keeps_its_entries(monkeypatch, state, vectorized):
    steps = tj.collect(fixed(monkeypatch, state, vectorized=vectorized), "random", n_episodes=4, lanes=4)
    assert steps["state"].to_list() == [GRID.tolist()] * 4


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Box(0, 9, (2, 3)), GRID.T),
        (spaces.Dict(arm=spaces.Box(0, 9, (2, 3))), {"arm": GRID.T}),
        (spaces.Sequence(spaces.Box(0, 9, (2, 3))), (GRID.T,)),
        (spaces.Discrete(2), 0.5),
        (spaces.Discrete(2), 10**30),
    ],
    ids=str,
)
def test_an_action_that_would_be_stored_as_another_is_refused(space, action):
    with pytest.raises(tj.TrajframeError, match="the policy gave an action that does not fit"):
        tj.collect(lambda: Echo(spaces.Discrete(2), space), lambda _: action, n_episodes=1)


def test_the_environment_gets_a_clipped_action_and_the_table_the_sample():
    space = spaces.Box(-1, 1, (1,))
    policy = tj.Policy.new(space, space, initial_std=3)
    steps = tj.collect(lambda: Echo(space, space), policy, n_steps=100, info=["got"])
    sampled = steps["action"].to_numpy()
    assert sampled.max() > 3
    assert np.array_equal(steps["got"].to_numpy(), sampled.clip(-1, 1))
    assert policy.logprob(steps["state"], steps["action"]) == pytest.approx(steps["logprob"].to_numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("states", "actions"), [*zip(NUMERIC, NUMERIC[::-1], strict=True), (NESTED, NUMERIC[0])], ids=str
)
def test_a_network_serves_every_numeric_space(states, actions, tmp_path):
    steps = tj.collect(lambda: Echo(states, actions), n_episodes=9, max_episode_steps=3, out=tmp_path).collect()
    logprob = tj.Policy.new(states, actions).logprob(steps["state"], steps["action"])
    assert logprob == pytest.approx(steps["logprob"].to_numpy(), abs=1e-4)
    cut = steps.filter(pl.col("truncated") & ~pl.col("terminated"))
    assert cut.height
    assert tj.Critic.new(states)(cut["final_state"]) == pytest.approx(cut["final_value"].to_numpy(), abs=1e-5)


@pytest.mark.parametrize("space", SHAPELESS, ids=str)
def test_the_random_policy_serves_the_spaces_that_a_network_cannot(space, tmp_path):
    with pytest.raises(tj.TrajframeError, match=r"policy.*random"):
        tj.collect(lambda: Echo(space, space))
    run = partial(tj.collect, lambda: Echo(space, space), "random", n_episodes=3, name="a")
    steps = run(out=tmp_path).collect()
    assert_sound(steps)
    assert_frame_equal(steps, run())
    assert (steps["state"].null_count(), steps["logprob"].null_count()) == (0, steps.height)


@pytest.mark.parametrize("space", [*NUMERIC, NESTED, *SHAPELESS], ids=str)
def test_spaces_round_trip_through_strict_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space


def test_a_state_more_precise_than_its_space_is_stored_as_given():
    def make():
        return gym.wrappers.TransformObservation(Counter(), lambda x: x.astype(float) + 1e-12, None)

    assert tj.collect(make, n_episodes=1)["state"].to_list() == [[1e-12], [1 + 1e-12], [2 + 1e-12]]


def test_a_function_can_be_the_policy():
    steps = tj.collect("CartPole-v1", lambda state: int(state[2] > 0), n_episodes=3)
    assert steps.select((pl.col("action") == (pl.col("state").arr.get(2) > 0)).all()).item()


def test_an_info_key_that_appears_late_or_changes_shape_is_null_elsewhere(tmp_path):
    class Chatty(Counter):
        def step(self, action):
            info = {5: {"a": 1, "b": {"c": [1, 2]}}, 6: {"a": 0.5, "b": {"c": [1, 2, 3]}}}.get(self.taken + 1, {})
            return *super().step(action)[:4], info

    with pytest.warns(tj.TrajframeWarning) as warnings:
        steps = tj.collect(Chatty, n_episodes=2, lanes=1, info=["a", "b.c", "typo"], out=tmp_path).collect()
    assert steps.select("a", "b.c").rows() == [*[(None, None)] * 4, (1, [1, 2]), (0.5, None)]
    assert all(text in str([each.message for each in warnings]) for text in ("changed its shape", "'typo'"))


def test_mujoco_gives_its_warning_about_a_model_once_and_not_for_each_lane():
    mujoco, heard = pytest.importorskip("mujoco"), []

    class Doubtful(Counter):
        mujoco_renderer = None

        def __init__(self):
            super().__init__()
            mujoco.get_mju_user_warning()("this model is deprecated")

    mujoco.set_mju_user_warning(heard.append)
    try:
        tj.collect(Doubtful, n_episodes=4)
        Doubtful()
    finally:
        mujoco.set_mju_user_warning(None)
    assert len(heard) == 2


def test_an_endless_environment_gets_a_stated_limit():
    with pytest.warns(tj.TrajframeNote, match="no time limit.*10,000"):
        steps = tj.collect(lambda: Counter(length=-1), "random", n_episodes=1)
    assert (steps.height, steps["truncated"][-1]) == (10_000, True)


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("raise", r"(?s)ZeroDivisionError in step: the simulator diverged.*toy_envs.py.*in suffer"),
        ("nan reward", "NaN in a reward"),
        ("nan state", "NaN in a state"),
    ],
)
def test_a_failing_environment_is_named_and_earlier_steps_are_kept(tmp_path, mishap, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.collect(lambda: Counter(at={9: mishap}), n_episodes=9, lanes=1, out=tmp_path)
    assert_sound(steps := tj.read(tmp_path))
    assert steps["state"].to_list() == [[0], [1], [2]] * 2 + [[0], [1]]
    assert tj.runs(tmp_path)["status"].item() == "failed"


def test_an_interrupt_carries_the_table_of_a_collect_with_no_folder():
    with pytest.raises(KeyboardInterrupt) as stopped:
        tj.collect(lambda: Counter(at={5: "interrupt"}), n_episodes=9, lanes=1)
    assert pl.DataFrame(stopped.value.kept)["done"].to_list() == [False, False, True, False]


@pytest.mark.parametrize(
    ("old", "new"),
    [("Hopper-v0", "Hopper-v5"), ("Hopper-v3", "Hopper-v5"), ("Acrobot-v0", "Acrobot-v1"), ("Pong-ram-v0", "Pong-v0")],
)
def test_a_retired_id_maps_to_todays_with_a_note(old, new):
    with pytest.warns(tj.TrajframeNote, match=f"{old} is retired. Using {new}"):
        task = find_task(old)
    assert task.id == new
    assert (task.observation_space.shape == (128,)) == (task.time_limit == 10_000) == ("ram" in old)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Cartpole-v1"}, "Did you mean 'CartPole-v1'"),
        ({"env": "no_such_module:X-v0"}, "cannot import"),
        ({"env": Counter()}, "a function that makes"),
        ({"env": lambda one=Counter(): one, "lanes": 2}, "same environment twice"),  # noqa: B008
        ({"env_args": {"gravity": 1}}, "gravity"),
        ({"n_steps": 0}, "at least 1"),
        ({"n_steps": 5, "n_episodes": 5}, "not both"),
        ({"seed": -1}, "seed"),
        ({"n_episodes": 1e30}, "Lower n_episodes="),
        ({"n_steps": 1e30}, "Lower n_steps="),
        ({"lanes": 1e9}, "at most 1,048,576 lanes"),
        ({"lanes": 1e6, "vectorize": False}, "at most 65,536 lanes"),
        ({"lanes": 1e6, "block_lanes": 1}, "Raise block_lanes="),
        ({"critic": "a/run"}, "nothing is at"),
        ({"critic": 3}, "must be a Critic"),
        ({"policy": 3}, "must be a Policy"),
        ({"iteration": 3}, "chooses among a run's checkpoints"),
        ({"shared_disk": True, "out": None}, "shared_disk=True needs out="),
        ({"policy": "nowhere"}, "nothing is at"),
        ({"policy": tj.Policy.new(spaces.Box(0, 1, (4,)), spaces.Discrete(3))}, r"made for Discrete\(3\)"),
        ({"backend": "threads"}, "no backend"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(tmp_path, options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.collect(**{"env": "CartPole-v1", "out": tmp_path} | options)
    assert not list(tmp_path.iterdir())
