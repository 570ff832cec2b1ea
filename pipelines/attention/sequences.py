"""Cuts the sequences of a packed batch into chunks, on the device.

The host knows only how many tokens and sequences there are. So sequence `i`, which starts at token `s`, gets
the slots from `s / chunk + i` on. That takes no running sum, and leaves at most one of them empty. With
chunks of 4, sequences of 9, 1 and 4 tokens start at slots 0, 3 and 4, of 6.

A small kernel finds each slot's sequence by bisection, and writes a *work list*. What it reads is clamped to
the arrays, so no length can lead a kernel outside them. The tokens before the first sequence and after the
last are two more sequences, with no keys, and so get zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from iree.compiler import ir

from layout_passes.ir.builder import Int
from layout_passes.pipelines.attention.named_loops import Indexed, MainBuilder
from layout_passes.pipelines.attention.variant import FIELD, KEY, KEY_SLOT, ROW, SEQUENCE, SLOT

__all__ = ["Chunk", "chunks_of"]


class Chunk(NamedTuple):
    """Some queries of a sequence, and all its keys, which are then the `other`. Or the other way round."""

    sequence: Int
    first: Int
    count: Int  # type: ignore[assignment]
    other_first: Int
    other_count: Int
    diagonal: (
        Int  # Which of the others its first stands at, if both end together, or with `is_causal` start so.
    )


def chunks_of(b: MainBuilder, own: str) -> Callable[[], Chunk]:
    """What gives a slot's chunk of the dimension `own`, within the body of an op."""
    if b.variant.one_row:
        return lambda: b.once(("chunk", own), lambda: _decoding_step(b))
    slot = SLOT if own == ROW else KEY_SLOT
    (listed,) = b.dispatch(lambda: [b.map((slot, FIELD), "i32", [], lambda: _field(b, own, b.index(slot)))])
    return lambda: _listed(b, listed, slot)


def _listed(b: MainBuilder, work: Indexed, slot: str) -> Chunk:
    places = ({slot: b.index(slot), FIELD: b.integer(number)} for number in range(len(Chunk._fields)))
    return Chunk(*(b.integer(b.extract(work, place.__getitem__)) for place in places))


def _entry(b: MainBuilder, name: str, sequence: Int, most: Int) -> Int:
    return b.integer(b.element(name, lambda _: sequence)).at_most(most).at_least(0)


def _start(b: MainBuilder, dimension: str, sequence: Int) -> Int:
    return _entry(b, "cu_seq_q" if dimension == ROW else "cu_seq_k", sequence, b.size(dimension))


def _span(b: MainBuilder, dimension: str, sequence: Int) -> tuple[Int, Int]:
    """A sequence's first token and its length. An empty one starts at 0, where there is a token to read."""
    if dimension == KEY and b.variant.page:
        return b.integer(0), _entry(b, "seqused_k", sequence, b.size(KEY))
    first = _start(b, dimension, sequence)
    count = (_start(b, dimension, sequence + 1) - first).at_least(0)
    if dimension == KEY and b.variant.has("seqused_k"):
        count = _entry(b, "seqused_k", sequence, count)
    return first.unless(count.compare("eq", 0), 0), count


def _decoding_step(b: MainBuilder) -> Chunk:
    """No sequence has more than one query, so each is a slot, and no list is needed."""
    sequence = b.index(SLOT)
    (first, count), (first_key, keys) = (_span(b, dimension, sequence) for dimension in (ROW, KEY))
    return Chunk(sequence, first, count.at_most(1), first_key, keys, keys - 1)


def _field(b: MainBuilder, own: str, slot: Int) -> ir.Value:
    first, *others = _chunk_at(b, own, slot)
    for number, other in enumerate(others, 1):
        first = first.unless(b.index(FIELD).compare("eq", number), other)
    return b.integer(first, "i32").value


def _chunk_at(b: MainBuilder, own: str, slot: Int) -> Chunk:
    """Here the sequences are counted from 1, with the tokens before the first as 0."""
    last, size = b.size(SEQUENCE) + 1, b.variant.chunk

    def start(number: Int) -> Int:
        given = _start(b, own, (number - 1).at_most(last - 1).at_least(0))
        return given.unless(number.compare("eq", 0), 0).unless(number.compare("gt", last), b.size(own))

    def first_slot(number: Int) -> Int:
        return start(number) // size + number

    def halve(_: Int, bounds: list[ir.Value]) -> list[ir.Value]:
        low, high = map(b.integer, bounds)
        middle = (low + high + 1) // 2
        is_reached = first_slot(middle).compare("le", slot)
        return [low.unless(is_reached, middle).value, (middle - 1).unless(is_reached, high).value]

    number = b.integer(b.loop(0, b.numbers["halvings"], [b.integer(0).value, last.value], halve).results[0])
    length = (start(number + 1) - start(number)).at_least(0)
    chunks, place = (length + (size - 1)) // size, slot - first_slot(number)
    # Under a causal mask the last queries and the first keys take longest, so they go first.
    skipped = (chunks - 1 - place if own == ROW else place).at_least(0).at_most(chunks) * size
    count = (length - skipped).at_most(size).at_least(0).unless(place.compare("ge", chunks), 0)
    sequence = (number - 1).at_most(last - 2).at_least(0)
    other_first, others = _span(b, KEY if own == ROW else ROW, sequence)
    others = others.unless((sequence + 1).compare("ne", number), 0)
    diagonal = skipped if b.variant.is_causal else others - length + skipped
    return Chunk(sequence, start(number) + skipped, count, other_first, others, diagonal)
