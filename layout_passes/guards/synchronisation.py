"""Checks that every access to shared memory is ordered, and that every read gets the tile that it names.

It plays the kernel's copies, reads, waits and barriers for loops of a few steps. With one buffer:

    copy 0, barrier, read 0, copy 1      the copy races with the read before it
    copy 0, barrier, copy 1, barrier, read 0      nothing races, but the read finds the tile of step 1

Once each copy of a buffer has been filled and read twice, a loop only repeats itself. That is not so if it
branches on its counter. So a short static loop is played whole, and in any other such a branch counts as one
that may or may not be taken.

Each half of the subgroups counts its own barriers, and the nth of one meets the nth of the other. An access
is over at the next barrier, and may begin at the one before. So if the second half is one barrier behind, its
access between the program's barriers 1 and 2 is not over when the first half has passed 2, but only at 3.

This shares no reasoning with `place-barriers`, whose work it checks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic, LayoutError, Mistake
from layout_passes.dialect.declared_op import constant_of
from layout_passes.dialect.launch import PLANNED
from layout_passes.dialect.memory_ops import BufferOp, CopyOp, HalfBarrierOp, ReadOp, SharedOp, WaitOp
from layout_passes.guards.hand_offs import PLACE_BARRIERS, check_hand_offs
from layout_passes.guards.planned_kernel import PlannedKernel, refusal
from layout_passes.ir.names import ASSUME, ORDINAL, SUBSPAN
from layout_passes.ir.walking import body_of, children, defined_by, defining_op, sources_of, users
from layout_passes.isa import COPY_PATHS, family_of

__all__ = ["BARRIER", "VerifyBarriers", "is_short"]

BARRIER = "gpu.barrier"
_SHORT_LOOP = 8

_ARITHMETIC = {"arith.addi": operator.add, "arith.subi": operator.sub}
_THE_SAME_IN_ALL = ("arith.", "affine.apply", "hal.interface.", "memref.load", ASSUME, ORDINAL)
_P = arith.CmpIPredicate
_RELATIONS = {_P.slt: operator.lt, _P.sle: operator.le, _P.sgt: operator.gt, _P.sge: operator.ge}


@dataclass(frozen=True)
class VerifyBarriers(FunctionPass):
    """Check that barriers and waits order every access to a planned kernel's shared memory."""

    name = "verify-barriers"
    only_reads = True

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        kernel = PlannedKernel.of(function, self.name) if PLANNED in function.attributes else None
        if kernel is not None and kernel.producers:
            check_hand_offs(kernel)
        elif kernel is not None and any(kernel.all(kind) for kind in (BufferOp, HalfBarrierOp)):
            script = _Script(kernel)
            for steps in script.lengths():
                _Run(script, steps).play()
            if script.early_exit:
                _Run(script, 1, has_work=False).play()
        yield from ()


class _Touch(NamedTuple):
    """One access, as far as the IR says."""

    op: ir.Operation
    buffer: ir.Value
    operand: str
    phase: str
    copies: int
    step: ir.Value | None
    writes: bool
    is_async: bool

    @classmethod
    def of(cls, access: SharedOp) -> _Touch:
        buffer, writes = access.buffer, isinstance(access, CopyOp)
        path = COPY_PATHS.get(access.path) if isinstance(access, CopyOp) else None
        is_async = path is not None and path.is_async
        details = buffer.operand, buffer.phase, buffer.copies
        return cls(access.op, buffer.result, *details, access.step, writes, is_async)

    def __str__(self) -> str:
        return f"{'copy to' if self.writes else 'read of'} the buffer of {self.operand}"


@dataclass(eq=False)
class _Played:
    """One access of a run."""

    touch: _Touch
    copy: int  # Of the buffer.
    step: int | None
    is_certain: bool
    in_flight: bool
    over_at: int | None = None  # The barrier by which all subgroups have made it.


class _Script:
    """The ops that bear on shared memory, and the loops and branches around them."""

    def __init__(self, kernel: PlannedKernel) -> None:
        self.function = kernel.function
        self.touches: dict[ir.Operation, list[_Touch]] = {}
        for access in kernel.all(SharedOp):
            # Distribution may put off a read until the product that uses it.
            anchors = users(access.result) if isinstance(access, ReadOp) else []
            products = [
                op for a in anchors for result in a.results for op in users(result) if op.block == a.block
            ]
            for op in (access.op, *anchors, *(op for op in products if "lowering_config" in op.attributes)):
                self.touches.setdefault(op, []).append(_Touch.of(access))
        relevant: set[ir.Operation] = set()
        for op in (
            *self.touches,
            *kernel.ops(BARRIER),
            *kernel.ops(WaitOp.name),
            *kernel.ops(HalfBarrierOp.name),
        ):
            while op != self.function:
                relevant.add(op)
                op = op.parent
        self.blocks: dict[ir.Block, list[ir.Operation]] = {}
        for op in (op for op in walk(self.function) if op in relevant):
            self.blocks.setdefault(op.block, []).append(op)
        self.loops = [op for op in kernel.ops("scf.for") if op in relevant]
        outermost = self.blocks.get(body_of(self.function), ())
        self.early_exit = list(filter(_is_taken_by_all_or_none, outermost))[:1]
        copies = [buffer.copies for buffer in kernel.all(BufferOp)]
        self.period, self.settled = math.lcm(*copies), 2 * max(copies, default=1)  # Both in steps.
        self.can_stagger = family_of(kernel.hardware).can_stagger and kernel.subgroups > 1

    def lengths(self) -> list[int]:
        """The numbers of steps to try for the loops whose length is not known."""
        open_ended = [loop for loop in self.loops if None in map(constant_of, list(loop.operands)[:2])]
        has_short = any(is_short(loop.operands[1]) for loop in open_ended)
        most = max(self.settled + 2, _SHORT_LOOP * has_short)
        return [*range(1, most + 1), 0, -1] if open_ended else [0]


def _is_taken_by_all_or_none(op: ir.Operation) -> bool:
    """A branch around a whole loop, on the workgroup's number and on memory that the kernel only reads."""
    if op.name != "scf.if" or not any(each.name == "scf.for" for each in children(body_of(op))):
        return False
    sources = [defining_op(value) for value in sources_of([op.operands[0]])]
    return all(
        source is not None
        and source.name.startswith(_THE_SAME_IN_ALL)
        and (source.name != SUBSPAN or all(len(user.results) for user in users(source.result)))
        for source in sources
    )


def is_short(stop: ir.Value) -> bool:
    """Whether a loop that ends at `stop` is played whole, so that it may branch on its counter."""
    number = constant_of(stop)
    return number is not None and number <= _SHORT_LOOP


def _may_end_before_start(loop: ir.Operation) -> bool:
    start, stop = loop.operands[0], defined_by(loop.operands[1], "arith.maxsi")
    return stop is None or start not in list(stop.operands)


class _Run:
    """One workgroup's way through a script, where each loop of unknown length takes `steps` steps."""

    def __init__(self, script: _Script, steps: int, has_work: bool = True) -> None:
        self.has_work = has_work  # Whether it takes the branch around all the work, if there is one.
        self.script, self.numbers = script, dict[ir.Value, int]()
        self.unordered: list[_Played] = []
        self.contents: dict[tuple[ir.Value, int], _Played] = {}  # By buffer and copy.
        self.of_last_loop: list[_Played] = []  # What was in the buffers when a loop ended.
        self.barriers = [0, 0]  # That each half of the subgroups has gone to.
        # The values of which only a few examples are played.
        self.sampled = {body_of(loop).arguments[0] for loop in script.loops if not is_short(loop.operands[1])}
        for loop in script.loops:
            start, stop = loop.operands[0], loop.operands[1]
            self.sampled |= {bound for bound in (start, stop) if self.number(bound) is None}
            if self.number(start) is None:
                end = self.number(stop)
                self.numbers[start] = 1 if end is None else max(0, end - steps)
            if self.number(stop) is None:
                self.numbers[stop] = self.number(start) + max(steps, -_may_end_before_start(loop))

    def number(self, value: ir.Value) -> Any:
        """An integer or a comparison, if it follows from the loops' bounds and counters. Otherwise None."""
        op = defining_op(value)
        if value in self.numbers or op is None:
            return self.numbers.get(value)
        is_comparison = op.name == "arith.cmpi"
        function = (
            _RELATIONS.get(op.attributes["predicate"].value) if is_comparison else _ARITHMETIC.get(op.name)
        )
        if function is None:
            return constant_of(value)
        operands = list(map(self.number, op.operands))
        return None if None in operands else function(*operands)

    def outcome(self, condition: ir.Value) -> bool | None:
        """Whether a branch is taken. None also if values that are not played might decide otherwise."""
        op, taken = defining_op(condition), self.number(condition)
        if op is None or taken is None:
            return None
        bounds = ({loop.operands[0], loop.operands[1]} for loop in self.script.loops)
        is_test_for_no_steps = set(op.operands) in bounds
        return bool(taken) if is_test_for_no_steps or not self._is_sampled(condition) else None

    def _is_sampled(self, value: ir.Value) -> bool:
        op = defining_op(value)
        return value in self.sampled or (op is not None and any(map(self._is_sampled, op.operands)))

    def play(self) -> None:
        self._block(body_of(self.script.function), is_certain=True)
        if self.barriers[0] != self.barriers[1]:
            raise refusal(self.script.function, _unequal("the kernel"))
        for touch in (each.touch for each in self.unordered if each.in_flight):
            # It would land in memory that the next workgroup owns.
            raise refusal(
                touch.op, Mistake(f"the kernel can end while this {touch} is in flight", PLACE_BARRIERS)
            )

    def _block(self, block: ir.Block, is_certain: bool) -> None:
        for op in self.script.blocks.get(block, ()):
            if op.name in (BARRIER, HalfBarrierOp.name) and not is_certain:
                raise refusal(op, "only some subgroups may reach this barrier; move it out of its branch")
            if op.name == BARRIER:
                self._barrier()
            elif half_barrier := HalfBarrierOp.of(op):
                if not self.script.can_stagger:
                    raise refusal(
                        op, "only two or more subgroups of CDNA can be staggered; leave out ping-pong"
                    )
                self.barriers[half_barrier.half] += 1
            elif wait := WaitOp.of(op):
                self._wait(wait.spared if is_certain else math.inf)
            elif op in self.script.touches:
                for touch in self.script.touches[op]:
                    self._touch(touch, is_certain)
            elif op.name == "scf.for":
                self._loop(op, is_certain)
            else:
                taken = self.outcome(op.operands[0]) if op.name == "scf.if" else None
                taken = self.has_work if op in self.script.early_exit else taken
                regions = list(op.regions) if taken is None else [op.regions[0 if taken else 1]]
                for inner in (inner for region in regions for inner in region.blocks):
                    self._block(inner, is_certain and taken is not None)

    def _barrier(self) -> None:
        self.barriers = [count + 1 for count in self.barriers]
        for access in self.unordered:
            if access.over_at is None and not access.in_flight:
                access.over_at = max(self.barriers)
        passed = min(self.barriers)
        self.unordered = [each for each in self.unordered if each.over_at is None or each.over_at > passed]

    def _wait(self, spared: float) -> None:
        later = 0
        for copy in reversed([each for each in self.unordered if each.in_flight]):
            copy.in_flight = later < spared
            later += copy.is_certain

    def _forget(self, stale: Iterable[_Played]) -> None:
        """When a loop is entered again, a step's number stands for another tile."""
        stale = [each for each in stale if each.step is not None]
        self.contents = {place: held for place, held in self.contents.items() if held not in stale}

    def _loop(self, loop: ir.Operation, is_certain: bool) -> None:
        script, (start, stop) = self.script, (self.number(loop.operands[position]) for position in (0, 1))
        lead, counter = self.barriers[0] - self.barriers[1], start
        self._forget(self.of_last_loop)
        while counter < stop:
            if counter == start + script.settled + 2 and not is_short(loop.operands[1]):
                # The middle of a long loop is left out, in whole rounds of every buffer's copies.
                skipped = (stop - 1 - counter) // script.period * script.period
                for held in self.contents.values():
                    held.step = None if held.step is None else held.step + skipped
                counter += skipped
            self.numbers[body_of(loop).arguments[0]] = counter
            self._block(body_of(loop), is_certain)
            if self.barriers[0] - self.barriers[1] != lead:
                raise refusal(loop, _unequal("a step of this loop"))
            self._forget(self.of_last_loop)
            counter += 1
        self.of_last_loop = list(self.contents.values())

    def _touch(self, touch: _Touch, is_certain: bool) -> None:
        step = None if touch.step is None else self.number(touch.step)
        if step is None and touch.step is not None:
            raise refusal(
                touch.op, f"the step of this {touch} is unclear; use the loop's counter plus a constant"
            )
        access = _Played(touch, (step or 0) % touch.copies, step, is_certain, touch.is_async)
        place = touch.buffer, access.copy
        for other in self.unordered:
            earlier = other.touch
            overlap = earlier.phase != touch.phase or (earlier.buffer, other.copy) == place
            if overlap and (earlier.writes or touch.writes):
                cause = f"this {touch} races with a {earlier}, as {_what_is_missing(other)}"
                note = Diagnostic.note(earlier.op.location, f"this is the {earlier}")
                raise LayoutError([Diagnostic.at(touch.op.location, Mistake(cause, PLACE_BARRIERS), [note])])
        self.unordered.append(access)
        if touch.writes:
            kept = (item for item in self.contents.items() if item[1].touch.phase == touch.phase)
            self.contents = {where: held for where, held in kept if where != place}
            if is_certain:
                self.contents[place] = access
        elif place not in self.contents or self.contents[place].step != step:
            cause = f"this {touch} may not find its tile, which was overwritten or has not been copied"
            raise refusal(
                touch.op, Mistake(cause, "check the copies' steps, and the buffers' copies and phases")
            )


def _what_is_missing(earlier: _Played) -> str:
    if earlier.over_at is not None:
        return "the halves of the workgroup are staggered, and too few barriers lie between them"
    return f"no {'wait and barrier' if earlier.in_flight else 'barrier'} lies between them"


def _unequal(where: str) -> str:
    return Mistake(
        f"in {where}, the halves of the workgroup go to different numbers of barriers",
        f"give each half one {HalfBarrierOp.name}, as ping-pong does",
    )
