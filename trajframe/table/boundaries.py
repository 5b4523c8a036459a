"""Where episodes begin and end, and how one can be broken, as polars queries.

`episode_index` is the compiled form of the same rules, for the estimators.
"""

from collections.abc import Collection
from typing import Literal, TypeAlias, TypeVar

import polars as pl

from trajframe.errors import TrajframeError
from trajframe.table.flags import FLAGS, ends_episode, flags
from trajframe.table.schema import KEY

Table: TypeAlias = pl.DataFrame | pl.LazyFrame
Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)
Breakage: TypeAlias = Literal["hole", "repeated_key", "step_after_done"]

UNNAMED_RUN = "run"


class BrokenEpisode(TrajframeError):
    """An episode in which `next_step` comes after `step` and should not. What the raiser cannot tell is None."""

    # polars and pickle rebuild an error from its message alone, so every fact needs a default.
    def __init__(
        self,
        message: str,
        *,
        kind: Breakage | None = None,
        run: object = None,
        episode: object = None,
        step: int | None = None,
        next_step: int | None = None,
    ) -> None:
        super().__init__(message)
        self.kind, self.run, self.episode, self.step, self.next_step = kind, run, episode, step, next_step

    @classmethod
    def between(cls, run: object, episode: object, step: int, next_step: int) -> "BrokenEpisode":
        """The error for a repeated step or a hole."""
        kind: Breakage = "repeated_key" if step == next_step else "hole"
        if kind == "hole":
            fault = f"a hole: step {step + 1} is missing, and the next is {next_step}"
            remedy = "Filter whole episodes, or compute first and filter afterwards"
        else:
            fault = f"step {step} more than once"
            cause = "Keep the run column if the table holds several runs" if run is None else None
            remedy = f"{cause or 'Check the last join or concat'}, or drop the repeated rows"
        message = f"{episode_name(run, episode)} has {fault}. {remedy}."
        return cls(message, kind=kind, run=run, episode=episode, step=step, next_step=next_step)


class NullColumn(TrajframeError):
    """`column` is needed on every row, and is null on `count` of them."""

    def __init__(self, message: str, *, column: str | None = None, count: int | None = None) -> None:
        super().__init__(message)
        self.column, self.count = column, count

    @classmethod
    def of(cls, name: str, values: pl.Series, remedy: str) -> "NullColumn":
        count = values.null_count()
        return cls(f"{name} is null on {count:,} of {len(values):,} rows. {remedy}.", column=name, count=count)


def episode_name(run: object, episode: object) -> str:
    return f"episode {episode}" if run is None else f"run {run!r}, episode {episode}"


def require_table(steps: object, caller: str) -> None:
    if not isinstance(steps, Table):
        raise TrajframeError(
            f"{caller} takes a polars DataFrame or LazyFrame, not {type(steps).__name__}. "
            "Open files with tj.scan(source), or convert other tables with tj.as_steps(table)."
        )


def require_columns(present: Collection[str], needed: Collection[str], caller: str) -> None:
    if missing := [name for name in needed if name not in present]:
        raise TrajframeError(f"{caller} needs the column {missing[0]!r}, and the table has only: {', '.join(present)}.")


def tells_episodes(columns: Collection[str]) -> bool:
    """Whether any of these columns could tell a run's episodes apart."""
    return any(name in columns for name in ("episode", "step", *FLAGS))


def starts_episode(ends: pl.Expr, step: pl.Expr | None = None) -> pl.Expr:
    """Where rows in time order, with no episode numbers, begin anew: after an end, and where `step` does not rise.

    It is false on the first row.
    """
    starts = ends.shift(1, fill_value=False)
    return starts if step is None else starts | (step <= step.shift(1)).fill_null(False)


def steps_since(starts: pl.Expr) -> pl.Expr:
    """0, 1, 2, … from the first row and from each of `starts`."""
    row = pl.int_range(pl.len())
    return row - (row * starts).cum_max()


def with_keys(steps: Frame, *, prefix: str = "") -> Frame:
    """`steps` with `run`, `episode`, `step` and the three `flags`, whichever of them it lacked. Rows keep their order.

    Without `episode`, they are found by `starts_episode` in each run's row order. Without `step`, an episode's rows are
    in order. Without `run`, the run is called "run". With a `prefix`, all six are added under prefixed names, and the
    table's own columns stay as they are.
    """
    schema = steps.collect_schema()
    runs: list[str] = ["run"] if "run" in schema else []
    starts = starts_episode(ends_episode(schema), pl.col("step") if "step" in schema else None)

    keys: dict[str, pl.Expr] = {}
    if "episode" not in schema:
        keys["episode"] = _within(starts.cast(pl.Int64).cum_sum(), runs)
    if "step" not in schema and "episode" in schema:
        keys["step"] = _within(pl.int_range(pl.len()), [*runs, "episode"]).cast(pl.Int32)
    elif "step" not in schema:
        keys["step"] = _within(steps_since(starts), runs).cast(pl.Int32)
    if not runs:
        keys["run"] = pl.lit(UNNAMED_RUN)
    if prefix:
        keys |= {name: pl.col(name) for name in KEY if name in schema}
    return steps.with_columns(column.alias(prefix + name) for name, column in (keys | flags(schema)).items())


def _within(expression: pl.Expr, keys: list[str]) -> pl.Expr:
    return expression.over(keys) if keys else expression


def continues_episode(schema: pl.Schema, *, last_step: str = "step") -> pl.Expr:
    """Whether a row is the step after the row above, which did not end their episode. It needs `episode` and `step`.

    Where a row stands for several steps, `step` is its first, and the column `last_step` has its last.
    """
    same = [pl.col(name).eq_missing(pl.col(name).shift()) for name in ("run", "episode") if name in schema]
    is_next = pl.col("step") - 1 == pl.col(last_step).shift()
    return pl.all_horizontal(*same, is_next, ~ends_episode(schema).shift()).fill_null(False)


def is_consecutive() -> pl.Expr:
    """An aggregation: whether an episode has each step from its first to its last exactly once, in any row order."""
    step = pl.col("step").cast(pl.Float64)
    # Counting distinct steps would hold every row in memory. These differences of 64-bit hashes stream, and they
    # cancel out, but for the two ends, only along an unbroken chain of steps.
    cancels = ((step + 1).hash() - step.hash()).sum() == (step.max() + 1).hash() - step.min().hash()
    return (cancels & (step.max() - step.min() + 1 == pl.len())).fill_null(False)


def goes_on_after_done() -> pl.Expr:
    """An aggregation of rows `with_keys`: whether an episode has a step after a row that ends it."""
    ends = ends_episode(dict.fromkeys(FLAGS, pl.Boolean()))
    return (pl.when(ends).then("step").min() < pl.max("step")).fill_null(False)


def is_broken() -> pl.Expr:
    """An aggregation of rows `with_keys`: whether an episode has a null key, a hole, a repeat or a step too many."""
    return ~is_consecutive() | goes_on_after_done() | pl.col("episode").is_null().any()


def stretches(rows: pl.DataFrame) -> pl.DataFrame:
    """A row for each stretch of steps that continue one another, among one run's `rows` in key order.

    It has the `episode`, the `first` and `last` step, and the last row's flags, with `done` for any end. The stretches
    of a run's files can be concatenated, and then judged by `holes`, `repeats` and `steps_after_done`.
    """
    rows = rows.select(
        "episode", pl.col("step").cast(pl.Int64), **flags(rows.schema) | {"done": ends_episode(rows.schema)}
    )
    rows = rows.with_columns(starts=~continues_episode(rows.schema))
    step, starts = pl.col("step"), pl.col("starts")
    ends = starts.shift(-1, fill_value=True)
    return rows.select(pl.col("episode", *FLAGS).filter(ends), first=step.filter(starts), last=step.filter(ends))


def holes(stretches: pl.DataFrame) -> pl.DataFrame:
    """Each stretch that comes after a hole, with the first missing `step`. It needs `episode`, `first` and `last`."""
    missing = pl.col("reached") + 1
    return _of_split_episodes(stretches).filter(pl.col("first") > missing).with_columns(step=missing)


def require_no_holes(stretches: pl.DataFrame, run: str) -> None:
    if len(found := holes(stretches)):
        raise BrokenEpisode.between(run, *found.select("episode", "reached", "first").row(0))


def repeats(stretches: pl.DataFrame) -> pl.DataFrame:
    """A row for each `step` that an earlier stretch has too, with its stretch's columns."""
    return _each_step(stretches, pl.col("first"), pl.min_horizontal("last", "reached"))


def steps_after_done(stretches: pl.DataFrame) -> pl.DataFrame:
    """A row for each `step` that comes after its episode's end, with its stretch's columns."""
    end = pl.col("last").filter("done").min().over("episode")
    return _each_step(stretches, pl.max_horizontal("first", end + 1), pl.when(end.is_not_null()).then("last"))


def _of_split_episodes(stretches: pl.DataFrame) -> pl.DataFrame:
    """The stretches of episodes that have several, in order, each with the step that the earlier ones `reached`."""
    split = stretches.filter(pl.col("episode").is_duplicated()).sort("episode", "first", "last")
    return split.with_columns(reached=pl.col("last").cum_max().shift().over("episode"))


def _each_step(stretches: pl.DataFrame, start: pl.Expr, stop: pl.Expr) -> pl.DataFrame:
    spans = _of_split_episodes(stretches).with_columns(step=start, stop=stop)
    spans = spans.filter(pl.col("reached").is_not_null(), pl.col("step") <= pl.col("stop"))
    return spans.with_columns(pl.int_ranges("step", pl.col("stop") + 1)).drop("stop").explode("step")
