"""Gives roles to the dimensions of a kernel that has no contraction: a copy, an elementwise op or a norm.

A layer norm stores `out[b, t, c] = (x[b, t, c] - mean) * ...`, where `mean` sums `x[b, t, s]` over another
index `s`. Both `c` and `s` become the *columns*, and a tile covers all of them. The longest other dimension
is the *rows*, and the rest are the batch. Without a reduction, the result is contiguous along the columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from layout_passes.formula.accesses import check_accesses
from layout_passes.formula.expr import REDUCE, Expr, Unsupported, constant, dim
from layout_passes.formula.kernel_trace import Store
from layout_passes.formula.merging import merge_dims, split_dims
from layout_passes.formula.packing import in_whole_bytes
from layout_passes.formula.polynomial import strides_of
from layout_passes.formula.structure import Structure
from layout_passes.formula.terms import run_of
from layout_passes.formula.workload import extent_of
from layout_passes.planning.problem import COLUMNS, ROWS, STREAM, Problem
from layout_passes.planning.row_plan import RowProblem

__all__ = ["row_problem_of", "row_structure_of"]


def row_structure_of(stores: Sequence[Store]) -> Structure:
    """Of stores that were traced `as_rows`. Raises Unsupported."""
    stores = merge_dims(split_dims(list(stores)))
    stores = [replace(each, value=in_whole_bytes(each.value)) for each in stores]
    if not stores or any(store.target.op != "load" for store in stores):
        raise Unsupported("it stores no tensor of whole bytes")
    reductions = [node for store in stores for node in store.value.nodes() if node.op == REDUCE]
    if reductions:
        stores, columns = _along_one_dim(stores, reductions)
    elif len({frozenset(store.dims) for store in stores}) > 1:
        raise Unsupported("its results have different shapes")
    else:
        by_stride = sorted(stores[0].dims, key=lambda each: _stride(stores[0].target, each) != 1)
        columns = by_stride[0] if by_stride else dim(COLUMNS, constant(1))
    others = [each for each in stores[0].dims if each != columns]
    draft = Structure(Problem((), (), ()), {}, (), (), (), tuple(stores))
    if reductions and not any(_stride(load, columns) == 1 for load in draft.loads()):
        raise Unsupported("it reduces across the rows of its operands")
    dims = {ROWS: _rows(others, columns, draft.loads()), STREAM: dim(STREAM, constant(1)), COLUMNS: columns}
    batch = tuple(each for each in others if each != dims[ROWS])
    problem = Problem(
        tuple((name, extent_of(each.size)) for name, each in dims.items()),
        (),
        (),
        batch=math.prod(each.size.number or 8 for each in batch),
    )
    structure = Structure(problem, dims, batch, (), (), tuple(stores))
    check_accesses(structure)
    return structure


def _stride(access: Expr, along: Expr) -> int | None:
    """None for a gather, and for a dynamic one."""
    strides = strides_of(access.args[0], [along])
    return strides[0].number if strides else None


def _along_one_dim(stores: list[Store], reductions: list[Expr]) -> tuple[list[Store], Expr]:
    """The stores with one name for every dimension that is reduced, and for the results' like it."""
    kept = frozenset().union(*(node.dims for node in reductions))
    reduced = {each for node in reductions for each in node.reduced}
    spread = [[each for each in store.dims if each not in kept] for store in stores]
    alike = reduced.union(*spread)
    is_one_row = all(len(node.reduced) == 1 for node in reductions) and all(len(x) < 2 for x in spread)
    if not is_one_row or not kept.isdisjoint(reduced) or len({each.size for each in alike}) > 1:
        raise Unsupported("its reductions and its results do not all run along the same rows")
    if not all(kept.issubset(store.dims) for store in stores):
        raise Unsupported("its results have different rows")
    columns = dim(COLUMNS, next(iter(alike)).size)
    renaming = dict.fromkeys(alike, columns)
    renamed = [
        Store(
            store.target.substitute(renaming),
            store.value.substitute(renaming),
            tuple(renaming.get(each, each) for each in store.dims),
        )
        for store in stores
    ]
    return renamed, columns


def _rows(others: list[Expr], columns: Expr, loads: list[Expr]) -> Expr:
    """One along which an operand is contiguous, for a transposition, or else the longest.

    It must not turn a load into a gather. So the tokens of an embedding stay in the batch.
    """
    strided = [load for load in loads if columns in load.dims and strides_of(load.args[0], [columns])]
    fitting = [each for each in others if all(strides_of(load.args[0], [each, columns]) for load in strided)]

    def preference(each: Expr) -> tuple[bool, int]:
        return any(_stride(load, each) == 1 for load in strided), extent_of(each.size).typical

    return max(reversed(fitting), key=preference, default=dim(ROWS, constant(1)))


def row_problem_of(structure: Structure) -> RowProblem:
    plane = [structure.dims[ROWS], structure.dims[COLUMNS]]
    runs = [1, 1]
    for load in (each for each in structure.loads() if plane[1] in each.dims):
        minor, run = run_of(load, plane)
        runs[minor] = max(runs[minor], run)
    return RowProblem(
        structure.problem.extent(ROWS),
        structure.problem.extent(COLUMNS),
        structure.problem.batch,
        (runs[0], runs[1]),
        any(store.value.has_reduction for store in structure.stores),
    )
