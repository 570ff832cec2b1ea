"""Finds the scores behind weights that are a softmax, in the formula of `spelt_trace`.

w = exp(s - row_max) / sum(exp(s - row_max))      the scores are `s`
select(w != w, 0, w)                              the same: this only gives zeros for a row without keys
select(hidden, 0, w)                              refused: the weights no longer add up to 1
"""

from __future__ import annotations

import itertools
import math

from iree.compiler.dialects.arith import CmpFPredicate

from layout_passes.formula.expr import (
    FLOAT_CASTS,
    ROW_SUM,
    Expr,
    Unsupported,
    negate,
    relation_of,
)
from layout_passes.importing.spelt_trace import ROW_ANY, SpeltTracer

FLOATS = ("f16", "bf16", "f32")


def _uncast(number: Expr) -> Expr:
    while number.op in FLOAT_CASTS and number.type in FLOATS and number.args[0].type in FLOATS:
        number = number.args[0]
    return number


def scores_of(weight: Expr, tracer: SpeltTracer) -> Expr:
    """The `x` of `exp(x) / sum(exp(x))`, less the row's maximum, which cancels."""
    guards, weight = [], _uncast(weight)
    while weight.op == "arith.select" and 0 in (weight.args[1].number, weight.args[2].number):
        condition, chosen, otherwise = weight.args
        weight = _uncast(otherwise if chosen.number == 0 else chosen)
        guards.append((condition if chosen.number == 0 else negate(condition), weight))
    top, total = _as_quotient(weight)
    if top.op != "math.exp" or total.op != ROW_SUM or _uncast(total.args[0]) != top:
        raise Unsupported("its weights are not just a softmax along the keys")
    scores = _uncast(top.args[0])
    while scores.op == "arith.subf" and _is_row_statistic(_uncast(scores.args[1]), tracer):
        scores = _uncast(scores.args[0])
    if not all(_is_for_empty_rows(condition, guarded, scores) for condition, guarded in guards):
        raise Unsupported("its weights are masked after the softmax")
    return scores


def _as_quotient(weight: Expr) -> tuple[Expr, Expr]:
    if weight.op == "arith.divf":
        return _uncast(weight.args[0]), _uncast(weight.args[1])
    for top, inverse in (
        itertools.permutations(map(_uncast, weight.args)) if weight.op == "arith.mulf" else ()
    ):
        if inverse.op == "arith.divf" and inverse.args[0].number == 1:
            return top, _uncast(inverse.args[1])
    return weight, weight


def _is_row_statistic(term: Expr, tracer: SpeltTracer) -> bool:
    return term.op == "extract" and term.detail.value in tracer.chain and term.dims.isdisjoint(tracer.keys)


def _is_for_empty_rows(zeroes: Expr, weight: Expr, scores: Expr) -> bool:
    """Whether a condition is one of the two ways to give zeros, and not NaN, where every score is -inf."""
    condition, truth = _without_negations(zeroes)
    if truth and _float_relation(condition) in (CmpFPredicate.UNE, CmpFPredicate.UNO):
        return {_uncast(each) for each in condition.args} == {weight}
    if truth or condition.op != ROW_ANY:
        return False
    test, truth = _without_negations(condition.args[0])
    is_finite = _float_relation(test) == (CmpFPredicate.UNE if truth else CmpFPredicate.OEQ)
    return is_finite and _uncast(test.args[0]) == scores and test.args[1].number == -math.inf


def _float_relation(condition: Expr) -> CmpFPredicate | None:
    return dict(condition.detail)["predicate"] if condition.op == "arith.cmpf" else None


def _without_negations(condition: Expr) -> tuple[Expr, bool]:
    """A condition, and the truth that it has where the given one holds."""
    truth = True
    while (
        len(condition.args) == 2 and condition.args[0].type == "i1" and condition.args[1].number is not None
    ):
        relation = relation_of(condition) if condition.op == "arith.cmpi" else condition.op
        if relation not in ("eq", "ne", "arith.xori"):
            break
        truth ^= (relation == "eq") != bool(condition.args[1].number)
        condition = condition.args[0]
    return condition, truth
