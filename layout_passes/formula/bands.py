"""Finds the linear conditions in a mask: those that tell whole tiles apart without looking at elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import FLOAT_CASTS, Expr, constant, negate, predicate, select
from layout_passes.formula.polynomial import Polynomial

__all__ = ["Bound", "separate_bounds"]

# Slopes stay small enough for a tile's worth of them to fit in 32 bits.
_STEEPEST = 1 << 16
# The lowest f16. An additive mask this low leaves nothing of a key, next to one that it leaves alone.
_VANISHING = -65504.0


@dataclass(frozen=True)
class Bound:
    """Holds where `sum(slope * dim) + offset >= 0`, for the dims of a tile."""

    slopes: tuple[int, ...]
    offset: Expr


def separate_bounds(value: Expr, fill: float, dims: Sequence[Expr]) -> tuple[list[Bound], Expr]:
    """Bounds outside which `value` is `fill` (0 or -inf), and a simpler formula for it inside them all."""
    bounds: list[Bound] = []
    while True:
        found = {
            comparison: (bound, truth)
            for condition, wanted in _needed(value, fill)
            for comparison, truth in _conjuncts(condition, wanted)
            if (bound := _as_bound(comparison, truth, dims)) is not None
        }
        if not found:
            break
        bounds += [bound for bound, _ in found.values() if bound not in bounds]
        value = value.substitute(
            {comparison: constant(truth, "i1") for comparison, (_, truth) in found.items()}
        )
    if fill == -math.inf and not bounds:
        return _separate_finite_mask(value, dims)
    return bounds, value


def _needed(value: Expr, fill: float) -> list[tuple[Expr, bool]]:
    """Conditions, with the truth that each must have for `value` to be other than `fill`."""
    if value.op == "arith.select":
        condition, chosen, otherwise = value.args
        if otherwise.number == fill:
            return [(condition, True), *_needed(chosen, fill)]
        if chosen.number == fill:
            return [(condition, False), *_needed(otherwise, fill)]
    elif value.op in FLOAT_CASTS or value.op == ("arith.mulf" if fill == 0 else "arith.addf"):
        return [need for arg in value.args for need in _needed(arg, fill)]
    return []


def _conjuncts(condition: Expr, truth: bool) -> list[tuple[Expr, bool]]:
    if condition.op == ("arith.andi" if truth else "arith.ori"):
        return [part for arg in condition.args for part in _conjuncts(arg, truth)]
    if condition.op == "arith.xori" and condition.args[1].number:
        return _conjuncts(condition.args[0], not truth)
    return [(condition, truth)]


def _never_negative(integer: Polynomial) -> bool:
    """Unlike a size, an offset that comes at run time may be negative, unless the program bounds it."""
    bounds = [atom.detail.largest for atoms in integer.terms for atom in atoms if atom.op == "scalar"]
    return integer.is_nonnegative() and all(each is not None and 0 <= each < 1 << 63 for each in bounds)


def _as_bound(comparison: Expr, truth: bool, dims: Sequence[Expr]) -> Bound | None:
    if comparison.op != "arith.cmpi" or predicate(comparison) < 2 or bits_of(comparison.args[0].type) < 32:
        return None
    left, right = map(Polynomial.of, comparison.args)
    if predicate(comparison) >= 6 and not (_never_negative(left) and _never_negative(right)):
        return None
    # From 2, the predicates run lt, le, gt, ge: signed, then unsigned.
    greater, inclusive = divmod((predicate(comparison) - 2) % 4, 2)
    if not truth:
        greater, inclusive = 1 - greater, 1 - inclusive
    margin = (left - right if greater else right - left) - Polynomial.of(1 - inclusive)
    linear = margin.split(dims)
    if linear is None or not all(s.number is not None and abs(s.number) <= _STEEPEST for s in linear[0]):
        return None
    return Bound(tuple(slope.number for slope in linear[0]), linear[1])


def _separate_finite_mask(scores: Expr, dims: Sequence[Expr]) -> tuple[list[Bound], Expr]:
    """Exporters write the lowest finite number for -inf. That is the same only if no row loses every key."""
    if scores.op == "arith.addf":
        for plain, mask in (scores.args, scores.args[::-1]):
            if mask.op != "arith.select" or None in (arms := [arm.number for arm in mask.args[1:]]):
                continue
            if max(arms) != 0 or min(arms) > _VANISHING or plain.op == "arith.addf":
                continue
            keep = mask.args[0] if arms[0] == 0 else negate(mask.args[0])
            bounds, rest = separate_bounds(select(keep, plain, constant(-math.inf, "f32")), -math.inf, dims)
            keeps_first_key = all(
                b.slopes[0] >= 0 and _never_negative(Polynomial.of(b.offset)) for b in bounds
            )
            if rest == plain and keeps_first_key and plain.op != "arith.select":
                return bounds, plain
    return [], scores
