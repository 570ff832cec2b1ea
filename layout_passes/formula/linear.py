"""Reads an integer comparison as a half-plane over a tile's dimensions, without assuming that nothing wraps.

`key <= row + offset` is the half-plane `row - key + offset >= 0`, but only while `row + offset` fits its
type. If ranges show that it does, that is the end of it. If `offset` may be any i64, the bound comes with a
test for the kernel to make once, and with the comparison itself to apply where that test fails.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import (
    INTEGER_CASTS,
    INTEGER_OPS,
    ZERO_EXTENSIONS,
    Expr,
    apply,
    both,
    compare,
    constant,
    negate,
    relation_of,
    select,
)
from layout_passes.formula.polynomial import Polynomial, normalized
from layout_passes.formula.ranges import Range, range_of, range_of_type
from layout_passes.ir.dag import fold

_TRUE, _FALSE = constant(1, "i1"), constant(0, "i1")
# Slopes stay small enough for a tile's worth of them to fit in 32 bits.
_STEEPEST = 1 << 16
# A side that varies stays within _MODEST, and one that does not is clamped to _BEYOND, which keeps every
# comparison's truth. Their difference then fits in 64 bits, with room for the arithmetic that skips tiles.
_MODEST, _BEYOND = 1 << 60, 1 << 61


@dataclass(frozen=True)
class Bound:
    """Holds where `sum(slope * dim) + offset >= 0`, for the dims of a tile.

    If `is_valid`, which is the same all over a tile, turns out false, it holds where `condition` does.
    """

    slopes: tuple[int, ...]
    offset: Expr
    is_valid: Expr = _TRUE
    condition: Expr = _TRUE

    @property
    def is_certain(self) -> bool:
        return self.is_valid == _TRUE

    @property
    def safe_offset(self) -> Expr:
        """The offset, or one that keeps everything if the half-plane is not valid."""
        return select(self.is_valid, self.offset, constant(_BEYOND))


@dataclass(frozen=True)
class _Line:
    """If `is_valid`, an integer and `sum(slope * dim) + offset` agree in the bits of the integer's type."""

    slopes: tuple[int, ...]
    offset: Expr
    is_valid: Expr = _TRUE

    def times(self, factor: int) -> _Line:
        return _Line(tuple(slope * factor for slope in self.slopes), self.offset * factor, self.is_valid)

    def plus(self, other: _Line) -> _Line:
        slopes = tuple(a + b for a, b in zip(self.slopes, other.slopes, strict=True))
        return _Line(slopes, self.offset + other.offset, both(self.is_valid, other.is_valid))


class HalfPlanes:
    """Turns comparisons into bounds over `dims`. It reads each formula once, however many share it."""

    def __init__(self, dims: Sequence[Expr]) -> None:
        self._dims = dims
        self._flat = (0,) * len(dims)
        self._no_line = _Line(self._flat, constant(0), _FALSE)
        self._lines: dict[Expr, _Line] = {}

    def bound(self, comparison: Expr, truth: bool) -> Bound | None:
        """Where `comparison` is `truth`. None if that is no half-plane."""
        if comparison.op != "arith.cmpi" or comparison.has_reduction:
            return None
        relation, condition = relation_of(comparison), comparison if truth else negate(comparison)
        if relation in ("eq", "ne"):
            return None
        if comparison.dims.isdisjoint(self._dims):
            return Bound(self._flat, select(condition, constant(0), constant(-1)))
        left, right = (self._side(side, relation.startswith("u")) for side in comparison.args)
        is_greater, is_strict = (relation[1] == "g") == truth, (relation[2] == "t") == truth
        larger, smaller = (left, right) if is_greater else (right, left)
        margin = larger.plus(smaller.times(-1))
        if margin.is_valid == _FALSE or max(map(abs, margin.slopes)) > _STEEPEST:
            return None
        bound = Bound(margin.slopes, normalized(margin.offset - int(is_strict)))
        return (
            bound
            if margin.is_valid == _TRUE
            else replace(bound, is_valid=margin.is_valid, condition=condition)
        )

    def _side(self, side: Expr, is_unsigned: bool) -> _Line:
        """A line with the very value of one side of a comparison, or with one that compares the same."""
        if not side.dims.isdisjoint(self._dims):
            return self._exact(
                fold(side, self._operands, self._line, done=self._lines), side.type, is_unsigned
            )
        value = normalized(side)
        if is_unsigned and range_of(value).low < 0:
            bits = bits_of(side.type)
            if bits == 64:
                value = apply("arith.minui", "index", value, constant(_BEYOND))
            else:
                value = apply("arith.andi", "index", value, constant((1 << bits) - 1))
        if not range_of(value).within(Range(-_BEYOND, _BEYOND)):
            value = apply("arith.minsi", "index", value, constant(_BEYOND))
            value = apply("arith.maxsi", "index", value, constant(-_BEYOND))
        return _Line(self._flat, value)

    def _operands(self, node: Expr) -> Sequence[Expr]:
        is_linear = node.op in INTEGER_OPS or node.op in INTEGER_CASTS
        return node.args if is_linear and not node.dims.isdisjoint(self._dims) else ()

    def _line(self, node: Expr, operands: list[_Line]) -> _Line:
        if node.dims.isdisjoint(self._dims):
            return _Line(self._flat, normalized(node))
        if node in self._dims:
            return _Line(tuple(int(each == node) for each in self._dims), constant(0))
        if node.op in INTEGER_CASTS:
            source = node.args[0].type
            widens = bits_of(node.type) > bits_of(source)
            return self._exact(operands[0], source, node.op in ZERO_EXTENSIONS) if widens else operands[0]
        line = self._no_line
        if node.op in ("arith.addi", "arith.subi"):
            line = operands[0].plus(operands[1].times(1 if node.op == "arith.addi" else -1))
        elif node.op == "arith.muli":
            for factor, other in ((node.args[0], operands[1]), (node.args[1], operands[0])):
                if (number := normalized(factor).number) is not None:
                    line = other.times(number)
        if line.is_valid == _FALSE and (linear := Polynomial.of(node).split(self._dims)):
            # Parts that are no lines may cancel, as in `16 * (key / 16) + (key - 16 * (key / 16))`.
            slopes = tuple(slope.number for slope in linear[0])
            line = line if None in slopes else _Line(slopes, linear[1])
        return line if max(map(abs, line.slopes)) <= _STEEPEST else self._no_line

    def _exact(self, line: _Line, type: str, is_unsigned: bool) -> _Line:
        """Asks of a line that it stays within `type` at every point, so that it is the integer's value."""
        whole = Range(0, (1 << bits_of(type)) - 1) if is_unsigned else range_of_type(type)
        offset, is_valid = normalized(line.offset), line.is_valid
        for sign, limit in ((-1, max(whole.low, -_MODEST)), (1, min(whole.high, _MODEST))):
            # How far the line goes from its offset in this direction: at most, and at the actual sizes.
            moving = [
                (slope, each) for slope, each in zip(line.slopes, self._dims, strict=True) if slope * sign > 0
            ]
            furthest = sum(slope * range_of(each).high for slope, each in moving)
            reach = sum(((each.size - 1) * slope for slope, each in moving), constant(0))
            if max(sign * (end + furthest) for end in range_of(offset)) <= sign * limit:
                continue
            if None not in (offset.number, reach.number):
                return self._no_line
            is_valid = both(is_valid, compare(offset, "sle" if sign > 0 else "sge", constant(limit) - reach))
        return _Line(line.slopes, offset, is_valid)
