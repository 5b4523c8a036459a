"""The report's HTML: one file that holds its data and its scripts, and may load nothing else."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from html import escape
from importlib.metadata import version
from importlib.resources import files
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

import polars as pl
import vl_convert

from trajframe.errors import TrajframeError, short_number
from trajframe.store.files import replace_file

_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"
# In a message: what is in backticks, a function of ours, a flag, or a keyword with its value.
_CODE = re.compile(r"(`[^`]+`|\btj(?:\.\w+)+(?:\([^()]*\))?|(?<!\S)--[a-z][\w-]*|(?<!\S)[a-z_]+=(?:'[^']*'|\w+)?)")
_MESSAGES = ("message", "remedy")
_LONG_CELL = 28


def _libraries() -> str:
    """Vega's scripts. Bundling them takes seconds, so they are kept beside Python's bytecode if that is writable."""
    kept = Path(cache_from_source(__file__)).with_name(f"vega-{version('vl-convert-python')}.zlib")
    with suppress(OSError, zlib.error):
        return zlib.decompress(kept.read_bytes()).decode()
    scripts = vl_convert.javascript_bundle(None)  # type: ignore[arg-type]
    with suppress(TrajframeError):
        replace_file(kept, zlib.compress(scripts.encode()))
    return scripts


def page(title: str, sections: Mapping[str, str]) -> str:
    """`sections` maps a name to HTML."""
    links = "".join(f'<a href="#s{place}">{escape(name)}</a> ' for place, name in enumerate(sections))
    body = "\n".join(f'<section id="s{place}">{content}</section>' for place, content in enumerate(sections.values()))
    style, script = (
        files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("report.css", "report.js")
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)}</title>
<style>{style}</style>
</head>
<body>
<h1>{escape(title)}</h1>
<nav>{links}</nav>
<noscript><p>The charts and the episode browser need JavaScript.</p></noscript>
{body}
<script type="module">{_libraries()}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def chart_html(spec: Mapping[str, Any], level: int = 2) -> str:
    """The chart's title and remarks become HTML, which wraps to the window as a drawing's text cannot."""
    title, drawing = spec.get("title"), {key: value for key, value in spec.items() if key != "title"}
    heading = heading_html(title["text"], level) + remark_html(" ".join(title["subtitle"])) if title else ""
    # With no "<" in it, no run's name can close the element.
    data = json.dumps(drawing, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return f'{heading}<div class="chart"><div></div></div><script type="application/json">{data}</script>'


def heading_html(heading: str, level: int = 2) -> str:
    return f"<h{level}>{escape(heading)}</h{level}>"


def remark_html(remark: str) -> str:
    return f"<p>{_with_code(remark)}</p>"


def terms_html(meanings: Mapping[str, str]) -> str:
    """A line for each term."""
    lines = (f"<div><dt>{escape(term)}</dt> <dd>{_with_code(meaning)}</dd></div>" for term, meaning in meanings.items())
    return f"<dl>{''.join(lines)}</dl>"


def _with_code(message: str) -> str:
    pieces = enumerate(_CODE.split(message))
    return "".join(f"<code>{escape(piece.strip('`'))}</code>" if i % 2 else escape(piece) for i, piece in pieces)


def table_html(rows: Sequence[Sequence[str]], are_numbers: Sequence[bool]) -> str:
    """The first of `rows` has the headings. Only the columns that hold long text are wrapped."""
    kinds = [
        ' class="number"' if is_number else ' class="prose"' if max(map(len, column)) > _LONG_CELL else ""
        for column, is_number in zip(zip(*rows, strict=True), are_numbers, strict=True)
    ]
    writers = [_with_code if name in _MESSAGES else escape for name in rows[0]]

    def line(cells: Sequence[str], tag: str) -> str:
        columns = zip(cells, kinds, writers, strict=True)
        return "".join(f"<{tag}{kind}>{write(cell)}</{tag}>" for cell, kind, write in columns)

    body = "".join(f"<tr>{line(cells, 'td')}</tr>" for cells in rows[1:])
    return f'<div class="scroll"><table><tr>{line(rows[0], "th")}</tr>{body}</table></div>'


def frame_html(table: pl.DataFrame) -> str:
    rows = ([x if isinstance(x, str) else short_number(x) for x in row] for row in table.iter_rows())
    headings = [name.replace("_", " ") for name in table.columns]
    return table_html([headings, *rows], [dtype.is_numeric() for dtype in table.dtypes])
