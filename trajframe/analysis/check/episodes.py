"""Faults in how rows make up episodes. They are judged on a whole run, from a row for each stretch of steps."""

from collections.abc import Iterator

import polars as pl

from trajframe.analysis.check.findings import Finding, found_in

# With no known limit, fewer or shorter episodes of one length are too likely to be the task's own doing.
_LEAST_PILE = 3
_LEAST_LIMIT = 20


def stretches(rows: pl.DataFrame, file: str | None) -> pl.DataFrame:
    """A row for each stretch of consecutive steps, which a done row also ends. `rows` are in key order."""
    episode, step = pl.col("episode"), pl.col("step").cast(pl.Int64)
    ends = ((episode.shift(-1) != episode) | (step.shift(-1) != step + 1) | pl.col("done")).fill_null(True)
    return rows.select(
        pl.col("episode", "done", "terminated", "truncated").filter(ends),
        first=step.filter(ends.shift(fill_value=True)),
        last=step.filter(ends),
        file=pl.lit(file, pl.Categorical),
    )


def broken_keys(table: pl.DataFrame) -> Iterator[Finding]:
    """Holes, repeated keys and steps after done."""
    first, last, reached, ended = pl.col("first"), pl.col("last"), pl.col("reached"), pl.col("ended")
    table = table.filter(pl.col("episode").is_duplicated()).sort("episode", "first", "last")
    table = table.with_columns(
        step=first,
        reached=last.cum_max().shift().over("episode"),
        ended=last.filter("done").min().over("episode"),
    )
    holes = table.filter(first > reached + 1).with_columns(step=reached + 1)
    yield from found_in(holes, "error", "hole", "steps are missing inside an episode")

    def each_step(start: pl.Expr, stop: pl.Expr) -> pl.DataFrame:
        steps = pl.int_ranges(start, stop + 1).alias("step")
        return table.filter(start <= stop, reached.is_not_null()).select("episode", steps, "file").explode("step")

    repeats = each_step(first, pl.min_horizontal(last, reached))
    yield from found_in(repeats, "error", "repeated_key", "two rows have the same run, episode and step")
    late = each_step(pl.max_horizontal(first, ended + 1), pl.when(ended.is_not_null()).then(last))
    yield from found_in(late, "error", "step_after_done", "an episode goes on after its done row")


def time_limits(table: pl.DataFrame, limit: int | None) -> Iterator[Finding]:
    """Episodes that terminate at the known time `limit`, or else pile up at one greatest length."""
    ends = table.filter("done").with_columns(step="last", length=pl.col("last") + 1)
    longest = table.select(pl.col("last").max() + 1).item()
    reaching = ends.filter(length=limit if limit is not None else longest)
    terminated = reaching.filter("terminated")
    if limit is not None and longest <= limit and (unmarked := terminated.filter(~pl.col("truncated"))).height:
        # A task can end on the very step of the limit, and some tools then keep only one flag.
        severity = "error" if 2 * unmarked.height > reaching.height > 1 else "warning"
        message = f"episodes that reach the time limit of {limit:,} steps are terminated and not truncated"
        yield from found_in(unmarked, severity, "time_limit_as_termination", message)
    elif terminated.height == reaching.height and _is_pile(ends["length"], reaching.height, longest, limit):
        message = f"episodes terminate after exactly {longest:,} steps and none goes further, as under a time limit"
        yield from found_in(terminated, "warning", "time_limit_as_termination", message)


def _is_pile(lengths: pl.Series, count: int, longest: int, limit: int | None) -> bool:
    if count < _LEAST_PILE or longest < _LEAST_LIMIT or limit not in (None, longest):
        return False
    if count == len(lengths):
        # A fixed policy can take the same number of steps every time, but people choose round limits.
        return limit is not None or longest % 10 == 0 or longest % 25 == 0 or longest.bit_count() == 1
    just_below = lengths.is_between(longest - 5, longest - 1).sum()
    return count > just_below
