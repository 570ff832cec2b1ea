"""The cost model for a matmul or a convolution with producers and consumers. All of it is an estimate.

A step takes as long as the slowest of the matrix cores, the unit's share of the cache, and the wait for
memory that its stages do not cover. The constants were fitted to H200 times of the headline shapes, and of
the layers of the sample models.
"""

from __future__ import annotations

import math

from layout_passes.dialect.hardware import Hardware
from layout_passes.isa import COPY_PATHS
from layout_passes.planning.cost import Estimate, blend, steps_of
from layout_passes.planning.needs import Needs
from layout_passes.planning.plan import Plan
from layout_passes.planning.problem import ROWS, STREAM, Problem
from layout_passes.planning.role_transfers import lane_accesses

__all__ = ["estimate_matmul"]

_MATRIX = 0.96  # Over the time at the record's clock.
_VECTOR = 1.3  # Cycles for each vector instruction that `Needs` counts.
_UNPACKING = 4.0  # The same, where nothing but one subgroup's own instructions can fill the gaps.
_IN_STEP = 1.07  # The warpgroups of one workgroup unpack at the same time.
_POWER = 0.0038  # Further cycles for each byte from the cache, which takes power and so lowers the clock.
_CACHE_BYTES_PER_CYCLE = 76.0  # Per unit.
_MEMORY_LATENCY = 1400.0
_OVERLAP = 5.0
_START_LATENCY = 5900.0
_TILE_LATENCY = 250.0
_RESULT_CYCLES = 0.022  # For each byte that goes by the copy engine.
_DIRECT_CYCLES = 0.85  # For each store by a lane.
_INPUT_CYCLES = 0.07  # For each byte that the results load.
_WORK_CYCLES = 0.0094  # For each instruction on each result.
_MEMORY = 1.1
_LANE_COPY_CYCLES = 40.0  # For each load by all the producers' lanes, and again if they store it too.
_NARROW_PANELS = 0.025  # The slowdown for each halving of a panel's width.
_LAST_ROUND = 0.25  # What a grid of unknown size is taken to leave idle.
_TIE = 0.005  # Breaks ties for short steps, which start sooner.


def estimate_matmul(problem: Problem, plan: Plan, hardware: Hardware, needs: Needs) -> Estimate:
    """Of a plan with its transfers and schedule."""
    tiles, steps = plan.workgroups(problem), steps_of(problem, plan.tile(ROWS), plan.tile(STREAM))
    per_unit = tiles / hardware.units
    resident = min(plan.resident(hardware), math.ceil(per_unit))
    shared_cycles = needs.shared_read / hardware.shared_bytes_per_cycle
    by_lanes, results, halvings = 0.0, _TILE_LATENCY, 0.0
    for role, transfer in zip(problem.roles, plan.transfers, strict=True):
        elements, size = math.prod(map(plan.tile, role.tile.dims)), role.tile.element_bytes
        if transfer.shared is not None and transfer.is_bulk:
            halvings += math.log2(128 / (transfer.shared.pitch * size))
        if role.kind != "result":
            is_stored_too = transfer.is_staged and not COPY_PATHS[transfer.path].is_async
            by_lanes += lane_accesses(role, transfer, plan) * (1 + is_stored_too)
        elif transfer.is_bulk:
            results += elements * size * _RESULT_CYCLES
        else:
            results += elements / min(2, role.tile.run if role.tile.minor else 1) * _DIRECT_CYCLES
    sums = plan.tile(ROWS) * plan.tile(problem.columns[0])
    results += sums * (problem.result_work * _WORK_CYCLES + problem.result_input_bytes * _INPUT_CYCLES)

    # A warpgroup that unpacks its lhs does so between its products.
    unpacking = (needs.mma + needs.alu * _UNPACKING) * bool(problem.packed_operands)
    unpacking *= _IN_STEP if plan.subgroups > hardware.simds else 1
    limits = {
        "matrix cores": resident * plan.subgroups // hardware.simds * needs.mma * _MATRIX
        + needs.streamed * _POWER * min(1, per_unit),
        "shared memory": resident * plan.subgroups * shared_cycles,
        "vector arithmetic": resident * plan.subgroups // hardware.simds * needs.alu * _VECTOR,
        "cache bandwidth": resident
        * (needs.streamed / _CACHE_BYTES_PER_CYCLE + by_lanes * _LANE_COPY_CYCLES),
        # One copy of a buffer is being multiplied, and the others are on their way.
        "latency": max(_MEMORY_LATENCY / max(1, plan.buffers - 1) * (steps > plan.buffers), unpacking),
    }
    matrix, shared, *others = limits.values()
    step = blend(max(matrix, shared), *others, overlap=_OVERLAP)
    is_guessed = problem.batch_is_dynamic or any(extent.size is None for _, extent in problem.extents)
    rounds = max(1, per_unit / resident + _LAST_ROUND) if is_guessed else math.ceil(per_unit / resident)
    busy = rounds * (steps * step + results * resident) * (1 + _NARROW_PANELS * halvings)
    memory = _MEMORY * problem.matmul_bytes / hardware.memory_gb_per_s * hardware.clock_ghz
    total = (_START_LATENCY + blend(busy, memory, overlap=_OVERLAP)) * (1 + _TIE * plan.tile(STREAM) / 64)
    return Estimate(
        microseconds=total / hardware.clock_ghz / 1000,
        mma_cycles=needs.mma,
        alu_cycles=needs.alu * hardware.alu_cycles,
        shared_cycles=shared_cycles,
        registers=needs.registers(plan),
        shared_bytes=needs.shared_bytes(plan),
        subgroups_per_simd=plan.subgroups_per_simd,
        workgroups=tiles,
        fill=min(1, per_unit / resident / rounds),
        bottleneck="global memory" if memory > busy else max(limits, key=limits.__getitem__),
    )
