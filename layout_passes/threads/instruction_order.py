"""Puts the instructions of one step in an order that keeps the matrix core busy. It needs no MLIR.

The matrix instructions keep their order. What is left to choose is the *gap* that every other instruction
goes in, where gap `g` has `g` of them before it. With four that each leave room for three exponentials:

    as written    read a, M0(a), read b, M1(b), exp x 6, M2, M3(the exponentials)
    in order      read a, read b, M0(a), exp x 2, M1(b), exp x 2, M2, exp x 2, M3

A read of shared memory goes a fixed distance before its use, and a barrier as late as the reads after it
allow. Vector work is spread evenly over the gaps between its inputs and its use, the most urgent first.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

__all__ = ["Instruction", "Kind", "Pace", "in_order"]

# A `read` is of shared memory, and a `load` of global memory for this step. A `transfer` is any other access.
Kind = Literal["matrix", "vector", "read", "load", "transfer", "barrier"]


@dataclass(frozen=True)
class Pace:
    """Each distance is in gaps, from an instruction of that kind to the use of its result."""

    room: float  # The vector cycles that fit behind one matrix instruction.
    matrix_distance: int
    read_distance: int
    load_distance: int
    staggered: bool = False  # Whether another subgroup starts its step when this one is at its last barrier.


@dataclass(eq=False)
class Instruction:
    kind: Kind
    cycles: float = 0  # Of the vector unit.
    after: list[Instruction] = field(default_factory=list)  # What must come before it.
    # What `in_order` works out: the gaps that it can be in, and those that it had better be in.
    earliest: int = 0
    latest: int = 0
    wanted_from: int = 0
    wanted_by: int = 0


def in_order(written: Sequence[Instruction], pace: Pace) -> list[list[Instruction]]:
    """The gaps, each followed by its matrix instruction, if there is one. `written` must be a valid order."""
    matrix = [each for each in written if each.kind == "matrix"]
    _find_earliest(written, pace)
    _find_latest(written, len(matrix), pace)
    place = {each: number for number, each in enumerate(written)}
    waiting = [each for each in written if each.kind != "matrix"]
    waiting.sort(key=lambda each: (each.wanted_by, each.latest, place[each]))
    open_gaps = _open_gaps(waiting, len(matrix), pace)
    done: set[Instruction] = set()
    gaps = []
    for number in range(len(matrix) + 1):
        # Memory goes first, so that vector work covers its latency.
        due = [each for each in waiting if each.latest == number]
        due.sort(key=lambda each: (each.kind == "vector", place[each]))
        gap = [each for wanted in due for each in _with_inputs(wanted, done)]
        waiting = [each for each in waiting if each not in done]
        if number:
            gap += _one_transfer(waiting, done, number)
        if number in open_gaps:
            spent, left = sum(each.cycles for each in gap), open_gaps[open_gaps.index(number) :]
            gap += _share_of_vector_work(waiting, done, left, spent, pace.room)
        gaps.append(gap + matrix[number : number + 1])
        done.update(gaps[-1])
    return gaps


def _find_earliest(written: Sequence[Instruction], pace: Pace) -> None:
    distances, number = {"matrix": pace.matrix_distance, "load": pace.load_distance}, 0
    for each in written:
        if each.kind == "matrix":
            each.earliest = each.wanted_from = number
            number += 1
            continue
        each.earliest = max((x.earliest + (x.kind == "matrix") for x in each.after), default=0)
        each.wanted_from = max((x.wanted_from + distances.get(x.kind, 0) for x in each.after), default=0)


def _find_latest(written: Sequence[Instruction], count: int, pace: Pace) -> None:
    for each in written:
        each.latest = each.earliest if each.kind in ("matrix", "load") else count
    for each in reversed(written):
        # A barrier waits for the reads before it. Those are already early, so they get less distance from it.
        distance = pace.read_distance // 2 if each.kind == "barrier" else pace.read_distance
        for before in each.after:
            deadline = each.latest - distance * (before.kind == "read")
            before.latest = min(before.latest, max(before.earliest, deadline))
    for each in written:
        each.wanted_by = each.latest
        if each.kind == "vector" and each.latest == count:
            # No matrix instruction needs it, as with a row's sum. But it frees the registers of its inputs.
            inputs = (x.wanted_by if x.kind == "vector" else count for x in each.after)
            each.wanted_by = max(inputs, default=count)


def _open_gaps(others: Sequence[Instruction], count: int, pace: Pace) -> list[int]:
    """Those that vector work may be moved to. A staggered subgroup leaves some for its partner's gap 0."""
    kept_free = range(0)
    if pace.staggered and pace.room:
        turn = max((each.latest for each in others if each.kind == "barrier"), default=0)
        bare = sum(each.cycles for each in others if each.latest == 0)
        kept_free = range(turn, turn + math.ceil(bare / pace.room))
    gaps = [number for number in range(1, count + 1) if number not in kept_free]
    fits = sum(each.cycles for each in others if each.latest) <= pace.room * len(gaps)
    return gaps if fits else list(range(1, count + 1))


def _with_inputs(wanted: Instruction, done: set[Instruction]) -> Iterator[Instruction]:
    """Like the two functions below, it adds what it gives to `done`."""
    path = [wanted]
    while path:
        missing = next((each for each in path[-1].after if each not in done), None)
        if missing is not None:
            path.append(missing)
        elif (ready := path.pop()) not in done:
            done.add(ready)
            yield ready


def _is_ready(each: Instruction, done: set[Instruction], gap: int) -> bool:
    return each.wanted_from <= gap and done.issuperset(each.after)


def _one_transfer(waiting: Sequence[Instruction], done: set[Instruction], gap: int) -> list[Instruction]:
    """Transfers start early, but one at a time: a burst would fill a queue and stall the subgroup."""
    first = next((each for each in waiting if each.kind == "transfer"), None)
    if first is None or first.wanted_from > gap or not _only_lacks_vector_work(first, done):
        return []
    return list(_with_inputs(first, done))


def _only_lacks_vector_work(each: Instruction, done: set[Instruction]) -> bool:
    """A write to shared memory brings along the few instructions that transpose its data."""
    return all(x in done or (x.kind == "vector" and done.issuperset(x.after)) for x in each.after)


def _share_of_vector_work(
    waiting: Sequence[Instruction], done: set[Instruction], gaps: Sequence[int], spent: float, room: float
) -> Iterator[Instruction]:
    """What goes in the first of `gaps`, although it is not due. That gap has `spent` cycles already."""
    work = [each for each in waiting if each.kind == "vector" and each not in done]
    # The share is the least that meets every deadline, if each gap takes as much.
    share, total = 0.0, spent
    for each in work:
        total += each.cycles
        share = max(share, total / max(1, bisect.bisect(gaps, each.wanted_by)))
    if not room:  # Nothing is hidden, so work waits until it is wanted.
        work, share = [each for each in work if each.wanted_by <= gaps[0]], math.inf
    for each in work:
        if spent >= share:
            break
        if _is_ready(each, done, gaps[0]) and (spent + each.cycles <= room or share > room):
            spent += each.cycles
            done.add(each)
            yield each
