"""The mark on a dispatch that our passes put together. IREE's own code generation cannot take such a one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["FLOW_RESHAPE", "has_merged", "mark_merged"]

FLOW_RESHAPE = "flow.tensor.reshape"
_MERGED = "layout_passes.merged"


def mark_merged(ops: Iterable[ir.Operation]) -> None:
    """Marks the ops of a body, as nothing on the dispatch itself reaches its kernel."""
    from iree.compiler import ir

    for op in (op for op in ops if len(op.regions)):
        op.attributes[_MERGED] = ir.UnitAttr.get()


def has_merged(ops: Iterable[ir.Operation]) -> bool:
    return any(_MERGED in op.attributes or op.name == FLOW_RESHAPE for op in ops)
