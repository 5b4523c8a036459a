"""Action masks in a policy's methods, against the unmasked probabilities renormalised by hand."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces

import trajframe as tj
from trajframe.kernels.categorical import draw

STATES = spaces.Box(-1, 1, (3,))
MASK = np.array([[1, 0, 1, 0, 1], [0, 1, 0, 1, 0], [1, 1, 1, 0, 0]], np.int8)


@pytest.fixture
def states():
    return np.random.default_rng(0).standard_normal((3, 3))


@pytest.mark.parametrize(
    ("space", "edges"), [(spaces.Discrete(5, start=-1), []), (spaces.MultiDiscrete([2, 3]), [2])], ids=str
)
def test_a_mask_renormalises_the_allowed_choices(states, space, edges):
    policy = tj.Policy.new(STATES, space, head_gain=1)
    parts = [part / part.sum(1, keepdims=True) for part in np.split(policy.probabilities(states) * MASK, edges, 1)]
    assert policy.probabilities(states, mask=MASK) == pytest.approx(np.hstack(parts), abs=1e-6)
    best = policy.act(states, deterministic=True, mask=MASK)
    assert np.array_equal((best - space.start).reshape(3, -1), np.stack([part.argmax(1) for part in parts], 1))
    assert policy.logprob(states, best, mask=MASK) == pytest.approx(sum(np.log(p.max(1)) for p in parts), abs=1e-5)

    drawn = policy.act(states.repeat(8000, 0), seed=0, mask=MASK.repeat(8000, 0)) - space.start
    for entry, part in enumerate(parts):
        shares = np.eye(part.shape[1])[drawn.reshape(3, 8000, -1)[..., entry]].mean(1)
        assert shares == pytest.approx(part, abs=0.02)
        assert not shares[part == 0].any()


def test_a_masked_action_is_impossible(states):
    policy = tj.Policy.new(STATES, spaces.Discrete(5))
    assert np.isneginf(policy.logprob(states, [1, 1, 4], mask=MASK)).tolist() == [True, False, True]
    choice = np.empty((2, 1), np.int64)
    draw(np.float32([[0, 0.5, 0.4999999, 0]] * 2), np.array([0, 4]), np.array([[0], [1 - 1e-12]]), choice)
    assert choice.ravel().tolist() == [1, 2]


def test_masks_come_in_any_form(states):
    policy = tj.Policy.new(STATES, spaces.MultiDiscrete([2, 3]), head_gain=1)
    flags = MASK.astype(bool)
    forms = [flags, MASK.tolist(), pl.Series(flags), pl.Series(flags.tolist()), (MASK[:, :2], MASK[:, 2:])]
    for form in [*forms, [(row[:2], row[2:]) for row in MASK]]:
        assert np.array_equal(policy.probabilities(states, mask=form), policy.probabilities(states, mask=MASK))


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(5), MASK[:2], "3 states but 2 action masks"),
        (spaces.Discrete(5), MASK[0], "a row of 5 flags for each state"),
        (spaces.Discrete(4), MASK, "a row of 4 flags"),
        (spaces.Discrete(5), MASK * 2, "only 1 or True"),
        (spaces.Discrete(5), np.where(MASK, 0, -np.inf), "only 1 or True"),
        (spaces.Discrete(5), [[1] * 5, [1] * 5, [1]], "differ in shape"),
        (spaces.MultiDiscrete([3, 2]), MASK, "allows no action"),
        (spaces.Box(-1, 1, (5,)), MASK, "needs Discrete or MultiDiscrete"),
    ],
)
def test_a_bad_mask_is_refused(states, space, mask, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.Policy.new(STATES, space).act(states, mask=mask)


def test_a_policy_remembers_its_masks_key(states, tmp_path):
    space = spaces.Dict({"x": STATES, "legal": spaces.MultiBinary(5)})
    saved = replace(tj.Policy.new(space, spaces.Discrete(5)), action_mask="legal").save(tmp_path / "p.npz")
    assert np.array_equal(tj.Policy.load(saved).probabilities({"x": states, "legal": MASK}) > 0, MASK)

    from_info = replace(tj.Policy.new(STATES, spaces.Discrete(5)), action_mask="legal")
    with pytest.warns(tj.TrajframeWarning, match="trained with the action masks in 'legal'"):
        from_info.act(states)
    assert from_info.probabilities(states, mask=True).all()
