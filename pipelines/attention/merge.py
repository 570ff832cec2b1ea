"""Joins the results of attentions over different keys, as for a cache that is split over devices."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime.arrays import is_tensor

__all__ = ["merge_attention"]


def merge_attention(outputs: Sequence[Any], lses: Sequence[Any], *, packed: bool = False) -> tuple[Any, Any]:
    """The output and the log-sum-exp over all the keys, from those of each part. Autograd can follow it.

    The parts are torch tensors or NumPy arrays, in lists or stacked. With `packed` they are `varlen_attn`'s.
    """
    outputs, lses = list(outputs), list(lses)
    _check(outputs, lses, packed)
    library = sys.modules["torch"] if is_tensor(outputs[0]) else np
    logs = library.stack(lses)
    # A row that has no key in any part must give zeros, and no NaN in a gradient.
    highest = library.amax(logs if library is np else logs.detach(), 0)
    is_empty = highest == -math.inf
    weights = library.exp(logs - library.where(is_empty, 0, highest))
    total = library.where(is_empty, 1, weights.sum(0))
    shares = (weights / total).swapaxes(-1, -2) if packed else weights / total
    output: Any = sum(share[..., None] * part for share, part in zip(shares, outputs, strict=True))
    narrowed = output.astype(outputs[0].dtype) if library is np else output.to(outputs[0].dtype)
    return narrowed, highest + library.log(total)


def _check(outputs: list[Any], lses: list[Any], packed: bool) -> None:
    if not outputs or len(outputs) != len(lses):
        raise AttentionError(
            f"there are {len(outputs)} outputs and {len(lses)} log-sum-exps: pass one of each for every part"
        )
    parts = [*outputs, *lses]
    if not (all(map(is_tensor, parts)) or all(isinstance(each, np.ndarray) for each in parts)):
        raise AttentionError("the outputs and log-sum-exps must be all torch tensors, or all NumPy arrays")
    if any(getattr(each, "is_nested", False) for each in parts):
        raise AttentionError("nested tensors cannot be stacked: merge their values(), and nest the results")
    shape = tuple(outputs[0].shape)
    rows = shape[1::-1] if packed else shape[:-1]
    for number, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        if (tuple(output.shape), tuple(lse.shape)) != (shape, rows):
            raise AttentionError(
                f"part {number} has shapes {tuple(output.shape)} and {tuple(lse.shape)}, but must have "
                f"{shape} and {rows}; pass packed=True for the results of varlen_attn, and only for those"
            )
