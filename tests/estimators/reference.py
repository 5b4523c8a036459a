"""The definitions, read literally: every row sums over its own future, in O(T²), with no recurrence."""

import math

import numpy as np
import polars as pl
from hypothesis import strategies as st

SCHEMA = {
    "run": pl.String,
    "episode": pl.Int64,
    "step": pl.Int32,
    "reward": pl.Float64,
    "done": pl.Boolean,
    "logprob": pl.Float32,
    "value": pl.Float32,
    "terminated": pl.Boolean,
    "truncated": pl.Boolean,
    "final_value": pl.Float32,
    "iteration": pl.Int32,
    "target_logprob": pl.Float32,
    "discount": pl.Float64,
}
unit = st.one_of(st.sampled_from([0.0, 1.0]), st.floats(0, 1))


def episode(reward, value=None, *, ending="terminated", final_value=None, number=0, run="a", first_step=0, **columns):
    last = [False] * (len(reward) - 1) + [True]
    table = {
        "run": run,
        "episode": number,
        "step": range(first_step, first_step + len(reward)),
        "reward": reward,
        "value": value or [0] * len(reward),
        "done": [end and ending != "unfinished" for end in last],
        "terminated": [end and ending in ("terminated", "both") for end in last],
        "truncated": [end and ending in ("truncated", "both") for end in last],
        "final_value": [final_value if end else None for end in last],
    }
    return pl.DataFrame(table | columns, schema_overrides={name: SCHEMA[name] for name in table}, strict=False)


@st.composite
def tables(draw):
    """Shuffled or ordered runs that share episode numbers, with every ending, missing heads and batch cuts."""
    rng, rows = np.random.default_rng(draw(st.integers(0, 2**32))), []
    for run in ["a", "a run with a long name"][: draw(st.integers(1, 2))]:
        for number in draw(st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True)):
            length, first, iteration = draw(st.integers(1, 8)), draw(st.sampled_from([0, 0, 3])), 0
            ending = draw(st.sampled_from(["terminated", "truncated", "both", "unfinished"]))
            for step in range(length):
                is_last = step == length - 1
                ends = is_last and ending in ("terminated", "both"), is_last and ending in ("truncated", "both")
                final = rng.normal() if rng.random() < (0.8 if is_last else 0.3) else None
                numbers = (-rng.random(), rng.normal(), *ends, final, iteration, -rng.random(), rng.random())
                rows.append((run, number, first + step, rng.normal(), any(ends), *numbers))
                iteration += rng.random() < 0.4
    return pl.DataFrame(draw(st.permutations(rows)) if draw(st.booleans()) else rows, SCHEMA, orient="row")


def each_row(steps, estimate, *, cuts=True):
    """`estimate(future)` for each row. `future` runs from it to its segment's end, and each of its rows has V'."""
    rows = {(row["run"], row["episode"], row["step"]): row for row in steps.to_dicts()}
    results = []
    for run, number, step in rows:
        future = []
        while True:
            row, after = rows[run, number, step], rows.get((run, number, step + 1))
            is_end = not after or (cuts and row["final_value"] is not None and after["iteration"] != row["iteration"])
            if row["terminated"]:
                ahead = 0
            elif is_end:
                ahead = row["value"] if row["final_value"] is None else row["final_value"]
            else:
                ahead = after["value"]
            future.append(row | {"ahead": ahead})
            if is_end:
                break
            step += 1
        results.append(estimate(future))
    return np.array(results)


def chosen_only(future):
    """A future that begins on a chosen row, with each masked row merged into the row before."""
    kept = []
    for row in future:
        if row["chosen"]:
            kept.append(row)
        else:
            kept[-1] = kept[-1] | {"reward": kept[-1]["reward"] + row["reward"], "ahead": row["ahead"]}
    return kept


def _gamma(row, gamma):
    return row[gamma] if isinstance(gamma, str) else gamma


def _weight(rows, gamma):
    return math.prod(_gamma(row, gamma) for row in rows)


def _delta(row, gamma):
    return row["reward"] + _gamma(row, gamma) * row["ahead"] - row["value"]


def returns(future, gamma, bootstrap=False):
    total = sum(_weight(future[:k], gamma) * row["reward"] for k, row in enumerate(future))
    return total + bootstrap * _weight(future, gamma) * future[-1]["ahead"]


def gae(future, gamma, lam):
    return sum(_weight(future[:k], gamma) * lam**k * _delta(row, gamma) for k, row in enumerate(future))


def vtrace(future, gamma, lam, rho_max, c_max):
    def capped(row, cap):
        return min(cap, math.exp(row["target_logprob"] - row["logprob"]))

    def correction(rows):
        traces = (math.prod(lam * capped(row, c_max) for row in rows[:k]) for k in range(len(rows)))
        terms = zip(traces, rows, strict=True)
        return sum(
            _weight(rows[:k], gamma) * c * capped(row, rho_max) * _delta(row, gamma) for k, (c, row) in enumerate(terms)
        )

    here = future[0]
    q = here["reward"] + _gamma(here, gamma) * (here["ahead"] + lam * correction(future[1:]))
    return here["value"] + correction(future), capped(here, rho_max) * (q - here["value"])


def random_run(lengths, *, seed=0, run="a", batch=None):
    """A larger table, a third of whose episodes are truncated. With `batch`, a cut falls every so many rows."""
    rng, lengths = np.random.default_rng(seed), np.asarray(lengths)
    stops, count = lengths.cumsum(), int(lengths.sum())
    row = np.arange(count)
    done = np.isin(row, stops - 1)
    truncated = done & (rng.random(count) < 1 / 3)
    has_final = pl.Series(done | (row % batch == batch - 1) if batch else done)
    return pl.DataFrame(
        {
            "run": run,
            "episode": np.repeat(np.arange(len(lengths)), lengths),
            "step": (row - np.repeat(stops - lengths, lengths)).astype(np.int32),
            "state": rng.normal(size=(count, 2)).astype(np.float32),
            "action": rng.integers(2, size=count),
            "reward": rng.normal(size=count),
            "done": done,
            "logprob": -rng.random(count, np.float32),
            "value": rng.random(count, np.float32),
            "terminated": done & ~truncated,
            "truncated": truncated,
            "final_state": pl.Series(rng.normal(size=(count, 2)).astype(np.float32)).arr.to_list(),
            "final_value": rng.random(count, np.float32),
            "iteration": (row // (batch or count)).astype(np.int32),
        }
    ).with_columns(pl.when(has_final).then(pl.col("final_state", "final_value")))
