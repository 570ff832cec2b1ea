"""Holds waves at barriers until the rest of their workgroup arrives.

A barrier has no name: a wave waits, wherever it is, until every unfinished wave has reached some barrier.
In a ping-pong kernel the late waves pass one barrier more at the start, and the early ones at the end:

    barrier number   1       2   3   4   5
    early waves at   A       B   A   B   extra
    late waves at    extra   A   B   A   B

The hardware stops counting a wave that has ended, so a kernel that lacks an `extra` does not hang. Its
barriers pair up wrongly, though, so a wave may miss a barrier only by an early exit: see `Barriers.end`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from layout_passes.host.errors import FaultKind
from layout_passes.simulator.device.batch import Batch
from layout_passes.simulator.device.masks import (
    ALL,
    NONE,
    Mask,
    any_along,
    at,
    both,
    first,
    simplified,
    union,
)
from layout_passes.simulator.device.strands import Strand
from layout_passes.simulator.errors import LaneFault
from layout_passes.simulator.llvm.ir import Instruction
from layout_passes.simulator.llvm.types import Array


@dataclass(eq=False)
class _Held:
    strand: Strand
    barrier: Instruction
    waves: Array
    groups: Array


class Barriers:
    """Arrays here broadcast over (workgroup, lane), as masks do."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._held: list[_Held] = []
        self._passed: Array = np.zeros((1, 1), np.int64)
        self._has_roles = NONE
        """The workgroups whose waves have met at different barrier instructions."""
        self._ended_late = NONE
        """The lanes whose end was no early exit."""

    @property
    def hold_any(self) -> bool:
        return bool(self._held)

    def arrive(self, strand: Strand, barrier: Instruction, elsewhere: Array) -> list[Strand]:
        """Returns the strands that may go on. `elsewhere` has the unfinished lanes that are at no barrier."""
        held = self._hold(strand, barrier)
        self._held.append(held)
        released = self.release(elsewhere)
        if held in self._held:
            strand.slots = list(strand.slots)
        for each in self._held:
            if (astray := each.waves & elsewhere).any():
                cause = "other lanes of this lane's wave wait at this barrier, but it branches around it"
                raise LaneFault("divergence", cause, *first(astray), each.barrier.text)
        return released

    def end(self, lanes: Mask, skips_rest: bool) -> None:
        """Notes that `lanes` have ended; with `skips_rest`, by a branch straight to the return.

        That is an early exit, and so is an end before the first barrier, unless others already wait at one.
        """
        late = union(each.groups for each in self._held)
        if not skips_rest:
            late = late | (self._passed > 0)
        self._ended_late = self._ended_late | both(lanes, late)

    def release(self, elsewhere: Array) -> list[Strand]:
        """Lets the workgroups pass whose unfinished waves have all arrived."""
        arrived = union(each.waves for each in self._held)
        groups = any_along(arrived, 1, keepdims=True) & ~any_along(elsewhere & ~arrived, 1, keepdims=True)
        if not groups.any():
            return []
        self._pass(groups, arrived)
        released, still_held = [], []
        for each in self._held:
            if not (each.groups & groups).any():
                still_held.append(each)
            elif not (each.groups & ~groups).any():
                released.append(each.strand)
            else:
                going, staying = each.strand.part(groups), each.strand.part(~groups)
                assert going is not None and staying is not None
                staying.slots = list(staying.slots)
                released.append(going)
                still_held.append(self._hold(staying, each.barrier))
        self._held = still_held
        return released

    def deadlock(self, stuck: Mask, loop: str) -> LaneFault | None:
        """The fault, if any wave waits for the lanes `stuck`, which will never leave `loop`."""
        lanes = both(stuck, ALL)
        for each in self._held:
            if (waiting := each.waves & any_along(lanes, 1, keepdims=True)).any():
                group, lane = first(waiting)
                cause = (
                    f"deadlock: this lane waits at a barrier for lane {_first_lane(lanes, group)}, which "
                    f"cannot leave the loop through {loop}: no wave that can still run changes what it tests"
                )
                return LaneFault("deadlock", cause, group, lane, each.barrier.text)
        return None

    def _hold(self, strand: Strand, barrier: Instruction) -> _Held:
        waves = self._batch.waves_of(strand.lanes)
        return _Held(strand, barrier, waves, any_along(waves, 1, keepdims=True))

    def _pass(self, groups: Array, arrived: Array) -> None:
        batch = self._batch
        self._note_roles(groups)
        self._check_signals(groups & arrived)
        if (ended := groups & ~arrived).any():
            self._check_exits(ended)
            batch.shared.window.release(ended)  # The accesses of a wave that has ended are complete.
            batch.signal(ended)
        batch.pass_barrier(simplified(groups))
        self._passed = self._passed + groups

    def _note_roles(self, groups: Array) -> None:
        seen = NONE
        for barrier in {each.barrier for each in self._held}:
            here = groups & union(each.groups for each in self._held if each.barrier is barrier)
            self._has_roles, seen = self._has_roles | (seen & here), seen | here

    def _check_signals(self, waves: Array) -> None:
        """Of a split barrier, each wave signals once before it waits."""
        signals = self._batch.signals
        if (silent := waves & (signals == 0)).any():
            cause = "deadlock: this lane's wave waits at a barrier that it has not signalled"
            raise self._fault_at_barrier("deadlock", cause, *first(silent))
        if (behind := waves & (signals < signals.max(axis=1, keepdims=True))).any():
            cause = "unequal numbers of barriers: this lane's wave has signalled fewer than another"
            raise self._fault_at_barrier("divergence", cause, *first(behind))

    def _check_exits(self, ended: Array) -> None:
        if not (missing := ended & (self._ended_late | self._has_roles)).any():
            return
        group, lane = first(missing)
        waiting = next(each for each in self._held if at(each.groups, group, 0))
        passed = int(at(self._passed, group, 0))
        cause = (
            f"unequal numbers of barriers: lane {_first_lane(waiting.waves, group)} waits at this one, "
            f"its number {passed + 1}, but this lane's wave ends without reaching as many"
        )
        raise LaneFault("divergence", cause, group, lane, waiting.barrier.text)

    def _fault_at_barrier(self, kind: FaultKind, cause: str, group: int, lane: int) -> LaneFault:
        barrier = next(each.barrier for each in self._held if at(each.waves, group, lane))
        return LaneFault(kind, cause, group, lane, barrier.text)


def _first_lane(lanes: Array, group: int) -> int:
    return int(lanes[group if len(lanes) > 1 else 0].argmax())
