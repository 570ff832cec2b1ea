"""Which way a call goes: straight to its kernels, through a torch operator, or as a packed batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from layout_passes.pipelines.attention.caller import Known
from layout_passes.pipelines.attention.nested import as_nested, as_packed, is_jagged
from layout_passes.pipelines.attention.requests import Recipe, request_for
from layout_passes.pipelines.attention.tensors import needs_operator, stands_in
from layout_passes.pipelines.attention.variant import Job
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.runtime.arrays import is_tensor

__all__ = ["attend"]


def attend(recipe: Recipe, inputs: dict[str, Any], return_lse: bool) -> Any:
    """What both calls do once their arguments are sorted. torch.compile traces it."""
    query = inputs["query"]
    if is_tensor(query):
        if query.is_nested and is_jagged(query):
            inputs, longest = as_packed(inputs)
            results = attend(Recipe(recipe.settings, longest, *recipe[2:]), inputs, return_lse)
            if return_lse:
                return as_nested(results[0], query), as_nested(results[1].T, query)
            return as_nested(results, query)
        if needs_operator(inputs.values()):
            return _operators().attend(recipe, inputs, return_lse)
    return request_for(recipe).caller.attend(inputs, return_lse, recipe.known, partial(_run, recipe))


def _run(recipe: Recipe, known: Known, job: Job, inputs: dict[str, Any]) -> Sequence[Any]:
    """A backward pass may be mapped or compiled, although its forward pass was not."""
    if needs_operator(inputs.values()) or any(map(stands_in, inputs.values())):
        results: Sequence[Any] = _operators().run(Recipe(recipe.settings, known, *recipe[2:]), job, inputs)
        return results
    return request_for(recipe).caller.run(known, job, inputs)


def _operators() -> Any:
    """torch.compile can trace an import, but no lock."""
    with contextlib.nullcontext() if sys.modules["torch"].compiler.is_dynamo_compiling() else NO_FORK:
        import layout_passes.pipelines.attention.backend.operators as operators

    return operators
