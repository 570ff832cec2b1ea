"""Finds the instructions that a kernel spends its time in.

The hot path is one trip round an innermost loop of matrix instructions. Of all such trips it has the most
matrix instructions, and then the fewest others. So it leaves out what a branch can skip:

    top:   mfma, mfma, branch to tail      The trips are top-tail and top-mask-tail. Each has three mfma,
    mask:  cndmask, cndmask                so the shorter, top-tail, is the hot path.
    tail:  exp, mfma, branch to top

Each block keeps only the best way to it, so n branches in a row cost n steps and not 2^n.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from layout_passes.simulator.control_flow import reached, reverse_postorder, reversed_edges
from layout_passes.simulator.listing import BARRIERS, MATRIX, Block, Instruction

_TILE_WORK = ("ds_", "buffer_load", "global_load", *MATRIX)


@dataclass(frozen=True)
class HotPath:
    instructions: list[Instruction]
    has_optional_barrier: bool
    """Whether a wave can come to the loop one barrier behind another."""


@dataclass(frozen=True)
class _Way:
    """A walk through blocks."""

    labels: tuple[str, ...] = ()
    matrix: int = 0
    length: int = 0

    def through(self, label: str, block: Block) -> _Way:
        matrix = sum(each.mnemonic.startswith(MATRIX) for each in block.instructions)
        return _Way((*self.labels, label), self.matrix + matrix, self.length + len(block.instructions))

    def heat(self) -> tuple[int, int]:
        return self.matrix, -self.length


class _Graph:
    """A kernel's reachable blocks. Its edges are split into those that close a loop and those that go on."""

    def __init__(self, blocks: Mapping[str, Block]) -> None:
        self.blocks = blocks
        self.order = reverse_postorder({label: block.successors for label, block in blocks.items()})
        self.predecessors = reversed_edges({label: blocks[label].successors for label in self.order})
        self.earlier: dict[str, list[str]] = {}
        self.latches: dict[str, list[str]] = {}
        for label in self.order:
            sources = self.predecessors[label]
            if closing := [source for source in sources if source not in self.earlier]:
                self.latches[label] = closing
            self.earlier[label] = [source for source in sources if source not in closing]

    def body(self, header: str) -> list[str]:
        """The loop's blocks, in order. Block placement can give it a second entry, which is ignored."""
        later = self.order[self.order.index(header) :]
        inward = dict.fromkeys(self.order, ()) | {
            label: tuple(self.predecessors[label]) for label in later[1:]
        }
        inside = reached(inward, self.latches[header])
        return [label for label in later if label in inside or label == header]

    def hottest_trip(self, header: str) -> _Way:
        best = {header: _Way().through(header, self.blocks[header])}
        for label in self.body(header)[1:]:
            if ways := [best[source] for source in self.earlier[label] if source in best]:
                best[label] = max(ways, key=_Way.heat).through(label, self.blocks[label])
        return max((best[latch] for latch in self.latches[header]), key=_Way.heat)

    def lone_barriers_before(self, header: str) -> set[int]:
        """How many a wave can pass on its way to the loop."""
        passed: dict[str, set[int]] = {}
        for label in self.order[: self.order.index(header)]:
            so_far = {number for source in self.earlier[label] for number in passed[source]} or {0}
            here = _lone_barriers(self.blocks[label])
            passed[label] = {number + here for number in so_far}
        return {number for source in self.earlier[header] for number in passed[source]}


def _lone_barriers(block: Block) -> int:
    """A barrier among work on tiles guards that work, and all waves skip it or none, as with a prologue."""
    mnemonics = [each.mnemonic for each in block.instructions]
    if any(mnemonic.startswith(_TILE_WORK) for mnemonic in mnemonics):
        return 0
    return sum(mnemonic in BARRIERS for mnemonic in mnemonics)


def hot_path(blocks: Mapping[str, Block]) -> HotPath | None:
    """None if no loop has a matrix instruction."""
    graph = _Graph(blocks)
    trips = {header: trip for header in graph.latches if (trip := graph.hottest_trip(header)).matrix}
    innermost = [header for header in trips if trips.keys().isdisjoint(graph.body(header)[1:])]
    if not innermost:
        return None
    header = max(innermost, key=lambda each: trips[each].heat())
    instructions = [each for label in trips[header].labels for each in blocks[label].instructions]
    return HotPath(instructions, len(graph.lone_barriers_before(header)) > 1)
