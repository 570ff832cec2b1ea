"""Writes a formula out as scalar ops."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import FIELD, FIRST, Expr
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.dag import fold

_COMPARISONS = {"arith.cmpi": arith.CmpIOp, "arith.cmpf": arith.CmpFOp}


def emit(
    builder: Builder, formula: Expr, given: Callable[[Expr], ir.Value | None] = lambda _: None
) -> ir.Value:
    """`given` supplies the dims and loads, and any other subformula that it already has a value for."""

    def make(node: Expr, operands: list[ir.Value]) -> ir.Value:
        if node.op == "constant":
            return builder.constant(node.number, node.type)
        if node.op == "scalar":
            return node.detail.value
        if node.op == FIRST:
            return operands[0]
        if node.op == FIELD:
            shift = builder.integer(operands[1], node.args[0].type) * bits_of(node.type)
            lowest = Int(builder, operands[0]).apply(arith.ShRUIOp, shift)
            return builder.value(arith.TruncIOp, builder.type(node.type), lowest.value)
        if node.op == "extract":
            return builder.value(tensor.ExtractOp, node.detail.value, operands)
        if node.op == "size":
            return builder.value(tensor.DimOp, node.detail.value, operands[0])
        if node.op in _COMPARISONS:
            return builder.value(_COMPARISONS[node.op], dict(node.detail)["predicate"], *operands)
        rounding = {name: ir.IntegerAttr.get(builder.type("i32"), mode) for name, mode in node.detail}
        return builder.pure(node.op, node.type, *operands, **rounding)

    return fold(formula, lambda node: node.args, make, given)
