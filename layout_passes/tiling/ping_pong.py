"""Sets the halves of a workgroup one barrier apart, so that they take the halves of a step in turn.

Each SIMD has one subgroup of either half. In step, both reach the softmax's checks together, and then both
wait for the same barrier and the same reads, with the matrix core idle. Staggered, one of them always has
matrix instructions to issue:

    first half      | Q.K 1 | P.V 0 | Q.K 2 | P.V 1 |       |
    second half     |       | Q.K 1 | P.V 0 | Q.K 2 | P.V 1 |
"""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import gpu

from layout_passes.dialect.memory_ops import HalfBarrierOp, StepOp
from layout_passes.guards.planned_kernel import PlannedKernel
from layout_passes.ir.builder import Builder
from layout_passes.ir.walking import children
from layout_passes.tiling.planned_pass import BUFFERS, TILES, PlannedPass, is_product, starts_anew

__all__ = ["PingPong"]


@dataclass(frozen=True)
class PingPong(PlannedPass):
    """Where the schedule is staggered, run half the subgroups half a step behind the others."""

    name = "ping-pong"
    needs = (TILES, BUFFERS)

    def rewrite(self, kernel: PlannedKernel) -> None:
        schedule = kernel.movement.schedule
        if schedule is None or not schedule.staggered or kernel.all(HalfBarrierOp):
            return
        for step in kernel.all(StepOp):
            scores = [op for op in children(step.op.block) if is_product(op) and starts_anew(op)]
            if step.loop is not None and scores:
                with step.loop.location:
                    HalfBarrierOp.create(ir.InsertionPoint(step.loop), half=1)
                    Builder.after(step.op).make(gpu.BarrierOp)
                    Builder.after(scores[-1]).make(gpu.BarrierOp)
                    HalfBarrierOp.create(ir.InsertionPoint.after(step.loop), half=0)
