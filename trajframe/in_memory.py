"""The one entry for a table in memory: whether it is read as it stands, or imported as another tool's file would be.

A table that marks its episodes only under the steps table's own names stands: every verb finds the episodes and
endings that the estimators do. Any other table is imported by `as_steps`, which guesses and says what it guessed.
"""

from collections.abc import Callable, Collection
from typing import Any

import polars as pl

from trajframe.errors import note, option, warn
from trajframe.formats.errors import SourceError
from trajframe.formats.names import MARKER_ROLES, ColumnNames, Options, role_of
from trajframe.formats.sources import Run, is_source, open_runs, select_runs, table_runs
from trajframe.store.parts import Names
from trajframe.table.boundaries import Table, tells_episodes, with_keys
from trajframe.table.flags import FLAGS, flags, holds_numbers
from trajframe.table.schema import COLUMNS, KEY

_EPISODE_ROLES = {*MARKER_ROLES, "run", "lane", "valid", "padding"}
# A column in one of these roles tells nothing new to a table that has the columns beside it.
_IMPLIED_BY = {
    "lane": KEY,
    "start": ("episode",),
    "done": ("terminated", "truncated"),
    "next_state": ("final_state",),
    "next_value": ("final_value",),
    "prob": ("logprob",),
}


def runs_from(given: Any, *, run: Names = None, env: Names = None, **options: Any) -> list[Run]:
    """The chosen runs of a source, or of a table in memory. `options` are those of `open_table`."""
    if not is_source(given):
        return select_runs(table_runs(open_table(given, **options)), run=run, env=env)
    reading: dict[str, Any] = {name: options.get(name) for name in ("columns", "time_limit", "layout")}
    return open_runs(given, run=run, env=env, **reading)


def open_table(
    table: Any,
    *,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    needs: Collection[str] | None = (),
    prepare: Callable[[Table], Table] = lambda steps: steps,
) -> Table:
    """Anything that `as_steps` takes, as a steps table. A lazy table stays lazy unless something must be converted.

    needs: the roles that the verb reads, which are also looked for under other names. None asks for every column of
        the format, in its type and in step order. This never changes the episodes.
    prepare: the verb's own check or change of a table that stands, made before missing keys are worked out.
    """
    options = Options.checked(columns or None, time_limit, layout)
    if not isinstance(table, Table):
        from trajframe.formats.memory import as_polars

        table = as_polars(table)
    chosen = {role for role, name in options.columns.items() if name != role or role not in COLUMNS}
    if not isinstance(table, Table) or layout not in (None, "generic") or chosen & _EPISODE_ROLES:
        return _imported(table, options)
    if options.time_limit and _outlasts(table, options.time_limit):
        return _imported(table, options)
    schema = table.collect_schema()
    found = _roles_under_other_names(schema) - set(options.columns)
    if _marks_episodes_otherwise(table, found):
        try:
            return _imported(table, options)
        except SourceError as error:
            if not tells_episodes(schema):
                raise
            warn(f"the episodes are found from the steps table's own columns alone, since importing failed: {error}")
    steps = prepare(table)
    steps = steps if options.time_limit is None else _with_time_limit(steps, options.time_limit)
    return _converted(steps, options) if needs is None or chosen or found.intersection(needs) else steps


def has_all_boundaries(table: Table) -> bool:
    """Whether the table has all three keys and all three flags, as one that trajframe made does."""
    return {*KEY, *FLAGS} <= set(table.collect_schema())


def _imported(table: Any, options: Options) -> pl.DataFrame:
    from trajframe.formats.memory import as_steps

    return as_steps(table, columns=options.columns, time_limit=options.time_limit, layout=options.layout)


def _roles_under_other_names(schema: pl.Schema) -> set[str]:
    """The roles that columns seem to play, but for those that the table has under the role's name and in its type."""
    roles = set()
    for name, dtype in schema.items():
        role = "lane" if role_of(name) == "env" and dtype.is_numeric() else role_of(name)
        is_own = role in COLUMNS and role in schema
        is_unparsed = name in ("step", "reward", "logprob", *FLAGS) and not holds_numbers(dtype)
        is_implied = role in _IMPLIED_BY and set(_IMPLIED_BY[role]) <= set(schema)
        if role is not None and (is_unparsed or not (is_own or is_implied)):
            roles.add(role)
    return roles


def _marks_episodes_otherwise(table: Table, other_roles: set[str]) -> bool:
    """Whether the table says something about its episodes that only importing understands."""
    schema = table.collect_schema()
    if other_roles & _EPISODE_ROLES:
        return True
    if not tells_episodes(schema):
        from trajframe.formats.assembly.evidence import role_hinted

        return "next_state" in other_roles or any(role_hinted(name) in MARKER_ROLES for name in schema)
    if has_all_boundaries(table) or not {"state", "action", "reward"} <= set(schema):
        return False
    holds_only_state = pl.col("state").is_not_null() & pl.col("action").is_null() & pl.col("reward").is_null()
    return bool(table.lazy().select(holds_only_state.any()).collect().item())


def _outlasts(table: Table, time_limit: int) -> bool:
    """Whether an episode, as it stands, runs past the limit. Then the table's own columns do not tell its episodes."""
    schema = table.collect_schema()
    if not all(holds_numbers(schema[name]) for name in ("step", *FLAGS) if name in schema):
        return False
    return bool(with_keys(table.lazy()).select((pl.col("step") >= time_limit).any()).collect().item())


def _with_time_limit(steps: Table, time_limit: int) -> Table:
    """With a time-out at the limit, where the table's own flags cannot tell a time-out from a termination."""
    schema = steps.collect_schema()
    if "truncated" in schema or {"done", "terminated"} <= set(schema):
        return steps
    if not set(FLAGS) & set(schema):
        note(
            f"the table has no flags, so an episode that is shorter than {option('time_limit')} is unfinished. "
            "If such episodes terminated, give the table to tj.as_steps first."
        )
    at_limit, terminated = pl.col("=step") == time_limit - 1, flags(schema)["terminated"]
    truncated = at_limit & ~terminated.fill_null(False) if "terminated" in schema else at_limit
    ends = {"done": pl.col("=done") | at_limit, "terminated": terminated & ~truncated, "truncated": truncated}
    keyed = with_keys(steps.lazy(), prefix="=").with_columns(**ends)
    return keyed.drop(f"={name}" for name in (*KEY, *FLAGS))


def _converted(steps: Table, options: Options) -> pl.DataFrame:
    """A table that stands, with its other columns under the format's names and in its types."""
    if not tells_episodes(steps.collect_schema()):
        from trajframe.estimators.doubts import taken_for_one_episode

        taken_for_one_episode(1)
    # Given all keys and no true flag, the importer guesses nothing about episodes. The real flags ride along.
    aside = {f"={name}": name for name in FLAGS}
    keyed = with_keys(steps.lazy()).with_columns(**aside, **dict.fromkeys(FLAGS, False))
    converted = _imported(keyed, Options(options.columns, layout=options.layout))
    return converted.with_columns(pl.col(kept).alias(name) for kept, name in aside.items()).drop(aside)
