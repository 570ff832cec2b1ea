"""Moving values between the lanes of a subgroup."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import vector

from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.threads.registers import Registers, Thread, natural_fragments, ownership

__all__ = ["Combine", "Undistributable", "across_lanes", "converted", "from_partner", "lane_masks"]

Combine = Callable[[ir.Value, ir.Value], ir.Value]


class Undistributable(Exception):
    """Why an op cannot become per-thread code. The caller knows the op's location."""


def lane_masks(layout: NestedLayout, dim: int) -> list[int]:
    """The bits of the lane number that tell apart the lanes along `dim`."""
    return [layout.thread_strides[dim] << bit for bit in range((layout.thread_tile[dim] - 1).bit_length())]


def from_partner(thread: Thread, values: ir.Value, mask: int) -> ir.Value:
    """What the lane whose number differs in the bits `mask` has in `values`."""
    builder = thread.builder
    packed = thread.words(values)
    swapped = [
        thread.family.swap(thread, thread.extract(packed, i), mask) for i in range(packed.type.shape[0])
    ]
    return builder.value(vector.BitCastOp, values.type, thread.vector_of(swapped))


def across_lanes(thread: Thread, values: ir.Value, masks: Sequence[int], combine: Combine) -> ir.Value:
    for mask in masks:
        values = combine(values, from_partner(thread, values, mask))
    return values


def converted(held: Registers, layout: NestedLayout) -> Registers:
    """`held` in `layout`: free if the owners are the same, or by pairs of lanes pooling what they have."""
    differing = [dim for dim in range(layout.rank) if ownership(held.layout, dim) != ownership(layout, dim)]
    if not differing:
        return held
    thread, dim = held.thread, differing[0]
    pooled = (*ownership(held.layout, dim)[:3], 1, 0, 1) == ownership(layout, dim)
    if len(differing) > 1 or held.layout.thread_tile[dim] != 2 or not pooled:
        raise Undistributable(
            f"a tile in {held.layout} is used in {layout}; give both one layout, or pass the tile through "
            "shared memory"
        )
    (mask,), run = lane_masks(held.layout, dim), held.layout.element_tile[dim]
    is_second = (thread.lane // mask % 2).compare("ne", 0)
    fragments = []
    for elements in natural_fragments(held.layout):
        own = held.take(elements)
        theirs = from_partner(thread, own, mask)
        later = tuple((*each[:dim], each[dim] + run, *each[dim + 1 :]) for each in elements)
        fragments.append((elements, _select_words(thread, is_second, theirs, own)))
        fragments.append((later, _select_words(thread, is_second, own, theirs)))
    return Registers(thread, layout, held.element, fragments)


def _select_words(thread: Thread, condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    selected = thread.builder.select(condition, thread.words(chosen), thread.words(otherwise))
    return thread.builder.value(vector.BitCastOp, chosen.type, selected)
