"""What an AMD code object says of its kernels: resources, and the instructions of the main loop."""

from __future__ import annotations

from collections.abc import Iterable

from layout_passes.pipelines.explaining.model import Loop, Measured
from layout_passes.simulator.assembly import KernelAssembly
from layout_passes.simulator.control_flow import reached, reversed_edges
from layout_passes.simulator.listing import (
    BARRIERS,
    MATRIX,
    TRANSCENDENTAL,
    basic_blocks,
    bytes_per_lane,
)

_CROSS_LANE = ("ds_bpermute", "ds_permute", "ds_swizzle", "v_permlane")
_GLOBAL_LOADS = ("buffer_load", "global_load", "flat_load")


def measure(kernel: KernelAssembly) -> Measured:
    used = kernel.resources
    return Measured(
        used.vector_registers,
        used.scalar_registers,
        used.vector_spills,
        used.scalar_spills,
        used.scratch_bytes,
        used.shared_bytes,
        used.waves_per_simd,
        main_loop(kernel.code),
    )


def main_loop(code: str) -> Loop:
    """The loop with the most matrix instructions, or else with the most arithmetic."""
    blocks = basic_blocks(code)
    successors = {label: block.successors for label, block in blocks.items()}
    predecessors = reversed_edges(successors)

    def mnemonics(labels: Iterable[str]) -> list[str]:
        return [each.mnemonic for label in labels for each in blocks[label].instructions]

    counted, passed, in_loops = [], set[str](), set[str]()
    for label, targets in successors.items():
        passed.add(label)
        if label not in in_loops and not passed.isdisjoint(targets):
            loop = reached(successors, targets) & reached(predecessors, predecessors[label])
            in_loops |= loop
            counted += [_count(mnemonics(loop), True)] * bool(loop)
    whole = _count(mnemonics(blocks), False)
    candidates = [loop for loop in counted if loop.matrix or not whole.matrix]
    return max(candidates, key=lambda loop: (loop.matrix, loop.vector), default=whole)


def _count(mnemonics: list[str], is_loop: bool) -> Loop:
    def having(*prefixes: str) -> list[str]:
        return [mnemonic for mnemonic in mnemonics if mnemonic.startswith(prefixes)]

    reads, writes, loads = (
        having("ds_read", "ds_load"),
        having("ds_write", "ds_store"),
        having(*_GLOBAL_LOADS),
    )
    matrix = len(having(*MATRIX))
    return Loop(
        is_loop=is_loop,
        matrix=matrix,
        vector=len(having("v_")) - matrix,
        transcendental=len(having(*TRANSCENDENTAL)),
        shared_reads=len(reads),
        shared_writes=len(writes),
        shared_bytes_per_lane=sum(map(bytes_per_lane, reads + writes)),
        cross_lane=len(having(*_CROSS_LANE)) + sum(mnemonic.endswith("_dpp") for mnemonic in mnemonics),
        global_loads=len(loads),
        global_bytes_per_lane=sum(map(bytes_per_lane, loads)),
        barriers=sum(mnemonic in BARRIERS for mnemonic in mnemonics),
    )
