import json
import math
import re
import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import pytest
from explain_support import LARGE, RESULTS, SVG, attention, drawn_cells, with_class, words_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paths import SAMPLES

from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.pipelines import Explanation


@pytest.mark.shared
def test_drawn_cells_are_amds(shared):
    # RDNA4 numbers K differently for 16-bit inputs, in A and B alike, which leaves the sum unchanged.
    rdna4_k = [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15]
    compared = 0
    for path in sorted((shared / "amd_layouts").glob("*.json")):
        for name, tables in json.loads(path.read_text()).items():
            explanation, intrinsic = Explanation.from_intrinsic(name), Intrinsic.named(name)
            for operand, key in enumerate("ABC"):
                shape, want = intrinsic.layout(operand).shape, {}
                for lane, slots in enumerate(tables[key]):
                    for slot, element in enumerate(slots):
                        if name.startswith("WMMAR4") and "16" in intrinsic.lhs_type and key != "C":
                            element[1 - operand] = rdna4_k[element[1 - operand]]
                        flat = sum(i * math.prod(shape[dim + 1 :]) for dim, i in enumerate(element))
                        want.setdefault(flat, (str(lane), str(slot)))
                lanes, slots = (drawn_cells(explanation.to_svg(key, by=by)) for by in ("lane", "register"))
                got = {flat: (lanes[cell], slots[cell]) for flat, cell in enumerate(sorted(lanes))}
                assert got == want, f"{name} {key}"
                compared += 1
    assert compared == 43 * 3


@st.composite
def layouts(draw):
    rank = draw(st.integers(1, 3))
    tiles = [[draw(st.sampled_from([1, 1, 1, 2, 3])) for _ in range(rank)] for _ in range(5)]

    def strides(counts):
        order, result, stride = draw(st.permutations(range(rank))), [0] * rank, draw(st.integers(1, 2))
        for dim in order:
            result[dim], stride = stride, stride * counts[dim]
        return result

    return NestedLayout(*tiles, strides(tiles[0]), strides(tiles[3]))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(layouts().filter(lambda layout: math.prod(layout.shape) <= 300))
def test_each_cell_shows_the_lowest_owner_that_the_layout_gives(layout):
    want = {}
    for subgroup in range(layout.subgroup_count):
        for lane in range(layout.lane_count):
            for register, element in enumerate(layout.elements(subgroup, lane)):
                want.setdefault(element, {"subgroup": subgroup, "lane": lane, "register": register})
    for by in ("subgroup", "lane", "register"):
        cells = drawn_cells(Explanation.from_layout(layout).to_svg(by=by))
        assert [cells[cell] for cell in sorted(cells)] == [str(want[each][by]) for each in sorted(want)]


def _paint_at(picture, row, column):
    """The paints that cover the middle of an element, bottom first: filled blocks, and dashed level lines."""
    x, y, paints = column + 0.5, row + 0.5, []
    for path in ElementTree.fromstring(picture).find(f".//{SVG}svg").iter(f"{SVG}path"):
        for block in re.findall(r"M([\d.]+) ([\d.]+)h([\d.]+)v([\d.]+)", path.get("d")):
            left, top, width, height = map(float, block)
            if left <= x < left + width and top <= y < top + height:
                paints.append((path.get("fill"), path.get("opacity")))
        if path.get("stroke-dasharray"):
            dash, gap = map(float, path.get("stroke-dasharray").split())
            for line in re.findall(r"M([\d.]+) ([\d.]+)H([\d.]+)", path.get("d")):
                left, middle, right = map(float, line)
                is_on_line = abs(y - middle) < float(path.get("stroke-width")) / 2 and left <= x < right
                if is_on_line and (x - left) % (dash + gap) < dash:
                    paints.append(path.get("stroke"))
    return tuple(paints)


def _labels_and_paints(layout, by):
    picture = Explanation.from_layout(layout).to_svg(by=by)
    return {(label, _paint_at(picture, *cell)) for cell, label in drawn_cells(picture).items()}


@pytest.mark.parametrize("by", ["lane", "subgroup", "register"])
def test_cells_share_a_colour_exactly_when_they_share_a_label(by):
    pairs = _labels_and_paints(replace(RESULTS, thread_tile=(4, 4), thread_strides=(4, 1)), by)
    assert len(pairs) == len({label for label, _ in pairs}) == len({paint for _, paint in pairs}) > 1


def test_a_lane_has_one_colour_in_every_tile():
    shapes = [((4, 16), (16, 1)), ((8, 8), (1, 8)), ((32, 2), (1, 32))]
    plain = NestedLayout((1, 1), (1, 2), (1, 1), (1, 1), (1, 2), (0, 0), (0, 0))
    tiles = [replace(plain, thread_tile=tile, thread_strides=strides) for tile, strides in shapes]
    first, *others = (_labels_and_paints(tile, "lane") for tile in tiles)
    assert others == [first, first] and len({paint for _, paint in first}) == len(first) == 64


def test_a_picture_shows_the_element_that_was_asked_about_and_says_whose_it_is():
    picture = Explanation.from_layout(LARGE).with_element([200, 300]).to_svg()
    ((subgroup, lane, register),) = LARGE.owners((200, 300))
    assert drawn_cells(picture)[200, 300] == str(lane) and len(with_class(picture, "pointed")) == 2
    assert f"Marked: tile[200, 300]: subgroup {subgroup}, lane {lane}, register {register}" in words_of(
        picture
    )
    (kernel,) = attention().to_json()["kernels"]
    whose = [kernel["name"], f"{SAMPLES / 'small_attention.mlir'} · gfx942 · from a plan file"]
    assert all(words_of(attention().to_svg(name))[-2:] == whose for name in ("flow", "K", "K reads"))


def test_a_large_tile_is_folded():
    explanation = Explanation.from_layout(LARGE)
    cells = drawn_cells(explanation.to_svg())
    assert len(cells) == 256 and cells[5, 3] == "19"
    assert 'data-rows="256" data-columns="512"' in explanation.to_svg()
    assert len(explanation.to_html()) < 200_000
    assert len(explanation.to_text().splitlines()) < 20


def test_the_terminal_grid_has_one_entry_for_each_run():
    text = Explanation.from_layout(RESULTS).to_text()
    assert "    4-7 | " + " ".join(map(str, range(16, 32))) in text
    assert "  16-31 |    1" in Explanation.from_layout(RESULTS).to_text(by="subgroup")


def test_elements_that_no_lane_holds_are_shown_and_counted():
    explanation = Explanation.from_layout(
        NestedLayout((1, 1), (1, 1), (1, 1), (2, 2), (1, 1), (0, 0), (1, 1))
    )
    assert drawn_cells(explanation.to_svg()) == {(0, 0): "0", (0, 1): "·", (1, 0): "·", (1, 1): "1"}
    assert "no lane holds 2 of the elements" in explanation.to_json()["warnings"][0]
    assert "nothing holds it" in explanation.with_element([0, 1]).to_text()
