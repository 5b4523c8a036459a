"""Steps tables with holes, unfinished episodes and shuffled rows, and a slow loop that finds their stretches."""

import numpy as np
import polars as pl
from hypothesis import strategies as st

SCHEMA = {
    "run": pl.String,
    "episode": pl.Int64,
    "step": pl.Int32,
    "state": pl.Array(pl.Float32, 2),
    "action": pl.Int64,
    "reward": pl.Float64,
    "value": pl.Float32,
    "done": pl.Boolean,
    "terminated": pl.Boolean,
    "truncated": pl.Boolean,
    "final_state": pl.List(pl.Float32),
    "final_value": pl.Float32,
}


def ragged_table(seed, *, holes=True, shuffled=True):
    """Two runs of a few episodes, which are terminated, truncated or unfinished. Some have no final state or value.

    `action` is a number n from 1 that no other row has. The state is [n, -n], the reward n / 2 and the value 10 n. What
    follows the row has n + 1. With `holes`, a fifth of the rows are missing, be they first, last or in between.
    """
    rng, rows, n = np.random.default_rng(seed), [], 0
    for run in ("b", "a"):
        for episode in range(rng.integers(1, 4)):
            length, ending = rng.integers(1, 8), rng.choice(["terminated", "truncated", "unfinished"])
            for step in range(length):
                n, is_last = n + 1, step == length - 1
                terminated, truncated = (bool(is_last and ending == kind) for kind in ("terminated", "truncated"))
                has_final = is_last and rng.random() < 0.7
                final_state = [n + 1, -n - 1] if has_final else None
                final_value = 10 * (n + 1) if has_final and not terminated else None
                flags = (terminated or truncated, terminated, truncated)
                if not (holes and rows and rng.random() < 0.2):
                    rows.append((run, episode, step, [n, -n], n, n / 2, 10 * n, *flags, final_state, final_value))
            n += 1
    steps = pl.DataFrame(rows, SCHEMA, orient="row")
    return steps[rng.permutation(len(rows))] if shuffled else steps


def ragged_tables(*, holes=None):
    """A Hypothesis strategy. By default some tables have holes and some do not."""
    with_holes = st.booleans() if holes is None else st.just(holes)
    return st.builds(ragged_table, st.integers(0, 2**32), holes=with_holes, shuffled=st.booleans())


def slow_stretches(steps):
    """The rows as dicts in key order, in a list for each stretch of steps that follow one another."""
    stretches, expected = [], None
    for row in sorted(steps.to_dicts(), key=lambda row: (row["run"], row["episode"], row["step"])):
        if (row["run"], row["episode"], row["step"]) != expected:
            stretches.append([])
        stretches[-1].append(row)
        expected = None if row["done"] else (row["run"], row["episode"], row["step"] + 1)
    return stretches
