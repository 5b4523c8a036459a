"""A comparison as a table for people to read, and as a CSV, Markdown or LaTeX file in which text stays text."""

import re
from collections.abc import Callable
from typing import Any

import polars as pl

from trajframe.errors import printable, short_number
from trajframe.formats.exports.csv import guarded

_HEADINGS = {"iqm": "IQM", "p_improvement": "P(improvement)"}
# The columns of each estimate's interval.
INTERVALS = {
    "mean": ("mean_low", "mean_high"),
    "iqm": ("iqm_low", "iqm_high"),
    "p_improvement": ("p_low", "p_high"),
    "difference": ("difference_low", "difference_high"),
}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`'"},  # after a line break or a letter, they combine
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "±": r"$\pm$",
    "|": r"\textbar{}",
    # pdfLaTeX knows no Greek outside mathematics, and these are the field's names for its settings.
    **{
        letter: f"$\\{name}$"
        for letter, name in zip(
            "αβγδεηθλμπρστ",
            "alpha beta gamma delta epsilon eta theta lambda mu pi rho sigma tau".split(),  # noqa: SIM905
            strict=True,
        )
    },
}


def readable(comparison: pl.DataFrame, escape: Callable[[str], str] = str, minus: str = "-") -> list[list[str]]:
    """The headings and then the rows, with each interval beside its estimate. Labels go through `escape`.

    If there is a column `std`, it stands beside the mean in place of its interval.
    """

    def number(value: float | None) -> str:
        return short_number(value) if value is None or value >= 0 else minus + short_number(-value)

    def cell(row: dict[str, Any], name: str) -> str:
        if name in keys or name == "baseline":
            return "-" if row[name] is None else escape(_one_line(row[name]))
        if name == "mean" and has_std and row["std"] is not None:
            return f"{number(row[name])} {escape('±')} {number(row['std'])}"
        low, high = (row[end] for end in INTERVALS[name]) if name in INTERVALS else (None, None)
        return number(row[name]) + ("" if low is None else f" [{number(low)}, {number(high)}]")

    keys = comparison.columns[: comparison.columns.index("runs")]
    results = comparison.columns[len(keys) :]
    names = [*keys, *(name for name in results if name in ("runs", "episodes", "pairs", *INTERVALS))]
    has_std = "std" in results
    if (comparison["envs"] > 1).any():
        names.insert(len(keys) + 1, "envs")
    if comparison["p_improvement"].count():
        names.append("baseline")
    else:
        names.remove("p_improvement")
    titles = _HEADINGS | ({"mean": f"mean {escape('±')} std"} if has_std else {})
    headings = [escape(_one_line(name)) if name in keys else titles.get(name, name) for name in names]
    return [headings, *([cell(row, name) for name in names] for row in comparison.iter_rows(named=True))]


def are_numbers(comparison: pl.DataFrame) -> list[bool]:
    """Which columns of `readable` hold numbers."""
    keys = comparison.columns.index("runs")
    return [place >= keys and name != "baseline" for place, name in enumerate(readable(comparison)[0])]


def _one_line(label: object) -> str:
    return printable(str(label)).replace("\n", " ")


def as_csv(comparison: pl.DataFrame) -> str:
    """Every column, with every digit."""
    names = guarded(pl.Series(comparison.columns))
    columns = [guarded(column) if column.dtype == pl.String else column for column in comparison]
    return pl.DataFrame([column.alias(name) for column, name in zip(columns, names, strict=True)]).write_csv()


def as_markdown(comparison: pl.DataFrame) -> str:
    headings, *rows = readable(comparison, lambda text: re.sub(r"[\\`*_\[\]<>|&~$!:@#]", r"\\\g<0>", text))
    rule = ["---:" if is_number else "---" for is_number in are_numbers(comparison)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, rule, *rows))


def as_latex(comparison: pl.DataFrame) -> str:
    """A `tabular` that needs no package."""

    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(character, character) for character in text))

    headings, *rows = (" & ".join(cells) + r" \\" for cells in readable(comparison, escape, minus="$-$"))
    alignment = "".join("r" if is_number else "l" for is_number in are_numbers(comparison))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", headings, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


WRITERS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
