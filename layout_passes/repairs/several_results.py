"""Finds the contractions whose kernel also writes a broadcast of the product.

For the results `c` and `c[None] + d`, IREE cannot fuse the second into the threads' tiles of the first, and
its subgroups then race on `c`.
"""

from __future__ import annotations

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.formula.trace import DISPATCH_STORE
from layout_passes.tiling.plan_kernels import main_op

__all__ = ["also_writes_broadcast"]


def also_writes_broadcast(function: ir.Operation) -> bool:
    ranks, op = (
        [each.operands[0].type.rank for each in walk(function) if each.name == DISPATCH_STORE],
        main_op(function),
    )
    if op is None or not op.name.startswith("linalg."):
        return False
    return len(set(ranks)) > 1 and max(ranks) > op.result.type.rank
