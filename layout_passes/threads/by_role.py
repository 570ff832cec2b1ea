"""Distributes a kernel whose producers copy while its consumers compute.

set up the mbarriers and the tensor maps; barrier
if this subgroup is a producer:     the kernel's loops, with only its copies in them
if it is a consumer:                the kernel, less its copies
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm, scf

from layout_passes.dialect.memory_ops import BufferOp, CopyOp, ReadOp
from layout_passes.guards.copies import buffer_starts
from layout_passes.guards.planned_kernel import PlannedKernel, source_of
from layout_passes.guards.roles import registers_of
from layout_passes.ir.rewriting import skeleton_of
from layout_passes.ir.walking import body_of, users
from layout_passes.isa import COPY_PATHS, IN_PLACE
from layout_passes.isa.family import CopyPath
from layout_passes.isa.hopper import CONTROL_BYTES, MBARRIER_BYTES, Hopper
from layout_passes.threads.bulk_set_up import TensorMaps, set_up_bulk_copies
from layout_passes.threads.consumers import Consumer
from layout_passes.threads.pages import count_of_pages
from layout_passes.threads.producers import Crew, Producer, crews_of
from layout_passes.threads.registers import Thread
from layout_passes.threads.rings import Ring
from layout_passes.threads.role import Common
from layout_passes.threads.shared_memory import allocate

__all__ = ["distribute_by_role"]

_NO_SUCH_SUBGROUP = 64


def distribute_by_role(kernel: PlannedKernel, thread: Thread, ops: Sequence[ir.Operation]) -> None:
    """Replaces `ops`, which are the kernel's body."""
    builder, consumers = thread.builder, kernel.subgroups
    thread = replace(thread, subgroup=Hopper.uniform(thread.subgroup))
    crews = crews_of(kernel)
    common, registers = _set_up(kernel, thread, crews), registers_of(kernel)
    resident = kernel.function.attributes.get("nvvm.minctasm")
    kernel.function.attributes["nvvm.minctasm"] = resident or builder.attribute("1 : i32")
    branch = builder.make(scf.IfOp, thread.subgroup.compare("ge", consumers), has_else=True)
    # The producers' ops go beside the originals, until they are replaced like those.
    parts = [
        skeleton_of(ops, [copy.op for copy in crew.copies], ops[0], keep=BufferOp.name) for crew in crews
    ]
    with builder.at_end_of(body_of(branch)):
        Hopper.keep_registers(builder, registers.producer, registers.at_launch)
        theirs = common.with_own_addresses(thread.subgroup // _NO_SUCH_SUBGROUP)
        for crew, part in zip(crews, parts, strict=True):
            first, count = consumers + crew.subgroups.start, len(crew.subgroups)
            is_alone = thread.subgroup.compare("eq", first) if count == 1 else None
            number = builder.integer(0, "i32") if count == 1 else thread.subgroup - first
            member = Producer(kernel, replace(thread, subgroups=count, subgroup=number), theirs, crew)
            builder.only_if(is_alone, partial(member.produce, part))
        builder.make(scf.YieldOp, [])
    with builder.at_end_of(body_of(branch, 1)):
        Hopper.keep_registers(builder, registers.consumer, registers.at_launch)
        Consumer(kernel, thread, common).consume(ops)
        builder.make(scf.YieldOp, [])
    for loop in kernel.ops("scf.for"):
        # A step is long enough already, and ptxas must see each product's registers stay where they are.
        loop.attributes["loop_annotation"] = builder.attribute(
            "#llvm.loop_annotation<unroll = <disable = true>>"
        )


def _set_up(kernel: PlannedKernel, thread: Thread, crews: Sequence[Crew]) -> Common:
    builder, buffers = thread.builder, allocate(kernel, thread)
    paths: dict[ir.Value, CopyPath] = {copy.memref: COPY_PATHS[copy.path] for copy in kernel.all(CopyOp)}
    if not buffers:
        return Common({}, {}, TensorMaps())
    pool = next(iter(buffers.values())).pool
    control = pool + (buffer_starts(kernel)[1] - CONTROL_BYTES)
    rings, mbarriers = {}, control
    for memref, path in paths.items():
        in_place = [read.instruction == IN_PLACE.name for read in ReadOp.among(users(memref))]
        readers = not all(in_place), any(in_place)
        rings[memref] = Ring(buffers[memref], path, *readers, mbarriers, builder.integer(0, "i32"))
        mbarriers += 2 * buffers[memref].copies * MBARRIER_BYTES

    # LLVM cannot ask for this alignment. CUDA gives it, and without it the swizzles would be wrong. Every
    # thread tests it: after a trap in only some, ptxas would take no value to be uniform.
    alignment = max(buffer.layout.alignment for buffer in buffers.values())
    builder.only_if((pool & (alignment - 1)).compare("ne", 0), partial(builder.make, llvm.Trap))

    def prepare() -> None:
        fillers = {
            copy.memref: count_of_pages(source_of(copy))
            if paths[copy.memref].is_bulk
            else len(crew.subgroups) * kernel.hardware.subgroup_size
            for crew in crews
            for copy in crew.copies
        }
        for memref, ring in rings.items():
            ring.prepare(fillers[memref], kernel.subgroups)
        builder.make(nvvm.FenceMbarrierInitOp)

    builder.only_if(builder.all_of([x.compare("eq", 0) for x in (thread.subgroup, thread.lane)]), prepare)
    maps = set_up_bulk_copies(kernel, buffers, drafts=control + CONTROL_BYTES // 2)
    thread.family.barrier(builder)
    return Common(buffers, rings, maps)
