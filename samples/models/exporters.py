"""Three ways from a PyTorch module to MLIR that `layout-compile` takes. Each writes one file."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from layout_passes.pipelines.pytorch.capture import captured
from layout_passes.pipelines.pytorch.flex_graphs import has_flex_attention
from layout_passes.pipelines.pytorch.spelt_flex import with_flex_spelt_out

Inputs = Sequence[torch.Tensor]


def dynamic_length(inputs: Inputs, longest: int) -> tuple[dict[int, Any], ...]:
    """The `dynamic_shapes` for inputs that are all batch x length."""
    length = torch.export.Dim("length", min=2, max=longest)
    return tuple({1: length} for _ in inputs)


def with_fx_importer(module: torch.nn.Module, inputs: Inputs, path: Path, dynamic_shapes: Any = None) -> None:
    """Needs only torch and IREE's compiler. The weights are inside the file."""
    from iree.compiler.extras.fx_importer import FxImporter

    program = captured(module, inputs, dynamic_shapes)
    # The importer looks for every buffer in the state, where those that are not persistent are missing.
    program.state_dict.update(program.constants)
    importer = FxImporter()
    importer.import_frozen_program(program, import_symbolic_shape_expressions=True)
    with path.open("wb") as stream:
        importer.module_op.write_bytecode(stream)


def with_turbine(
    module: torch.nn.Module,
    inputs: Inputs,
    path: Path,
    dynamic_shapes: Any = None,
    parameters: Path | None = None,
) -> None:
    """With `parameters`, the weights go to that .irpa file, and the program reads them from scope `model`."""
    from iree.turbine import aot

    if parameters is not None:
        aot.externalize_module_parameters(module, external_scope="model")
        aot.save_module_parameters(parameters, module)
    exported = aot.export(captured(module, inputs, dynamic_shapes), import_symbolic_shape_expressions=True)
    with path.open("wb") as stream:
        exported.mlir_module.write_bytecode(stream)


def with_onnx(
    module: torch.nn.Module, inputs: Inputs, path: Path, dynamic_shapes: Any = None, opset: int = 23
) -> None:
    """Opset 23 is the first with an Attention op. Below it, attention is spelt out.

    FlexAttention is spelt out at any opset.
    """
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.onnx"
        export = partial(torch.onnx.export, f=model, opset_version=opset, verbose=False)
        try:
            export(module, tuple(inputs), dynamic_shapes=dynamic_shapes)
        except torch.onnx.OnnxExporterError:  # It fails on any FlexAttention.
            program = captured(module, inputs, dynamic_shapes)
            if not has_flex_attention(program):
                raise
            export(with_flex_spelt_out(program, inputs))
        importer = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
        subprocess.run([*importer, model, "-o", path], check=True)


EXPORTERS: dict[str, Callable[..., None]] = {
    "turbine": with_turbine,
    "fx": with_fx_importer,
    "onnx": with_onnx,
}
