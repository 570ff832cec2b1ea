"""Sums a dispatch of the host program up, as the planner will see its kernel."""

from __future__ import annotations

from iree.compiler import ir

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.key_split import merged_parts
from layout_passes.dialect.merged import has_merged
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.kernel_trace import trace_kernel
from layout_passes.formula.main_op import main_op
from layout_passes.formula.merging import split_dims
from layout_passes.formula.row_structure import row_problem_of, row_structure_of
from layout_passes.formula.structure import Structure, structure_of
from layout_passes.graph.dispatches import has_user_config, stored_results
from layout_passes.ir.walking import body_of, children
from layout_passes.planning.row_plan import row_obstacle

__all__ = ["structure_of_dispatch"]


def structure_of_dispatch(dispatch: ir.Operation, hardware: Hardware) -> Structure | None:
    """None if we cannot write its kernel, or may not change it. It has no terms if it has no contraction."""
    ops = children(body_of(dispatch))
    is_users = any(map(has_user_config, ops)) or _has_own_grid(dispatch)
    if is_users or not stored_results(dispatch) or any(map(merged_parts, ops)):
        return None
    try:
        if main_op(dispatch) is None:
            structure = row_structure_of(trace_kernel(dispatch, as_rows=True)[0])
            return None if row_obstacle(row_problem_of(structure), hardware) else structure
        stores = trace_kernel(dispatch)[0]
        if any(store.target.op != "load" for store in stores):
            return None
        return structure_of(split_dims(stores) if has_merged(ops) else stores, hardware)
    except (Unsupported, RecursionError):
        return None


def _has_own_grid(dispatch: ir.Operation) -> bool:
    counts = [op.name for block in dispatch.regions[1].blocks for op in children(block)]
    return counts not in ([], ["iree_tensor_ext.dispatch.workgroup_count_from_slice", "flow.return"])
