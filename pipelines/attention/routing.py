"""Which way a call goes: straight to its kernels, through a torch operator, or as a packed batch."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from layout_passes.pipelines.attention.caller import Caller, Known, remember
from layout_passes.pipelines.attention.nested import as_nested, as_packed, is_jagged
from layout_passes.pipelines.attention.requests import Recipe, request_for
from layout_passes.pipelines.attention.tensors import is_watched, needs_gradient, needs_operator
from layout_passes.pipelines.attention.variant import Job
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.options import KERNEL_VARIABLE, CompileOptions
from layout_passes.pipelines.runtime.arrays import is_tensor

__all__ = ["again", "attend"]

_latest: dict[object, Caller] = {}


def attend(recipe: Recipe, inputs: dict[str, Any], return_lse: bool) -> Any:
    """What both calls do once their arguments are sorted. torch.compile traces it."""
    query = inputs["query"]
    if is_tensor(query):
        results = again(recipe, "forward+lse" if return_lse else "forward", inputs)
        if results is not None:
            return (results[0], results[1]) if return_lse else results[0]
        if query.is_nested and is_jagged(query):
            inputs, longest = as_packed(inputs)
            packed = attend(Recipe(recipe.settings, longest, *recipe[2:]), inputs, return_lse)
            if return_lse:
                return as_nested(packed[0], query), as_nested(packed[1].T, query)
            return as_nested(packed, query)
        if needs_operator(inputs.values()):
            return _operators().attend(recipe, inputs, return_lse)
    caller = request_for(recipe).caller
    remember(_latest, _key_of(recipe), caller)
    return caller.attend(inputs, return_lse, recipe.known, partial(_run, recipe))


def again(recipe: Recipe, job: Job, inputs: dict[str, Any]) -> list[Any] | None:
    """The short way, for tensors like those of an earlier call, if torch has nothing to add. Or else None."""
    if is_watched() or sys.modules["torch"].is_autocast_enabled("cuda") or needs_gradient(inputs.values()):
        return None
    caller = _latest.get(_key_of(recipe))
    return caller.again(recipe.known, job, inputs) if caller else None


def _key_of(recipe: Recipe) -> object:
    """Variables are slow to read, and those of the cache no longer matter to a program that is loaded."""
    options = recipe.options if isinstance(recipe.options, CompileOptions) else id(recipe.options)
    return recipe.settings, recipe.device, recipe.engine, options, os.environ.get(KERNEL_VARIABLE)


def _run(recipe: Recipe, known: Known, job: Job, inputs: dict[str, Any]) -> Sequence[Any]:
    """A backward pass may be mapped or compiled, although its forward pass was not."""
    if needs_operator(inputs.values()):
        results: Sequence[Any] = _operators().run(Recipe(recipe.settings, known, *recipe[2:]), job, inputs)
        return results
    return request_for(recipe).caller.run(known, job, inputs)


def _operators() -> Any:
    """torch.compile can trace an import, but no lock."""
    with contextlib.nullcontext() if sys.modules["torch"].compiler.is_dynamo_compiling() else NO_FORK:
        import layout_passes.pipelines.attention.backend.operators as operators

    return operators
