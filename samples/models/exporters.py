"""Three ways from a PyTorch module to MLIR that `layout-compile` takes. Each writes one file."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._decomp import get_decompositions

Inputs = Sequence[torch.Tensor]


def dynamic_length(inputs: Inputs, longest: int) -> tuple[dict[int, Any], ...]:
    """The `dynamic_shapes` for inputs that are all batch x length."""
    length = torch.export.Dim("length", min=2, max=longest)
    return tuple({1: length} for _ in inputs)


def _layer_norm_in_f32(
    source: torch.Tensor, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> torch.Tensor:
    """As PyTorch computes it. IREE sums the squares of f16 values in f16, which overflows in GPT-2."""
    wide = [each if each is None else each.float() for each in (weight, bias)]
    return torch.ops.aten.native_layer_norm(source.float(), shape, *wide, eps)[0].to(source.dtype)


def _captured(module: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any) -> torch.export.ExportedProgram:
    """Decomposes only what IREE lacks or gets wrong. PyTorch's default table would spell attention out."""
    program = torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes)
    aten = torch.ops.aten
    table = get_decompositions([aten.upsample_bicubic2d])  # DINOv2 resizes its position table with it.
    table[aten._unsafe_index.Tensor] = aten.index.Tensor
    table[aten.layer_norm.default] = _layer_norm_in_f32
    return program.run_decompositions(table)


def with_fx_importer(module: torch.nn.Module, inputs: Inputs, path: Path, dynamic_shapes: Any = None) -> None:
    """Needs only torch and IREE's compiler. The weights are inside the file."""
    from iree.compiler.extras.fx_importer import FxImporter

    program = _captured(module, inputs, dynamic_shapes)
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
    exported = aot.export(_captured(module, inputs, dynamic_shapes), import_symbolic_shape_expressions=True)
    with path.open("wb") as stream:
        exported.mlir_module.write_bytecode(stream)


def with_onnx(
    module: torch.nn.Module, inputs: Inputs, path: Path, dynamic_shapes: Any = None, opset: int = 23
) -> None:
    """Opset 23 is the first with an Attention op. Below it, attention is spelt out."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.onnx"
        torch.onnx.export(
            module, tuple(inputs), model, dynamic_shapes=dynamic_shapes, opset_version=opset, verbose=False
        )
        importer = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
        subprocess.run([*importer, model, "-o", path], check=True)


EXPORTERS: dict[str, Callable[..., None]] = {
    "turbine": with_turbine,
    "fx": with_fx_importer,
    "onnx": with_onnx,
}
