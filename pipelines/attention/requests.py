"""What the calls share: finding the engine and the program for some arrays, on some device."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from warnings import warn

from layout_passes.diagnostics import CompileWarning
from layout_passes.dialect.hardware import Hardware
from layout_passes.host.errors import RunError
from layout_passes.pipelines.attention import engines
from layout_passes.pipelines.attention.caller import Caller, check_tables, described
from layout_passes.pipelines.attention.compiled import Compiled, PlanCache, key_of
from layout_passes.pipelines.attention.inputs import ArraySpec, check_gradients, plain_inputs
from layout_passes.pipelines.attention.problem import Call
from layout_passes.pipelines.attention.settings import Longest, Settings
from layout_passes.pipelines.attention.variant import Job, Variant
from layout_passes.pipelines.errors import AttentionError, OptionError
from layout_passes.pipelines.options import KERNEL_VARIABLE, CompileOptions
from layout_passes.pipelines.runtime.arrays import is_tensor, library_of, meta_layout
from layout_passes.pipelines.runtime.cache import FOLDER_VARIABLE, SIZE_VARIABLE, Cache, cache_for
from layout_passes.pipelines.runtime.devices import (
    Destination,
    common_place,
    device_name,
    find_device,
    nearest_named,
    usual_name,
)
from layout_passes.pipelines.runtime.memory import HOST


@dataclass(frozen=True)
class AttentionSupport:
    """True if the call can be made. `reason` says why not, or why `engine` is not the first choice."""

    ok: bool
    engine: str | None
    reason: str

    def __bool__(self) -> bool:
        return self.ok


class Request:
    """Everything about a call but its arrays."""

    def __init__(
        self,
        settings: Settings,
        device: str | None,
        engine: str | None,
        options: CompileOptions | None,
        environment: tuple[str | None, ...],
    ) -> None:
        self.settings, self._device, self._options = settings, device, options or CompileOptions()
        for name in ("target", "plan", "emit_plan"):
            if getattr(self._options, name) is not None:
                raise AttentionError(
                    f"options.{name} does not apply to attention calls: use device= and plans"
                )
        if self._options.configs != "auto":
            raise AttentionError("attention calls need the planner, which options.configs turns off")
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
        inputs, causal_mask = plain_inputs(inputs, allow_meta=True)
        has_heads = self.settings.enable_gqa or any(len(getattr(x, "shape", ())) > 3 for x in inputs.values())
        operands, views = {}, {}
        for name, array in inputs.items():
            if is_tensor(array) and array.is_meta:
                operands[name] = meta_layout(array)
            elif isinstance(array, ArraySpec):
                operands[name] = array.layout(name, has_heads, is_packed=longest is not None)
            else:
                views[name] = library_of(array, name).view(name, array)
                operands[name] = views[name].layout
        if causal_mask and _is_any_length(inputs["query"]):
            causal_mask = causal_mask._replace(rows=operands["query"].shape[-2])
        if causal_mask and _is_any_length(inputs["key"]):
            causal_mask = causal_mask._replace(keys=operands["key"].shape[-2])
        place, known = (
            common_place({name: view.place for name, view in views.items()}),
            longest or causal_mask,
        )
        if longest and checks and place == HOST and len(views) == len(inputs):
            known = check_tables(job, views, self.settings, longest)
        calls = [described(job, operands, self.settings, known)]
        if backward:
            check_gradients(inputs)
            calls.append(described("backward", calls[0].for_backward(), self.settings, known))
        return calls, find_device(self._device, place)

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


def request_for(
    settings: Settings, device: Any, query: Any, engine: str | None, options: CompileOptions | None
) -> Request:
    if options is not None and not isinstance(options, CompileOptions):
        raise AttentionError(f"options is a {type(options).__name__}, but must be a CompileOptions")
    variable = os.environ.get
    environment = (variable(FOLDER_VARIABLE), variable(SIZE_VARIABLE), variable(KERNEL_VARIABLE))
    return _shared_request(settings, device_name(device, query), engine, options, environment)


def support(answer: Callable[[], AttentionSupport]) -> AttentionSupport:
    """No, if finding the answer raises what the call would."""
    try:
        return answer()
    except (AttentionError, OptionError, RunError) as error:
        return AttentionSupport(False, None, str(error))


def _frames_to_user() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level
