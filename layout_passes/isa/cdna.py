"""AMD's CDNA: MFMA in waves of 64, and CDNA4's loads straight to LDS and transposing reads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa.amd import SPACER, Amd
from layout_passes.isa.family import CopyPath, ReadInstruction
from layout_passes.isa.traffic import VECTOR_BYTES, Access, Traffic, groups_of, run_dim

if TYPE_CHECKING:
    from iree.compiler import ir

    from layout_passes.ir.builder import Builder, Int
    from layout_passes.threads.global_memory import GlobalTile
    from layout_passes.threads.registers import Thread
    from layout_passes.threads.shared_memory import SharedBuffer

__all__ = ["Cdna", "DirectToLds", "TransposingRead"]


class Cdna(Amd):
    hides_vector_work = True
    can_stagger = True

    def multiply(self, thread: Thread, intrinsic: Intrinsic, operands: list[ir.Value]) -> ir.Value:
        if not intrinsic.is_scaled:
            return super().multiply(thread, intrinsic, operands)
        from iree.compiler.dialects import amdgpu, arith, vector

        builder, fp4 = thread.builder, thread.vector_type(32, "f4E2M1FN")
        lhs, rhs = (builder.value(vector.BitCastOp, fp4, words) for words in operands[0:4:2])
        scales = (builder.value(arith.BitcastOp, builder.type("f8E8M0FNU"), each) for each in operands[1:4:2])
        shape = intrinsic.m, intrinsic.n, intrinsic.k
        return builder.make(amdgpu.ScaledMFMAOp, *shape, lhs, rhs, operands[4], *scales, 0, 0).result

    def counted_barrier(self, builder: Builder) -> None:
        """`canonicalize` erases an `amdgpu.lds_barrier` that another follows directly."""
        from iree.compiler.dialects import llvm

        builder.make(llvm.CallIntrinsicOp, None, SPACER, [], [], [])
        self.barrier(builder)

    def half_barrier(self, thread: Thread, half: int) -> None:
        from iree.compiler.dialects import rocdl

        builder = thread.builder
        builder.only_if(_is_in_half(thread, half), lambda: builder.make(rocdl.SBarrierOp))


def _subgroup(thread: Thread) -> Int:
    """In a scalar register. The back end cannot tell that it is the same in all lanes."""
    from iree.compiler.dialects import rocdl

    builder, number = thread.builder, thread.subgroup.value
    return builder.integer(builder.value(rocdl.ReadfirstlaneOp, number.type, number), "i32")


def _is_in_half(thread: Thread, half: int) -> ir.Value:
    return _subgroup(thread).compare("ge" if half else "lt", thread.subgroups // 2)


class DirectToLds(CopyPath):
    """Each lane names 16 bytes of global memory, and they land in LDS back to back, in the lanes' order.

    With rows of 64 f16, lanes 0..7 fill one row, lanes 8..15 the next, and so on. No lane chooses its place,
    so padding can go only after every eight rows. To give neighbouring rows different banks all the same, the
    lanes read rows that lie far apart, as the buffer's `fold` says. A swizzle too goes on what lanes read.
    """

    name = "direct-to-lds"
    address_registers = 1

    def rows_without_padding(self, writer: NestedLayout, minor: int) -> int:
        return writer.thread_tile[1 - minor]

    def obstacle(
        self, writer: NestedLayout, shared: SharedLayout, run: int, hardware: Hardware
    ) -> str | None:
        minor, major, width = shared.minor, 1 - shared.minor, VECTOR_BYTES // shared.element_bytes
        across, down = writer.thread_tile[minor], writer.thread_tile[major]
        if (writer.element_tile[minor], writer.element_tile[major]) != (width, 1) or run % width:
            return f"each lane must take {VECTOR_BYTES} aligned bytes of one row"
        whole_rows = across * width == shared.shape[minor] and writer.shape == shared.shape
        if not whole_rows or across * down != hardware.subgroup_size:
            return "the lanes of a subgroup must cover whole rows of the tile, and nothing else"
        in_order = ((across, writer.thread_strides[minor], 1), (down, writer.thread_strides[major], across))
        if any(count > 1 and stride != wanted for count, stride, wanted in in_order):
            return (
                f"lanes land back to back, so they must have stride 1 along a row, and {across} across rows"
            )
        if shared.fold != down and (shared.fold > 1 or shared.padding):
            return f"its rows cannot be padded one by one, but only with a fold of {down}"
        if shared.panelled:
            return "it cannot cut its rows into panels"
        if shared.interleave or not shared.keeps_together(width):
            return f"its rows cannot be interleaved, and are padded and swizzled only in runs of {width}"
        return None

    def page_obstacle(self, page: tuple[int, ...] | None, shared: SharedLayout) -> str | None:
        # Only a buffer resource fills with zeros, and all lanes share one.
        return None if page in (None, shared.shape) else "the whole tile must lie in one page"

    def start(self, source: GlobalTile, writer: NestedLayout, buffer: SharedBuffer) -> None:
        from iree.compiler.dialects import amdgpu, rocdl

        thread, builder, shared = buffer.thread, buffer.thread.builder, buffer.layout
        minor, major, subgroup = shared.minor, 1 - shared.minor, _subgroup(thread)
        for elements in source.runs(writer):
            position = [a + b for a, b in zip(thread.origin(writer), elements[0], strict=True)]
            if shared.fold > 1:
                position[major] = (
                    position[major] % shared.fold * shared.lines + position[major] // shared.fold
                )
            position[minor] = shared.swizzled(position[major], position[minor])
            place = source.place(writer, elements, position)
            row = writer.origin(subgroup, 0)[major] + elements[0][major]
            first = builder.integer(row // shared.fold * shared.pitch + buffer.start).value
            moved = buffer.vector_type(Access(elements))
            builder.make(
                amdgpu.GatherToLDSOp, place.memref, [place.index], buffer.memref, [first], moved, async_=True
            )
        builder.make(rocdl.AsyncmarkOp)


class TransposingRead(ReadInstruction):
    """`ds_read_b64_tr_b16`. Sixteen lanes name a 4x16 block, four lanes to a row, and each gets a column."""

    name = "transpose"

    def obstacle(self, reader: NestedLayout, shared: SharedLayout) -> str | None:
        minor, major = shared.minor, 1 - shared.minor
        if shared.element_bytes != 2 or run_dim(reader, minor) == minor or reader.element_tile[major] % 4:
            return "each lane must hold runs of four 16-bit elements across the buffer's rows"
        if reader.thread_tile[minor] % 16 or (reader.thread_strides[minor], reader.element_tile[minor]) != (
            1,
            1,
        ):
            return "sixteen neighbouring lanes must hold one column each"
        return None if shared.keeps_together(4) else "the buffer must keep runs of four columns together"

    def accesses(self, traffic: Traffic, shared: SharedLayout) -> list[Access]:
        major = 1 - shared.minor
        return traffic.runs_along(major, groups_of(traffic.layout.register_offsets(major), 4))

    def position(
        self, layout: NestedLayout, access: Access, shared: SharedLayout, subgroup: Any, lane: Any
    ) -> tuple[Any, ...]:
        origin = layout.origin(subgroup, lane // 16 * 16)
        shifts = {1 - shared.minor: lane % 16 // 4, shared.minor: lane % 4 * 4}
        return tuple(origin[dim] + shifts[dim] + access.elements[0][dim] for dim in (0, 1))

    def emit(self, buffer: SharedBuffer, layout: NestedLayout, access: Access, index: ir.Value) -> ir.Value:
        from iree.compiler.dialects import amdgpu

        result = buffer.vector_type(access)
        return buffer.thread.builder.make(amdgpu.TransposeLoadOp, result, buffer.memref, [index]).result
