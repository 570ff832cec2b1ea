"""The results of an operator without their values, for tracing. Sizes may be symbolic, and stay so."""

from __future__ import annotations

import math
from typing import Any

import torch

from layout_passes.pipelines.attention.backend.arguments import Invocation, Signature
from layout_passes.pipelines.attention.caller import described
from layout_passes.pipelines.attention.inputs import MATRICES
from layout_passes.pipelines.attention.settings import Longest
from layout_passes.pipelines.attention.tensors import leading_shape
from layout_passes.pipelines.runtime.arrays import example_of, meta_layout
from layout_passes.pipelines.runtime.memory import Shape, strides_like

__all__ = ["empty_results", "flops"]


def empty_results(invocation: Invocation) -> dict[str, Any]:
    """By name, with the strides that the kernels give them. Raises AttentionError."""
    _check(invocation)
    recipe, job, inputs = invocation
    query, key, value = inputs["query"], inputs["key"], inputs["value"]
    is_packed = isinstance(recipe.known, Longest)

    def like(tensor: Any, shape: Shape) -> Any:
        if is_packed:
            return query.new_empty(shape)
        return query.new_empty_strided(shape, strides_like(tensor.shape, tensor.stride(), shape))

    if job.startswith("backward"):
        results = {name: like(inputs[name], inputs[name].shape) for name in MATRICES}
        for name in invocation.result_names()[3:]:
            dtype = torch.float32 if name == "sinks" else inputs[name].dtype
            results[name] = query.new_empty(inputs[name].shape, dtype=dtype)
        return results
    if is_packed:
        shape, rows = (*query.shape[:-1], value.shape[-1]), query.shape[1::-1]
    else:
        leading = leading_shape([query.shape, key.shape, value.shape], recipe.settings.enable_gqa)
        shape, rows = (*leading, query.shape[-2], value.shape[-1]), (*leading, query.shape[-2])
    statistics = {name: query.new_empty(rows, dtype=torch.float32) for name in invocation.result_names()[1:]}
    return {"output": like(query, shape), **statistics}


def flops(signature: Signature, *arguments: Any, **_: Any) -> int:
    """Of a dense call, as PyTorch counts its own: with no mask, and with the scores computed once again."""
    recipe, _job, inputs = signature.invocation(arguments)
    query, key, value = shapes = [inputs[name].shape for name in MATRICES]
    scores = math.prod(leading_shape(shapes, recipe.settings.enable_gqa)) * query[-2] * key[-2]
    products = 3 * query[-1] + 2 * value[-1] if signature.is_backward else query[-1] + value[-1]
    return int(2 * scores * products)


def _check(invocation: Invocation) -> None:
    """With the sizes of the example, so that a mistake shows at once. The real call checks its own."""
    recipe, job, inputs = invocation
    sizes = [size for tensor in inputs.values() for size in (*tensor.shape, *tensor.stride())]
    if not any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in sizes):
        known = recipe.known
        if isinstance(known, Longest):
            known = Longest(example_of(known.queries), example_of(known.keys), known.splits)
        described(job, {name: meta_layout(each) for name, each in inputs.items()}, recipe.settings, known)
