"""Takes dropout out of an attention's formulas, so that all else can treat it as a plain attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from layout_passes.formula.expr import ALWAYS, WEIGHTS, Expr, Unsupported
from layout_passes.formula.kernel_trace import Store

__all__ = ["without_dropout"]


def without_dropout(stores: Sequence[Store]) -> tuple[list[Store], Expr]:
    """The stores with `weights` for each `select(is_kept, weights, 0)`, and that condition."""
    nodes = {node for store in stores for node in store.value.nodes()}
    found = {node for node in nodes if node.op == "arith.select" and node.args[1].op == WEIGHTS}
    if not found:
        return list(stores), ALWAYS
    dropped, *others = found
    is_kept, weights, _ = dropped.args
    if others or any(weights in node.args for node in nodes - found):
        raise Unsupported("its weights are dropped in more than one way")
    return [replace(store, value=store.value.substitute({dropped: weights})) for store in stores], is_kept
