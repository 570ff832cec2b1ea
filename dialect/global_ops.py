"""The tile ops that load from and store to global memory. `memory_ops` takes a tile on from there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

from iree.compiler import ir

from layout_passes.dialect.declared_op import DeclaredOp, Field, Operand
from layout_passes.dialect.memory_ops import BufferOp, is_buffer
from layout_passes.dialect.records import Natural

__all__ = ["BulkStoreOp", "GlobalOp", "LoadOp", "ScratchOp", "StoreOp"]


class GlobalOp(DeclaredOp):
    """Element (i, j) of the tile is `binding[offset + i * strides[0] + j * strides[1]]`, within `sizes`.

    `run` elements along `minor` are adjacent and aligned, so one access may take them. The strides of the
    dimensions in `backward` may be negative.

    If `starts` follow the strides, then the offset and the sizes are those of a whole plane, and the tile
    starts there within it. A tensor map needs that form.

    A tile of indices in the offset's place cuts the tile into that many equal pages, and gives the offset of
    each page's first element. Four for 64 rows make pages of 16 rows, and the strides hold within each.
    """

    trailing: ClassVar[int] = 0  # The operands after those.

    binding = Operand(0)
    offset = Operand(1)
    minor = Field[int](Natural)
    run = Field[int](int)
    backward = Field[tuple[int, ...]](tuple[Natural, ...])

    @property
    def tile(self) -> ir.Value:
        raise NotImplementedError

    @property
    def page(self) -> tuple[int, ...] | None:
        """The shape of its pages, if it has any."""
        if not isinstance(self.offset.type, ir.RankedTensorType):
            return None
        pairs = zip(self.tile.type.shape, self.offset.type.shape, strict=True)
        return tuple(size // count for size, count in pairs)

    @property
    def sizes(self) -> list[ir.Value]:
        return list(self.op.operands)[2 : 2 + self.tile.type.rank]

    @property
    def strides(self) -> list[ir.Value]:
        return list(self.op.operands)[2 + self.tile.type.rank : 2 + 2 * self.tile.type.rank]

    @property
    def starts(self) -> list[ir.Value]:
        return list(self.op.operands)[2 + 2 * self.tile.type.rank : len(self.op.operands) - self.trailing]

    def _verify(self) -> Iterator[str]:
        tile, binding = self.tile.type, self.binding.type
        if len(self.op.operands) - self.trailing - 2 not in (2 * tile.rank, 3 * tile.rank):
            yield "it needs an offset, and a size and a stride for each dimension of its tile"
        if isinstance(pages := self.offset.type, ir.RankedTensorType) and (
            (pages.rank, str(pages.element_type)) != (tile.rank, "index")
            or any(size % count for size, count in zip(tile.shape, pages.shape, strict=True))
        ):
            yield f"the offsets of its pages must be indices, in a shape that divides {tile.shape}"
        if binding.rank != 1 or binding.element_type != tile.element_type:
            yield f"its binding must be a flat memref of {tile.element_type}"
        if max((self.minor, *self.backward)) >= tile.rank or len(set(self.backward)) < len(self.backward):
            yield f"minor and backward must name dimensions of its tile, from 0 to {tile.rank - 1}, once each"


class LoadOp(GlobalOp):
    """A tile of global memory, with zeros past its sizes."""

    name = "layout_passes.load"
    signature = "(memref, tile?, index*) -> (tile)"

    @classmethod
    def create(
        cls, ip: ir.InsertionPoint, tile: ir.Type, view: Sequence[ir.Value], **fields: object
    ) -> LoadOp:
        """`view` is the binding, the offset, the sizes, the strides and any starts."""
        return cls._create(ip, [tile], view, **fields)

    @property
    def tile(self) -> ir.Value:
        return self.result


class StoreOp(GlobalOp):
    """Writes the part of a tile that lies within its sizes."""

    name = "layout_passes.store"
    signature = "(memref, tile?, index*, tile) -> ()"
    trailing = 1

    @classmethod
    def create(
        cls, ip: ir.InsertionPoint, tile: ir.Value, view: Sequence[ir.Value], **fields: object
    ) -> StoreOp:
        return cls._create(ip, [], [*view, tile], **fields)

    @property
    def tile(self) -> ir.Value:
        return self.op.operands[len(self.op.operands) - 1]


class BulkStoreOp(GlobalOp):
    """A store by the copy engine. Each subgroup writes its own rows to the buffer, and sends them on.

    So it needs no barrier. A buffer with fewer columns than the tile takes them in turn.
    """

    name = "layout_passes.bulk_store"
    signature = "(memref, index*, memref, tile) -> ()"
    trailing = 2

    @classmethod
    def create(cls, store: StoreOp, tile: ir.Value, buffer: BufferOp) -> BulkStoreOp:
        """Before `store`, and to the same place."""
        fields = {"minor": store.minor, "run": store.run, "backward": store.backward}
        operands = [*list(store.op.operands)[:-1], buffer.result, tile]
        return cls._create(ir.InsertionPoint(store.op), [], operands, **fields)

    @property
    def tile(self) -> ir.Value:
        return self.op.operands[len(self.op.operands) - 1]

    @property
    def memref(self) -> ir.Value:
        return self.op.operands[len(self.op.operands) - 2]

    @property
    def buffer(self) -> BufferOp:
        return BufferOp(self.memref.owner.operation)

    def _verify(self) -> Iterator[str]:
        yield from super()._verify()
        tile, memref = self.tile.type, self.memref.type
        if not is_buffer(self.memref):
            yield f"its second memref must be the result of a {BufferOp.name}"
        elif (tile.rank, tile.shape[0], tile.element_type) != (2, memref.shape[0], memref.element_type):
            yield f"its tile is a {tile}, but its buffer a {memref}"


class ScratchOp(DeclaredOp):
    """Global memory that belongs to this launch alone: for each workgroup, 128 bytes for each tensor map."""

    name = "layout_passes.scratch"
    signature = "(memref) -> ()"
    binding = Operand(0)

    @classmethod
    def create(cls, ip: ir.InsertionPoint, binding: ir.Value) -> ScratchOp:
        return cls._create(ip, [], [binding])

    def _verify(self) -> Iterator[str]:
        room = self.binding.type
        if not room.has_static_shape or room.shape[2:] != [128] or str(room.element_type) != "i8":
            yield "its binding must be a memref of workgroups x maps x 128 x i8"
