import statistics

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import trajframe as tj
from tests.estimators.reference import episode

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")
METHODS = ["grpo", "mean", "rloo"]
attempts = st.lists(
    st.tuples(st.sampled_from("abc"), st.lists(st.integers(-2, 2), min_size=1, max_size=4)), min_size=1, max_size=9
)


def table(listed):
    """Two runs, which share their episode numbers."""
    return pl.concat(
        episode(rewards, run="xy"[place % 2], number=place // 2, prompt=prompt)
        for place, (prompt, rewards) in enumerate(listed)
    )


def of(steps, *by, **options):
    return steps.select(tj.group_advantage(*by, **options))["advantage"].to_list()


def from_the_papers(total, others, method):
    if not others:
        return 0
    if method == "rloo":
        return total - statistics.mean(others)
    centered = total - statistics.mean([total, *others])
    return centered / (statistics.stdev([total, *others]) + 1e-4) if method == "grpo" else centered


@given(attempts, st.sampled_from(METHODS), st.integers(0, 99))
def test_each_method_matches_its_formula_in_any_row_order(listed, method, seed):
    expected = []
    for place, (prompt, rewards) in enumerate(listed):
        others = [sum(theirs) for each, theirs in listed[:place] + listed[place + 1 :] if each == prompt]
        expected += [from_the_papers(sum(rewards), others, method)] * len(rewards)
    steps = table(listed).with_row_index()
    found = of(steps, "prompt", method=method, eps=1e-4)
    assert found == approx(expected, abs=1e-12)
    shuffled = steps.sample(fraction=1, shuffle=True, seed=seed)
    assert of(shuffled, "prompt", method=method, eps=1e-4) == [found[row] for row in shuffled["index"]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("eps", [0, 1e-6])
def test_a_group_of_one_or_of_equal_totals_gets_exactly_zero(method, eps):
    steps = table([("a", [0.1])] * 3 + [("b", [1e9, 0.3])] * 7 + [("c", [5])])
    assert set(of(steps, "prompt", method=method, eps=eps)) == {0}


def test_a_nan_stays_in_its_group():
    found = of(table([("a", [np.nan]), ("a", [1]), ("b", [0]), ("b", [2])]), "prompt", method="mean")
    assert np.isnan(found[:2]).all()
    assert found[2:] == [-1, 1]


def test_groups_by_several_columns_an_expression_or_the_start_state():
    steps = table([("a", [1, 0]), ("a", [3]), ("A", [5]), ("a", [7])])
    assert of(steps, ["prompt", "run"], method="mean") == [0, 0, -2, 0, 2]
    assert of(steps, pl.col("prompt").str.to_lowercase(), method="mean") == [-3, -3, -1, 1, 3]
    states = pl.Series(np.float32([[0, 1], [9, 9], [0, 1], [0, 2], [0, 2]]))
    for state in (states, states.arr.to_list(), pl.DataFrame({"position": states}).to_struct()):
        assert of(steps.with_columns(state=state), "state", method="mean") == [-1, -1, 1, -1, 1]


def test_masked_rows_get_null_and_their_rewards_count():
    steps = table([("a", [None, 0, 4]), ("a", [2])]).with_columns(chosen=pl.Series([0, 1, 0, 1]))
    assert of(steps, "prompt", method="mean", mask="chosen") == [None, 1, None, -1]


def test_it_runs_lazily_in_groups_and_on_no_rows():
    steps = table([("a", [1]), ("a", [3]), ("a", [5]), ("a", [9])])
    within_runs = steps.lazy().select(tj.group_advantage("prompt", method="mean").over("run")).collect()
    assert within_runs["advantage"].to_list() == [-2, -3, 2, 3]
    assert of(steps.clear(), "prompt") == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda steps: steps[:-1], "last steps of 1 episode are missing"),
        (lambda steps: steps[1:], "first or last steps of 1 episode are missing"),
        (lambda steps: steps.with_columns(prompt=pl.Series(list("abaa"))), "changes within 1 episode"),
    ],
)
def test_a_doubtful_total_or_group_is_told_of(change, message):
    with pytest.warns(tj.TrajframeWarning, match=message):
        of(change(table([("a", [1, 1]), ("a", [0, 0])])), "prompt")


def test_mistakes_are_refused():
    steps = table([("a", [1]), ("a", [0])])
    for call, message in [
        (lambda: tj.group_advantage("prompt", method="gae"), "grpo, mean, rloo"),
        (lambda: tj.group_advantage([]), "by must be"),
        (lambda: tj.group_advantage("prompt", eps=-1), "eps"),
        (lambda: of(steps, ["prompt", "level"]), "no column 'level'.*by="),
        (lambda: of(steps.with_columns(prompt=pl.Series(["a", None])), "prompt"), "prompt.* is null on 1"),
        (lambda: of(steps.select("prompt", "reward"), "prompt"), "done=True"),
    ]:
        with pytest.raises(tj.TrajframeError, match=message):
            call()
