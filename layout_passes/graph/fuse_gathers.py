"""Has attention read paged keys and values where they are.

IREE gives `cache[table]` a dispatch, which copies every page. Here the element that attention reads is traced
back through that and any reshapes, to `cache[table[b, k / 16], k % 16, h, d]`. That is written again just
before the attention, whose kernel then looks the pages up itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Expr, Unsupported
from layout_passes.formula.trace import indexing_maps, loops_of
from layout_passes.graph.dispatches import (
    attention_dispatches,
    close_regions,
    hardware_of,
    open_region,
    tabulate,
)
from layout_passes.graph.host_trace import HostTracer
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import GATHER
from layout_passes.ir.walking import first_init, producers_in

__all__ = ["FuseGathers"]

_KEY, _VALUE = 1, 2  # Their places among attention's operands.
_MOST_OPS = 4  # On each element, as for widening and scaling it. Every tile of rows does them again.


@dataclass(frozen=True)
class FuseGathers(FunctionPass):
    """Move a gather of keys or values by page into the dispatch of its attention.

    Needs attention in a `flow.dispatch.workgroups`, in a module whose devices the planner knows.
    """

    name = "fuse-gathers"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        pairs = attention_dispatches(function) if hardware_of(function) else ()
        if any([_fuse(dispatch, attention) for dispatch, attention in pairs]):
            close_regions(function)
        yield from ()


def _fuse(dispatch: ir.Operation, attention: ir.Operation) -> bool:
    gathered = {place: found for place in (_KEY, _VALUE) if (found := _gathered(attention, place))}
    with attention.location:
        if gathered:
            open_region(dispatch)
        for place, (formula, dims) in gathered.items():
            attention.operands[place] = tabulate(Builder.before(attention), formula, dims)
    return bool(gathered)


def _gathered(attention: ir.Operation, place: int) -> tuple[Expr, list[Expr]] | None:
    """An operand's formula and dimensions, if another dispatch looks up its keys but not its head."""
    operand, tracer = attention.operands[place], HostTracer()
    inside = (each for op in producers_in(attention.block, [operand]) for each in walk(op))
    if any(op.name in (GATHER, "tensor.extract") for op in inside):
        return None
    try:
        query, own, result = (
            loops_of(indexing_maps(attention)[i]) for i in (0, place, first_init(attention))
        )
        dims = tracer.axes(operand, "operand")
        formula = tracer.element(operand, tuple(dims))
    except (Unsupported, RecursionError):
        return None
    keys = {each for each, loop in zip(dims, own, strict=True) if loop not in query and loop not in result}
    head = {each for each, loop in zip(dims, own, strict=True) if (loop in query) != (loop in result)}
    outermost = [node for node in formula.nodes(lambda node: node.op == "extract") if node.dims]
    reads = [node for node in outermost if node.op == "extract" and not node.dims.isdisjoint(head)]
    if len(reads) != 1 or len(outermost) > 1 + _MOST_OPS:
        return None
    lookups = [node for index in reads[0].args for node in index.nodes() if node.op == "extract"]
    is_by_key = any(not node.dims.isdisjoint(keys) for node in lookups)
    return (formula, dims) if is_by_key and all(node.dims.isdisjoint(head) for node in lookups) else None
