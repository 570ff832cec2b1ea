"""What a variant does to its scores between Q.K and the softmax: the scale, a cap, masks and biases."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from layout_passes.dialect.dropout import with_dropout
from layout_passes.ir.builder import Int
from layout_passes.pipelines.attention.dropout import is_kept
from layout_passes.pipelines.attention.frames import Frame
from layout_passes.pipelines.attention.named_loops import Indexed, MainBuilder
from layout_passes.planning.limits import HIGHEST_CHEAP_CAP

__all__ = ["alibi", "capped_share", "forward_mask", "forward_region", "is_true", "is_visible", "scaled_by"]


def is_true(b: MainBuilder, byte: ir.Value) -> ir.Value:
    """As in NumPy and PyTorch. IREE's op would look only at the lowest bit."""
    return b.integer(byte, "i8").compare("ne", 0)


def is_visible(frame: Frame) -> list[ir.Value]:
    """The edges of the band. They are linear, also where row `r` is token `r / spread`."""
    b, variant = frame.b, frame.variant
    spread, (has_left, has_right) = 1 if variant.one_row else frame.spread, variant.window

    def lead() -> Int:
        return frame.key() if variant.one_row else frame.key() * spread - frame.row()

    edges = []
    if has_left:
        edges.append(lead().compare("gt", (frame.diagonal() - b.numbers["left"] - 1) * spread))
    if has_right:
        edges.append(lead().compare("le", (frame.diagonal() + b.numbers["right"]) * spread))
    elif variant.is_causal and not variant.one_row:  # A last row sees every key.
        edges.append((frame.row() + frame.diagonal() * spread).compare("ge", frame.key() * spread))
    return edges


def alibi(frame: Frame) -> ir.Value:
    """What is taken off a score: its head's slope, times the distance of its key from its query."""
    b = frame.b
    key, query = (b.integer(x, "i32") for x in (frame.key(), frame.row() // frame.spread + frame.diagonal()))
    distance = b.value(math.AbsFOp, b.value(arith.SIToFPOp, b.type("f32"), (key - query).value))
    return b.value(arith.MulFOp, b.widen(b.element("alibi_slopes", frame.index)), distance)


def scaled_by(name: str, b: MainBuilder, value: ir.Value, index: Callable[[str], Int]) -> ir.Value:
    """By `k_scale` or `v_scale`, if there is one. A number for the keys is part of the scale already."""
    if b.variant.has(name):
        value = b.value(arith.MulFOp, value, b.widen(b.element(name, index)))
    return b.value(arith.MulFOp, value, b.factors[name]) if name in b.factors else value


def capped_share(b: MainBuilder, score: ir.Value) -> ir.Value:
    """`tanh(score / softcap)`. Its cheap form is written out, as no pass could show it safe for gradients."""
    cap, multiply, one = b.variant.softcap, partial(b.value, arith.MulFOp), b.number(1)
    if b.variant.type == "f32" or cap > HIGHEST_CHEAP_CAP:
        return b.value(math.TanhOp, multiply(score, b.number(1 / cap)))
    power = b.value(math.ExpOp, multiply(score, b.number(2 / cap)))
    share = b.value(arith.DivFOp, one, b.value(arith.AddFOp, power, one))
    return b.value(arith.SubFOp, one, multiply(share, b.number(2)))


def forward_region(frame: Frame, score: ir.Value) -> ir.Value:
    """It comes before the mask."""
    b, cap = frame.b, frame.variant.softcap
    score = scaled_by("k_scale", b, score, b.index)
    score = b.value(arith.MulFOp, capped_share(b, score), b.number(cap)) if cap else score
    return with_dropout(b.point, score, is_kept(frame)) if b.variant.has("seeds") else score


def forward_mask(frame: Frame, within: Callable[[], list[ir.Value]] | None = None) -> list[Indexed]:
    """The attention's mask operand, if it needs one. `within` gives conditions to add."""
    b, variant = frame.b, frame.variant
    given = [frame.read("attn_mask")] if variant.mask else []
    has_band = within or any(variant.window) or (variant.is_causal and not variant.one_row)
    if not has_band and not variant.has("alibi_slopes") and (variant.adds_mask or not given):
        return given

    def mask(*entries: ir.Value) -> ir.Value:
        conditions = [*(within() if within else ()), *is_visible(frame)]
        conditions += [is_true(b, entry) for entry in entries if not variant.adds_mask]
        if not variant.adds_mask and not variant.has("alibi_slopes"):
            return b.all_of(conditions)
        bias = b.widen(entries[0]) if variant.adds_mask else b.number(0)
        if variant.has("alibi_slopes"):
            bias = b.value(arith.SubFOp, bias, alibi(frame))
        return b.select(b.all_of(conditions), bias, b.number(-inf)) if conditions else bias

    if within or variant.has("alibi_slopes") or (given and has_band):
        loops = frame.of_scores
    else:
        loops = given[0].loops if given else (frame.rows[-1], *frame.keys)
    return [b.map(loops, "f32" if variant.adds_mask or variant.has("alibi_slopes") else "i1", given, mask)]
