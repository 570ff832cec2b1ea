"""Widens fp8 by integer arithmetic, for a GPU that has no instruction for that format."""

from __future__ import annotations

from math import nan

from iree.compiler import ir
from iree.compiler.dialects import arith

from layout_passes.dialect.hardware import Hardware
from layout_passes.ir.builder import Builder, Int
from layout_passes.isa import family_of

__all__ = ["converts", "from_byte"]

# The bits of the fraction, and the bias of the exponent. An f16 has 10 and 15.
_FORMATS = {"f8E4M3FN": (3, 7), "f8E4M3FNUZ": (3, 8), "f8E5M2": (2, 15), "f8E5M2FNUZ": (2, 16)}


def converts(hardware: Hardware, element: str) -> bool:
    is_on_hopper = family_of(hardware).has_roles and not element.endswith("UZ")
    return is_on_hopper or any(intrinsic.lhs_type == element for intrinsic in hardware.intrinsics)


def from_byte(b: Builder, byte: ir.Value, element: str) -> ir.Value:
    """As an f16, exactly. Its bits in their places in one are too small by a power of two."""
    fraction, bias = _FORMATS[element]
    bits = Int(b, b.value(arith.ExtUIOp, b.type("i16"), byte))
    size, sign = (bits & 0x7F).apply(arith.ShLIOp, 10 - fraction), (bits & 0x80).apply(arith.ShLIOp, 8)
    factor = b.constant(2.0 ** (15 - bias), "f16")
    if element == "f8E5M2FNUZ":  # Its highest exponent is an f16's for infinity, so it is lowered instead.
        is_high = (bits & 0x7F).compare("ge", 0x7C)
        size, factor = size.unless(is_high, size - (1 << 10)), b.select(is_high, b.constant(1, "f16"), factor)
    value = b.value(
        arith.MulFOp, b.value(arith.BitcastOp, b.type("f16"), size.apply(arith.OrIOp, sign).value), factor
    )
    if element == "f8E5M2":
        return value
    is_nan = bits.compare("eq", 0x80) if element.endswith("UZ") else (bits & 0x7F).compare("eq", 0x7F)
    return b.select(is_nan, b.constant(nan, "f16"), value)
