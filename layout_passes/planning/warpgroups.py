"""The plans for wgmma, in which one warpgroup copies and up to four others multiply."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.isa.hopper import CONTROL_BYTES, MOST_RING_COPIES, WARPGROUP
from layout_passes.isa.wgmma import MOST_COLUMNS
from layout_passes.planning.candidates import intrinsics_for, whole_size, worth_trying
from layout_passes.planning.limits import FEWEST_WARPGROUP_ROWS, MOST_COPIES, MOST_STAGES
from layout_passes.planning.plan import Plan, Step, round_up
from layout_passes.planning.problem import ROWS, STREAM, Problem

__all__ = ["warpgroup_forms", "warpgroup_tilings"]

_MOST_GROUPS = 3  # A fourth would leave each lane 112 registers.
_MATMUL_DEPTH = 64  # One panel.
_STEP_BYTES = range(20 << 10, (40 << 10) + 1)  # Of both operands. A step is made deeper to lie in this.
_MATMUL_WIDTHS = (8, 16, 24, 32, *range(48, MOST_COLUMNS + 1, 16))
_MOST_ROUNDS_OF_NARROW = 2


def warpgroup_tilings(problem: Problem, hardware: Hardware, forced: Intrinsic | None) -> Iterator[Plan]:
    if problem.extent(ROWS).typical < FEWEST_WARPGROUP_ROWS and forced is None:
        return
    steps = []
    for product in problem.products:
        usable = (
            each for each in intrinsics_for(product, hardware) if each.is_async and forced in (None, each)
        )
        if (intrinsic := next(usable, None)) is None:
            return
        steps.append(Step(intrinsic, transposed=False, k_run=intrinsic.layout(0).element_tile[1]))
    unit = steps[0].intrinsic
    heads = {name: round_up(whole_size(problem.extent(name)), unit.k) for name in problem.heads}
    usual = (32, 48, 64, 80, 96, 128) if problem.is_chain else (_MATMUL_DEPTH,)
    streams = worth_trying(problem.extent(STREAM), range(unit.k, max(usual) + 1, unit.k), usual)
    for groups, stream, columns in itertools.product(
        range(1, _MOST_GROUPS + 1),
        [*streams, *(2 * _MATMUL_DEPTH, 4 * _MATMUL_DEPTH) * _is_long(problem)],
        _columns(problem, unit),
    ):
        rows = groups * WARPGROUP * unit.m
        tiles = {ROWS: rows, STREAM: stream, **heads, **columns}
        plan = Plan(
            tuple(tiles.items()), groups * WARPGROUP, steps=tuple(steps), producers=WARPGROUP, persistent=True
        )
        has_rows = groups == 1 or rows - WARPGROUP * unit.m < problem.extent(ROWS).typical
        if has_rows and (problem.is_chain or _suits_matmul(problem, plan, hardware)):
            yield plan


def _suits_matmul(problem: Problem, plan: Plan, hardware: Hardware) -> bool:
    """Small tiles are for a grid that larger ones would leave empty, and deep steps are for small tiles."""
    depth, width = plan.tile(STREAM), plan.tile(problem.columns[0])
    is_narrow = width < min(128, problem.extent(problem.columns[0]).typical)
    if is_narrow and width != 64 and plan.workgroups(problem) > _MOST_ROUNDS_OF_NARROW * hardware.units:
        return False
    size, enough = _bytes_of("streams", problem, plan), (2 if problem.packed_operands else 4) * _MATMUL_DEPTH
    if size < _STEP_BYTES[0]:
        return depth >= enough or not _is_long(problem)
    return size in _STEP_BYTES or depth <= _MATMUL_DEPTH


def _bytes_of(kind: str, problem: Problem, plan: Plan) -> int:
    tiles = (role.tile for role in problem.roles if role.kind == kind)
    return sum(math.prod(map(plan.tile, tile.dims)) * tile.element_bytes for tile in tiles)


def _is_long(problem: Problem) -> bool:
    return not problem.is_chain and problem.extent(STREAM).typical >= 8 * _MATMUL_DEPTH


def _columns(problem: Problem, unit: Intrinsic) -> Iterator[dict[str, int]]:
    if not problem.is_chain:
        # Of the widths that give one number of tiles: the narrowest, and those of whole panels.
        size = problem.extent(problem.columns[0]).typical
        for _, alike in itertools.groupby(_MATMUL_WIDTHS, lambda width: -(-size // width)):
            narrowest, *others = alike
            for width in (narrowest, *(each for each in others if each == round_up(narrowest, 64))):
                yield dict.fromkeys(problem.columns, width)
        return
    # Each further part of the columns computes the scores again, so it is only for sums that crowd a lane.
    widths = {name: problem.extent(name).typical for name in problem.columns}
    summed = sum(widths[product.produced] for product in problem.products if not product.gives_scores)
    parts = -(-summed // MOST_COLUMNS)
    yield {name: round_up(-(-width // parts), unit.n if parts == 1 else 32) for name, width in widths.items()}


def _stage_counts(problem: Problem, tiling: Plan, hardware: Hardware) -> list[int]:
    """As many as fit beside the whole of the results, and beside a panel of them."""
    sizes = {kind: _bytes_of(kind, problem, tiling) for kind in ("streams", "result")}
    panels = len(problem.results) * tiling.tile(ROWS) * 128
    rooms = (hardware.shared_bytes_per_workgroup - CONTROL_BYTES - each for each in (sizes["result"], panels))
    # Scales are loaded through the first cache, which has the room that shared memory leaves.
    most = min(
        MOST_COPIES if problem.packed_operands else MOST_STAGES, MOST_RING_COPIES // len(problem.roles)
    )
    return sorted({min(most, max(2, room // sizes["streams"])) for room in rooms})


def warpgroup_forms(problem: Problem, tiling: Plan, hardware: Hardware) -> Iterator[Plan]:
    """The ways to run such a tiling, without transfers and a schedule."""
    steps = problem.extent(STREAM).typical * problem.density / tiling.tile(STREAM)
    groups = tiling.subgroups // WARPGROUP
    # Two sums, as for dK and dV, leave too few registers for running ahead or for a second workgroup to pay.
    has_one_sum = sum(not product.gives_scores for product in problem.products) == 1
    pipelines = (True, False) if problem.is_chain and has_one_sum and steps > 2 else (False,)
    # A second workgroup multiplies while the first takes its softmax, or unpacks.
    takes_turns = has_one_sum if problem.is_chain else problem.packed_operands
    residents = (1, 2) if takes_turns and groups == 1 else (1,)
    counts = range(2, MOST_COPIES + 1) if problem.is_chain else _stage_counts(problem, tiling, hardware)
    is_even = not problem.is_chain and all(size % 64 == 0 for _, size in tiling.tiles)
    choices = itertools.product(pipelines, residents, counts, (True,) if is_even else (True, False))
    for pipelined, resident, buffers, padded in choices:
        yield replace(
            tiling,
            residence="shared",
            buffers=buffers,
            pipelined=pipelined,
            ping_pong=pipelined and groups > 1,
            padded=padded,
            stage_results=True,
            stage_inputs=bool(problem.score_inputs),
            subgroups_per_simd=resident * tiling.all_subgroups // hardware.simds,
        )
