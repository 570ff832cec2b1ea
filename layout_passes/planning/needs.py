"""Counts what one subgroup holds and does in one step of a plan. Registers and cycles are estimates."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from layout_passes.dialect.hardware import Hardware, bits_of
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.planning.bank_conflicts import MOST_PADDING
from layout_passes.planning.global_reads import copy_kind, global_layout
from layout_passes.planning.plan import Plan, round_up
from layout_passes.planning.problem import ROWS, STREAM, Problem, Product, Tile

__all__ = ["BUFFER_ALIGNMENT", "Needs", "needs_of"]

BUFFER_ALIGNMENT = 256  # Of each buffer in shared memory, in bytes.
_ALU_PER_SCORE = 3.5  # Maximum, scale, sum and half a conversion.
_ALU_PER_STEP = 40.0  # The loop, its waits and the checks on the maximum.
_BASE_REGISTERS = 18  # Counters, row statistics and pointers.
_BAND_REGISTERS = 10  # Indices for the tiles on a band's edge.
_SWIZZLED_ADDRESSES = 5  # XOR keeps a tile's accesses from sharing one address register.


@dataclass
class Needs:
    """Registers are a lane's; `mma` is in cycles, `alu` in instructions, and the rest in bytes."""

    held: float = _BASE_REGISTERS  # Across the loop.
    passing: float = 0  # Scores and operand fragments, within a step.
    fetched: float = 0  # Tiles on their way from global to shared memory.
    largest_fetch: float = 0  # With nothing fetched ahead, they go one at a time.
    mma: float = 0
    alu: float = _ALU_PER_STEP
    shared_read: float = 0
    streamed: int = 0  # By the whole workgroup, as are the next two.
    streamed_room: int = 0
    resident_room: int = 0
    result_room: int = 0
    asynchronous: bool = True

    def registers(self, buffers: int) -> int:
        if buffers:
            return math.ceil(self.held + self.passing + self.fetched)
        return math.ceil(self.held + max(self.passing, self.largest_fetch))

    def shared_bytes(self, buffers: int) -> int:
        return max(self.result_room, self.resident_room + self.streamed_room * max(1, buffers))


def needs_of(problem: Problem, plan: Plan, hardware: Hardware) -> Needs:
    """They hold for any `buffers`."""
    needs, tiles = Needs(), dict(plan.tiles)
    fragments = [
        _add_product(needs, problem, index, plan, hardware) for index in range(len(problem.products))
    ]
    needs.passing += max(fragments)
    needs.held += _BAND_REGISTERS * (problem.density < 1)
    if problem.mask_bytes:
        scores = tiles[ROWS] * tiles[STREAM] / plan.row_subgroups / hardware.subgroup_size
        needs.alu += scores * 3
        needs.passing += scores * max(0.5, problem.mask_bytes / 4) + 8
        needs.streamed += tiles[ROWS] * tiles[STREAM] * problem.mask_bytes
    if plan.stage_results:
        needs.result_room = sum(
            _room(tile, (tiles[ROWS], tiles[tile.dims[1]]), plan) for tile in problem.results
        )
    return needs


@functools.cache
def _facts(intrinsic: Intrinsic, hardware: Hardware) -> tuple[int, float, int]:
    """An instruction's volume, the cycles it occupies a matrix core, and how many lanes hold each input."""
    volume, bits = intrinsic.m * intrinsic.n * intrinsic.k, bits_of(intrinsic.lhs_type)
    lane_bytes = intrinsic.m * intrinsic.k * bits / 8 / hardware.subgroup_size
    rate = dict(hardware.flops_per_cycle)[bits] * (
        min(1, lane_bytes / hardware.full_rate_bytes) if bits < 32 else 1
    )
    return volume, 2 * volume / rate, hardware.subgroup_size // intrinsic.layout(0).lane_count


def _room(tile: Tile, shape: tuple[int, int], plan: Plan) -> int:
    padding = max(shape) * MOST_PADDING if plan.padded else 0
    return round_up(shape[0] * shape[1] * tile.element_bytes + padding, BUFFER_ALIGNMENT)


@functools.lru_cache(maxsize=4096)
def _copy(
    tile: Tile, shape: tuple[int, int], transposes: bool, subgroups: int, hardware: Hardware
) -> tuple[float, float, float]:
    """To copy a tile to shared memory: a lane's instructions, address registers and data registers."""
    size = tile.element_bytes
    writer = global_layout(
        shape, tile.minor, tile.run, size, subgroups, hardware.subgroup_size, 4 if transposes else 1
    )
    width = writer.element_tile[tile.minor]
    loads, words = writer.register_count / width, max(1, width * size / 4)
    kind = (
        copy_kind(writer, shape, size, tile.minor, hardware)
        if tile.is_copy and not transposes
        else "registers"
    )
    addresses = 3 + (0 if writer.shape == shape else min(loads, 6)) + _SWIZZLED_ADDRESSES * transposes
    addresses += {"registers": loads / 2, "direct-to-lds": loads, "cp.async": 0}[kind]
    data = loads * words * (1 if tile.is_copy else 2) if kind == "registers" else 0
    return loads * (3 + words * transposes), addresses, data


def _stream(needs: Needs, tile: Tile, shape: tuple[int, int], k: int, plan: Plan, hardware: Hardware) -> None:
    """Accounts for a tile that is fetched at every step. `k` is the dimension that its product reduces."""
    needs.streamed += shape[0] * shape[1] * tile.element_bytes
    if plan.promote:
        transposes = (
            bool(plan.steps) and tile.minor != k and not (hardware.matrix_read and tile.element_bytes == 2)
        )
        instructions, addresses, data = _copy(tile, shape, transposes, plan.subgroups, hardware)
        needs.streamed_room += _room(tile, shape, plan)
        needs.alu += instructions
        needs.held += addresses + (0 if plan.padded or transposes else _SWIZZLED_ADDRESSES)
        needs.fetched += data
        needs.largest_fetch = max(needs.largest_fetch, data)
        needs.asynchronous &= not data


def _multiply(
    needs: Needs, product: Product, index: int, sizes: tuple[int, int, int], plan: Plan, hardware: Hardware
) -> tuple[float, float, float, float]:
    """Adds a product's arithmetic. Returns the registers of its operands, its result and fragments in use."""
    (rows, produced, depth), lanes, size = sizes, hardware.subgroup_size, product.other.element_bytes
    if grid := plan.lanes:
        along, across = (grid.inner, grid.stream) if product.gives_scores else (grid.stream, grid.inner)
        own, other = rows / grid.rows * depth / along, depth / along * produced / across
        results = rows / grid.rows * produced / across
        needs.alu += results * (depth / along + 3 * math.log2(along)) + (own + other) * (size < 4)
        other *= size / 4
        if product.accumulator.startswith("i"):
            # LLVM regroups a sum of integers, and so loads all of a step's operands before it adds any.
            return own, other, results, 20 + own + other * 4 / size
        return own, other, results, 20 + (min(other, 48) if plan.promote else other * len(plan.tiles) / 2)
    volume, cycles, copies = _facts(plan.steps[index].intrinsic, hardware)
    count = rows * produced * depth / volume
    own, other = (extent * depth * size * copies / 4 / lanes for extent in (rows, produced))
    needs.mma += count * cycles
    needs.alu += count + (own * 1.5 if product.own is None and copies > 1 else 0)
    return own, other, rows * produced / lanes, 16 * copies + (0 if plan.promote else other)


def _add_product(needs: Needs, problem: Problem, index: int, plan: Plan, hardware: Hardware) -> float:
    product, tiles, word = problem.products[index], dict(plan.tiles), 4 * hardware.subgroup_size
    depth, width = tiles[product.reduced], tiles[product.produced]
    sizes = tiles[ROWS] // plan.row_subgroups, width // plan.column_subgroups, depth
    own, other, results, fragments = _multiply(needs, product, index, sizes, plan, hardware)
    from_shared = other if plan.promote else 0
    _stream(needs, product.other, (depth, width), 0, plan, hardware)
    if product.own is None:
        needs.held += results
        # LLVM packs all the weights before it frees the scores; ptxas does so as it goes.
        fragments += own / 2 if hardware.dialect == "rocdl" and plan.steps else 0
    elif product.gives_scores:
        needs.passing += results
        needs.alu += results * (_ALU_PER_SCORE + hardware.exp_cycles / hardware.alu_cycles)
        needs.resident_room += (
            _room(product.own, (tiles[ROWS], depth), plan) if plan.promotes_own(product) else 0
        )
        stays_shared = plan.residence == "shared"
        needs.held += (0 if plan.padded else _SWIZZLED_ADDRESSES) if stays_shared else own
        from_shared += own * stays_shared
    else:
        needs.held += results
        fragments += min(own, 32) if plan.promote else own
        from_shared += own * plan.promote
        _stream(needs, product.own, (tiles[ROWS], depth), 1, plan, hardware)
    needs.shared_read += from_shared * word
    needs.alu += max(other, from_shared) / 4
    return fragments
