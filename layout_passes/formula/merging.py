"""Joins dimensions of a traced kernel, so that a tile can span them.

Four query heads `g` of 7 rows `m` share their keys. Queries and results lie at `448 * g + 64 * m + ...`,
which is `64 * (7 * g + m) + ...`, and nothing else reads `g` or `m`. So they become one dimension of 28 rows.

Where dispatches were merged, the opposite may come first. An elementwise op over `i` reads a matmul's result
at `(i / 384, i % 384)`, so `i` is split into the two.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from layout_passes.formula.expr import ALWAYS, CONTRACT, REDUCTIONS, ROW_SUM, Expr, apply, constant, dim
from layout_passes.formula.kernel_trace import Store
from layout_passes.formula.packing import with_plain_quotients
from layout_passes.formula.polynomial import DIVISIONS, Polynomial, divide, divide_as_written


def merge_dims(stores: list[Store]) -> list[Store]:
    if any(store.kept != ALWAYS for store in stores):
        return stores
    while pair := _adjacent_pair(stores):
        stores = [_merged(store, *pair, is_adjacent=True) for store in stores]
    while pair := _parts_of_a_head(stores) or _pages_of_keys(stores):
        stores = [_merged(store, *pair, is_adjacent=False) for store in stores]
    return stores


def merge_groups(stores: list[Store]) -> list[Store]:
    """Joins a matmul's sum over groups with that within each. A scale is then read at `k / size`."""
    while pair := _group_and_member(stores):
        stores = [_merged(store, *pair, is_adjacent=False) for store in stores]
        stores = [replace(store, value=with_plain_quotients(store.value)) for store in stores]
    return stores


def _group_and_member(stores: list[Store]) -> tuple[Expr, Expr] | None:
    """Every load that has the member walks the two as one. The longest members go first."""
    nodes, groups = _nodes(stores), _groups(stores)
    loads = [node for node in nodes if node.op == "load"]
    pairs = (pair for n in nodes if n.op == CONTRACT for pair in itertools.permutations(n.reduced, 2))
    for slow, fast in sorted(pairs, key=lambda pair: -(pair[1].size.number or 0)):
        offsets = [Polynomial.of(load.args[0]) for load in loads if {slow, fast} <= load.dims]
        is_walked = offsets and all(_walks_as_one(offset, slow, fast) for offset in offsets)
        if fast.size.number and is_walked and _are_together(slow, fast, groups):
            return slow, fast
    return None


def split_dims(stores: list[Store]) -> list[Store]:
    """Splits each dimension of the stores that a formula divides, where the division then goes."""
    while found := _divided_dim(stores):
        whole, inner = found
        outer = divide(whole.size, constant(inner))
        assert outer is not None
        parts = dim(f"{whole.detail}/{inner}", outer[0]), dim(f"{whole.detail}%{inner}", constant(inner))
        stores = [_split(store, whole, parts) for store in stores]
    return stores


def _divided_dim(stores: list[Store]) -> tuple[Expr, int] | None:
    """A dimension, and after how many of its steps some quotient changes."""
    stored = {each for store in stores for each in store.dims}
    for node in (node for node in _nodes(stores) if node.op in DIVISIONS and node.type == "index"):
        divisor = node.args[1].number or 0
        for monomial, step in Polynomial.of(node.args[0]).terms.items():
            if len(monomial) == 1 and monomial[0] in stored and 0 < step < divisor and divisor % step == 0:
                size, inner = monomial[0].size, divisor // step
                quotient = divide(size, constant(inner))
                if size.number not in (0, inner) and quotient is not None and quotient[1].number == 0:
                    return monomial[0], inner
    return None


def _split(store: Store, whole: Expr, parts: tuple[Expr, Expr]) -> Store:
    def in_parts(node: Expr) -> Expr:
        if node == whole:
            return parts[0] * parts[1].size + parts[1]
        if node.op in DIVISIONS and node.type == "index" and (found := divide_as_written(*node.args)):
            return found[DIVISIONS[node.op]]
        return node

    dims = tuple(part for each in store.dims for part in (parts if each == whole else (each,)))
    return Store(store.target.transform(in_parts), store.value.transform(in_parts), dims)


def _nodes(stores: list[Store]) -> list[Expr]:
    return list(dict.fromkeys(n for s in stores for root in (s.target, s.value) for n in root.nodes()))


def _adjacent_pair(stores: list[Store]) -> tuple[Expr, Expr] | None:
    """Two dimensions that every load and store walks as one, like grouped heads and rows."""
    offsets = [Polynomial.of(node.args[0]) for node in _nodes(stores) if node.op == "load"]
    outside = (n for s in stores for n in s.value.nodes(lambda node: node.op == "load"))
    indexed = {arg for n in outside if n.op not in ("dim", "load", *REDUCTIONS) for arg in n.args}
    groups = _groups(stores)
    for slow, fast in (pair for group in groups for pair in itertools.permutations(group, 2)):
        is_free = _are_together(slow, fast, groups) and indexed.isdisjoint((slow, fast))
        if is_free and all(_walks_as_one(offset, slow, fast) for offset in offsets):
            return slow, fast
    return None


def _groups(stores: list[Store]) -> list[tuple[Expr, ...]]:
    """The dimensions of each store, and of each reduction."""
    reduced = (node.reduced for node in _nodes(stores) if node.op in REDUCTIONS)
    return list(dict.fromkeys([*(store.dims for store in stores), *reduced]))


def _are_together(slow: Expr, fast: Expr, groups: list[tuple[Expr, ...]]) -> bool:
    return all((slow in group) == (fast in group) for group in groups)


def _walks_as_one(offset: Polynomial, slow: Expr, fast: Expr) -> bool:
    linear = offset.split([slow, fast])
    return linear is not None and not Polynomial.of(linear[0][0] - linear[0][1] * fast.size).terms


def _parts_of_a_head(stores: list[Store]) -> tuple[Expr, Expr] | None:
    """A tile must span the whole of an inner sum, also where one operand keeps its parts apart."""
    for outer in (node for node in _nodes(stores) if node.op == CONTRACT):
        for inner in (node for operand in outer.args[:2] for node in operand.nodes() if node.op == CONTRACT):
            *others, fast = inner.reduced
            if others and fast.size.number and _are_together(others[-1], fast, _groups(stores)):
                return others[-1], fast
    return None


def _pages_of_keys(stores: list[Store]) -> tuple[Expr, Expr] | None:
    """Keys that go by page and by place in the page are one stream, which tiles and splits cut anywhere."""
    for node in (node for node in _nodes(stores) if node.op == ROW_SUM):
        *others, fast = node.reduced
        if others and fast.size.number and _are_together(others[-1], fast, _groups(stores)):
            return others[-1], fast
    return None


def _merged(store: Store, slow: Expr, fast: Expr, is_adjacent: bool) -> Store:
    joined = dim(f"{slow.detail}*{fast.detail}", slow.size * fast.size)
    # The quotient cancels in an address that walks the two as one. Any other address becomes a gather.
    quotient = constant(0) if is_adjacent else apply("arith.divui", "index", joined, fast.size)
    indices = {slow: quotient, fast: joined - quotient * fast.size}

    def renamed(node: Expr) -> Expr | None:
        if node.op in REDUCTIONS:
            operands = (arg.rewrite(renamed) for arg in node.args[: -len(node.reduced)])
            return Expr(node.op, node.type, (*operands, *with_joined(node.reduced)), node.detail)
        return indices.get(node)

    def with_joined(dims: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(joined if each == fast else each for each in dims if each != slow)

    return Store(store.target.rewrite(renamed), store.value.rewrite(renamed), with_joined(store.dims))
