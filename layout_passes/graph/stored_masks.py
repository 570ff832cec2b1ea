"""Warns where a program computes attention's mask into memory, as that costs rows times keys."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import Pass
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Expr
from layout_passes.formula.trace import Indices
from layout_passes.graph.dispatches import declaration_of, has_user_config
from layout_passes.graph.fuse_masks import has_mask, traced_mask
from layout_passes.graph.host_trace import HostTracer, Tables
from layout_passes.ir.names import ATTENTIONS, FLOW_VIEWS, WORKGROUPS
from layout_passes.ir.walking import defined_by, defining_op, element_bytes, ops_named


@dataclass(frozen=True)
class WarnStoredMasks(Pass):
    """Warn once for each computed mask that an attention's dispatch reads from memory.

    Needs attention in a `flow.dispatch.workgroups`, after fuse-masks has fused what it can.
    """

    name = "warn-stored-masks"
    only_reads = True

    def apply(self, op: ir.Operation | ir.OpView | ir.Module) -> None:
        """It changes and refuses nothing."""

    def warnings(self, op: ir.Operation | ir.OpView | ir.Module) -> Iterator[Diagnostic]:
        reported: set[ir.Value] = set()
        tables: Tables = {}
        for attention in ops_named(op, *ATTENTIONS):
            if attention.parent.name != WORKGROUPS or not has_mask(attention):
                continue
            for tensor in _computed_tensors(attention):
                if tensor not in reported:
                    reported.add(tensor)
                    yield _warning(attention, tensor, tables)


class _ReadsTracer(HostTracer):
    """Stops at the tensors that the dispatch is given."""

    def _through(self, op: ir.Operation, value: ir.Value, indices: Indices) -> Expr | None:
        return None


def _computed_tensors(attention: ir.Operation) -> Iterator[ir.Value]:
    mask = traced_mask(attention, _ReadsTracer())
    if mask is None or len(mask.plane) < 2 or any(each.size.number == 1 for each in mask.plane):
        return
    for read in mask.formula.nodes():
        if read.op == "extract" and all(
            any(each in index.dims for index in read.args) for each in mask.plane
        ):
            tensor = read.detail.value
            while view := defined_by(tensor, *FLOW_VIEWS):
                tensor = view.operands[0]
            if (maker := defining_op(tensor)) and _computes(maker):
                yield tensor


def _computes(op: ir.Operation) -> bool:
    if op.name != "util.global.load":
        return bool(op.name == WORKGROUPS)
    # IREE moves what depends on no input into an initializer.
    return not any(name in declaration_of(op).attributes for name in ("initial_value", "is_mutable"))


def _warning(attention: ir.Operation, tensor: ir.Value, tables: Tables) -> Diagnostic:
    size = ""
    if tensor.type.has_static_shape:
        count = math.prod(tensor.type.shape) * max(element_bytes(tensor), 1)
        size = f", {count:,} bytes"
    mask = traced_mask(attention, HostTracer(tables))
    reason = (mask and mask.obstacle()) or "it comes from more than elementwise ops and views"
    remedy = "build it from comparisons of positions, or pass it in ready made"
    if has_user_config(attention):
        reason, remedy = "the attention has a config of its own", "remove that to have the mask fused"
    message = (
        f"this attention's mask is computed into memory ({tensor.type}{size}) and read back, because "
        f"{reason}; {remedy}"
    )
    notes = [Diagnostic.note(tensor.location, "the mask is computed here")]
    return Diagnostic.at(attention.location, message, notes, "warning")
