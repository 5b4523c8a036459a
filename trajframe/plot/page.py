"""The report's HTML: one file that holds its data and its scripts, and may load nothing else."""

import json
from collections.abc import Mapping
from html import escape
from typing import Any

import polars as pl
import vl_convert

_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: white; max-width: 1440px; margin: 0 auto;
       padding: 24px; }
h1 { font-size: 24px; margin: 0 0 4px; overflow-wrap: anywhere; }
h2 { font-size: 16px; margin: 0 0 8px; }
nav a { margin-right: 14px; color: #2563a8; }
section { margin-top: 24px; padding-top: 20px; border-top: 1px solid #d8dce1; overflow-x: auto; }
.vega-embed { max-width: 100%; box-sizing: border-box; }
svg.marks { max-width: 100%; height: auto; }
table { border-collapse: collapse; font-size: 13px; }
th, td { padding: 4px 12px 4px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eceef1; }
th { vertical-align: bottom; }
td { white-space: nowrap; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
p { color: #6b7280; margin: 6px 0; }
"""
_SCRIPT = """
const actions = {export: true, source: false, compiled: false, editor: false};
for (const data of document.querySelectorAll("script[type='application/json']")) {
  const place = data.previousElementSibling;
  vegaEmbed(place, JSON.parse(data.textContent), {actions, renderer: "svg"})
    .catch(error => { place.textContent = `This chart could not be drawn: ${error}`; });
}
"""


def page(title: str, sections: Mapping[str, str]) -> str:
    """`sections` maps a name to HTML."""
    links = "".join(f'<a href="#s{place}">{escape(name)}</a> ' for place, name in enumerate(sections))
    body = "\n".join(f'<section id="s{place}">{content}</section>' for place, content in enumerate(sections.values()))
    libraries = vl_convert.javascript_bundle(None)  # type: ignore[arg-type]
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{escape(title)}</h1>
<nav>{links}</nav>
<noscript><p>The charts need JavaScript.</p></noscript>
{body}
<script type="module">{libraries}</script>
<script type="module">{_SCRIPT}</script>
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


def table_html(table: pl.DataFrame) -> str:
    kinds = [' class="number"' if dtype.is_numeric() else "" for dtype in table.dtypes]
    head = "".join(
        f"<th{kind}>{escape(name.replace('_', ' '))}</th>" for name, kind in zip(table.columns, kinds, strict=True)
    )
    rows = (
        "".join(f"<td{kind}>{_cell(x)}</td>" for x, kind in zip(row, kinds, strict=True)) for row in table.iter_rows()
    )
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else escape(str(value))
