"""Lays out a kernel that has no contraction. Memory is all that limits it, so there is nothing to search.

Neighbouring lanes take neighbouring runs of 16 bytes. A row that is reduced stays in the registers of one
subgroup: 384 f16 are 48 runs, so 16 lanes take 3 each, and a subgroup of 32 has two rows.
"""

from __future__ import annotations

from dataclasses import dataclass

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.planning.copy_layouts import halvings
from layout_passes.planning.plan import Plan, round_up
from layout_passes.planning.problem import COLUMNS, ROWS, STREAM, Extent

__all__ = ["RowProblem", "plan_of", "row_layout", "row_obstacle"]

_THREADS = 128
_MOST_HELD = 160  # Elements of a row, in one lane.
_MOST_PADDING = 1.15
_TRANSPOSING_LANES = 8  # Along the columns. The others of a subgroup then read whole sectors along the rows.
_BUSY = 8  # Workgroups for each unit, from which on a lane takes two runs.
_SMALLEST_TILE, _SMALL_TENSOR = 32, 1 << 14  # Elements.


@dataclass(frozen=True)
class RowProblem:
    """`runs` are the most aligned elements that any access has adjacent, along the rows and the columns."""

    rows: Extent
    columns: Extent
    batch: int
    runs: tuple[int, int]
    reduces: bool

    @property
    def elements(self) -> int:
        return self.batch * self.rows.typical * self.columns.typical


def row_obstacle(problem: RowProblem, hardware: Hardware) -> str | None:
    """Why the kernel is better left to IREE."""
    longest, length = _MOST_HELD * hardware.subgroup_size, problem.columns.size
    if problem.reduces and (length is None or not 1 < length <= longest):
        return f"it reduces rows of a length that is dynamic, or over {longest}"
    if not problem.elements:
        return "it is empty"
    if problem.rows.typical * problem.columns.typical < _SMALLEST_TILE and problem.elements > _SMALL_TENSOR:
        return "its tiles would be too small"
    return None


def _power_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _lanes_for(runs: int, most: int, least: int) -> int:
    """The most lanes that share out so many runs with little to spare."""
    fitting = (n for n in halvings(most) if round_up(runs, n) <= _MOST_PADDING * runs or n <= least)
    return min(next(fitting), _power_above(runs))


def row_layout(problem: RowProblem, hardware: Hardware) -> NestedLayout:
    """Of a workgroup's tile, whose shape it has."""
    lanes, (depth, run) = hardware.subgroup_size, problem.runs
    depth = 1 if problem.reduces else min(depth, 8)
    runs, rows = -(-problem.columns.typical // run), -(-problem.rows.typical // depth)
    if problem.reduces:
        across = _lanes_for(runs, lanes, least=lanes if rows == 1 else 8)
    else:
        across = _lanes_for(runs, _TRANSPOSING_LANES if depth > 1 else _THREADS, least=lanes)
    down = min(_THREADS // across, _power_above(rows))
    repeats = [1, -(-runs // across) if problem.reduces else 1]
    if not problem.reduces and depth == 1 and problem.elements >= _BUSY * hardware.units * _THREADS * run * 2:
        along = 0 if rows >= 16 * down else 1
        repeats[along] = 1 + (along == 0 or runs >= 16 * across)
    lanes_across = min(across, lanes)
    lanes_down = min(down, lanes // lanes_across)
    return NestedLayout(
        subgroup_tile=(down // lanes_down, across // lanes_across),
        batch_tile=(repeats[0], repeats[1]),
        outer_tile=(1, 1),
        thread_tile=(lanes_down, lanes_across),
        element_tile=(depth, run),
        subgroup_strides=(across // lanes_across, 1),
        thread_strides=(lanes_across, 1),
    )


def plan_of(layout: NestedLayout) -> Plan:
    """The tiles and the subgroups of such a layout, for what numbers the workgroups and checks the launch."""
    (rows, columns), (down, across) = layout.shape, layout.subgroup_tile
    return Plan(((ROWS, rows), (STREAM, 1), (COLUMNS, columns)), down, across)
