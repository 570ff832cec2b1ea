"""The cost model for attention with producers and consumers. All of it is an estimate.

A SIMD has one subgroup of each warpgroup of consumers, so a step takes as long as the busiest of: the matrix
core for all of them, the vector unit for all of them, and one subgroup's own chain of waits. The constants
were fitted to H200 times of the headline workloads, of backward passes, and of shapes that no benchmark has.
"""

from __future__ import annotations

import math

from layout_passes.dialect.hardware import Hardware
from layout_passes.isa import COPY_PATHS
from layout_passes.planning.cost import Estimate, blend, growth_of, steps_of
from layout_passes.planning.needs import Needs
from layout_passes.planning.plan import Plan, roles_and_transfers
from layout_passes.planning.problem import ROWS, STREAM, Problem
from layout_passes.planning.role_transfers import has_direct_mask, lane_accesses

__all__ = ["estimate_with_roles"]

_MATRIX = 1.0  # Over the rate at the record's clock, which the card does not hold under this load.
_VECTOR = 1.5  # Cycles for each vector instruction that `Needs` counts.
_PRODUCT_LATENCY = 30.0  # For which the matrix core is idle as a product starts.
_OVERLAP = 3.3
_STEP_LATENCY = 380.0
_HIDDEN_BY_PIPELINE = 0.47  # Of a subgroup's own products, behind its own arithmetic.
_IN_STEP = 0.25  # Of the arithmetic of warpgroups that take no turns, which then holds up the matrix core.
_TILE_LATENCY = 53.0  # From one tile's last step to the next one's first.
_RESULT_CYCLES = 0.049  # For each byte of a tile's results.
_START_LATENCY = 8600.0
_CACHE_BYTES_PER_CYCLE = 46.0  # Per unit.
_MEMORY = 0.74
_DIRECT_STORES = 2.0  # Times as long as bulk ones.
_DIRECT_MASK = 28.0  # Cycles for each score of a lane, if the consumers load its mask themselves.
_LANE_COPY_CYCLES = 40.0  # For each load by all the producers' lanes, and again if they store it too.
_SECTOR_BYTES = 32
_SPLIT_SECTOR_CYCLES = 0.049  # For each byte of a bulk copy whose rows start within sectors.
_LAST_ROUND = 0.13
_TIE = 0.001  # Breaks ties for wide panels, and for buffers that leave room for others.


def estimate_with_roles(problem: Problem, plan: Plan, hardware: Hardware, needs: Needs) -> Estimate:
    """Of a plan with its transfers and schedule."""
    growth = growth_of(problem, hardware, plan)
    tiles, rows, stream = growth * plan.workgroups(problem), plan.tile(ROWS), plan.tile(STREAM)
    steps, per_unit = steps_of(problem, rows, stream), tiles / hardware.units
    resident = min(plan.resident(hardware), math.ceil(per_unit))
    groups = plan.subgroups // hardware.simds * resident
    sizes = {"streams": 0.0, "stays": 0.0, "result": 0.0}
    by_lanes, split, is_mask_direct = 0.0, 0.0, has_direct_mask(problem, plan)
    for role, transfer in roles_and_transfers(problem, plan):
        size = math.prod(map(plan.tile, role.tile.dims)) * role.tile.element_bytes
        sizes[role.kind] += size * (_DIRECT_STORES if role.kind == "result" and not transfer.is_bulk else 1)
        if role.kind == "streams" and (loads := lane_accesses(role, transfer, plan)):
            by_lanes += loads * (1 if COPY_PATHS[transfer.path].is_async else 2)
        row_bytes = problem.extent(role.tile.dims[role.tile.minor]).typical * role.tile.element_bytes
        split += size * (role.kind == "streams" and transfer.is_bulk and row_bytes % _SECTOR_BYTES != 0)

    matrix, vector = needs.mma * _MATRIX, needs.alu * _VECTOR
    waits = (
        _STEP_LATENCY
        + _DIRECT_MASK * is_mask_direct * rows * stream / plan.subgroups / hardware.subgroup_size
    )
    shared_cycles = needs.shared_read / hardware.shared_bytes_per_cycle
    in_step = _IN_STEP * vector * (not plan.pipelined)
    limits = {
        "matrix cores": groups * (matrix + in_step + _PRODUCT_LATENCY * len(problem.products)),
        "vector arithmetic": groups * vector,
        "shared memory": resident * plan.subgroups * shared_cycles,
        "cache bandwidth": resident
        * (
            needs.streamed / _CACHE_BYTES_PER_CYCLE
            + by_lanes * _LANE_COPY_CYCLES
            + split * _SPLIT_SECTOR_CYCLES
        ),
        "latency": matrix * (1 - _HIDDEN_BY_PIPELINE * plan.pipelined) + vector + waits,
    }
    arithmetic = max(limits["matrix cores"], limits["shared memory"])
    step = blend(
        arithmetic,
        limits["vector arithmetic"],
        limits["cache bandwidth"],
        limits["latency"],
        overlap=_OVERLAP,
    )
    tile = steps * step + _TILE_LATENCY + sizes["result"] * _RESULT_CYCLES
    is_guessed = problem.batch_is_dynamic or problem.extent(ROWS).size is None
    rounds = max(1, per_unit / resident + 0.5) if is_guessed else math.ceil(per_unit / resident)
    row_tiles = math.ceil(problem.extent(ROWS).typical / rows)
    if problem.density < 1 and row_tiles > 1:
        # Long and short tiles even the rounds out, but no workgroup is done before the longest tile is.
        rounds = max(min(1 / problem.density, 2), per_unit / resident + _LAST_ROUND)
    streams = min(math.ceil(problem.extent(STREAM).typical / stream) * problem.repeats, steps * row_tiles)
    masks = rows * stream * problem.mask_bytes
    streams *= growth
    traffic = problem.batch * streams * (needs.streamed - masks) + tiles * (sizes["stays"] + sizes["result"])
    memory = _MEMORY * traffic / hardware.memory_gb_per_s * hardware.clock_ghz
    total = _START_LATENCY + blend(rounds * tile, memory, overlap=_OVERLAP)
    total *= 1 + _TIE * (abs(plan.buffers - 2) + (not plan.padded))
    return Estimate(
        microseconds=total / growth / hardware.clock_ghz / 1000,
        mma_cycles=needs.mma,
        alu_cycles=needs.alu * hardware.alu_cycles,
        shared_cycles=shared_cycles,
        registers=needs.registers(plan),
        shared_bytes=needs.shared_bytes(plan),
        subgroups_per_simd=plan.subgroups_per_simd,
        workgroups=tiles // growth,
        fill=min(1, per_unit / resident / rounds),
        bottleneck="global memory" if memory > rounds * tile else max(limits, key=limits.__getitem__),
    )
