"""The formula of a sum of products, with operands as narrow as they can be."""

from __future__ import annotations

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import (
    CONTRACT,
    Expr,
    Unsupported,
    constant,
    select,
)
from layout_passes.formula.trace import Indices

_OPERAND_TYPES = frozenset(
    {"i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"}
    | {"f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ"}
)


def _narrowest(operand: Expr) -> Expr:
    # Folding moves a cast inside a mask's select.
    if operand.op == "arith.select" and operand.args[2].number == 0:
        kept = _narrowest(operand.args[1])
        return select(operand.args[0], kept, constant(0, kept.type))
    # An fp4 times a power of two is a bf16, unless it is below that type's normal numbers.
    if (
        operand.op == "arith.mulf"
        and [each.args[0].type for each in operand.args if each.op == "arith.extf"]
        == ["f4E2M1FN", "f8E8M0FNU"]
        and operand.type == "f32"
    ):
        return operand.to("bf16")
    while operand.op in ("arith.extf", "arith.extsi") and operand.args[0].type in _OPERAND_TYPES:
        operand = operand.args[0]
    return operand


def contract(lhs: Expr, rhs: Expr, reduced: Indices) -> Expr:
    """A sum of products, with operands as narrow as they can be and an accumulator of 32 bits or more."""
    kind = "i" if lhs.type.startswith("i") else "f"
    bits = max(32, bits_of(lhs.type), bits_of(rhs.type))
    lhs, rhs = _narrowest(lhs), _narrowest(rhs)
    if odd := [each.type for each in (lhs, rhs) if each.type not in _OPERAND_TYPES]:
        raise Unsupported(f"it multiplies values of type {odd[0]}")
    common = max(lhs.type, rhs.type, key=bits_of)
    if lhs.type != rhs.type and bits_of(lhs.type) == bits_of(rhs.type):
        common = "f16" if bits_of(common) == 8 else "f32"
    return Expr(CONTRACT, f"{kind}{bits}", [lhs.to(common), rhs.to(common), *reduced])
