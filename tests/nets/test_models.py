import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from scipy import stats

import trajframe as tj
from trajframe.nets.normalizer import Normalizer

STATES = spaces.Box(-np.inf, np.inf, (3,), np.float64)
ACTIONS = spaces.Box(np.float32([-2, 0]), np.float32([2, 10]))


@pytest.fixture
def states():
    return np.random.default_rng(0).normal([1, -2, 0], [0.01, 2, 1], (2500, 3))


def fitted(normalizer, rows):
    return normalizer.updated(len(rows), normalizer.moments(rows))


def test_a_gaussian_logprob_is_a_density_in_the_environments_units(states):
    policy = tj.Policy.new(STATES, ACTIONS, head_gain=1)
    actions, mean = policy.act(states, seed=1), policy.act(states, deterministic=True)
    expected = stats.norm(mean, [1, 2.5]).logpdf(actions).sum(axis=1)
    assert policy.logprob(pl.Series(states), pl.Series(actions)) == pytest.approx(expected, abs=1e-4)


def test_discrete_actions_keep_to_their_start_and_their_probabilities():
    policy = tj.Policy.new(spaces.Discrete(2), spaces.Discrete(3, start=-1), head_gain=2)
    values, counts = np.unique(policy.act(np.ones(20_000, int), seed=0), return_counts=True)
    assert values.tolist() == [-1, 0, 1]
    assert counts / 20_000 == pytest.approx(np.exp(policy.logprob([1, 1, 1], values)), abs=0.015)
    with pytest.raises(tj.TrajframeError, match="action 2 is outside"):
        policy.logprob([1], [2])


def test_the_normaliser_in_pieces_equals_numpy_on_the_whole(states):
    normalizer = fitted(fitted(Normalizer.new(STATES), states[:100]), states[100:])
    assert normalizer.mean == pytest.approx(states.mean(axis=0))
    assert normalizer.variance == pytest.approx(states.var(axis=0))


def test_new_statistics_do_not_move_the_policy_or_the_critic(states):
    policy, critic = tj.Policy.new(STATES, ACTIONS, head_gain=1), tj.Critic.new(STATES, time_limit=10)
    moments = policy.normalizer.moments(states)
    newer = policy.normalizer.updated(len(states), moments)
    assert policy.renormalized(newer, moments).act(states, seed=0) == pytest.approx(
        policy.act(states, seed=0), abs=1e-4
    )
    changed = critic.renormalized(newer, moments).rescaled(np.array([30.0]), np.array([-5.0]))
    assert changed(states, step=3) == pytest.approx(critic(states, step=3), abs=1e-4)


def test_saved_networks_take_their_normaliser_along(states, tmp_path):
    normalizer = fitted(Normalizer.new(STATES), states)
    policy = replace(tj.Policy.new(STATES, ACTIONS, head_gain=1), normalizer=normalizer)
    critic = replace(tj.Critic.new(STATES, gamma=[0.9, 0.5]), normalizer=normalizer)
    assert np.array_equal(
        tj.Policy.load(policy.save(tmp_path / "p.npz")).act(states, seed=0), policy.act(states, seed=0)
    )
    loaded = tj.Critic.load(critic.save(tmp_path / "c.npz"))
    assert np.array_equal(loaded.heads(states), critic.heads(states))
    assert loaded.gamma == 0.9
    with pytest.raises(tj.TrajframeError, match="already exists"):
        policy.save(tmp_path / "c.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"header": np.array([print], object)}, "damaged"),
        ({"header": np.array(json.dumps({"format": 2}))}, "format 2"),
        ({"header": np.array(json.dumps({"format": 1}))}, "no 'policy'"),
        ({"weights": np.zeros(3)}, "damaged"),
    ],
)
def test_a_bad_checkpoint_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(tj.TrajframeError, match=f"bad.npz.*{message}"):
        tj.Policy.load(tmp_path / "bad.npz")


def test_states_of_the_wrong_shape_are_never_broadcast(states):
    policy = tj.Policy.new(STATES, ACTIONS)
    for wrong in (states[0], states[:, :2], states[:, :1]):
        with pytest.raises(tj.TrajframeError, match="shape"):
            policy.act(wrong)
    with pytest.raises(tj.TrajframeError, match="2500 states but 1 actions"):
        policy.logprob(states, np.zeros((1, 2)))
    with pytest.raises(tj.TrajframeError, match="step="):
        tj.Critic.new(STATES, time_limit=5)(states)


def test_a_flipped_bit_in_a_checkpoint_is_refused_or_harmless(tmp_path):
    policy = tj.Policy.new(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,)), hidden=(40, 40))
    sound = policy.save(path := tmp_path / "policy.npz").read_bytes()
    headers = [at + offset for at in range(len(sound)) if sound.startswith(b"\x93NUMPY", at) for offset in range(80)]
    refused = 0
    for at in [*headers, *range(sound.index(b"PK\x01\x02"), len(sound)), *range(0, len(sound), 97)]:
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        try:
            assert tj.Policy.load(path).digest() == policy.digest()
        except tj.TrajframeError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > len(headers)


def test_an_absurd_network_is_refused_before_it_is_made():
    with pytest.raises(tj.TrajframeError, match="too large"):
        tj.Policy.new(spaces.Discrete(2), spaces.Discrete(2), hidden=(10**6, 10**6))
    with pytest.raises(tj.TrajframeError, match="too large"):
        tj.Critic.new(spaces.Discrete(2), hidden=(10**12,))
    with pytest.raises(tj.TrajframeError, match="head_gain must be"):
        tj.Policy.new(spaces.Discrete(2), spaces.Discrete(2), head_gain=float("nan"))
