"""Captures a module as a graph of the ops that IREE converts well."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.utils._pytree import tree_leaves, tree_map_only

from layout_passes.pipelines.pytorch.block_masks import check_block_masks
from layout_passes.pipelines.pytorch.dynamic_flex import dynamic_flex_attention
from layout_passes.pipelines.pytorch.flex_graphs import (
    has_flex_attention,
    inline_flex_constants,
    keep_flex_captures,
)

aten = torch.ops.aten
Inputs = Sequence[Any] | Mapping[str, Any]
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# IREE has no lowering for these.
_LACKING = [
    aten._native_batch_norm_legit_no_training,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.index_add,
]


def captured(module: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any) -> torch.export.ExportedProgram:
    """Decomposes only what IREE lacks or gets wrong. PyTorch's default table would spell attention out."""
    arguments = _arguments(inputs)
    program = _traced(module, arguments, dynamic_shapes)
    _check_block_masks(program, module, arguments, dynamic_shapes)
    return _decomposed(program, {})


def captured_with_state(
    module: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    """`captured`, for an importer that keeps the buffers which the module updates."""
    arguments, twin = _arguments(inputs), _with_shared_weights(module)
    versions = [buffer._version for buffer in twin.buffers()]
    program = _traced(twin, arguments, dynamic_shapes)
    if versions != [buffer._version for buffer in twin.buffers()] or _takes_a_buffer_for_a_constant(program):
        twin = _with_shared_weights(module)
        program = _traced(twin, arguments, dynamic_shapes, strict=True)
    _check_block_masks(program, module, arguments, dynamic_shapes)
    updates = {aten.index_put.default: _put_rows, aten.index_copy.default: _copy_rows}
    return _decomposed(program, {**get_decompositions(_LACKING), **updates})


def _traced(
    module: torch.nn.Module, arguments: _Arguments, dynamic_shapes: Any, strict: bool = False
) -> torch.export.ExportedProgram:
    with nullcontext() if dynamic_shapes is None else dynamic_flex_attention():
        return torch.export.export(module, *arguments, dynamic_shapes=dynamic_shapes, strict=strict)


def _check_block_masks(
    program: torch.export.ExportedProgram, module: torch.nn.Module, arguments: _Arguments, dynamic_shapes: Any
) -> None:
    if not has_flex_attention(program):
        return
    if dynamic_shapes is not None:  # Only a static trace has the real blocks.
        program = _traced(_with_shared_weights(module), arguments, None)
    check_block_masks(program, tree_leaves(arguments))


def _arguments(inputs: Inputs) -> _Arguments:
    """A tensor that is given twice is cloned. The graph would read one of the two inputs for both."""
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in seen:
            return tensor.clone()
        seen.add(id(tensor))
        return tensor

    given = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    arguments: _Arguments = tree_map_only(torch.Tensor, distinct, given)
    return arguments


def _with_shared_weights(module: torch.nn.Module) -> torch.nn.Module:
    """A copy to trace. Tracing really updates what `forward` reaches other than as a module's attribute."""
    attributes = (value for owner in module.modules() for value in vars(owner).values())
    derived = (value for value in attributes if torch.is_tensor(value) and not value.is_leaf)
    return copy.deepcopy(module, {id(each): each for each in (*module.parameters(), *derived)})


def _decomposed(
    program: torch.export.ExportedProgram, more: Mapping[Any, Any]
) -> torch.export.ExportedProgram:
    inline_flex_constants(program)
    table = get_decompositions([aten.upsample_bicubic2d])  # DINOv2 resizes its position table with it.
    table[aten._unsafe_index.Tensor] = aten.index.Tensor
    table[aten.layer_norm.default] = _layer_norm_in_f32
    try:
        return keep_flex_captures(program.run_decompositions({**table, **more}))
    except AssertionError as error:
        if "expected compiled_fn" not in str(error):
            raise
        # PyTorch has wrapped the graph, to merge the views.
        raise ValueError("it updates a tensor that shares memory with another; give each its own") from error


def _takes_a_buffer_for_a_constant(program: torch.export.ExportedProgram) -> bool:
    """As when a cache object of transformers holds it too. Only strict tracing sees that the two are one."""
    signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
    buffers, constants = (
        {tensors[name].data_ptr() for name in names if tensors[name].numel()}
        for names in (signature.buffers, signature.lifted_tensor_constants)
    )
    return not buffers.isdisjoint(constants)


def _layer_norm_in_f32(
    source: torch.Tensor, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> torch.Tensor:
    """So that iree-compile takes the file too. It sums the squares in f16, which overflows in GPT-2."""
    wide = [each if each is None else each.float() for each in (weight, bias)]
    return torch.ops.aten.native_layer_norm(source.float(), shape, *wide, eps)[0].to(source.dtype)


def _put_rows(
    cache: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, accumulate: bool = False
) -> Any:
    """`cache[:, :, places] = values`, as a write of whole rows to a view of rank 2.

    For any axis but the first, IREE would transpose all of the cache, write to that, and transpose it back.
    """
    *whole, places = indices
    if accumulate or not whole or any(each is not None for each in whole):
        return NotImplemented
    if places is None or places.dim() != 1 or places.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    before, (length, *after) = cache.shape[: len(whole)], cache.shape[len(whole) :]
    count, width = math.prod(before), math.prod(after)
    starts = torch.arange(count, device=cache.device)[:, None] * length
    rows = (starts + torch.where(places < 0, places + length, places)).flatten()
    values = values.expand(*before, places.shape[0], *after).reshape(-1, width)
    return cache.reshape(-1, width).index_put([rows], values).reshape(cache.shape)


def _copy_rows(cache: torch.Tensor, axis: int, places: torch.Tensor, values: torch.Tensor) -> Any:
    if not cache.dim():
        return NotImplemented
    return aten.index_put(cache, [None] * (axis % cache.dim()) + [places.reshape(-1)], values)
