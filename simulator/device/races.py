"""Finds races among the shared-memory accesses that no barrier separates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from layout_passes.simulator.device.masks import Mask, any_along, both, spread
from layout_passes.simulator.device.variables import Variables
from layout_passes.simulator.errors import LaneFault
from layout_passes.simulator.llvm.types import Array


@dataclass(eq=False)
class Footprint:
    """Where the lanes of one access point. Equal footprints are usually the same object."""

    offsets: Array
    """Bytes, by (workgroup, lane)."""
    cells: Array
    """The cells covered, by (workgroup, lane, cell). A cell is the unit no access splits."""
    lanes: Mask
    """The lanes taking part; `Access.groups` may leave out whole workgroups."""

    @cached_property
    def overlaps(self) -> bool:
        """Whether two lanes of one workgroup cover the same cell."""
        starts, width = self.cells[..., 0], self.cells.shape[2]
        if self.lanes is not None:  # Each idle lane gets a place of its own, below the memory.
            starts = np.where(self.lanes, starts, -width * np.arange(1, starts.shape[1] + 1))
        return bool((np.diff(np.sort(starts, axis=1), axis=1) < width).any())

    def may_meet(self, other: Footprint) -> bool:
        """False if no cell is covered by both, in any workgroups."""
        return bool(self._cell_bits & other._cell_bits)

    @cached_property
    def _cell_bits(self) -> int:
        cells = self.cells if self.lanes is None else self.cells[spread(self.lanes, *self.cells.shape[:2])]
        return int.from_bytes(np.packbits(np.bincount(cells.ravel()), bitorder="little").tobytes(), "little")


@dataclass(eq=False, slots=True)
class SharedTouch:
    footprint: Footprint
    groups: Mask
    instruction: str
    values: Array | None
    """The bytes written, or None for a read."""
    direct: Literal["starts", "lands"] | None = None
    """A direct-to-LDS load writes at some time between the two."""
    unfenced: bool = False
    """Whether a barrier has failed to order it, for want of a release."""

    @property
    def mask(self) -> Mask:
        return self.footprint.lanes if self.groups is None else both(self.footprint.lanes, self.groups)

    def restricted(self, chosen: Array) -> SharedTouch | None:
        """The part that the lanes `chosen` make, if any. It keeps its footprint wherever it can."""
        old, mask = self.footprint, self.mask
        if not (part := both(mask, chosen)).any():
            return None
        if not both(mask, ~chosen).any():
            return self
        if chosen.shape[1] == 1:
            return replace(self, groups=both(self.groups, chosen))
        groups = any_along(part, 1, keepdims=True)
        if not both(mask, groups & ~chosen).any():
            return replace(self, groups=groups)
        shape = (max(len(part), len(old.offsets)), part.shape[1])
        footprint = Footprint(spread(old.offsets, *shape), spread(old.cells, *shape), part)
        return replace(self, footprint=footprint, groups=None)


@dataclass
class _Touches:
    """One entry for each cell that each lane of an access touches."""

    access: SharedTouch
    cells: Array
    lanes: Array
    waves: Array
    """One bit for the wave."""


class RaceDetector:
    def __init__(self, variables: Variables, cell_size: int, lanes: int, wave_size: int) -> None:
        self._variables = variables
        self._cell_size = cell_size
        self._cells = variables.size // cell_size
        self._lanes = lanes
        self._wave_size = wave_size
        self._disjoint: set[tuple[tuple[Footprint, bool], ...]] = set()

    def covered(self, accesses: Iterable[SharedTouch], groups: int) -> Array:
        """By (workgroup, cell), whether one of the accesses touches it."""
        flags = np.zeros(groups * self._cells, bool)
        for access in accesses:
            flags[self._touches(access, groups).cells] = True
        return flags.reshape(groups, -1)

    def early_access(self, access: SharedTouch, loads: Iterable[SharedTouch], groups: int) -> LaneFault:
        """The fault of an access that touches what one of `loads`, still in flight, will write."""
        ours = self._touches(access, groups)
        theirs, entry = next(
            (touch, common.argmax())
            for touch in (self._touches(load, groups) for load in loads)
            if (common := np.isin(ours.cells, touch.cells)).any()
        )
        group, local = divmod(int(ours.cells[entry]), self._cells)
        loader = theirs.lanes[(theirs.cells == ours.cells[entry]).argmax()]
        verb = "reads" if access.values is None else "writes"
        cause = (
            f"shared-memory race: this lane {verb} {self._variables.describe(local * self._cell_size)} "
            "before the wave that loads it directly from global memory has waited for that load: "
            f"lane {loader}'s wait is missing, or spares too many loads\n"
            f"  the other access: {theirs.access.instruction}"
        )
        return LaneFault("race", cause, group, int(ours.lanes[entry]))

    def check(self, window: Sequence[SharedTouch], groups: int) -> None:
        """Raises if two waves touch a cell and the outcome depends on which comes first."""
        if all(access.values is None for access in window):
            return
        # Most kernels use the same addresses in every workgroup and iteration, so one look settles them all.
        if all(len(access.footprint.offsets) == 1 for access in window):
            key = tuple((access.footprint, access.values is None) for access in window)
            if key in self._disjoint:
                return
            if self._is_disjoint([self._touches(access, None) for access in window]):
                self._disjoint.add(key)
                return
        touches = [self._touches(access, groups) for access in window]
        writers = self._writers(touches, groups)
        self._check_writes(touches, writers, groups)
        self._check_reads(touches, writers)

    def _touches(self, access: SharedTouch, groups: int | None) -> _Touches:
        """With `groups` None, as if a single workgroup made every access."""
        cells = access.footprint.cells
        if groups is not None:
            cells = cells + (np.arange(groups) * self._cells)[:, None, None]
        mask = access.footprint.lanes if groups is None else access.mask
        lanes = np.broadcast_to(np.arange(self._lanes)[:, None], cells.shape)
        if mask is not None:
            mask = spread(mask, *cells.shape[:2])
            cells, lanes = cells[mask], lanes[mask]
        lanes = lanes.ravel()
        return _Touches(access, cells.ravel(), lanes, 1 << (lanes // self._wave_size))

    def _writers(self, touches: list[_Touches], groups: int) -> Array:
        writers = np.zeros(groups * self._cells, np.int64)
        for write in _writes(touches):
            np.bitwise_or.at(writers, write.cells, write.waves)
        return writers

    def _is_disjoint(self, touches: list[_Touches]) -> bool:
        writers = self._writers(touches, 1)
        return not any((writers[touch.cells] & ~touch.waves).any() for touch in touches)

    def _check_writes(self, touches: list[_Touches], writers: Array, groups: int) -> None:
        """Several waves may write a cell if they all write the same value."""
        contested = []
        for write in _writes(touches):
            if (shared := (writers[write.cells] & ~write.waves) != 0).any():
                assert write.access.values is not None
                values, mask = spread(write.access.values, groups, self._lanes), write.access.mask
                if mask is not None:
                    values = values[spread(mask, groups, self._lanes)]
                contested.append((write, np.flatnonzero(shared), values.reshape(-1, self._cell_size)[shared]))
        if not contested:
            return
        final = np.empty((len(writers), self._cell_size), np.uint8)
        for write, entries, values in contested:
            final[write.cells[entries]] = values
        for write, entries, values in contested:
            if (differs := (final[write.cells[entries]] != values).any(axis=1)).any():
                raise self._race(touches, write, int(entries[differs.argmax()]))

    def _check_reads(self, touches: list[_Touches], writers: Array) -> None:
        """A wave may read what another writes only if it has already written that value itself."""
        so_far = np.zeros_like(writers)
        for touch in touches:
            if touch.access.values is not None:
                np.bitwise_or.at(so_far, touch.cells, touch.waves)
            elif (foreign := (writers[touch.cells] & ~touch.waves) != 0).any():
                racing = foreign & ((so_far[touch.cells] & touch.waves) == 0)
                if racing.any():
                    raise self._race(touches, touch, int(racing.argmax()))

    def _race(self, touches: list[_Touches], touch: _Touches, entry: int) -> LaneFault:
        cell = touch.cells[entry]
        rival, lane = next(
            (write, int(write.lanes[hits.argmax()]))
            for write in _writes(touches)
            if (hits := (write.cells == cell) & (write.waves != touch.waves[entry])).any()
        )
        group, local = divmod(int(cell), self._cells)
        action, other = (
            ("reads", "writes it") if touch.access.values is None else ("writes", "writes another value")
        )
        if rival.access.direct == "lands":
            other = "waits for its direct load of it"
        place = self._variables.describe(local * self._cell_size)
        gap = "no barrier between them"
        if touch.access.unfenced or rival.access.unfenced:
            gap = "only a barrier that no release fence precedes between them"
        return LaneFault(
            "race",
            f"shared-memory race: this lane {action} {place}, and "
            f"lane {lane}, of another wave, {other} with {gap}\n"
            f"  the other access: {rival.access.instruction}",
            group,
            int(touch.lanes[entry]),
            touch.access.instruction,
        )


def _writes(touches: list[_Touches]) -> Iterator[_Touches]:
    return (touch for touch in touches if touch.access.values is not None)
