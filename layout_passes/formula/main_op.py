"""Finds the op that a kernel is built around."""

from __future__ import annotations

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.trace import indexing_maps, is_structured
from layout_passes.ir.dag import reachable
from layout_passes.ir.names import ATTENTIONS


def main_op(function: ir.Operation, with_dots: bool = False) -> ir.Operation | None:
    """A kernel's attention op, or else its first op that multiplies two inputs and sums."""
    ops = walk(function)
    attention = [op for op in ops if op.name in ATTENTIONS]
    return next(iter(attention or (op for op in ops if _is_sum_of_products(op, with_dots))), None)


def _is_sum_of_products(op: ir.Operation, with_dots: bool) -> bool:
    """Two inputs run along the sum, and one is reused across the other. In a dot product neither is."""
    if not (is_structured(op) and len(op.results) == 1):
        return False
    try:
        *inputs, result = map(loops_used, indexing_maps(op))
    except Unsupported:
        return False
    summed = {frozenset(loops & result) for loops in inputs if loops - result}
    return len(summed) >= (1 if with_dots else 2) and {"arith.mul", "arith.add"} <= {
        each.name[:9] for each in walk(op)
    }


def loops_used(map: ir.AffineMap) -> set[int]:
    parts = reachable(
        list(map.results), lambda e: (e.lhs, e.rhs) if isinstance(e, ir.AffineBinaryExpr) else ()
    )
    return {part.position for part in parts if isinstance(part, ir.AffineDimExpr)}
