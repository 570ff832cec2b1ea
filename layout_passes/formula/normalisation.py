"""Tells whether a result depends on the maximum that a softmax took off its scores.

Taking off `max - d` in place of `max` multiplies the weighted sums and the row's sum by one factor, `e**d`.
A formula's *degree* is the power of that factor that it gains. `sums / total` has degree 0, so any maximum
will do for it. `sums / (total + 1)` has no degree, and needs the exact one. In `max + log(total)` the two
changes cancel.
"""

from __future__ import annotations

import math

from layout_passes.formula.expr import CONTRACT, ROW_MAX, ROW_SUM, Expr, apply, constant, is_zero, select
from layout_passes.formula.softmax import LOWEST
from layout_passes.ir.dag import fold

_NO_DEGREE = math.nan  # It equals nothing, and it spreads through sums.


def shows_maximum(result: Expr) -> bool:
    return fold(result, lambda node: node.args, _degree, _known_degree) != 0


def _known_degree(node: Expr) -> float | None:
    if not node.has_reduction:
        return 0
    if _is_log_sum_exp(node):
        return 0
    return {CONTRACT: 1, ROW_SUM: 1, ROW_MAX: _NO_DEGREE}.get(node.op)


def _is_log_sum_exp(node: Expr) -> bool:
    """`max + log(total)`, where an `online_attention` keeps its maximum from falling below the lowest f32."""
    if node.op != "arith.addf" or node.args[1].op != "math.log" or node.args[1].args[0].op != ROW_SUM:
        return False
    total, lowest = node.args[1].args[0], constant(LOWEST, "f32")
    maximum = apply("arith.maximumf", "f32", Expr(ROW_MAX, "f32", total.args), lowest)
    return node.args[0] == select(is_zero(total), lowest, maximum)


def _degree(node: Expr, degrees: list[float]) -> float:
    if not any(degrees):
        return 0
    if node.op in ("arith.mulf", "arith.divf"):
        degree = degrees[0] + (degrees[1] if node.op == "arith.mulf" else -degrees[1])
        return degree if abs(degree) <= 1 else _NO_DEGREE  # Higher powers could overflow.
    if node.op in ("arith.negf", "arith.extf"):
        return degrees[0]
    if node.op == "arith.select" and degrees[0] == 0:
        return _shared_degree(node.args[1:], degrees[1:])
    if node.op in ("arith.addf", "arith.subf"):
        return _shared_degree(node.args, degrees)
    if node.op == "arith.cmpf" and not math.isnan(_shared_degree(node.args, degrees)):
        return 0
    return _NO_DEGREE


def _shared_degree(pair: tuple[Expr, ...], degrees: list[float]) -> float:
    """Zero is the same at any scale, so it goes with every degree."""
    others = [degree for each, degree in zip(pair, degrees, strict=True) if each.number != 0]
    if not others:
        return 0
    return others[0] if others[0] == others[-1] else _NO_DEGREE
