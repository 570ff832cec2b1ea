"""Programs to explain, and readers that take a picture apart by its geometry alone."""

import functools
import json
import xml.etree.ElementTree as ElementTree

import jsonschema
from support.paths import ROOT, SAMPLES

from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.pipelines import Explanation

PLAN = SAMPLES / "small_attention_plan.json"
SCHEMA = json.loads((ROOT / "docs" / "explain.schema.json").read_text())
SVG = "{http://www.w3.org/2000/svg}"

LARGE = NestedLayout((2, 4), (8, 8), (1, 1), (4, 16), (4, 1), (4, 1), (16, 1))
RESULTS = NestedLayout((2, 1), (1, 2), (1, 1), (4, 16), (4, 1), (1, 0), (16, 1))
HOSTILE = "</title></script><script>window.ran=1</script><img src=x onerror='window.ran=1'>\"&amp;"


@functools.cache
def attention():
    """Small attention by a fixed plan, beside IREE's configs."""
    return Explanation.from_file(SAMPLES / "small_attention.mlir", target="gfx942", plan=PLAN, compare="iree")


def checked(explanation):
    """Its JSON, which must fit the documented schema."""
    document = json.loads(json.dumps(explanation.to_json()))
    jsonschema.validate(document, SCHEMA)
    return document


def layout_in(tile):
    return NestedLayout(**{name: tuple(value) for name, value in tile["layout"].items() if name != "shape"})


def prices(kernel):
    return {(change["source"], change["to"]): change["price"] for change in kernel["changes"]}


def anchored(*layouts, name="tile", attributes="", location=""):
    """A function that takes a tile through each layout in turn."""
    kind = f"tensor<{'x'.join(map(str, layouts[0].shape))}xf32>"
    steps = "\n".join(
        f"%v{i + 1} = iree_vector_ext.to_layout %v{i} to layout({layout}) : {kind} {location}"
        for i, layout in enumerate(layouts)
    )
    return (
        f"func.func @{quoted(name)}(%v0: {kind}) -> {kind} attributes {{{attributes}}} {{\n"
        f"{steps}\nreturn %v{len(layouts)} : {kind}\n}} {location}\n"
    )


def quoted(text):
    return '"' + "".join(f"\\{byte:02X}" for byte in text.encode()) + '"'


def drawn_cells(picture):
    """The label in each cell of the labelled view, by (row, column)."""
    root = ElementTree.fromstring(picture)
    surface = [rect for rect in root.iter(f"{SVG}rect") if "surface" in rect.get("class", "")][-1]
    x, y, width, height = (float(surface.get(name)) for name in ("x", "y", "width", "height"))
    top, left, rows, columns = (
        int(surface.get(f"data-{name}")) for name in ("row", "column", "rows", "columns")
    )
    return {
        (top + int((down - y) / height * rows), left + int((across - x) / width * columns)): text
        for across, down, text in labels_of(picture)
    }


def labels_of(picture):
    """The x, y and text of each cell's label."""
    (cells,) = with_class(picture, "cells")
    for row in cells:
        y = float(row.get("transform").removeprefix("translate(0 ").removesuffix(")"))
        yield from ((float(label.get("x")), y, label.text) for label in row)


def words_of(picture):
    return [each.text for each in ElementTree.fromstring(picture).iter(f"{SVG}text")]


def with_class(picture, name):
    return [each for each in ElementTree.fromstring(picture).iter() if each.get("class") == name]
