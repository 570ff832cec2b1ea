"""The cost model: how long a plan is likely to take on a GPU, and what limits it. All of it is an estimate.

The constants were fitted to H200 times of the benchmark's headline and decode workloads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from layout_passes.dialect.hardware import Hardware
from layout_passes.isa import family_of
from layout_passes.planning.limits import MOST_DECODE_ROWS
from layout_passes.planning.needs import Needs, needs_of
from layout_passes.planning.plan import Plan, Transfer, room_of
from layout_passes.planning.problem import ROWS, STREAM, Problem

__all__ = ["Estimate", "estimate", "growth_of", "steps_of"]

_MEMORY_LATENCY = 600  # Cycles.
_BARRIER_LATENCY = 32
_STEP_LATENCY = 80  # The dependent chain from the last score to the first weight.
_CACHE_BYTES_PER_CYCLE = 52  # Per unit.
_OVERLAP = 2.1  # How well parts of a unit work side by side: 1 adds their times, infinity takes the longest.
# Where matrix and vector work do not wait for each other, that rises by 1 for this many cycles of room
# behind a matrix instruction. It is set by the estimates of AMD loops, and by no measured time.
_ROOM_FOR_OVERLAP = 7
_CROWDING = 0.2  # The slowdown from scheduling with no register to spare.
_LOCKSTEP = 0.08  # The slowdown when barriers keep all of a SIMD's subgroups in the same phase.
_START_LATENCY = 1800  # From launch to the first tile, and from the last to the end.
_ROOMY = 0.8  # The share of its registers up to which a kernel is scheduled freely.
_LAST_ROUND = 0.15  # What is left of the last round when workgroups of unequal length even it out.
_MOST_WORKGROUPS = 32  # On one unit.
_FULL_GRID = 1024  # Rows for each unit: four rounds of the largest tile.


@dataclass(frozen=True)
class Estimate:
    """The terms behind a plan's rank. Cycles are those of one subgroup for one step along the stream."""

    microseconds: float
    mma_cycles: float
    alu_cycles: float
    shared_cycles: float
    registers: int
    shared_bytes: int
    subgroups_per_simd: int
    workgroups: int
    fill: float  # The share of the GPU's workgroup slots that the grid keeps busy.
    bottleneck: str


def blend(*times: float, overlap: float = _OVERLAP) -> float:
    return float(sum(time**overlap for time in times) ** (1 / overlap))


def _overlap(plan: Plan, hardware: Hardware) -> float:
    """That of the matrix and vector work. Behind a short instruction, not even an exponential fits."""
    return _OVERLAP + room_of(plan, hardware) / _ROOM_FOR_OVERLAP * plan.pipelined


def _time(limits: dict[str, float], overlap: float) -> float:
    """The cycles that a unit takes, from those that each of its parts needs."""
    matrix, vector, *others = limits.values()
    return blend(blend(matrix, vector, overlap=overlap), *others)


def steps_of(problem: Problem, rows: int, stream: int) -> float:
    """How many steps the average workgroup takes. A band's edges add tiles that it covers only in part."""
    whole = math.ceil(problem.extent(STREAM).typical / stream)
    edges = (rows / stream + 1) / 2 * (rows > stream / 2) if problem.density < 1 else 0
    return problem.repeats * min(whole, max(1, whole * problem.density + edges))


def growth_of(problem: Problem, hardware: Hardware, plan: Plan) -> int:
    """How many times its typical size a dynamic grid is taken to be.

    CDNA has so many units that the typical sizes would leave it half empty, and call for small tiles. Their
    short instructions hide little, which would cost the long calls, where the time goes. The same goes
    for warpgroups.
    """
    rows = problem.extent(ROWS)
    may_grow = problem.batch_is_dynamic or (rows.size is None and rows.typical != rows.largest)
    is_prefill = problem.is_chain and rows.typical > MOST_DECODE_ROWS
    if not (may_grow and is_prefill and (plan.producers or family_of(hardware).hides_vector_work)):
        return 1
    return math.ceil(_FULL_GRID * hardware.units / (problem.batch * rows.typical))


def _slots(plan: Plan, registers: int, shared: int, hardware: Hardware) -> int:
    """How many workgroups share a unit."""
    by_registers = hardware.subgroups_per_simd(registers) * hardware.simds // plan.subgroups
    by_memory = hardware.shared_bytes_per_unit // max(1, shared + hardware.shared_bytes_reserved)
    return max(1, min(by_registers, by_memory, _MOST_WORKGROUPS))


def _latency(problem: Problem, plan: Plan, needs: Needs, staged: list[Transfer], busy: float) -> float:
    """The cycles of one step for a subgroup that has a SIMD to itself."""
    has_one_buffer = any(transfer.copies == 1 for transfer in staged)
    barriers = bool(staged) + (has_one_buffer or plan.ping_pong)
    alone = busy + barriers * _BARRIER_LATENCY + _STEP_LATENCY * (problem.is_chain and not plan.pipelined)
    if plan.schedule is None or not plan.schedule.looks_ahead:
        # Nothing is in flight while the workgroup waits, so the transfer itself counts too.
        return alone + _MEMORY_LATENCY + needs.streamed / _CACHE_BYTES_PER_CYCLE * bool(staged)
    waits = 2 if has_one_buffer and not any(needs.in_transit.values()) else 1
    in_flight = 1 if problem.is_chain else max(1, plan.buffers - 1)
    return max(alone, waits * _MEMORY_LATENCY / in_flight)


def estimate(problem: Problem, plan: Plan, hardware: Hardware, needs: Needs | None = None) -> Estimate:
    """Of a plan with its transfers and schedule."""
    needs, tiles = needs or needs_of(problem, plan, hardware), dict(plan.tiles)
    registers, shared = needs.registers(plan), needs.shared_bytes(plan)
    growth, steps = growth_of(problem, hardware, plan), steps_of(problem, tiles[ROWS], tiles[STREAM])
    workgroups = growth * plan.workgroups(problem)
    per_unit = math.ceil(workgroups / hardware.units)
    slots = _slots(plan, registers, shared, hardware)

    alu = needs.alu * hardware.alu_cycles
    travels = list(zip(problem.roles, plan.transfers, strict=True))
    staged = [transfer for role, transfer in travels if role.kind == "streams" and transfer.is_staged]
    staying = [transfer for role, transfer in travels if role.kind == "stays"]
    written = needs.streamed / plan.subgroups * (2 if any(needs.in_transit.values()) else 1) * bool(staged)
    shared_cycles = (needs.shared_read + written) / hardware.shared_bytes_per_cycle
    overlap = _overlap(plan, hardware)
    arithmetic = blend(needs.mma, alu, overlap=overlap) if overlap > _OVERLAP else needs.mma + alu
    alone = _latency(problem, plan, needs, staged, arithmetic + shared_cycles / 2)
    # What a workgroup moves once: its results, and the operands that stay.
    once = tiles[ROWS] * sum(tiles[tile.dims[1]] * tile.element_bytes for tile in problem.results)
    kept = tiles[ROWS] * sum(
        tiles[p.reduced] * p.other.element_bytes for p in problem.products if p.gives_scores
    )
    # Loads straight into an ldmatrix layout take 4 bytes a lane, and ask for each sector twice.
    is_scattered = hardware.keeps_short_runs and not any(each.is_staged for each in staying)
    ends = (once + kept * (1.3 if is_scattered else 1)) / _CACHE_BYTES_PER_CYCLE
    # The first of several steps always moves the maximum, and so rescales every sum.
    first_rescale = needs.held * hardware.alu_cycles * (problem.softmax and steps > 1)

    def limits(resident: int) -> dict[str, float]:
        """The cycles that each part of a unit needs for `resident` workgroups."""
        per_simd = math.ceil(resident * plan.subgroups / hardware.simds)
        return {
            "matrix cores": steps * per_simd * (needs.mma + alu * hardware.mma_blocks_alu),
            "vector arithmetic": per_simd * (steps * alu + first_rescale),
            "shared memory": steps * resident * plan.subgroups * shared_cycles,
            "cache bandwidth": resident * (steps * needs.streamed / _CACHE_BYTES_PER_CYCLE + ends),
            "latency": steps * alone
            + _START_LATENCY
            + ends
            + first_rescale
            + _MEMORY_LATENCY * plan.pipelined  # A longer prologue.
            + _STEP_LATENCY * any(each.is_staged and not each.reread for each in staying),
        }

    full = limits(min(slots, per_unit))
    rounds, rest = divmod(per_unit, slots)
    if problem.density < 1 and rounds:
        total = _time(full, overlap) * max(1, workgroups / hardware.units / slots + _LAST_ROUND)
    else:
        total = rounds * _time(full, overlap) + (_time(limits(rest), overlap) if rest else 0)
    per_simd = math.ceil(min(slots, per_unit) * plan.subgroups / hardware.simds)
    budget = min(hardware.max_registers, hardware.register_file / per_simd)
    total *= 1 + _CROWDING * max(0, registers / budget - _ROOMY)
    total *= 1 + _LOCKSTEP * (min(slots, per_unit) == 1 and per_simd > 1 and not plan.ping_pong)
    traffic = growth * problem.batch * steps * needs.streamed + workgroups * (once + kept)
    traffic = traffic if problem.is_chain else problem.matmul_bytes
    memory = traffic / hardware.memory_gb_per_s * hardware.clock_ghz
    return Estimate(
        microseconds=blend(total, memory) / hardware.clock_ghz / 1000,
        mma_cycles=needs.mma,
        alu_cycles=alu,
        shared_cycles=shared_cycles,
        registers=registers,
        shared_bytes=shared,
        subgroups_per_simd=max(1, slots * plan.subgroups // hardware.simds),
        workgroups=workgroups,
        fill=workgroups / (math.ceil(per_unit / slots) * slots * hardware.units),
        bottleneck="global memory" if memory > total else max(full, key=full.__getitem__),
    )
