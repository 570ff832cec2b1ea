"""The bar that a plan for a matmul must clear on a GPU where nothing has been timed: IREE's own config.

Both are counted in elements moved for each multiplication. A workgroup with a tile of 128 x 256 loads each
element of A for 256 products and each of B for 128, so it loads 1/256 + 1/128. Its subgroups read shared
memory in the same way, for their own tiles.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from layout_passes.planning.cost import steps_of
from layout_passes.planning.plan import Plan
from layout_passes.planning.problem import ROWS, STREAM, Problem

__all__ = ["Bar", "shortfall"]

_ONE_INSTRUCTION = 16  # Rows or columns.


@dataclass(frozen=True)
class Bar:
    """The rows and the columns of a workgroup's tile and of a subgroup's."""

    workgroup: tuple[int, int]
    subgroup: tuple[int, int]

    def count(self, sizes: tuple[int, int]) -> int:
        """Of the workgroups."""
        return math.prod(-(-size // tile) for size, tile in zip(sizes, self.workgroup, strict=True))

    def moved(self, sizes: tuple[int, int]) -> tuple[float, float]:
        """From global memory, and through shared memory, for a result of these `sizes`."""
        padded = self.count(sizes) * math.prod(self.workgroup) / math.prod(sizes)
        loaded, read = (padded * sum(1 / size for size in tile) for tile in (self.workgroup, self.subgroup))
        return loaded, loaded + read


def shortfall(problem: Problem, plan: Plan, bar: Bar, units: int) -> str | None:
    """In what a plan is worse than the bar, as in "loads 1.5 times as much from global memory"."""
    names = ROWS, problem.columns[0]
    sizes = problem.extent(names[0]).typical, problem.extent(names[1]).typical
    bar = Bar(bar.workgroup[::-1], bar.subgroup[::-1]) if problem.is_swapped else bar
    down, across = map(plan.tile, names)
    ours = Bar((down, across), (down // plan.row_subgroups, across // plan.column_subgroups))
    (loaded, shared), (most_loaded, most_shared) = ours.moved(sizes), bar.moved(sizes)
    # The last steps load the last tile again, as many times as the schedule looks ahead.
    ahead = max(task.ahead for task in plan.schedule.tasks) if plan.schedule else 0
    loaded *= 1 + ahead / steps_of(problem, down, plan.tile(STREAM)) * problem.repeats
    if loaded > most_loaded:
        return f"loads {loaded / most_loaded:.2f} times as much from global memory"
    if shared > most_shared:
        return f"moves {shared / most_shared:.2f} times as much through shared memory"
    if problem.batch * ours.count(sizes) < min(problem.batch * bar.count(sizes), units):
        return "keeps fewer units busy"
    if not ahead and steps_of(problem, down, plan.tile(STREAM)) > problem.repeats:
        return "fetches no tiles ahead"
    if min(down, across) <= _ONE_INSTRUCTION:
        return "waits longer for shared memory, as it has too few matrix instructions to read behind"
    return None
