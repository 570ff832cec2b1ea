"""What the calls share: finding the engine and the program for some arrays, on some device."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from warnings import warn

from layout_passes.diagnostics import CompileWarning
from layout_passes.dialect.hardware import Hardware
from layout_passes.host.errors import RunError
from layout_passes.pipelines.attention import engines
from layout_passes.pipelines.attention.caller import Caller, Known, check_tables, described
from layout_passes.pipelines.attention.checks import NO_SEEDS
from layout_passes.pipelines.attention.compiled import Compiled, PlanCache, key_of
from layout_passes.pipelines.attention.inputs import (
    ArraySpec,
    check_gradients,
    check_plain,
    without_causal_bias,
)
from layout_passes.pipelines.attention.nested import as_packed, is_jagged
from layout_passes.pipelines.attention.problem import Call
from layout_passes.pipelines.attention.settings import Longest, Settings
from layout_passes.pipelines.attention.tensors import seeds_shape, stands_in
from layout_passes.pipelines.attention.variant import Job, Variant
from layout_passes.pipelines.errors import AttentionError, OptionError
from layout_passes.pipelines.options import KERNEL_VARIABLE, CompileOptions
from layout_passes.pipelines.runtime.arrays import View, is_tensor, library_of, meta_layout, place_of_tensor
from layout_passes.pipelines.runtime.cache import FOLDER_VARIABLE, SIZE_VARIABLE, Cache, cache_for
from layout_passes.pipelines.runtime.devices import (
    Destination,
    common_place,
    find_device,
    nearest_named,
    usual_name,
)
from layout_passes.pipelines.runtime.memory import HOST, ArrayLayout, Place


@dataclass(frozen=True)
class AttentionSupport:
    """True if the call can be made. `reason` says why not, or why `engine` is not the first choice."""

    ok: bool
    engine: str | None
    reason: str

    def __bool__(self) -> bool:
        return self.ok


class Recipe(NamedTuple):
    """A call's arguments but its arrays, checked. `device` is our name for it."""

    settings: Settings
    known: Known
    device: str | None
    engine: str | None
    options: CompileOptions | None


def check_options(options: CompileOptions) -> None:
    if not isinstance(options, CompileOptions):
        raise AttentionError(f"options is a {type(options).__name__}, but must be a CompileOptions")
    for name in ("target", "plan", "emit_plan"):
        if getattr(options, name) is not None:
            raise AttentionError(f"options.{name} does not apply to attention calls: use device= and plans")
    if options.configs != "auto":
        raise AttentionError("attention calls need the planner, which options.configs turns off")


class Request:
    """The programs of the calls that share their settings, device, engine and options."""

    def __init__(
        self,
        settings: Settings,
        device: str | None,
        engine: str | None,
        options: CompileOptions | None,
        environment: tuple[str | None, ...],
    ) -> None:
        self.settings, self._device, self._options = settings, device, options or CompileOptions()
        forced = "mma" if self._options.intrinsic else self._options.forced_kernel
        self._engine = engine or (None if forced == "auto" else forced)
        if self._options.intrinsic and self._engine != "mma":
            raise AttentionError(
                f"options.intrinsic needs the mma engine, but engine is '{engine}': drop one"
            )
        self._cache: Cache[Compiled] = cache_for(PlanCache, *environment[:2])
        self._programs = functools.lru_cache(maxsize=16)(self.program_for)
        self.caller = Caller(settings, functools.partial(find_device, device), self._programs)

    def support(
        self, inputs: dict[str, Any], backward: bool, longest: Longest | None = None
    ) -> AttentionSupport:
        calls, found = self._examine(inputs, "forward", backward, longest)
        if calls[-1].is_empty:
            return AttentionSupport(True, None, "the arrays are empty, so no kernel runs")
        choice = self.choose(calls[-1].variant.on(found.hardware), found)
        return AttentionSupport(True, choice.engines[0].name, choice.reason)

    def programs(
        self,
        inputs: dict[str, Any],
        return_lse: bool,
        backward: bool,
        longest: Longest | None = None,
        checks: bool = True,
    ) -> tuple[str, list[Compiled]]:
        """The device of a plan, and its programs. Without `checks`, lengths on the host are not looked at."""
        job: Job = "forward+lse" if return_lse or backward else "forward"
        calls, found = self._examine(inputs, job, backward, longest, checks)
        if calls[0].is_empty:
            raise AttentionError(
                "the arrays are empty: plan with ones that are not, and the plan takes these too"
            )
        return str(found), [self.program_for(call.variant, found) for call in calls]

    def _examine(
        self, inputs: dict[str, Any], job: Job, backward: bool, longest: Longest | None, checks: bool = True
    ) -> tuple[list[Call], Destination]:
        """The forward call, the backward one if asked for, and their device."""
        inputs, causal_mask = without_causal_bias(inputs)
        if is_jagged(inputs["query"]):
            inputs, longest = as_packed(inputs)
        operands, views, place = self._layouts(inputs, longest is not None)
        if causal_mask and _is_any_length(inputs["query"]):
            causal_mask = causal_mask._replace(rows=operands["query"].shape[-2])
        if causal_mask and _is_any_length(inputs["key"]):
            causal_mask = causal_mask._replace(keys=operands["key"].shape[-2])
        query, known = inputs["query"], longest or causal_mask
        if self.settings.dropout:
            if not (is_tensor(query) or isinstance(query, ArraySpec)):
                raise AttentionError(NO_SEEDS)
            operands["seeds"] = ArrayLayout.dense(seeds_shape(operands, self.settings.enable_gqa), "int64")
        if longest and checks and place == HOST and len(views) == len(operands):
            known = check_tables(job, views, self.settings, longest)
        calls = [described(job, operands, self.settings, known)]
        if backward:
            check_gradients(inputs)
            job = "backward+mask" if getattr(inputs.get("attn_mask"), "requires_grad", False) else "backward"
            calls.append(described(job, calls[0].for_backward(), self.settings, known))
        return calls, find_device(self._device, place)

    def _layouts(
        self, inputs: dict[str, Any], is_packed: bool
    ) -> tuple[dict[str, ArrayLayout], dict[str, View], Place | None]:
        """Of all the inputs, with views of those that have memory, and where they are."""
        check_plain({name: array for name, array in inputs.items() if not stands_in(array)})
        has_heads = self.settings.enable_gqa or any(len(getattr(x, "shape", ())) > 3 for x in inputs.values())
        operands, views, places = {}, {}, {}
        for name, array in inputs.items():
            if stands_in(array):
                operands[name], places[name] = meta_layout(array), place_of_tensor(array)
            elif isinstance(array, ArraySpec):
                operands[name] = array.layout(name, has_heads, is_packed)
            else:
                views[name] = library_of(array, name).view(name, array)
                operands[name], places[name] = views[name][:2]
        return operands, views, common_place({name: place for name, place in places.items() if place})

    def for_any_length(self, job: Job, inputs: dict[str, Any], known: Known) -> list[Compiled]:
        """The program of one job, and those that the same call would need with other lengths."""
        operands, _, place = self._layouts(inputs, isinstance(known, Longest))
        call, device = described(job, operands, self.settings, known), find_device(self._device, place)
        variants = () if call.is_empty else call.variant.for_other_lengths()
        return [self._programs(variant, device) for variant in variants]

    def choose(self, variant: Variant, device: Destination) -> engines.Choice:
        return engines.choose(variant, device.hardware, self._engine, self._options.intrinsic)

    def program_for(self, variant: Variant, device: Destination) -> Compiled:
        variant = variant.on(device.hardware)
        options = replace(self._options, target=usual_name(device.hardware))
        key = key_of(variant, self._engine, options)
        try:
            compiled = self._cache.get(
                key, lambda: engines.build(variant, self.choose(variant, device), options)
            )
        except ModuleNotFoundError as missing:
            if (found := self._stand_in(variant, device.hardware)) is None:
                raise AttentionError(
                    f"the plan cache has no {variant.job} program for these arguments, and {missing}, "
                    "or fill the cache elsewhere with plan_attention"
                ) from None
            compiled = found
        for message in compiled.warnings:
            warn(message, CompileWarning, stacklevel=_frames_to_user())
        return compiled

    def _stand_in(self, variant: Variant, hardware: Hardware) -> Compiled | None:
        """Without the compiler, a cached program for more lengths will do, or one for another product."""
        for other, wider in itertools.product((hardware, *nearest_named(hardware)), variant.widenings()):
            options = replace(self._options, target=usual_name(other))
            if found := self._cache.find(key_of(wider, self._engine, options)):
                if other.arch != hardware.arch:
                    lack = f"lacks the instructions of {hardware.arch}"
                elif other.units != hardware.units:
                    lack = f"has {other.units} units, not {hardware.units}"
                else:
                    return found
                note = (
                    f"this attention was planned for {other.name}, which {lack}: "
                    f"fill the cache for '{hardware.device}:{hardware.name}'"
                )
                return replace(found, warnings=[*found.warnings, note])
        return None


def _is_any_length(array: Any) -> bool:
    return isinstance(array, ArraySpec) and None in array.shape[-2:-1]


_shared_request = functools.lru_cache(maxsize=64)(Request)


def request_for(recipe: Recipe) -> Request:
    settings, _, device, engine, options = recipe
    if options is not None:
        check_options(options)
    variable = os.environ.get
    environment = (variable(FOLDER_VARIABLE), variable(SIZE_VARIABLE), variable(KERNEL_VARIABLE))
    return _shared_request(settings, device, engine, options, environment)


def support(answer: Callable[[], AttentionSupport]) -> AttentionSupport:
    """No, if finding the answer raises what the call would."""
    try:
        return answer()
    except (AttentionError, OptionError, RunError) as error:
        return AttentionSupport(False, None, str(error))


def _frames_to_user() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__package__")).startswith(__package__):
        level, frame = level + 1, frame.f_back
    return level
