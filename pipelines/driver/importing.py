"""The stage before IREE's input conversion, on a model as its exporter wrote it."""

from __future__ import annotations

from layout_passes.graph.flex_attention import LegalizeFlexAttention
from layout_passes.graph.onnx_attention import ConvertOnnxAttention
from layout_passes.graph.torch_masks import LegalizeTorchMasks
from layout_passes.graph.unfused_attention import WarnUnfusedAttention
from layout_passes.pipelines.driver.compilation import Compilation

BEFORE_CONVERSION = (ConvertOnnxAttention(), LegalizeTorchMasks())
"""They change only programs that IREE would fail on, so they run whoever chooses the configs."""


def prepare_import(compilation: Compilation) -> None:
    warn = WarnUnfusedAttention()
    if warn.name not in compilation.options.disabled_passes:
        for warning in warn.warnings(compilation.module):
            compilation.report(warning)
    for a_pass in BEFORE_CONVERSION:
        compilation.apply_to_module(a_pass)
    flex = LegalizeFlexAttention()
    if compilation.options.configs == "auto":
        compilation.apply_to_module(flex)
    else:
        for warning in flex.warnings_if_skipped(compilation.module):
            compilation.report(warning)
