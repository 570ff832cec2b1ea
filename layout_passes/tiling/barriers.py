"""Places a barrier wherever an access to shared memory could race with an earlier one, and nowhere else.

With one buffer a step needs two: `barrier, copy, barrier, read`. With two buffers the copy goes where nobody
reads, so `copy, barrier, read` is enough. Where the halves of a workgroup are staggered, it takes two
barriers to order any pair: the first only tells the early half that the late one has begun.

An asynchronous copy is waited for as late as can be, before the barrier that orders it with its read. With
three buffers, the copy for step 2 is then still in flight while step 1 is read.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import gpu

from layout_passes.base import walk
from layout_passes.dialect.declared_op import constant_of
from layout_passes.dialect.memory_ops import CopyOp, HalfBarrierOp, SharedOp, WaitOp
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.guards.planned_kernel import PlannedKernel, is_product
from layout_passes.guards.synchronisation import BARRIER
from layout_passes.ir.builder import Builder
from layout_passes.ir.walking import body_of, children, defined_by, defining_op, terminator
from layout_passes.isa import COPY_PATHS, PLAIN_COPY
from layout_passes.tiling.hand_offs import place_hand_offs
from layout_passes.tiling.planned_pass import BUFFERS, TILES, PlannedPass

__all__ = ["PlaceBarriers"]

_MOST_SPARED = 8  # Counting stops here, so that going round a loop comes to an end.


class _Step(NamedTuple):
    """A value plus a constant. A step that is only a constant has no `base`."""

    base: tuple[ir.Value, ...]
    offset: int

    @classmethod
    def of(cls, step: ir.Value) -> _Step:
        if (number := constant_of(step)) is not None:
            return cls((), number)
        total = defined_by(step, "arith.addi")
        if total is None or (added := constant_of(total.operands[1])) is None:
            return cls((step,), 0)
        base, offset = cls.of(total.operands[0])
        return cls(base, offset + added)


class _Use(NamedTuple):
    """An access that some later one could still race with."""

    buffer: ir.Value
    phase: str
    copies: int
    step: _Step | None  # None if it may be any.
    writes: bool
    is_async: bool
    later_copies: int = 0  # The asynchronous ones that have certainly started since.
    barriers: tuple[tuple[ir.Operation, int], ...] = ()  # The last ones since, each with `later_copies` then.

    @classmethod
    def of(cls, access: SharedOp) -> _Use:
        buffer, step = access.buffer, None if access.step is None else _Step.of(access.step)
        is_async = isinstance(access, CopyOp) and COPY_PATHS.get(access.path, PLAIN_COPY).is_async
        return cls(buffer.result, buffer.phase, buffer.copies, step, isinstance(access, CopyOp), is_async)

    def races_with(self, other: _Use) -> bool:
        if self.buffer != other.buffer:
            return self.phase != other.phase
        is_elsewhere = (
            self.step is not None
            and other.step is not None
            and self.step.base == other.step.base
            and (self.step.offset - other.step.offset) % self.copies
        )
        # Two writes race too: a loop's last fetch is still in flight when the loop is entered again.
        return (self.writes or other.writes) and not is_elsewhere

    def counted_from(self, old: _Step, counter: ir.Value) -> _Use:
        """Its step in terms of a loop's counter, when that has the value `old`."""
        if self.step is None or self.step.base != old.base:
            return self._replace(step=None)
        return self._replace(step=_Step((counter,), (self.step.offset - old.offset) % self.copies))


class _TooFewBarriers(Exception):
    pass


@dataclass(frozen=True)
class PlaceBarriers(PlannedPass):
    """Insert the fewest barriers that order each buffer's copies and reads, and waits for the copies."""

    name = "place-barriers"
    needs = (TILES, BUFFERS)

    def rewrite(self, kernel: PlannedKernel) -> None:
        if kernel.producers:
            place_hand_offs(kernel)
            return
        for wait in kernel.all(WaitOp):
            wait.op.erase()
        body, placement = body_of(kernel.function), _Placement(2 if kernel.all(HalfBarrierOp) else 1)
        placement.through_block(body, frozenset(), may_add=True)
        if any(_Use.of(copy).is_async for copy in kernel.all(CopyOp)):
            # The last copy may be on its way to memory that the next workgroup will own.
            placement.waits[terminator(body)] = 0
        for op, spared in placement.waits.items():
            WaitOp.create(ir.InsertionPoint(op), spared)


_Uses = frozenset[_Use]


def _accesses_in(op: ir.Operation) -> list[SharedOp]:
    """Distribution may put a read off until the product beside it, so that reads too."""
    anchors = (defined_by(operand, TO_LAYOUT) for operand in (op.operands if is_product(op) else ()))
    reads = [defining_op(anchor.operands[0]) for anchor in anchors if anchor and anchor.block == op.block]
    return SharedOp.among([*walk(op), *reads])


class _Placement:
    """Its methods take the uses before a piece of code, and return those after it."""

    def __init__(self, distance: int) -> None:
        self.distance = distance  # In barriers.
        self.waits: dict[ir.Operation, int] = {}  # Before which ops, and how many copies each may spare.
        self._uses_in = functools.cache(lambda op: frozenset(map(_Use.of, _accesses_in(op))))

    def through_block(self, block: ir.Block, uses: _Uses, may_add: bool) -> _Uses:
        for op in children(block):
            if op.name == "scf.for":
                uses = self._through_loop(op, uses, may_add)
            elif op.name == "scf.if" and any(each.name == "scf.for" for each in children(body_of(op))):
                # A workgroup without rows skips all its work.
                uses |= self.through_block(body_of(op), uses, may_add)
            elif op.name == BARRIER:
                uses = self._through_barrier(op, uses)
            elif self._uses_in(op):
                uses = self._through_access(op, uses, may_add)
        return uses

    def _through_barrier(self, barrier: ir.Operation, uses: _Uses) -> _Uses:
        passed = (
            use._replace(barriers=(*use.barriers, (barrier, use.later_copies))[-self.distance :])
            for use in uses
        )
        return frozenset(use for use in passed if use.is_async or len(use.barriers) < self.distance)

    def _through_new_barrier(self, before: ir.Operation, uses: _Uses, may_add: bool) -> _Uses:
        if not may_add:
            raise _TooFewBarriers
        return self._through_barrier(Builder.before(before).make(gpu.BarrierOp), uses)

    def _through_access(self, op: ir.Operation, uses: _Uses, may_add: bool) -> _Uses:
        own = self._uses_in(op)

        def rivals() -> list[_Use]:
            return [earlier for earlier in uses if any(use.races_with(earlier) for use in own)]

        while any(len(rival.barriers) < self.distance for rival in rivals()):
            uses = self._through_new_barrier(op, uses, may_add)
        for copy in rivals():
            barrier, spared = copy.barriers[0]
            self.waits[barrier] = min(spared, self.waits.get(barrier, spared))
        uses -= set(rivals())
        # A copy in a branch may not start, so no wait can count on it.
        if CopyOp.of(op) and any(use.is_async for use in own):
            uses = frozenset(
                use._replace(later_copies=min(use.later_copies + 1, _MOST_SPARED)) for use in uses
            )
        return uses | own

    def _through_loop(self, loop: ir.Operation, uses: _Uses, may_add: bool) -> _Uses:
        # The steps get what they need among themselves. What they need of the code before goes before.
        self._through_steps(loop, frozenset(), may_add)
        while True:
            try:
                left = self._through_steps(loop, uses, may_add=False)
            except _TooFewBarriers:
                uses = self._through_new_barrier(loop, uses, may_add)
            else:
                return frozenset(use._replace(step=None) for use in uses | left)

    def _through_steps(self, loop: ir.Operation, uses: _Uses, may_add: bool) -> _Uses:
        """What is left after any number of steps."""
        block, start = body_of(loop), _Step.of(loop.operands[0])
        counter, seen = block.arguments[0], list[_Uses]()
        uses = frozenset(use.counted_from(start, counter) for use in uses)
        while uses not in seen:
            seen.append(uses)
            left = self.through_block(block, uses, may_add)
            uses = frozenset(use.counted_from(_Step((counter,), 1), counter) for use in left)
        return frozenset().union(*seen)
