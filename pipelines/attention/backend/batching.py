"""The operators under `vmap`. For a dense call the mapped dimension is one more of the batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from layout_passes.pipelines.attention.backend.arguments import Invocation, Signature
from layout_passes.pipelines.attention.inputs import HEAD_INPUTS, MATRICES
from layout_passes.pipelines.attention.variant import ROW_STATISTICS

__all__ = ["batched"]

Invoke = Callable[[Invocation], Sequence[Any]]


def batched(
    signature: Signature, invoke: Invoke, info: Any, dimensions: Sequence[int | None], *arguments: Any
) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
    """The results, and where each has the mapped dimension."""
    invocation = signature.invocation(arguments)
    places = zip(signature.tensors, dimensions, strict=False)
    mapped = {name: invocation.inputs[name].movedim(at, 0) for name, at in places if at is not None}
    # Tables and a number for each head have no place for a batch, and the sinks' gradient is summed over it.
    has_no_batch = signature.is_packed or not mapped.keys().isdisjoint(HEAD_INPUTS)
    if has_no_batch or (signature.is_backward and "sinks" in invocation.inputs):
        results = _one_by_one(invocation, invoke, mapped, info.batch_size)
    else:
        results = _at_once(invocation, invoke, mapped, info.batch_size)
    by_name = dict(zip(invocation.result_names(), results, strict=True))
    return signature.padded(by_name), tuple(0 if name in by_name else None for name in signature.results)


def _one_by_one(invocation: Invocation, invoke: Invoke, mapped: Mapping[str, Any], count: int) -> list[Any]:
    entries = ({name: tensor[entry] for name, tensor in mapped.items()} for entry in range(count))
    results = [invoke(invocation._replace(inputs=invocation.inputs | entry)) for entry in entries]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def _at_once(invocation: Invocation, invoke: Invoke, mapped: Mapping[str, Any], count: int) -> list[Any]:
    """What is not mapped is broadcast, so that each entry gets a gradient of its own."""
    whole = {
        name: mapped[name] if name in mapped else tensor.expand(count, *tensor.shape)
        for name, tensor in invocation.inputs.items()
        if name not in HEAD_INPUTS
    }
    rank = max(whole[name].dim() for name in MATRICES)
    # With three dimensions the first is the batch. With four it would be taken for the heads.
    has_heads = rank > 4 or invocation.recipe.settings.enable_gqa
    adds_heads = rank == 4 and not has_heads

    def aligned(name: str, tensor: Any) -> Any:
        last = 1 if name in ROW_STATISTICS else 2
        tensor = tensor[(slice(None), *[None] * (rank - 2 + last - tensor.dim()))]
        return tensor.unsqueeze(-1 - last) if adds_heads else tensor

    inputs = invocation.inputs | {name: aligned(name, tensor) for name, tensor in whole.items()}
    results = zip(invocation.result_names(), invoke(invocation._replace(inputs=inputs)), strict=True)
    if invocation.job.startswith("backward"):
        return [result.reshape(whole[name].shape) for name, result in results]
    return [result.squeeze(2) if adds_heads else result for _, result in results]
