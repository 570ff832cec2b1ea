"""Four passes that apply the plan's transfers. None of them decides anything.

plan-kernels, anchor-layouts    to_layout(transfer(load))
anchor-global-reads             to_layout(transfer(to_layout(load)))
promote-to-shared               copy(to_layout(load), buffer), and to_layout(read(buffer))
wide-loads                      the copy's path, the read's instruction, and a transposing anchor
shared-layouts                  the buffer's layout
"""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.dialect.global_ops import BulkStoreOp, LoadOp, StoreOp
from layout_passes.dialect.lowering_config import DERIVED_THREAD_CONFIG
from layout_passes.dialect.memory_ops import (
    BufferOp,
    CopyOp,
    Phase,
    ReadOp,
    SharedOp,
    StepOp,
    TransferOp,
    TransposedReadOp,
)
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.dialect.to_layout import TO_LAYOUT, Anchor, to_layout
from layout_passes.guards.planned_kernel import (
    PlannedKernel,
    anchors_of,
    anchors_on,
    coarsened_layout,
    is_product,
    layout_of,
    refusal,
    source_of,
)
from layout_passes.ir.rewriting import erase_unused
from layout_passes.ir.walking import (
    body_of,
    children,
    defined_by,
    defining_op,
    element_bytes,
    inputs_of,
    producers_in,
    sources_of,
    terminator,
    users,
)
from layout_passes.isa import BULK_COPY, IN_PLACE, PLAIN_COPY, PLAIN_READ
from layout_passes.planning.copy_layouts import TileCopy, copiers
from layout_passes.planning.plan import Transfer
from layout_passes.tiling.planned_pass import ANCHORS, BUFFERS, COPY_ANCHORS, TILES, PlannedPass, starts_anew

__all__ = ["AnchorGlobalReads", "PromoteToShared", "SharedLayouts", "WideLoads"]


def _copy_layout(kernel: PlannedKernel, tile: ir.Value, transfer: Transfer, depth: int) -> NestedLayout:
    shape, lanes = tuple(tile.type.shape), kernel.hardware.subgroup_size
    copy = TileCopy(
        shape, transfer.minor, element_bytes(tile), copiers(shape, kernel.subgroups, kernel.producers), lanes
    )
    if not copy.takes(transfer.width, depth):
        raise refusal(
            kernel.function,
            f"the width and depth of the transfer of {transfer.operand} must divide its {tile.type}; "
            "lower them",
        )
    return copy.layout(transfer.width, depth)


@dataclass(frozen=True)
class AnchorGlobalReads(PlannedPass):
    """Anchor a coalesced layout on the global read of each promoted operand, and on staged results."""

    name = "anchor-global-reads"
    needs = (TILES, ANCHORS)

    def rewrite(self, kernel: PlannedKernel) -> None:
        for op in kernel.all(TransferOp):
            if anchors_of(op.tile) and anchors_on(op.result):
                continue
            coalesced = _copy_layout(kernel, op.tile, kernel.transfer(op), depth=1)
            here, after = ir.InsertionPoint(op.op), ir.InsertionPoint.after(op.op)
            if anchors_on(op.result):
                op.tile = to_layout(op.tile, coalesced, loc=op.op.location, ip=here)
            elif LoadOp.of(defining_op(op.tile)) and (wanted := _layout_of_reader(op)) is not None:
                op.tile = to_layout(op.tile, coalesced, loc=op.op.location, ip=here)
                read = to_layout(op.result, wanted, DERIVED_THREAD_CONFIG, loc=op.op.location, ip=after)
                op.result.replace_all_uses_except(read, read.owner.operation)
            elif (held := _layout_behind(op.tile)) is not None:
                op.tile = to_layout(op.tile, held, loc=op.op.location, ip=here)
                stored = to_layout(op.result, coalesced, DERIVED_THREAD_CONFIG, loc=op.op.location, ip=after)
                op.result.replace_all_uses_except(stored, stored.owner.operation)
            else:
                raise refusal(op.op, f"no anchor decides the layout of {op.operand}; anchor it on one side")


def _layout_of_reader(transfer: TransferOp) -> NestedLayout | None:
    """A mask or a bias is read in the layout of the first product of its step.

    What is stored of a packed operand is read for the anchor that it is unpacked into.
    """
    products, stored = list(filter(is_product, children(transfer.op.block))), transfer.result.type.shape
    if not any(map(starts_anew, products)):
        for operand in (each for product in products for each in list(product.operands)[:2]):
            if (anchors := anchors_of(operand)) and transfer.result in sources_of([operand]):
                factors = [max(1, new // old) for old, new in zip(stored, operand.type.shape, strict=False)]
                return coarsened_layout(anchors[0], layout_of(anchors[0]), factors)
    scores = next((layout_of(each) for product in products[:1] for each in anchors_on(product.result)), None)
    return scores and scores.project(range(2 - len(stored), 2))


def _layout_behind(tile: ir.Value) -> NestedLayout | None:
    """The layout of the accumulator that a result is computed from."""
    op = defining_op(tile)
    if op is None or getattr(tile.type, "rank", 0) != 2:
        return None
    if op.name == TO_LAYOUT:
        return layout_of(op)
    sources = [terminator(body_of(op)).operands[tile.result_number]] if op.name == "scf.for" else op.operands
    return next((layout for source in sources if (layout := _layout_behind(source))), None)


@dataclass(frozen=True)
class PromoteToShared(PlannedPass):
    """Turn each transfer into a buffer, a copy and a read, and hoist what no step of the loop changes."""

    name = "promote-to-shared"
    needs = (TILES, ANCHORS, COPY_ANCHORS)

    def rewrite(self, kernel: PlannedKernel) -> None:
        if kernel.all(BufferOp) and not kernel.all(TransferOp):
            return
        entry = ir.InsertionPoint.at_block_begin(body_of(kernel.function))
        rereads = {transfer.operand for transfer in kernel.movement.transfers if transfer.reread}
        for op in kernel.all(TransferOp):
            with op.op.location:
                _promote(op, kernel.transfer(op), entry)
        for loop in reversed(kernel.ops("scf.for")):
            _hoist(loop, rereads)
        for step in kernel.all(StepOp):
            if step.loop is not None:
                _number_and_gather(step)


def _promote(op: TransferOp, transfer: Transfer, entry: ir.InsertionPoint) -> None:
    tile, here, readers = op.tile, ir.InsertionPoint(op.op), anchors_on(op.result)
    is_result = any(StoreOp.of(user) for reader in readers for user in users(reader.result))
    rows = SharedLayout.plain(tuple(tile.type.shape), element_bytes(tile), 1 if is_result else transfer.minor)
    if is_result and transfer.path == BULK_COPY.name:
        _store_in_bulk(op, transfer.shared or rows, entry)
        return
    # The matrix cores take a buffer in no other way, so that is not left to the optional passes.
    is_in_place = transfer.read == IN_PLACE.name
    layout, read = (transfer.shared or rows, IN_PLACE) if is_in_place else (rows, PLAIN_READ)
    if layout.shape != rows.shape:
        cause = f"the shared layout of {op.operand} has the shape {list(layout.shape)}"
        raise refusal(op.op, f"{cause}, but its tile is a {tile.type}; give it the tile's shape")
    if (buffer := _holding_already(op)) is None:
        phase: Phase = "results" if is_result else "loop"
        buffer = BufferOp.create(entry, tile.type.element_type, op.operand, layout, phase)
        CopyOp.create(here, tile, buffer, None, PLAIN_COPY.name)
    kind, as_vector = TransposedReadOp if op.transposes else ReadOp, op.result.type.rank == 1
    for reader in readers:
        reader.operands[0] = kind.create(ir.InsertionPoint(reader), buffer, None, read.name, as_vector).result
        if Anchor.CONVERSION in reader.attributes:
            del reader.attributes[Anchor.CONVERSION]
    anchors = anchors_of(tile)
    op.op.erase()
    erase_unused(anchors)


def _holding_already(op: TransferOp) -> BufferOp | None:
    """The buffer to which this block has copied the same load, under the same name."""
    ops, anchor = children(op.op.block), defined_by(op.tile, TO_LAYOUT)
    for copy in CopyOp.among(ops[: ops.index(op.op)]):
        load = source_of(copy)
        if anchor and load and load.result == anchor.operands[0] and copy.buffer.operand == op.operand:
            return copy.buffer
    return None


def _store_in_bulk(op: TransferOp, layout: SharedLayout, entry: ir.InsertionPoint) -> None:
    """Its buffer is in the loop's phase, as the producers are by then copying the next rows' operands."""
    buffer = BufferOp.create(entry, op.tile.type.element_type, op.operand, layout, "loop")
    for anchor in anchors_on(op.result):
        for store in StoreOp.among(users(anchor.result)):
            BulkStoreOp.create(store, op.tile, buffer)
            store.op.erase()
        erase_unused([anchor])
    erase_unused([op.op])


def _hoist(loop: ir.Operation, rereads: set[str]) -> None:
    """Moves out what no step changes. Accumulators' zeros stay, as they cost nothing until they are held."""
    block = body_of(loop)
    varying = set(block.arguments)
    for op in children(block)[:-1]:
        is_reread = (read := ReadOp.of(op)) is not None and read.buffer.operand in rereads
        is_start = op.name == TO_LAYOUT and any(
            u.operands[-1] == op.result for u in users(op.result) if u.regions
        )
        has_effect = not len(op.results) and not CopyOp.of(op)
        if varying.isdisjoint(inputs_of(op)) and not (is_start or is_reread or has_effect):
            op.move_before(loop)
        else:
            varying.update(op.results)
            varying.update(copy.memref for copy in CopyOp.among(walk(op)))


def _number_and_gather(step: StepOp) -> None:
    """Gives a step's tiles its number. Its loads and then its copies go first, to share their barriers."""
    block = step.op.block
    streamed = {copy.memref for copy in CopyOp.among(children(block))}
    for access in SharedOp.among(children(block)):
        if access.memref in streamed and access.step is None:
            access.for_step(step.number)
    copies = CopyOp.among(children(block))
    early = [*producers_in(block, [copy.tile for copy in copies]), *(copy.op for copy in copies)]
    first = next(op for op in children(block) if op not in early and op != step.op)
    for op in early:
        op.move_before(first)


@dataclass(frozen=True)
class WideLoads(PlannedPass):
    """Use the plan's matrix reads and asynchronous copies, or transpose in registers to get wide reads."""

    name = "wide-loads"
    needs = (TILES, BUFFERS)

    def rewrite(self, kernel: PlannedKernel) -> None:
        for access in kernel.all(SharedOp):
            transfer = kernel.transfer(access.buffer)
            if isinstance(access, ReadOp):
                access.instruction = transfer.read
            elif isinstance(access, CopyOp) and access.buffer.phase == "loop":
                access.path = transfer.path
                if transfer.path == BULK_COPY.name:  # It writes no other layout.
                    access.buffer.layout = transfer.shared or access.buffer.layout
                for anchor in anchors_of(access.tile) if transfer.depth > 1 else ():
                    layout = _copy_layout(kernel, access.tile, transfer, transfer.depth)
                    anchor.attributes["layout"] = layout.to_attr()


@dataclass(frozen=True)
class SharedLayouts(PlannedPass):
    """Give each buffer the plan's order, and its padding or swizzle, for the fewest bank conflicts."""

    name = "shared-layouts"
    needs = (TILES, BUFFERS)

    def rewrite(self, kernel: PlannedKernel) -> None:
        for buffer in kernel.all(BufferOp):
            buffer.layout = kernel.transfer(buffer).shared or buffer.layout
