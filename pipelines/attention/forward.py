"""The forward pass of a variant.

One that `splits` cuts each chunk's keys into parts, whose number the host chooses for each call. A chunk that
needs only one part writes its results itself. The others write an output and a log-sum-exp for each part, and
a second kernel merges those. That is an attention too: the parts are its keys, and their log-sum-exps its
scores. If the host chose one part, the loop `merges` is empty, and so are that kernel and its inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from layout_passes.dialect.key_split import mark_merge
from layout_passes.formula.softmax import LOWEST
from layout_passes.ir.builder import Int
from layout_passes.ir.names import ATTENTION, ONLINE_ATTENTION
from layout_passes.pipelines.attention.frames import Frame, OfQueries
from layout_passes.pipelines.attention.named_loops import Indexed, Loops, MainBuilder
from layout_passes.pipelines.attention.scores import forward_mask, forward_region, scaled_by
from layout_passes.pipelines.attention.sequences import chunks_of
from layout_passes.pipelines.attention.variant import BLANK, COLUMN, GROUP, HEAD, MERGES, PART, ROW
from layout_passes.planning.decode import key_grain

__all__ = ["forward"]


def forward(b: MainBuilder) -> list[Indexed]:
    frame = OfQueries(b, chunks_of(b, ROW)) if b.variant.chunk else Frame(b)
    if not b.variant.splits:
        return b.dispatch(lambda: _whole(frame))
    *results, outputs, logs, counts = b.dispatch(lambda: _in_parts(frame))
    return b.dispatch(lambda: _merged(b, results, outputs, logs, counts))


def _operands(frame: Frame, within: Callable[[], list[ir.Value]] | None = None) -> list[Indexed]:
    key, value = frame.decoded("key"), frame.decoded("value")
    return [frame.read("query", frame.parts), key, value, *forward_mask(frame, within)]


def _online(
    b: MainBuilder, rows: Loops, operands: list[Indexed], region: Callable[[ir.Value], ir.Value]
) -> list[Indexed]:
    """The weighted values, each row's maximum, and its sum of weights."""
    starts = [b.filled((*rows, COLUMN), 0), b.filled(rows, LOWEST), b.filled(rows, 0)]
    return b.attention(ONLINE_ATTENTION, operands, starts, region)


def _whole(frame: Frame) -> list[Indexed]:
    b, variant, region = frame.b, frame.variant, partial(forward_region, frame)
    if variant.job == "forward" and not (variant.has("sinks") or variant.has("v_scale") or b.factors):
        operands = _operands(frame)
        results = b.attention(
            ATTENTION, operands, [b.empty((*frame.of_queries, COLUMN), variant.type)], region
        )
    else:
        results = _finished(b, frame.index, *_online(b, frame.of_queries, _operands(frame), region))
    return [frame.result(results[0], 0), *results[1:]]


def _normalised(b: MainBuilder, value: ir.Value, by: ir.Value) -> ir.Value:
    inverse = b.select(b.equals(by, 0), b.number(0), b.value(arith.DivFOp, b.number(1), by))
    return b.value(arith.MulFOp, value, inverse)


def _log_sum_exp(b: MainBuilder, peak: ir.Value, total: ir.Value) -> ir.Value:
    return b.value(arith.AddFOp, peak, b.value(math.LogOp, total))


def _rest(b: MainBuilder, peak: ir.Value, total: ir.Value) -> ir.Value:
    """What the log-sum-exp lost in rounding. Beside a peak of -1e38 that is all of `log(total)`."""
    rest = _log_sum_exp(b, b.value(arith.SubFOp, peak, _log_sum_exp(b, peak, total)), total)
    return b.select(b.equals(total, 0), b.number(0), rest)


def _finished(
    b: MainBuilder, index: Callable[[str], Int], weighted: Indexed, peak: Indexed, total: Indexed
) -> list[Indexed]:
    """The output, and the log-sum-exp if it is wanted. A sink is one more score, with no value."""
    add, has_sinks = partial(b.value, arith.AddFOp), b.variant.has("sinks")

    def weight(score: ir.Value, maximum: ir.Value) -> ir.Value:
        return b.value(math.ExpOp, b.value(arith.SubFOp, score, maximum))

    def output(value: ir.Value, by: ir.Value, maximum: ir.Value | None = None) -> ir.Value:
        by = add(by, weight(b.widen(b.element("sinks", index)), maximum)) if has_sinks else by
        return b.narrow(scaled_by("v_scale", b, _normalised(b, value, by), index))

    def with_sink(maximum: ir.Value, by: ir.Value) -> tuple[ir.Value, ir.Value]:
        if not has_sinks:
            return maximum, by
        sink = b.widen(b.element("sinks", index))
        highest = b.value(arith.MaximumFOp, maximum, sink)
        return highest, add(b.value(arith.MulFOp, by, weight(maximum, highest)), weight(sink, highest))

    results = [b.map(weighted.loops, b.variant.type, [weighted, total, *[peak] * has_sinks], output)]
    if b.variant.job == "forward+lse":
        results.append(
            b.map(peak.loops, "f32", [peak, total], lambda *row: _log_sum_exp(b, *with_sink(*row)))
        )
    if b.variant.gives_rest:
        results.append(b.map(peak.loops, "f32", [peak, total], lambda *row: _rest(b, *with_sink(*row))))
    return results


class _Part:
    """Within the body of an op. The keys that a chunk can see are dealt out as `Split` says."""

    def __init__(self, frame: Frame) -> None:
        b, (has_left, has_right) = frame.b, frame.variant.window
        low, high, grain = b.integer(0), frame.key_count(), key_grain(b.hardware, b.variant.one_row)
        if has_left:
            low = (frame.diagonal() - b.numbers["left"]).at_least(0) // grain * grain
        if has_right:
            high = high.at_most(frame.diagonal() + frame.token_count() + b.numbers["right"])
        self._b, self._span = b, (high - low).at_least(0)
        shortest, even = (
            _rounded_up_quotient(b, self._span, parts * grain) * grain
            for parts in (b.size(PART), b.numbers["even"])
        )
        self._size = even.at_most(b.numbers["longest"]).at_least(shortest).at_least(grain)
        self._skipped = b.index(PART) * self._size
        self.first = low + self._skipped
        self.end = (self.first + self._size).at_most(high)

    def count(self) -> Int:
        return _rounded_up_quotient(self._b, self._span, self._size)

    def is_alone(self) -> list[ir.Value]:
        return [self._span.compare("le", self._size), self._b.index(PART).compare("lt", 1)]

    def is_one_of_several(self) -> list[ir.Value]:
        return [self._span.compare("gt", self._size), self._span.compare("gt", self._skipped)]


def _rounded_up_quotient(b: MainBuilder, dividend: Int, divisor: Int) -> Int:
    """In 32 bits, since GPUs divide slowly in 64."""
    return b.integer(b.integer(dividend + divisor - 1, "i32") // b.integer(divisor, "i32"))


def _in_parts(frame: Frame) -> list[Indexed]:
    """The results, and then for the merge each part's output and log-sum-exp, and the count of parts."""
    b, rows = frame.b, frame.of_queries

    def within() -> list[ir.Value]:
        part = _Part(frame)
        return [frame.key().compare("ge", part.first), frame.key().compare("lt", part.end)]

    def stored(value: Indexed, dimensions: Loops, when: Callable[[], list[ir.Value]]) -> Indexed:
        whole = b.empty(dimensions, str(value.value.type.element_type))
        return b.scatter(value, whole, frame.index, lambda: [*when(), *frame.is_own()])

    def is_counted() -> list[ir.Value]:
        return [b.index(PART).compare("lt", b.size(MERGES))]

    weighted, peak, total = _online(b, rows, _operands(frame, within), partial(forward_region, frame))
    finished = zip(_finished(b, frame.index, weighted, peak, total), b.variant.results, strict=False)
    outputs = b.map(weighted.loops, "f32", [weighted, total], partial(_normalised, b))
    logs = b.map(rows, "f32", [peak, total], partial(_log_sum_exp, b))
    counts = b.map(rows, "i32", [], lambda: b.integer(_Part(frame).count(), "i32").value)
    merged = _merged_rows(b)
    return [
        *(stored(value, dimensions, lambda: _Part(frame).is_alone()) for value, dimensions in finished),
        stored(outputs, (*merged, PART, COLUMN), lambda: _Part(frame).is_one_of_several()),
        stored(logs, (*merged, PART), lambda: _Part(frame).is_one_of_several()),
        stored(counts, merged, is_counted),
    ]


def _merged_rows(b: MainBuilder) -> Loops:
    return (MERGES, *b.variant.batch, ROW, HEAD, GROUP)


def _merged(
    b: MainBuilder, results: list[Indexed], outputs: Indexed, logs: Indexed, counts: Indexed
) -> list[Indexed]:
    rows = _merged_rows(b)

    def count() -> Int:
        return b.integer(b.extract(counts, b.index))

    def score(log: ir.Value) -> ir.Value:
        return b.select(b.index(PART).compare("lt", count()), log, b.number(-inf))

    query, key = (b.filled((*loops, BLANK), 0) for loops in (rows, (*rows, PART)))
    merged = _online(b, rows, [query, key, outputs, b.map(logs.loops, "f32", [logs], score)], lambda x: x)
    mark_merge(merged[0].value.owner.operation, parts=0)
    pairs = zip(_finished(b, b.index, *merged), results, strict=True)
    return [b.scatter(value, whole, b.index, lambda: [count().compare("gt", 1)]) for value, whole in pairs]
