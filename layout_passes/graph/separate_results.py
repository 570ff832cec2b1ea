"""Takes a dispatch apart where one grid of tiles cannot write all of its results.

A planned kernel's workgroup holds a tile of a contraction, and writes that tile of every result. That works
for `c` and `-c`, and for attention's output and its rows' sums. It does not for `c` and `c[8:16]`, or for
`c` and a broadcast of it: those get a dispatch each, after the one that computes `c`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.builder import Builder
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.trace import Indices, indexing_maps
from layout_passes.graph.dispatches import (
    WORKGROUPS,
    close_regions,
    hardware_of,
    has_user_config,
    open_region,
    region_before,
    stored_results,
)
from layout_passes.graph.host_trace import HostTracer
from layout_passes.tiling.plan_kernels import main_op
from layout_passes.tiling.tile_ops import body_of, children, clone_ops, element_type, inputs_of, producers_in

__all__ = ["SeparateResults"]


@dataclass(frozen=True)
class SeparateResults(FunctionPass):
    """Give a dispatch of its own to each further result that is not elementwise in a contraction."""

    name = "separate-results"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        dispatches = [op for op in walk(function) if op.name == WORKGROUPS and len(op.results) > 1]
        separated = [_separate(dispatch) for dispatch in dispatches if hardware_of(function)]
        if any(separated):
            close_regions(function)
        yield from ()


def _separate(dispatch: ir.Operation) -> bool:
    block, results = body_of(dispatch), stored_results(dispatch)
    if results is None or any(map(has_user_config, children(block))):
        return False
    tiled = _in_tiles(block)
    apart = [value for value in results if value not in tiled]
    if not tiled or not apart:
        return False
    read = (value for op in producers_in(block, apart, tiled) for value in inputs_of(op))
    together = list(dict.fromkeys(value for value in (*results, *read) if value in tiled))
    try:
        tracer = HostTracer()
        shapes = {value: tracer.shape(value) for value in (*together, *apart)}
    except Unsupported:
        return False
    with dispatch.location:
        region = open_region(dispatch)
        # Opening replaces what is loaded, so a result that is a mere copy has become another value.
        opened = list(children(body_of(region))[-1].operands)
        now = dict(zip(results, opened, strict=True))
        shapes = {now.get(value, value): shape for value, shape in shapes.items()}
        made = _computed_before(region, together, shapes, {})
        outside = dict(made)
        for value in (value for value in dict.fromkeys(opened) if value not in made):
            outside |= _computed_before(region, [value], shapes, made)
        for result, value in zip(region.results, opened, strict=True):
            result.replace_all_uses_with(outside[value])
        region.erase()
    return True


def _in_tiles(block: ir.Block) -> set[ir.Value]:
    """The results of contractions, and what is computed from them without moving or repeating elements."""
    tiled: set[ir.Value] = set()
    dependent: set[ir.Value] = set()
    for op in children(block):
        inputs = [value for value in inputs_of(op) if value in dependent]
        is_contraction = main_op(op) is not None
        if is_contraction or (inputs and tiled.issuperset(inputs) and _keeps_elements(op, inputs)):
            tiled.update(op.results)
        if is_contraction or inputs:
            dependent.update(op.results)
    return tiled


def _keeps_elements(op: ir.Operation, inputs: Sequence[ir.Value]) -> bool:
    if op.name.startswith(("arith.", "math.")):
        return True
    if not (op.name.startswith("linalg.") and len(op.regions)):
        return False
    maps = indexing_maps(op)
    read = [map for operand, map in zip(op.operands, maps, strict=True) if operand in inputs]
    return (
        len(read) == len(inputs)  # None is gathered from in the body.
        and all(map.is_projected_permutation for map in read)
        and any(map.is_permutation for map in read)
        and all(map.is_permutation for map in maps[-len(op.results) :])
    )


def _computed_before(
    region: ir.Operation,
    values: Sequence[ir.Value],
    shapes: Mapping[ir.Value, Indices],
    available: Mapping[ir.Value, ir.Value],
) -> dict[ir.Value, ir.Value]:
    """Copies what `region` does for `values` into a new region. Returns its result for each."""
    if not values:
        return {}
    new = region_before(region, [(shapes[value], element_type(value)) for value in values])
    builder = Builder.before(region)
    with builder.inside(new.regions[0]):
        copies = clone_ops(producers_in(body_of(region), values, available), builder.point, available)
        builder.op("flow.return", (), [copies.get(value, value) for value in values])
    return dict(zip(values, new.results, strict=True))
