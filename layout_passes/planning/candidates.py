"""Enumerates the plans worth costing for a problem."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from layout_passes.dialect.hardware import Hardware, bits_of
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.isa import COPY_PATHS, family_of
from layout_passes.isa.traffic import VECTOR_BYTES
from layout_passes.planning.limits import MOST_COPIES
from layout_passes.planning.needs import Needs
from layout_passes.planning.plan import Lanes, Plan, Residence, Step, room_of, round_up
from layout_passes.planning.problem import ROWS, STREAM, Extent, Problem, Product

__all__ = ["buffer_counts", "intrinsics_for", "mma_tilings", "pipelines", "plain_tilings", "residences"]

# More rows save little traffic, and waste more of a band's edge.
_MOST_ROWS = 256
_FEWEST_PIPELINED_STEPS = 4  # In a shorter loop, most of the work would be in the prologue and the epilogue.
_FEWEST_STAGGERED_STEPS = 10  # Their prologue fills up to four buffers.
_SOFTMAX_SHARE = 0.9  # Of the matrix cycles: the most that fits behind them.
_AREA_RANGE = 16  # From the largest matmul tile that fills the GPU to the smallest that is tried.


def intrinsics_for(product: Product, hardware: Hardware) -> list[Intrinsic]:
    if product.is_scaled:
        return list(hardware.scaled_intrinsics)
    return [i for i in hardware.intrinsics if (i.lhs_type, i.acc_type) == (product.type, product.accumulator)]


def whole_size(extent: Extent) -> int:
    """The size of a dimension that one tile must cover."""
    size = extent.size or extent.largest
    assert size is not None
    return size


def is_transposed(intrinsic: Intrinsic) -> bool:
    """Whether lanes keep their rows from the result to the rhs, as on AMD, and not to the lhs."""
    result, rhs = intrinsic.layout(2), intrinsic.layout(1)
    return (result.thread_tile[1], result.thread_strides[1]) == (rhs.thread_tile[1], rhs.thread_strides[1])


def k_step(step: Step) -> int:
    """The least K that fills whole instructions and whole runs."""
    return max(step.intrinsic.k, step.k_run * step.intrinsic.layout(0).thread_tile[1])


def _step(product: Product, intrinsic: Intrinsic, depth: int | None, hardware: Hardware) -> Step:
    operand, transposed = intrinsic.layout(0), is_transposed(intrinsic)
    run, lanes = operand.element_tile[1], operand.thread_tile[1]
    if product.own is None:
        # Take K in the order in which the product before leaves it, so that nothing moves between lanes.
        result = intrinsic.layout(2)
        along = 0 if transposed else 1
        run = result.element_tile[along] if result.thread_tile[along] == lanes else run
    elif not hardware.keeps_short_runs:
        while run * product.other.wide.element_bytes < VECTOR_BYTES and (depth or 0) % (2 * run * lanes) == 0:
            run *= 2
    return Step(intrinsic, transposed, run)


def _padding(extent: Extent, tile: int) -> float:
    return round_up(extent.typical, tile) / extent.typical if extent.size else 1.0


def worth_trying(extent: Extent, sizes: Sequence[int], usual: Sequence[int]) -> list[int]:
    """The `usual` sizes that do not overshoot, and other sizes only where they pad less than those near."""
    covering = min((size for size in sizes if size >= extent.typical), default=max(sizes))
    kept = [size for size in sizes if size in usual and size < covering]
    for size in sizes:
        rivals = [other for other in (*kept, covering) if size * 0.6 <= other <= size * 1.7]
        pads_less = all(_padding(extent, size) < _padding(extent, other) - 0.02 for other in rivals)
        if size not in kept and (size == covering or (size < covering and pads_less)):
            kept.append(size)
    return sorted(kept)


def mma_tilings(
    problem: Problem, hardware: Hardware, forced: Intrinsic | None = None, overshoot: bool = False
) -> Iterator[Plan]:
    """Intrinsics, tile sizes and subgroup grids. Products with one role share an intrinsic.

    With `overshoot`, a chain may have subgroups past its last row. They only share the copying of tiles,
    which takes too many registers for one subgroup if the head is wide.
    """
    roles = list(dict.fromkeys((p.gives_scores, p.type) for p in problem.products))
    examples = [next(p for p in problem.products if (p.gives_scores, p.type) == role) for role in roles]
    choices = [
        [i for i in intrinsics_for(p, hardware) if forced in (None, i) and not i.is_async] for p in examples
    ]
    for chosen in itertools.product(*choices):
        if len({(intrinsic.m, intrinsic.n) for intrinsic in chosen}) > 1:
            continue
        by_role, tiles, steps = dict(zip(roles, chosen, strict=True)), {}, []
        for product in problem.products:
            intrinsic = by_role[product.gives_scores, product.type]
            extent = problem.extent(product.reduced)
            depth = round_up(whole_size(extent), intrinsic.k) if product.gives_scores else None
            if depth is not None:
                tiles[product.reduced] = depth
            elif extent.size is not None and extent.size < 64:
                depth = round_up(extent.size, intrinsic.k)
            steps.append(_step(product, intrinsic, depth, hardware))
        if problem.is_chain:
            yield from _chain_tilings(problem, tuple(steps), tiles, hardware, overshoot)
        else:
            yield from _matmul_tilings(problem, tuple(steps), hardware)


def _chain_tilings(
    problem: Problem, steps: tuple[Step, ...], heads: dict[str, int], hardware: Hardware, overshoot: bool
) -> Iterator[Plan]:
    # Subgroups split the rows only, so that a row's softmax stays within one of them.
    unit, side = steps[0].rows, steps[0].produced
    pairs = zip(problem.products, steps, strict=True)
    stream_unit = math.lcm(side, *(k_step(step) for product, step in pairs if not product.gives_scores))
    streams = worth_trying(problem.extent(STREAM), range(stream_unit, 129, stream_unit), (16, 32, 64, 128))
    widths = {name: round_up(problem.extent(name).typical, side) for name in problem.columns}
    summed = [product.produced for product in problem.products if not product.gives_scores]

    def sum_registers(columns: dict[str, int], rows: int) -> float:
        return sum(columns[name] for name in summed) * rows / hardware.subgroup_size

    # Each further part of the columns computes the scores again, so it is only for sums that crowd a lane.
    for parts in (1, 2, 4, 8):
        if parts > 1 and sum_registers(widths, unit) / (parts // 2) < 0.35 * hardware.max_registers:
            break
        columns = {name: round_up(-(-width // parts), side) for name, width in widths.items()}
        for repeat in (1, 2, 4) if unit == 16 else (1, 2):
            if sum_registers(columns, unit * repeat) > 0.7 * hardware.max_registers:
                break
            sizes = [unit * repeat * count for count in range(1, 9)]
            usual = [sizes[0], sizes[1], sizes[3], sizes[7]]
            for rows in usual if overshoot else worth_trying(problem.extent(ROWS), sizes, usual):
                if rows > _MOST_ROWS or (repeat > 1 and unit * repeat >= 2 * problem.extent(ROWS).typical):
                    continue
                for stream in streams:
                    tiles = {ROWS: rows, STREAM: stream, **heads, **columns}
                    yield Plan(tuple(tiles.items()), rows // (unit * repeat), steps=steps)


def _matmul_tilings(problem: Problem, steps: tuple[Step, ...], hardware: Hardware) -> Iterator[Plan]:
    def splits(name: str, unit: int) -> list[tuple[int, int]]:
        sizes = [size for size in (8, 16, 32, 48, 64, 96, 128, 256) if size % unit == 0]
        tiles = worth_trying(problem.extent(name), sizes, (16, 32, 64, 128, 256))
        return [(tile, n) for tile in tiles for n in (1, 2, 4) if tile % (n * unit) == 0 and tile <= 64 * n]

    unit = max(map(k_step, steps))
    sizes = [size for size in (4, 8, 16, 32, 48, 64, 128, 256) if size % unit == 0]
    depths = worth_trying(problem.extent(STREAM), sizes, (32, 64, 128, 256))
    rows_splits, columns_splits = splits(ROWS, steps[0].rows), splits(problem.columns[0], steps[0].produced)
    # A small tile reads more for each result, so it is only for a grid that larger ones would leave empty.
    results = problem.batch * problem.extent(ROWS).typical * problem.extent(problem.columns[0]).typical
    largest = max(rows_splits)[0] * max(columns_splits)[0]
    least_area = min(results / hardware.units, largest) / _AREA_RANGE
    for (rows, down), (columns, across) in itertools.product(rows_splits, columns_splits):
        if down * across > 8 or (down * across < 4 and rows * columns > 2048):
            continue
        if rows * columns < least_area:
            continue
        for depth in depths:
            tiles = {ROWS: rows, STREAM: depth, **dict.fromkeys(problem.columns, columns)}
            yield Plan(tuple(tiles.items()), down, across, steps)


def plain_tilings(problem: Problem, hardware: Hardware) -> Iterator[Plan]:
    """Lane grids for the kernel that multiplies and adds element by element."""
    size, rows_extent = hardware.subgroup_size, problem.extent(ROWS)
    if problem.is_dots:
        # Nothing is used twice, so all that counts is that neighbouring lanes load neighbouring elements.
        stream = round_up(min(problem.extent(STREAM).typical, 128), size)
        tiles = {ROWS: 2048 // max(stream, 64) // 4 * 4, STREAM: stream, **dict.fromkeys(problem.columns, 1)}
        yield Plan(tuple(tiles.items()), 4, lanes=Lanes(1, size, 1, 1), promote=False)
        return
    widths = {name: whole_size(problem.extent(name)) for name in problem.heads}
    limit = 512 if problem.is_chain else 128
    widths |= {name: min(limit, problem.extent(name).typical) for name in problem.columns}
    widest = VECTOR_BYTES * 8 // max(bits_of(product.type) for product in problem.products)
    run = min(
        8,
        widest,
        *(width & -width if width > 16 else 1 << (width - 1).bit_length() for width in widths.values()),
    )
    for inner in (1 << power for power in range(size.bit_length())):
        tiles = {name: round_up(width, inner * run) for name, width in widths.items()}
        if (inner > 1 and inner * run >= 2 * max(widths.values())) or max(tiles.values()) // inner > 32:
            continue
        down = min(size // inner, 1 << (rows_extent.typical - 1).bit_length())
        lanes = Lanes(down, size // inner // down, inner, run)
        for subgroups, repeat, keys in itertools.product((1, 4), (1, 2, 4), (1, 2, 4, 8, 16)):
            rows, stream = down * subgroups * repeat, keys * lanes.stream
            too_long = keys > 1 and stream >= 2 * problem.extent(STREAM).typical
            # The body is unrolled, so its length is what bounds the compile time.
            if (
                rows >= 2 * rows_extent.typical
                or too_long
                or repeat * keys * sum(tiles.values()) // inner > 1024
            ):
                continue
            plan_tiles = tuple({ROWS: rows, STREAM: stream, **tiles}.items())
            yield Plan(plan_tiles, subgroups, lanes=lanes, promote=subgroups > 1)


def residences(problem: Problem, tiling: Plan, hardware: Hardware) -> tuple[Residence, ...]:
    """Where the operands that do not change along the stream may stay."""
    if not (problem.is_chain and tiling.steps):
        return ("direct",)
    return ("staged", "shared", "direct") if hardware.keeps_short_runs else ("direct", "shared")


def buffer_counts(problem: Problem, tiling: Plan) -> tuple[int, ...]:
    single_step = problem.extent(STREAM).typical <= tiling.tile(STREAM)
    return (0,) if single_step or not tiling.promote else (2, 1, 0)


def pipelines(problem: Problem, plan: Plan, needs: Needs, hardware: Hardware) -> Iterator[tuple[Plan, int]]:
    """The pipelined forms of a plan that has transfers, each with its number of buffers."""
    family, steps = family_of(hardware), problem.extent(STREAM).typical * problem.density / plan.tile(STREAM)
    is_async = any(COPY_PATHS[each.path].is_async for each in plan.transfers if each.is_staged)
    if problem.is_chain:
        # Scores that run ahead cost registers, and are for nothing unless their softmax can then be hidden.
        can_gain = family.hides_vector_work and plan.residence != "shared"
    else:
        # With two buffers, asynchronous copies are a step ahead already. Only more of them get further.
        if is_async and plan.steps and steps >= 2 * MOST_COPIES:
            yield from ((replace(plan, pipelined=True), buffers) for buffers in (MOST_COPIES, 3))
        can_gain = family.read_ahead_registers > 0 and not is_async
    if not (can_gain and plan.steps and steps >= _FEWEST_PIPELINED_STEPS):
        return
    # The halves take turns only if the matrix cores are the busier unit, and an exponential fits behind each.
    pays = needs.softmax_cycles < needs.mma * _SOFTMAX_SHARE and room_of(plan, hardware) > hardware.exp_cycles
    is_possible = problem.is_chain and family.can_stagger and plan.subgroups == 2 * hardware.simds
    if is_possible and pays and steps >= _FEWEST_STAGGERED_STEPS:
        # The late half waits for its part of a copy a turn before the read, so that starts a step sooner.
        # Three copies would do, but take a division to tell apart.
        yield replace(plan, pipelined=True, ping_pong=True), MOST_COPIES if is_async else 2
    yield replace(plan, pipelined=True), 2
