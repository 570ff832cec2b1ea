"""The attention calls as operators of `torch.library`. Importing this module registers them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from layout_passes.pipelines.attention.autograd import differentiable, final
from layout_passes.pipelines.attention.backend.arguments import (
    SIGNATURES,
    Invocation,
    Signature,
    signature_for,
)
from layout_passes.pipelines.attention.backend.batching import batched
from layout_passes.pipelines.attention.backend.shapes import empty_results, flops
from layout_passes.pipelines.attention.inputs import check_not_dual, check_plain, without_causal_bias
from layout_passes.pipelines.attention.requests import Recipe, request_for
from layout_passes.pipelines.attention.tensors import autocast, needs_gradient, stands_in, with_seeds
from layout_passes.pipelines.attention.variant import Job
from layout_passes.pipelines.errors import AttentionError

__all__ = ["attend", "is_differentiating", "operator_of", "run"]

_LIBRARY = torch.library.Library("layout_passes", "FRAGMENT")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")


def attend(recipe: Recipe, inputs: dict[str, Any], return_lse: bool) -> Any:
    """As `Caller.attend`, by way of an operator. torch.compile traces this function."""
    inputs, causal_mask = without_causal_bias(inputs)
    if causal_mask is not None:
        causal_mask.check(inputs["query"].shape[-2], inputs["key"].shape[-2], recipe.settings)
        recipe = Recipe(recipe.settings, causal_mask, *recipe[2:])
    for name, array in inputs.items():
        if not isinstance(array, torch.Tensor):
            raise AttentionError(
                f"{name} is a {type(array).__name__}, but torch can trace or transform only a call whose "
                "arrays are all tensors"
            )
    if not torch.compiler.is_dynamo_compiling():
        check_plain({name: tensor for name, tensor in inputs.items() if not stands_in(tensor)})
    if recipe.settings.dropout:
        inputs = with_seeds(inputs, recipe.settings)
    if any(type(each).__name__ == "DTensor" for each in inputs.values()):
        # It loads torch.distributed, which few need.
        from layout_passes.pipelines.attention.backend.sharding import on_one_mesh

        inputs = on_one_mesh(inputs)
    invocation = Invocation(recipe, "forward+lse" if return_lse else "forward", inputs)
    results = _transformable(invocation)
    return (results[0], results[1]) if return_lse else results[0]


def run(recipe: Recipe, job: Job, inputs: dict[str, Any]) -> Sequence[Any]:
    """As `Caller.run`, by way of an operator."""
    return _invoke(Invocation(recipe, job, inputs))


def operator_of(signature: Signature) -> Any:
    return getattr(torch.ops.layout_passes, signature.name).default


def is_differentiating() -> bool:
    """Whether this is inside `torch.func.grad` or `jvp`, or a transform that is made of those."""
    functorch = torch._C._functorch
    kinds = {each.key() for each in functorch.get_interpreter_stack() or ()}
    return not kinds.isdisjoint((functorch.TransformType.Grad, functorch.TransformType.Jvp))


def _invoke(invocation: Invocation) -> list[Any]:
    """The results that `invocation` gives."""
    signature = signature_for(invocation)
    results = dict(
        zip(signature.results, operator_of(signature)(*signature.arguments(invocation)), strict=True)
    )
    return [results[name] for name in invocation.result_names()]


def _transformable(invocation: Invocation) -> Sequence[Any]:
    """`torch.func.grad` follows an autograd function only if that is applied outside the dispatcher."""
    if not torch._C._are_functorch_transforms_active():
        return _invoke(invocation)
    if torch.compiler.is_dynamo_compiling():
        signature = signature_for(invocation)
        results: Sequence[Any] = _untraced(signature.name, *signature.arguments(invocation))
        return results
    if not is_differentiating():
        return _invoke(invocation)
    recipe, job, inputs = invocation
    return _recorded(Invocation(recipe, job, inputs if job.startswith("backward") else autocast(inputs)))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _untraced(name: str, *arguments: Any) -> tuple[Any, ...]:
    """torch.compile's front end cannot follow `_transformable` under a transform. Its back end can."""
    (signature,) = (each for each in SIGNATURES if each.name == name)
    return tuple(_transformable(signature.invocation(arguments)))


def _recorded(invocation: Invocation) -> Sequence[Any]:
    recipe, job, inputs = invocation
    below = partial(_below_autograd, recipe)
    for name, tensor in inputs.items():
        check_not_dual(name, tensor)
    if not needs_gradient(inputs.values()) and not torch._C._are_functorch_transforms_active():
        return below(job, inputs)
    if job.startswith("backward"):
        return final(below, job, inputs)
    return differentiable(below, inputs)[: len(invocation.result_names())]


def _below_autograd(recipe: Recipe, job: Job, inputs: dict[str, Any]) -> list[Any]:
    with torch._C._AutoDispatchBelowAutograd():
        return list(run(recipe, job, inputs))


def _computed(invocation: Invocation) -> Sequence[Any]:
    recipe, job, inputs = invocation
    results = request_for(recipe).caller.run(recipe.known, job, inputs)
    # A program may write several results into one block, and an operator's may not share their storage.
    return [each.clone() if each.storage_offset() else each for each in results]


def _cast(invocation: Invocation) -> Sequence[Any]:
    inputs = autocast(invocation.inputs)
    first, second = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _AUTOCAST_KEYS)
    with torch._C._ExcludeDispatchKeyGuard(first | second):
        return _invoke(invocation._replace(inputs=inputs))


def _kernel(signature: Signature, compute: Any) -> Any:
    """An operator's kernel, from a function that gives an invocation's results."""

    def kernel(*arguments: Any) -> tuple[Any, ...]:
        invocation = signature.invocation(arguments)
        return signature.padded(dict(zip(invocation.result_names(), compute(invocation), strict=True)))

    return kernel


def _register(signature: Signature) -> None:
    name, tags = signature.name, (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    _LIBRARY.define(signature.schema, tags=tags)
    _LIBRARY.impl(name, _kernel(signature, _computed), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, _kernel(signature, _recorded), "Autograd")
    for key in () if signature.is_backward else _AUTOCAST_KEYS:
        _LIBRARY.impl(name, _kernel(signature, _cast), key)
    operator = operator_of(signature)
    fake = _kernel(signature, lambda invocation: empty_results(invocation).values())
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    if not signature.is_packed:  # A packed batch's work depends on its data.
        register_flop_formula(operator.overloadpacket, get_raw=True)(partial(flops, signature))
    torch.library.register_vmap(operator, partial(batched, signature, _transformable), lib=_LIBRARY)


for _signature in SIGNATURES:
    _register(_signature)
