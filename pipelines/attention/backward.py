"""The backward pass of a variant.

Both large dispatches compute the weights again from the log-sum-exp, so neither needs atomics.
"""

from __future__ import annotations

from functools import cached_property, partial
from math import inf

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from layout_passes.formula.softmax import LOG2_E
from layout_passes.pipelines.attention.dropout import is_kept
from layout_passes.pipelines.attention.frames import Frame, OfKeys, OfQueries
from layout_passes.pipelines.attention.named_loops import Indexed, MainBuilder
from layout_passes.pipelines.attention.scores import alibi, capped_share, is_true, is_visible, scaled_by
from layout_passes.pipelines.attention.sequences import chunks_of
from layout_passes.pipelines.attention.variant import COLUMN, DEPTH, GROUP, HEAD, KEY, ROW

__all__ = ["backward"]


def backward(b: MainBuilder) -> list[Indexed]:
    """The gradients of the query, the key and the value, each row's term of the sinks', and the mask's."""
    variant, dense = b.variant, Frame(b)
    (delta,) = b.dispatch(lambda: [_delta(dense)])
    of_queries = OfQueries(b, chunks_of(b, ROW)) if variant.chunk else dense
    of_keys = OfKeys(b, chunks_of(b, KEY)) if variant.chunk else dense
    results = [
        *b.dispatch(lambda: _Gradients(of_queries, delta).of_queries()),
        *b.dispatch(lambda: _Gradients(of_keys, delta).of_keys()),
    ]
    if variant.has("sinks"):
        results += b.dispatch(lambda: [_of_sinks(dense, delta)])
    if variant.mask_gradient == "of keys":
        results += b.dispatch(lambda: [_Gradients(dense, delta).of_key_mask()])
    elif variant.mask_gradient:
        # The two products may differ in length, so each has a kernel.
        (weights,) = b.dispatch(lambda: [_Gradients(dense, delta).stored_weights()])
        results += b.dispatch(lambda: [_Gradients(dense, delta).of_mask(weights)])
    return results


def _delta(frame: Frame) -> Indexed:
    """What each row takes off the gradients of its weights: their mean, less the log-sum-exp's gradient."""
    b = frame.b

    def less_gradient(mean: ir.Value, grad_lse: ir.Value) -> ir.Value:
        is_given = b.numbers["has_grad_lse"].compare("gt", 0)
        return b.select(is_given, b.value(arith.SubFOp, mean, grad_lse), mean)

    means = b.contract(frame.of_queries, frame.read("output"), frame.read("grad_output"))
    return b.map(means.loops, "f32", [means, frame.read("grad_lse")], less_gradient)


def _finite(b: MainBuilder, lse: ir.Value) -> ir.Value:
    return b.select(b.equals(lse, -inf), b.number(0), lse)


def _of_sinks(frame: Frame, delta: Indexed) -> Indexed:
    b = frame.b

    def term(mean: ir.Value, lse: ir.Value) -> ir.Value:
        excess = b.value(arith.SubFOp, b.widen(b.element("sinks", frame.index)), _finite(b, lse))
        return b.value(arith.NegFOp, b.value(arith.MulFOp, b.value(math.ExpOp, excess), mean))

    return b.map(delta.loops, "f32", [delta, frame.read("lse")], term)


class _Gradients:
    """The tensors over the scores that one kernel computes. Each is built when it is first used."""

    def __init__(self, frame: Frame, delta: Indexed) -> None:
        self.frame, self.b, self.variant, self.delta = frame, frame.b, frame.variant, delta
        self.add, self.subtract, self.multiply = (
            partial(frame.b.value, op) for op in (arith.AddFOp, arith.SubFOp, arith.MulFOp)
        )

    @cached_property
    def scores(self) -> Indexed:
        return self.b.contract(self.frame.of_scores, self.frame.read("query"), self.frame.decoded("key"))

    @cached_property
    def weights(self) -> Indexed:
        names = [name for name in ("lse", "attn_mask", "lse_rest") if self.variant.has(name)]
        return self.b.map(
            self.frame.of_scores, "f32", [self.scores, *map(self.frame.read, names)], self._weight
        )

    def _grad_logits(self, weights: Indexed) -> Indexed:
        """The gradients of what goes into the softmax, and so of an added mask."""
        b, frame = self.b, self.frame

        def gradient(weight: ir.Value, grad_weight: ir.Value, mean: ir.Value) -> ir.Value:
            grad_weight = self._if_kept(scaled_by("v_scale", b, grad_weight, frame.index))
            return self.multiply(b.widen(weight), self.subtract(grad_weight, mean))

        grad_weights = b.contract(frame.of_scores, frame.read("grad_output"), frame.decoded("value"))
        return b.map(frame.of_scores, "f32", [weights, grad_weights, frame.view(self.delta)], gradient)

    def _slopes(self) -> Indexed:
        """The gradients of the scaled scores."""
        inputs = [self._grad_logits(self.weights), *[self.scores] * bool(self.variant.softcap)]
        return self.b.map(self.frame.of_scores, self.variant.type, inputs, self._slope)

    def _if_kept(self, value: ir.Value) -> ir.Value:
        has_dropout = self.variant.has("seeds")
        return self.b.select(is_kept(self.frame), value, self.b.number(0)) if has_dropout else value

    def _scale(self) -> ir.Value:
        return scaled_by("k_scale", self.b, self.b.scale, self.frame.index)

    def _weight(
        self, score: ir.Value, lse: ir.Value, mask: ir.Value | None = None, rest: ir.Value | None = None
    ) -> ir.Value:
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
            excess = subtract(logit, _finite(b, lse))
            exponent = multiply(excess if rest is None else subtract(excess, rest), b.number(LOG2_E))
        else:
            factor, offset = (multiply(each, b.number(LOG2_E)) for each in (scale, lse))
            exponent = subtract(multiply(score, factor), offset)
        power = b.value(math.Exp2Op, exponent)
        if variant.mask and not variant.adds_mask:
            conditions.append(is_true(b, mask))
        return b.select(b.all_of(conditions), power, b.number(0)) if conditions else power

    def _slope(self, slope: ir.Value, score: ir.Value | None = None) -> ir.Value:
        b, multiply = self.b, self.multiply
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
        total = self.b.contract((*self.frame.of_queries, DEPTH), self._slopes(), self.frame.decoded("key"))
        return [self.frame.result(self._scaled(total), 0)]

    def of_keys(self) -> list[Indexed]:
        b, frame, element = self.b, self.frame, self.variant.type
        narrow = b.map(frame.of_scores, element, [self.weights], lambda x: b.narrow(self._if_kept(x)))
        values = b.contract((*frame.of_keys, COLUMN), narrow, frame.read("grad_output"))
        keys = self._scaled(b.contract((*frame.of_keys, DEPTH), self._slopes(), frame.read("query")))
        values = b.map(
            values.loops, element, [values], lambda x: b.narrow(scaled_by("v_scale", b, x, frame.index))
        )
        return [frame.result(keys, 1), frame.result(values, 2)]

    def _in_type_of_mask(self, tensor: Indexed) -> Indexed:
        element = self.b.type_of("attn_mask")
        return self.b.map(tensor.loops, element, [tensor], lambda x: self.b.narrow(x, element))

    def stored_weights(self) -> Indexed:
        return self._in_type_of_mask(self.weights)

    def of_mask(self, weights: Indexed) -> Indexed:
        return self._in_type_of_mask(self._grad_logits(weights))

    def of_key_mask(self) -> Indexed:
        """A product with ones sums over the rows, so no score is stored."""
        b, frame, element = self.b, self.frame, self.variant.type
        terms = b.map(frame.of_scores, element, [self._grad_logits(self.weights)], b.narrow)

        def one() -> ir.Value:  # A constant would be folded, and leave a sum that is no contraction.
            return b.value(arith.UIToFPOp, b.type(element), frame.row().compare("lt", b.size(ROW)))

        ones = b.map((ROW,), element, [], one)
        return self._in_type_of_mask(b.contract((*frame.batch, HEAD, GROUP, KEY), terms, ones))
