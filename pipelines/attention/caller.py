"""The path of a call, shared by `scaled_dot_product_attention` and by plans."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

from layout_passes.pipelines.attention.checks import CausalMask
from layout_passes.pipelines.attention.compiled import Compiled
from layout_passes.pipelines.attention.execution import Execution, bind, without_kernels
from layout_passes.pipelines.attention.inputs import plain_inputs
from layout_passes.pipelines.attention.packed import NO_CACHE_GRADIENT, TABLES, check_entries, describe_packed
from layout_passes.pipelines.attention.problem import Call, describe
from layout_passes.pipelines.attention.settings import Longest, Settings
from layout_passes.pipelines.attention.variant import Job, Variant
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.runtime.arrays import Library, View, is_tensor, library_of
from layout_passes.pipelines.runtime.devices import Destination, common_place
from layout_passes.pipelines.runtime.memory import HOST, ArrayLayout, Place

_MOST_EXECUTIONS = 512

_CAST_INPUTS = ("query", "key", "value", "attn_mask")

Known = CausalMask | Longest | None
"""What a call says of its sequences, besides its arrays."""

_Arguments = ParamSpec("_Arguments")


def outside_torch_compile(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """Makes torch.compile break its graph and call `function` on real tensors, as it cannot trace it."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return call


def described(job: Job, operands: Mapping[str, ArrayLayout], settings: Settings, known: Known) -> Call:
    if isinstance(known, Longest):
        return describe_packed(job, operands, settings, known)
    return describe(job, operands, settings, known)


def check_tables(job: Job, views: Mapping[str, View], settings: Settings, longest: Longest) -> Longest:
    """For host arrays. If some token is in no sequence, the result picks the program that zeroes it."""
    operands = {name: view.layout for name, view in views.items()}
    describe_packed(job, operands, settings, longest)
    tables = {name: views[name].data for name in TABLES if name in views}
    check_entries(tables, operands, longest)
    is_covered = tables["cu_seq_q"][-1] - tables["cu_seq_q"][0] == operands["query"].shape[0]
    return longest if is_covered else longest._replace(queries=max(2, longest.queries))


class Caller:
    """Attention with fixed settings. `program_for` gives a program that covers a variant, for a device."""

    def __init__(
        self,
        settings: Settings,
        device_for: Callable[[Place | None], Destination],
        program_for: Callable[[Variant, Destination], Compiled],
    ) -> None:
        self._settings, self._device_for, self._program_for = settings, device_for, program_for
        self._executions: dict[object, Execution] = {}

    def attend(self, inputs: dict[str, Any], return_lse: bool, longest: Longest | None = None) -> Any:
        """The forward pass, recorded for autograd where torch would record its own."""
        inputs, causal_mask = plain_inputs(inputs)
        run = functools.partial(self._run, longest or causal_mask)
        if is_tensor(inputs["query"]):
            torch = sys.modules["torch"]
            kind = "cuda" if inputs["query"].is_cuda else "cpu"
            if torch.is_autocast_enabled(kind):
                dtype = torch.get_autocast_dtype(kind)
                castable = (torch.float16, torch.bfloat16, torch.float32)
                inputs = {
                    name: x.to(dtype) if name in _CAST_INPUTS and is_tensor(x) and x.dtype in castable else x
                    for name, x in inputs.items()
                }
            if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs.values()):
                with NO_FORK:
                    from layout_passes.pipelines.attention.autograd import differentiable

                if "seqused_k" in inputs:
                    raise AttentionError(NO_CACHE_GRADIENT)
                output, lse = differentiable(run, inputs)
                return (output, lse) if return_lse else output
        return tuple(run("forward+lse", inputs)) if return_lse else run("forward", inputs)[0]

    def gradients(self, inputs: dict[str, Any], longest: Longest | None = None) -> list[Any]:
        inputs, causal_mask = plain_inputs(inputs)
        return self._run(longest or causal_mask, "backward", inputs)

    def _run(self, known: Known, job: Job, inputs: dict[str, Any]) -> list[Any]:
        execution, library, views = self.bound(known, job, inputs)
        return execution(library, views)

    def bound(self, known: Known, job: Job, inputs: dict[str, Any]) -> tuple[Execution, Library, list[View]]:
        library = library_of(inputs["query"])
        views = [library.view(name, array) for name, array in inputs.items()]
        if isinstance(known, Longest) and all(view.place == HOST for view in views):
            known = check_tables(job, dict(zip(inputs, views, strict=True)), self._settings, known)
        kind = (job, known, *inputs, *[view[:2] for view in views])
        execution = self._executions.get(kind)
        if execution is None:
            named = dict(zip(inputs, views, strict=True))
            place = common_place({name: view.place for name, view in named.items()})
            operands = {name: view.layout for name, view in named.items()}
            call = described(job, operands, self._settings, known)
            device = self._device_for(place)
            if call.is_empty:
                execution = without_kernels(call)
            else:
                execution = bind(call, self._program_for(call.variant, device), device)
            if len(self._executions) >= _MOST_EXECUTIONS:
                self._executions.clear()
            self._executions[kind] = execution
        return execution, library, views
