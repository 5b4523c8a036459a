"""`trajframe describe`."""

from typing import Annotated, Any

import typer

from trajframe.cli import options
from trajframe.cli.options import SourceArgument, passes_on
from trajframe.cli.output import print_json, print_result, print_table
from trajframe.errors import printable, short_number

EXAMPLE = "trajframe describe runs"
# Two tables, since one that held all this beside a run's name would not fit in 80 columns.
_COUNTS = {name: name for name in ("steps", "episodes", "terminated", "truncated", "unfinished")}
_RETURNS = {
    "mean": "mean_return",
    "std": "std_return",
    "min": "min_return",
    "IQM": "iqm_return",
    "max": "max_return",
    "last 100": "last_100_return",
}
_MOST_ENTRIES = 64
_ByEntry = Annotated[bool, typer.Option("--columns", help="Summarise each entry of state and action instead.")]


@passes_on(**options.CHOOSING, **options.READING)
def command(source: SourceArgument, by_entry: _ByEntry = False, *, as_json: bool, **keywords: Any) -> None:
    """Summarise each run: its steps, episodes, endings and returns."""
    if by_entry:
        return _print_column_stats(source, as_json, keywords)
    from trajframe import describe

    rows = describe(source, **keywords).to_dicts()
    if as_json:
        print_json(rows)
        return
    print_result(_table("run", _COUNTS, rows), "", _table("episode return", _RETURNS, rows), "")
    left_out = sum(row["incomplete"] for row in rows)
    print_result(f"Returns are of complete episodes; {left_out:,} incomplete left out.")


def _print_column_stats(source: list[str], as_json: bool, keywords: dict[str, Any]) -> None:
    from trajframe import column_stats
    from trajframe.analysis.inputs import Opened
    from trajframe.formats.sources import open_runs

    stats = column_stats(Opened(source, open_runs(source, **keywords)))
    if as_json:
        return print_json(stats.to_dicts())
    shown = stats.group_by("column", maintain_order=True).head(_MOST_ENTRIES).drop("column")
    rows = [[entry, *map(short_number, figures)] for entry, *figures in shown.rows()]
    print_table([shown.columns, *rows], [name != "entry" for name in shown.columns])
    if left_out := len(stats) - len(shown):
        print_result("", f"{left_out:,} more entries are left out. --json has them all.")


def _table(corner: str, columns: dict[str, str], rows: list[dict[str, Any]], width: int = 80) -> str:
    """Runs under their environments. A name that is too long for its column gets a line of its own."""
    from rich.cells import cell_len

    cells = {row["run"]: [short_number(row[name]) for name in columns.values()] for row in rows}
    widths = [max(map(len, column)) + 2 for column in zip(columns, *cells.values(), strict=True)]
    first = min(max(len(corner), *(cell_len(printable(str(name))) + 2 for name in cells)), width - sum(widths))

    def line(name: str, texts: list[str]) -> str:
        lead = name + " " * (first - cell_len(name)) if cell_len(name) <= first else f"{name}\n{'':{first}}"
        return lead + "".join(text.rjust(room) for text, room in zip(texts, widths, strict=True))

    lines = [line(corner, list(columns))]
    for env in dict.fromkeys(row["env"] for row in rows):
        lines.append(env or "unknown environment")
        lines += [line(f"  {printable(str(row['run']))}", cells[row["run"]]) for row in rows if row["env"] == env]
    return "\n".join(lines)
