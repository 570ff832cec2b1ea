"""The stages that form kernels otherwise than IREE does, and that write those without a contraction."""

from __future__ import annotations

from dataclasses import replace

from layout_passes.base import walk
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.merged import has_merged
from layout_passes.dialect.target import target_of
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.main_op import main_op
from layout_passes.graph.merge_dispatches import MergeDispatches
from layout_passes.graph.split_sums import SplitSums
from layout_passes.importing.shared_weights import ShareWeights
from layout_passes.importing.torch_ops import operator_name
from layout_passes.pipelines.driver.compilation import Compilation
from layout_passes.pipelines.driver.planning import check_is_not_fused
from layout_passes.tiling.launch_limits import check_at_launch
from layout_passes.tiling.row_kernel import RowKernel, TileRows


def may_reform(compilation: Compilation) -> bool:
    return compilation.may_reform


def may_have_batch_matmul(compilation: Compilation) -> bool:
    """Before input conversion it may be inside many an op of torch or ONNX."""
    names = (operator_name(op) for op in walk(compilation.module))
    return compilation.may_reform and any(
        name.startswith(("torch.", "onnx.", "linalg.batch")) for name in names
    )


def share_weights(compilation: Compilation) -> None:
    compilation.apply_to_module(ShareWeights())


def merge_and_split(compilation: Compilation) -> None:
    if (limit := compilation.lessons.merge_limit) is not None:
        message = f"{limit.message}; so no dispatches of this program are merged or split, which is slower"
        compilation.report(replace(limit, severity="warning", message=message))
        return
    compilation.apply_to_module(MergeDispatches())
    compilation.apply_to_module(SplitSums(units=compilation.plan_file.units))


def tile_rows(compilation: Compilation) -> None:
    """Where nothing was timed, it leaves IREE the kernels that IREE formed."""
    limits, is_on = {}, TileRows.name not in compilation.options.disabled_passes
    for kernel in compilation.kernels():
        hardware = target_of(kernel.function)
        if kernel.is_planned or not isinstance(hardware, Hardware) or main_op(kernel.function) is not None:
            continue
        is_free = is_on and hardware.is_timed and kernel.key not in compilation.user_configured
        if not (is_free or has_merged(walk(kernel.function))):
            continue
        with compilation.working_on(kernel, "tiling"):
            try:
                limits[kernel.key] = RowKernel.of(kernel.function).tile()
            except Unsupported as reason:
                check_is_not_fused(kernel, reason)
    check_at_launch(compilation.module, limits)
