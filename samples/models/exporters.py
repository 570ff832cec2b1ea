"""Three ways from a PyTorch module to MLIR that `layout-compile` takes. Each writes one file."""

from __future__ import annotations

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.nn.attention.flex_attention import create_mask

Inputs = Sequence[torch.Tensor]


def dynamic_length(inputs: Inputs, longest: int) -> tuple[dict[int, Any], ...]:
    """The `dynamic_shapes` for inputs that are all batch x length."""
    length = torch.export.Dim("length", min=2, max=longest)
    return tuple({1: length} for _ in inputs)


def _layer_norm_in_f32(
    source: torch.Tensor, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> torch.Tensor:
    """So that iree-compile takes the file too. It sums the squares in f16, which overflows in GPT-2."""
    wide = [each if each is None else each.float() for each in (weight, bias)]
    return torch.ops.aten.native_layer_norm(source.float(), shape, *wide, eps)[0].to(source.dtype)


def _check_block_masks(program: torch.export.ExportedProgram, inputs: Inputs) -> None:
    """Refuses a FlexAttention block mask that says more than its mask_mod, all that an importer keeps."""
    if any(map(_is_flex_attention, program.graph.nodes)):
        _BlockMaskChecker(program.module()).run(*inputs, enable_io_processing=False)


def _is_flex_attention(node: torch.fx.Node) -> bool:
    return node.target is torch.ops.higher_order.flex_attention


class _BlockMaskChecker(torch.fx.Interpreter):
    def run_node(self, node: torch.fx.Node) -> Any:
        if _is_flex_attention(node):
            (query, key, _, _, blocks, _, _, _, captured), _ = self.fetch_args_kwargs_from_env(node)
            _check_blocks(blocks, captured, (*query.shape[:3], key.shape[2]))
        return super().run_node(node)


def _check_blocks(blocks: Sequence[Any], captured: Sequence[torch.Tensor], scores: Sequence[int]) -> None:
    """PyTorch's kernels see all of a full block, what mask_mod keeps of a partial one, and nothing else."""
    _, _, counts, indices, full_counts, full_indices, *_, height, width, mask_mod = blocks
    batches, heads, rows, keys = scores
    row_blocks, key_blocks = torch.arange(rows) // height, torch.arange(keys) // width

    def listed(counts: torch.Tensor | None, indices: torch.Tensor, batch: int, head: int) -> torch.Tensor:
        """Which scores lie in one of the listed blocks."""
        if counts is None:
            return torch.tensor(False)
        place = batch % counts.shape[0], head % counts.shape[1]
        is_used = torch.arange(indices.shape[-1]) < counts[place][:, None]
        names = indices[place][..., None] == torch.arange(int(key_blocks[-1]) + 1)
        return (names & is_used[..., None]).any(1)[row_blocks][:, key_blocks]

    whole = create_mask(lambda b, h, q, k: mask_mod(b, h, q, k, *captured), *scores, device="cpu")
    for batch, head in itertools.product(range(batches), range(heads)):
        kept = whole[batch, head]
        seen = listed(full_counts, full_indices, batch, head) | (listed(counts, indices, batch, head) & kept)
        if not torch.equal(seen, kept):
            row, key = (seen != kept).nonzero()[0].tolist()
            raise ValueError(
                f"the blocks of a flex_attention mask and its mask_mod disagree on whether query {row} sees "
                f"key {key} (batch {batch}, head {head}), and only the mask_mod can be exported; say which "
                "keys are visible in the mask_mod, and make the block mask with create_block_mask"
            )


def _captured(module: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any) -> torch.export.ExportedProgram:
    """Decomposes only what IREE lacks or gets wrong. PyTorch's default table would spell attention out."""
    program = torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes)
    _check_block_masks(program, inputs)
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
