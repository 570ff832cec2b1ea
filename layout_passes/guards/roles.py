"""Checks what only a kernel with producers and consumers has: wgmma, bulk copies and the roles."""

from __future__ import annotations

from collections.abc import Iterator

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.diagnostics import Diagnostic, Mistake
from layout_passes.dialect.compute_ops import BandMaskOp
from layout_passes.dialect.declared_op import PREFIX, constant_of
from layout_passes.dialect.global_ops import BulkStoreOp, GlobalOp, LoadOp, ScratchOp
from layout_passes.dialect.lowering_config import LoweringConfig
from layout_passes.dialect.memory_ops import BufferOp, CopyOp, HalfBarrierOp, ReadOp, WaitOp
from layout_passes.dialect.role_ops import RingOp, TurnOp, WaitForProductsOp
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.trace import Tracer, indexing_maps, loops_of
from layout_passes.guards.planned_kernel import (
    PlannedKernel,
    anchors_of,
    anchors_on,
    intrinsic_of,
    is_async_product,
    is_product,
    layout_of,
    source_of,
)
from layout_passes.ir.walking import defined_by, defining_op, sources_of, users
from layout_passes.isa import BULK_COPY, IN_PLACE, family_of
from layout_passes.isa.hopper import MOST_CONSUMERS, MOST_RING_COPIES, WARPGROUP, RegisterSplit
from layout_passes.isa.tma import store_obstacle
from layout_passes.isa.wgmma import layouts_obstacle

__all__ = ["bulk_accesses", "in_place_read", "registers_of", "role_errors", "slides"]

_Problem = tuple[ir.Operation, str]
_PLAN_AGAIN = "plan the kernel again"


def role_errors(kernel: PlannedKernel, tracer: Tracer) -> Iterator[Diagnostic]:
    checks = [_without_roles(kernel)]
    if kernel.producers:
        checks = [_launch(kernel), _buffers(kernel), _products(kernel), _bulk(kernel, tracer), _apart(kernel)]
    for check in checks:
        if problems := list(check):
            yield from (Diagnostic.at(op.location, problem) for op, problem in problems)
            return


def in_place_read(operand: ir.Value) -> ReadOp | None:
    """The read behind an operand that the matrix cores take from shared memory."""
    anchor = defined_by(operand, TO_LAYOUT)
    read = ReadOp.of(defining_op(anchor.operands[0])) if anchor else None
    return read if read is not None and read.instruction == IN_PLACE.name else None


def bulk_accesses(kernel: PlannedKernel) -> dict[ir.Value, list[GlobalOp]]:
    """For each buffer that needs a tensor map, the loads or stores that use it."""
    accesses: dict[ir.Value, list[GlobalOp]] = {}
    for copy in kernel.all(CopyOp):
        if copy.path == BULK_COPY.name and (load := source_of(copy)):
            accesses.setdefault(copy.memref, []).append(load)
    for store in kernel.all(BulkStoreOp):
        accesses.setdefault(store.memref, []).append(store)
    return accesses


def _needs_roles(op: ir.Operation) -> bool:
    copy, read = CopyOp.of(op), ReadOp.of(op)
    is_special = (copy and copy.path == BULK_COPY.name) or (read and read.instruction == IN_PLACE.name)
    kinds = RingOp, TurnOp, WaitForProductsOp, BulkStoreOp, ScratchOp
    return bool(is_special) or is_async_product(op) or any(kind.of(op) for kind in kinds)


def _without_roles(kernel: PlannedKernel) -> Iterator[_Problem]:
    for op in filter(_needs_roles, walk(kernel.function)):
        cause = f"this {op.name} can run so only on sm_90a, in a kernel whose schedule has producers"
        yield op, Mistake(cause, _PLAN_AGAIN)


def registers_of(kernel: PlannedKernel) -> RegisterSplit:
    resident, schedule = kernel.function.attributes.get("nvvm.minctasm"), kernel.movement.schedule
    asked = schedule.producer_registers if schedule else 0
    return RegisterSplit.of(
        kernel.subgroups, max(1, resident.value) if resident else 1, asked, kernel.hardware
    )


def _launch(kernel: PlannedKernel) -> Iterator[_Problem]:
    function, consumers = kernel.function, kernel.subgroups
    if not family_of(kernel.hardware).has_roles:
        yield function, Mistake(f"{kernel.hardware.arch} cannot have producers", _PLAN_AGAIN)
    elif kernel.producers != WARPGROUP or consumers % WARPGROUP or not 0 < consumers <= MOST_CONSUMERS:
        cause = f"there are {kernel.producers} subgroups of producers and {consumers} of consumers"
        yield function, Mistake(cause, f"have {WARPGROUP}, and a multiple of that up to {MOST_CONSUMERS}")
    for op in kernel.ops("gpu.barrier") + kernel.ops(WaitOp.name) + kernel.ops(HalfBarrierOp.name):
        yield op, Mistake(f"producers and consumers cannot meet at a {op.name}", "remove it")
    for anchor in kernel.ops(TO_LAYOUT):
        is_copied = any(map(CopyOp.of, users(anchor.result)))
        most, role = (kernel.producers, "producers") if is_copied else (consumers, "consumers")
        if (needed := layout_of(anchor).subgroup_count) > most:
            cause = f"this layout needs {needed} subgroups, but there are {most} of {role}"
            yield anchor, Mistake(cause, "lower subgroup_tile")


def _buffers(kernel: PlannedKernel) -> Iterator[_Problem]:
    buffers = kernel.all(BufferOp)
    if sum(buffer.copies for buffer in buffers) > MOST_RING_COPIES:
        yield kernel.function, Mistake(f"the buffers have more than {MOST_RING_COPIES} copies", "use fewer")
    for buffer in buffers:
        used_by = users(buffer.result)
        stores = BulkStoreOp.among(used_by)
        if buffer.phase != "loop":
            yield (
                buffer.op,
                Mistake("no buffer can share memory with one that producers fill", "set phase to loop"),
            )
        if len({copy.path for copy in CopyOp.among(used_by)}) > 1:
            yield buffer.op, Mistake(f"the copies of {buffer.operand} take several paths", "give them one")
        if stores and len(used_by) > 1:
            yield buffer.op, Mistake("the buffer of a bulk store has another use", "give each its own")


def _products(kernel: PlannedKernel) -> Iterator[_Problem]:
    for op in filter(is_async_product, walk(kernel.function)):
        intrinsic, anchors = intrinsic_of(op), anchors_on(op.result)
        assert intrinsic is not None
        lhs, rhs, start = op.operands
        is_plain = (
            list(map(loops_of, indexing_maps(op))) == [[0, 2], [2, 1], [0, 1]] and not intrinsic.col_major
        )
        if not is_plain or LoweringConfig.from_attr(op.attributes["lowering_config"]).k_run not in (None, 2):
            cause = f"{intrinsic.name} multiplies (M, K) by (K, N), in its own order along K"
            yield op, Mistake(cause, "do not transpose it, and leave k_run at 2")
        elif len(anchors) != 1 or not all(defined_by(each, TO_LAYOUT) for each in op.operands):
            yield (
                op,
                Mistake(f"{intrinsic.name} needs one anchor right beside each value", "run anchor-layouts"),
            )
        elif in_place_read(start) or (kernel.all(BufferOp) and not in_place_read(rhs)):
            cause = f"{intrinsic.name} takes its rhs from shared memory, and its accumulator from registers"
            yield op, Mistake(cause, f"promote the rhs, with the read {IN_PLACE.name}")
        elif obstacle := layouts_obstacle(intrinsic, layout_of(anchors[0]), bool(in_place_read(lhs))):
            yield (
                op,
                Mistake(f"{intrinsic.name} cannot compute this result: {obstacle}", "change subgroup_basis"),
            )
        elif layout_of(anchors[0]).subgroup_count != kernel.subgroups:
            yield op, Mistake(f"{intrinsic.name} needs rows for every consumer", "change subgroup_basis")
        elif not registers_of(kernel).takes_product(op.result.type.shape[1]):
            cause = f"the launch has too few registers for the result of this {intrinsic.name}"
            yield op, Mistake(cause, "use narrower tiles, or fewer subgroups on a unit")
    for read in (read for read in kernel.all(ReadOp) if read.instruction == IN_PLACE.name):
        if not all(is_async_product(op) for anchor in anchors_on(read.result) for op in users(anchor.result)):
            yield read.op, Mistake(f"only a wgmma can take a tile by {IN_PLACE.name}", "use another read")


def _bulk(kernel: PlannedKernel, tracer: Tracer) -> Iterator[_Problem]:
    accesses, scratch = bulk_accesses(kernel), kernel.all(ScratchOp)
    if accesses and (len(scratch) != 1 or scratch[0].binding.type.shape[1] < len(accesses)):
        yield (
            kernel.function,
            Mistake(f"its {len(accesses)} tensor maps need one {ScratchOp.name}", _PLAN_AGAIN),
        )
    for first, *others in accesses.values():
        for access in (first, *others):
            fixed = [access.binding, *_fixed_part(access)]
            if not access.starts or access.backward or any(map(_is_counter, sources_of(fixed))):
                cause = (
                    f"{BULK_COPY.name} needs starts in a plane that stays the same, with no negative stride"
                )
                yield access.op, Mistake(cause, "use another path")
            elif _plane(access, tracer) != _plane(first, tracer):
                yield access.op, Mistake("one buffer is filled from two planes", "use another path")
    for store in kernel.all(BulkStoreOp):
        anchors, shared = anchors_of(store.tile), store.buffer.layout
        if (
            not anchors
            or layout_of(anchors[0]).shape != tuple(store.tile.type.shape)
            or store.minor != shared.minor
        ):
            yield (
                store.op,
                Mistake(
                    "a bulk store needs a buffer in the order of memory, and an anchor that fits", _PLAN_AGAIN
                ),
            )
        elif obstacle := store_obstacle(
            layout_of(anchors[0]), kernel.subgroups, shared, store.run, constant_of(store.sizes[1])
        ):
            yield (
                store.op,
                Mistake(f"{BULK_COPY.name} cannot store this tile: {obstacle}", "store it directly"),
            )


def slides(access: GlobalOp) -> bool:
    """Whether its tensor map cannot hold the number of its plane's rows. See `isa/tma.py`."""
    return access.page is not None or any(map(_is_counter, sources_of([access.sizes[1 - access.minor]])))


def _fixed_part(access: GlobalOp) -> list[ir.Value]:
    return [*([access.sizes[access.minor]] if slides(access) else access.sizes), *access.strides]


def _plane(access: GlobalOp, tracer: Tracer) -> object:
    try:
        return (
            access.binding,
            access.minor,
            access.page,
            [tracer.scalar(each) for each in _fixed_part(access)],
        )
    except Unsupported:
        return access.op  # Its address is refused too.


def _is_counter(value: ir.Value) -> bool:
    """Or anything else that a loop changes."""
    return isinstance(value, ir.BlockArgument) and value.owner.owner.operation.name == "scf.for"


def _is_of_consumers(value: ir.Value) -> bool:
    op = defining_op(value)
    if op is None:
        return _is_counter(value) and value.arg_number > 0
    is_ours = op.name.startswith(PREFIX) and not (LoadOp.of(op) or BandMaskOp.of(op) or BufferOp.of(op))
    is_fixed = op.name in ("scf.for", "gpu.thread_id") or is_product(op)
    return is_ours or is_fixed or any(map(_is_ordered, walk(op)[1:]))


def _is_ordered(op: ir.Operation) -> bool:
    return bool(CopyOp.of(op)) or _needs_roles(op)


def _apart(kernel: PlannedKernel) -> Iterator[_Problem]:
    """Each role runs its own part of the kernel, so both must be able to work out the way through it."""
    for op in walk(kernel.function)[1:]:
        needed: list[ir.Value] = []
        if copy := CopyOp.of(op):
            needed = [each for each in op.operands if each != copy.memref]
        elif any(map(_is_ordered, walk(op)[1:])):
            needed = list(op.operands)[:3]
        if any(map(_is_of_consumers, sources_of(needed))):
            cause = f"the producers need this {op.name}, but it depends on what the consumers compute"
            yield op, Mistake(cause, "plan the kernel without producers")
