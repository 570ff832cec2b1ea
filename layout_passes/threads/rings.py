"""Hands the copies of a buffer from the producers to the consumers and back.

Each copy has two mbarriers, `full` and `free`, and each role counts the tiles that it has dealt with. With 2
copies the counts 0, 1, 2, 3 stand for the copies 0, 1, 0, 1 in the phases even, even, odd, odd. Then they
start again. The producers wait for the phase before of `free`, and the consumers for this phase of `full`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from iree.compiler import ir

from layout_passes.ir.builder import Int
from layout_passes.isa.family import CopyPath
from layout_passes.isa.hopper import MBARRIER_BYTES, Hopper
from layout_passes.threads.shared_memory import SharedBuffer

__all__ = ["Ring"]


@dataclass(frozen=True)
class Ring:
    """A buffer as one role sees it, after `count` tiles."""

    buffer: SharedBuffer
    path: CopyPath
    is_read_by_lanes: bool
    is_read_in_place: bool
    mbarriers: Int  # The address of the first.
    count: Int

    @property
    def _parity(self) -> Int:
        return self.count // self.buffer.copies

    @property
    def _copy(self) -> Int:
        return self.count - self._parity * self.buffer.copies

    @property
    def full(self) -> Int:
        return self.mbarriers + self._copy * MBARRIER_BYTES

    @property
    def _free(self) -> Int:
        return self.full + self.buffer.copies * MBARRIER_BYTES

    @property
    def _is_freed_by_all(self) -> bool:
        """Otherwise one lane speaks for its subgroup, which compute-sanitizer cannot follow."""
        return self.is_read_by_lanes and not self.path.is_bulk

    @property
    def current(self) -> SharedBuffer:
        return replace(self.buffer, start=self._copy * self.buffer.layout.size)

    @property
    def next_count(self) -> Int:
        following, period = self.count + 1, 2 * self.buffer.copies
        if period.bit_count() == 1:
            return following & (period - 1)
        return following.unless(following.compare("eq", period), 0)

    def prepare(self, fillers: int, consumers: int) -> None:
        """By one thread, before either role begins. So many threads report each tile."""
        readers = consumers * (self.buffer.thread.hardware.subgroup_size if self._is_freed_by_all else 1)
        for place, arrivals in enumerate([fillers] * self.buffer.copies + [readers] * self.buffer.copies):
            Hopper.expect(self.mbarriers + place * MBARRIER_BYTES, arrivals)

    def wait_until_free(self) -> None:
        Hopper.wait_out(self._free, self._parity ^ 1)

    def report_copy(self) -> None:
        """By every producer. A bulk copy reports to `full` by itself."""
        builder = self.count.builder
        if self.path.is_async:
            Hopper.arrive_after_copies(self.full)
            return
        if self.is_read_in_place:
            Hopper.show_writes(builder)
        Hopper.arrive(self.full, unless=builder.integer(0, "i32"))

    def wait_until_full(self) -> None:
        Hopper.wait_out(self.full, self._parity)
        if self.path.is_async and not self.path.is_bulk and self.is_read_in_place:
            # The producers could not do this: they went on before their copies had landed.
            Hopper.show_writes(self.count.builder)

    def release_previous(self, unless: ir.Value) -> None:
        """The copy before this one, of a buffer that only the matrix cores read."""
        previous = (self.count - 1).unless(self.count.compare("eq", 0), 2 * self.buffer.copies - 1)
        Hopper.arrive(replace(self, count=previous)._free, unless=self.buffer.thread.lane.unless(unless, 1))

    def release(self) -> None:
        if self._is_freed_by_all:
            Hopper.arrive(self._free, unless=self.count.builder.integer(0, "i32"))
            return
        if self.is_read_by_lanes:
            Hopper.sync_lanes(self.count.builder)
        Hopper.arrive(self._free, unless=self.buffer.thread.lane)
