"""What a workgroup does for the copy engine before its roles begin.

The producers' subgroups build the tensor maps side by side.

A box that reaches past its plane is slow; see `isa/tma.py`. So in a matmul, a buffer with more rows than its
plane is cleared once, and its map has only the plane's rows. If only the plane's last tile is short, a second
map has that tile's rows. It takes over once every copy of the buffer has been filled with zeros past them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import hal, llvm

from layout_passes.base import walk
from layout_passes.dialect.declared_op import constant_of
from layout_passes.dialect.global_ops import BulkStoreOp, GlobalOp, ScratchOp
from layout_passes.dialect.memory_ops import CopyOp
from layout_passes.guards.planned_kernel import PlannedKernel, is_product, source_of
from layout_passes.guards.roles import bulk_accesses, slides
from layout_passes.ir.builder import Int
from layout_passes.ir.rewriting import clone_ops, with_producers
from layout_passes.ir.walking import body_of, sources_of, users
from layout_passes.isa.hopper import Hopper
from layout_passes.isa.ptx import address_of, pointer
from layout_passes.isa.tma import MAP_BYTES, TensorMap
from layout_passes.isa.traffic import VECTOR_BYTES
from layout_passes.threads.shared_memory import SharedBuffer
from layout_passes.tiling.planned_pass import starts_anew

__all__ = ["TensorMaps", "set_up_bulk_copies"]


@dataclass(frozen=True)
class TensorMaps:
    """By the results of the kernel's buffer ops."""

    whole: dict[ir.Value, TensorMap] = field(default_factory=dict)
    edge: dict[ir.Value, TensorMap] = field(default_factory=dict)


def set_up_bulk_copies(
    kernel: PlannedKernel, buffers: dict[ir.Value, SharedBuffer], drafts: Int
) -> TensorMaps:
    """A barrier must follow. `drafts` is the address of room for one map for each subgroup of producers."""
    accesses, maps = bulk_accesses(kernel), TensorMaps()
    is_matmul = not any(map(starts_anew, filter(is_product, walk(kernel.function))))
    streamed = {memref: copy for memref in accesses if is_matmul and (copy := _only_copy_in_loop(memref))}
    edges = []
    for place, (memref, (access, *_)) in enumerate(accesses.items()):
        buffer, rows = buffers[memref], buffers[memref].layout.lines
        size = constant_of(access.sizes[1 - buffer.layout.minor])
        if isinstance(access, BulkStoreOp):
            rows //= kernel.subgroups if buffer.layout.minor == 1 else 1
        elif slides(access):
            rows = access.page[1 - access.minor] if access.page else rows
        elif memref in streamed and size is not None and 0 < size < rows:
            rows = size
            _clear(kernel, buffer)
        elif memref in streamed and (size is None or size % rows) and _keeps_its_rows(streamed[memref]):
            edges.append(memref)
        maps.whole[memref] = _built(kernel, access, buffer, rows, place, drafts)
    room = kernel.all(ScratchOp)[0].binding.type.shape[1] if accesses else 0
    for place, memref in zip(range(len(accesses), room), edges, strict=False):
        maps.edge[memref] = _built(kernel, accesses[memref][0], buffers[memref], None, place, drafts)
    return maps


def _only_copy_in_loop(memref: ir.Value) -> CopyOp | None:
    """A buffer's one copy, if that is for each step of a loop from 0."""
    copies = CopyOp.among(users(memref))
    if len(copies) != 1 or copies[0].step is None:
        return None
    loop = copies[0].op.parent
    is_plain = loop.name == "scf.for" and constant_of(loop.operands[0]) == 0
    return copies[0] if is_plain and copies[0].step == body_of(loop).arguments[0] else None


def _keeps_its_rows(copy: CopyOp) -> bool:
    """Whether every step takes the same rows of the plane."""
    load = source_of(copy)
    return load is not None and copy.step not in sources_of([load.starts[1 - copy.buffer.layout.minor]])


def _built(
    kernel: PlannedKernel, access: GlobalOp, buffer: SharedBuffer, rows: int | None, place: int, drafts: Int
) -> TensorMap:
    """The map at that place in the workgroup's scratch. Without `rows`, it has those of the last tile."""
    thread, builder, layout = buffer.thread, buffer.thread.builder, buffer.layout
    sizes = [access.sizes[access.minor]] * 2 if slides(access) else access.sizes
    wanted = [kernel.all(ScratchOp)[0].binding, access.binding, *sizes, *access.strides]
    here = clone_ops(with_producers(kernel.function, wanted), builder.point, {})
    scratch, binding, *plane = (here[each] for each in wanted)
    workgroup = builder.integer(builder.make(hal.InterfaceWorkgroupIDOp, 0).result, "i64")
    address = address_of(builder, scratch, "i64") + (workgroup * scratch.type.shape[1] + place) * MAP_BYTES
    numbers, whose = [builder.integer(each) for each in plane], place % kernel.producers
    box = rows or (builder.integer(numbers[1 - layout.minor], "i32") % layout.lines).at_least(1)
    tensor_map = TensorMap(address, layout, box, slides(access))
    build = partial(tensor_map.build, binding, numbers, drafts + whose * MAP_BYTES, thread.lane)
    builder.only_if(thread.subgroup.compare("eq", kernel.subgroups + whose), build)
    return tensor_map


def _clear(kernel: PlannedKernel, buffer: SharedBuffer) -> None:
    thread, builder, layout = buffer.thread, buffer.thread.builder, buffer.layout
    threads = kernel.subgroups * kernel.hardware.subgroup_size
    own = thread.subgroup * kernel.hardware.subgroup_size + thread.lane
    chunks = buffer.copies * layout.size * layout.element_bytes // VECTOR_BYTES
    zeros = builder.constant(0, "i32", VECTOR_BYTES // 4)

    def clear_chunk(turn: Int, _: list[ir.Value]) -> list[ir.Value]:
        chunk = builder.integer(turn, "i32") * threads + own
        target = pointer(buffer.address + chunk * VECTOR_BYTES, "shared")
        store = partial(builder.make, llvm.StoreOp, zeros, target, alignment=VECTOR_BYTES)
        builder.only_if(chunk.compare("lt", chunks), store)
        return []

    def clear() -> None:
        builder.loop(0, -(-chunks // threads), [], clear_chunk)
        Hopper.show_writes(builder)

    builder.only_if(thread.subgroup.compare("lt", kernel.subgroups), clear)
