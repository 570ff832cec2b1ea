"""Attention as a node of PyTorch's autograd, for the calls, the plans and the operators alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from layout_passes.pipelines.attention.inputs import DIFFERENTIABLE, FORWARD_RESULTS, check_gradients
from layout_passes.pipelines.attention.variant import Job
from layout_passes.pipelines.errors import AttentionError

__all__ = ["Run", "differentiable", "final"]

Run = Callable[[Job, dict[str, Any]], Sequence[Any]]
"""Gives the results that a job has, with no record for autograd."""


class _Final(torch.autograd.Function):  # type: ignore[misc]
    """Has no derivative, and says so if one is asked for."""

    generate_vmap_rule = True

    @staticmethod
    def forward(run: Run, job: Job, names: tuple[str, ...], *inputs: Any) -> tuple[Any, ...]:
        return tuple(run(job, dict(zip(names, inputs, strict=True))))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        raise AttentionError("attention has no second derivative here: use PyTorch's math kernel for that")


# `apply` would work it out on every call.
_Final.forward.__signature__ = inspect.signature(_Final.forward)  # type: ignore[attr-defined]


class _Attention(_Final):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.run, _, names, *arrays = inputs
        ctx.names = names, FORWARD_RESULTS[: len(output)]
        ctx.save_for_backward(*arrays, *output)
        ctx.mark_non_differentiable(*output[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        names, result_names = ctx.names
        saved = dict(zip((*names, *result_names), ctx.saved_tensors, strict=True))
        grad_output, grad_lse = map(_readable, gradients[:2])
        if grad_output is None and grad_lse is None:
            return (None,) * (3 + len(names))
        if grad_output is None:
            grad_output = torch.zeros_like(saved["output"])
        # The gradient of a sum is one number, broadcast. A copy costs less than a kernel that gathers.
        if grad_output.stride(-1) != 1:
            grad_output = grad_output.contiguous()
        given = {"grad_output": grad_output, "grad_lse": grad_lse}
        arrays = {name: saved[name] for name in (*names, "output")}
        for name in ("grad_output", "lse", "grad_lse", "lse_rest"):
            if (array := given.get(name, saved.get(name))) is not None:
                arrays[name] = array
        wants_mask = dict(zip(names, ctx.needs_input_grad[3:], strict=True)).get("attn_mask")
        results = final(ctx.run, "backward+mask" if wants_mask else "backward", arrays)
        by_name = dict(zip((name for name in DIFFERENTIABLE if name in names), results, strict=False))
        return (None, None, None, *map(by_name.get, names))


def _readable(gradient: Any) -> Any:
    """Autograd makes lazy tensors, which the caller has no way to undo."""
    is_lazy = gradient is not None and (gradient.is_neg() or gradient._is_zerotensor())
    return gradient.clone() if is_lazy else gradient


def differentiable(run: Run, inputs: dict[str, Any]) -> Sequence[Any]:
    """The results of "forward+lse"."""
    for name, array in inputs.items():
        if not isinstance(array, torch.Tensor):
            raise AttentionError(
                f"{name} is a {type(array).__name__}, but autograd needs every input to be a tensor"
            )
    check_gradients(inputs)
    results: Sequence[Any] = _Attention.apply(run, "forward+lse", tuple(inputs), *inputs.values())
    return results


def final(run: Run, job: Job, inputs: dict[str, Any]) -> Sequence[Any]:
    """The results of a backward pass."""
    if not torch.is_grad_enabled():
        return run(job, inputs)
    results: Sequence[Any] = _Final.apply(run, job, tuple(inputs), *inputs.values())
    return results
