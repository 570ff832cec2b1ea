"""Writes an attention that also gives each row's log-sum-exp and largest score, as one dispatch.

An `online_attention` leaves the weighted values, the largest score `peak`, and the sum `total` of
exp(score - peak). The output is weighted / total, and the log-sum-exp is peak + log(total).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, flow
from iree.compiler.dialects.math import LogOp

from layout_passes.formula.softmax import LOWEST
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import ONLINE_ATTENTION
from layout_passes.ir.tensors import attention_op, elementwise, natural_logarithms, tensor_type


def attention_with_statistics(
    builder: Builder,
    inputs: Sequence[tuple[ir.Value, Sequence[int]]],
    loops: Sequence[int],
    sizes: Sequence[ir.Value | int],
    element: str,
    region: Callable[[ir.Value], ir.Value],
) -> list[ir.Value]:
    """The output, which has those loops, sizes and element type, and the two statistics in f32.

    A row with no visible key has zeros, and -inf for both.
    """
    shapes = [(sizes, element), (sizes[:-1], "f32"), (sizes[:-1], "f32")]
    static = [([size if isinstance(size, int) else None for size in each], name) for each, name in shapes]
    dynamic = [size for each, _ in shapes for size in each if not isinstance(size, int)]
    types = [builder.type(tensor_type(*each)) for each in static]
    dispatch = builder.make(flow.DispatchRegionOp, types, dynamic, [])
    whole, rows = range(len(sizes)), range(len(sizes) - 1)

    def number(value: float) -> ir.Value:
        return builder.constant(value, "f32")

    def start(value: float, rank: int) -> tuple[ir.Value, Sequence[int]]:
        return elementwise(builder, (), sizes[:rank], "f32", lambda: number(value)).result, loops[:rank]

    def unless_empty(total: ir.Value, value: ir.Value, otherwise: float) -> ir.Value:
        is_empty = builder.value(arith.CmpFOp, arith.CmpFPredicate.OEQ, total, number(0))
        return builder.select(is_empty, number(otherwise), value)

    def output(weighted: ir.Value, total: ir.Value) -> ir.Value:
        inverse = unless_empty(total, builder.value(arith.DivFOp, number(1), total), 0)
        mean = builder.value(arith.MulFOp, weighted, inverse)
        return mean if element == "f32" else builder.value(arith.TruncFOp, builder.type(element), mean)

    def log_sum_exp(peak: ir.Value, total: ir.Value) -> ir.Value:
        return builder.value(arith.AddFOp, peak, builder.value(LogOp, total))

    def largest(peak: ir.Value, total: ir.Value) -> ir.Value:
        return unless_empty(total, peak, -math.inf)

    with builder.inside(dispatch.regions[0]):
        starts = [start(0, len(whole)), start(LOWEST, len(rows)), start(0, len(rows))]
        online = attention_op(builder, [*inputs, *starts], region, ONLINE_ATTENTION)
        online.attributes["decomposition_config"] = natural_logarithms()
        weighted, peak, total = zip(online.results, (whole, rows, rows), strict=True)
        results = [
            elementwise(builder, [first, total], *shape, body).result
            for first, shape, body in zip(
                (weighted, peak, peak), shapes, (output, log_sum_exp, largest), strict=True
            )
        ]
        builder.make(flow.ReturnOp, results)
    return list(dispatch.results)
