"""Checks that producers and consumers hand every tile over in order, and that neither waits for ever.

It reads the kernel as one sequence. Each copy of a buffer must go `copy, await, read..., release` within one
block, so the nth tile that is copied is the nth that is awaited, whatever the loops and branches do. A role
then waits only for ops that come earlier in that sequence, and cannot be stuck. A turn could undo that only
if the warpgroup that has it waited for a tile whose room the others free in their own turns.

This shares no reasoning with `place-barriers`, whose work it checks.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from iree.compiler import ir

from layout_passes.diagnostics import Mistake
from layout_passes.dialect.declared_op import constant_of
from layout_passes.dialect.memory_ops import CopyOp, ReadOp
from layout_passes.dialect.role_ops import AwaitOp, RingOp, TurnOp, WaitForProductsOp
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.guards.planned_kernel import PlannedKernel, is_async_product, is_product, refusal
from layout_passes.ir.walking import body_of, children, defining_op
from layout_passes.isa import IN_PLACE

__all__ = ["PLACE_BARRIERS", "check_hand_offs"]

PLACE_BARRIERS = "run place-barriers after the passes that add or move copies"


@dataclass
class _Tile:
    """One that was copied, and is not yet released."""

    copy: CopyOp
    is_awaited: bool = False


@dataclass
class _Running:
    product: ir.Operation
    results: set[ir.Value]
    buffers: list[ir.Value]


@dataclass
class _Sequence:
    tiles: dict[ir.Value, _Tile] = field(default_factory=dict)  # By buffer.
    found: dict[ir.Value, tuple[ReadOp, _Tile]] = field(default_factory=dict)  # By reads and their anchors.
    running: list[_Running] = field(default_factory=list)
    turn: ir.Operation | None = None

    def block(self, block: ir.Block) -> None:
        for op in children(block):
            self._op(op)
            for inner in (inner for region in op.regions for inner in region.blocks):
                self.block(inner)
        for copy in (tile.copy for tile in self.tiles.values() if tile.copy.op.block == block):
            raise _refused(copy.op, f"this tile of {copy.buffer.operand} is not released in its own block")
        for product in (each.product for each in self.running if each.product.block == block):
            raise _refused(product, "this product is still running at the end of its block")
        if self.turn is not None and self.turn.block == block:
            raise refusal(
                self.turn, "this turn is not passed on in its own block; place turns with ping-pong"
            )

    def _op(self, op: ir.Operation) -> None:
        self._check_uses(op)
        if copy := CopyOp.of(op):
            if copy.memref in self.tiles:
                raise _refused(op, f"the tile of {copy.buffer.operand} before this one is not yet released")
            self.tiles[copy.memref] = _Tile(copy)
        elif ring := RingOp.of(op):
            self._hand_off(ring)
        elif read := ReadOp.of(op):
            self._read(read)
        elif wait := WaitForProductsOp.of(op):
            self._check_block(op)
            del self.running[: max(0, len(self.running) - wait.spared)]
        elif turn := TurnOp.of(op):
            is_taking = turn.action == "take"
            if is_taking != (self.turn is None) or (self.turn is not None and self.turn.block != op.block):
                raise refusal(
                    op, "a turn must be taken and then passed on, in one block; leave it to ping-pong"
                )
            self.turn = op if is_taking else None
        elif is_async_product(op):
            self._check_block(op)
            buffers = [self.found[each][0].memref for each in op.operands if each in self.found]
            self.running.append(_Running(op, {op.result}, buffers))

    def _check_block(self, op: ir.Operation) -> None:
        if self.running and self.running[0].product.block != op.block:
            raise _refused(op, "a product from outside this block is still running here")

    def _check_uses(self, op: ir.Operation) -> None:
        for each in (each for each in self.running if not each.results.isdisjoint(op.operands)):
            if (
                op.name != TO_LAYOUT
                or op.operands[0] != each.product.result
                or op.block != each.product.block
            ):
                raise _refused(op, f"this {op.name} uses the result of a product that may still be running")
            each.results.add(op.result)
        for operand in (operand for operand in op.operands if operand in self.found):
            read, tile = self.found[operand]
            # Distribution may put off a read until its anchor, or a product beside that.
            is_late = is_product(op) and defining_op(operand).block == op.block  # type: ignore[union-attr]
            reads_now = operand == read.result or is_late or read.instruction == IN_PLACE.name
            if reads_now and self.tiles.get(read.memref) is not tile:
                raise _refused(op, f"this reads the buffer of {read.buffer.operand} after its release")
            if operand == read.result and op.name == TO_LAYOUT:
                self.found[op.result] = read, tile

    def _hand_off(self, op: RingOp) -> None:
        tile, name, is_await = self.tiles.get(op.memref), op.buffer.operand, isinstance(op, AwaitOp)
        if tile is None or tile.is_awaited == is_await or tile.copy.op.block != op.op.block:
            raise _refused(op.op, f"each tile of {name} must be copied, awaited and released, in one block")
        tile.is_awaited = True
        if is_await:
            return
        if any(op.memref in each.buffers for each in self.running):
            raise _refused(op.op, f"this releases the buffer of {name} while a product may still read it")
        if self.turn is not None:
            raise refusal(
                op.op, f"this releases {name} within a turn, which can deadlock; leave out ping-pong"
            )
        del self.tiles[op.memref]

    def _read(self, read: ReadOp) -> None:
        tile, name = self.tiles.get(read.memref), read.buffer.operand
        if tile is None or not tile.is_awaited:
            raise _refused(
                read.op, f"this read of the buffer of {name} is not between an await and a release"
            )
        if _canonical(read.step) != _canonical(tile.copy.step):
            cause = f"this read of the buffer of {name} would find the tile of another step"
            raise refusal(read.op, Mistake(cause, "write each tile as far ahead as its product runs"))
        self.found[read.result] = read, tile


def _canonical(step: ir.Value | None) -> object:
    """Equal for steps that are computed alike."""
    op = None if step is None else defining_op(step)
    if op is None or op.name not in ("arith.constant", "arith.addi"):
        return None if step is None else (step,)
    return constant_of(op.result) if op.name == "arith.constant" else [_canonical(x) for x in op.operands]


def _refused(op: ir.Operation, cause: str) -> Exception:
    return refusal(op, Mistake(cause, PLACE_BARRIERS))


def check_hand_offs(kernel: PlannedKernel) -> None:
    """Raises LayoutError."""
    _Sequence().block(body_of(kernel.function))
