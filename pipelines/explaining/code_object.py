"""What an AMD code object says of its kernels: resources, and the instructions of the main loop."""

from __future__ import annotations

import re
from collections.abc import Mapping

from layout_passes.pipelines.explaining.model import Loop, Measured
from layout_passes.simulator.assembly import read_resources, target_name
from layout_passes.simulator.targets import TARGETS

_MATRIX = ("v_mfma", "v_wmma", "v_smfmac", "v_swmmac")
_TRANSCENDENTAL = ("v_exp", "v_log", "v_rcp", "v_rsq", "v_sqrt", "v_sin", "v_cos")
_CROSS_LANE = ("ds_bpermute", "ds_permute", "ds_swizzle", "v_permlane")
_GLOBAL_LOADS = ("buffer_load", "global_load", "flat_load")
_NO_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc")
_BODY = re.compile(r'^"?(?P<name>[^\s.;][^\n]*?)"?:[^\n:]*\n(?P<code>.*?)^\.Lfunc_end', re.M | re.S)


def measure(intermediates: Mapping[str, bytes]) -> dict[tuple[str, str], Measured]:
    """By target and kernel name. Only the AMD targets that the simulator knows have an entry."""
    found = {}
    for assembly in (data.decode() for name, data in intermediates.items() if name.endswith(".rocmasm")):
        if (arch := target_name(assembly)) not in TARGETS:
            continue
        code = assembly.partition(".amdgpu_metadata")[0]
        bodies = {body["name"]: body["code"] for body in _BODY.finditer(code)}
        for name, used in read_resources(assembly, TARGETS[arch]).items():
            if name in bodies:
                found[arch, name] = Measured(
                    used.vector_registers,
                    used.scalar_registers,
                    used.vector_spills,
                    used.scalar_spills,
                    used.scratch_bytes,
                    used.shared_bytes,
                    used.waves_per_simd,
                    main_loop(bodies[name]),
                )
    return found


def main_loop(code: str) -> Loop:
    """The loop with the most matrix instructions, or else with the most arithmetic."""
    blocks, successors = _blocks(code)
    predecessors: list[list[int]] = [[] for _ in blocks]
    for number, targets in enumerate(successors):
        for target in targets:
            predecessors[target].append(number)
    counted, seen = [], set[int]()
    for start in range(len(blocks)):
        if start not in seen and any(target <= start for target in successors[start]):
            loop = _reached(successors, start) & _reached(predecessors, start)
            seen |= loop
            counted += [_count([word for block in loop for word in blocks[block]], True)] * bool(loop)
    whole = _count([word for block in blocks for word in block], False)
    candidates = [loop for loop in counted if loop.matrix or not whole.matrix]
    return max(candidates, key=lambda loop: (loop.matrix, loop.vector), default=whole)


def _blocks(code: str) -> tuple[list[list[str]], list[list[int]]]:
    """The mnemonics and the successors of each basic block."""
    blocks: list[list[str]] = [[]]
    labels: dict[str, int] = {}
    jumps: list[tuple[int, str]] = []
    for line in code.splitlines():
        word = (line.partition(";")[0].split() or ["."])[0]
        if word.startswith(".LBB") and word.endswith(":"):
            labels[word[:-1]] = len(blocks)
            blocks.append([])
        elif not word.startswith("."):
            blocks[-1].append(word)
            # A long branch names its target in the instructions that compute it.
            jumps += ((len(blocks) - 1, label) for label in re.findall(r"\.LBB\w+", line))
            if word.startswith(("s_cbranch", *_NO_FALL_THROUGH)):
                blocks.append([])
    successors = [
        [] if number + 1 == len(blocks) or "".join(block[-1:]).startswith(_NO_FALL_THROUGH) else [number + 1]
        for number, block in enumerate(blocks)
    ]
    for block_number, label in jumps:
        successors[block_number] += [labels[label]] if label in labels else []
    return blocks, successors


def _reached(edges: list[list[int]], start: int) -> set[int]:
    found, pending = set[int](), list(edges[start])
    while pending:
        if (block := pending.pop()) not in found:
            found.add(block)
            pending += edges[block]
    return found


def _count(mnemonics: list[str], is_loop: bool) -> Loop:
    def having(*prefixes: str) -> list[str]:
        return [mnemonic for mnemonic in mnemonics if mnemonic.startswith(prefixes)]

    reads, writes, loads = (
        having("ds_read", "ds_load"),
        having("ds_write", "ds_store"),
        having(*_GLOBAL_LOADS),
    )
    matrix = len(having(*_MATRIX))
    return Loop(
        is_loop=is_loop,
        matrix=matrix,
        vector=len(having("v_")) - matrix,
        transcendental=len(having(*_TRANSCENDENTAL)),
        shared_reads=len(reads),
        shared_writes=len(writes),
        shared_bytes_per_lane=sum(map(_bytes, reads + writes)),
        cross_lane=len(having(*_CROSS_LANE)) + sum(mnemonic.endswith("_dpp") for mnemonic in mnemonics),
        global_loads=len(loads),
        global_bytes_per_lane=sum(map(_bytes, loads)),
        barriers=mnemonics.count("s_barrier") + mnemonics.count("s_barrier_wait"),
    )


def _bytes(mnemonic: str) -> int:
    """What one lane moves, as in `ds_read2_b64`, `global_load_b128` or `buffer_load_dwordx4`."""
    if bits := re.search(r"_[biu](\d+)", mnemonic):
        return int(bits[1]) // 8 * (2 if re.search(r"read2|write2|_2addr", mnemonic) else 1)
    if words := re.search(r"dword(?:x(\d))?", mnemonic):
        return 4 * int(words[1] or 1)
    return 2 if "short" in mnemonic else 1
