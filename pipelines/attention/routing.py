"""Which way a call goes: straight to its kernels, through a torch operator, or as a packed batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from layout_passes.pipelines.attention.caller import Known
from layout_passes.pipelines.attention.nested import as_nested, as_packed, is_jagged
from layout_passes.pipelines.attention.repeats import Repeats, lengths_of
from layout_passes.pipelines.attention.requests import Recipe, request_for
from layout_passes.pipelines.attention.tensors import needs_gradient, needs_operator
from layout_passes.pipelines.attention.variant import Job
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.runtime.arrays import is_tensor

__all__ = ["again", "attend"]

_shortcuts = Repeats()


def again(arguments: Hashable, query: Any, key: Any, value: Any, mask: Any) -> list[Any] | None:
    """The results of a call like one that `attend` has made, before any argument is looked at. Or else None.

    `arguments` are all the call's others, as they were given. Torch must not be watching.
    """
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if sys.modules["torch"].is_autocast_enabled("cuda") or needs_gradient(tensors):
        return None
    try:
        return _shortcuts.run((arguments, mask is None, lengths_of(query, key)), tensors)
    except TypeError:  # An argument cannot be hashed.
        return None


def attend(recipe: Recipe, inputs: dict[str, Any], return_lse: bool, arguments: Hashable = None) -> Any:
    """What both calls do once their arguments are sorted. torch.compile traces it."""
    query = inputs["query"]
    if is_tensor(query):
        if is_jagged(query):
            inputs, longest = as_packed(inputs)
            packed = attend(Recipe(recipe.settings, longest, *recipe[2:]), inputs, return_lse)
            if return_lse:
                return as_nested(packed[0], query), as_nested(packed[1].T, query)
            return as_nested(packed, query)
        if needs_operator(inputs.values()):
            return _operators().attend(recipe, inputs, return_lse)
    caller = request_for(recipe).caller
    results = caller.attend(inputs, return_lse, recipe.known, partial(_run, recipe))
    if arguments and (repeat := caller.repeat_of("forward+lse" if return_lse else "forward", inputs)):
        with contextlib.suppress(TypeError):
            _shortcuts.add((arguments, "attn_mask" not in inputs, lengths_of(query, inputs["key"])), repeat)
    return results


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
