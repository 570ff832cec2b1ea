"""Splits a matmul's long sum over workgroups when its result has too few tiles to fill the GPU.

8 x 1024 results of 8192 terms each become 8 parts of 1024 terms. The parts are one more batch loop, and a
second dispatch adds them up, first to last, and does whatever followed the matmul. No atomic is used, so the
result is the same from run to run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import tensor

from layout_passes.base import FunctionPass
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.merged import FLOW_RESHAPE
from layout_passes.formula.emit import emit
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.main_op import main_op
from layout_passes.formula.structure import Structure, swapped_structure
from layout_passes.formula.trace import indexing_maps, loops_of
from layout_passes.graph.dispatch_structure import structure_of_dispatch
from layout_passes.graph.dispatches import hardware_of
from layout_passes.graph.host_trace import HostTracer
from layout_passes.graph.new_dispatch import NewDispatch, dims_of, give_workloads
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import WORKGROUPS
from layout_passes.ir.rewriting import clone_ops, replace_op
from layout_passes.ir.tensors import elementwise, generic, loop_index, size_of, tensor_type
from layout_passes.ir.walking import body_of, children, element_type, ops_named, segments, shape, terminator
from layout_passes.planning.planner import NoPlan, Preferences, choose_orientation
from layout_passes.planning.problem import ROWS, Problem
from layout_passes.planning.runners_up import comparable_time
from layout_passes.planning.suitability import (
    is_long_matvec,
    is_matrix_product,
    may_gain_by_swap,
    mma_obstacle,
)

__all__ = ["SplitSums"]

_TILE = 64  # Rows and columns, for a first guess of how many workgroups there are.
_SHORTEST_PART, _MOST_PARTS = 256, 32
_PART_STEP = 64  # A part is a multiple of this, so that its tiles are whole and aligned.
_SECOND_KERNEL = 2.5  # Microseconds.
_LEAST_GAIN = 1.05


@dataclass(frozen=True)
class SplitSums(FunctionPass):
    """Sum parts of a matmul's K in separate workgroups, and add the parts up in a second dispatch.

    Needs a matmul in a `flow.dispatch.workgroups`, in a module whose devices the planner knows.
    """

    name = "split-sums"

    units: int = 0  # Split for so many units, and not for the GPU's own count.

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        if (hardware := hardware_of(function)) and function.name != "util.initializer":
            hardware = replace(hardware, units=self.units or hardware.units)
            matmuls = [each for each in ops_named(function, WORKGROUPS) if _summing_op(each)]
            if any([_split_if_faster(each, hardware) for each in matmuls]):
                give_workloads(function)
        yield from ()


def _summing_op(dispatch: ir.Operation) -> ir.Operation | None:
    """The dispatch's matmul, if that sums in 32 bits and has plain loops for indices."""
    op = main_op(dispatch)
    if op is None or not op.name.startswith("linalg.") or op.parent != dispatch:
        return None
    is_plain = all(each.is_projected_permutation for each in indexing_maps(op))
    is_wide = element_type(op.result) in ("f32", "i32")
    return op if is_plain and is_wide and not ops_named(op, "linalg.index") else None


def _sums_of(op: ir.Operation) -> dict[int, int]:
    """The size of each loop that is summed over, or 0 if it is dynamic. The first is outermost in the lhs."""
    maps = [loops_of(each) for each in indexing_maps(op)]
    return {
        loop: size or 0
        for operand, loops in zip(op.operands, maps, strict=True)
        for loop, size in zip(loops, shape(operand), strict=True)
        if loop not in maps[-1] and size != 1
    }


def _part_counts(problem: Problem, hardware: Hardware, length: int, cut: int) -> list[int]:
    """The one or two that come nearest to a workgroup for each unit. They divide the loop of size `cut`."""
    tiles = math.prod(-(-problem.extent(name).typical // _TILE) for name in (ROWS, problem.columns[0]))
    wanted = hardware.units / (problem.batch * tiles)
    is_worth_it = is_matrix_product(problem) or (hardware.is_timed and is_long_matvec(problem))
    # Where nothing was timed, the estimates are trusted only for a GPU that is mostly idle.
    if not is_worth_it or wanted < (1 if hardware.is_timed else 4) or mma_obstacle(problem, hardware):
        return []
    most = min(_MOST_PARTS, length // _SHORTEST_PART)
    counts = [parts for parts in range(2, most + 1) if length % (parts * _PART_STEP) == cut % parts == 0]
    return [*[n for n in counts if n <= wanted][-1:], *[n for n in counts if wanted < n <= 4 * wanted][:1]]


def _microseconds(structure: Structure | None, hardware: Hardware) -> float:
    if structure is not None:
        swapped = (
            swapped_structure(structure, hardware) if may_gain_by_swap(structure.problem, hardware) else None
        )
        with suppress(NoPlan):
            problems = structure.problem, swapped.problem if swapped else None
            return comparable_time(choose_orientation(*problems, hardware, Preferences()).chosen)
    return math.inf


def _split_if_faster(dispatch: ir.Operation, hardware: Hardware) -> bool:
    op = _summing_op(dispatch)
    assert op is not None
    sums = _sums_of(op)
    loop, length = next(iter(sums), 0), math.prod(sums.values())
    whole = structure_of_dispatch(dispatch, hardware) if length >= 2 * _SHORTEST_PART else None
    if (
        whole is None
        or len(whole.terms) != 1
        or not (counts := _part_counts(whole.problem, hardware, length, sums[loop]))
    ):
        return False
    with dispatch.location:
        try:
            dims = [
                emit(Builder.before(dispatch), size)
                for size in HostTracer().shape(op.result)
                if size.number is None
            ]
            trials = {parts: _partial_sums(dispatch, op, loop, parts, dims) for parts in counts}
        except Unsupported:
            return False
        times = {
            parts: _microseconds(structure_of_dispatch(each, hardware), hardware)
            for parts, each in trials.items()
        }
        parts = min(times, key=times.__getitem__)
        if (times[parts] + _SECOND_KERNEL) * _LEAST_GAIN < _microseconds(whole, hardware):
            total = _total(dispatch, op, trials[parts].result, dims)
            if structure_of_dispatch(total, hardware) is None:
                total.erase()
            else:
                replace_op(dispatch, total.results)
                del trials[parts]
    for each in trials.values():
        each.erase()
    return parts not in trials


def _sizes(builder: Builder, value: ir.Value) -> list[ir.Value | int]:
    return [size_of(builder, value, axis) if size is None else size for axis, size in enumerate(shape(value))]


def _partial_sums(
    dispatch: ir.Operation, op: ir.Operation, loop: int, parts: int, dims: list[ir.Value]
) -> ir.Operation:
    """A dispatch that gives the matmul's sums for each part. The parts are its last loop and first axis."""
    new = NewDispatch(dispatch)
    builder, values = new.builder, new.inline(dispatch, {})
    *maps, result_loops = map(loops_of, indexing_maps(op))
    part, element, inputs = indexing_maps(op)[0].n_dims, element_type(op.result), []
    for operand, loops in zip((values[each] for each in op.operands), maps, strict=False):
        if loop in loops:
            axis = loops.index(loop)
            operand, loops = _cut_along(builder, operand, axis, parts), [*loops[:axis], part, *loops[axis:]]
        inputs.append((operand, loops))
    remaining = map(new.scalar, dims)
    sizes = [parts, *(next(remaining) if size is None else size for size in shape(op.result))]
    zeros = elementwise(builder, (), sizes, element, lambda: builder.constant(0, element)).result

    def body(*arguments: ir.Value) -> ir.Value:
        inside = values | dict(zip(body_of(op).arguments, arguments, strict=True))
        return clone_ops(children(body_of(op))[:-1], builder.point, inside)[
            terminator(body_of(op)).operands[0]
        ]

    sums = generic(builder, inputs, (zeros, [part, *result_loops]), part + 1, body)
    return new.finish([(sums.result, dims)])


def _cut_along(builder: Builder, value: ir.Value, axis: int, parts: int) -> ir.Value:
    before = list(shape(value))
    after = [*before[:axis], parts, (before[axis] or 0) // parts, *before[axis + 1 :]]
    dims = [size_of(builder, value, each) for each, size in enumerate(before) if size is None]
    result = tensor_type(after, element_type(value))
    return builder.grouped(FLOW_RESHAPE, [result], [[value], dims, dims]).result


def _total(dispatch: ir.Operation, op: ir.Operation, partial: ir.Value, dims: list[ir.Value]) -> ir.Operation:
    """The dispatch, with the sum of the `partial` sums in place of its matmul."""
    new = NewDispatch(dispatch)
    loaded, values = new.load(partial, dims), new.inline(dispatch, {})
    copy, element = values[op.result].owner.operation, element_type(op.result)
    builder, rank = Builder.before(copy), op.result.type.rank

    def body(start: ir.Value) -> ir.Value:
        place = [loop_index(builder, each).value for each in range(rank)]
        for part in range(partial.type.shape[0]):
            term = builder.value(tensor.ExtractOp, loaded, [builder.constant(part, "index"), *place])
            start = builder.pure(f"arith.add{element[0]}", element, start, term)
        return start

    start = copy.operands[len(copy.operands) - 1]
    total = elementwise(builder, [(start, range(rank))], _sizes(builder, start), element, body).result
    copy.result.replace_all_uses_with(total)
    sizes = dims_of(dispatch.results, segments(dispatch)[3])
    results = (total if values[each] == copy.result else values[each] for each in dispatch.results)
    return new.finish(list(zip(results, sizes.values(), strict=True)))
