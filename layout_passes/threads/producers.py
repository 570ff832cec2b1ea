"""Distributes the producers' part of a kernel: its loops, with only its copies in them.

A subgroup does one copy after another, with a wait before each. So where no tile needs them all, the first
starts the bulk copies and the others share out the single rows, and each runs a loop of its own. Where bulk
copies are many, the last takes over those of the tiles that stay.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from layout_passes.dialect.global_ops import LoadOp
from layout_passes.dialect.memory_ops import CopyOp
from layout_passes.guards.planned_kernel import PlannedKernel, anchors_of, layout_of, source_of
from layout_passes.ir.builder import Int
from layout_passes.isa import COPY_PATHS
from layout_passes.isa.hopper import Hopper
from layout_passes.isa.tma import TensorMap
from layout_passes.threads.pages import count_of_pages, offset_of_page
from layout_passes.threads.registers import Thread
from layout_passes.threads.rings import Ring
from layout_passes.threads.role import Common, Role

__all__ = ["Crew", "Producer", "crews_of"]

_MOST_EARLY_LOOKUPS = 8
_MOST_PLANES = 3  # Whose run-time strides fit one producer's registers.


@dataclass(frozen=True)
class Crew:
    """Some of the producers' subgroups, and the copies that they make."""

    subgroups: range
    copies: list[CopyOp]


def crews_of(kernel: PlannedKernel) -> list[Crew]:
    copies = kernel.all(CopyOp)
    by_lanes = [copy for copy in copies if not COPY_PATHS[copy.path].is_bulk]
    # A subgroup starts its lanes' bulk copies one by one, and alone could not keep up with small pages.
    has_pages = any(count_of_pages(source_of(copy)) > 1 for copy in copies)
    anchors = (anchor for copy in by_lanes for anchor in anchors_of(copy.tile))
    if has_pages or any(layout_of(anchor).subgroup_count > 1 for anchor in anchors):
        return [Crew(range(kernel.producers), copies)]
    others = itertools.cycle(range(1, kernel.producers))
    whose = dict(zip(dict.fromkeys(copy.memref for copy in by_lanes), others, strict=False))
    bulk = [copy for copy in copies if copy.memref not in whose]
    if len({copy.memref for copy in bulk}) > _MOST_PLANES:
        streamed = {copy.memref for copy in bulk if copy.step is not None}
        whose |= {copy.memref: kernel.producers - 1 for copy in bulk if copy.memref not in streamed}
    crews = (
        Crew(range(number, number + 1), [copy for copy in copies if whose.get(copy.memref, 0) == number])
        for number in range(kernel.producers)
    )
    return [crew for crew in crews if crew.copies]


class Producer(Role):
    """A thread of a crew. Where all its copies are bulk ones without pages, a single thread makes them."""

    def __init__(self, kernel: PlannedKernel, thread: Thread, common: Common, crew: Crew) -> None:
        super().__init__(kernel, thread, common)
        has_pages = any(source and source.page for source in map(source_of, crew.copies))
        self.is_alone = all(COPY_PATHS[copy.path].is_bulk for copy in crew.copies) and not has_pages

    def produce(self, ops: Sequence[ir.Operation]) -> None:
        if self.is_alone:
            self._in_one_thread(partial(self.run, ops))
            return
        self.run(ops)
        self.builder.make(nvvm.CpAsyncCommitGroupOp)
        self.thread.family.wait_for_copies(self.builder, 0)

    def _in_one_thread(self, effect: Callable[[], None]) -> None:
        builder = self.builder
        is_first = self.thread.subgroup.compare("eq", 0)
        builder.only_if(is_first, lambda: builder.only_if(Hopper.is_elected(builder), effect))

    def _map_for(self, copy: CopyOp, source: LoadOp) -> TensorMap:
        builder, whole, edge = (
            self.builder,
            self.common.maps.whole[copy.memref],
            self.common.maps.edge.get(copy.memref),
        )
        if edge is None:
            return whole
        across = 1 - whole.shared.minor
        size, start, step = (
            builder.integer(x, "i32") for x in (source.sizes[across], source.starts[across], copy.step)
        )
        has_zeros = step.compare("ge", self.buffers[copy.memref].copies)
        return whole.unless(builder.all_of([(size - start).compare("eq", edge.rows), has_zeros]), edge)

    def _copy_page(self, copy: CopyOp, source: LoadOp, ring: Ring, number: Int) -> None:
        """One thread would take a page's registers for each, or else wait for one lookup after another."""
        assert source.page is not None
        across = 1 - source.minor
        offset = offset_of_page(self.builder, source.offset, (0, number) if across else (number, 0))
        ring.wait_until_free()
        row = number * source.page[across]
        self._map_for(copy, source).load(source, ring.current.address, ring.full, row, offset)

    def _copy(self, copy: CopyOp) -> None:
        ring, source = self._ring(copy.memref), source_of(copy)

        def fill() -> None:
            if source is not None and source.page and count_of_pages(source) <= _MOST_EARLY_LOOKUPS:
                # The table is then read during the wait, and not after it.
                for numbers in itertools.product(*map(range, source.offset.type.shape)):
                    offset_of_page(self.builder, source.offset, numbers)
            ring.wait_until_free()
            if ring.path.is_bulk and source is not None:
                self._map_for(copy, source).load(source, ring.current.address, ring.full)
            else:
                super(Producer, self)._copy(copy)
                ring.report_copy()

        if ring.path.is_bulk and source is not None and source.page:
            number = self.thread.lane * self.thread.subgroups + self.thread.subgroup
            has_page = number.compare("lt", count_of_pages(source))
            self.builder.only_if(has_page, partial(self._copy_page, copy, source, ring, number))
        elif ring.path.is_bulk and not self.is_alone:
            self._in_one_thread(fill)
        else:
            fill()
        self.counts[copy.memref] = ring.next_count.value
