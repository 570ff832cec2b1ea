"""One step of an online softmax, on tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from layout_passes.builder import Builder
from layout_passes.formula.expr import CONTRACT, Expr, select
from layout_passes.tiling.tile_ops import elementwise, filled, generic, mark

__all__ = ["LOWEST", "Softmax"]

# The running maximum starts here and not at -inf, so that no difference is ever inf - inf.
LOWEST = float(np.finfo(np.float32).min)
LOG2_E = math.log2(math.e)
# fp8 weights are scaled by 2**7, the most that every format holds, to keep the small ones.
_FP8_BOOST = 7

_PLANE, _ROW = (0, 1), (0,)


@dataclass(frozen=True)
class Softmax:
    """The weights are `exp2((scores * before - maximum) * after + boost)`."""

    scores: Expr
    before: float
    after: float
    boost: int
    weight_type: str

    @classmethod
    def of(cls, scores: Expr, weight_type: str) -> Softmax:
        boost = _FP8_BOOST if weight_type.startswith("f8") else 0
        if factored := _factored(scores):
            return cls(factored[0], factored[1] * LOG2_E, 1.0, boost, weight_type)
        # An additive mask may be as low as a float goes, so it can only be scaled once the maximum is off.
        return cls(scores, 1.0, LOG2_E, boost, weight_type)

    @property
    def maximum_unit(self) -> float:
        """Turns the running maximum into that of the scores."""
        return self.after / LOG2_E

    def step(
        self, builder: Builder, scores: ir.Value, maximum: ir.Value, total: ir.Value
    ) -> tuple[ir.Value, ir.Value, ir.Value, ir.Value]:
        """The weights, the factor that earlier sums shrink by, the new maximum and the new total."""
        plane, rows = scores.type.shape, scores.type.shape[:1]

        def arith(name: str, a: ir.Value, b: ir.Value | float) -> ir.Value:
            if isinstance(b, int | float) and b == (1 if name == "mulf" else 0):
                return a
            return builder.pure(
                f"arith.{name}", "f32", a, builder.constant(b, "f32") if isinstance(b, int | float) else b
            )

        def exp2(difference: ir.Value, boost: int = 0) -> ir.Value:
            return builder.pure(
                "math.exp2", "f32", arith("addf", arith("mulf", difference, self.after), boost)
            )

        def role(op: ir.Operation, name: str) -> ir.Value:
            mark(op, role=name)
            return op.result

        if self.before != 1:
            scaled = elementwise(
                builder, [(scores, _PLANE)], plane, "f32", lambda x: arith("mulf", x, self.before)
            )
            scores = role(scaled, "scale")
        start = filled(builder, rows, "f32", -math.inf), _ROW
        peak = role(
            generic(builder, [(scores, _PLANE)], start, 2, lambda x, m: arith("maxnumf", m, x)), "peak"
        )
        both = [(maximum, _ROW), (peak, _ROW)]
        raised = role(elementwise(builder, both, rows, "f32", lambda a, b: arith("maxnumf", a, b)), "maximum")
        both = [(maximum, _ROW), (raised, _ROW)]
        shrink = role(
            elementwise(builder, both, rows, "f32", lambda a, b: exp2(arith("subf", a, b))), "shrink"
        )
        both = [(scores, _PLANE), (raised, _ROW)]
        weights = elementwise(
            builder, both, plane, "f32", lambda x, m: exp2(arith("subf", x, m), self.boost)
        ).result
        start = rescaled(builder, total, shrink), _ROW
        total = role(
            generic(builder, [(weights, _PLANE)], start, 2, lambda x, s: arith("addf", s, x)), "total"
        )
        if self.weight_type != "f32":
            narrow = lambda x: builder.pure("arith.truncf", self.weight_type, x)  # noqa: E731
            weights = elementwise(builder, [(weights, _PLANE)], plane, self.weight_type, narrow).result
        return weights, shrink, raised, total


def rescaled(builder: Builder, tile: ir.Value, shrink: ir.Value) -> ir.Value:
    inputs = [(tile, range(tile.type.rank)), (shrink, _ROW)]
    op = elementwise(
        builder, inputs, tile.type.shape, "f32", lambda x, s: builder.pure("arith.mulf", "f32", x, s)
    )
    mark(op, role="rescale")
    return op.result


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
