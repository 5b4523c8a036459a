import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.analysis.tables import CARTPOLE, counting

KEY = ["run", "episode", "step"]


def random_steps(random):
    """Two runs with every ending, batch cuts, holes and missing heads, in any order. `id` tells the rows apart."""
    rows = []
    for run in "ab":
        for episode in random.permutation(8)[: random.integers(1, 5)].tolist():
            length, ending = int(random.integers(1, 8)), random.choice(["terminated", "truncated", "unfinished"])
            cut = int(random.integers(0, 10))
            for step in range(length):
                is_last, number = step == length - 1, len(rows)
                has_final = step == cut or (is_last and random.random() < 0.8)
                after = -number if is_last else number + 1
                rows.append(
                    {
                        **{"run": run, "episode": episode, "step": step, "id": number, "iteration": int(step > cut)},
                        **{"state": [[number, 0.5]], "value": number + 0.25, "keep": bool(random.random() < 0.7)},
                        **{name: bool(is_last and ending == name) for name in ("terminated", "truncated")},
                        "done": bool(is_last and ending != "unfinished"),
                        "final_state": [after, 0.5] if has_final else None,
                        "final_value": number + 0.75 if has_final else None,
                    }
                )
    types = {"state": pl.Array(pl.Float32, (1, 2)), "final_state": pl.List(pl.Float32), "final_value": pl.Float64}
    steps = pl.DataFrame(rows, schema_overrides=types, strict=False)
    return steps[random.permutation(len(steps))].filter(random.random(len(steps)) < 0.9)


def slow_trim(steps):
    """The expected stretches, as lists of rows."""
    by_key = {(row["run"], row["episode"], row["step"]): row for row in steps.to_dicts()}
    stretches = []
    for (run, episode, step), row in sorted(by_key.items()):
        before, after = by_key.get((run, episode, step - 1)), by_key.get((run, episode, step + 1))
        if not row["keep"]:
            continue
        if not (before and before["keep"]):
            stretches.append([])
        row = row | {"step": len(stretches[-1])}
        if after and not after["keep"]:
            row |= {"done": True, "truncated": True, "final_state": after["state"][0]}
            if after["iteration"] == row["iteration"]:
                row["final_value"] = after["value"]
        stretches[-1].append(row)
    return stretches


@given(st.integers(0, 10**6), st.booleans())
def test_trim_agrees_with_a_slow_loop(seed, is_lazy):
    steps = random_steps(np.random.default_rng(seed))
    trimmed = tj.trim(steps.lazy(), pl.col("keep")).collect() if is_lazy else tj.trim(steps, "keep")
    assert trimmed.schema == steps.schema
    assert trimmed["id"].to_list() == steps.filter("keep")["id"].to_list()
    found = {rows["id"][0]: rows for rows in trimmed.sort(KEY).partition_by("run", "episode")}
    expected, numbered = slow_trim(steps), set()
    assert len(found) == len(expected)
    for stretch in expected:
        rows, original = found[stretch[0]["id"]], (stretch[0]["run"], stretch[0]["episode"])
        assert rows.drop("episode").to_dicts() == [{k: v for k, v in row.items() if k != "episode"} for row in stretch]
        highest = steps.filter(run=original[0])["episode"].max()
        assert rows["episode"][0] > highest if original in numbered else rows["episode"][0] == original[1]
        numbered.add(original)


def test_a_trimmed_training_run_keeps_its_td_errors_and_is_sound():
    steps = tj.read(CARTPOLE / "lam95-s0").with_columns(before=tj.td_error(0.99))
    trimmed = tj.trim(steps, pl.col("state").arr.get(2).abs() < 0.08)
    assert 0.3 < len(trimmed) / len(steps) < 0.95
    assert trimmed.select(tj.td_error(0.99))["td_error"].to_list() == pytest.approx(trimmed["before"].to_list())
    assert tj.check(trimmed).filter(pl.col("severity") != "note").is_empty()


def test_trim_adds_the_columns_that_a_cut_needs():
    state = [{"goal": [float(n), 0.0], "mode": n} for n in range(4)]
    types = {"state": pl.Struct({"goal": pl.Array(pl.Float64, 2), "mode": pl.Int64})}
    steps = pl.DataFrame({"episode": "x", "state": state, "value": [5, 6, 7, 8], "done": [0, 0, 0, 1]}).cast(types)
    trimmed = tj.trim(steps, np.array([True, False, True, True]))
    assert trimmed.select("episode", "step", "terminated", "truncated", "final_state", "final_value").rows() == [
        ("x", 0, False, True, state[1], 6),
        ("x/1", 0, False, False, None, None),
        ("x/1", 1, True, False, None, None),
    ]


@pytest.mark.parametrize(
    ("rows", "keep", "message"),
    [
        ([0, 1], "reward", "holds Float64"),
        ([0, 1], "good", "good"),
        ([0, 1, 2], pl.Series([True, False]), "a flag for each row"),
        ([0, 1, 1], "done", "step 1 more than once"),
    ],
)
def test_trim_refuses(rows, keep, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.trim(counting([3])[rows], keep)


@pytest.fixture(scope="module")
def pendulum():
    return tj.read(CARTPOLE.with_name("pendulum") / "rollout")


@pytest.mark.parametrize("kind", [pl.DataFrame.clone, pl.DataFrame.lazy])
@pytest.mark.parametrize(
    "function",
    [
        lambda states: states / 8,
        lambda states: (states[:, :, None] * [10, 20]).astype(np.int16),
        lambda states: {"angle": np.arctan2(states[:, 1], states[:, 0]), "rest": {"speed": states[:, 2:]}},
    ],
)
def test_mapped_next_states_are_the_function_of_the_next_states(pendulum, kind, function):
    mapped = tj.map_state(kind(pendulum), function).lazy().collect()
    assert_frame_equal(mapped.drop("state", "final_state"), pendulum.drop("state", "final_state"))
    assert mapped["final_state"].null_count() == pendulum["final_state"].null_count()
    before, after = (tj.to_numpy(each.select("state", tj.next_state())) for each in (pendulum, mapped))
    np.testing.assert_equal(after, {name: function(states) for name, states in before.items()})


def test_a_dict_state_is_given_as_a_dict_and_missing_states_are_not_given():
    nothing = {"x": [np.nan, np.nan]}
    steps = pl.DataFrame({"state": [{"x": [1.0, 2.0]}, None], "final_state": [nothing, {"x": [3.0, 4.0]}]})
    mapped = tj.map_state(steps, lambda states: states["x"].sum(axis=1))
    assert mapped.rows() == [(3, None), (None, 7)]
    assert tj.map_state(steps.clear().lazy(), lambda states: states).collect().is_empty()


@pytest.mark.parametrize("function", [lambda states: None, lambda states: states[0], lambda states: states.mean()])
def test_a_function_must_give_a_state_for_each(pendulum, function):
    with pytest.raises(tj.TrajframeError, match="a row for each state"):
        tj.map_state(pendulum, function)


@pytest.mark.parametrize("source", [CARTPOLE / "lam0-s0", CARTPOLE.with_name("pendulum") / "rollout"])
@pytest.mark.parametrize(
    "function",
    [
        lambda states: (states - states.mean(axis=0)) / states.std(axis=0),
        lambda states: states * 10,
        lambda states: states / 255,
        lambda states: states + 1,
        lambda states: states[:, :2],
    ],
)
def test_check_notices_a_state_that_was_changed_without_its_final_state(source, function):
    steps = tj.read(source).with_columns(pl.when("done").then("final_state"))
    mapped = tj.map_state(steps, function)
    assert "final_state_scale" not in tj.check(mapped)["finding"]
    assert "final_state_scale" in tj.check(steps.with_columns(mapped["state"]))["finding"]


def test_an_absorbing_final_state_is_on_no_other_scale():
    steps = tj.read(CARTPOLE / "lam0-s0")
    absorbed = steps.with_columns(final_state=pl.when("terminated").then(pl.lit([9.0] * 4, pl.List(pl.Float32))))
    assert "final_state_scale" not in tj.check(absorbed)["finding"]
