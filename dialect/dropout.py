"""Dropout in an attention, which IREE's ops cannot express. Only the planner applies it.

The score region yields its score through a marked `util.optimization_barrier`, whose second operand says
whether the weight is kept. Every weight counts in its row's sum, and only a kept one multiplies a value. An
op of our own would say the same, but IREE inlines no function that has an unregistered op.
"""

from __future__ import annotations

from iree.compiler import ir

__all__ = ["dropout_of", "with_dropout"]

_MARK = "layout_passes.dropout"


def with_dropout(ip: ir.InsertionPoint, score: ir.Value, is_kept: ir.Value) -> ir.Value:
    """What the region is to yield."""
    operands, attributes = [score, is_kept], {_MARK: ir.UnitAttr.get()}
    types = [each.type for each in operands]
    return ir.Operation.create("util.optimization_barrier", types, operands, attributes, ip=ip).results[0]


def dropout_of(yielded: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """The score, and whether its weight is kept. None without dropout."""
    if isinstance(yielded, ir.OpResult) and _MARK in yielded.owner.attributes:
        return yielded.owner.operands[0], yielded.owner.operands[1]
    return yielded, None
