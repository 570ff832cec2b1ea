"""NVIDIA's sm_80: `mma.sync`, `cp.async` and `ldmatrix`. IREE ships no op classes for `nvgpu`."""

from __future__ import annotations

import itertools
from functools import partial
from typing import TYPE_CHECKING, Any

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa.family import CopyPath, Family, ReadInstruction
from layout_passes.isa.ptx import inline
from layout_passes.isa.traffic import VECTOR_BYTES, Access, Traffic, global_width, groups_of, run_dim

if TYPE_CHECKING:
    from iree.compiler import ir

    from layout_passes.ir.builder import Builder, Int
    from layout_passes.threads.global_memory import GlobalTile
    from layout_passes.threads.registers import Thread
    from layout_passes.threads.shared_memory import SharedBuffer

__all__ = ["Ampere", "CpAsync", "LdMatrix"]

_AND_THEN_XOR = (0xF0 & 0xCC) ^ 0xAA  # The table of a `lop3` is its function of these three.


class Ampere(Family):
    packs_weights_first = False  # ptxas packs them as it goes.

    def multiply(self, thread: Thread, intrinsic: Intrinsic, operands: list[ir.Value]) -> ir.Value:
        from iree.compiler.dialects import vector

        builder = thread.builder
        pairs = [builder.value(vector.ShapeCastOp, _in_pairs(each.type), each) for each in operands]
        shape = {"mmaShape": str([intrinsic.m, intrinsic.n, intrinsic.k])}
        result = builder.op("nvgpu.mma.sync", [pairs[2].type], pairs, shape).result
        return builder.value(vector.ShapeCastOp, operands[2].type, result)

    def two_bytes(self, low: tuple[Int, Int | int], high: tuple[Int, Int | int]) -> Int:
        from iree.compiler.dialects import nvvm

        # Each nibble of the selector names a byte: 0 to 3 of the first operand, and 4 to 7 of the second.
        builder = low[0].builder
        selector = builder.integer(low[1] + (high[1] + 4) * 0x100, "i32").value
        permuted = builder.value(
            nvvm.PermuteOp, low[0].value, selector, nvvm.PermuteMode.DEFAULT, hi=high[0].value
        )
        return builder.integer(permuted, "i32")

    def masked_and_flipped(self, word: Int, mask: int, flip: int) -> Int:
        # Given an AND and an XOR that each have a constant, ptxas keeps them apart.
        text = f"lop3.b32 $0, $0, {mask:#x}, {flip:#x}, {_AND_THEN_XOR:#x};"
        return word.builder.integer(inline(word.builder, text, updated=[word.value])[0], "i32")

    def in_any_lane(self, thread: Thread, condition: ir.Value) -> ir.Value:
        from iree.compiler.dialects import nvvm

        everyone = thread.builder.constant(-1, "i32")
        return thread.builder.make(nvvm.VoteSyncOp, everyone, condition, nvvm.VoteSyncKind.any).result

    def exp2(self, builder: Builder, exponent: ir.Value) -> ir.Value:
        from iree.compiler.dialects import nvvm

        return builder.make(nvvm.Ex2Op, exponent, ftz=True).result

    def barrier(self, builder: Builder) -> None:
        from iree.compiler.dialects import nvvm

        builder.make(nvvm.BarrierOp)

    def wait_for_copies(self, builder: Builder, spared: int) -> None:
        from iree.compiler.dialects import nvvm

        builder.make(nvvm.CpAsyncWaitGroupOp, spared)

    def ask_for_occupancy(
        self, function: ir.Operation, subgroups_per_simd: int, workgroups: int
    ) -> str | None:
        from iree.compiler import ir

        function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), workgroups)
        return None


class CpAsync(CopyPath):
    """Each lane copies 4, 8 or 16 bytes to a place of its choosing, or writes zeros there."""

    name = "cp.async"
    address_registers = 0

    def obstacle(
        self, writer: NestedLayout, shared: SharedLayout, run: int, hardware: Hardware
    ) -> str | None:
        width = global_width(writer, shared.shape, shared.minor, run)
        if width * shared.element_bytes < 4 or writer.element_tile[1 - shared.minor] > 1:
            return "each lane must take at least 4 aligned bytes, of one row"
        return None if shared.keeps_together(width) else f"the buffer must keep runs of {width} together"

    def start(self, source: GlobalTile, writer: NestedLayout, buffer: SharedBuffer) -> None:
        from iree.compiler.dialects import nvvm

        builder, traffic = buffer.thread.builder, buffer.traffic(writer)
        for elements in source.runs(writer):
            place, count = source.place(writer, elements), len(elements)
            sizes = [builder.constant(number, "index") for number in (count, 0)]
            read = [] if place.valid is None else [builder.select(place.valid, *sizes)]
            attributes = {"dstElements": f"{count} : index"}
            attributes |= {"bypassL1": "unit"} if count * buffer.layout.element_bytes == VECTOR_BYTES else {}
            index = buffer.index(traffic, Access(elements))
            groups = [[buffer.memref], [index], [place.memref], [place.index], read]
            token = ["!nvgpu.device.async.token"]
            copy = partial(builder.grouped, "nvgpu.device_async_copy", token, groups, attributes)
            buffer.by_one_thread(writer, elements, copy)
        builder.make(nvvm.CpAsyncCommitGroupOp)


class LdMatrix(ReadInstruction):
    """Reads up to four 8x8 matrices. Eight lanes name the rows of each, and a lane gets a pair of each."""

    name = "ldmatrix"

    def obstacle(self, reader: NestedLayout, shared: SharedLayout) -> str | None:
        paired = run_dim(reader, shared.minor)
        lanes = [
            (reader.thread_tile[dim], reader.thread_strides[dim], reader.element_tile[dim])
            for dim in (paired, 1 - paired)
        ]
        if shared.element_bytes != 2 or lanes != [(4, 1, 2), (8, 4, 1)]:
            return "it gives pairs of 16-bit elements, to four neighbouring lanes in each of eight rows"
        return None if shared.keeps_together(8) else "the buffer must keep runs of eight together"

    def accesses(self, traffic: Traffic, shared: SharedLayout) -> list[Access]:
        layout, paired = traffic.layout, run_dim(traffic.layout, 0)
        corners = [layout.register_offsets(dim)[:: 2 if dim == paired else 1] for dim in (0, 1)]
        # One instruction should fill whole operand fragments, in the order of the instruction's registers.
        across = 2 if len(corners[1 - paired]) % 2 == 0 else 1
        along = next(n for n in (4, 2, 1) if n * across <= 4 and len(corners[paired]) % n == 0)
        result = []
        for firsts, seconds in itertools.product(
            groups_of(corners[1 - paired], across), groups_of(corners[paired], along)
        ):
            pairs = list(itertools.product(firsts, seconds))
            if layout.outer_tile[1 - paired] > 1:
                pairs = [(first, second) for second in seconds for first in firsts]
            matrices = tuple((first, second) if paired else (second, first) for first, second in pairs)
            elements = tuple(
                (x + i * (paired == 0), y + i * (paired == 1)) for x, y in matrices for i in (0, 1)
            )
            result.append(Access(elements, matrices))
        return result

    def position(
        self, layout: NestedLayout, access: Access, shared: SharedLayout, subgroup: Any, lane: Any
    ) -> tuple[Any, ...]:
        position, corners = list(layout.origin(subgroup, 0)), access.matrices
        for dim in (0, 1):
            for bit in range(len(corners).bit_length() - 1):
                if step := corners[1 << bit][dim] - corners[0][dim]:
                    position[dim] = position[dim] + lane // (8 << bit) % 2 * step
            position[dim] = position[dim] + corners[0][dim]
        position[1 - shared.minor] = position[1 - shared.minor] + lane % 8
        return tuple(position)

    def bytes_per_address(self, access: Access, shared: SharedLayout) -> int:
        return VECTOR_BYTES

    def emit(self, buffer: SharedBuffer, layout: NestedLayout, access: Access, index: ir.Value) -> ir.Value:
        from iree.compiler.dialects import vector

        builder, result = buffer.thread.builder, buffer.vector_type(access)
        transposed = layout.element_tile[buffer.layout.minor] == 1
        attributes = {"numTiles": f"{len(access.matrices)} : i32", "transpose": str(transposed).lower()}
        pairs = builder.op("nvgpu.ldmatrix", [_in_pairs(result)], [buffer.memref, index], attributes).result
        return builder.value(vector.ShapeCastOp, result, pairs)


def _in_pairs(flat: ir.VectorType) -> ir.VectorType:
    from iree.compiler import ir

    return ir.VectorType.get([flat.shape[0] // 2, 2], flat.element_type)
