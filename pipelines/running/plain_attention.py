"""Attention as matmul, softmax and matmul, for the reference.

IREE's own decomposition would share its mistakes with the kernel being checked, and on the CPU it
returns NaN for a fully masked row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, math, tensor

Dimensions = tuple[int, ...]
Indexed = tuple[ir.Value, Dimensions]
"""A tensor, and the attention's loop that runs along each of its axes."""


def spell_out_attention(op: ir.Operation) -> None:
    """Replaces an attention op whose floats are all f32, or all f64."""
    maps = [ir.AffineMapAttr(each).value for each in op.attributes["indexing_maps"]]
    loops = [tuple(ir.AffineDimExpr(result).position for result in each.results) for each in maps]
    query, key, value, (scale, _), *masks, output = zip(op.operands, loops, strict=True)
    depth = set(query[1]) & set(key[1]) - set(value[1]) - set(output[1])
    of_scores = tuple(sorted({loop for _, dims in (query, key, *masks) for loop in dims} - depth))
    of_rows = tuple(loop for loop in of_scores if loop in output[1])
    with ir.InsertionPoint(op):
        loop_nest = _LoopNest([query, key, value, *masks, output], scale.type)
        zero, minus_infinity = (arith.constant(scale.type, number) for number in (0.0, -float("inf")))

        def multiply_add(left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
            return arith.addf(total, arith.mulf(left, right))

        def modify(score: ir.Value, *rest: ir.Value) -> ir.Value:
            score = _inline_score_region(op, arith.mulf(score, scale), of_scores)
            if not masks:
                return score
            if isinstance(rest[0].type, ir.FloatType):
                return arith.addf(score, rest[0])
            keep = arith.cmpi(arith.CmpIPredicate.ne, rest[0], arith.constant(rest[0].type, 0))
            return arith.select(keep, score, minus_infinity)

        def exponential(score: ir.Value, peak: ir.Value, _: ir.Value) -> ir.Value:
            is_masked = arith.cmpf(arith.CmpFPredicate.OEQ, score, minus_infinity)
            return arith.select(is_masked, zero, math.exp(arith.subf(score, peak)))

        def normalise(weighted: ir.Value, total: ir.Value, _: ir.Value) -> ir.Value:
            is_empty = arith.cmpf(arith.CmpFPredicate.OEQ, total, zero)
            return arith.select(is_empty, zero, arith.divf(weighted, total))

        products = loop_nest.compute([query, key], of_scores, zero, multiply_add)
        scores = loop_nest.compute([products, *masks], of_scores, zero, modify)
        peaks = loop_nest.compute([scores], of_rows, minus_infinity, arith.maximumf)
        weights = loop_nest.compute([scores, peaks], of_scores, zero, exponential)
        totals = loop_nest.compute([weights], of_rows, zero, arith.addf)
        weighted = loop_nest.compute([weights, value], output[1], zero, multiply_add)
        result, _ = loop_nest.compute([weighted, totals], output[1], zero, normalise)
        op.result.replace_all_uses_with(tensor.cast(op.result.type, result))
    op.erase()


def _inline_score_region(attention: ir.Operation, score: ir.Value, loops: Dimensions) -> ir.Value:
    block = attention.regions[0].blocks[0]
    block.arguments[0].replace_all_uses_with(score)
    *body, end = (op.operation for op in block.operations)
    for op in body:
        if op.name == "iree_linalg_ext.index":
            op.result.replace_all_uses_with(linalg.index(loops.index(op.attributes["dim"].value)))
        else:
            ir.InsertionPoint.current.insert(op.detach_from_parent())
    return end.operands[0]


class _LoopNest:
    """Builds `linalg.generic` ops over subsets of the attention's loops."""

    def __init__(self, operands: Sequence[Indexed], element: ir.Type) -> None:
        self._element = element
        self._sizes: dict[int, int | ir.Value] = {}
        for operand, loops in operands:
            for axis, loop in enumerate(loops):
                if not operand.type.is_dynamic_dim(axis):
                    self._sizes[loop] = operand.type.shape[axis]
                elif loop not in self._sizes:
                    self._sizes[loop] = tensor.dim(operand, arith.constant(ir.IndexType.get(), axis))

    def compute(
        self, inputs: Sequence[Indexed], result: Dimensions, start: ir.Value, body: Callable[..., ir.Value]
    ) -> Indexed:
        """Loops that the result lacks are reduced, from `start`."""
        loops = sorted({*result, *(loop for _, dims in inputs for loop in dims)})
        empty = tensor.empty([self._sizes[loop] for loop in result], self._element)
        maps = [
            ir.AffineMap.get(len(loops), 0, [ir.AffineDimExpr.get(loops.index(loop)) for loop in dims])
            for dims in (*(dims for _, dims in inputs), result)
        ]
        kinds = [f"#linalg.iterator_type<{'parallel' if loop in result else 'reduction'}>" for loop in loops]
        generic = linalg.GenericOp(
            [empty.type],
            [operand for operand, _ in inputs],
            [linalg.fill(start, outs=[empty])],
            ir.ArrayAttr.get([ir.AffineMapAttr.get(each) for each in maps]),
            ir.ArrayAttr.get([ir.Attribute.parse(kind) for kind in kinds]),
        )
        block = generic.regions[0].blocks.append(*(each.type.element_type for each in generic.operands))
        with ir.InsertionPoint(block):
            linalg.YieldOp([body(*block.arguments)])
        return generic.result, result
