"""Makes sure that an array means what its memory holds, before any of it is read.

Many tensors do not: a DTensor holds one shard, a CausalBias nothing at all. So only known types are taken.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layout_passes.pipelines.attention.checks import CausalMask
from layout_passes.pipelines.attention.packed import NO_CACHE_GRADIENT, TABLES
from layout_passes.pipelines.attention.settings import is_array
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime.arrays import dtype_name, is_tensor
from layout_passes.pipelines.runtime.memory import ArrayLayout

_NUMPY_TYPES = (np.ndarray, np.memmap, np.matrix)
MATRICES = ("query", "key", "value")
FORWARD_RESULTS = ("output", "lse", "lse_rest")
HEAD_INPUTS = ("sinks", "alibi_slopes", "k_scale", "v_scale")
DIFFERENTIABLE = (*MATRICES, "sinks", "attn_mask")
"""In the order of the backward pass's results."""
# Stands for "any length". It is odd, so that no alignment is inferred from it.
_SOME_LENGTH = 1021


@dataclass(frozen=True)
class ArraySpec:
    """A contiguous array that does not exist yet. A batch size or a length may be None, for any."""

    shape: Sequence[int | None]
    dtype: Any

    def layout(self, name: str, has_heads: bool, is_packed: bool = False) -> ArrayLayout:
        if name in HEAD_INPUTS or is_packed:
            fixed = [] if name in TABLES else list(self.shape[-1:] if name in HEAD_INPUTS else self.shape[1:])
        else:
            fixed = [] if name == "attn_mask" else [*self.shape[-1:], *list(self.shape[-3:-2]) * has_heads]
        if None in fixed or not all(
            size is None or (isinstance(size, int | np.integer) and size >= 0) for size in self.shape
        ):
            raise AttentionError(
                f"{name} has shape {tuple(self.shape)}, but sizes must be whole numbers, and only batch "
                "sizes and lengths may be None"
            )
        shape = [_SOME_LENGTH + name.startswith("cu_") if size is None else int(size) for size in self.shape]
        return ArrayLayout.dense(shape, dtype_name(self.dtype))


def named_inputs(query: Any, key: Any, value: Any, attn_mask: Any, *of_heads: Any) -> dict[str, Any]:
    """Those that are given. `of_heads` are as in `HEAD_INPUTS`."""
    inputs = {"query": query, "key": key, "value": value}
    if attn_mask is not None:
        inputs["attn_mask"] = attn_mask
    for name, array in zip(HEAD_INPUTS, of_heads, strict=False):
        if array is not None and (is_array(array) or not name.endswith("scale")):
            inputs[name] = array
    return inputs


def packed_inputs(query: Any, key: Any, value: Any, *others: Any) -> dict[str, Any]:
    """`others` are as in `TABLES`, and then as in `HEAD_INPUTS`. Pages leave no use for `cu_seq_k`."""
    given = zip(TABLES, others, strict=False)
    tables = {name: table for name, table in given if table is not None or name == "cu_seq_q"}
    if "block_table" in tables:
        tables.pop("cu_seq_k", None)
    return named_inputs(query, key, value, None, *others[len(TABLES) :]) | tables


def wants_lse(return_aux: Any) -> bool:
    if return_aux is not None and not hasattr(return_aux, "lse"):
        raise AttentionError(f"return_aux is {return_aux!r}, but must be an AuxRequest, or None")
    return return_aux is not None and bool(return_aux.lse)


def check_gradients(inputs: Mapping[str, Any]) -> None:
    if "seqused_k" in inputs:
        raise AttentionError(NO_CACHE_GRADIENT)
    for name, array in inputs.items():
        if name not in DIFFERENTIABLE and getattr(array, "requires_grad", False):
            raise AttentionError(f"{name} requires a gradient, which is not computed here: detach it")


def without_causal_bias(inputs: dict[str, Any]) -> tuple[dict[str, Any], CausalMask | None]:
    """The arrays to read, and what a CausalBias in the mask's place stands for. Raises AttentionError."""
    if "attn_mask" not in inputs or (causal_mask := _causal_mask(inputs["attn_mask"])) is None:
        return inputs, None
    return {name: array for name, array in inputs.items() if name != "attn_mask"}, causal_mask


def check_plain(inputs: Mapping[str, Any]) -> None:
    for name, array in inputs.items():
        if obstacle := _tensor_obstacle(array) if is_tensor(array) else _array_obstacle(array):
            raise AttentionError(f"{name} is {obstacle}")
        if is_tensor(array):
            check_not_dual(name, array)


def check_not_dual(name: str, tensor: Any) -> None:
    forward_ad = sys.modules["torch"].autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise AttentionError(
            f"{name} is a dual tensor, but attention has no forward-mode derivative: use the backward pass"
        )


def _causal_mask(mask: Any) -> CausalMask | None:
    bias = sys.modules.get("torch.nn.attention.bias")
    if bias is None or type(mask) is not bias.CausalBias:
        return None
    if not hasattr(mask, "variant"):  # What an op on a CausalBias returns has the type, but no meaning.
        raise AttentionError(
            "attn_mask was computed from a CausalBias, which holds no values: pass the one that "
            "causal_upper_left or causal_lower_right returned"
        )
    if mask.variant == bias.CausalVariant.UPPER_LEFT:
        return CausalMask("upper left", mask.seq_len_q, mask.seq_len_kv)
    if mask.variant == bias.CausalVariant.LOWER_RIGHT:
        return CausalMask("lower right", mask.seq_len_q, mask.seq_len_kv)
    raise AttentionError(f"attn_mask is a CausalBias of the unknown kind {mask.variant!r}: pass a tensor")


def _subclass(array: Any, plain: str) -> str:
    return (
        f"a {type(array).__name__}, a subclass of {plain} whose values may not be those in its memory: "
        f"convert it to a plain {plain}"
    )


def _array_obstacle(array: Any) -> str | None:
    if isinstance(array, np.ndarray):
        return None if type(array) in _NUMPY_TYPES else _subclass(array, "numpy.ndarray")
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray) and type(array) is not cupy.ndarray:
        return _subclass(array, "cupy.ndarray")
    return None


def _tensor_obstacle(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return _subclass(tensor, "torch.Tensor")
    if (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
    ):
        return "a wrapper made by vmap, grad or another transform, which a plan does not take: use the call"
    if tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else "quantised" if tensor.is_quantized else tensor.layout
        return f"a tensor that is {kind}, but must be dense and not quantised"
    if tensor.is_neg() or tensor.is_conj():
        return "a lazily negated or conjugated view: call resolve_neg() and resolve_conj() on it"
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"a tensor on the device {tensor.device}, but must be on the CPU or a GPU"
    if tensor._is_zerotensor():
        return "one of autograd's zero tensors, which have no memory: call clone() on it"
    if (held := tensor.untyped_storage().nbytes()) < (needed := _bytes_reached(tensor)):
        return (
            f"a tensor whose memory has been freed or shrunk, to {held:,} of the {needed:,} bytes that it "
            "spans: gather or reload it first"
        )
    return None


def _bytes_reached(tensor: Any) -> int:
    """From the start of its storage to the end of its last element. Torch has no negative strides."""
    elements = tensor.numel()
    if elements and not tensor.is_contiguous():
        strides = tensor.stride()
        elements = sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1
    return int((tensor.storage_offset() + elements) * tensor.element_size()) if elements else 0
