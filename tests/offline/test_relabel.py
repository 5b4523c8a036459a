from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import episode, random_run
from trajframe.offline import relabel

PLANE = spaces.Box(-9, 9, (2,))


def counted():
    """States count from 0, and a batch cut falls after the first row."""
    endings = [("truncated", [1, 2]), ("both", [None, 4]), ("unfinished", [None, 6]), ("unfinished", [None, None])]
    return pl.concat(
        episode([1, 1], ending=ending, number=n, state=[2 * n, 2 * n + 1], iteration=[0, 1]).with_columns(
            final_state=pl.Series(finals, dtype=pl.Int64), final_value=-1.0
        )
        for n, (ending, finals) in enumerate(endings)
    )


@pytest.mark.parametrize("order", [range(8), [7, 1, 4, 2, 0, 5, 3, 6]])
def test_a_function_values_every_state_and_the_cuts_are_cleared(order):
    steps = counted()[list(order)]
    valued = tj.with_values(steps.lazy(), lambda states: 10 * states).collect()
    assert_frame_equal(valued.drop("value", "final_value"), steps.drop("value", "final_value"))
    assert valued.sort("state")["value"].to_list() == [0, 10, 20, 30, 40, 50, 60, 70]
    assert valued.sort("state")["final_value"].to_list() == [None, 20, None, 0, None, 60, None, None]


def test_a_bare_table_gains_only_the_two_columns():
    bare = pl.DataFrame({"state": [[1.0, 2.0], [3.0, 4.0]], "done": [0, 1]})
    valued = tj.with_values(bare, lambda states: states.sum(axis=1, keepdims=True))
    assert valued.to_dict(as_series=False) == bare.to_dict(as_series=False) | {
        "value": [3, 7],
        "final_value": [None, 0],
    }
    assert tj.with_values(bare[:0], len).schema == valued.schema


def test_batches_are_bounded_and_shaped_like_the_states(monkeypatch):
    monkeypatch.setattr(relabel, "BATCH_BYTES", 1000)
    images, shapes = np.arange(30 * 200, dtype=np.uint8).reshape(30, 10, 20), []
    steps = pl.DataFrame({"image": images, "done": False}).select("done", state=pl.struct("image"))

    def critic(states):
        shapes.append(states["image"].shape)
        return states["image"][:, 0, 1]

    assert tj.with_values(steps, critic)["value"].to_list() == images[:, 0, 1].tolist()
    assert max(shapes) <= (5, 10, 20)
    assert {shape[1:] for shape in shapes} == {(10, 20)}


def test_a_checkpoint_with_heads_and_a_clock(tmp_path):
    critic = replace(tj.Critic.new(PLANE, gamma=[0.5, 0.9], time_limit=10), shift=np.float32([1, 2]))
    steps = random_run([3, 4, 2, 5], seed=1)
    valued = tj.with_values(steps, critic.save(tmp_path / "critic.npz"))
    assert_allclose(valued["value_heads"].to_numpy(), critic.heads(steps["state"], steps["step"]), rtol=1e-5)
    assert_allclose(valued["value"], critic(steps["state"], steps["step"]), rtol=1e-5)
    ends = valued.filter("truncated")
    assert len(ends)
    assert_allclose(ends["final_value"], critic(ends["final_state"], ends["step"] + 1), rtol=1e-5)


def test_the_acting_policy_reproduces_its_logprobs():
    policy = tj.Policy.new(spaces.Box(-9, 9, (3,)), spaces.Box(-2, 2, (1,)), head_gain=1)
    steps = tj.collect("Pendulum-v1", policy, n_episodes=1)
    relabelled = tj.with_logprobs(steps.lazy(), policy).collect()
    assert_frame_equal(relabelled.drop("target_logprob"), steps)
    assert_allclose(relabelled["target_logprob"], steps["logprob"], atol=1e-4)
    own = tj.with_logprobs(steps, lambda states, actions: states[:, 0] + actions[:, 0])
    assert_allclose(own["target_logprob"], steps["state"].arr.first() + steps["action"].arr.first())


@pytest.mark.parametrize(
    ("critic", "message"),
    [
        (lambda states: states, "a number for each"),
        (lambda states: 1.0, "a number for each"),
        (3, "must be a Critic"),
        (tj.Critic.new(spaces.Box(0, 1, (5,))), "shape"),
    ],
)
def test_an_unfit_critic_is_refused(critic, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.with_values(random_run([3]), critic)
