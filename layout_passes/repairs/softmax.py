"""Makes IREE's decomposition of attention compute what the op means.

IREE takes the softmax in base 2. It multiplies the scale and the mask by log2(e) for that, whatever
`use_exp2` says, and leaves the rest to chance:

- The score region sees `log2(e) * score`, so `tanh` gives `tanh(1.44 * score)`. For fp8 it sees no scale.
- A mask's lowest f32 overflows to -inf, and an 8-bit mask, which has no -inf, is padded with NaN.
- A row with no key left is 0 / 0, and under a maximum that starts at -inf, NaN before that.
- The running maximum of an `online_attention` is in units of log2.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from iree.compiler import ir

from layout_passes.anchoring.attention_loops import AttentionLoops
from layout_passes.formula.emit import emit
from layout_passes.formula.expr import Expr, apply, constant, is_zero, select
from layout_passes.formula.softmax import LOG2_E, LOWEST
from layout_passes.formula.trace import Tracer
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import RESHAPES
from layout_passes.ir.tensors import dynamic_sizes, elementwise
from layout_passes.ir.walking import (
    body_of,
    children,
    constant_attribute,
    defined_by,
    element_bits,
    element_type,
    mixed,
    terminator,
    users,
)

_LN_2 = math.log(2)
_SCALE, _MAXIMUM, _SUM = 3, 1, 2  # An operand, and two results.


def softmax_faults(attention: AttentionLoops) -> Iterator[str]:
    """What `mend_softmax` would mend, for a user who has asked for IREE's own code."""
    if _has_region(attention):
        yield "IREE applies the score region to scores times log2(e), which gives wrong numbers"
    if attention.mask is not None and _divisions(attention):
        yield "IREE gives NaN for a row that the mask hides entirely, with -inf, false or the lowest f32"
    if _has_narrow_mask(attention):
        yield f"IREE pads a mask of {element_type(attention.mask)} with NaN if the keys do not fill its tiles"


def mend_softmax(attention: AttentionLoops) -> None:
    """For an `online_attention`, into which IREE has turned every attention once it has configured it."""
    if attention.mask is not None or _has_region(attention):
        for division in _divisions(attention):
            _spare_zero(division)
        _start_finite(attention)
    if _has_region(attention):
        _give_region_true_scores(attention.op)
    if (mask := attention.mask) is not None and element_type(mask).startswith(("f8", "bf16", "f32", "f64")):
        attention.set_mask(_mapped(Builder.before(attention.op), mask, "f32", _short_of_overflow))


def wants_natural_maximum(attention: AttentionLoops) -> bool:
    use_exp2 = attention.decomposition("use_exp2")
    return len(attention.op.results) == 3 and isinstance(use_exp2, ir.BoolAttr) and not use_exp2.value


def convert_maximum(attention: AttentionLoops) -> None:
    """Does what `use_exp2 = false` asks for. It must run before IREE's own config overwrites that."""
    op = attention.op
    entries = {
        each.name: each.attr for each in op.attributes["decomposition_config"] if each.name != "use_exp2"
    }
    op.attributes["decomposition_config"] = ir.DictAttr.get(entries)
    start, maximum = op.operands[attention.input_count + _MAXIMUM], op.results[_MAXIMUM]
    element = element_type(maximum)
    if not _filled_with(start) < -1e30:  # A stand-in for -inf needs no units.
        op.operands[attention.input_count + _MAXIMUM] = _mapped(Builder.before(op), start, element, _in_log2)
    if uses := [(use.owner, use.operand_number) for use in maximum.uses]:
        natural = _mapped(Builder.after(op), maximum, element, lambda x: x * _LN_2)
        for user, number in uses:
            user.operands[number] = natural


def _has_region(attention: AttentionLoops) -> bool:
    body = body_of(attention.op)
    return bool(terminator(body).operands[0] != body.arguments[0])


def _has_narrow_mask(attention: AttentionLoops) -> bool:
    mask = attention.mask
    return mask is not None and isinstance(mask.type.element_type, ir.FloatType) and element_bits(mask) <= 8


def _filled_with(tensor: ir.Value) -> float:
    """NaN unless it is filled with a constant."""
    fill = defined_by(tensor, "linalg.fill")
    number = constant_attribute(fill.operands[0]) if fill else None
    return math.nan if number is None else float(number.value)


def _divisions(attention: AttentionLoops) -> list[ir.Operation]:
    """The ops that divide by the sum of a row's weights."""
    found: list[ir.Operation] = []
    pending = list(attention.op.results)[_SUM:]
    while pending:
        for use in pending.pop().uses:
            user = use.owner.operation
            if user.name in RESHAPES:
                pending.append(user.result)
            elif user.name == "linalg.generic":
                total = body_of(user).arguments[use.operand_number]
                found += (op for op in users(total) if op.name == "arith.divf" and op.operands[1] == total)
    return found


def _start_finite(attention: AttentionLoops) -> None:
    """A maximum that starts at -inf stays there over masked keys, and IREE then subtracts it from itself."""
    op, position = attention.op, attention.input_count + _MAXIMUM
    if len(op.results) != 3 or math.isfinite(_filled_with(start := op.operands[position])):
        return
    element = element_type(start)
    lowest = constant({"f16": -65504.0, "bf16": -3.38e38}.get(element, LOWEST), "f32")
    op.operands[position] = _mapped(Builder.before(op), start, element, lambda x: _larger(x, lowest))


def _spare_zero(division: ir.Operation) -> None:
    """The weighted sum of an empty row is 0 too, so any other divisor gives the 0 that it should be."""
    total = _given(division.operands[1])
    divisor = select(is_zero(total), constant(1, total.type), total)
    division.operands[1] = emit(Builder.before(division), divisor)


def _give_region_true_scores(op: ir.Operation) -> None:
    """Moves the scale into the region, and gives IREE a scale of ln(2), which its log2(e) cancels."""
    body, outside = body_of(op), Builder.before(op)
    (product,), first, end = body.arguments, children(body)[0], terminator(body)
    scale = emit(outside, _given(op.operands[_SCALE]).to(str(product.type)))
    op.operands[_SCALE] = outside.constant(_LN_2, "f32")
    score = emit(Builder.before(first), _given(product) * _given(scale))
    product.replace_all_uses_except(score, score.owner.operation)
    modified = _in_log2(_given(end.operands[0]).to("f32"))
    end.operands[0] = emit(Builder.before(end), modified.to(str(product.type)))


def _given(scalar: ir.Value) -> Expr:
    return Tracer().outside_scalar(scalar)


def _larger(first: Expr, second: Expr) -> Expr:
    return apply("arith.maximumf", "f32", first, second)


def _in_log2(number: Expr) -> Expr:
    return _short_of_overflow(number) * LOG2_E


def _short_of_overflow(number: Expr) -> Expr:
    """Halves the distance from -1e38 of a number below that. It keeps its order, and -inf stays -inf."""
    return _larger(number, number * 0.5 - constant(0.5e38, "f32"))


def _mapped(builder: Builder, tensor: ir.Value, element: str, function: Callable[[Expr], Expr]) -> ir.Value:
    """A tensor of `element` with `function`, which works in f32, applied throughout."""

    def body(number: ir.Value) -> ir.Value:
        return emit(builder, function(_given(number).to("f32")).to(element))

    sizes = mixed(tensor.type.shape, dynamic_sizes(builder, tensor))
    return elementwise(builder, [(tensor, range(len(sizes)))], sizes, element, body).result
