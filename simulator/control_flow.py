"""Loops of a control-flow graph, and an order of blocks in which divergent lanes reconverge."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from layout_passes.host.errors import UnsupportedError


@dataclass(frozen=True)
class BlockOrder:
    order: tuple[str, ...]
    """Reachable blocks, each after its predecessors (back edges aside), with every loop contiguous."""
    loops: Mapping[str, tuple[str, ...]]
    """The headers of the loops around each block, outermost first."""


def schedule(successors: Mapping[str, Sequence[str]]) -> BlockOrder:
    """Orders a reducible graph whose first key is its entry."""
    order = reverse_postorder(successors)
    rank = {block: position for position, block in enumerate(order)}
    predecessors = reversed_edges({block: successors[block] for block in order})

    loops: dict[str, tuple[str, ...]] = dict.fromkeys(order, ())
    for header in order:
        pending = [block for block in predecessors[header] if rank[block] >= rank[header]]
        body = {header} if pending else set()
        while pending:
            block = pending.pop()
            if rank[block] < rank[header]:
                raise UnsupportedError(f"the loop at {header} has a second entry, which is not simulated")
            if block not in body:
                body.add(block)
                pending += predecessors[block]
        for block in body:
            loops[block] += (header,)

    def position(block: str) -> list[int]:
        return [*(rank[header] for header in loops[block]), rank[block]]

    return BlockOrder(tuple(sorted(order, key=position)), loops)


def reverse_postorder(successors: Mapping[str, Sequence[str]]) -> list[str]:
    """The reachable blocks. Only an edge that closes a loop leads to an earlier one."""
    entry = next(iter(successors))
    seen, finished = {entry}, []
    stack = [(entry, list(successors[entry]))]
    while stack:
        remaining = stack[-1][1]
        if not remaining:
            finished.append(stack.pop()[0])
        elif (successor := remaining.pop()) not in seen:
            seen.add(successor)
            stack.append((successor, list(successors[successor])))
    return finished[::-1]


def reversed_edges(successors: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    predecessors: dict[str, list[str]] = {block: [] for block in successors}
    for block, targets in successors.items():
        for target in targets:
            predecessors[target].append(block)
    return predecessors


def reached(edges: Mapping[str, Sequence[str]], starts: Iterable[str]) -> set[str]:
    """The blocks that `edges` lead to from `starts`, and those themselves."""
    found, pending = set[str](), list(starts)
    while pending:
        if (block := pending.pop()) not in found:
            found.add(block)
            pending += edges[block]
    return found
