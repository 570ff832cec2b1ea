"""Plans for few rows against many keys: how the keys are split, and the tiles of the two kernels.

Memory is all that limits such a kernel, if enough workgroups run at once to keep it busy. The constants were
fitted on an H100 and an H200, with heads of 128.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.isa import family_of
from layout_passes.isa.hopper import WARPGROUP
from layout_passes.planning.candidates import intrinsics_for
from layout_passes.planning.cost import blend
from layout_passes.planning.limits import FEWEST_WARPGROUP_ROWS, MOST_COPIES
from layout_passes.planning.plan import Lanes, Plan, round_up
from layout_passes.planning.problem import ROWS, STREAM, Problem
from layout_passes.planning.warpgroups import warpgroup_tilings

__all__ = [
    "MOST_PARTS",
    "Split",
    "decode_rows",
    "forms_with_roles",
    "hopper_with",
    "is_decode",
    "key_grain",
    "merge_tiling",
    "resident_workgroups",
    "split_as_asked",
    "split_for_decode",
    "split_for_prefill",
    "suits_decode",
]

MOST_PARTS = 256

_SHORTEST_CACHE = 256
_LONGEST_STEP, _LONGEST_DECODE_STEP = 128, 64  # Keys.
_STEP_BYTES, _STEP_BYTES_WITH_ROLES = 16 << 10, 32 << 10  # Of K and V. Two steps are in flight.
_SHARE_OF_PEAK, _H200_GB_PER_S = 0.91, 4800
_ROUND_US, _MERGE_US, _MERGED_ROW_US = 1.0, 2.0, 0.0016
_LONGEST_PART = 2048
_SHORTEST_PREFILL_PART = 1024
_MOST_PARTIAL_BYTES = 256 << 20
_MERGE_LANES, _MERGE_RUN, _MERGE_COLUMNS, _MERGE_PARTS = 8, 4, 64, 16


class _Workgroup(NamedTuple):
    rows: int
    on_a_unit: int
    bytes_per_us: int  # What one reads when it has the memory to itself.


def _workgroup_of(hardware: Hardware) -> _Workgroup:
    """AMD's have one subgroup, and are taken to read as fast as those with `mma.sync`."""
    if family_of(hardware).has_roles:
        return _Workgroup(64, 2, 50_000)
    return _Workgroup(16, 4 if hardware.is_timed else 2 * hardware.simds, 19_000)


def decode_rows(hardware: Hardware) -> int:
    """The most that one workgroup takes."""
    return _workgroup_of(hardware).rows


def resident_workgroups(hardware: Hardware) -> int:
    return hardware.units * _workgroup_of(hardware).on_a_unit


def is_decode(problem: Problem, hardware: Hardware) -> bool:
    """Where no time was measured, the cost model decides as for any kernel."""
    is_long = problem.extent(STREAM).typical >= _SHORTEST_CACHE
    has_few_rows = problem.extent(ROWS).typical <= min(decode_rows(hardware), FEWEST_WARPGROUP_ROWS - 1)
    return hardware.is_timed and problem.softmax and is_long and has_few_rows


def _step_bytes(problem: Problem, plan: Plan) -> int:
    return sum(math.prod(map(plan.tile, p.other.dims)) * p.other.element_bytes for p in problem.products)


def forms_with_roles(problem: Problem, hardware: Hardware, forced: Intrinsic | None) -> Iterator[Plan]:
    """The best first. A wgmma is mostly padding here, but leaves a whole warpgroup free to copy.

    They are not persistent, as tensor maps take as long to build as a merge takes to run.
    """
    usable = (each for each in intrinsics_for(problem.products[0], hardware) if forced in (None, each))
    if (wgmma := next((each for each in usable if each.is_async), None)) is None:
        return
    tilings = (each for each in warpgroup_tilings(problem, hardware, wgmma) if each.subgroups == WARPGROUP)
    for tiling in reversed([each for each in tilings if _LONGEST_DECODE_STEP % each.tile(STREAM) == 0]):
        if (size := _step_bytes(problem, tiling)) <= _STEP_BYTES_WITH_ROLES:
            yield replace(
                tiling,
                persistent=False,
                residence="shared",
                buffers=min(MOST_COPIES, 2 * _STEP_BYTES_WITH_ROLES // size),
                padded=False,
                stage_inputs=bool(problem.score_inputs),
                subgroups_per_simd=_workgroup_of(hardware).on_a_unit * tiling.all_subgroups // hardware.simds,
            )


def suits_decode(problem: Problem, plan: Plan) -> bool:
    """With `mma.sync`, one subgroup cannot start copies fast enough. A second, with no rows, shares them."""
    size, rows = _step_bytes(problem, plan), plan.steps[0].rows if plan.steps else 0
    is_right_step = _STEP_BYTES // 2 < size <= _STEP_BYTES and _LONGEST_DECODE_STEP % plan.tile(STREAM) == 0
    return plan.subgroups == 2 and plan.tile(ROWS) == 2 * rows and is_right_step


def merge_tiling(problem: Problem, hardware: Hardware) -> Plan:
    """The merge only waits for its loads. So a lane has few, and a row's columns go to several workgroups."""
    width = _MERGE_LANES * _MERGE_RUN
    columns = min(_MERGE_COLUMNS, round_up(problem.extent(problem.columns[0]).typical, width))
    tiles = {ROWS: 1, STREAM: _MERGE_PARTS, problem.heads[0]: width, problem.columns[0]: columns}
    lanes = Lanes(1, hardware.subgroup_size // _MERGE_LANES, _MERGE_LANES, _MERGE_RUN)
    return Plan(tuple(tiles.items()), 1, lanes=lanes, promote=False)


class Split(NamedTuple):
    """Each sequence cuts its own keys into `even` parts of at most `longest` keys, but never over `parts`."""

    parts: int
    even: int
    longest: int


def key_grain(hardware: Hardware, is_one_row: bool) -> int:
    """A part is a multiple of this, so that no tile straddles two."""
    return _LONGEST_DECODE_STEP if is_one_row and hardware.is_timed else _LONGEST_STEP


def _evenly(parts: int, keys: int, grain: int) -> Split:
    """With no part left empty."""
    size = max(1, -(-keys // (max(1, min(parts, MOST_PARTS)) * grain))) * grain
    parts = max(1, -(-keys // size))
    return Split(parts, parts, size)


def hopper_with(units: int) -> Hardware:
    """What a static split is modelled on. A plan file names its parts, and of the GPU only its units."""
    return replace(HARDWARE["sm_90a"], units=units, memory_gb_per_s=_H200_GB_PER_S)


def split_as_asked(parts: int) -> Split:
    return Split(min(parts, MOST_PARTS), min(parts, MOST_PARTS), 0)


@functools.lru_cache(maxsize=256)
def split_for_decode(
    workgroups: int, rows: int, keys: int, key_bytes: int, hardware: Hardware, is_ragged: bool
) -> Split:
    """One part takes `workgroups`, for `rows` in all. If the batch `is_ragged`, `keys` are its longest's."""
    room, rate = resident_workgroups(hardware), hardware.memory_gb_per_s * 1000 * _SHARE_OF_PEAK
    own_rate = _workgroup_of(hardware).bytes_per_us

    def microseconds(split: Split) -> float:
        size, (rounds, rest) = min(split.longest, keys) * key_bytes, divmod(workgroups * split.parts, room)
        full, last = (
            _ROUND_US + blend(count * size / rate, size / own_rate, overlap=8) for count in (room, rest)
        )
        merge = _MERGE_US * (1 + split.parts / 64 + workgroups * split.parts / room / 4)
        return rounds * full + last * bool(rest) + (merge + rows * _MERGED_ROW_US) * (split.parts > 1)

    counts = dict.fromkeys((1, *(room * halves // 2 // workgroups for halves in (1, 2, 4)), 2, 3, 4, 5))
    even = min((_evenly(count, keys, key_grain(hardware, True)) for count in counts), key=microseconds)
    if not is_ragged:
        return even
    # The longest may be alone. More parts get it done sooner, but each is a round of empty workgroups.
    alone, empty = keys * key_bytes / own_rate, workgroups / room * _ROUND_US
    parts = min(keys // _LONGEST_PART, round(math.sqrt(alone / empty)), room * even.parts // 8, MOST_PARTS)
    return Split(parts, even.parts, _LONGEST_PART) if parts > 2 * even.parts else even


def split_for_prefill(workgroups: int, longest: tuple[int, int], units: int, output_bytes: int) -> Split:
    """`workgroups` is what the tokens fill, and `output_bytes` what one part's results take.

    Under a causal mask a chunk has about half as many keys as its sequence has queries, or more. That gives
    each unit's share of the work. Only a chunk that would outlast it needs splitting.
    """
    queries, keys = longest
    share = max(_SHORTEST_PREFILL_PART, workgroups * min(queries, keys) // 2 // units)
    return _evenly(min(keys // share, _MOST_PARTIAL_BYTES // output_bytes), keys, _LONGEST_STEP)._replace(
        even=1
    )
