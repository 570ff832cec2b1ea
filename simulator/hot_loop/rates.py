"""How many cycles an instruction keeps a SIMD's units, on each generation of AMD GPU.

Sources:
- Matrix cycles, and how many of them shut out vector work: AMD's Matrix Instruction Calculator 1.3.2.
- CDNA4, which that does not cover: matrix cycles follow from AMD's peak rates, with f32 and f64 shutting out
  vector work as on CDNA3. The rest is from ROCm/gfx950-gluon-tutorials, as is the depth of the LDS queue.
- Elsewhere a transcendental runs at a quarter of the rate, and the LDS of a CDNA CU serves 32 banks a cycle.
- Assumed: RDNA's LDS rate, the rate of global memory, the cost of a barrier, and the latencies.

None was timed for this project.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from layout_passes.simulator.listing import Instruction
from layout_passes.simulator.targets import SimulatedGpu

SIMDS = 4
LDS_QUEUE = 8  # Accesses that a SIMD can have waiting for the LDS.
GLOBAL_BYTES_PER_CYCLE = 64
BARRIER_CYCLES = 8


@dataclass(frozen=True)
class Latencies:
    """The cycles from the end of an access's transfer until a wave can use it."""

    lds: int = 64
    global_memory: int = 500


@dataclass(frozen=True)
class MatrixRate:
    """Of the instructions in which `pattern` is found."""

    pattern: str
    cycles: int
    open_cycles: int = 0
    """The last of its cycles, in which the vector unit can do other work."""


@dataclass(frozen=True)
class Rates:
    lanes: int
    issue_cycles: int
    """From one instruction of a wave to its next, which is also what plain vector arithmetic takes."""
    transcendental_cycles: int
    lds_bytes_per_cycle: int
    matrix: tuple[MatrixRate, ...]
    """The first that matches counts."""
    is_rdna: bool = False

    def of_matrix(self, instruction: Instruction) -> MatrixRate | None:
        text = " ".join(instruction)
        return next((rate for rate in self.matrix if re.search(rate.pattern, text)), None)


def _by_size(small: int, shut: int, before: str = "_", after: str = "") -> tuple[MatrixRate, MatrixRate]:
    """16x16 takes `small` cycles, and 32x32 twice as many. The first `shut` shut out vector work."""
    return (
        MatrixRate(rf"{before}16x16x\d+{after}", small, max(small - shut, 0)),
        MatrixRate(rf"{before}32x32x\d+{after}", 2 * small, max(2 * small - shut, 0)),
    )


_ALL = 64  # No instruction takes longer.


def _early_cdna(shut: int) -> Rates:
    doubles = MatrixRate("_f64_16x16", 32), MatrixRate("_f64_4x4", 16)
    return Rates(64, 4, 16, 128, (*doubles, MatrixRate("_4x4x", 8, 8 - shut), *_by_size(32, shut)))


def _late_cdna(shut: int) -> tuple[MatrixRate, ...]:
    return (
        MatrixRate("_f64_16x16", 32),
        MatrixRate("_f64_4x4", 16),
        MatrixRate("_4x4x1_16b_f32", 8),
        MatrixRate("_4x4x", 8, 8 - shut),
        *_by_size(32, _ALL, after=r"(_\db)?_f32"),
        *_by_size(32, shut, after=r"_\db_"),  # Several blocks at once.
        *_by_size(16, 8, before=r"smfmac_\w+_"),
        *_by_size(16, shut),
    )


_CDNA4_ONLY = (
    MatrixRate("_f64_16x16", 64),
    MatrixRate("_f64_4x4", 32),
    # These name their operands' formats last. From 2 up, a format has 6 or 4 bits.
    *_by_size(16, 8, after="_f8f6f4 .*cbsz:[2-4] blgp:[2-4]"),
    *_by_size(32, 8, after="_f8f6f4"),
)
_RDNA3 = Rates(32, 1, 4, 256, (MatrixRate("_iu4", 16), MatrixRate("_16x16x16", 32)), is_rdna=True)
_RATES = {
    "gfx908": _early_cdna(shut=8),
    "gfx90a": _early_cdna(shut=4),
    "gfx942": Rates(64, 4, 16, 128, _late_cdna(shut=4)),
    "gfx950": Rates(64, 4, 8, 256, (*_CDNA4_ONLY, *_late_cdna(shut=8))),
    "rdna3": _RDNA3,
    "rdna4": replace(_RDNA3, matrix=(MatrixRate(r"x\d+_b?f16", 16), MatrixRate(r"x\d+_(iu|fp8|bf8)", 8))),
}


def rates_of(target: SimulatedGpu, wave_size: int) -> Rates:
    rates = _RATES[target.name if target.matrix_unit == "cdna" else target.matrix_unit]
    passes = wave_size // rates.lanes  # RDNA takes a wave of 64 as two halves.
    return replace(
        rates,
        lanes=wave_size,
        issue_cycles=rates.issue_cycles * passes,
        transcendental_cycles=rates.transcendental_cycles * passes,
    )
