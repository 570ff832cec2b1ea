"""Counts and estimates for the hot loop of each kernel of a compile. None of them is a time.

Take this loop on gfx942, where the MFMA takes 32 cycles and leaves the last 28 open to vector work:

    mfma_32x32x8, exp, exp      32 vector cycles, of which 28 are hidden
    mfma_32x32x8, ds_read, add   4 vector cycles, all hidden

It has 64 matrix cycles. So for 1,024 of them it has 576 vector cycles and 16 LDS instructions. 32 of its 36
vector cycles are hidden, and its longest bare stretch is 32.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layout_passes.host.errors import UnsupportedError
from layout_passes.simulator.assembly import KernelAssembly, Resources, read_kernels
from layout_passes.simulator.hot_loop import timeline
from layout_passes.simulator.hot_loop.demands import Demand, demand_of
from layout_passes.simulator.hot_loop.hot_path import hot_path
from layout_passes.simulator.hot_loop.rates import SIMDS, Latencies, rates_of
from layout_passes.simulator.listing import MATRIX, TRANSCENDENTAL, basic_blocks

__all__ = ["Latencies", "LoopCounts", "LoopEstimates", "LoopFigures", "figures_of", "loop_figures"]

_PER = 1024  # Matrix cycles, so that loops of different lengths compare.
_ASSUMED = Latencies()

_NO_MATRIX = "The kernel has no matrix instruction."
_NO_LOOP = "The kernel's matrix instructions are in no loop."
_RDNA = (
    "Nothing is hidden on RDNA, where a WMMA and vector work do not overlap. "
    "The use of the matrix cores is left out, as its estimate is no guide there."
)
_NO_SOFTMAX = (
    "The use of the matrix cores is left out, as its estimate is no guide for a loop without a softmax: "
    "it knows no caches, and a matmul depends on them."
)


@dataclass(frozen=True)
class LoopCounts:
    """Of one wave's instructions on the hot path, with the cycles of each at its peak rate."""

    matrix_cycles: int
    """Of one trip."""
    vector_cycles: float
    """Per 1,024 matrix cycles."""
    lds_instructions: float
    """Per 1,024 matrix cycles."""
    hidden: float | None
    """The share of the vector cycles that fit behind the wave's own matrix instructions. None on RDNA."""
    longest_bare_stretch: int
    """The most vector cycles between two matrix instructions."""
    ping_pong: bool


@dataclass(frozen=True)
class LoopEstimates:
    lds_stalls: float
    """Per 1,024 matrix cycles: the waits for LDS that hold up a wave which is alone on its SIMD."""
    matrix_use: float | None
    """The share of cycles in which the matrix cores work. None where the estimate is no guide."""
    latencies: Latencies


@dataclass(frozen=True)
class LoopFigures:
    counts: LoopCounts | None
    estimates: LoopEstimates | None
    left_out: str | None
    """Why any figure is None."""


def loop_figures(files: Mapping[str, bytes], latencies: Latencies = _ASSUMED) -> dict[str, LoopFigures]:
    """By kernel name, for the `intermediates` of a compile for one target."""
    return {kernel.name: figures_of(kernel, latencies) for kernel in read_kernels(files)}


def figures_of(kernel: KernelAssembly, latencies: Latencies = _ASSUMED) -> LoopFigures:
    resources = kernel.resources
    blocks, rates = basic_blocks(kernel.code), rates_of(kernel.target, resources.wave_size)
    if (path := hot_path(blocks)) is None:
        mnemonics = (each.mnemonic for block in blocks.values() for each in block.instructions)
        return LoopFigures(
            None, None, _NO_LOOP if any(m.startswith(MATRIX) for m in mnemonics) else _NO_MATRIX
        )
    try:
        loop = [demand_of(each, rates) for each in path.instructions]
    except UnsupportedError as error:
        return LoopFigures(None, None, f"The loop cannot be counted, as {error}.")

    meets = any(each.kind == "barrier" for each in loop)
    residents = _residents(resources, is_staggered=path.has_optional_barrier and meets)
    counts = _count(loop, residents.ping_pong, can_hide=not rates.is_rdna)
    has_softmax = any(each.mnemonic.startswith(TRANSCENDENTAL) for each in path.instructions)
    left_out = _RDNA if rates.is_rdna else None if has_softmax else _NO_SOFTMAX
    # With less than a wave for each, some SIMDs stand idle.
    occupied = min(resources.waves_per_simd, 1)
    use = None if left_out else occupied * timeline.matrix_use(loop, residents, latencies)
    stalls = timeline.lds_stalls(loop, latencies) * _PER / counts.matrix_cycles
    return LoopFigures(counts, LoopEstimates(stalls, use, latencies), left_out)


def _residents(resources: Resources, is_staggered: bool) -> timeline.Residents:
    waves_each = max(resources.workgroup_threads // resources.wave_size // SIMDS, 1)
    workgroups = max(int(resources.waves_per_simd) // waves_each, 1)
    return timeline.Residents(workgroups, waves_each, ping_pong=is_staggered and waves_each > 1)


def _count(loop: Sequence[Demand], ping_pong: bool, can_hide: bool) -> LoopCounts:
    stretches, hidden = [], 0
    for matrix, followers in _behind_each_matrix(loop):
        stretches.append(sum(each.cycles for each in followers))
        # A wave issues in order, so an instruction that needs the matrix core holds up those after it.
        beside = itertools.takewhile(lambda each: "matrix" not in each.needs, followers)
        hidden += min(sum(each.cycles for each in beside), matrix.open_cycles)
    matrix_cycles, vector_cycles = timeline.matrix_cycles(loop), sum(stretches)
    return LoopCounts(
        matrix_cycles=matrix_cycles,
        vector_cycles=vector_cycles * _PER / matrix_cycles,
        lds_instructions=sum(each.kind == "lds" for each in loop) * _PER / matrix_cycles,
        hidden=hidden / max(vector_cycles, 1) if can_hide else None,
        longest_bare_stretch=max(stretches),
        ping_pong=ping_pong,
    )


def _behind_each_matrix(loop: Sequence[Demand]) -> list[tuple[Demand, list[Demand]]]:
    """Each matrix instruction, with the vector work up to the next. The last's runs on into the next trip."""
    found: list[tuple[Demand, list[Demand]]] = []
    leading: list[Demand] = []
    for demand in loop:
        if demand.kind == "matrix":
            found.append((demand, []))
        elif demand.kind == "vector":
            (found[-1][1] if found else leading).append(demand)
    found[-1][1].extend(leading)
    return found
