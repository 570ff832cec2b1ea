"""The parts of IREE 3.14's pipelines that the driver runs itself, as textual pass pipelines.

`iree-compile --mlir-print-ir-after-all --mlir-disable-threading` lists the real ones, with their options.
"""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import iree_gpu

from layout_passes.pipelines.driver.kernels import Kernel
from layout_passes.pipelines.iree_flags import IreeFlags

_TRACKED_CLEANUP = "iree-codegen-config-tracking-canonicalize,cse"
_CLEANUP = "canonicalize,cse"

BEFORE_USER_CONFIGS = ",".join(
    [
        "iree-codegen-materialize-device-encoding",
        "iree-codegen-gpu-generalize-named-ops",
        "iree-rocdl-configure-buffer-instructions",
        "iree-codegen-type-propagation",
        "iree-codegen-bubble-up-ordinal-ops",
        "iree-codegen-bufferize-copy-only-dispatches",
        "iree-codegen-decompose-softmax",
        "iree-linalg-ext-convert-attention-to-online-attention",
        "iree-codegen-bufferize-dispatch-tensor-load-store",
        "iree-codegen-gpu-combine-layout-transformation",
        "iree-codegen-gpu-generalize-named-ops",
        "iree-codegen-block-dynamic-dimensions",
        _TRACKED_CLEANUP,
    ]
)
"""Gives a kernel's source the form that tuning specs are written to match."""

PACK_TO_INTRINSICS = "iree-codegen-gpu-pack-to-intrinsics"

VECTORIZE = ",".join(
    [
        "iree-loop-invariant-code-motion",
        _CLEANUP,
        "iree-codegen-optimize-tensor-insert-extract-slices",
        "iree-codegen-decompose-convolution-to-lower-dim-ops",
        _CLEANUP,
        "iree-codegen-materialize-vector-tile-sizes",
        "iree-codegen-generic-vectorization{enable-cleanup=false enable-vector-masking=true "
        "fold-cast-into-contract=true vectorize-copies=true vectorize-map-store=true}",
        "iree-linalg-ext-decompose-im2col",
        _CLEANUP,
        "iree-codegen-optimize-tensor-insert-extract-slices",
        _CLEANUP,
        "iree-codegen-materialize-vector-masking{decompose-masks=true}",
        "iree-codegen-gpu-vector-alloc",
        _CLEANUP,
    ]
)
"""From packed tensors to the vectors that get distributed.

Left out are `fold-tensor-subset-ops` and bufferization, which have no textual form. They rewrite where
vectors are read and written, not the ops between an anchor and its contraction.
"""


def tiling(transpose_workgroups: bool) -> str:
    """Everything that the VectorDistribute pipeline does before it anchors."""

    def tile(level: str) -> str:
        return f"iree-codegen-gpu-apply-tiling-level{{tiling-level={level} allow-zero-slices=true}}"

    transpose = str(transpose_workgroups).lower()
    return ",".join(
        [
            f"iree-codegen-tile-and-distribute-to-workgroups-using-forall-op{{transpose-workgroup={transpose}}}",
            _TRACKED_CLEANUP,
            _TRACKED_CLEANUP,
            "iree-codegen-gpu-promote-matmul-operands{skip-operand-promotion=true}",
            tile("reduction"),
            "affine-loop-coalescing",
            _TRACKED_CLEANUP,
            "iree-codegen-gpu-apply-padding-level{tiling-level=partial_reduction}",
            "iree-codegen-gpu-pack-partial-reductions",
            tile("partial_reduction"),
            _TRACKED_CLEANUP,
            "resolve-shaped-type-result-dims,affine-simplify-min-max,reify-result-shapes",
            _TRACKED_CLEANUP,
            "affine-loop-coalescing",
            _TRACKED_CLEANUP,
            tile("serial"),
            "affine-loop-coalescing",
            _TRACKED_CLEANUP,
            "iree-linalg-ext-decompose-attention",
            _TRACKED_CLEANUP,
            "iree-codegen-gpu-tile-and-convert-conv-to-matmul",
            "iree-codegen-gpu-decompose-horizontally-fused-gemms",
        ]
    )


def transposes_workgroups(kernel: Kernel, flags: IreeFlags) -> bool:
    """The kernel's own `gpu_pipeline_options` decide; failing those, the global flag."""
    info = kernel.translation_info
    configuration = info.configuration if info is not None else None
    if configuration is not None and "gpu_pipeline_options" in ir.DictAttr(configuration):
        options = ir.DictAttr(configuration)["gpu_pipeline_options"]
        if iree_gpu.PipelineOptionsAttr.isinstance(options):
            strategy = iree_gpu.PipelineOptionsAttr(options).reorder_workgroups_strategy
            if strategy is not None:
                chosen = iree_gpu.ReorderWorkgroupsStrategyAttr(strategy).value
                return bool(chosen == iree_gpu.ReorderWorkgroupsStrategy.Transpose)
    return flags.value("iree-codegen-reorder-workgroups-strategy") == "transpose"
