"""A call on jagged nested tensors, as one on a packed batch. Nothing is copied or padded."""

from __future__ import annotations

import sys
from typing import Any

from layout_passes.pipelines.attention.settings import Longest
from layout_passes.pipelines.attention.variant import LONGEST
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime.arrays import is_tensor

__all__ = ["as_nested", "as_packed", "is_jagged"]


def is_jagged(array: Any) -> bool:
    return is_tensor(array) and array.is_nested and array.layout == sys.modules["torch"].jagged


def as_packed(inputs: dict[str, Any]) -> tuple[dict[str, Any], Longest]:
    """Raises AttentionError."""
    if "attn_mask" in inputs:
        raise AttentionError("nested tensors take no attn_mask: use is_causal or window_size")
    query, key, value = (_checked(name, inputs[name]) for name in ("query", "key", "value"))
    if key.shape[1] != value.shape[1] and not _have_equal_offsets(key, value):
        raise AttentionError("key and value are nested with different lengths: give them the same offsets")
    packed = {**inputs, "query": query.values(), "key": key.values(), "value": value.values()}
    packed |= {"cu_seq_q": query.offsets(), "cu_seq_k": key.offsets()}
    # A nested tensor's own record of its longest sequence is the user's word, which nothing has checked.
    return packed, Longest(LONGEST, LONGEST, 1)


def _checked(name: str, tensor: Any) -> Any:
    """As (batch, length, heads, head size)."""
    if not is_jagged(tensor) or tensor.dim() not in (3, 4) or tensor._ragged_idx != tensor.dim() - 2:
        raise AttentionError(
            f"{name} must be a jagged nested tensor of shape (batch, heads, length, head size), ragged in "
            "its length, since the query is nested"
        )
    if tensor.lengths() is not None:
        raise AttentionError(f"{name} is a nested tensor with gaps: call contiguous() on it")
    return tensor.transpose(1, 2) if tensor.dim() == 4 else tensor.unsqueeze(2)


def _have_equal_offsets(key: Any, value: Any) -> bool:
    """It waits for the GPU, so it is asked only of tensors that were nested apart."""
    return bool(sys.modules["torch"].equal(key.offsets(), value.offsets()))


def as_nested(values: Any, query: Any) -> Any:
    """A result of shape (tokens, heads, ...), nested as the query is."""
    nest = sys.modules["torch"].nested.nested_tensor_from_jagged
    limits = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    if query.dim() == 3:
        return nest(values.squeeze(1), query.offsets(), **limits)
    return nest(values, query.offsets(), **limits).transpose(1, 2)
