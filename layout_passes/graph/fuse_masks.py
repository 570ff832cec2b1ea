"""Computes attention's mask inside its dispatch, so that none is built in global memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass
from layout_passes.builder import Builder
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Expr, Unsupported, dim
from layout_passes.formula.polynomial import Polynomial
from layout_passes.formula.structure import extent_of
from layout_passes.formula.trace import indexing_maps, loops_of
from layout_passes.graph.dispatches import (
    attention_dispatches,
    close_regions,
    hardware_of,
    open_region,
    tabulate,
)
from layout_passes.graph.host_trace import HostTracer, Tables

__all__ = ["FuseMasks"]

MASK = 4  # Its place among attention's operands.
# A mask is evaluated again for every head, so one that takes more than this stays in memory.
_MOST_OPS = 48
_COSTLY = ("math.", "arith.div", "arith.rem", "arith.floordiv", "arith.ceildiv")


@dataclass(frozen=True)
class FuseMasks(FunctionPass):
    """Move a mask that is cheap to compute, or is a constant band, into the dispatch of its attention."""

    name = "fuse-masks"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        fused = False
        tables: Tables = {}
        for dispatch, attention in attention_dispatches(function) if hardware_of(function) else ():
            if has_mask(attention) and (found := _cheap_mask(attention, tables)):
                with attention.location:
                    open_region(dispatch)
                    attention.operands[MASK] = tabulate(Builder.before(attention), *found)
                fused = True
        if fused:
            close_regions(function)
        yield from ()


def has_mask(attention: ir.Operation) -> bool:
    return len(attention.operands) - len(attention.results) > MASK


def _cheap_mask(attention: ir.Operation, tables: Tables) -> tuple[Expr, list[Expr]] | None:
    mask, tracer = attention.operands[MASK], HostTracer(tables)
    try:
        query, key, loops = (loops_of(indexing_maps(attention)[i]) for i in (0, 1, MASK))
        dims = [dim(f"mask{i}", size) for i, size in enumerate(tracer.shape(mask))]
        rows, keys = (
            [each for each, loop in zip(dims, loops, strict=True) if loop in ours and loop not in theirs]
            for ours, theirs in ((query, key), (key, query))
        )
        plane = [
            max(reversed(group), key=lambda d: extent_of(d.size).typical) for group in (rows, keys) if group
        ]
        tracer.plane = (plane[0], plane[1]) if len(plane) == 2 else None
        formula = tracer.element(mask, tuple(dims))
    except (Unsupported, RecursionError):
        return None
    varying = [node for node in formula.nodes(lambda n: n.op == "extract") if not node.dims.isdisjoint(plane)]
    reads = [node for node in varying if node.op == "extract"]
    if len(varying) > _MOST_OPS or any(node.op.startswith(_COSTLY) for node in varying):
        return None
    if any(Polynomial.of(index).split(plane) is None for read in reads for index in read.args):
        return None
    whole = [read for read in reads if read.dims.issuperset(dims)]
    # Reading a mask as large as this one saves nothing, unless a comparison comes with it.
    if whole and not any(node.op == "arith.cmpi" for node in varying):
        return None
    return formula, dims
