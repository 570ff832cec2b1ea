"""Finds where each sequence of a batch ends, when that is read from memory.

A mask `key < used[b]` is the bound `used[b] - 1 - key >= 0`, which is the same for every row. It makes
`used[b]` the *length* of the stream: the loop ends there, and loads give zeros beyond it, as they do past the
end of a tensor. So a NaN there reaches no result. In the same way, stores that all keep only
`row < count[b]` give the rows a length.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from layout_passes.formula.bands import Bound, separate_bounds
from layout_passes.formula.expr import ALWAYS, Expr, Unsupported, apply, at_least_zero, both, constant, select
from layout_passes.formula.kernel_trace import Store

__all__ = ["is_length", "is_read_from_memory", "length_of_rows", "length_of_stream", "when_stored"]


def is_read_from_memory(amount: Expr) -> bool:
    return any(node.op == "load" for node in amount.nodes())


def is_length(bound: Bound) -> bool:
    """For a bound over the rows and the stream."""
    return bound.slopes == (0, -1) and is_read_from_memory(bound.offset)


def length_of_stream(stream: Expr, bounds: Iterable[Bound]) -> Expr | None:
    return _within(stream, list(filter(is_length, bounds)))


def length_of_rows(rows: Expr, stores: Sequence[Store]) -> Expr | None:
    """Raises Unsupported."""
    first, *others = ([bound for bound in _bounds(store, rows) if bound.slopes[0]] for store in stores)
    if any(set(other) != set(first) for other in others) or any(b.slopes != (-1,) for b in first):
        raise Unsupported("its results do not all keep the same first rows")
    return _within(rows, first)


def when_stored(store: Store, rows: Expr) -> Expr:
    """What must hold for any of a tile to be stored, besides the length of the rows. Raises Unsupported."""
    conditions = (at_least_zero(bound.offset) for bound in _bounds(store, rows) if not bound.slopes[0])
    return functools.reduce(both, conditions, ALWAYS)


def _bounds(store: Store, rows: Expr) -> list[Bound]:
    one = constant(1, "f32")
    bounds, rest = separate_bounds(select(store.kept, one, constant(0, "f32")), 0, [rows])
    if rest != one or not all(bound.is_certain for bound in bounds):
        raise Unsupported("it stores a result under a condition that is no band")
    return bounds


def _within(along: Expr, bounds: Sequence[Bound]) -> Expr | None:
    """From 0 to the dimension's size, whatever memory holds."""
    if not bounds:
        return None
    ends = (bound.safe_offset + 1 for bound in bounds)
    nearest = functools.reduce(lambda a, b: apply("arith.minsi", "index", a, b), ends, along.size)
    return apply("arith.maxsi", "index", nearest, constant(0))
