"""Layouts for moving a tile between global memory and a workgroup: coalesced, and wide.

Take 64 rows of 64 f16, and 4 subgroups of 64 lanes. A lane loads 16 bytes, so its `width` is 8. Eight
neighbouring lanes then cover a row, which is one cache line, a subgroup covers 8 rows, and the workgroup 32.
Each lane loads twice. With a `depth` of 4 a lane takes 4 columns of 4 adjacent rows instead, so that it can
write them out transposed, as 4 runs of 4.

A layout can overhang its tile. Lanes that fall outside repeat the last row or run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa.traffic import VECTOR_BYTES

__all__ = ["TileCopy", "copiers", "halvings"]


def copiers(shape: tuple[int, ...], subgroups: int, producers: int) -> int:
    """How many subgroups share a tile's copying. One producer is enough for a single row."""
    return subgroups if not producers else 1 if shape[0] == 1 else producers


@dataclass(frozen=True)
class TileCopy:
    """A tile whose rows run along `minor`, and the threads that share its copying."""

    shape: tuple[int, ...]
    minor: int
    element_bytes: int
    subgroups: int
    lanes: int

    def best_block(self, run: int, depth: int = 1) -> tuple[int, int]:
        """A lane's width, within the `run` that is aligned, and its depth, up to the one asked for."""
        widest = math.gcd(run, self.shape[self.minor], VECTOR_BYTES // self.element_bytes)
        return _best_block(self, widest, depth)

    def takes(self, width: int, depth: int) -> bool:
        return self.shape[self.minor] % width == 0 and self.shape[1 - self.minor] % depth == 0

    def layout(self, width: int, depth: int) -> NestedLayout:
        """The cheapest way to deal out such blocks."""
        return _layout(self, width, depth)

    def plain_buffer(self) -> SharedLayout:
        """Its rows as they lie in global memory, with no padding or swizzle."""
        return SharedLayout.plain(self.shape, self.element_bytes, self.minor)


@dataclass(frozen=True, order=True)
class _Deal:
    """Among deals of one cost, the first has the fewest subgroups and the most lanes along a row."""

    cost: float
    subgroups_across: int
    minus_lanes_across: int
    width: int
    depth: int
    repeats: tuple[int, int]  # Along a row, and down the rows.


def _deals(copy: TileCopy, width: int, depth: int) -> Iterator[_Deal]:
    size, lanes, subgroups = copy.element_bytes, copy.lanes, copy.subgroups
    runs, rows = copy.shape[copy.minor] // width, copy.shape[1 - copy.minor] // depth
    for across in {*halvings(lanes), min(runs, lanes)}:
        for side_by_side in (n for n in (1, 2, 4) if subgroups % n == 0):
            rows_at_once = lanes // across * subgroups // side_by_side
            repeats = -(-runs // (across * side_by_side)), -(-rows // rows_at_once)
            blocks = repeats[0] * repeats[1]
            # A cache line is 128 bytes and a sector 32: shorter segments cost more requests.
            segment = min(across, runs) * width * size
            scatter = 1 + 20 / min(segment, 128) + (0.5 if segment < 32 else 0)
            overhang = 1.1 if blocks * lanes * subgroups != runs * rows else 1
            cost = blocks * (depth * scatter + (width if depth > 1 else 1)) * overhang
            # Narrow transposed writes fill the banks only if neighbouring lanes differ in their rows.
            crowds_banks = depth > 1 and 2 < depth * size < 16 and across > 4
            cost += blocks * width * 0.8 * crowds_banks
            cost += blocks * width * depth * size / 32
            yield _Deal(cost, side_by_side, -across, width, depth, repeats)


@functools.lru_cache(maxsize=4096)
def _best_block(copy: TileCopy, widest: int, deepest: int) -> tuple[int, int]:
    widths, depths = halvings(widest)[: 3 if deepest > 1 else 2], halvings(deepest)[:2]
    deals = [each for w in widths for d in depths if copy.takes(w, d) for each in _deals(copy, w, d)]
    if not deals:
        return _best_block(copy, max(1, widest // 4), max(1, deepest // 4))
    best = min(deals)
    return best.width, best.depth


@functools.lru_cache(maxsize=4096)
def _layout(copy: TileCopy, width: int, depth: int) -> NestedLayout:
    best = min(_deals(copy, width, depth))
    across = -best.minus_lanes_across
    layout = NestedLayout(
        subgroup_tile=(copy.subgroups // best.subgroups_across, best.subgroups_across),
        batch_tile=best.repeats[::-1],
        outer_tile=(1, 1),
        thread_tile=(copy.lanes // across, across),
        element_tile=(depth, width),
        subgroup_strides=(best.subgroups_across, 1),
        thread_strides=(across, 1),
    )
    return layout if copy.minor == 1 else layout.project((1, 0))


def halvings(number: int) -> list[int]:
    """The powers of two up to `number`, the largest first."""
    return [1 << power for power in reversed(range(number.bit_length()))]
