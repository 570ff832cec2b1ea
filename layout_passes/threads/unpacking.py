"""One thread's share of a `repeat`, an `unpack` or a `scale`.

A conversion from an integer runs at an eighth of the rate of other instructions, so none is used. The f16
with the bits 0x6400 is 1024, and its last digit is worth 1. With a nibble `n` in its lowest bits it is
1024 + n. The one with the bits 0x5400 is 64, and has `n` four bits further up for 64 + n. So a byte is put in
both halves of a word, one mask and one XOR make two such floats of it, and one subtraction leaves the two
nibbles.
"""

from __future__ import annotations

from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from layout_passes.dialect.declared_op import constant_of
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.packing_ops import ScaleOp, SpreadOp, UnpackOp
from layout_passes.ir.builder import Int
from layout_passes.ir.walking import element_type
from layout_passes.isa.traffic import Elements
from layout_passes.threads.cross_lane import Undistributable
from layout_passes.threads.elementwise import create
from layout_passes.threads.registers import Offsets, Registers, natural_fragments

__all__ = ["ScaledRegisters", "repeated", "unpacked"]


class _Half(NamedTuple):
    """A field that lies `shift` bits up in the float with these `bits` adds its value to `base`."""

    bits: int
    base: float
    shift: int = 0


_LOW = {"f16": _Half(0x6400, 1024.0), "bf16": _Half(0x4300, 128.0)}
_HIGH_NIBBLE = _Half(0x5400, 64.0, 4)  # Of f16. bf16 has too few digits.


def _within(offsets: Offsets, factors: tuple[int, ...]) -> Offsets:
    return tuple(offset // factor for offset, factor in zip(offsets, factors, strict=True))


def repeated(op: SpreadOp, held: Registers, layout: NestedLayout) -> Registers:
    """`held` is in `layout`, coarsened."""
    factors = op.factors
    fragments = (
        (each, held.take(tuple(_within(offsets, factors) for offsets in each)))
        for each in natural_fragments(layout)
    )
    return Registers(held.thread, layout, held.element, fragments)


def unpacked(op: UnpackOp, words: Registers, layout: NestedLayout) -> Registers:
    """`words` is in `layout`, coarsened."""
    thread, builder, factors = words.thread, words.thread.builder, op.factors
    element, bits, count, flip = element_type(op.result), op.bits, max(factors), constant_of(op.flip)
    axis = factors.index(count)
    # Which field of its word a lane's first element is. Those of its other elements lie a constant further.
    lane_field = thread.origin(layout)[axis] % count if layout.element_tile[axis] < count else 0
    is_paired = layout.element_tile[axis] % 2 == 0

    def pair(offsets: Offsets) -> ir.Value:
        """The element at `offsets`, and the next along the axis if the lane has that too."""
        word = Int(builder, thread.extract(*words.place(_within(offsets, factors))))
        field, halves = lane_field + offsets[axis] % count, [_LOW[element]] * 2
        if not is_paired:
            both = word.apply(arith.ShRUIOp, field * bits)
        elif bits == 8:
            both = thread.family.two_bytes((word, field), (word, field + 1))
        elif element == "f16":
            both, halves[1] = thread.family.two_bytes((word, field // 2), (word, field // 2)), _HIGH_NIBBLE
        else:
            both = thread.family.two_bytes((word, field // 2), (word.apply(arith.ShRUIOp, 4), field // 2))
        mask = sum(((1 << bits) - 1) << half.shift << 16 * place for place, half in enumerate(halves))
        magic = sum((half.bits | flip << half.shift) << 16 * place for place, half in enumerate(halves))
        two = thread.vector_type(2, element)
        both = thread.family.masked_and_flipped(both, mask, magic)
        biased = builder.value(vector.BitCastOp, two, thread.vector_of([both.value]))
        bases = [ir.FloatAttr.get(two.element_type, half.base + flip) for half in halves]
        subtracted = builder.value(arith.ConstantOp, two, ir.DenseElementsAttr.get(bases, two))
        return create(thread, "arith.subf", two, [biased, subtracted], {})

    def one(offsets: Offsets) -> ir.Value:
        half = offsets[axis] % 2 * is_paired
        first = tuple(offset - half * (dim == axis) for dim, offset in enumerate(offsets))
        return thread.extract(builder.once((op.op, first), lambda: pair(first)), half)

    def fragment(elements: Elements) -> ir.Value:
        return thread.vector_of(list(map(one, elements)))

    return Registers(thread, layout, element, ((each, fragment(each)) for each in natural_fragments(layout)))


class ScaledRegisters(Registers):
    """MXFP4 stays as it is stored. `words` and `exponents` are in `layout`, coarsened."""

    def __init__(self, op: ScaleOp, words: Registers, exponents: Registers, layout: NestedLayout) -> None:
        super().__init__(words.thread, layout, "bf16")
        self._parts = (words, op.factors), (exponents, op.group)

    def place(self, offsets: Offsets) -> tuple[ir.Value, int]:
        raise Undistributable(f"only a scaled matrix instruction can take a {ScaleOp.name}")

    def grouping(self) -> list[Elements]:
        return natural_fragments(self.layout)

    def operand(self, elements: Elements) -> tuple[ir.Value, ir.Value]:
        """The four words and the one exponent of an instruction's 32 elements."""
        words, exponents = (
            tuple(dict.fromkeys(_within(each, factors) for each in elements)) for _, factors in self._parts
        )
        if (len(words), len(exponents)) != (4, 1) or len(elements) != 32:
            raise Undistributable(
                "a lane must give a scaled matrix instruction one whole group; leave k_run out"
            )
        return self._parts[0][0].take(words), self.thread.extract(*self._parts[1][0].place(exponents[0]))
