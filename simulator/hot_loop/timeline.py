"""Plays a loop on one SIMD, to estimate what its order of instructions costs.

A wave issues in order, and an instruction starts once the units that it needs are free. Where waves want a
unit at the same time, the highest `s_setprio` wins, and then the wave that has waited longest. Memory moves
one access at a time, and its data arrive a latency later. The other three SIMDs are taken to do the same at
the same time, so each gets a quarter of the memory's rate.

There are no caches, bank conflicts or dependences between registers here, and no limit on power.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from layout_passes.simulator.hot_loop.demands import Demand, Memory, Unit
from layout_passes.simulator.hot_loop.rates import BARRIER_CYCLES, LDS_QUEUE, Latencies

_INSTRUCTIONS_PLAYED = 40_000  # In one play, unless that is too few trips.
_FEWEST_TRIPS, _MOST_TRIPS = 5, 30
# Workgroups start whenever there is room, and some loops keep the distance that they start with.
# These are the distances that are tried, in trips' worth of matrix cycles.
_HEAD_STARTS = (0.3, 0.8, 1.3)


@dataclass(frozen=True)
class Residents:
    """The waves that share a SIMD."""

    workgroups: int = 1
    waves_each: int = 1
    ping_pong: bool = False
    """Whether half of a workgroup's waves are one barrier behind the others."""


@dataclass
class _Workgroup:
    size: int
    at_barrier: list[_Wave] = field(default_factory=list)


@dataclass(slots=True)
class _Wave:
    number: int
    workgroup: _Workgroup
    position: int = 0
    priority: int = 0
    lds_stalls: int = 0
    arrivals: dict[Memory, list[int]] = field(default_factory=lambda: {"lds": [], "global": []})

    def arrival(self, memory: Memory, wait: Demand) -> int:
        """When the last access that `wait` covers is there. Accesses arrive in order."""
        times, left = self.arrivals[memory], wait.in_flight.get(memory)
        return 0 if left is None or left >= len(times) else times[-1 - left]


class _Simd:
    def __init__(self, loop: Sequence[Demand], latencies: Latencies) -> None:
        self.now = self.matrix_cycles = 0
        self.waves: list[_Wave] = []
        self._loop = loop
        self._latency: dict[Memory, int] = {"lds": latencies.lds, "global": latencies.global_memory}
        self._free_at: dict[Unit | Memory, int] = defaultdict(int)
        self._lds_queue = deque([0] * LDS_QUEUE, LDS_QUEUE)
        # A heap of: when a wave tries next, its priority negated, since when it has been ready, its number.
        self._turns: list[tuple[int, int, int, int]] = []

    def admit(self, size: int, start: int, behind: int = 0) -> None:
        """Starts a workgroup's waves. The last `behind` of them are at a barrier before the loop."""
        workgroup = _Workgroup(size)
        waves = [_Wave(len(self.waves) + index, workgroup) for index in range(size)]
        self.waves += waves
        workgroup.at_barrier += waves[size - behind :]
        for wave in waves[: size - behind]:
            self._resume(wave, start)

    def play(self, trips: int) -> None:
        """Goes on until the waves have done the matrix work of that many more trips, on average."""
        goal = self.matrix_cycles + trips * len(self.waves) * matrix_cycles(self._loop)
        turns, free_at = self._turns, self._free_at
        while self.matrix_cycles < goal:
            self.now, rank, ready, number = heapq.heappop(turns)
            wave = self.waves[number]
            demand = self._loop[wave.position]
            for unit in demand.needs:
                if free_at[unit] > self.now:
                    heapq.heappush(turns, (free_at[unit], rank, ready, number))
                    break
            else:
                self._issue(wave, demand)

    def _issue(self, wave: _Wave, demand: Demand) -> None:
        wave.position = (wave.position + 1) % len(self._loop)
        for unit, cycles in demand.keeps:
            self._free_at[unit] = self.now + cycles
        ready = self.now + demand.pause
        if demand.kind == "matrix":
            self.matrix_cycles += demand.cycles
        elif demand.kind == "lds" or demand.kind == "global":
            self._access(wave, demand.kind, demand.cycles)
        elif demand.kind == "wait":
            ready = max(ready, wave.arrival("global", demand))
            if (arrival := wave.arrival("lds", demand)) > ready:
                ready = arrival
                wave.lds_stalls += 1
        elif demand.kind == "barrier":
            return self._meet(wave)
        elif demand.priority is not None:
            wave.priority = demand.priority
        self._resume(wave, ready)

    def _access(self, wave: _Wave, memory: Memory, cycles: int) -> None:
        moved = self._free_at[memory] = max(self._free_at[memory], self.now) + cycles
        wave.arrivals[memory].append(moved + self._latency[memory])
        if memory == "lds":
            self._lds_queue.append(moved)
            self._free_at["lds queue"] = self._lds_queue[0]

    def _meet(self, wave: _Wave) -> None:
        waiting = wave.workgroup.at_barrier
        waiting.append(wave)
        if len(waiting) == wave.workgroup.size:
            while waiting:
                self._resume(waiting.pop(), self.now + BARRIER_CYCLES)

    def _resume(self, wave: _Wave, time: int) -> None:
        heapq.heappush(self._turns, (time, -wave.priority, time, wave.number))


def matrix_cycles(loop: Sequence[Demand]) -> int:
    return sum(demand.cycles for demand in loop if demand.kind == "matrix")


def lds_stalls(loop: Sequence[Demand], latencies: Latencies) -> int:
    """How many of a trip's waits hold up a wave that has the SIMD to itself, for the sake of the LDS."""
    simd = _Simd(loop, latencies)
    simd.admit(1, start=0)
    simd.play(trips=3)  # The first trips find nothing in flight.
    (wave,) = simd.waves
    before = wave.lds_stalls
    simd.play(trips=1)
    return wave.lds_stalls - before


def matrix_use(loop: Sequence[Demand], residents: Residents, latencies: Latencies) -> float:
    """The share of all cycles in which the matrix core works, once the waves have settled."""
    waves = residents.workgroups * residents.waves_each
    trips = min(max(_INSTRUCTIONS_PLAYED // (waves * len(loop)), _FEWEST_TRIPS), _MOST_TRIPS)
    behind = residents.waves_each // 2 if residents.ping_pong else 0
    shares = []
    for head_start in _HEAD_STARTS if residents.workgroups > 1 else (0,):
        simd = _Simd(loop, latencies)
        # Waves issue on a common beat, which a start between two beats would break.
        beat = min(demand.pause for demand in loop)
        gap = round(head_start * matrix_cycles(loop) / beat) * beat
        for index in range(residents.workgroups):
            simd.admit(residents.waves_each, index * gap, behind)
        simd.play(trips // 5 + 1)
        start, done = simd.now, simd.matrix_cycles
        simd.play(trips)
        shares.append((simd.matrix_cycles - done) / (simd.now - start))
    return min(fmean(shares), 1)
