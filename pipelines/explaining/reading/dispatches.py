"""Reads a kernel as the planner is given it, before any config or plan."""

from __future__ import annotations

from dataclasses import replace

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.dialect.key_split import KeySplit, merged_parts
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.main_op import main_op
from layout_passes.formula.structure import key_mask_bytes
from layout_passes.ir.kernel import KernelContext
from layout_passes.pipelines.explaining.model import Merge, Split
from layout_passes.pipelines.explaining.reading.contractions import whole_contractions
from layout_passes.pipelines.explaining.records import KernelInput
from layout_passes.tiling.plan_kernels import Tileable


def read_dispatch(function: ir.Operation, has_users_config: bool) -> KernelInput:
    """The planner is asked about every kernel that it may take, also if it then leaves it to IREE."""
    main, hardware = main_op(function), KernelContext.of(function).hardware
    split = None if main is None else KeySplit.of(main)
    merged = next(filter(None, map(merged_parts, walk(function))), None)
    dispatch = KernelInput(
        hardware, Split(**vars(split)) if split else None, Merge(merged) if merged else None
    )
    if has_users_config:
        return dispatch
    if main is None:
        return replace(dispatch, unplannable="it has no product that reuses an operand")
    try:
        structure = Tileable.of(function).structure
    except Unsupported as reason:
        return replace(dispatch, unplannable=str(reason))
    whole = () if structure.problem.is_chain else whole_contractions(function)
    return replace(
        dispatch,
        problem=structure.problem,
        sizes=whole[0].sizes if len(whole) == 1 else None,
        key_mask_bytes=key_mask_bytes(structure),
        has_dynamic_batch=any(each.size.number is None for each in structure.batch),
        has_dynamic_repeats=any(each.size.number is None for each in structure.repeats),
    )
