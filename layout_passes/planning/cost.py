"""The cost model: what a plan needs of a GPU, and how long it is likely to take. All of it is an estimate."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from layout_passes.dialect.hardware import Hardware, bits_of
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.planning.bank_conflicts import MOST_PADDING
from layout_passes.planning.global_reads import global_layout
from layout_passes.planning.plan import Plan, round_up
from layout_passes.planning.problem import ROWS, STREAM, Problem, Product, Tile

__all__ = ["Estimate", "estimate"]

_MEMORY_LATENCY = 700  # Cycles.
_BARRIER_LATENCY = 40
_STEP_LATENCY = 150  # The dependent chain from the last score to the first weight.
_CACHE_BYTES_PER_CYCLE = 40  # Per unit.
_ALU_PER_SCORE = 3.5  # Maximum, scale, sum and half a conversion.
_OVERLAP = 2.5  # How well units work side by side: 1 adds their times, and infinity takes the longest.
_ALIGNMENT = 256  # Of each buffer in shared memory, in bytes.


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


@dataclass
class _Needs:
    """What one subgroup holds and does in one step."""

    held: float = 0  # Registers that live across the loop.
    passing: float = 0  # Registers for the scores of one step.
    fetched: float = 0  # Registers that carry tiles from global to shared memory.
    addresses: float = 0
    mma: float = 0
    alu: float = 0
    shared_read: float = 0  # Bytes.
    streamed: int = 0  # Bytes per workgroup, as are the next two.
    streamed_room: int = 0
    resident_room: int = 0
    asynchronous: bool = True


@functools.cache
def mma_cycles(intrinsic: Intrinsic, hardware: Hardware) -> float:
    """How long one instruction occupies a matrix core."""
    bits = bits_of(intrinsic.lhs_type)
    lane_bytes = intrinsic.m * intrinsic.k * bits / 8 / hardware.subgroup_size
    full = hardware.full_rate_bytes * (
        2 if intrinsic.lhs_type[:2] == "f8" and hardware.full_rate_bytes > 8 else 1
    )
    rate = hardware.f16_flops_per_cycle * (1 if bits > 8 or hardware.arch == "gfx1100" else 2)
    rate = 64 if bits == 32 else rate * min(1, lane_bytes / full)
    return 2 * intrinsic.m * intrinsic.n * intrinsic.k / rate


@functools.cache
def _geometry(intrinsic: Intrinsic, subgroup_size: int) -> tuple[int, int]:
    """The volume of an instruction, and how many lanes hold each element of an operand."""
    return intrinsic.m * intrinsic.n * intrinsic.k, subgroup_size // intrinsic.layout(0).lane_count


def _room(tile: Tile, shape: tuple[int, int], plan: Plan) -> int:
    padding = max(shape) * MOST_PADDING if plan.padded else 0
    return round_up(shape[0] * shape[1] * tile.element_bytes + padding, _ALIGNMENT)


def _stream(
    needs: _Needs, tile: Tile, shape: tuple[int, int], k: int, plan: Plan, hardware: Hardware
) -> None:
    """Accounts for a tile that is fetched at every step. `k` is the dimension that its product reduces."""
    size, lanes = tile.element_bytes, hardware.subgroup_size
    needs.streamed += shape[0] * shape[1] * size
    if not plan.promote:
        return
    needs.streamed_room += _room(tile, shape, plan)
    transposes = bool(plan.steps) and tile.minor != k and not (hardware.matrix_read and size == 2)
    writer = global_layout(shape, tile.minor, tile.run, size, plan.subgroups, lanes, 4 if transposes else 1)
    width, elements = writer.element_tile[tile.minor], writer.register_count
    loads = elements / width
    needs.alu += loads * 3 + (elements * size / 4 if transposes else 0)
    needs.addresses += (
        2 + (0 if writer.shape == shape else min(loads, 8)) + (6 if transposes or not plan.padded else 0)
    )
    direct = (
        hardware.async_copy == "direct-to-lds"
        and width * size == 16
        and shape[tile.minor] == width * writer.thread_tile[tile.minor]
        and writer.shape == shape
    )
    if (
        tile.is_copy
        and not transposes
        and (direct or (hardware.async_copy == "cp.async" and width * size >= 4))
    ):
        needs.addresses += loads if direct else 0
        return
    needs.asynchronous = False
    needs.fetched += loads * max(1, width * size / 4) * (1 if tile.is_copy else 2)
    needs.addresses += loads / 2


def _add_product(needs: _Needs, product: Product, index: int, plan: Plan, hardware: Hardware) -> None:
    tiles, lanes, size = dict(plan.tiles), hardware.subgroup_size, product.other.element_bytes
    rows, produced = tiles[ROWS] // plan.row_subgroups, tiles[product.produced] // plan.column_subgroups
    depth = tiles[product.reduced]
    if plan.lanes:
        grid = plan.lanes
        inner, outer = (grid.inner, grid.stream) if product.gives_scores else (grid.stream, grid.inner)
        own, other = rows / grid.rows * depth / inner, depth / inner * produced / outer
        results = rows / grid.rows * produced / outer
        needs.alu += results * (depth / inner + 3 * math.log2(inner)) + (own + other) * (size < 4)
        own_registers, other_registers = own, other * size / 4
        needs.passing += other_registers if not plan.promote else min(other_registers, 48)
    else:
        intrinsic = plan.steps[index].intrinsic
        volume, copies = _geometry(intrinsic, lanes)
        needs.mma += rows * produced * depth / volume * mma_cycles(intrinsic, hardware)
        needs.alu += rows * produced * depth / volume * (1 if hardware.mma_blocks_alu else 1.5)
        results = rows * produced / lanes
        own_registers, other_registers = (n * depth * size * copies / 4 / lanes for n in (rows, produced))
        needs.passing += 0 if plan.promote else other_registers
        needs.alu += own_registers * 1.5 if product.own is None and copies > 1 else 0
    needs.shared_read += other_registers * 4 * lanes if plan.promote else 0
    needs.alu += other_registers / 4
    _stream(needs, product.other, (depth, tiles[product.produced]), 0, plan, hardware)
    if product.gives_scores:
        assert product.own is not None
        needs.passing += results
        needs.alu += results * (_ALU_PER_SCORE + hardware.exp_cycles / hardware.alu_cycles)
        needs.resident_room += (
            _room(product.own, (tiles[ROWS], depth), plan) if plan.promotes_own(product) else 0
        )
        if plan.residence == "shared":
            needs.shared_read += own_registers * 4 * lanes
            needs.alu += own_registers / 4
            needs.addresses += 0 if plan.padded else 6
        else:
            needs.held += own_registers
        return
    needs.held += results
    if product.own is not None:
        needs.shared_read += own_registers * 4 * lanes if plan.promote else 0
        needs.passing += min(own_registers, 32) if plan.promote else own_registers
        _stream(needs, product.own, (tiles[ROWS], depth), 1, plan, hardware)
    elif not plan.lanes:
        # The weights are packed while the scores are still there.
        needs.passing += own_registers * (0.5 if hardware.matrix_op != "mma.sync" else 0)


def _needs(problem: Problem, plan: Plan, hardware: Hardware) -> _Needs:
    needs = _Needs()
    for index, product in enumerate(problem.products):
        _add_product(needs, product, index, plan, hardware)
    tiles = dict(plan.tiles)
    per_lane = tiles[ROWS] / plan.row_subgroups / hardware.subgroup_size
    if problem.softmax:
        needs.alu += per_lane * tiles[problem.columns[0]] + 30
    if problem.mask_bytes:
        scores = per_lane * tiles[STREAM]
        needs.alu += scores * 3
        needs.passing += scores * max(0.5, problem.mask_bytes / 4) + 8
        needs.streamed += tiles[ROWS] * tiles[STREAM] * problem.mask_bytes
    return needs


def _blend(*times: float) -> float:
    return float(sum(time**_OVERLAP for time in times) ** (1 / _OVERLAP))


def footprint(problem: Problem, plan: Plan, hardware: Hardware) -> tuple[int, int]:
    """Registers per lane and bytes of shared memory."""
    return _footprint(problem, plan, hardware, _needs(problem, plan, hardware))


def _footprint(problem: Problem, plan: Plan, hardware: Hardware, needs: _Needs) -> tuple[int, int]:
    live = needs.passing + needs.fetched if plan.buffers else max(needs.passing, needs.fetched)
    operands = 32 if hardware.arch == "gfx1100" else 20
    registers = math.ceil(needs.held + live + needs.addresses + operands + 10)
    shared = needs.resident_room + needs.streamed_room * max(1, plan.buffers)
    if plan.stage_results:
        staged = (_room(tile, (plan.tile(ROWS), plan.tile(tile.dims[1])), plan) for tile in problem.results)
        shared = max(shared, sum(staged))
    return registers, shared


def estimate(problem: Problem, plan: Plan, hardware: Hardware) -> Estimate:
    needs = _needs(problem, plan, hardware)
    registers, shared = _footprint(problem, plan, hardware, needs)
    by_registers = hardware.subgroups_per_simd(registers) * hardware.simds // plan.subgroups
    by_memory = hardware.shared_bytes_per_unit // max(1, shared + hardware.shared_bytes_reserved)
    slots = max(1, min(by_registers, by_memory, 32))
    workgroups = plan.workgroups(problem)
    whole = math.ceil(problem.extent(STREAM).typical / plan.tile(STREAM))
    edge = (plan.tile(ROWS) / plan.tile(STREAM) + 1) / 2 if problem.density < 1 else 0
    steps = problem.repeats * min(whole, max(1, whole * problem.density + edge))

    alu = needs.alu * hardware.alu_cycles
    written = needs.streamed / plan.subgroups * (1 if needs.asynchronous else 2) if plan.promote else 0
    shared_cycles = (needs.shared_read + written) / hardware.shared_bytes_per_cycle
    barriers = 0 if not plan.promote else 1 if plan.buffers > 1 else 2
    alone = (
        needs.mma + alu + shared_cycles / 2 + barriers * _BARRIER_LATENCY + _STEP_LATENCY * problem.is_chain
    )
    hidden = alone * (0.5 if plan.buffers == 1 and needs.asynchronous else 1) if plan.buffers else 0
    alone += max(0, _MEMORY_LATENCY * (1 if plan.promote else len(problem.products)) - hidden)
    once = sum(plan.tile(ROWS) * plan.tile(t.dims[1]) * t.element_bytes for t in problem.results)
    once += sum(plan.tile(ROWS) * plan.tile(name) * 2 for name in problem.heads)
    scattered = 2 if hardware.matrix_read == "ldmatrix" and plan.residence == "direct" else 1

    def limits(resident: int) -> dict[str, float]:
        per_simd = math.ceil(resident * plan.subgroups / hardware.simds)
        return {
            "matrix cores": per_simd * (needs.mma + (alu if hardware.mma_blocks_alu else 0)),
            "vector arithmetic": per_simd * alu,
            "shared memory": resident * plan.subgroups * shared_cycles,
            "cache bandwidth": resident * needs.streamed / _CACHE_BYTES_PER_CYCLE,
            "latency": alone,
        }

    def cycles(resident: int) -> float:
        """Of `resident` workgroups that share a unit, from start to end."""
        ends = 2 * _MEMORY_LATENCY + once * scattered / _CACHE_BYTES_PER_CYCLE
        parts = limits(resident)
        parts = {name: time * steps for name, time in parts.items()}
        parts["latency"] += ends
        parts["cache bandwidth"] += resident * once * scattered / _CACHE_BYTES_PER_CYCLE
        return _blend(*parts.values())

    per_unit = math.ceil(workgroups / hardware.units)
    rounds, rest = divmod(per_unit, slots)
    total = rounds * cycles(slots) + (cycles(rest) if rest else 0)
    if problem.density < 1 and per_unit > slots:
        # Workgroups of unequal length even out the last round.
        total = cycles(slots) * (workgroups / hardware.units / slots + 0.15)
    traffic = problem.batch * steps * needs.streamed + workgroups * once
    memory = traffic / hardware.memory_gb_per_s * hardware.clock_ghz
    parts = {name: time for name, time in limits(min(slots, per_unit)).items()}
    return Estimate(
        microseconds=_blend(total, memory) / hardware.clock_ghz / 1000,
        mma_cycles=needs.mma,
        alu_cycles=alu,
        shared_cycles=shared_cycles,
        registers=registers,
        shared_bytes=shared,
        subgroups_per_simd=max(1, slots * plan.subgroups // hardware.simds),
        workgroups=workgroups,
        fill=workgroups / (math.ceil(per_unit / slots) * slots * hardware.units),
        bottleneck="global memory" if memory > total else max(parts, key=parts.__getitem__),
    )
