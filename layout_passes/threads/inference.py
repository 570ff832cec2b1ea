"""Gives each tile the layout that the anchors before it imply, one dimension at a time.

If the scores are anchored, then so are the weights that are computed from them, and the row maxima take the
layout of the scores' first dimension. A tile that no anchor reaches, such as a bias that is loaded or a tile
of zeros, has none: it is made in whatever layout its user wants.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from iree.compiler import ir

from layout_passes.dialect.compute_ops import AcrossLanesOp, WithinLanesOp
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.formula.trace import indexing_maps, loops_of
from layout_passes.guards.planned_kernel import layout_of
from layout_passes.ir.walking import body_of, defining_op, init_of, terminator
from layout_passes.threads.registers import Registers

__all__ = ["Inference", "joined", "loops_by_operand"]


def loops_by_operand(generic: ir.Operation) -> list[list[int]]:
    return [loops_of(map) for map in indexing_maps(generic)]


def joined(axes: Sequence[NestedLayout | None]) -> NestedLayout | None:
    """The layout whose dimensions are the given layouts of rank 1, if all are known."""
    if None in axes:
        return None
    fields = zip(*(vars(axis).values() for axis in axes), strict=True)
    return NestedLayout(*(tuple(entry for (entry,) in field) for field in fields))


class Inference:
    """`held` has the tiles that a loop carries. Call `axis.cache_clear` before it gains any."""

    def __init__(self, held: Mapping[ir.Value, Registers]) -> None:
        self.held = held
        self.axis = functools.cache(self._axis)

    def layout_of(self, tile: ir.Value) -> NestedLayout | None:
        return joined([self.axis(tile, dim) for dim in range(tile.type.rank)])

    def loop_axis(self, generic: ir.Operation, loop: int) -> NestedLayout | None:
        pairs = zip(generic.operands, loops_by_operand(generic), strict=True)
        axes = (self.axis(value, loops.index(loop)) for value, loops in pairs if loop in loops)
        return next((axis for axis in axes if axis), None)

    def _axis(self, tile: ir.Value, dim: int) -> NestedLayout | None:
        op = defining_op(tile)
        if op is None and tile in self.held:
            return self.held[tile].layout.project([dim])
        if op is None:
            holder = tile.owner.owner.operation
            is_carried = holder.name == "scf.for"
            return self.axis(init_of(holder.results[tile.arg_number - 1]), dim) if is_carried else None
        if op.name == TO_LAYOUT:
            return layout_of(op).project([dim])
        if op.name in ("scf.for", "scf.if"):
            return self.axis(terminator(body_of(op)).operands[tile.result_number], dim)
        if op.name == "linalg.generic":
            return self.loop_axis(op, loops_by_operand(op)[-1][dim])
        return self.axis(op.operands[0], dim) if op.name in (WithinLanesOp.name, AcrossLanesOp.name) else None
