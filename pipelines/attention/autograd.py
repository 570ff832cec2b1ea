"""Attention as a node of PyTorch's autograd. It is imported only once a tensor needs a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from layout_passes.pipelines.attention.inputs import DIFFERENTIABLE, check_gradients, check_plain
from layout_passes.pipelines.attention.variant import Job
from layout_passes.pipelines.errors import AttentionError

Run = Callable[[Job, dict[str, Any]], list[Any]]


class _AttentionFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Run, names: tuple[str, ...], *inputs: Any) -> tuple[Any, Any]:
        output, lse = run("forward+lse", dict(zip(names, inputs, strict=True)))
        ctx.run, ctx.names = run, names
        ctx.save_for_backward(output, lse, *inputs)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        output, lse, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise AttentionError("attention has no second derivative here: drop create_graph=True")
        if (gradient := gradients[0]) is None:
            return (None,) * (2 + len(inputs))
        if gradient.is_neg() or gradient._is_zerotensor():  # Autograd's doing, which the caller cannot undo.
            gradient = gradient.clone()
        arrays = dict(zip(ctx.names, inputs, strict=True))
        arrays |= {"output": output, "grad_output": gradient, "lse": lse}
        check_plain(arrays)
        # The gradient of a sum is one number, broadcast. A copy costs less than a kernel that gathers.
        if gradient.stride(-1) != 1:
            arrays["grad_output"] = gradient.contiguous()
        results = dict(zip(DIFFERENTIABLE, ctx.run("backward", arrays), strict=False))
        return (None, None, *map(results.get, ctx.names))


def differentiable(run: Run, inputs: dict[str, Any]) -> tuple[Any, Any]:
    """The output and its log-sum-exp."""
    for name, array in inputs.items():
        if not isinstance(array, torch.Tensor):
            raise AttentionError(
                f"{name} is a {type(array).__name__}, but autograd needs every input to be a tensor"
            )
    check_gradients(inputs)
    function: Any = _AttentionFunction
    output, lse = function.apply(run, tuple(inputs), *inputs.values())
    return output, lse
