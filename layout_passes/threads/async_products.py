"""Unrolls a contraction into wgmmas, which run on while the thread does other work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.isa import wgmma
from layout_passes.isa.ptx import pinned
from layout_passes.isa.traffic import Elements, groups_of
from layout_passes.threads.registers import Registers, Thread
from layout_passes.threads.shared_memory import SharedBuffer

__all__ = ["InFlight", "start_product", "wait_for_products"]


@dataclass(frozen=True)
class InFlight:
    """The result of a product that has started. Each fragment is a list of floats."""

    thread: Thread
    layout: NestedLayout
    fragments: dict[Elements, list[ir.Value]]

    @classmethod
    def holding(cls, sums: Registers) -> InFlight:
        """For sums that a loop has handed on before their product was done."""
        return cls(sums.thread, sums.layout, {each: _floats(sums, [each]) for each in sums.fragments})

    def landed(self) -> Registers:
        """After the wait for it. That has no operands, so the uses must be kept from moving above it."""
        thread = self.thread
        floats = iter(pinned(thread.builder, [x for each in self.fragments.values() for x in each]))
        vectors = [(each, thread.vector_of([next(floats) for _ in each])) for each in self.fragments]
        return Registers(thread, self.layout, "f32", vectors)


def _floats(held: Registers, fragments: Sequence[Elements]) -> list[ir.Value]:
    return [held.thread.extract(*held.place(offsets)) for each in fragments for offsets in each]


def start_product(
    thread: Thread,
    intrinsic: Intrinsic,
    lhs: Registers | SharedBuffer,
    rhs: SharedBuffer,
    start: Registers | None,
    layout: NestedLayout,
) -> InFlight:
    """Of (M, K) by (K, N), into a result in `layout`. Without a `start`, it sums into zeros."""
    builder, (depth, width) = thread.builder, rhs.layout.shape
    row_pairs, column_pairs = (groups_of(layout.register_offsets(dim), 2) for dim in (0, 1))
    blocks = [(rows, first) for rows in row_pairs for first in range(0, width, wgmma.MOST_COLUMNS)]

    top = thread.subgroup // intrinsic.subgroups * (intrinsic.subgroups * intrinsic.m)
    left = wgmma.Descriptors.of(lhs.address, lhs.layout, (top, 0)) if isinstance(lhs, SharedBuffer) else lhs
    rights = wgmma.Descriptors.of(rhs.address, rhs.layout)

    def fragments(rows: tuple[int, ...], first: int) -> list[Elements]:
        taken = (pair for pair in column_pairs if first <= pair[0] < first + wgmma.MOST_COLUMNS)
        return [tuple((row, column) for row in rows for column in pair) for pair in taken]

    def lhs_of(rows: tuple[int, ...], k: int) -> list[ir.Value]:
        if isinstance(left, wgmma.Descriptors):
            return [left.at((0, k))]
        pairs = groups_of(left.layout.register_offsets(1), 2)[k // 8 : k // 8 + 2]
        words = (thread.words(left.take(((row, pair[0]), (row, pair[1])))) for pair in pairs for row in rows)
        return pinned(builder, [thread.extract(word, 0) for word in words])

    # All that the instructions take from registers must be there before the fence.
    steps = range(0, depth, intrinsic.k)
    lefts = {(rows, k): lhs_of(rows, k) for rows in row_pairs for k in steps}
    sums = {block: pinned(builder, _floats(start, fragments(*block))) if start else [] for block in blocks}
    transposed = [*([lhs.layout.minor == 0] if isinstance(lhs, SharedBuffer) else []), rhs.layout.minor == 1]
    builder.make(nvvm.WgmmaFenceAlignedOp)
    for k in steps:
        for rows, first in blocks:
            right = rights.at((k, first))
            so_far = sums[rows, first] or sum(map(len, fragments(rows, first)))
            sums[rows, first] = wgmma.start(builder, intrinsic, lefts[rows, k], right, so_far, transposed)
    builder.make(nvvm.WgmmaGroupSyncAlignedOp)
    results: dict[Elements, list[ir.Value]] = {}
    for block, floats in sums.items():
        rest = iter(floats)
        results |= {each: [next(rest) for _ in each] for each in fragments(*block)}
    return InFlight(thread, layout, results)


def wait_for_products(thread: Thread, spared: int) -> None:
    thread.builder.make(nvvm.WgmmaWaitGroupSyncOp, spared)
