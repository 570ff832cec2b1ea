"""The path of a call, shared by `scaled_dot_product_attention` and by plans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from layout_passes.pipelines.attention.checks import VAST_MASKS, CausalMask
from layout_passes.pipelines.attention.compiled import Compiled
from layout_passes.pipelines.attention.execution import Execution, OnGpu, bind, without_kernels
from layout_passes.pipelines.attention.inputs import check_plain, without_causal_bias
from layout_passes.pipelines.attention.packed import TABLES, check_entries, describe_packed
from layout_passes.pipelines.attention.problem import Call, describe
from layout_passes.pipelines.attention.repeats import Repeat, Repeats, lengths_of, remember
from layout_passes.pipelines.attention.settings import Longest, Settings
from layout_passes.pipelines.attention.tensors import autocast, needs_gradient, with_seeds
from layout_passes.pipelines.attention.variant import Job, Variant
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.runtime.arrays import Library, View, is_tensor, library_of
from layout_passes.pipelines.runtime.devices import Destination, common_place
from layout_passes.pipelines.runtime.memory import HOST, ArrayLayout, Place

Known = CausalMask | Longest | None
"""What a call says of its sequences, besides its arrays."""

RunAny = Callable[[Known, Job, dict[str, Any]], Sequence[Any]]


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


def _key_of(known: Known, job: Job, inputs: dict[str, Any]) -> Hashable:
    return known, job, *inputs, lengths_of(inputs["query"], inputs["key"])


class Caller:
    """Attention with fixed settings. `program_for` gives a program that covers a variant, for a device."""

    def __init__(
        self,
        settings: Settings,
        device_for: Callable[[Place | None], Destination],
        program_for: Callable[[Variant, Destination], Compiled],
    ) -> None:
        self._settings, self._device_for, self._program_for = settings, device_for, program_for
        self._executions: dict[Hashable, Execution] = {}
        self._repeats = Repeats()

    def attend(
        self, inputs: dict[str, Any], return_lse: bool, known: Known = None, run: RunAny | None = None
    ) -> Any:
        """The forward pass, recorded for autograd where torch would record its own, with `run`."""
        inputs, causal_mask = without_causal_bias(inputs)
        known, is_recorded = known or causal_mask, False
        if is_tensor(inputs["query"]):
            is_recorded = needs_gradient(inputs.values())
            if is_recorded or self._settings.dropout:
                check_plain(inputs)
            inputs = autocast(with_seeds(inputs, self._settings) if self._settings.dropout else inputs)
        if is_recorded:
            with NO_FORK:
                from layout_passes.pipelines.attention.autograd import differentiable

            results = differentiable(functools.partial(run or self.run, known), inputs)
        else:
            results = self.run(known, "forward+lse" if return_lse else "forward", inputs)
        return (results[0], results[1]) if return_lse else results[0]

    def gradients(
        self, inputs: dict[str, Any], saved: dict[str, Any], longest: Longest | None = None
    ) -> list[Any]:
        """Without autograd, which would have kept `lse_rest`. A forward pass finds that again."""
        inputs, causal_mask = without_causal_bias(inputs)
        known, mask = longest or causal_mask, inputs.get("attn_mask")
        saved = {name: array for name, array in saved.items() if array is not None}
        check_plain(inputs)
        if mask is not None and library_of(mask).view("attn_mask", mask).layout.dtype in VAST_MASKS:
            saved |= dict(zip(["lse_rest"], self.run(known, "forward+lse", inputs)[2:], strict=False))
        return self.run(known, "backward", inputs | saved)

    def run(self, known: Known, job: Job, inputs: dict[str, Any]) -> list[Any]:
        """The job's results."""
        key, arrays = _key_of(known, job, inputs), list(inputs.values())
        if (results := self._repeats.run(key, arrays)) is not None:
            return results
        execution, library, views = self.bound(known, job, inputs)
        if isinstance(execution, OnGpu) and library.place != HOST and all(map(is_tensor, arrays)):
            self._repeats.add(key, Repeat(execution, library, arrays, views))
        return execution(library, views)

    def repeat_of(self, job: Job, inputs: dict[str, Any]) -> Repeat | None:
        """What `run` has kept for a dense call like this."""
        return self._repeats.find(_key_of(None, job, inputs), list(inputs.values()))

    def bound(self, known: Known, job: Job, inputs: dict[str, Any]) -> tuple[Execution, Library, list[View]]:
        check_plain(inputs)
        library = library_of(inputs["query"])
        views = [library.view(name, array) for name, array in inputs.items()]
        if isinstance(known, Longest) and all(view.place == HOST for view in views):
            known = check_tables(job, dict(zip(inputs, views, strict=True)), self._settings, known)
        kind = (job, known, library.takes_strides, *inputs, *[view[:2] for view in views])
        execution = self._executions.get(kind)
        if execution is None:
            named = dict(zip(inputs, views, strict=True))
            place = common_place({name: view.place for name, view in named.items()})
            operands = {name: view.layout for name, view in named.items()}
            call = described(job, operands, self._settings, known)
            call = call if library.takes_strides else call.contiguous()
            device = self._device_for(place)
            if call.is_empty:
                execution = without_kernels(call)
            else:
                execution = bind(call, self._program_for(call.variant, device), device)
            remember(self._executions, kind, execution)
        return execution, library, views
