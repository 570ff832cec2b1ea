"""Plans for few rows against many keys: how the keys are split, and the tiles of the two kernels.

Memory is all that limits such a kernel, if enough workgroups run at once to keep it busy. The constants were
fitted on an H100, with heads of 128.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from layout_passes.dialect.hardware import Hardware
from layout_passes.planning.cost import blend
from layout_passes.planning.plan import Lanes, Plan, round_up
from layout_passes.planning.problem import ROWS, STREAM, Problem

__all__ = [
    "DECODE_TILE",
    "KEY_GRAIN",
    "MOST_PARTS",
    "Split",
    "is_decode",
    "merge_tiling",
    "resident_workgroups",
    "split_as_asked",
    "split_for_decode",
    "split_for_prefill",
    "suits_decode",
]

KEY_GRAIN = 64
"""A part is a multiple of this, so that few tiles straddle two."""

MOST_PARTS = 256
DECODE_TILE = 16  # Rows.

_SHORTEST_CACHE = 256
_STEP_BYTES = 16 << 10
_WORKGROUP_BYTES_PER_US = 19_000  # What one reads when it has the memory to itself.
_SHARE_OF_PEAK = 0.91
_ROUND_US, _MERGE_US = 1.0, 2.0
_LONGEST_PART = 2048
_SHORTEST_PREFILL_PART = 1024
_MOST_PARTIAL_BYTES = 256 << 20
_MERGE_LANES, _MERGE_RUN, _MERGE_COLUMNS, _MERGE_PARTS = 8, 4, 64, 16


def is_decode(problem: Problem, hardware: Hardware) -> bool:
    """Where no time was measured, the cost model decides as for any kernel."""
    is_long = problem.extent(STREAM).typical >= _SHORTEST_CACHE
    return hardware.is_timed and problem.softmax and is_long and problem.extent(ROWS).typical <= DECODE_TILE


def suits_decode(problem: Problem, plan: Plan) -> bool:
    """One subgroup cannot start copies fast enough, so a second shares them, though it has no rows."""
    key_bytes = sum(math.prod(map(plan.tile, p.other.dims)) * p.other.element_bytes for p in problem.products)
    is_right_step = _STEP_BYTES // 2 < key_bytes <= _STEP_BYTES and KEY_GRAIN % plan.tile(STREAM) == 0
    return plan.subgroups == 2 and plan.tile(ROWS) == 2 * DECODE_TILE and is_right_step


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


def resident_workgroups(hardware: Hardware) -> int:
    """Of a decode. Two subgroups fit on each SIMD."""
    return hardware.units * hardware.simds * (1 if hardware.is_timed else 2)


def _evenly(parts: int, keys: int) -> Split:
    """With no part left empty."""
    size = max(1, -(-keys // (max(1, min(parts, MOST_PARTS)) * KEY_GRAIN))) * KEY_GRAIN
    parts = max(1, -(-keys // size))
    return Split(parts, parts, size)


def split_as_asked(parts: int) -> Split:
    return Split(min(parts, MOST_PARTS), min(parts, MOST_PARTS), KEY_GRAIN)


def split_for_decode(
    workgroups: int, keys: int, key_bytes: int, hardware: Hardware, is_ragged: bool
) -> Split:
    """`workgroups` is what one part takes. If the batch `is_ragged`, `keys` are those of its longest."""
    room, rate = resident_workgroups(hardware), hardware.memory_gb_per_s * 1000 * _SHARE_OF_PEAK

    def microseconds(split: Split) -> float:
        size, (rounds, rest) = min(split.longest, keys) * key_bytes, divmod(workgroups * split.parts, room)
        full, last = (
            _ROUND_US + blend(count * size / rate, size / _WORKGROUP_BYTES_PER_US, overlap=3)
            for count in (room, rest)
        )
        merge = _MERGE_US * (split.parts > 1) * (1 + split.parts / 64 + workgroups * split.parts / room / 4)
        return rounds * full + last * bool(rest) + merge

    counts = (1, *(room * halves // 2 // workgroups for halves in (1, 2, 4, 6, 8)))
    even = min((_evenly(count, keys) for count in counts), key=microseconds)
    if not is_ragged:
        return even
    # The longest may be alone. More parts get it done sooner, but each is a round of empty workgroups.
    alone, empty = keys * key_bytes / _WORKGROUP_BYTES_PER_US, workgroups / room * _ROUND_US
    parts = min(keys // _LONGEST_PART, round(math.sqrt(alone / empty)), room * even.parts // 8, MOST_PARTS)
    return Split(parts, even.parts, _LONGEST_PART) if parts > 2 * even.parts else even


def split_for_prefill(workgroups: int, longest: tuple[int, int], units: int, output_bytes: int) -> Split:
    """`workgroups` is what the tokens fill, and `output_bytes` what one part's results take.

    Under a causal mask a chunk has about half as many keys as its sequence has queries, or more. That gives
    each unit's share of the work. Only a chunk that would outlast it needs splitting.
    """
    queries, keys = longest
    share = max(_SHORTEST_PREFILL_PART, workgroups * min(queries, keys) // 2 // units)
    return _evenly(min(keys // share, _MOST_PARTIAL_BYTES // output_bytes), keys)._replace(even=1)
