"""Which weights dropout keeps: a hash of a head's seed, a query's number and a key's.

Nothing else goes into it, so every kernel finds the same mask, whatever its tiles, and none is stored. The
half of the work that only depends on the query is done once for each row:

    row    = scramble(query + the seed's low word)
    number = scramble(row ^ key * odd, with the seed's high word mixed in halfway)
"""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith

from layout_passes.ir.builder import Int
from layout_passes.pipelines.attention.frames import Frame
from layout_passes.pipelines.attention.variant import KEY, LONGEST, ROW

__all__ = ["is_kept"]

# The multipliers of MurmurHash3's last step, and 2**32 over the golden ratio, as signed words.
_FIRST, _SECOND, _SPREAD = (each - (1 << 32) for each in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9))


def is_kept(frame: Frame) -> ir.Value:
    """Within the body of an op over the scores. The number `dropped` is the share of 2**30 that is not."""
    b = frame.b
    seed = Int(b, b.element("seeds", frame.index))
    halves = seed, seed.apply(arith.ShRUIOp, 32)
    low, high = (Int(b, b.value(arith.TruncIOp, b.type("i32"), each.value)) for each in halves)
    query, key = (b.integer(frame.index(dimension), "i32") for dimension in (ROW, KEY))
    row = _folded(_times(_folded(_times(_folded(query.apply(arith.AddIOp, low)), _FIRST)), _SECOND))
    number = _times(_folded(_times(row ^ _times(key, _SPREAD), _FIRST)) ^ high, _SECOND)
    least = _times(b.integer(b.numbers["dropped"], "i32"), (1 << 32) // (LONGEST + 1))
    return b.value(arith.CmpIOp, arith.CmpIPredicate.uge, number.value, least.value)


def _times(word: Int, factor: int) -> Int:
    """Unlike `*`, it may wrap."""
    return word.apply(arith.MulIOp, factor)


def _folded(word: Int) -> Int:
    """A product's high bits are its best, so they are mixed into the low ones."""
    return word ^ word.apply(arith.ShRUIOp, 16)
