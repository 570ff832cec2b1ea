"""A report as plain values. Its JSON has the same names, and docs/explain.schema.json describes them."""

from __future__ import annotations

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.key_split import KeySplit
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.planning.plan import Plan
from layout_passes.planning.plan_file import plan_to_json
from layout_passes.planning.runners_up import Difference
from layout_passes.simulator.hot_loop.figures import LoopFigures

FORMAT, VERSION = "layout-passes-explanation", 1

Price = Literal["free", "lanes", "shared"]
PRICES: dict[Price, str] = {"free": "free", "lanes": "across lanes", "shared": "through shared memory"}


@dataclass(frozen=True)
class Sizes:
    """None is a size that is known only at run time."""

    batch: int | None
    m: int | None
    n: int | None
    k: int | None


@dataclass(frozen=True)
class NamedIntrinsic:
    """A matrix instruction whose layouts we do not have, such as a scaled MFMA."""

    name: str


@dataclass(frozen=True)
class Contraction:
    """`operands` names the anchors of the M x K input, the K x N input and the result."""

    name: str
    location: str | None
    types: tuple[str, ...]
    sizes: Sizes | None
    tile: Sizes | None
    intrinsic: Intrinsic | NamedIntrinsic | None
    transposed: bool = False
    operands: tuple[str | None, ...] = (None, None, None)


@dataclass(frozen=True)
class TileReport:
    """An anchor, or a layout that was asked about. `axes` names its dimensions."""

    name: str
    layout: NestedLayout
    subgroups: int
    lanes: int
    axes: tuple[str, ...]
    type: str | None = None
    location: str | None = None


@dataclass(frozen=True)
class Change:
    """How a tile gets from the anchor `source`, or from memory if that is None, to the anchor `to`."""

    source: str | None
    to: str
    price: Price
    reason: str


@dataclass(frozen=True)
class BankTraffic:
    """One subgroup's writes or reads of a buffer, by the bank model, and the slowest phase among them."""

    direction: Literal["write", "read"]
    instruction: str
    instructions: int
    bytes_per_lane: int
    cycles: float
    conflict_free_cycles: float
    banks: int
    phase_lanes: tuple[int, ...]
    phase_addresses: tuple[int, ...]


@dataclass(frozen=True)
class BufferReport:
    """A tile in shared memory, named after the anchor that reads it."""

    name: str
    axes: tuple[str, ...]
    layout: SharedLayout
    copies: int
    assumed: bool
    transfers: tuple[BankTraffic, ...]


@dataclass(frozen=True)
class Loop:
    """The instructions in the main loop, or in all of a kernel that has no loop."""

    is_loop: bool
    matrix: int
    vector: int
    transcendental: int
    shared_reads: int
    shared_writes: int
    shared_bytes_per_lane: int
    cross_lane: int
    global_loads: int
    global_bytes_per_lane: int
    barriers: int


@dataclass(frozen=True)
class Measured:
    """Read from the code object."""

    vector_registers: int
    scalar_registers: int
    vector_spills: int
    scalar_spills: int
    scratch_bytes: int
    shared_bytes: int
    subgroups_per_simd: float
    loop: Loop


@dataclass(frozen=True)
class BusyCycles:
    """Over a whole launch, of the average SIMD's matrix core and vector unit, and a unit's shared memory."""

    matrix: float
    vector: float
    shared: float


@dataclass(frozen=True)
class CandidateReport:
    """A plan and the cost model's terms for it. The chosen plan has a `relative_cost` of 1."""

    plan: Plan
    relative_cost: float
    mma_cycles: float
    alu_cycles: float
    shared_cycles: float
    registers: int
    shared_bytes: int
    subgroups_per_simd: int
    workgroups: int
    fill: float
    bottleneck: str
    lost_because: str | None
    steps: float
    busy_cycles: BusyCycles
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class Estimated:
    """What models say. None of it was measured."""

    bottleneck: str | None = None
    basis: str | None = None
    chosen: CandidateReport | None = None
    runners_up: tuple[CandidateReport, ...] = ()


@dataclass(frozen=True)
class TiledSize:
    """A size of a planned kernel. If it is dynamic, `size` is None and the cost model takes `assumed`."""

    name: str
    size: int | None
    assumed: int
    tile: int
    over: str  # What takes its tiles: "workgroups", "steps" or "nothing".


@dataclass(frozen=True)
class RoleReport:
    """An operand or result, by the `name` that the plan's transfers and schedule use, and by its anchor's."""

    name: str
    anchor: str | None
    kind: str
    dims: tuple[str, ...]
    element_bytes: int


@dataclass(frozen=True)
class WorkDivision:
    """How a plan divides a kernel's work. `band_keeps` is None where the cost model counts on no band."""

    sizes: tuple[TiledSize, ...]
    band_keeps: float | None
    skips_tiles: bool
    mask_bytes: int
    key_mask_bytes: int
    spare_registers: int
    roles: tuple[RoleReport, ...]


@dataclass(frozen=True)
class Split(KeySplit):
    """`merged_by` names the kernel that merges the parts, where only one can be meant."""

    merged_by: str | None = None


@dataclass(frozen=True)
class Merge:
    """What a kernel that merges split keys does. `of` names the attention, where only one can be meant."""

    parts: int
    of: str | None = None


@dataclass(frozen=True)
class KernelReport:
    name: str
    location: str | None
    target: str | None
    pipeline: str | None
    subgroups: int | None
    subgroup_size: int | None
    contractions: tuple[Contraction, ...] = ()
    anchors: tuple[TileReport, ...] = ()
    changes: tuple[Change, ...] = ()
    buffers: tuple[BufferReport, ...] = ()
    chosen_by: Literal["planner", "plan file", "iree", "user", "input"] = "input"
    why: str = ""
    obstacle: str | None = None
    measured: Measured | None = None
    estimated: Estimated = Estimated()
    notes: tuple[str, ...] = ()
    work: WorkDivision | None = None
    split: Split | None = None
    merge: Merge | None = None
    product: str | None = None  # The record that it was compiled for, if not the architecture's own.
    units: int | None = None
    hot_loop: LoopFigures | None = None

    def anchor(self, name: str | None) -> TileReport | None:
        return next((tile for tile in self.anchors if tile.name == name), None)


@dataclass(frozen=True)
class OtherCompile:
    """The same program compiled another way. `error` is set if that failed."""

    label: str
    kernels: tuple[KernelReport, ...]
    error: str | None = None


@dataclass(frozen=True)
class ListedIntrinsic:
    name: str
    m: int
    n: int
    k: int
    blocks: int
    types: tuple[str, ...]
    subgroup_size: int
    planner_uses: bool | None


@dataclass(frozen=True)
class ElementAnswer:
    """Each of `lanes`, in each of `subgroups`, holds `element` in `register`."""

    kernel: str | None
    tile: str
    element: tuple[int, ...]
    subgroups: tuple[int, ...]
    lanes: tuple[int, ...]
    register: int


@dataclass(frozen=True)
class LaneAnswer:
    """A lane holds every combination of `indices`, which has a list for each dimension."""

    kernel: str | None
    tile: str
    subgroup: int
    lane: int
    indices: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Report:
    subject: str
    kernels: tuple[KernelReport, ...] = ()
    comparison: OtherCompile | None = None
    tiles: tuple[TileReport, ...] = ()
    intrinsics: tuple[ListedIntrinsic, ...] = ()
    element_answers: tuple[ElementAnswer, ...] = ()
    lane_answers: tuple[LaneAnswer, ...] = ()
    warnings: tuple[str, ...] = ()


def to_json(value: Any) -> Any:
    if isinstance(value, Intrinsic | NamedIntrinsic):
        return value.name
    if isinstance(value, Plan):
        return plan_to_json(value)
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    if not is_dataclass(value):
        return value
    members = {field.name: to_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, NestedLayout):
        return {"shape": list(value.shape), **members}
    return {"format": FORMAT, "version": VERSION, **members} if isinstance(value, Report) else members
