"""Distributes the consumers' part of a kernel: all but its copies.

A matmul's step only awaits tiles, multiplies them, waits and releases them. The matrix cores would then idle
from the wait to the next step's start. So the wait and the releases of such a step trail it by one:

    for i: await(i), start(i), wait for start(i - 1), release(i - 1)
    wait for the last, and release it
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from iree.compiler import ir

from layout_passes.dialect.declared_op import constant_of
from layout_passes.dialect.global_ops import BulkStoreOp, ScratchOp, StoreOp
from layout_passes.dialect.memory_ops import CopyOp, ReadOp, StepOp
from layout_passes.dialect.role_ops import AwaitOp, ReleaseOp, TurnOp, WaitForProductsOp
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.guards.planned_kernel import PlannedKernel, intrinsic_of, is_async_product, layout_of
from layout_passes.guards.roles import in_place_read
from layout_passes.ir.builder import Int
from layout_passes.ir.walking import body_of, children, defined_by, terminator, users
from layout_passes.isa import IN_PLACE
from layout_passes.isa.hopper import WARPGROUP, Hopper
from layout_passes.isa.ptx import pinned
from layout_passes.threads.async_products import InFlight, start_product, wait_for_products
from layout_passes.threads.bulk_stores import finish_stores, store_in_bulk
from layout_passes.threads.global_memory import GlobalTile
from layout_passes.threads.registers import Thread
from layout_passes.threads.role import Common, Role
from layout_passes.threads.shared_memory import SharedBuffer

__all__ = ["Consumer"]

_FIRST_TURN_BARRIER = 1  # Barrier 0 is the whole workgroup's.


class Consumer(Role):
    def __init__(self, kernel: PlannedKernel, thread: Thread, common: Common) -> None:
        super().__init__(kernel, thread, common)
        self.groups = kernel.subgroups // WARPGROUP
        self.takes_turns = bool(kernel.all(TurnOp)) and self.groups > 1
        self.stores_in_bulk = bool(kernel.all(BulkStoreOp))
        self.in_place: dict[ir.Value, SharedBuffer] = {}  # By the anchor's result.
        self.running: list[tuple[ir.Value, InFlight]] = []
        self.trailing: dict[ir.Block, StepOp] = {}
        self.handlers |= {
            AwaitOp.name: lambda op: self._ring(op.operands[0]).wait_until_full(),
            ReleaseOp.name: lambda op: self._release(ReleaseOp(op)),
            WaitForProductsOp.name: lambda op: self._wait(WaitForProductsOp(op)),
            TurnOp.name: lambda op: self._turn(TurnOp(op).action == "take"),
            BulkStoreOp.name: lambda op: self._store_in_bulk(BulkStoreOp(op)),
            **dict.fromkeys((CopyOp.name, ScratchOp.name), lambda _: None),
        }

    def consume(self, ops: Sequence[ir.Operation]) -> None:
        builder, group = self.builder, self.thread.subgroup // WARPGROUP
        if self.takes_turns:
            builder.only_if(group.compare("eq", self.groups - 1), partial(self._turn, is_taking=False))
        self.run(ops)
        if self.takes_turns:  # The last turn that was passed on is still open.
            builder.only_if(group.compare("eq", 0), partial(self._turn, is_taking=True))
        if self.stores_in_bulk:
            finish_stores(builder)

    def _turn(self, is_taking: bool) -> None:
        """Each warpgroup has a barrier, at which it meets the one before it."""
        if self.takes_turns:
            whose = (self.thread.subgroup // WARPGROUP + int(not is_taking)) % self.groups
            threads = 2 * WARPGROUP * self.thread.hardware.subgroup_size
            Hopper.meet(whose + _FIRST_TURN_BARRIER, threads, waits=is_taking)

    def _loop(self, op: ir.Operation) -> None:
        if not _only_multiplies(op):
            super()._loop(op)
            return
        block, builder = body_of(op), self.builder
        (self.trailing[block],) = StepOp.among(children(block))
        super()._loop(op)
        wait_for_products(self.thread, 0)
        for result in op.results:
            self.held[result] = InFlight.holding(self.held[result]).landed()
        for release in ReleaseOp.among(children(block)):
            self._ring(release.memref).release_previous(
                unless=builder.integer(op.operands[1]).compare("le", 0)
            )

    def _release(self, release: ReleaseOp) -> None:
        ring = self._ring(release.memref)
        if step := self.trailing.get(release.op.block):
            ring.release_previous(unless=self.builder.integer(step.number, "i32").compare("eq", 0))
        else:
            ring.release()
        self.counts[release.memref] = ring.next_count.value

    def _anchor(self, op: ir.Operation) -> None:
        if read := in_place_read(op.result):
            self.in_place[op.result] = self._source(read)
        elif any(op.operands[0] == result for result, _ in self.running) or all(
            map(CopyOp.of, users(op.result))
        ):
            return
        else:
            super()._anchor(op)

    def _generic(self, op: ir.Operation) -> None:
        intrinsic = intrinsic_of(op)
        if intrinsic is None or not intrinsic.is_async:
            super()._generic(op)
            return
        (lhs, rhs, start), (anchor,) = op.operands, users(op.result)
        left = self.in_place.get(lhs) or self.registers(lhs)
        sums = None if _is_zero(start) else self.registers(start)
        product = start_product(self.thread, intrinsic, left, self.in_place[rhs], sums, layout_of(anchor))
        self.running.append((op.result, product))

    def _wait(self, wait: WaitForProductsOp) -> None:
        wait_for_products(self.thread, len(self.running) if wait.op.block in self.trailing else wait.spared)
        while len(self.running) > wait.spared:
            result, product = self.running.pop(0)
            self.held[result] = self.held[users(result)[0].result] = product.landed()

    def _store_in_bulk(self, store: BulkStoreOp) -> None:
        buffer = replace(self.buffers[store.memref], thread=self._thread_here())
        store_in_bulk(store, self.registers(store.tile), buffer, self.common.maps.whole[store.memref])

    def _store(self, store: StoreOp) -> None:
        GlobalTile(self._thread_here(), store).store(self.registers(store.tile))

    def _thread_here(self) -> Thread:
        """LLVM would work a result's addresses out once for all rounds, and hold them through every loop."""
        (lane,) = pinned(self.builder, [self.thread.lane.value])
        return replace(self.thread, lane=Int(self.builder, lane) & (self.thread.hardware.subgroup_size - 1))


def _only_multiplies(loop: ir.Operation) -> bool:
    """Whether nothing in a step needs its products to be done, but for the releases at its end."""
    block = body_of(loop)
    ops = [op for op in children(block)[:-1] if not CopyOp.of(op)]
    products, waits = list(filter(is_async_product, ops)), WaitForProductsOp.among(ops)
    steps = [step for step in StepOp.among(ops) if step.loop is not None]
    if not products or len(waits) != 1 or len(steps) != 1 or constant_of(loop.operands[0]) != 0:
        return False
    place = ops.index(waits[0].op)
    effects = [op for op in ops[:place] if not len(op.results) or op.name.startswith("scf.")]
    reads, releases = ReadOp.among(ops), ReleaseOp.among(ops)

    def goes_round(product: ir.Operation, carried: ir.Value, following: ir.Value) -> bool:
        start, end = (defined_by(each, TO_LAYOUT) for each in (product.operands[2], following))
        if start is None or end is None or (start.operands[0], end.operands[0]) != (carried, product.result):
            return False
        return len(users(carried, start.result, product.result, following)) == 4

    sums = list(zip(products, list(block.arguments)[1:], terminator(block).operands, strict=False))
    return (
        len(products) == len(loop.results)
        and all(goes_round(*each) for each in sums)
        and all(in_place_read(operand) for product in products for operand in list(product.operands)[:2])
        and all(read.instruction == IN_PLACE.name for read in reads)
        and all(AwaitOp.of(op) or StepOp.of(op) for op in effects)
        and all(ReleaseOp.of(op) or op.name == TO_LAYOUT for op in ops[place + 1 :])
        # With one copy, the producers could not fill the next until this one is released.
        and all(each.buffer.copies > 1 for each in releases)
        and len({each.memref for each in releases}) == len(releases)
    )


def _is_zero(anchored: ir.Value) -> bool:
    source = defined_by(anchored.owner.operands[0], "linalg.generic")
    return source is not None and repr(constant_of(terminator(body_of(source)).operands[0])) == "0.0"
