"""Splits a long key cache over workgroups when a few query rows would leave most of the GPU idle.

Four queries against 1024 keys become 8 parts of 128 keys. The parts are one more batch loop of an
`online_attention`, and a mask keeps each to its own keys. Part `p` gives weighted values `acc[p]`, a maximum
`max[p]` and a sum `sum[p]`. With `w[p] = exp(max[p] - the largest max)`, a second dispatch stores
`sum of w[p] * acc[p]` over `sum of w[p] * sum[p]`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import flow

from layout_passes.base import FunctionPass
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.key_split import KeySplit, mark_merge
from layout_passes.formula.expr import (
    Expr,
    Unsupported,
    apply,
    as_flag,
    at_least_zero,
    both,
    constant,
    dim,
    is_zero,
    select,
)
from layout_passes.formula.polynomial import linearize
from layout_passes.formula.softmax import LOWEST, max_unit
from layout_passes.formula.trace import indexing_maps, loops_of
from layout_passes.formula.workload import extent_of
from layout_passes.graph.dispatches import (
    attention_dispatches,
    close_regions,
    hardware_of,
    open_region,
    region_before,
    separate_results,
    sizes_along,
    tabulate,
)
from layout_passes.graph.fuse_masks import MASK, has_mask
from layout_passes.graph.host_trace import HostTracer
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import ATTENTION, ONLINE_ATTENTION
from layout_passes.ir.rewriting import clone_ops, replace_op
from layout_passes.ir.tensors import elementwise, loop_maps, natural_logarithms
from layout_passes.ir.walking import (
    body_of,
    children,
    element_bytes,
    element_type,
    first_init,
    inputs_of,
    producers_in,
)
from layout_passes.planning.decode import hopper_with, resident_workgroups, split_for_decode
from layout_passes.planning.limits import MOST_DECODE_ROWS

_SUBGROUPS_PER_UNIT = 16  # Enough loads in flight to keep memory busy.
_KEY_STEP = 128  # A part is a multiple of this, so that no tile straddles two.
_MOST_PARTS = 64


@dataclass(frozen=True)
class SplitCache(FunctionPass):
    """Attend to parts of the keys in separate workgroups, and merge the parts in a second dispatch.

    Needs attention in a `flow.dispatch.workgroups`, in a module whose devices the planner knows.
    """

    name = "split-cache"

    units: int = 0  # Split for so many units, and not for the GPU's own count.
    old_kernels: bool = False  # Split as the plan files that say so expect.

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        hardware, split = hardware_of(function), False
        hardware = replace(hardware, units=self.units) if hardware and self.units else hardware
        for dispatch, attention in attention_dispatches(function) if hardware else ():
            try:
                loops = _Loops(attention) if self._may_split(attention) else None
            except (Unsupported, RecursionError):
                continue
            if loops and hardware and (wanted := loops.split_wanted(hardware, self.old_kernels)):
                with attention.location:
                    region = open_region(dispatch)
                    _split(region, attention, loops, wanted)
                    # IREE compiles the merge with all that follows, and fails if that has several ends.
                    separate_results(region)
                split = True
        if split:
            close_regions(function)
        yield from ()

    def _may_split(self, attention: ir.Operation) -> bool:
        """An `online_attention` must start from nothing, and not be another's parts. Raises Unsupported."""
        if attention.name == ATTENTION:
            return True
        tracer, starts = HostTracer(), list(attention.operands)[first_init(attention) :]
        sums, peak, total = (tracer.element(x, tuple(tracer.axes(x, "start"))).number for x in starts)
        is_fresh = sums == total == 0 and peak == LOWEST
        return is_fresh and not self.old_kernels and KeySplit.of(attention) is None


class _Loops:
    """An attention op's loops by role, with sizes in terms of the host's values."""

    def __init__(self, attention: ir.Operation) -> None:
        self.tracer = HostTracer()
        self.maps = [loops_of(map) for map in indexing_maps(attention)]
        self.result = self.maps[first_init(attention)]
        self.dims = {
            loop: dim(f"loop{loop}", size) for loop, size in self.tracer.loop_sizes(attention).items()
        }
        query, key, result = map(set, (*self.maps[:2], self.result))
        self.keys, self.rows, self.batch = key - query - result, (query & result) - key, key & result
        self.heads = (query - result) | (result - query)  # That of the keys, and that of the values.
        self.element_bytes = element_bytes(attention.operands[1])
        of_scores = query | key | set(self.maps[MASK] if has_mask(attention) else ())
        self.has_mask = has_mask(attention)
        # Keys in pages have a loop over those, and one within each.
        along = [self.dims[loop] for loop in sorted(self.keys)]
        self.key = linearize(along, [each.size for each in along])
        self.key_count = math.prod((each.size for each in along), start=constant(1))
        self.is_one_stream = bool(along) and all(each.size.number for each in along[1:])
        self.statistics = [loop for loop in self.result if loop in of_scores]
        if any(not set(self.statistics).issubset(used) for used in self.maps[first_init(attention) :]):
            raise Unsupported("its maximum or its sum lacks a loop of its scores")

    def split_wanted(self, hardware: Hardware, as_before: bool) -> KeySplit | None:
        rows = [self.dims[loop].size.number for loop in self.rows]
        is_empty = any(each.size.number == 0 for each in self.dims.values())
        is_one_stream = len(self.keys) == 1 if as_before else self.is_one_stream
        if is_empty or not is_one_stream or None in rows or math.prod(rows) > MOST_DECODE_ROWS:
            return None
        subgroups = math.prod(self.dims[loop].size.number or 2 for loop in self.batch) * -(
            -math.prod(rows) // 16
        )
        keys, wanted = extent_of(self.key_count), hardware.units * _SUBGROUPS_PER_UNIT
        steps = keys.typical // _KEY_STEP
        most = min(_MOST_PARTS, wanted // subgroups, steps)
        sizes = [each.size.number for each in self.dims.values()]
        if hardware.is_timed and not as_before and None not in sizes:
            heads = sum(self.dims[loop].size.number for loop in self.heads)
            all_rows = math.prod(self.dims[loop].size.number for loop in self.batch) * math.prod(rows)
            key_bytes, model = heads * self.element_bytes, hopper_with(hardware.units)
            split = split_for_decode(subgroups, all_rows, keys.typical, key_bytes, model, False)
            most, wanted = (
                min(_MOST_PARTS, split.parts, steps),
                max(subgroups * split.parts, resident_workgroups(model)),
            )
        if steps < 4 or most < 2:
            return None
        parts = -(-steps // -(-steps // most))
        part_keys = None if keys.size is None else -(-keys.size // (_KEY_STEP * parts)) * _KEY_STEP
        return KeySplit(parts, part_keys, subgroups, wanted, self.has_mask)


def _split(region: ir.Operation, attention: ir.Operation, loops: _Loops, split: KeySplit) -> None:
    part, parts = len(loops.dims), split.parts
    dims = {**loops.dims, part: dim("part", constant(parts))}
    outputs = [[part, *used] for used in (loops.result, loops.statistics, loops.statistics)]
    partial = region_before(region, [([dims[loop].size for loop in used], "f32") for used in outputs])
    builder = Builder.before(region)

    def along(formula: Expr, used: Sequence[int]) -> ir.Value:
        return tabulate(builder, formula, [dims[loop] for loop in used])

    with builder.inside(partial.regions[0]):
        inputs, scores = list(attention.operands)[: first_init(attention)], body_of(attention)
        needed = [*inputs, *(value for op in children(scores) for value in inputs_of(op))]
        copies = clone_ops(producers_in(body_of(region), needed), builder.point, {})
        query, key, value, scale, *mask = (copies.get(operand, operand) for operand in inputs)
        query_loops = [part, *loops.maps[0]]
        sizes = sizes_along(builder, [dims[loop] for loop in query_loops])
        query = elementwise(builder, [(query, range(1, len(sizes)))], sizes, element_type(query), lambda x: x)
        mask_loops = list(
            dict.fromkeys([part, *(loops.maps[MASK] if has_mask(attention) else ()), *sorted(loops.keys)])
        )
        formula = _part_mask(loops, split, dims[part], mask[0] if mask else None)
        operands = [query.result, key, value, scale, along(formula, mask_loops)]
        starts = [along(constant(x, "f32"), used) for x, used in zip((0, LOWEST, 0), outputs, strict=True)]
        attributes = {
            "indexing_maps": loop_maps(part + 1, [query_loops, *loops.maps[1:4], mask_loops, *outputs]),
            "decomposition_config": natural_logarithms(),
        }
        online = builder.op(
            ONLINE_ATTENTION, [s.type for s in starts], [*operands, *starts], attributes, regions=1
        )
        split.attach(online)
        with builder.inside(online.regions[0], [scores.arguments[0].type]) as (score,):
            clone_ops(children(scores), builder.point, {**copies, scores.arguments[0]: score})
        builder.make(flow.ReturnOp, list(online.results))
    results = []
    merged = _merged(loops, list(partial.results), parts, attention)
    for formula, result, used in zip(
        merged, attention.results, loops.maps[first_init(attention) :], strict=True
    ):
        results.append(
            tabulate(Builder.before(attention), formula.to(element_type(result)), [dims[i] for i in used])
        )
        mark_merge(results[-1].owner, parts)
    replace_op(attention, results)


def _part_mask(loops: _Loops, split: KeySplit, part: Expr, mask: ir.Value | None) -> Expr:
    """The op's own mask, and on top of it one that gives each part a run of the keys."""
    key, step = loops.key, _KEY_STEP * split.parts
    steps = apply("arith.divui", "index", loops.key_count + (step - 1), constant(step))
    length = steps * _KEY_STEP if split.part_keys is None else constant(split.part_keys)
    inside = both(at_least_zero(key - part * length), at_least_zero((part + 1) * length - 1 - key))
    if mask is None:
        return inside
    given = loops.tracer.read(mask, [loops.dims[loop] for loop in loops.maps[MASK]])
    if given.is_integer:
        return both(inside, as_flag(given))
    return select(inside, given.to("f32"), constant(-math.inf, "f32"))


def _merged(loops: _Loops, partial: list[ir.Value], parts: int, attention: ir.Operation) -> list[Expr]:
    """The results of the attention."""

    def by_part(tensor: ir.Value, used: list[int]) -> list[Expr]:
        place = [loops.dims[loop] for loop in used]
        return [loops.tracer.read(tensor, [constant(part), *place]) for part in range(parts)]

    sums, peaks, totals = map(by_part, partial, (loops.result, loops.statistics, loops.statistics))
    highest = functools.reduce(lambda a, b: apply("arith.maxnumf", "f32", a, b), peaks)
    weights = [apply("math.exp", "f32", peak - highest) for peak in peaks]
    zero = constant(0, "f32")
    top, bottom = (sum((w * x for w, x in zip(weights, each, strict=True)), zero) for each in (sums, totals))
    if attention.name == ATTENTION:
        return [select(is_zero(bottom), zero, apply("arith.divf", "f32", top, bottom))]
    return [
        top,
        apply("arith.maximumf", "f32", highest * max_unit(attention), constant(LOWEST, "f32")),
        bottom,
    ]
