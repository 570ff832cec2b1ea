"""Sets of lanes that execute together, and the order in which they take turns.

The earliest block in the schedule runs next, so lanes that branch apart meet again as soon as they can.
While they keep to that order, they can share one list of slots. Lanes that must stand still, at a barrier
or in a loop that polls memory, fall out of it: the others may go round a loop and overwrite their values.
So they take a copy of the list, and two lists are merged when their lanes meet again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from layout_passes.simulator.device.kernel import DISCARD_SLOT
from layout_passes.simulator.device.masks import Mask, both, merge, simplified
from layout_passes.simulator.llvm.types import Array


@dataclass(slots=True, eq=False)
class Strand:
    turn: float
    block: int
    stage: int
    """How many of the block's barriers it has passed."""
    lanes: Mask
    slots: list[Any]
    arrivals: list[Any]
    """The values it brings for the block's phis."""

    def part(self, chosen: Array) -> Strand | None:
        lanes = both(self.lanes, chosen)
        return replace(self, lanes=simplified(lanes)) if lanes.any() else None


class ReadyStrands:
    def __init__(self) -> None:
        self._by_turn: dict[tuple[float, int], Strand] = {}

    def __bool__(self) -> bool:
        return bool(self._by_turn)

    def __iter__(self) -> Iterator[Strand]:
        return iter(self._by_turn.values())

    def use(self, slots: list[Any]) -> bool:
        return any(strand.slots is slots for strand in self)

    def add(self, strand: Strand) -> None:
        key = (strand.turn, strand.stage)
        self._by_turn[key] = _joined(strand, self._by_turn[key]) if key in self._by_turn else strand

    def pop(self) -> Strand:
        return self._by_turn.pop(min(self._by_turn))

    def take(self, chosen: Array) -> list[Strand]:
        """Removes the lanes `chosen`, wherever they are, with copies of their slots."""
        strands, self._by_turn = self._by_turn, {}
        copies: dict[int, list[Any]] = {}
        taken = []
        for key, strand in strands.items():
            if part := strand.part(chosen):
                part.slots = copies.setdefault(id(strand.slots), list(strand.slots))
                taken.append(part)
            if rest := strand.part(~chosen):
                self._by_turn[key] = rest
        return taken


def same(one: Any, other: Any) -> bool:
    """Whether two values of a slot are equal, bit for bit."""
    if one is other:
        return True
    if isinstance(one, tuple):
        return all(map(same, one, other))
    return bool(one.shape == other.shape and one.tobytes() == other.tobytes())


def _joined(new: Strand, old: Strand) -> Strand:
    lanes = new.lanes
    assert lanes is not None and old.lanes is not None

    def either(ours: Any, theirs: Any) -> Any:
        if ours is None or theirs is None:  # Not on both paths here, so it is dead.
            return None
        # Equal values stay as they are, since one that lanes share is cheaper to compute with.
        return ours if same(ours, theirs) else merge(lanes, ours, theirs)

    slots = new.slots
    if slots is not old.slots:
        slots[DISCARD_SLOT] = None
        slots = [a if a is b else either(a, b) for a, b in zip(slots, old.slots, strict=True)]
    arrivals = [merge(lanes, *values) for values in zip(new.arrivals, old.arrivals, strict=True)]
    return Strand(new.turn, new.block, new.stage, simplified(lanes | old.lanes), slots, arrivals)
