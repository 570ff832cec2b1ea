"""Hopper's copy engine: one thread has it move a box between global and shared memory, by a tensor map.

A map describes one plane, such as the keys of one head. Two more dimensions, with strides of 16 bytes and of
4 GiB, take the plane's offset as coordinates. So one map serves every head, however the batch is laid out.
Each workgroup builds its maps when it starts, in the launch's scratch memory.

A box that reaches past its plane is slow: on an H200, each row that lies outside takes about 10 cycles.

A plane whose length differs from tile to tile, or that lies in pages, gets a map that *slides*. That has only
the rows of one box. For a box of 16 rows of which 5 exist, it is moved to end right after those 5, and the
box starts at its row 11. So the other 11 lie outside it. Its offset can then be negative, so its last two
dimensions span all 2**64 bytes, and wrap. The map's own address cannot be lowered instead: an H100 faults if
that is not mapped, even where no box reaches it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa.family import CopyPath
from layout_passes.isa.panels import panel_obstacle, row_bytes
from layout_passes.isa.ptx import address_of, inline, pointer
from layout_passes.isa.traffic import VECTOR_BYTES

if TYPE_CHECKING:
    from collections.abc import Sequence

    from iree.compiler import ir

    from layout_passes.dialect.global_ops import GlobalOp
    from layout_passes.ir.builder import Builder, Int

__all__ = ["MAP_BYTES", "TensorMap", "Tma", "store_obstacle"]

MAP_BYTES = 128
_MOST_BOX_ROWS = 256
_BOX_ALIGNMENT = 128  # In shared memory.
_MOST_PAGES = 32  # Of a tile. Each lane of a subgroup looks one up, and has it copied.
_LONGEST_STRIDE = (1 << 40) - VECTOR_BYTES
_OFFSET_SIZES, _SLIDING_SIZES = (1 << 28, 1 << 16), (1 << 30, 1 << 30)
_ELEMENT_TYPES = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}  # A copy minds only the width.


class Tma(CopyPath):
    """It swizzles, and fills what lies past the plane with zeros."""

    name = "tma"
    address_registers = 0
    is_bulk = True

    def obstacle(
        self, writer: NestedLayout, shared: SharedLayout, run: int, hardware: Hardware
    ) -> str | None:
        if run * shared.element_bytes != VECTOR_BYTES:
            return f"its rows must start and end at multiples of {VECTOR_BYTES} bytes"
        if shared.lines > _MOST_BOX_ROWS:
            return f"it moves at most {_MOST_BOX_ROWS} rows at once"
        return panel_obstacle(shared)

    def page_obstacle(self, page: tuple[int, ...] | None, shared: SharedLayout) -> str | None:
        if page is None:
            return None
        rows = page[1 - shared.minor]
        if page[shared.minor] < shared.shape[shared.minor] or rows * row_bytes(shared) % _BOX_ALIGNMENT:
            return f"a page must have whole rows, and a multiple of {_BOX_ALIGNMENT} bytes in each panel"
        return f"a tile can have at most {_MOST_PAGES} pages" if shared.lines > _MOST_PAGES * rows else None


def store_obstacle(
    held: NestedLayout, subgroups: int, shared: SharedLayout, run: int, columns: int | None
) -> str | None:
    """Why each subgroup cannot send its own rows of a tile off. `columns` are the plane's, if known."""
    (rows, width), staged = held.shape, shared.shape[1]
    if run * shared.element_bytes != VECTOR_BYTES:
        return (
            f"its rows or columns must be contiguous, and start and end at multiples of {VECTOR_BYTES} bytes"
        )
    if held.subgroup_tile != (subgroups, 1) or rows // subgroups % 8 or rows // subgroups > _MOST_BOX_ROWS:
        return f"each subgroup must hold whole rows of its own: a multiple of 8, up to {_MOST_BOX_ROWS}"
    if shared.minor == 0:
        if shared.pitch != rows // subgroups:
            return "where columns are contiguous, a panel must have the rows of one subgroup"
        if width % staged or staged > _MOST_BOX_ROWS:
            return f"the buffer's columns must divide the tile's, and be at most {_MOST_BOX_ROWS}"
        return panel_obstacle(shared)
    if staged > width or (
        staged < width and (staged % shared.pitch or staged % (width // held.batch_tile[1]))
    ):
        return "the buffer must have the columns of the tile, or fewer in whole panels"
    if width % shared.pitch and (columns is None or columns > width):
        return "its last panel would reach into the columns of the next tile"
    return panel_obstacle(shared)


@dataclass(frozen=True)
class TensorMap:
    """The map at a global `address`, which moves `rows` rows of one panel of a buffer at a time."""

    address: Int
    shared: SharedLayout
    rows: Int | int
    slides: bool = False

    @property
    def _offset_sizes(self) -> tuple[int, int]:
        return _SLIDING_SIZES if self.slides else _OFFSET_SIZES

    def build(self, binding: ir.Value, plane: Sequence[Int], draft: Int, lane: Int) -> None:
        """By one subgroup, in 128 bytes of shared memory at `draft`. `plane` is the sizes and the strides."""
        from iree.compiler.dialects import llvm, nvvm

        builder = lane.builder
        everyone = builder.constant(-1, "i32")
        builder.make(llvm.StoreOp, builder.constant(0, "i32"), pointer(draft + lane * 4, "shared"))
        builder.make(nvvm.SyncWarpOp, everyone)
        builder.only_if(lane.compare("eq", 0), lambda: self._fill(builder, binding, plane, draft))
        builder.make(nvvm.SyncWarpOp, everyone)
        copy = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        inline(builder, f"{copy} [$0], [$1], {MAP_BYTES};", [self.address.value, draft.value])
        size = builder.constant(MAP_BYTES, "i32")
        builder.make(nvvm.FenceProxyAcquireOp, nvvm.MemScopeKind.GPU, pointer(self.address, "generic"), size)
        # ptxas does not wait for that fence by itself, and another subgroup is about to use the map.
        builder.make(nvvm.CpAsyncBulkCommitGroupOp)
        builder.make(nvvm.CpAsyncBulkWaitGroupOp, 0, read=True)

    def _fill(self, builder: Builder, binding: ir.Value, plane: Sequence[Int], draft: Int) -> None:
        from iree.compiler.dialects import nvvm

        def replace(field: str, value: Int | int, dim: int | None = None, type: str = "i32") -> None:
            kind, number = nvvm.TensormapField[field.upper()], builder.integer(value, type).value
            builder.make(nvvm.TensormapReplaceOp, kind, pointer(draft, "shared"), new_value=number, ord=dim)

        def choose(field: str, value: str) -> None:
            kind, choice = nvvm.TensormapField[field.upper()], f"#nvvm.tensormap_{field}<{value}>"
            builder.make(
                nvvm.TensormapReplaceOp,
                kind,
                pointer(draft, "shared"),
                new_value_attr=builder.attribute(choice),
            )

        shared, minor = self.shared, self.shared.minor
        # No dimension of a map may be empty. `_coordinates` then stays outside it.
        sizes: list[Int | int] = [plane[minor].at_least(1), plane[1 - minor].at_least(1), *self._offset_sizes]
        between_rows = self._stride(plane[3 - minor]) * shared.element_bytes
        if self.slides:
            sizes[1] = self.rows
        replace("global_address", address_of(builder, binding, "i64"), type="i64")
        replace("rank", len(sizes) - 1)
        for dim, (size, box) in enumerate(zip(sizes, (shared.pitch, self.rows, 1, 1), strict=True)):
            replace("global_dim", size, dim)
            replace("box_dim", box, dim)
            replace("element_stride", 1, dim)
        strides: list[Int | int] = [between_rows, VECTOR_BYTES, VECTOR_BYTES * self._offset_sizes[0]]
        for dim, stride in enumerate(strides):
            replace("global_stride", stride, dim, "i64")
        choose("elemtype", _ELEMENT_TYPES[shared.element_bytes])
        choose("swizzle_mode", f"b{row_bytes(shared)}")

    def _stride(self, between_rows: Int) -> Int:
        """The host has checked every stride but that of a single row, which is never used."""
        return between_rows.at_most(_LONGEST_STRIDE // self.shared.element_bytes)

    def _coordinates(
        self, access: GlobalOp, column: Int | int, row: Int | int, page: Int | None = None
    ) -> list[ir.Value]:
        """`page` is the offset of the tile's first element in that row."""
        builder, minor = self.address.builder, self.shared.minor
        starts = [builder.integer(each, "i32") for each in access.starts]
        offset = (
            builder.integer(access.offset) if page is None else page - builder.integer(access.starts[minor])
        )
        first_row, sizes = starts[1 - minor] + row, access.sizes
        if self.slides:
            present = (builder.integer(sizes[1 - minor], "i32") - first_row).at_most(self.rows).at_least(0)
            map_row = (present if page is not None else first_row + present) - self.rows
            stride = self._stride(builder.integer(access.strides[1 - minor]))
            offset = offset + builder.integer(map_row) * stride
            first_row, sizes = builder.integer(self.rows, "i32") - present, [sizes[minor]]
        chunks = offset // (VECTOR_BYTES // self.shared.element_bytes)
        lows, highs = self._offset_sizes
        low, high = chunks & lows - 1, chunks // lows & highs - 1 if self.slides else chunks // lows
        low, high = (builder.integer(each, "i32") for each in (low, high))
        has_elements = builder.all_of([builder.integer(size).compare("gt", 0) for size in sizes])
        high_or_outside = builder.select(has_elements, high.value, builder.constant(highs, "i32"))
        return [(starts[minor] + column).value, first_row.value, low.value, high_or_outside]

    def load(
        self, access: GlobalOp, target: Int, arrival: Int, row: Int | int = 0, page: Int | None = None
    ) -> None:
        """Fills the buffer at `target`, and tells the mbarrier at `arrival` of each byte.

        Given the offset of a `page`, it fills only that page's rows, which start at `row`.
        """
        from iree.compiler.dialects import llvm, nvvm

        builder, shared = target.builder, self.shared
        size = builder.integer(self.rows * (shared.size // shared.lines * shared.element_bytes), "i32").value
        builder.make(nvvm.MBarrierArriveExpectTxOp, pointer(arrival, "shared"), size)
        for column in range(0, shared.shape[shared.minor], shared.pitch):
            place = shared.row_start(row) + shared.in_panels(column)
            panel = pointer(target + place * shared.element_bytes, "shared")
            builder.make(
                nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp,
                builder.value(llvm.AddrSpaceCastOp, builder.type("!llvm.ptr<7>"), panel),
                pointer(self.address, "generic"),
                self._coordinates(access, column, row, page),
                pointer(arrival, "shared"),
                [],
            )

    def unless(self, condition: ir.Value, other: TensorMap) -> TensorMap:
        rows = (self.address.builder.integer(each.rows, "i32") for each in (self, other))
        address = self.address.unless(condition, other.address)
        return TensorMap(address, self.shared, next(rows).unless(condition, next(rows)))

    def store(self, access: GlobalOp, source: Int, row: Int | int, columns: range) -> None:
        """Sends off a subgroup's rows, from `row` on, of the buffer at `source`, which holds `columns`."""
        from iree.compiler.dialects import nvvm

        builder, shared = source.builder, self.shared
        if shared.minor == 0:
            boxes: list[tuple[Int, Int | int, Int | int]] = [(shared.in_panels(row), row, columns.start)]
        else:
            starts = columns[:: shared.pitch]
            boxes = [(shared.row_start(row) + shared.in_panels(x - columns.start), x, row) for x in starts]
        for place, along, across in boxes:
            builder.make(
                nvvm.CpAsyncBulkTensorSharedCTAToGlobalOp,
                pointer(self.address, "generic"),
                pointer(source + place * shared.element_bytes, "shared"),
                self._coordinates(access, along, across),
            )
        builder.make(nvvm.CpAsyncBulkCommitGroupOp)
