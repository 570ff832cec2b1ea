"""LLVM's assembly for AMD GPUs as kernels, basic blocks and instructions."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

MATRIX = ("v_mfma", "v_wmma", "v_smfmac", "v_swmmac")
TRANSCENDENTAL = ("v_exp", "v_log", "v_rcp", "v_rsq", "v_sqrt", "v_sin", "v_cos")
BARRIERS = ("s_barrier", "s_barrier_wait")  # RDNA4 signals first, and only its wait holds a wave up.

_NO_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc")
_FUNCTION = re.compile(r'^"?(?P<name>[^\s.;][^\n]*?)"?:[^\n:]*\n(?P<code>.*?)^\.Lfunc_end', re.M | re.S)


class Instruction(NamedTuple):
    mnemonic: str
    operands: str = ""


@dataclass(frozen=True)
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)


def kernel_code(assembly: str) -> dict[str, str]:
    """The lines of each kernel, by its name."""
    return {
        each["name"]: each["code"] for each in _FUNCTION.finditer(assembly.partition(".amdgpu_metadata")[0])
    }


def basic_blocks(code: str) -> dict[str, Block]:
    """By label, in the order of the text. The first is the entry."""
    block = Block()
    blocks = {"entry": block}

    def start(label: str, falls_through: bool) -> Block:
        if falls_through:
            block.successors.append(label)
        return blocks.setdefault(label, Block())

    for number, line in enumerate(code.splitlines()):
        word, *operands = line.partition(";")[0].split() or ["."]
        if word.startswith(".LBB") and word.endswith(":"):
            block = start(word[:-1], falls_through=True)
        elif not word.startswith("."):
            block.instructions.append(Instruction(word, " ".join(operands)))
            # A long branch names its target in the instructions that compute it.
            block.successors.extend(set(re.findall(r"\.LBB\w+", " ".join(operands))) - set(block.successors))
            if word.startswith(("s_cbranch", *_NO_FALL_THROUGH)):
                block = start(f"line {number}", falls_through=not word.startswith(_NO_FALL_THROUGH))
    return blocks


def bytes_per_lane(mnemonic: str) -> int:
    """What an access moves, as in `ds_read2_b64`, `global_load_b128` or `buffer_load_dwordx4`."""
    if bits := re.search(r"_[biu](\d+)", mnemonic):
        return int(bits[1]) // 8 * (2 if re.search(r"read2|write2|_2addr", mnemonic) else 1)
    if words := re.search(r"dword(?:x(\d))?", mnemonic):
        return 4 * int(words[1] or 1)
    return 2 if "short" in mnemonic else 1
