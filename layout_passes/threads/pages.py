"""Finds the pages of a paged tile that a thread touches. It looks up only those.

With pages of 16 rows, say a copy's lanes start in rows 0 to 7, and take every eighth row. Their third access
is then in page 1, whichever lane makes it, so all make the same lookup. Had they started in rows 0 to 31,
each would have to work out its own page.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree.compiler import ir

from layout_passes.dialect.global_ops import GlobalOp
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.rewriting import clone_ops
from layout_passes.ir.walking import body_of, children
from layout_passes.isa.traffic import highest_origin

__all__ = ["count_of_pages", "offset_of_page", "page_and_place"]

_Position = tuple[Int | int, ...]


def offset_of_page(builder: Builder, pages: ir.Value, numbers: Sequence[Int | int]) -> Int:
    """One element of `pages`, which the guards have seen to be computed from its position alone."""
    position = tuple(builder.integer(number).value for number in numbers)

    def look_up() -> ir.Value:
        *ops, end = children(body_of(pages.owner.operation))
        indices = {op.result: position[op.attributes["dim"].value] for op in ops if op.name == "linalg.index"}
        values = clone_ops([op for op in ops if op.name != "linalg.index"], builder.point, indices)
        return values.get(end.operands[0], end.operands[0])

    return Int(builder, builder.once(("page", pages, position), look_up))


def count_of_pages(access: GlobalOp | None) -> int:
    return math.prod(access.offset.type.shape) if access is not None and access.page else 1


def page_and_place(
    shape: Sequence[int],
    page: Sequence[int],
    layout: NestedLayout | None,
    origin: Sequence[Int | int],
    offsets: Sequence[int],
) -> tuple[_Position, _Position, tuple[int, ...]]:
    """The number of the page that holds `origin + offsets`, and those two again, from that page's start.

    `layout` is given if `origin` is the thread's own in it.
    """
    found: list[tuple[Int | int, Int | int, int]] = []
    for dim, (size, start, offset) in enumerate(zip(page, origin, offsets, strict=True)):
        if size == shape[dim] or (layout and highest_origin(layout, dim) + offset % size < size):
            found.append((offset // size, start, offset % size))
            continue
        # A lane's adjacent rows are in one page, as far as both lengths allow.
        in_block = offset % math.gcd(size, layout.element_tile[dim]) if layout else 0
        place = start + (offset % size - in_block)
        found.append((place // size + offset // size, place % size, in_block))
    numbers, starts, rests = zip(*found, strict=True)
    return numbers, starts, rests
