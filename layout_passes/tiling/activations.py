"""Writes the functions behind GELU, SiLU and their kin without branches, where the difference cannot show.

A vendor's `erf` or `tanh` is exact to the last bits of an f32 near zero too, and for that it branches. In a
tile that is unrolled, the branches take longer than the matmul before them. The forms here are within 3e-7
of the truth, and within 4e-5 of it relatively. So they are used where 1 is added at once, which drops such
bits anyway, or where the value is rounded to 16 bits at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from layout_passes.base import walk
from layout_passes.dialect.compute_ops import SoftmaxStepOp
from layout_passes.dialect.declared_op import constant_of
from layout_passes.formula.softmax import LOG2_E
from layout_passes.guards.planned_kernel import PlannedKernel
from layout_passes.ir.builder import Builder
from layout_passes.ir.dag import reachable
from layout_passes.ir.rewriting import replace_op
from layout_passes.ir.walking import defined_by, element_bits, element_type, producers_in, users
from layout_passes.planning.limits import HIGHEST_CHEAP_CAP
from layout_passes.tiling.planned_pass import PlannedPass

__all__ = ["CheapActivations"]

# log2(1 - erf(t)) / t, from the constant term up. It is a minimax fit for the error in erf, which is 1.6e-8.
# The last term is negative, so a large t needs no clamp.
_LOG_ERFC = (
    *(-1.62790859, -0.918416396, -0.148481598, 0.0282536365),
    *(-0.000774568744, -0.0014894856, 0.000445523505, -4.53608376e-05),
)
_LINEAR_BELOW = 2.0**-7  # There an odd function is its tangent, to within 2e-5.
_KEEP_ERRORS = ("arith.addf", "arith.subf", "arith.select", "linalg.yield")


@dataclass(frozen=True)
class CheapActivations(PlannedPass):
    """Compute `erf`, `tanh` and the logistic function from one exp2 each, with no branch."""

    name = "cheap-activations"

    def rewrite(self, kernel: PlannedKernel) -> None:
        for op in _softcaps(kernel):
            with op.location:
                f32 = _Floats(op)
                f32.replace(_tanh(f32, f32.argument()))
        for name, form, slope in (("math.erf", _erf, 2 / math.sqrt(math.pi)), ("math.tanh", _tanh, 1.0)):
            for op in filter(_is_on_tiles, kernel.ops(name)):
                with op.location:
                    _replace_odd_function(op, form, slope)
        for op in filter(_is_on_tiles, kernel.ops("math.exp")):
            sums = users(op.result)
            quotients = [user for each in sums for user in users(*each.results)]
            if all(map(_adds_one, sums)) and all(_divides_by(each, sums) for each in quotients):
                with op.location:
                    _replace_logistic(op, quotients)


def _softcaps(kernel: PlannedKernel) -> list[ir.Operation]:
    """Each tanh of `cap * tanh(x)` that only masks and biases part from a softmax with 16-bit weights.

    There it is the absolute error that counts, which is 3e-7 times the cap.
    """
    return [
        op
        for step in kernel.all(SoftmaxStepOp)
        if all(element_bits(user.result) == 16 for user in users(step.result))
        for generic in producers_in(step.op.block, [step.op.operands[0]])
        if generic.name == "linalg.generic"
        for op in walk(generic)
        if op.name == "math.tanh" and _is_softcap(op, step)
    ]


def _is_softcap(tanh: ir.Operation, step: SoftmaxStepOp) -> bool:
    product, *others = users(tanh.result)
    caps = [constant_of(each) for each in product.operands if each != tanh.result]
    if others or product.name != "arith.mulf" or not caps:
        return False
    later, tile = reachable(users(*product.results), lambda each: users(*each.results)), tanh.parent.result
    return (
        abs(caps[0] or math.inf) <= HIGHEST_CHEAP_CAP
        and tile.type == step.result.type
        and not any(each.name == "linalg.generic" for each in users(tile))
        and all(each.name in _KEEP_ERRORS for each in later)
    )


def _is_on_tiles(op: ir.Operation) -> bool:
    return op.parent.name == "linalg.generic" and element_type(op.result) in ("f16", "bf16", "f32")


def _adds_one(op: ir.Operation) -> bool:
    return op.name == "arith.addf" and 1 in map(constant_of, op.operands)


def _divides_by(op: ir.Operation, sums: list[ir.Operation]) -> bool:
    return op.name == "arith.divf" and defined_by(op.operands[1], "arith.addf") in sums


def _is_rounded(value: ir.Value) -> bool:
    return element_bits(value) == 16 or all(op.name == "arith.truncf" for op in users(value))


class _Floats:
    """Arithmetic in f32, in place of an op."""

    def __init__(self, op: ir.Operation) -> None:
        self.op, self.builder = op, Builder.before(op)

    def __call__(self, kind: Callable[..., ir.OpView], *operands: ir.Value | float) -> ir.Value:
        values = (self.builder.constant(x, "f32") if isinstance(x, int | float) else x for x in operands)
        return self.builder.value(kind, *values)

    def argument(self) -> ir.Value:
        """A true division branches too, so one by a constant becomes a product."""
        value = self.op.operands[0]
        if element_bits(value) == 16:
            return self.builder.value(arith.ExtFOp, self.builder.type("f32"), value)
        quotient = defined_by(value, "arith.divf")
        divisor = constant_of(quotient.operands[1]) if quotient else None
        if quotient is None or divisor is None or not 2.0**-64 < abs(divisor) < 2.0**64:
            return value
        return self(arith.MulFOp, quotient.operands[0], 1 / divisor)

    def replace(self, value: ir.Value) -> None:
        if element_bits(self.op.result) == 16:
            value = self.builder.value(arith.TruncFOp, self.op.result.type, value)
        replace_op(self.op, [value])


def _allow_reciprocal(division: ir.Operation) -> None:
    """For a divisor of 1 or more. The quotient is then within two units in the last place."""
    division.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<arcp, afn>")


def _replace_odd_function(
    op: ir.Operation, form: Callable[[_Floats, ir.Value], ir.Value], slope: float
) -> None:
    is_shifted = all(map(_adds_one, users(op.result)))
    if not (is_shifted or _is_rounded(op.result)):
        return
    f32 = _Floats(op)
    x = f32.argument()
    value = form(f32, x)
    if not is_shifted:
        is_small = f32.builder.exceeds(f32.builder.constant(_LINEAR_BELOW, "f32"), f32(math_ops.AbsFOp, x))
        value = f32.builder.select(is_small, f32(arith.MulFOp, x, slope), value)
    f32.replace(value)


def _erf(f32: _Floats, x: ir.Value) -> ir.Value:
    size = f32(math_ops.AbsFOp, x)
    exponent = f32(arith.MulFOp, size, _LOG_ERFC[-1])
    for coefficient in reversed(_LOG_ERFC[:-1]):
        exponent = f32(arith.MulFOp, f32(arith.AddFOp, exponent, coefficient), size)
    return f32(math_ops.CopySignOp, f32(arith.SubFOp, 1, f32(math_ops.Exp2Op, exponent)), x)


def _tanh(f32: _Floats, x: ir.Value) -> ir.Value:
    """`1 - 2 / (1 + exp(2 * x))`."""
    power = f32(math_ops.Exp2Op, f32(arith.MulFOp, x, 2 * LOG2_E))
    share = f32(arith.DivFOp, 1, f32(arith.AddFOp, power, 1))
    _allow_reciprocal(share.owner.operation)
    return f32(arith.SubFOp, 1, f32(arith.MulFOp, share, 2))


def _replace_logistic(exponential: ir.Operation, quotients: list[ir.Operation]) -> None:
    """In `a / (1 + exp(x))`. The product with log2(e) is rounded, which is as if `x` were."""
    f32 = _Floats(exponential)
    f32.replace(f32(math_ops.Exp2Op, f32(arith.MulFOp, f32.argument(), LOG2_E)))
    for each in quotients:
        _allow_reciprocal(each)
