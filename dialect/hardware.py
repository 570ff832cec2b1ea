"""A GPU as one record, and the record of each architecture. docs/gpus.md gives the figures' sources.

An architecture's record is sized for its largest product. `products.py` refines it for the others, and
`target.py` reads it from IR.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from layout_passes.dialect.intrinsic import Intrinsic

__all__ = ["HARDWARE", "Banking", "Hardware", "Limits", "bits_of"]


def bits_of(element_type: str) -> int:
    """The storage width of an MLIR scalar type."""
    if element_type.startswith("f8"):
        return 8
    return 64 if element_type == "index" else int(element_type.lstrip("bfisu").partition("E")[0])


@dataclass(frozen=True)
class Banking:
    """How one width of shared-memory access is served: lanes conflict only within a phase."""

    phases: tuple[tuple[int, ...], ...]
    banks: int = 32


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The part of a record that a target attribute states. Of a GPU with no record it is all that is known.

    The fields that are not compared are those that only the guards read.
    """

    arch: str
    shared_bytes_per_workgroup: int
    is_native: bool = True  # Reached through ROCm or CUDA. Vulkan has the same GPUs, but other pipelines.
    iree_intrinsics: tuple[Intrinsic, ...] = field(default=(), compare=False)  # The virtual ones too.
    subgroup_sizes: tuple[int, ...] = field(default=(32, 64), compare=False)
    max_workgroup_sizes: tuple[int, ...] = field(default=(1024, 1024, 1024), compare=False)
    max_threads: int = field(default=1024, compare=False)

    @property
    def loads_directly(self) -> bool:
        """Whether IREE honours `use_global_load_dma`, which it does on CDNA4."""
        return self.arch.startswith("gfx95")


@dataclass(frozen=True, kw_only=True)
class Hardware(Limits):
    """One GPU. A `unit` is what holds a workgroup: a CU, an RDNA WGP or an SM."""

    name: str = field(default="", compare=False)  # What `--target` takes for exactly this record.
    iree_name: str = field(default="", compare=False)  # The nearest GPU that IREE has a name for.
    dialect: Literal["rocdl", "nvvm"]  # Whose ops reach what MLIR has no neutral op for.
    matrix_op: Literal["mfma", "wmma", "mma.sync", "wgmma"]
    intrinsics: tuple[Intrinsic, ...]  # Those that the planner chooses from.
    scaled_intrinsics: tuple[Intrinsic, ...] = ()  # Those for two operands in MXFP4.
    subgroup_size: int
    units: int
    chiplets: int = 1  # Each has its share of the units and of the cache, and they take workgroups in turn.
    clock_ghz: float
    memory_gb_per_s: float
    cache_bytes: int
    register_file: int  # Per lane of one SIMD.
    register_granule: int
    max_registers: int
    max_subgroups_per_simd: int
    shared_bytes_per_unit: int
    shared_bytes_per_cycle: int
    reads: tuple[Banking, Banking, Banking]  # For 4 bytes or fewer, 8 and 16.
    writes: tuple[Banking, Banking, Banking]
    flops_per_cycle: tuple[tuple[int, int], ...]  # Of one SIMD's matrix core, by the operands' bits.
    async_flops_per_cycle: int = 0  # Likewise, with an asynchronous instruction on 16-bit operands.
    full_rate_bytes: int  # An instruction whose lhs has fewer bytes per lane runs below that rate.
    alu_cycles: float  # For one vector instruction of a whole subgroup.
    exp_cycles: float
    narrowing_instructions: float = 0.5  # For each f32 that becomes part of a pair of 16-bit floats.
    converts_to_bf16: bool = False  # Whether it has an instruction for that.
    mma_blocks_alu: bool = False
    mma_issue_cycles: float = 1  # For which a matrix instruction holds up the vector unit, if not throughout.
    mma_flushes_subnormals: bool = False  # Whether the matrix cores take a subnormal f16 for zero.
    buffer_loads: bool = True  # Whether loads past a bound give zero, and such stores are dropped.
    copy_paths: tuple[str, ...] = ()  # Those of `isa.COPY_PATHS` that it has besides the plain one.
    matrix_reads: tuple[str, ...] = ()  # Likewise, of `isa.READS`.
    # Whether a lane keeps its intrinsic's short runs, which suit a matrix read and not global memory.
    keeps_short_runs: bool = False
    most_grid_threads: int = (1 << 32) - 1  # In one launch.
    repeated_writes_race: bool = False  # Whether threads may not write even one value to one shared address.
    shared_bytes_reserved: int = 0  # By the driver, per workgroup.
    most_subgroups_asked: int = 2  # Per SIMD, of the register allocator. It finds room for more by itself.
    simds: int = 4
    is_timed: bool = False  # Whether its plans have been timed against IREE's kernels, and not only counted.

    def __hash__(self) -> int:
        """The planner's caches hash a record for each candidate, so this leaves the tables out."""
        return hash((self.arch, self.units))

    @property
    def device(self) -> Literal["hip", "cuda"]:
        """IREE's HAL device, which is also the runtime's driver."""
        return "hip" if self.dialect == "rocdl" else "cuda"

    def subgroups_per_simd(self, registers: int) -> int:
        rounded = -(-registers // self.register_granule) * self.register_granule
        return min(self.max_subgroups_per_simd, self.register_file // rounded)

    def matrix_cycles(self, m: int, n: int, k: int, bits: int) -> float:
        """For which an instruction of that shape, on operands of `bits`, occupies a matrix core."""
        lane_bytes = m * k * bits / 8 / self.subgroup_size
        share = min(1, lane_bytes / self.full_rate_bytes) if bits < 32 else 1
        return 2 * m * n * k / (dict(self.flops_per_cycle)[bits] * share)

    def room_behind(self, matrix_cycles: float) -> float:
        """The cycles of vector work that can run beside such an instruction."""
        return 0 if self.mma_blocks_alu else max(0, matrix_cycles - self.mma_issue_cycles)

    def banking(self, size: int, write: bool) -> Banking:
        """The phases of an access of `size` bytes per lane."""
        return (self.writes if write else self.reads)[max(size, 4).bit_length() - 3]


def _runs(lanes: int, length: int, banks: int = 32) -> Banking:
    return Banking(tuple(tuple(range(start, start + length)) for start in range(0, lanes, length)), banks)


def _quads(lanes: int, groups: tuple[tuple[int, ...], ...], banks: int = 32) -> Banking:
    """Phases made of runs of four lanes, given by their first lanes and repeated every 32."""
    phases = (
        tuple(half + start + i for start in group for i in range(4))
        for half in range(0, lanes, 32)
        for group in groups
    )
    return Banking(tuple(phases), banks)


def _in_runs(lanes: int) -> tuple[Banking, Banking, Banking]:
    return _runs(lanes, 32), _runs(lanes, 16), _runs(lanes, 8)


def _named(prefix: str, shapes: str, types: str) -> tuple[Intrinsic, ...]:
    return tuple(
        Intrinsic(f"{prefix}_{'I32' if kind == 'I8' else 'F32'}_{shape}_{kind}")
        for shape in shapes.split()
        for kind in types.split()
    )


def _like(record: Hardware, arch: str, **changes: Any) -> Hardware:
    return replace(record, **{"arch": arch, "name": arch, "iree_name": arch, **changes})


_CROSSED = ((0, 20), (4, 16), (8, 28), (12, 24))
_CDNA = _named("MFMA", "16x16x16 32x32x8", "F16 BF16") + _named("MFMA", "16x16x4", "F32")

_GFX942 = Hardware(
    arch="gfx942",
    name="gfx942",
    iree_name="gfx942",
    dialect="rocdl",
    matrix_op="mfma",
    intrinsics=_CDNA + _named("MFMA", "16x16x32 32x32x16", "F8E4M3FNUZ F8E5M2FNUZ I8"),
    subgroup_size=64,
    units=304,
    chiplets=8,
    clock_ghz=2.1,
    memory_gb_per_s=5300,
    cache_bytes=32 << 20,
    register_file=512,
    register_granule=8,
    max_registers=512,
    max_subgroups_per_simd=8,
    shared_bytes_per_unit=65536,
    shared_bytes_per_workgroup=65536,
    shared_bytes_per_cycle=128,
    reads=(_runs(64, 32), _runs(64, 16), _quads(64, _CROSSED)),
    writes=_in_runs(64),
    flops_per_cycle=((8, 1024), (16, 512), (32, 64)),
    full_rate_bytes=8,
    alu_cycles=4,
    exp_cycles=16,
    narrowing_instructions=1.5,
    mma_issue_cycles=4,
)

_GFX950 = _like(
    _GFX942,
    "gfx950",
    intrinsics=_CDNA
    + _named("MFMA", "16x16x32 32x32x16", "F16 BF16 F8E4M3FN F8E5M2 I8")
    + _named("MFMA", "16x16x128 32x32x64", "F8E4M3FN F8E5M2")
    + _named("MFMA", "16x16x64 32x32x32", "I8"),
    scaled_intrinsics=_named("MFMA_SCALE", "16x16x128 32x32x64", "MXFP4"),
    units=256,
    clock_ghz=2.4,
    memory_gb_per_s=8000,
    shared_bytes_per_unit=163840,
    shared_bytes_per_workgroup=163840,
    shared_bytes_per_cycle=256,
    reads=(_runs(64, 64, 64), _runs(64, 32, 64), _quads(64, ((0, 12, 20, 24), (4, 8, 16, 28)), 64)),
    flops_per_cycle=((4, 4096), (8, 2048), (16, 1024), (32, 64)),
    full_rate_bytes=16,
    exp_cycles=8,
    narrowing_instructions=0.5,
    converts_to_bf16=True,
    mma_issue_cycles=8,
    copy_paths=("direct-to-lds",),
    matrix_reads=("transpose",),
)

# CDNA2 has the four-wide bf16 instructions, as `_1k`, although IREE does not list them for it.
_GFX90A = _like(
    _GFX942,
    "gfx90a",
    intrinsics=_CDNA + _named("MFMA", "16x16x16 32x32x8", "I8"),
    units=110,
    chiplets=1,
    clock_ghz=1.7,
    memory_gb_per_s=1600,
    cache_bytes=8 << 20,
    flops_per_cycle=((8, 256), (16, 256), (32, 64)),
    full_rate_bytes=4,
    mma_flushes_subnormals=True,
)

# CDNA1 has two files of 256, in granules of 4: one for matrix results, and one for all else. The fuller one
# limits the waves. The planner has one count, of which LLVM puts about two thirds there, so these are 3/2.
_GFX908 = _like(
    _GFX90A,
    "gfx908",
    intrinsics=_named("MFMA", "16x16x16 32x32x8", "F16 I8")
    + _named("MFMA", "16x16x8 32x32x4", "BF16")
    + _named("MFMA", "16x16x4", "F32"),
    units=120,
    clock_ghz=1.5,
    memory_gb_per_s=1230,
    register_file=384,
    register_granule=6,
    max_registers=384,
    max_subgroups_per_simd=10,
    flops_per_cycle=((8, 512), (16, 256), (32, 64)),  # No i8 instruction is wide enough to reach its rate.
    full_rate_bytes=8,
    mma_flushes_subnormals=False,
)

_GFX1100 = Hardware(
    arch="gfx1100",
    name="gfx1100",
    iree_name="gfx1100",
    dialect="rocdl",
    matrix_op="wmma",
    intrinsics=_named("WMMAR3", "16x16x16", "F16 BF16 I8"),
    subgroup_size=32,
    units=48,
    clock_ghz=2.5,
    memory_gb_per_s=960,
    cache_bytes=96 << 20,
    register_file=1536,
    register_granule=24,
    max_registers=256,
    max_subgroups_per_simd=16,
    shared_bytes_per_unit=131072,
    shared_bytes_per_workgroup=65536,
    shared_bytes_per_cycle=256,
    reads=(_runs(32, 32), _runs(32, 16), _quads(32, _CROSSED)),
    writes=_in_runs(32),
    flops_per_cycle=((8, 256), (16, 256)),
    full_rate_bytes=4,
    alu_cycles=1,
    exp_cycles=4,
    mma_blocks_alu=True,
)

_GFX1201 = _like(
    _GFX1100,
    "gfx1201",
    intrinsics=_named("WMMAR4", "16x16x16", "F16 BF16 F8E4M3FN F8E5M2 I8"),
    units=32,
    clock_ghz=2.97,
    memory_gb_per_s=640,
    cache_bytes=64 << 20,
    reads=_in_runs(32),
    flops_per_cycle=((8, 1024), (16, 512)),
)

_SMALL_FILE = replace(_GFX1100, register_file=1024, register_granule=16)


def _sized(record: Hardware, arch: str, units: int, ghz: float, gb_per_s: int, cache_mib: int) -> Hardware:
    return _like(
        record, arch, units=units, clock_ghz=ghz, memory_gb_per_s=gb_per_s, cache_bytes=cache_mib << 20
    )


_SMALLER_RDNA = (
    _sized(_GFX1100, "gfx1101", 30, 2.43, 620, 64),
    replace(_sized(_SMALL_FILE, "gfx1102", 16, 2.66, 288, 32), iree_name="gfx1101"),
    _sized(_SMALL_FILE, "gfx1103", 6, 2.7, 90, 2),
    _sized(_SMALL_FILE, "gfx1150", 8, 2.9, 120, 2),
    _sized(_GFX1100, "gfx1151", 20, 2.9, 256, 32),
    _sized(_GFX1201, "gfx1200", 16, 3.13, 320, 32),
)

# sm_80 code, sized for the H100 and H200 that it is timed on.
_SM_80 = Hardware(
    arch="sm_80",
    name="sm_80",
    iree_name="sm_80",
    dialect="nvvm",
    matrix_op="mma.sync",
    intrinsics=_named("NV_MMA_SYNC", "16x8x16", "F16 BF16"),
    subgroup_size=32,
    units=132,
    clock_ghz=1.75,
    memory_gb_per_s=3000,
    cache_bytes=50 << 20,
    register_file=512,
    register_granule=8,
    max_registers=255,
    max_subgroups_per_simd=16,
    shared_bytes_per_unit=233472,
    shared_bytes_per_workgroup=166912,
    shared_bytes_per_cycle=128,
    reads=_in_runs(32),
    writes=_in_runs(32),
    flops_per_cycle=((16, 680),),
    full_rate_bytes=16,
    alu_cycles=1,
    exp_cycles=4,
    converts_to_bf16=True,
    buffer_loads=False,
    copy_paths=("cp.async",),
    matrix_reads=("ldmatrix",),
    keeps_short_runs=True,
    most_grid_threads=1 << 41,
    repeated_writes_race=True,
    is_timed=True,
    shared_bytes_reserved=1024,
    most_subgroups_asked=4,
)

# Hopper's own instructions. It keeps those of sm_80, for what is too small for a warpgroup.
_SM_90A = replace(
    _SM_80,
    arch="sm_90a",
    name="sm_90a",
    matrix_op="wgmma",
    intrinsics=_named("NV_WGMMA", "64xNx16", "F16 BF16") + _SM_80.intrinsics,
    shared_bytes_per_workgroup=232448,
    async_flops_per_cycle=1024,
    copy_paths=("tma", "cp.async"),
    matrix_reads=("ldmatrix", "descriptor"),
)

_AMD = sorted(
    (_GFX908, _GFX90A, _GFX942, _GFX950, _GFX1100, _GFX1201, *_SMALLER_RDNA),
    key=lambda record: int(record.arch[3:], 16),
)

HARDWARE = {record.arch: record for record in (*_AMD, _SM_80, _SM_90A)}
