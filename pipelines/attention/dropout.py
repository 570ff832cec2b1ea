"""Which weights dropout keeps: a hash of a head's seed, a query's number and a key's.

Nothing else goes into it, so every kernel finds the same mask, whatever its tiles, and none is stored. Query
and key are each only multiplied by an odd number, which is a sum from one to the next. That keeps both cheap,
whichever of them a kernel walks along. Two more products, each with half of the seed before it, mix them.
"""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith

from layout_passes.ir.builder import Int
from layout_passes.pipelines.attention.frames import Frame
from layout_passes.pipelines.attention.variant import KEY, LONGEST, ROW

__all__ = ["is_kept"]

# From MurmurHash3's last step, xxHash and the golden ratio, as signed words.
_FIRST, _SECOND = 0x85EBCA6B - (1 << 32), 0xC2B2AE35 - (1 << 32)
_OF_QUERY, _OF_KEY = 0x27D4EB2F, 0x9E3779B9 - (1 << 32)


def is_kept(frame: Frame) -> ir.Value:
    """Within the body of an op over the scores. The number `dropped` is the share of 2**30 that is not."""
    b = frame.b
    seed = Int(b, b.element("seeds", frame.index))
    halves = seed, seed.apply(arith.ShRUIOp, 32)
    low, high = (Int(b, b.value(arith.TruncIOp, b.type("i32"), each.value)) for each in halves)
    query, key = (b.integer(frame.index(dimension), "i32") for dimension in (ROW, KEY))
    place = _times(query.apply(arith.AddIOp, low), _OF_QUERY) ^ _times(key, _OF_KEY)
    mixed = _times(place, _FIRST)
    # A product's high bits are its best, so they go into the low ones.
    number = _times(mixed ^ mixed.apply(arith.ShRUIOp, 16) ^ high, _SECOND)
    least = _times(b.integer(b.numbers["dropped"], "i32"), (1 << 32) // (LONGEST + 1))
    return b.value(arith.CmpIOp, arith.CmpIPredicate.uge, number.value, least.value)


def _times(word: Int, factor: int) -> Int:
    """Unlike `*`, it may wrap."""
    return word.apply(arith.MulIOp, factor)
