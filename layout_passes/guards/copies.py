"""Checks how a planned kernel moves its tiles: each load, copy and read, by anchor and instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from iree.compiler import ir

from layout_passes.diagnostics import Diagnostic, Mistake
from layout_passes.dialect.global_ops import GlobalOp
from layout_passes.dialect.memory_ops import BufferOp, CopyOp, ReadOp
from layout_passes.dialect.shared_layout import BUFFER_ALIGNMENT
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.formula.expr import Expr, Unsupported, constant, dim
from layout_passes.formula.polynomial import divisor_of
from layout_passes.formula.ranges import range_of
from layout_passes.formula.trace import Tracer, indexing_maps, loops_of
from layout_passes.guards.planned_kernel import PlannedKernel, anchors_of, anchors_on, layout_of, source_of
from layout_passes.guards.roles import role_errors
from layout_passes.ir.walking import body_of, defining_op, element_bytes, users
from layout_passes.isa import PLAIN_COPY, PLAIN_READ, copy_paths_of, reads_of
from layout_passes.isa.hopper import CONTROL_BYTES
from layout_passes.isa.traffic import VECTOR_BYTES
from layout_passes.planning.plan import round_up

__all__ = ["buffer_starts", "movement_errors"]


def movement_errors(kernel: PlannedKernel) -> Iterator[Diagnostic]:
    tracer = Tracer()
    for anchor in kernel.ops(TO_LAYOUT):
        yield from (Diagnostic.at(anchor.location, each) for each in _anchor_problems(anchor, kernel))
    for access in kernel.all(GlobalOp):
        yield from (Diagnostic.at(access.op.location, each) for each in _global_problems(access, tracer))
    if errors := list(role_errors(kernel, tracer)):
        yield from errors
        return
    for copy in kernel.all(CopyOp):
        yield from _copy_errors(copy, kernel)
    for read in kernel.all(ReadOp):
        yield from _read_errors(read, kernel)
    size, room = buffer_starts(kernel)[1], kernel.hardware.shared_bytes_per_workgroup
    if size > room:
        cause = f"the tiles take {size} bytes of shared memory, but {kernel.hardware.arch} has {room}"
        yield Diagnostic.at(kernel.function.location, Mistake(cause, "shrink them"))


def buffer_starts(kernel: PlannedKernel) -> tuple[list[tuple[BufferOp, int]], int]:
    """Each buffer with its first byte in shared memory, and the bytes that all take. Phases start anew."""
    ends, starts = {"loop": 0, "results": 0}, []
    for buffer in kernel.all(BufferOp):
        layout = buffer.layout
        start = round_up(ends[buffer.phase], layout.alignment)
        starts.append((buffer, start))
        ends[buffer.phase] = start + round_up(
            buffer.copies * layout.size * layout.element_bytes, BUFFER_ALIGNMENT
        )
    return starts, max(ends.values()) + CONTROL_BYTES * bool(kernel.producers)


def _anchor_problems(anchor: ir.Operation, kernel: PlannedKernel) -> Iterator[str]:
    """What our distribution asks of a layout, beyond what IREE's does."""
    layout, shape, lanes = layout_of(anchor), anchor.result.type.shape, kernel.hardware.subgroup_size
    if layout.lane_count > lanes:
        yield Mistake(f"this layout needs {layout.lane_count} lanes, but a subgroup has {lanes}", "use fewer")
    neighbours = [defining_op(anchor.operands[0]), *users(anchor.result)]
    is_multiplied = any(op is not None and "lowering_config" in op.attributes for op in neighbours)
    for axis in (axis for axis, size in enumerate(shape) if layout.shape[axis] > size):
        # Lanes past the end repeat the last run, which a copy can bear but a sum cannot.
        if is_multiplied or shape[axis] % layout.element_tile[axis]:
            yield Mistake(
                f"this layout covers {list(layout.shape)}, which overhangs its {anchor.result.type}",
                "make it fit; only a copy's layout may overhang, by whole runs",
            )


def _global_problems(access: GlobalOp, tracer: Tracer) -> Iterator[str]:
    if access.page and (access.backward or not _is_by_position(defining_op(access.offset))):
        yield Mistake(
            "pages must be found by a linalg.generic without inputs, and have no negative stride",
            "plan the kernel again",
        )
        return
    try:
        offset = _offset_of_page(access) if access.page else tracer.scalar(access.offset)
        sizes, strides, starts = (
            list(map(tracer.scalar, values)) for values in (access.sizes, access.strides, access.starts)
        )
    except Unsupported as reason:
        yield Mistake(f"the address of this tile cannot be checked, as {reason}", "compute it in index")
        return
    minor, run = access.minor, access.run
    aligned = [offset, sizes[minor], *(stride for dim, stride in enumerate(strides) if dim != minor)]
    aligned += [*starts[minor : minor + 1], constant(access.page[minor] if access.page else 0)]
    fits = VECTOR_BYTES % (run * max(1, element_bytes(access.tile))) == 0
    is_evident = strides[minor].number == 1 and all(_is_multiple(each, run) for each in aligned)
    if run > 1 and not (fits and is_evident):
        yield Mistake(
            f"this {access.name} has runs of {run} along dimension {minor}, but its address "
            f"does not show that so many are adjacent, aligned and within {VECTOR_BYTES} bytes",
            "lower run",
        )
    for axis, stride in enumerate(strides):
        if axis not in access.backward and range_of(stride).low < 0:
            yield Mistake(f"the stride of dimension {axis} may be negative", "list it in backward")


def _is_by_position(op: ir.Operation | None) -> bool:
    """Whether it is an elementwise op that reads no tile, so that any thread can compute any element."""
    if op is None or op.name != "linalg.generic" or len(op.operands) != 1:
        return False
    is_plain = loops_of(indexing_maps(op)[0]) == list(range(indexing_maps(op)[0].n_dims))
    return is_plain and not users(body_of(op).arguments[0])


class _PageTracer(Tracer):
    """What is read from a table may be anything."""

    def _scalar_op(self, op: ir.Operation, trace: Callable[[ir.Value], Expr]) -> Expr | None:
        return self.outside_scalar(op.result) if op.name == "memref.load" else super()._scalar_op(op, trace)


def _offset_of_page(access: GlobalOp) -> Expr:
    counts = enumerate(access.offset.type.shape)
    return _PageTracer().yielded(access.offset, {n: dim(f"page{n}", constant(count)) for n, count in counts})


def _is_multiple(amount: Expr, run: int) -> bool:
    # Such is the size of a tile that may reach the end of its tensor.
    if amount.op in ("arith.minsi", "arith.minui", "arith.maxsi", "arith.select"):
        return all(_is_multiple(each, run) for each in amount.args[-2:])
    return divisor_of(amount) % run == 0


def _copy_errors(copy: CopyOp, kernel: PlannedKernel) -> Iterator[Diagnostic]:
    paths, anchors, shared = copy_paths_of(kernel.hardware), anchors_of(copy.tile), copy.buffer.layout
    path, source = paths.get(copy.path), source_of(copy)
    remedy = f"use the path {PLAIN_COPY.name}, or change the anchor or the buffer's layout"
    if not anchors:
        cause, remedy = "the tile of this copy has no anchor", "run anchor-global-reads"
    elif path is None:
        cause, remedy = f"{kernel.hardware.arch} has no path '{copy.path}'", f"use {' or '.join(paths)}"
    elif not path.is_async:
        return
    elif source is None or source.minor != shared.minor:
        cause = f"{path.name} takes only a tile that is loaded as it is, along the rows of its buffer"
    elif obstacle := path.page_obstacle(source.page, shared):
        cause = f"{path.name} cannot copy the pages of {copy.buffer.operand}: {obstacle}"
    elif obstacle := path.obstacle(layout_of(anchors[0]), shared, source.run, kernel.hardware):
        cause = f"{path.name} cannot copy {copy.buffer.operand} as it is anchored: {obstacle}"
    else:
        return
    yield Diagnostic.at(copy.op.location, Mistake(cause, remedy), _notes(anchors, copy.buffer))


def _read_errors(read: ReadOp, kernel: PlannedKernel) -> Iterator[Diagnostic]:
    reads, anchors = reads_of(kernel.hardware), anchors_on(read.result)
    if read.instruction not in reads:
        cause = f"{kernel.hardware.arch} has no read '{read.instruction}'"
        yield Diagnostic.at(read.op.location, Mistake(cause, f"use {' or '.join(reads)}"))
        return
    if not anchors:
        cause = "the tile of this read is used without an anchor"
        yield Diagnostic.at(read.op.location, Mistake(cause, "put a to_layout on it, as anchor-layouts does"))
    instruction, shared = reads[read.instruction], read.layout
    for anchor in anchors:
        obstacle = instruction.obstacle(layout_of(anchor).as_row, shared)
        if instruction is not PLAIN_READ and layout_of(anchor).as_row.shape != shared.shape:
            obstacle = "its lanes cannot stop at the end of the tile"
        if obstacle:
            cause = f"{instruction.name} cannot read {read.buffer.operand} as it is anchored: {obstacle}"
            remedy = f"use the read {PLAIN_READ.name}, or change the anchor or the buffer's layout"
            yield Diagnostic.at(read.op.location, Mistake(cause, remedy), _notes([anchor], read.buffer))


def _notes(anchors: list[ir.Operation], buffer: BufferOp) -> list[Diagnostic]:
    notes = [Diagnostic.note(each.location, f"the anchor is {layout_of(each)}") for each in anchors[:1]]
    return [
        *notes,
        Diagnostic.note(buffer.op.location, f"the buffer's layout is {buffer.op.attributes['layout']}"),
    ]
