"""The tile ops that give more elements than they take. The two shapes say how many more."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from iree.compiler import ir

from layout_passes.dialect.declared_op import DeclaredOp, Operand, constant_of

__all__ = ["RepeatOp", "ScaleOp", "SpreadOp", "UnpackOp"]


class SpreadOp(DeclaredOp):
    """Element (i, j) of its result comes from element (i / factors[0], j / factors[1]) of its tile."""

    tile = Operand(0)

    @property
    def factors(self) -> tuple[int, ...]:
        return tuple(
            new // old for old, new in zip(self.tile.type.shape, self.result.type.shape, strict=True)
        )

    def _verify(self) -> Iterator[str]:
        old, new = self.tile.type.shape, self.result.type.shape
        if len(old) != 2 or len(new) != 2 or any(size % part for part, size in zip(old, new, strict=True)):
            yield "its operand and result need two dimensions, and the sizes of one must divide the other's"


class RepeatOp(SpreadOp):
    """Each element several times over, as for the scale of a group."""

    name = "layout_passes.repeat"
    signature = "(tile) -> (tile)"

    @classmethod
    def create(cls, ip: ir.InsertionPoint, tile: ir.Value, shape: Sequence[int]) -> RepeatOp:
        return cls._create(ip, [ir.RankedTensorType.get(list(shape), tile.type.element_type)], [tile])

    def _verify(self) -> Iterator[str]:
        yield from super()._verify()
        if self.tile.type.element_type != self.result.type.element_type:
            yield "its operand and result must have one type of element"


class UnpackOp(SpreadOp):
    """The 8 nibbles or the 4 bytes of each i32, from the lowest up, as the floats `(field ^ flip) - flip`.

    So a `flip` of 0 takes them as unsigned, and one of their highest bit as signed.
    """

    name = "layout_passes.unpack"
    signature = "(tile, scalar) -> (tile)"
    flip = Operand(1)

    @classmethod
    def create(
        cls, ip: ir.InsertionPoint, words: ir.Value, flip: ir.Value, shape: Sequence[int], element: ir.Type
    ) -> UnpackOp:
        return cls._create(ip, [ir.RankedTensorType.get(list(shape), element)], [words, flip])

    @property
    def bits(self) -> int:
        return 32 // max(self.factors)

    def _verify(self) -> Iterator[str]:
        if problems := list(super()._verify()):
            yield from problems
            return
        form = str(self.tile.type.element_type), *sorted(self.factors), str(self.result.type.element_type)
        if form not in (("i32", 1, 8, "f16"), ("i32", 1, 8, "bf16"), ("i32", 1, 4, "f16")):
            yield "it must make 8 f16 or bf16 of each i32, or 4 f16, along one dimension"
        elif str(self.flip.type) != "i32" or constant_of(self.flip) not in (0, 1 << (self.bits - 1)):
            yield f"its flip must be the i32 constant 0 or {1 << (self.bits - 1)}"


class ScaleOp(SpreadOp):
    """MXFP4: the 8 fp4 of each i32, each times the power of two that an i8 gives for 32 of them, as bf16.

    Only a scaled matrix instruction can take its result. That reads the words and the exponents themselves.
    """

    name = "layout_passes.scale"
    signature = "(tile, tile) -> (tile)"
    exponents = Operand(1)

    @classmethod
    def create(
        cls, ip: ir.InsertionPoint, words: ir.Value, exponents: ir.Value, shape: Sequence[int]
    ) -> ScaleOp:
        return cls._create(ip, [ir.RankedTensorType.get(list(shape), ir.BF16Type.get())], [words, exponents])

    @property
    def group(self) -> tuple[int, ...]:
        """`factors` for the exponents."""
        return tuple(32 if factor > 1 else 1 for factor in self.factors)

    def _verify(self) -> Iterator[str]:
        if problems := list(super()._verify()):
            yield from problems
            return
        types = [str(each.type.element_type) for each in (self.tile, self.exponents, self.result)]
        sizes = [size / group for size, group in zip(self.result.type.shape, self.group, strict=True)]
        if (
            types != ["i32", "i8", "bf16"]
            or sorted(self.factors) != [1, 8]
            or sizes != self.exponents.type.shape
        ):
            yield "it must make 8 bf16 of each i32, and have an i8 for every 32, along one dimension"
