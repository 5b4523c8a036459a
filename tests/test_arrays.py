import subprocess
import sys
from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.estimators import reference
from tests.estimators.reference import unit
from trajframe import TrajframeError, TrajframeWarning, arrays


def rollout(seed, shape):
    rng = np.random.default_rng(seed)
    numbers = dict(zip(["reward", "value", "next_value", "log_ratio"], rng.normal(size=(4, *shape)), strict=True))
    return numbers | {"terminated": rng.random(shape) < 0.15, "truncated": rng.random(shape) < 0.15}


def futures(given, discount):
    """For each entry of [T, N], the rows from it to the first flag, as the reference takes them."""
    columns = given | {"discount": discount, "ahead": np.where(given["terminated"], 0, given["next_value"])}
    columns |= {"target_logprob": given["log_ratio"], "logprob": 0 * discount}
    for t, lane in np.ndindex(discount.shape):
        rows = pl.DataFrame({name: column[t:, lane] for name, column in columns.items()}).to_dicts()
        ends = [k for k, row in enumerate(rows) if row["terminated"] or row["truncated"]]
        yield rows[: ends[0] + 1] if ends else rows


def estimates(given, gamma, lam=0.8, n=3, mask=None):
    ends = {name: given[name] for name in ("terminated", "truncated")} | {"mask": mask}
    rest = ends | {"next_value": given["next_value"], "gamma": gamma}
    return [
        arrays.gae(given["reward"], given["value"], lam=lam, **rest),
        arrays.lambda_returns(given["reward"], given["value"], lam=lam, **rest),
        arrays.td_error(given["reward"], given["value"], **rest),
        arrays.returns(given["reward"], **rest),
        arrays.returns(given["reward"], gamma=gamma, **ends),
        arrays.geometric_cumsum(given["reward"], gamma, done=given["terminated"] | given["truncated"], mask=mask),
        arrays.nstep_returns(given["reward"], n=n, **rest),
        *arrays.vtrace(given["reward"], given["value"], log_ratio=given["log_ratio"], lam=lam, rho_max=2, **rest),
    ]


@pytest.mark.filterwarnings("ignore:.*before any chosen row")
@pytest.mark.parametrize("is_masked", [False, True])
@given(st.integers(0, 2**32), st.integers(1, 10), st.integers(1, 3), st.none() | unit, unit, st.integers(1, 11))
def test_every_estimator_matches_its_definition(is_masked, seed, steps, lanes, gamma, lam, n):
    chosen = np.random.default_rng(seed + 1).random((steps, lanes)) < (0.6 if is_masked else 1)
    given = rollout(seed, (steps, lanes)) | {"chosen": chosen}
    discount = np.random.default_rng(seed).random((steps, lanes)) if gamma is None else np.full((steps, lanes), gamma)
    gae, returns = partial(reference.gae, gamma="discount"), partial(reference.returns, gamma="discount")
    expected = [
        (
            gae(rows, lam=lam),
            gae(rows, lam=lam) + rows[0]["value"],
            gae(rows[:1], lam=1),
            returns(rows, bootstrap=True),
            returns(rows),
            returns(rows),
            returns(rows[:n], bootstrap=True),
            *reference.vtrace(rows, "discount", lam, 2, 1),
        )
        for rows in (reference.chosen_only(future) for future in futures(given, discount) if future[0]["chosen"])
    ]
    found = np.array(estimates(given, discount if gamma is None else gamma, lam, n, chosen if is_masked else None))
    assert_allclose(found[:, chosen].T.ravel(), np.ravel(expected), atol=1e-9)
    assert not found[:, ~chosen].any()


def test_a_mask_keeps_the_dtype_and_the_discounts_axis_and_tells_of_a_reward_before_any_choice():
    ends = {"terminated": [0, 0, 0, 1], "truncated": [0] * 4}
    with pytest.warns(TrajframeWarning, match="in 1 episode, a masked row has a reward"):
        found = arrays.returns(np.float32([3, 0, 0, 8]), gamma=[0.5, 1], mask=[0, 1, 1, 0], **ends)
    assert (found.dtype, found.tolist()) == (np.float32, [[0, 0], [4, 8], [8, 8], [0, 0]])
    with pytest.raises(TrajframeError, match="needs truncated"):
        arrays.td_error([1], [1], next_value=[1], terminated=[0], gamma=1, mask=[1])


def test_one_lane_a_list_of_discounts_and_strided_inputs_agree():
    given = rollout(0, (20, 3))
    several = estimates(given, [0.5, 0.9])
    for index, gamma in enumerate([0.5, 0.9]):
        lane = estimates({name: column[:, 1] for name, column in given.items()}, gamma)
        assert_allclose(np.array(several)[:, :, 1, index], lane, atol=1e-12)


@pytest.mark.parametrize("shape", [(700, 64), (3, 20_000), (1100, 501)])
@pytest.mark.parametrize("is_discount_by_step", [False, True])
def test_gae_carries_its_sums_through_a_large_array(shape, is_discount_by_step):
    given = rollout(1, shape)
    discount = np.random.default_rng(2).random(shape) if is_discount_by_step else np.full(shape, 0.9)
    delta = given["reward"] + discount * given["next_value"] * ~given["terminated"] - given["value"]
    expected = delta.copy()
    for t in reversed(range(shape[0] - 1)):
        expected[t] += discount[t] * 0.8 * expected[t + 1] * ~(given["terminated"] | given["truncated"])[t]
    assert_allclose(estimates(given, discount if is_discount_by_step else 0.9)[0], expected, atol=1e-12)


def test_float32_stays_float32_and_sums_in_float64():
    given = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in rollout(0, (5, 2)).items()}
    assert {result.dtype for result in estimates(given, 0.9)} == {np.dtype(np.float32)}
    tenths, none = np.full(10**6, 0.1, np.float32), np.zeros(10**6, np.float32)
    total = arrays.gae(tenths, none, next_value=none, terminated=none, truncated=none, gamma=1, lam=1)[0]
    assert total == pytest.approx(1e5, rel=1e-6)


def test_integers_are_not_rounded():
    assert arrays.geometric_cumsum([1, 1, 1], 0.5).tolist() == [1.75, 1.5, 1]


def test_a_nan_stays_in_its_episode_and_off_a_terminated_row():
    given = rollout(0, (4,)) | {"terminated": np.array([1, 0, 0, 0], bool), "truncated": np.array([1, 1, 0, 0], bool)}
    given["next_value"][0] = given["reward"][2] = np.nan
    assert np.isfinite(np.array(estimates(given, 0.9))[:, :2]).all()


def test_no_rows():
    assert {result.shape for result in estimates(rollout(0, (0, 3)), 0.9)} == {(0, 3)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": np.ones((3, 1))}, r"value has shape \(3,\), but reward has \(3, 1\)"),
        ({"next_value": 0.0}, "next_value has shape"),
        ({"terminated": [0, 0.99, 0]}, "True and False"),
        ({"gamma": 1.5}, "between 0 and 1"),
        ({"gamma": np.array([0.5, np.nan, 1])}, "between 0 and 1"),
        ({"gamma": np.array([0.5, 0.9])}, "pass a list"),
        ({"mask": [1, 1]}, "mask has shape"),
        ({"mask": [1, 0.5, 1]}, "True and False"),
        ({"lam": -2}, "between 0 and 1"),
        ({"value": ["a", "b", "c"]}, "not numbers"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    given = rollout(0, (3,)) | {"gamma": 0.9, "lam": 0.9} | change
    del given["log_ratio"]
    with pytest.raises(TrajframeError, match=message):
        arrays.gae(**given)


def test_neither_polars_nor_gymnasium_is_imported():
    script = "import sys, trajframe; trajframe.arrays.geometric_cumsum([1], 1); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"polars", "gymnasium", "pyarrow"} & set(loaded)


def test_a_masked_entry_is_refused_where_a_result_depends_on_it():
    ends, last_masked = {"terminated": [0, 1], "truncated": [0, 0]}, np.ma.array([1, 99], mask=[False, True])
    assert arrays.gae([1, 1], [0, 1], next_value=last_masked, gamma=1, lam=1, **ends).tolist() == [2, 0]
    assert arrays.returns(last_masked, gamma=1, mask=[1, 0], **ends).tolist() == [1, 0]
    with pytest.raises(TrajframeError, match="reward has masked entries"):
        arrays.returns(last_masked, gamma=1, **ends)
    with pytest.raises(TrajframeError, match="done has masked entries"):
        arrays.geometric_cumsum([1, 1], 1, done=np.ma.array([0, 1], mask=[False, True]))
