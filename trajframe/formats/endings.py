"""From rows that are cut into episodes to steps: how each episode ended, and in what state."""

from collections import Counter
from collections.abc import Collection

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError
from trajframe.formats.cutting import Cut, Flags, Integers, Rules
from trajframe.formats.outline import END_FLAGS, FILE
from trajframe.formats.raw import LINE
from trajframe.formats.roles import first, refusal, role_column
from trajframe.table import arrow
from trajframe.table.schema import final_type
from trajframe.table.spaces import flatten_states

NEXT_STATE, NEXT_VALUE, PROB = map(role_column, ("next_state", "next_value", "prob"))


def ends_are_assumed(roles: Collection[str]) -> bool:
    """Whether episodes are told apart without any flag that would say that one is over."""
    return not {"done", "terminated"} & set(roles) and bool({"episode", "step", "start"} & set(roles))


def as_rows_of_steps(rows: pl.DataFrame, cut: Cut, rules: Rules, tally: Counter[str]) -> pa.Table:
    """The steps among `rows`, in order, with `step`, the three flags and the final columns.

    `tally` counts what the user is to be told of.
    """
    is_step = ~cut.closing
    is_last = np.append(cut.begins[1:] | cut.closing[1:], True)[is_step]
    closed = np.flatnonzero(np.append(cut.closing[1:], False)[is_step])
    steps, closings = _take(rows, cut.order[is_step]), rows[cut.order[cut.closing]]
    _require_values(steps, rules)
    flags = {
        name: steps[name].scatter(closed, steps[name][closed] | closings[name]) for name in END_FLAGS if name in rows
    }
    terminated, truncated = _flags(steps.with_columns(**flags), cut.step[is_step], is_last, rules, tally)
    steps = steps.with_columns(
        step=cut.step[is_step].astype(np.int32), done=terminated | truncated, terminated=terminated, truncated=truncated
    )
    tally["closing rows"] += len(closed)
    tally["headless"] += int((cut.step[cut.begins] > 0).sum())
    if PROB in steps.columns:
        steps = steps.with_columns(logprob=pl.col(PROB).log())
    steps = _with_final_value(steps, closings, closed, is_last)
    table = steps.drop(NEXT_STATE, NEXT_VALUE, "final_state", strict=False).to_arrow()
    final_state = _final_state(steps, closings, closed, is_last, rules, tally)
    return table if final_state is None else table.append_column("final_state", final_state)


def _take(rows: pl.DataFrame, order: Integers) -> pl.DataFrame:
    is_slice = len(order) and (np.diff(order) == 1).all()
    return rows.slice(int(order[0]), len(order)) if is_slice else rows[order]


def _require_values(steps: pl.DataFrame, rules: Rules) -> None:
    for role in () if rules.allows_gaps else ("reward", "action", "state"):
        if role in steps.columns and steps[role].has_nulls():
            row = first(steps[role].is_null())
            raise refusal(rules.place(steps[FILE][row], steps[LINE][row]), role, str(rules.layout[role]), "is empty")


def _flags(
    steps: pl.DataFrame, step: Integers, is_last: Flags, rules: Rules, tally: Counter[str]
) -> tuple[Flags, Flags]:
    has = rules.layout.keys()
    done, terminated, truncated = (steps[name].to_numpy() if name in has else is_last & False for name in END_FLAGS)
    if "done" in has and "terminated" in has:
        unexplained = done & ~terminated & ~truncated & ("truncated" in has)
        if (clash := (terminated & ~done) | unexplained).any():
            row = int(np.argmax(clash))
            raise TrajframeError(
                f"{rules.place(steps[FILE][row], steps[LINE][row])}: {rules.layout['done']} disagrees with "
                f"{rules.layout['terminated']}. Fix the line, or leave one out, as with --column done=."
            )
        return terminated, truncated | (done & ~terminated)
    if "truncated" not in has and rules.time_limit:
        truncated = is_last & (step + 1 == rules.time_limit) & ~terminated
    if "terminated" not in has:
        terminated = (is_last if ends_are_assumed(has) else done) & ~truncated
        tally["assumed terminated"] += int(terminated.sum()) if "truncated" not in has or "done" not in has else 0
    elif "truncated" not in has:
        tally["unflagged ends"] += int((is_last & ~terminated & ~truncated).sum())
    return terminated, truncated


def _with_final_value(steps: pl.DataFrame, closings: pl.DataFrame, closed: Integers, is_last: Flags) -> pl.DataFrame:
    known = [pl.col("final_value")] if "final_value" in steps.columns else []
    zero_if_terminated = pl.when("terminated").then(pl.lit(0, pl.Float32))
    if NEXT_VALUE in steps.columns:
        known.append(pl.when(pl.Series(is_last)).then(zero_if_terminated.otherwise(NEXT_VALUE)))
    if "value" in steps.columns and closings["value"].is_not_null().any():
        values = pl.repeat(None, steps.height, dtype=pl.Float32, eager=True).scatter(closed, closings["value"])
        known.append(pl.when(values.is_not_null()).then(zero_if_terminated.otherwise(values)))
    return steps.with_columns(final_value=pl.coalesce(known)) if known else steps


def _final_state(
    steps: pl.DataFrame, closings: pl.DataFrame, closed: Integers, is_last: Flags, rules: Rules, tally: Counter[str]
) -> pa.Array | None:
    """From a column of its own, a closing row, or the next state. That is kept where the next row's differs, too."""
    found: list[tuple[Integers, pl.Series]] = []
    if NEXT_STATE in steps.columns:
        wanted = is_last
        if "state" in steps.columns:
            jumps = _jumps(steps[NEXT_STATE], steps["state"], rules) & ~is_last
            tally["jumps"] += int(jumps.sum())
            wanted = wanted | jumps
        found.append((np.flatnonzero(wanted), steps[NEXT_STATE].filter(wanted)))
    if len(closed):
        found.append((closed, closings["state"]))
    if "final_state" in steps.columns:
        found.append((steps["final_state"].is_not_null().arg_true().to_numpy(), steps["final_state"].drop_nulls()))
    if not found:
        return None
    kind = final_type((steps["state"] if "state" in steps.columns else found[0][1]).head(0).to_arrow().type)
    try:
        values = pa.concat_arrays([_flat(states).cast(kind) for _, states in found])
    except (pa.ArrowException, ValueError) as error:
        raise _unlike_state(rules) from error
    return arrow.scatter(values, np.concatenate([rows for rows, _ in found]), steps.height)


def _flat(states: pl.Series) -> pa.Array:
    return flatten_states(states.rechunk().to_arrow())


def _jumps(next_state: pl.Series, state: pl.Series, rules: Rules) -> Flags:
    try:
        differs = next_state.cast(state.dtype).ne_missing(state.shift(-1)) & next_state.is_not_null()
    except pl.exceptions.PolarsError as error:
        raise _unlike_state(rules) from error
    return differs.to_numpy()


def _unlike_state(rules: Rules) -> TrajframeError:
    role = "next_state" if "next_state" in rules.layout else "final_state"
    return TrajframeError(
        f"{rules.label}: {rules.layout[role]} does not have the type or shape of {rules.layout.get('state')}. "
        f"Name the right column with --column {role}=NAME, or none with --column {role}=."
    )
