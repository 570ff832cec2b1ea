"""The shared-memory accesses that no barrier has yet ordered.

A barrier holds waves, and not their accesses, which may still be on their way. One is ordered before what
other waves do later only after three steps: its wave *releases* it, by a fence or a wait; then *signals*,
which is the first half of a barrier; and the workgroup *passes* that barrier.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layout_passes.simulator.device.masks import Mask, both
from layout_passes.simulator.device.races import RaceDetector, SharedTouch
from layout_passes.simulator.llvm.types import Array


class Window:
    """The time is the number of accesses so far. Times are kept by (workgroup, lane), and broadcast."""

    def __init__(self, races: RaceDetector, groups: int) -> None:
        self._races = races
        self._groups = groups
        self._accesses: list[tuple[int, SharedTouch]] = []
        self._now = 0
        self._released: Array = np.zeros((1, 1), np.int32)
        self._signalled = self._released_at_signal = self._released

    def add(self, access: SharedTouch) -> None:
        self._accesses.append((self._now, access))
        self._now += 1

    def release(self, waves: Array) -> None:
        self._released = _set(waves, np.full((1, 1), self._now, np.int32), self._released)

    def signal(self, waves: Array) -> None:
        self._signalled = _set(waves, np.full((1, 1), self._now, np.int32), self._signalled)
        self._released_at_signal = _set(waves, self._released, self._released_at_signal)

    def pass_barrier(self, groups: Mask) -> None:
        """Looks for races in `groups`, and forgets the accesses that their barrier orders."""
        all_ordered = int(self._released_at_signal.min())
        due, kept = [], []
        for time, access in self._accesses:
            if groups is not None and not both(access.groups, groups).any():
                kept.append((time, access))
                continue
            due.append(access)
            if groups is None and time < all_ordered:
                continue
            # A direct load needs no release: it is watched in flight, and comes here again when it lands.
            limit = self._released_at_signal if access.direct is None else self._signalled
            if left := access.restricted(~both(groups, time < limit)):
                if left.direct is None and both(left.mask, both(groups, time < self._signalled)).any():
                    left = replace(left, unfenced=True)
                kept.append((time, left))
        self._accesses = kept
        self._races.check(due, self._groups)

    def check(self) -> None:
        self._races.check([access for _, access in self._accesses], self._groups)


def _set(waves: Array, new: Array, old: Array) -> Array:
    return new if waves.all() else np.where(waves, new, old)
