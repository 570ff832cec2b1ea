"""The program of a variant: the plain mathematics, in dispatches that the planner tiles as a whole.

It is built in the compile's worker, as the first stage.
"""

from __future__ import annotations

from iree.compiler import ir

from layout_passes.dialect.hardware import Hardware
from layout_passes.pipelines.attention.backward import backward
from layout_passes.pipelines.attention.forward import forward
from layout_passes.pipelines.attention.named_loops import MainBuilder
from layout_passes.pipelines.attention.variant import Variant


def build_main(module: ir.Operation, variant: Variant, hardware: Hardware) -> None:
    builder = MainBuilder(module, variant, hardware)
    builder.finish(backward(builder) if variant.job == "backward" else forward(builder))
