"""The report's HTML: one file that holds its data and its scripts, and may load nothing else."""

import json
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any

import polars as pl
import vl_convert

from trajframe.errors import short_number

_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"


def libraries_from_a_process() -> str | None:
    """Vega's scripts, or None if that fails. Bundling them takes seconds, and in this process would hold the GIL."""
    code = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle(None).encode())"
    try:
        return subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, check=True).stdout.decode()
    except (OSError, subprocess.CalledProcessError):
        return None


def page(title: str, sections: Mapping[str, str], libraries: str | None = None) -> str:
    """`sections` maps a name to HTML."""
    links = "".join(f'<a href="#s{place}">{escape(name)}</a> ' for place, name in enumerate(sections))
    body = "\n".join(f'<section id="s{place}">{content}</section>' for place, content in enumerate(sections.values()))
    style, script = (
        files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("report.css", "report.js")
    )
    libraries = libraries or vl_convert.javascript_bundle(None)  # type: ignore[arg-type]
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
<script type="module">{libraries}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def chart_html(spec: Mapping[str, Any]) -> str:
    # With no "<" in it, no run's name can close the element.
    data = json.dumps(spec, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return f'<div></div><script type="application/json">{data}</script>'


def heading_html(heading: str) -> str:
    return f"<h2>{escape(heading)}</h2>"


def remark_html(remark: str) -> str:
    return f"<p>{escape(remark)}</p>"


def table_html(rows: Sequence[Sequence[str]], are_numbers: Sequence[bool], prose: Collection[str] = ()) -> str:
    """The first of `rows` has the headings. Only the columns that are `prose` are wrapped."""
    kinds = [
        ' class="number"' if is_number else ' class="prose"' if name in prose else ""
        for name, is_number in zip(rows[0], are_numbers, strict=True)
    ]

    def line(cells: Sequence[str], tag: str) -> str:
        return "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for cell, kind in zip(cells, kinds, strict=True))

    body = "".join(f"<tr>{line(cells, 'td')}</tr>" for cells in rows[1:])
    return f'<div class="scroll"><table><tr>{line(rows[0], "th")}</tr>{body}</table></div>'


def frame_html(table: pl.DataFrame, prose: Collection[str] = ()) -> str:
    rows = ([x if isinstance(x, str) else short_number(x) for x in row] for row in table.iter_rows())
    headings = [name.replace("_", " ") for name in table.columns]
    return table_html([headings, *rows], [dtype.is_numeric() for dtype in table.dtypes], prose)
