"""Chooses the constants of a kernel's online softmax from the formula of its scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.dialect.compute_ops import SoftmaxStepOp
from layout_passes.formula.expr import CONTRACT, Expr, constant, select
from layout_passes.formula.softmax import LOG2_E
from layout_passes.ir.builder import Builder

__all__ = ["SoftmaxForm"]

# fp8 weights are scaled by 2**7, the most that every format holds, to keep the small ones.
_FP8_BOOST = 7
# So are f16 weights where the matrix cores flush subnormals. They then have room for less slack.
_BOOSTED_SLACK = 3
# Weights then stay below e**6, which f16 holds with room to spare.
_SLACK = 6


@dataclass(frozen=True)
class SoftmaxForm:
    """`SoftmaxStepOp` says what the constants mean. With `is_one_step`, nothing needs rescaling."""

    scores: Expr
    scale: float
    unit: float
    boost: int
    slack: int
    is_one_step: bool

    @classmethod
    def of(
        cls, scores: Expr, weight_type: str, exact_maximum: bool, is_one_step: bool, flushes: bool
    ) -> SoftmaxForm:
        boost = _FP8_BOOST if weight_type.startswith("f8") else 0
        slack = 0 if boost or exact_maximum else _SLACK
        if flushes and weight_type == "f16":
            boost, slack = _FP8_BOOST, min(slack, _BOOSTED_SLACK)
        if factored := _factored(scores):
            return cls(factored[0], factored[1] * LOG2_E, 1.0, boost, slack, is_one_step)
        if scores.op not in ("arith.addf", "arith.subf", "arith.select"):
            # A last product would be fused with the subtraction of the maximum; see `softmax_steps`.
            scores = Expr("arith.addf", "f32", [scores, constant(0, "f32")], ())
        # An additive mask may be as low as a float goes, so it can only be scaled once the maximum is off.
        return cls(scores, 1.0, LOG2_E, boost, slack, is_one_step)

    @property
    def maximum_unit(self) -> float:
        """Turns the running maximum into that of the scores."""
        return self.unit / LOG2_E

    def step(
        self, builder: Builder, scores: ir.Value, carried: Sequence[ir.Value]
    ) -> tuple[ir.Value, list[ir.Value]]:
        """The weights, and what becomes of `carried`: the weighted sums, the maximum and the total."""
        *sums, maximum, total = carried
        constants = [
            builder.constant(each, "f32") for each in (self.scale, self.unit, self.boost, self.slack)
        ]
        state = [maximum, total, *([] if self.is_one_step else sums)]
        weights, maximum, total, *rescaled = SoftmaxStepOp.create(
            builder.point, scores, constants, state
        ).op.results
        return weights, [*(rescaled or sums), maximum, total]


def _factored(scores: Expr) -> tuple[Expr, float] | None:
    """The scores as a formula times a positive constant, if nothing is added to them."""
    if scores.op == CONTRACT:
        return scores, 1.0
    if scores.op == "arith.mulf" and scores.args[0].op == CONTRACT:
        factor = scores.args[1].number
        return (scores.args[0], factor) if factor is not None and 0 < factor < math.inf else (scores, 1.0)
    if (
        scores.op == "arith.select"
        and scores.args[2].number == -math.inf
        and (kept := _factored(scores.args[1]))
    ):
        return select(scores.args[0], kept[0], scores.args[2]), kept[1]
    return None
