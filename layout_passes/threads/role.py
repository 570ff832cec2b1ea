"""What the distribution of producers and that of consumers have in common."""

from __future__ import annotations

from dataclasses import dataclass, replace

from iree.compiler import ir

from layout_passes.dialect.memory_ops import SharedOp
from layout_passes.guards.planned_kernel import PlannedKernel
from layout_passes.ir.builder import Int
from layout_passes.isa.ptx import pinned
from layout_passes.threads.bulk_set_up import TensorMaps
from layout_passes.threads.distribution import Distribution
from layout_passes.threads.registers import Thread
from layout_passes.threads.rings import Ring
from layout_passes.threads.shared_memory import SharedBuffer

__all__ = ["Common", "Role"]


@dataclass(frozen=True)
class Common:
    """What both roles have, by the results of the kernel's buffer ops."""

    buffers: dict[ir.Value, SharedBuffer]
    rings: dict[ir.Value, Ring]
    maps: TensorMaps

    def with_own_addresses(self, zero: Int) -> Common:
        """ptxas spills an address that both roles hold, unless it cannot tell that they are the same."""
        if not self.buffers:
            return self
        pool = next(iter(self.buffers.values())).pool
        own = Int(zero.builder, pinned(zero.builder, [(pool + zero).value])[0])
        buffers = {key: replace(each, own_pool=own) for key, each in self.buffers.items()}
        rings = {
            key: replace(each, mbarriers=own + (each.mbarriers - pool)) for key, each in self.rings.items()
        }
        return replace(self, buffers=buffers, rings=rings)


class Role(Distribution):
    def __init__(self, kernel: PlannedKernel, thread: Thread, common: Common) -> None:
        super().__init__(
            kernel, thread, {key: replace(each, thread=thread) for key, each in common.buffers.items()}
        )
        self.common = common
        self.counts = {memref: ring.count.value for memref, ring in common.rings.items()}

    def _ring(self, memref: ir.Value) -> Ring:
        count = Int(self.builder, self.counts[memref])
        return replace(self.common.rings[memref], buffer=self.buffers[memref], count=count)

    def _buffer(self, access: SharedOp) -> SharedBuffer:
        return self._ring(access.memref).current
