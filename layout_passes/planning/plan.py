"""A plan: how one kernel is tiled and laid out. It is a value, and all that the tiling passes are told."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from layout_passes.anchoring.derive_layouts import contraction_layouts, lane_layout
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.lowering_config import Basis, LoweringConfig
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.records import Dim, NamedSizes, Natural
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa import BULK_COPY
from layout_passes.planning.problem import ONE, ROWS, STREAM, Problem, Role, split_name

__all__ = [
    "DIRECT",
    "TWIN",
    "Lanes",
    "Plan",
    "Schedule",
    "Step",
    "Task",
    "Transfer",
    "anchor_of",
    "config_of",
    "fragment_of",
    "layouts_of",
    "maps_of",
    "roles_of",
    "room_of",
]

Residence = Literal["direct", "staged", "shared"]
DIRECT, TWIN = "direct", "twin"


@dataclass(frozen=True)
class Step:
    """How one product uses the matrix cores. `transposed` puts the rows on the intrinsic's N, not its M."""

    intrinsic: Intrinsic
    transposed: bool
    k_run: int

    @property
    def rows(self) -> int:
        return self.intrinsic.n if self.transposed else self.intrinsic.m

    @property
    def produced(self) -> int:
        return self.intrinsic.m if self.transposed else self.intrinsic.n


@dataclass(frozen=True)
class Lanes:
    """The plain kernel's lanes. `inner` of them share a head or the columns, `run` elements at a time."""

    rows: int
    stream: int
    inner: int
    run: int


@dataclass(frozen=True)
class Transfer:
    """How one operand or result travels. `operand` is the name of its `Role`.

    On the `direct` path it goes between global memory and its anchor's registers, and no other field matters.
    Any other path is one of `isa.COPY_PATHS`, and leads to a buffer in shared memory, from which one of
    `isa.READS` takes it on. On the path `twin` it does not travel, as it is in its twin's buffer already.
    """

    operand: str
    path: str = DIRECT
    minor: Dim = 1  # The dimension along which it is contiguous in global memory.
    width: int = 1  # The elements that a lane moves along that, in one access.
    depth: int = 1  # The adjacent rows that a lane takes. Above 1, the tile is transposed in registers.
    read: str = "plain"
    copies: int = 1  # Of the buffer.
    reread: bool = False  # Whether a tile that stays is read at every step, which frees its registers.
    shared: SharedLayout | None = None
    page: Natural = 0  # For a paged operand: the rows that one lookup in its table finds.

    @property
    def is_staged(self) -> bool:
        return self.path not in (DIRECT, TWIN)

    @property
    def is_bulk(self) -> bool:
        return self.path == BULK_COPY.name


@dataclass(frozen=True)
class Task:
    """One thing that a step of the loop does, for the step that is `ahead` steps later.

    `write` fills an operand's buffer. It loads the tile itself, unless a `fetch` has brought it to registers
    in the step before. The subject of `multiply` is a product's number. It reads its own operands, and does
    the arithmetic that leads to them. One that runs ahead takes along all that follows from its result alone.
    With a task `softmax` for the same product, it takes along the softmax too, less the rescaling of sums.
    """

    action: Literal["fetch", "write", "multiply", "softmax"]
    subject: str
    ahead: Natural = 0

    def __str__(self) -> str:
        return f"{self.action} {self.subject}" + f" +{self.ahead}" * bool(self.ahead)


@dataclass(frozen=True)
class Schedule:
    """A step's tasks, in the order in which every subgroup starts them.

    If it is `staggered`, the second half of the subgroups runs half a step behind the first.

    With `producers`, that many further subgroups do all the writes and nothing else. They run as far ahead of
    the others, the consumers, as the buffers have room. `staggered` then has the consumers' warpgroups take
    turns at the matrix cores.

    If it is `persistent`, there are only as many workgroups as run at once, and each takes tile after tile.
    """

    tasks: tuple[Task, ...]
    staggered: bool = False
    producers: Natural = 0
    producer_registers: Natural = 0  # Of a lane. The consumers get the rest.
    persistent: bool = False

    @property
    def looks_ahead(self) -> bool:
        return any(task.ahead for task in self.tasks)

    @property
    def multiplies_ahead(self) -> bool:
        return any(task.ahead for task in self.tasks if task.action == "multiply")

    def subjects(self, action: str) -> list[str]:
        return [task.subject for task in self.tasks if task.action == action]

    def __str__(self) -> str:
        roles = (
            f"; {self.producers} subgroups write" * bool(self.producers) + "; persistent" * self.persistent
        )
        return ", ".join(map(str, self.tasks)) + "; staggered" * self.staggered + roles


@dataclass(frozen=True)
class Plan:
    """It has either `steps`, one for each product, or `lanes`.

    The fields from `promote` to `stage_results` are what the planner searches over. `transfers`, one for each
    of the problem's roles, and `schedule` spell out what they stand for, and are what the passes follow.
    """

    tiles: NamedSizes
    row_subgroups: int
    column_subgroups: int = 1
    steps: tuple[Step, ...] = ()
    lanes: Lanes | None = None
    promote: bool = True  # Whether streamed operands go through shared memory.
    residence: Residence = "direct"  # Q goes straight to registers, is staged into them, or stays shared.
    buffers: Natural = 1  # Copies of each streamed tile to fetch ahead with; 0 fetches nothing ahead.
    pipelined: bool = False  # Whether tiles are written, and scores multiplied, a step before their use.
    ping_pong: bool = False  # Whether the halves of the workgroup take the halves of a step in turn.
    padded: bool = True  # Whether rows of shared tiles may be padded.
    stage_results: bool = False
    subgroups_per_simd: int = 2  # What the register allocator is asked to leave room for.
    transfers: tuple[Transfer, ...] = ()
    schedule: Schedule | None = None
    producers: Natural = 0  # Further subgroups, which only copy. See `Schedule` for this and the next.
    persistent: bool = False
    stage_inputs: bool = False  # Whether producers bring masks and the like through shared memory.
    swapped: bool = False  # Whether it is for the problem with a matmul's operands in each other's place.

    def tile(self, name: str) -> int:
        fine, factor = split_name(name)
        return 1 if name == ONE else dict(self.tiles)[fine] // factor

    def transfer(self, operand: str) -> Transfer:
        """An operand that other products feed stays in registers, like a direct one."""
        return next((each for each in self.transfers if each.operand == operand), Transfer(operand))

    @property
    def kernel(self) -> Literal["mma", "tile"]:
        return "tile" if self.lanes else "mma"

    @property
    def subgroups(self) -> int:
        """Those that compute."""
        return self.row_subgroups * self.column_subgroups

    @property
    def all_subgroups(self) -> int:
        return self.subgroups + self.producers

    def resident(self, hardware: Hardware) -> int:
        """How many workgroups the register allocator is asked to leave room for, on one unit."""
        return -(-self.subgroups_per_simd * hardware.simds // self.all_subgroups)

    def shared_room(self, hardware: Hardware) -> int:
        """The bytes of shared memory that each of those may take."""
        of_unit = hardware.shared_bytes_per_unit // self.resident(hardware) - hardware.shared_bytes_reserved
        return min(hardware.shared_bytes_per_workgroup, of_unit)

    def workgroups(self, problem: Problem) -> int:
        """The size of the grid, with typical values for dynamic sizes."""
        split = (ROWS, *problem.columns)
        counts = [-(-problem.extent(name).typical // self.tile(name)) for name in split]
        return problem.batch * counts[0] * max(counts[1:])

    def __str__(self) -> str:
        how = " + ".join(dict.fromkeys(step.intrinsic.name for step in self.steps))
        if self.lanes:
            how = f"lanes {self.lanes.rows}x{self.lanes.stream}x{self.lanes.inner}"
        tiles = ", ".join(f"{name} {size}" for name, size in self.tiles)
        return (
            f"{how}; {tiles}; {self.row_subgroups}x{self.column_subgroups} subgroups; "
            f"{self.residence}, {self.buffers} buffered"
            f"{', pipelined' * self.pipelined}{', ping-pong' * self.ping_pong}"
            f"{f', {self.producers} producers' * bool(self.producers)}{', persistent' * self.persistent}"
            f"{', swapped' * self.swapped}"
        )


def maps_of(plan: Plan, index: int) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int]]:
    """The indexing maps of product `index` over the loops (rows, produced, reduced), lhs first."""
    own, other = (0, 2), (2, 1)
    return (other, own, (0, 1)) if plan.steps and plan.steps[index].transposed else (own, other, (0, 1))


def config_of(problem: Problem, plan: Plan, index: int) -> LoweringConfig:
    """The `lowering_config` of product `index`."""
    names = {(0, 2): f"A{index + 1}", (2, 1): f"B{index + 1}"}
    inputs = (plan.transfer(names[loops]) for loops in maps_of(plan, index)[:2])
    # What is stored of a packed operand is promoted, and the operand itself is not.
    packed = {role.name for role in problem.roles if role.tile.packing}
    promoted = tuple(n for n, each in enumerate(inputs) if each.is_staged and each.operand not in packed)
    return replace(_config(plan, index, problem.products[index].reduced), promote_operands=promoted or None)


def _config(plan: Plan, index: int, reduced: str) -> LoweringConfig:
    identity = (0, 1, 2)
    subgroups = Basis((plan.row_subgroups, plan.column_subgroups, 1), identity)
    if plan.lanes is None:
        step = plan.steps[index]
        k_run = None if step.k_run == step.intrinsic.layout(0).element_tile[1] else step.k_run
        return LoweringConfig(mma_kind=step.intrinsic, subgroup_basis=subgroups, k_run=k_run)
    lanes, by_stream = plan.lanes, reduced == STREAM
    return LoweringConfig(
        subgroup_basis=subgroups,
        lane_basis=Basis((lanes.rows, lanes.stream, lanes.inner), (0, 2, 1) if by_stream else identity),
        thread=(1, lanes.run, 1) if by_stream else (1, 1, lanes.run),
    )


def layouts_of(problem: Problem, plan: Plan, index: int) -> tuple[NestedLayout, ...]:
    """The layouts that anchoring gives product `index`: its A, its B and its result."""
    product = problem.products[index]
    bounds = [plan.tile(name) for name in (ROWS, product.produced, product.reduced)]
    return _layouts(plan, index, product.reduced, bounds)


def _layouts(plan: Plan, index: int, reduced: str, bounds: list[int]) -> tuple[NestedLayout, ...]:
    config, maps = _config(plan, index, reduced), maps_of(plan, index)
    if plan.lanes:
        return tuple(lane_layout(bounds, config).project(loops) for loops in maps)
    lhs, rhs, result = contraction_layouts(maps, bounds, config)
    return (rhs, lhs, result) if plan.steps[index].transposed else (lhs, rhs, result)


def anchor_of(problem: Problem, plan: Plan, role: Role) -> NestedLayout:
    layout = layouts_of(problem, plan, role.product)[role.side]
    return layout.project((None, 1)) if ONE in role.tile.dims else _as_stored(layout, role)


def _as_stored(layout: NestedLayout, role: Role) -> NestedLayout:
    return layout.coarsened(role.tile.packing.factors) if role.tile.packing else layout


def roles_of(problem: Problem, plan: Plan) -> tuple[Role, ...]:
    """Those that the plan has a transfer for, in that order."""
    return problem.roles + problem.input_roles * plan.stage_inputs


def roles_and_transfers(problem: Problem, plan: Plan) -> Iterator[tuple[Role, Transfer]]:
    return zip(roles_of(problem, plan), plan.transfers, strict=True)


def fragment_of(problem: Problem, plan: Plan, role: Role) -> NestedLayout:
    """`anchor_of` for one subgroup and one instruction. Many plans share it, which makes it quick."""
    steps = plan.steps[role.product : role.product + 1]
    return _as_stored(_fragments(steps, plan.lanes, problem.products[role.product].reduced)[role.side], role)


@functools.lru_cache(maxsize=1024)
def _fragments(steps: tuple[Step, ...], lanes: Lanes | None, reduced: str) -> tuple[NestedLayout, ...]:
    return _layouts(Plan((), 1, 1, steps, lanes), 0, reduced, [1, 1, 1])


def room_of(plan: Plan, hardware: Hardware) -> float:
    """The cycles of vector work that fit behind the shortest of the plan's matrix instructions."""
    used = (step.intrinsic for step in plan.steps)
    cycles = (hardware.matrix_cycles(each.m, each.n, each.k, each.operand_bits) for each in used)
    return hardware.room_behind(min(cycles, default=0))


def round_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step
