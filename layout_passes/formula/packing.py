"""Brings the formulas of quantised operands into a form that shows what is stored, and what it stands for.

Weights of 4 bits with a scale for every 128 come as `w[n, g, j] * scale[n, g]`, summed over `g` and `j`.
Those two become one dimension `k`, and no load is left with less than a byte:

    field(words[n, k / 8], k % 8) * scale[n, k / 128]

A dimension that a formula uses only through such a quotient is *coarse*. So `words` is an ordinary strided
tile over `n` and `k / 8`, which any path can copy, and the rest is done as the matrix cores are fed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import FIELD, Expr, apply, compare, constant, dim, select
from layout_passes.formula.polynomial import (
    DIVISIONS,
    Polynomial,
    divide,
    divisor_of,
    normalized,
    strides_of,
)
from layout_passes.formula.ranges import Range, range_of

__all__ = [
    "MX_GROUP",
    "Packed",
    "coarse",
    "coarsened",
    "coarseness",
    "in_whole_bytes",
    "packed_of",
    "with_plain_quotients",
]

_WORD_BITS = 32
_FP4, _SCALE, MX_GROUP = "f4E2M1FN", "f8E8M0FNU", 32


def _quotient(dividend: Expr, divisor: int) -> Expr:
    """What divides evenly is taken out: `(4096 * n + k) / 8` is `512 * n + k / 8`. No term is negative."""
    whole, others = Polynomial.of(dividend).multiples_and_rest(divisor)
    rest = others.expr()
    if (evident := divide(rest, constant(divisor))) is not None:
        return whole.expr() + evident[0]
    if range_of(rest).within(Range(0, divisor - 1)):
        return whole.expr()
    if rest.op == "arith.divui" and rest.args[1].number:
        rest, divisor = rest.args[0], divisor * rest.args[1].number
    return whole.expr() + apply("arith.divui", "index", rest, constant(divisor))


def _is_natural(integer: Expr) -> bool:
    """Whether it is made of dimensions and their sizes alone, so that no term is negative or wraps."""
    sizes = {normalized(each.size) for each in integer.dims}
    nodes = normalized(integer).nodes(lambda node: node in sizes)
    is_plain = all(
        n.op in ("dim", "constant", "arith.addi", "arith.muli", "arith.divui") or n in sizes for n in nodes
    )
    return is_plain and Polynomial.of(integer).is_nonnegative(sizes) and 0 <= range_of(integer).high < 1 << 62


def with_plain_quotients(formula: Expr) -> Expr:
    """Each division of positions by a number as `k / c`, and each remainder as `k - c * (k / c)`."""

    def plain(node: Expr) -> Expr:
        args = node.args
        divisor = args[1].number or 0 if node.op in DIVISIONS and node.type == "index" else 0
        if divisor > 1 and args[0].dims and _is_natural(args[0]):
            quotient = _quotient(args[0], divisor)
            return normalized(args[0] - quotient * divisor if DIVISIONS[node.op] else quotient)
        if node.op == "load" and any(each.op in DIVISIONS for each in args[0].nodes()):
            return Expr("load", node.type, [normalized(args[0]), args[1]], node.detail)
        return node

    return formula.transform(plain)


def _in_container(load: Expr, bits: int) -> Expr | None:
    """The load as a field of an integer of so many bits. Only a byte may reach past the tensor's end."""
    (offset, end), count = load.args, bits // bits_of(load.type)
    rest = Polynomial.of(offset).multiples_and_rest(count)[1].expr()
    is_aligned = rest.op == "dim" and divisor_of(rest.size) % count == 0 and _is_multiple(end, count)
    if is_aligned or (rest.number is not None and bits == 8):
        place = (
            _quotient(offset, count) if is_aligned else _quotient(offset - rest, count) + rest.number // count
        )
    elif bits == 8:
        place = apply("arith.divui", "index", offset, constant(count))
    else:
        return None
    last = (
        _quotient(end, count)
        if _is_multiple(end, count)
        else apply("arith.divui", "index", end + (count - 1), constant(count))
    )
    container = Expr("load", f"i{bits}", [normalized(place), last], load.detail)
    field = Expr(FIELD, f"i{bits_of(load.type)}", [container, normalized(offset - place * count)])
    return field if load.is_integer else apply("arith.bitcast", load.type, field)


def _is_multiple(amount: Expr, count: int) -> bool:
    return all(factor % count == 0 for factor in Polynomial.of(amount).terms.values())


def _on_bits(name: str, bits: Expr, other: Expr | int) -> Expr:
    return apply(
        f"arith.{name}", bits.type, bits, other if isinstance(other, Expr) else constant(other, bits.type)
    )


def _fp4(field: Expr) -> Expr:
    """As f32. Its sign and three other bits, moved to their places in an f16, are 2**-14 times as much."""
    bits = apply("arith.extui", "i16", field)
    size, sign = (_on_bits("shli", _on_bits("andi", bits, mask), shift) for mask, shift in ((7, 9), (8, 12)))
    return apply("arith.bitcast", "f16", _on_bits("ori", size, sign)).to("f32") * 2.0**14


def _power_of_two(exponent: Expr) -> Expr:
    """As f32. The lowest is no normal f32 and the highest is NaN: both set the bit below the exponent."""
    bits = apply("arith.extui", "i32", exponent)
    is_end = compare(_on_bits("andi", bits + 1, 0xFE), "eq", 0)
    below = select(is_end, constant(1 << 22, "i32"), constant(0, "i32"))
    return apply("arith.bitcast", "f32", _on_bits("ori", _on_bits("shli", bits, 23), below))


def in_whole_bytes(formula: Expr) -> Expr:
    """With each load of less than a byte as a field of a word, or else of a byte.

    MX types are widened by integer arithmetic, as not every back end knows them.
    """

    def widened(node: Expr) -> Expr:
        args = node.args
        if node.op == "load" and bits_of(node.type) < 8:
            return _in_container(node, _WORD_BITS) or _in_container(node, 8) or node
        if node.op == "load" and node.type == _SCALE:
            return apply("arith.bitcast", _SCALE, Expr("load", "i8", node.args, node.detail))
        if node.op == "arith.extf" and args[0].op == "arith.bitcast" and args[0].type in (_FP4, _SCALE):
            return (_fp4 if args[0].type == _FP4 else _power_of_two)(args[0].args[0]).to(node.type)
        return node

    return formula.transform(widened)


def coarse(fine: Expr, factor: int) -> Expr:
    """The dimension of the values of `fine / factor`."""
    if factor == 1:
        return fine
    size = fine.size
    if _is_multiple(size, factor) or size.number is not None:
        count = _quotient(size, factor) if size.number is None else constant(-(-size.number // factor))
    else:
        count = apply("arith.divui", "index", size + (factor - 1), constant(factor))
    return dim(f"{fine.detail}/{factor}", count)


def _factor(node: Expr, along: Expr) -> int | None:
    return node.args[1].number if node.op == "arith.divui" and node.args[0] == along else None


def coarseness(formula: Expr, along: Expr) -> int:
    """For how many steps along a dimension, from a multiple of that on, a formula evidently is constant."""
    nodes = formula.nodes(lambda node: bool(_factor(node, along)) or along not in node.dims)
    return math.gcd(*(_factor(node, along) or int(node == along) for node in nodes)) or 1


def coarsened(formula: Expr, plane: Sequence[Expr], factors: Sequence[int]) -> Expr:
    """The same over the `coarse` dimensions. Each factor must divide its `coarseness`."""

    def replaced(node: Expr) -> Expr | None:
        for fine, factor in zip(plane, factors, strict=True):
            if factor > 1 and (own := _factor(node, fine)):
                return (
                    _quotient(coarse(fine, factor), own // factor) if own > factor else coarse(fine, factor)
                )
        return None

    return formula.rewrite(replaced)


@dataclass(frozen=True)
class Packed:
    """An operand's `formula`, of which `load` is the part that is worth a trip through shared memory.

    One element of that stands for `factors` of the operand's, along each dimension.
    """

    formula: Expr
    load: Expr
    factors: tuple[int, int]

    def is_in_order(self, field: Expr, plane: Sequence[Expr]) -> bool:
        """Whether `field` runs through each word of `load`, from its lowest bits up, along one dimension."""
        count, bits = max(self.factors), bits_of(field.type)
        if field.op != FIELD or field.args[0] != self.load or min(self.factors) > 1:
            return False
        along = plane[self.factors.index(count)]
        position = along - apply("arith.divui", "index", along, constant(count)) * count
        is_full = count * bits == bits_of(self.load.type) == _WORD_BITS and bits in (4, 8)
        return is_full and normalized(field.args[1]) == normalized(position)

    def mx_scales(self, plane: Sequence[Expr], stream: Expr) -> Expr | None:
        """The load of the scales' exponents, if the operand is MXFP4 with its groups along the stream."""
        nodes = list(self.formula.nodes(lambda node: node.op in (FIELD, "load")))
        fields, scales = ([node for node in nodes if node.op == op] for op in (FIELD, "load"))
        if len(fields) != 1 or len(scales) != 1 or (fields[0].type, scales[0].type) != ("i4", "i8"):
            return None
        is_along = self.is_in_order(fields[0], plane) and self.factors[plane.index(stream)] > 1
        is_mx = self.formula == (_fp4(fields[0]) * _power_of_two(scales[0])).to("bf16")
        return scales[0] if is_along and is_mx and coarseness(scales[0], stream) == MX_GROUP else None


def packed_of(operand: Expr, plane: Sequence[Expr], stream: Expr) -> Packed | None:
    """None unless the operand is computed from a strided tile that has fewer bytes than it has."""
    found = []
    for load in (node for node in operand.nodes(lambda node: node.op == "load") if node.op == "load"):
        first, second = (coarseness(load, each) for each in plane)
        dims = [coarse(plane[0], first), coarse(plane[1], second)]
        bits = bits_of(load.type) / first / second
        is_tile = load.dims.issuperset(plane) and strides_of(
            coarsened(load, plane, (first, second)).args[0], dims
        )
        if is_tile and first * second in (1, 2, 4, 8) and 2 <= bits < bits_of(operand.type):
            found.append((bits, Packed(operand, load, (first, second))))
    if not found or operand.is_integer:
        return None
    _, packed = max(found, key=lambda pair: pair[0])
    # Bytes along the stream are read a word at a time too.
    is_bytes = packed.load.type == "i8" and strides_of(packed.load.args[0], [stream]) == [constant(1)]
    if is_bytes and (field := _in_container(packed.load, _WORD_BITS)) is not None:
        factors = tuple(_WORD_BITS // 8 if each == stream else 1 for each in plane)
        return Packed(operand.substitute({packed.load: field}), field.args[0], (factors[0], factors[1]))
    return packed
