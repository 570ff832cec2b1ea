"""The stages: where the driver stops IREE's flow, and what it runs there.

To add one, write a function of a Compilation and list it in STAGES.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler.passmanager import PassManager

from layout_passes.anchoring.anchor_layouts import AnchorLayouts
from layout_passes.base import walk
from layout_passes.guards.config_doubts import config_doubts, promotion_doubts
from layout_passes.guards.other_pipelines import dropped_op_errors
from layout_passes.guards.verify_configs import VerifyConfigs
from layout_passes.guards.verify_layouts import VerifyLayouts
from layout_passes.pipelines.driver import importing, iree_passes, left_to_iree, merging, planning
from layout_passes.pipelines.driver.compilation import Compilation
from layout_passes.pipelines.driver.kernels import Kernel, copied, find_kernels, on_every_kernel
from layout_passes.pipelines.driver.user_configs import check_stray_configs, find_user_configured

VECTOR_DISTRIBUTE = "VectorDistribute"


def always(_: Compilation) -> bool:
    return True


@dataclass(frozen=True)
class Stage:
    name: str
    phase: str
    """One of `iree_flags.PHASES`. It runs after that phase, and after the stages listed before it."""
    run: Callable[[Compilation], None]
    has_work: Callable[[Compilation], bool] = always
    """Asked before IREE advances to `phase`, so it sees the module as the stage before left it."""


def note_user_configs(compilation: Compilation) -> None:
    compilation.user_configured = find_user_configured(compilation, compilation.kernels())
    check_stray_configs(compilation)


def check_configs(compilation: Compilation) -> None:
    """Refuses a bad config before IREE's tiling can crash on it."""
    for kernel in compilation.kernels():
        compilation.describe(kernel)
    checked = []
    for kernel in (kernel for kernel in compilation.kernels() if not kernel.is_planned):
        if kernel.pipeline == VECTOR_DISTRIBUTE or not compilation.has_irees_config(kernel):
            checked.append(kernel)
        elif errors := list(dropped_op_errors(kernel.function)):
            # This is the one mistake that IREE is known to make in the configs of its other pipelines.
            compilation.refuse(kernel, errors)
    for kernel in compilation.apply(VerifyConfigs(), checked):
        compilation.doubt(kernel, config_doubts(kernel.function))


def anchor_tiles(compilation: Compilation) -> None:
    untiled = _lowered_by_iree(compilation)
    for transpose in (False, True):
        alike = [k for k in untiled if iree_passes.transposes_workgroups(k, compilation.flags) == transpose]
        compilation.run_iree_passes("tiling", iree_passes.tiling(transpose), alike)
    kernels = _lowered_by_iree(compilation)
    left_to_iree.mend_tiles(compilation, kernels)
    anchors_before = {kernel.key: kernel.count_anchors() for kernel in kernels}
    anchored = compilation.apply(AnchorLayouts(), kernels)
    for kernel in anchored:
        compilation.record(kernel, anchors=kernel.count_anchors() - anchors_before[kernel.key])
    for kernel in compilation.apply(VerifyLayouts(), anchored):
        compilation.doubt(kernel, promotion_doubts(kernel.function))


def verify_vectors(compilation: Compilation) -> None:
    """Hands the kernels back to IREE, and checks on copies what its vectorization will make of them."""
    kernels = _lowered_by_iree(compilation)
    compilation.run_iree_passes("packing", iree_passes.PACK_TO_INTRINSICS, kernels)
    for kernel in kernels:
        # IREE's pipeline starts again from the top. Without configs, its tiling and anchoring do nothing.
        for op in walk(kernel.function):
            if "lowering_config" in op.attributes:
                del op.attributes["lowering_config"]
    vectorize = PassManager.parse(f"builtin.module({on_every_kernel(iree_passes.VECTORIZE)})")
    vectorize.enable_verifier(False)
    for batch in compilation.batches(kernels):
        compilation.step("vectorizing", batch)
        keys = {kernel.key for kernel in batch}
        with copied(batch) as module:
            for other in find_kernels(module):
                if other.key not in keys:
                    other.function.erase()
            vectorize.run(module)
            compilation.apply(VerifyLayouts(), find_kernels(module))


STAGES = (
    Stage("import", "start", importing.prepare_import),
    Stage("boundary", "input", importing.check_boundary, importing.may_change_types),
    Stage("size-checks", "input", importing.keep_size_checks, importing.has_size_checks),
    Stage("remainders", "input", left_to_iree.mend_remainders, left_to_iree.may_have_remainders),
    Stage("attention", "preprocessing", importing.fuse_attention, importing.may_have_softmax),
    Stage("weights", "preprocessing", merging.share_weights, merging.may_have_batch_matmul),
    Stage("regions", "preprocessing", planning.dissolve_regions, planning.has_regions),
    Stage("indices", "preprocessing", planning.pin_score_indices, planning.may_read_score_indices),
    Stage("scores", "preprocessing", left_to_iree.screen_score_indices, left_to_iree.has_score_indices),
    Stage("assertions", "global-optimization", importing.restore_size_checks, importing.has_size_checks),
    # It always runs: besides attention and slices, it guards any sum in place that is also broadcast.
    Stage("fusions", "global-optimization", left_to_iree.prepare_for_fusion),
    Stage("graph", "dispatch-creation", planning.rewrite_graph, planning.may_have_attention),
    Stage("merges", "dispatch-creation", merging.merge_and_split, merging.may_reform),
    Stage("arguments", "dispatch-creation", left_to_iree.keep_arguments, planning.is_planning),
    Stage("ordinals", "flow", planning.note_workloads, planning.is_planning),
    Stage("workloads", "executable-sources", planning.restore_workloads, planning.is_planning),
    Stage("kernels", "executable-sources", note_user_configs),
    Stage("plans", "executable-sources", planning.plan_kernels, planning.is_planning),
    Stage("rows", "executable-sources", merging.tile_rows, planning.is_planning),
    Stage("slices", "executable-sources", left_to_iree.mend_slices),
    Stage("integers", "executable-sources", left_to_iree.mend_integers),
    Stage("planned-tiles", "executable-sources", planning.anchor_planned, planning.has_planned),
    Stage("threads", "executable-sources", planning.distribute_planned, planning.has_planned),
    Stage("screening", "executable-sources", left_to_iree.screen_kernels),
    Stage("repairs", "executable-configurations", left_to_iree.mend_attention),
    Stage("scans", "executable-configurations", left_to_iree.mend_scans),
    Stage("configs", "executable-configurations", check_configs),
    Stage("accumulators", "executable-configurations", left_to_iree.mend_accumulators),
    Stage("tiles", "executable-configurations", anchor_tiles),
    Stage("vectors", "executable-configurations", verify_vectors),
    # It is last, as our passes would find no record for the target that it leaves.
    Stage("capability", "executable-configurations", left_to_iree.show_compute_capability),
)


def _lowered_by_iree(compilation: Compilation) -> list[Kernel]:
    """The kernels that IREE tiles, packs and distributes. A planned kernel does all three its own way."""
    return [kernel for kernel in compilation.kernels(VECTOR_DISTRIBUTE) if not kernel.is_planned]
