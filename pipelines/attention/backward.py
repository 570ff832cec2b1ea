"""The backward pass of a variant.

Both large dispatches compute the weights again from the log-sum-exp, so neither needs atomics.
"""

from __future__ import annotations

from functools import partial
from math import e, inf, log2

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from layout_passes.pipelines.attention.frames import Frame, OfKeys, OfQueries
from layout_passes.pipelines.attention.named_loops import Indexed, MainBuilder
from layout_passes.pipelines.attention.scores import alibi, capped_share, is_true, is_visible, scaled_by
from layout_passes.pipelines.attention.sequences import chunks_of
from layout_passes.pipelines.attention.variant import COLUMN, DEPTH, KEY, ROW

__all__ = ["backward"]

_LOG2_E = log2(e)


def backward(b: MainBuilder) -> list[Indexed]:
    """The gradients of the query, the key and the value, and each row's term of that of the sinks."""
    dense, is_packed = Frame(b), bool(b.variant.chunk)
    (delta,) = b.dispatch(
        lambda: [b.contract(dense.of_queries, dense.read("output"), dense.read("grad_output"))]
    )
    of_queries = OfQueries(b, chunks_of(b, ROW)) if is_packed else dense
    of_keys = OfKeys(b, chunks_of(b, KEY)) if is_packed else dense
    return [
        *b.dispatch(lambda: _Gradients(of_queries, delta).of_queries()),
        *b.dispatch(lambda: _Gradients(of_keys, delta).of_keys()),
        *(b.dispatch(lambda: [_of_sinks(dense, delta)]) if b.variant.has("sinks") else ()),
    ]


def _finite(b: MainBuilder, lse: ir.Value) -> ir.Value:
    return b.select(b.equals(lse, -inf), b.number(0), lse)


def _of_sinks(frame: Frame, delta: Indexed) -> Indexed:
    b = frame.b

    def term(mean: ir.Value, lse: ir.Value) -> ir.Value:
        excess = b.value(arith.SubFOp, b.widen(b.element("sinks", frame.index)), _finite(b, lse))
        return b.value(arith.NegFOp, b.value(arith.MulFOp, b.value(math.ExpOp, excess), mean))

    return b.map(delta.loops, "f32", [delta, frame.read("lse")], term)


class _Gradients:
    def __init__(self, frame: Frame, delta: Indexed) -> None:
        b, variant, plane = frame.b, frame.variant, frame.of_scores
        self.frame, self.b, self.variant = frame, b, variant
        self.add, self.subtract, self.multiply = (
            partial(b.value, op) for op in (arith.AddFOp, arith.SubFOp, arith.MulFOp)
        )
        scores = b.contract(plane, frame.read("query"), frame.decoded("key"))
        mask = [frame.read("attn_mask")] if variant.mask else []
        self.weights = b.map(plane, "f32", [scores, frame.read("lse"), *mask], self._weight)
        grad_weights = b.contract(plane, frame.read("grad_output"), frame.decoded("value"))
        inputs = [self.weights, grad_weights, frame.view(delta), *[scores] * bool(variant.softcap)]
        self.slopes = b.map(plane, variant.type, inputs, self._slope)

    def _scale(self) -> ir.Value:
        return scaled_by("k_scale", self.b, self.b.scale, self.frame.index)

    def _weight(self, score: ir.Value, lse: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        b, variant, multiply, subtract = self.b, self.variant, self.multiply, self.subtract
        conditions, scale = [*self.frame.is_present(), *is_visible(self.frame)], self._scale()
        if variant.softcap:
            score, scale = capped_share(b, multiply(score, scale)), b.number(variant.softcap)
        if variant.adds_mask or variant.has("alibi_slopes"):
            # A mask may be as low as a float goes, so it is scaled only after the log-sum-exp is off.
            logit = (
                self.add(multiply(score, scale), b.widen(mask))
                if variant.adds_mask
                else multiply(score, scale)
            )
            logit = subtract(logit, alibi(self.frame)) if variant.has("alibi_slopes") else logit
            exponent = multiply(subtract(logit, _finite(b, lse)), b.number(_LOG2_E))
        else:
            factor, offset = (multiply(each, b.number(_LOG2_E)) for each in (scale, lse))
            exponent = subtract(multiply(score, factor), offset)
        power = b.value(math.Exp2Op, exponent)
        if variant.mask and not variant.adds_mask:
            conditions.append(is_true(b, mask))
        return b.select(b.all_of(conditions), power, b.number(0)) if conditions else power

    def _slope(
        self, weight: ir.Value, grad_weight: ir.Value, mean: ir.Value, score: ir.Value | None = None
    ) -> ir.Value:
        b, multiply = self.b, self.multiply
        slope = multiply(weight, self.subtract(scaled_by("v_scale", b, grad_weight, self.frame.index), mean))
        if score is not None:
            share = capped_share(b, multiply(score, self._scale()))
            slope = multiply(slope, self.subtract(b.number(1), multiply(share, share)))
        return b.narrow(slope)

    def _scaled(self, total: Indexed) -> Indexed:
        b = self.b
        return b.map(
            total.loops, self.variant.type, [total], lambda x: b.narrow(self.multiply(x, self._scale()))
        )

    def of_queries(self) -> list[Indexed]:
        total = self.b.contract((*self.frame.of_queries, DEPTH), self.slopes, self.frame.decoded("key"))
        return [self.frame.result(self._scaled(total), self.variant.results[0])]

    def of_keys(self) -> list[Indexed]:
        b, frame, element = self.b, self.frame, self.variant.type
        narrow = b.map(frame.of_scores, element, [self.weights], b.narrow)
        values = b.contract((*frame.of_keys, COLUMN), narrow, frame.read("grad_output"))
        keys = self._scaled(b.contract((*frame.of_keys, DEPTH), self.slopes, frame.read("query")))
        values = b.map(
            values.loops, element, [values], lambda x: b.narrow(scaled_by("v_scale", b, x, frame.index))
        )
        return list(map(frame.result, (keys, values), self.variant.results[1:]))
