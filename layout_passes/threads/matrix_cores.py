"""Unrolls a contraction with `mma_kind` into matrix instructions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from iree.compiler import ir

from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.isa.traffic import Elements, groups_of
from layout_passes.threads.cross_lane import Undistributable
from layout_passes.threads.registers import Registers
from layout_passes.threads.unpacking import ScaledRegisters

__all__ = ["multiply"]


def multiply(
    intrinsic: Intrinsic, operands: Sequence[Registers], maps: Sequence[Sequence[int]], by_blocks: bool
) -> Registers:
    """`operands` are the lhs, the rhs and the accumulator. Loop 0 is the rows, and loop 2 is reduced.

    `by_blocks` finishes one block of the result before the next, so that work on the first can begin.
    """
    (m,), (n,), k = set(maps[0]) - {2}, set(maps[1]) - {2}, 2
    roles = ((m, k), (k, n), (m, n))

    def fragment(operand: int, steps: dict[int, int]) -> Elements:
        held, single, loops = operands[operand].layout, intrinsic.layout(operand), roles[operand]
        first, second = (
            groups_of(held.register_offsets(maps[operand].index(loop)), count)[steps[loop]]
            for loop, count in zip(loops, single.register_shape, strict=True)
        )
        # Where a lane holds several rows of the lhs, its registers alternate between them run by run.
        runs = groups_of(second, single.element_tile[1]) if operand == 0 else [second]
        pairs = ((a, b) for run in runs for a in first for b in run)
        return tuple(pair if tuple(maps[operand]) == loops else pair[::-1] for pair in pairs)

    def count(operand: int, loop: int) -> int:
        held = operands[operand].layout.register_shape[maps[operand].index(loop)]
        return held // intrinsic.layout(operand).register_shape[roles[operand].index(loop)]

    start = operands[2]
    sums: dict[Elements, ir.Value] = {}
    # Rows vary fastest: a fragment from shared memory serves them all at once, and is then free.
    counts = {0: count(2, 0), 1: count(2, 1), k: count(0, k)}
    nest = (1, k, 0) if by_blocks else (k, 1, 0)
    for indices in itertools.product(*(range(counts[loop]) for loop in nest)):
        steps = dict(zip(nest, indices, strict=True))
        inputs = [value for i in (0, 1) for value in _taken(intrinsic, operands[i], fragment(i, steps))]
        elements = fragment(2, steps)
        total = sums[elements] if elements in sums else start.take(elements)
        sums[elements] = start.thread.family.multiply(start.thread, intrinsic, [*inputs, total])
    return Registers(start.thread, start.layout, start.element, sums.items())


def _taken(intrinsic: Intrinsic, operand: Registers, elements: Elements) -> tuple[ir.Value, ...]:
    if not intrinsic.is_scaled:
        return (operand.take(elements),)
    if not isinstance(operand, ScaledRegisters):
        raise Undistributable(
            f"{intrinsic.name} takes only operands that are anchored straight after their scaling"
        )
    return operand.operand(elements)
