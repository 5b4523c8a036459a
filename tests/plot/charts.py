"""Reading a chart back: the data of its marks, and the text that it renders."""

from xml.etree import ElementTree

import polars as pl
import vl_convert


def marks(chart, kind):
    """For each panel, the data of each of its marks of one kind."""
    spec = chart.to_dict()

    def walk(view, data):
        data = view.get("data", data)
        if view.get("mark", {}).get("type") == kind:
            yield pl.DataFrame(spec["datasets"][data["name"]], infer_schema_length=None)
        for inner in [*view.get("layer", []), *([view["spec"]] if "spec" in view else [])]:
            yield from walk(inner, data)

    return [list(walk(panel, spec.get("data"))) for panel in spec["concat"]]


def svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter() if element.text]


def texts(chart):
    return svg_texts(vl_convert.vegalite_to_svg(chart.to_dict()))
