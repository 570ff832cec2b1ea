"""What FlexAttention's functions capture, and how the reference reads from it.

The reference calls a function once for a whole tile. So a tensor that depends on the position has the tile's
axes before its own: `ids[batch]`, of 300 elements, is an array of 2 x 1 x ... x 1 x 300.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.host.elements import Array
from layout_passes.importing.torch_ops import (
    Tensor,
    family_of,
    is_scalar_tensor,
    items_of,
    operator_name,
)
from layout_passes.ir.walking import defining_op
from layout_passes.pipelines.reference.interpreter import Interpreter
from layout_passes.pipelines.reference.stand_ins import StandIns


def operands_with_captures(attention: ir.Operation) -> list[ir.Value]:
    """Its query, key, value and scale, and then the captures that our export has hung on the query."""
    query, key, value, scale, *_ = attention.operands
    captures: list[ir.Value] = []
    while (op := defining_op(query)) and operator_name(op).startswith("torch.layout_passes.flex_capture"):
        query, captures = op.operands[0], [op.operands[1], *captures]
    return [query, key, value, scale, *captures]


def set_aside_lookups(function: ir.Operation, stand_ins: StandIns) -> None:
    for op in walk(function):
        if family_of(op) == "select":
            stand_ins.replace(op, partial(_select, Tensor.of(op.operands[0]).rank))
        elif family_of(op) in ("index", "embedding") and all(map(is_scalar_tensor, items_of(op.operands[1]))):
            stand_ins.replace(op, partial(_index, Tensor.of(op.operands[0]).rank))


def _select(rank: int, run: Interpreter, table: Array, axis: Array, index: Array) -> list[Array]:
    return [np.take(table, int(index), int(axis) % rank - rank)]


def _index(rank: int, run: Interpreter, table: Array, indices: Array | list[Array], *_: Array) -> list[Array]:
    """An index outside the table gets the nearest element."""
    given = indices if isinstance(indices, list) else [indices]
    tile, sizes = table.shape[: table.ndim - rank], table.shape[table.ndim - rank :]
    inside = (np.clip(each, -size, size - 1) for each, size in zip(given, sizes, strict=False))
    return [np.asarray(table[(*np.indices(tile, sparse=True), *inside)])]
