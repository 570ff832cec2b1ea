"""The one way in: a module and its example inputs give a program, and perhaps a file of weights."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from iree import runtime

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.files import replacing
from layout_passes.pipelines.pytorch.capture import captured_with_state
from layout_passes.pipelines.pytorch.grouped_heads import share_grouped_heads
from layout_passes.pipelines.pytorch.to_mlir import bytes_of, imported
from layout_passes.pipelines.source import Source, make_source


@contextmanager
def exported(
    module: torch.nn.Module,
    inputs: Sequence[Any] | Mapping[str, Any],
    dynamic_shapes: Any,
    parameters: str | os.PathLike[str] | None,
) -> Iterator[Source]:
    """The program. `parameters` is written once the block has ended without an error."""
    if not isinstance(module, torch.nn.Module):
        raise OptionError(f"module must be a torch.nn.Module, not a {type(module).__name__}")
    if not isinstance(inputs, list | tuple | Mapping):
        raise OptionError(f"inputs must be a tuple, or a dict by keyword, not a {type(inputs).__name__}")
    if parameters is not None:
        _check_archive_path(os.fspath(parameters))
    name = f"<{type(module).__name__}>"
    try:
        with torch.no_grad():
            program = captured_with_state(module, inputs, dynamic_shapes)
        _check_has_no_attention_call(program)
        share_grouped_heads(program.graph)
        bytecode, weights = imported(program, with_external_weights=parameters is not None)
    except Exception as error:  # It has run the user's code, and PyTorch's errors have no common base.
        message = f"cannot export the module: {str(error).strip() or type(error).__name__}"
        raise LayoutError([Diagnostic.in_file(name, message)]) from error
    yield make_source(bytecode, name)
    if parameters is not None:
        _write_archive(os.fspath(parameters), weights)


def _check_has_no_attention_call(program: torch.export.ExportedProgram) -> None:
    targets = {str(node.target) for node in program.graph.nodes}
    if targets & {"layout_passes.attention.default", "layout_passes.varlen_attn.default"}:
        raise OptionError(
            "it uses this library's attention call, which runs only under PyTorch: call "
            "torch.nn.functional.scaled_dot_product_attention, which is compiled to the same kernels"
        )


def _check_archive_path(path: str) -> None:
    if not path.endswith(".irpa"):
        raise OptionError(f"parameters is '{path}', but IREE's runtime needs a name that ends in .irpa")
    if not os.path.isdir(os.path.dirname(path) or ".") or (os.path.exists(path) and not os.path.isfile(path)):
        raise OptionError(f"cannot write the parameters to '{path}': name a file in a folder that exists")


def _write_archive(path: str, weights: Mapping[str, torch.Tensor]) -> None:
    index = runtime.ParameterIndex()
    for key, tensor in weights.items():
        index.add_buffer(key, bytes_of(tensor))
    try:
        with replacing(path) as partial:
            index.create_archive_file(str(partial))
    except (OSError, RuntimeError, ValueError) as error:
        raise LayoutError([Diagnostic.in_file(path, f"cannot write the parameters: {error}")]) from None
