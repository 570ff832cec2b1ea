"""A compiled attention that can be executed, saved, and loaded where there is no compiler."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, ParamSpec, Self

from layout_passes import __version__
from layout_passes.dialect.products import architectures_run_by, portable
from layout_passes.pipelines.attention.caller import Caller
from layout_passes.pipelines.attention.compiled import Compiled, Unreadable, pack, unpack
from layout_passes.pipelines.attention.execution import OnGpu
from layout_passes.pipelines.attention.inputs import named_inputs, packed_inputs, wants_lse
from layout_passes.pipelines.attention.settings import Settings, is_array, longest_of
from layout_passes.pipelines.attention.variant import Job, Variant
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.files import write_or_raise
from layout_passes.pipelines.runtime.arrays import is_tensor
from layout_passes.pipelines.runtime.devices import Destination, device_name, find_device
from layout_passes.pipelines.runtime.memory import HOST, Place

_REMEDIES = {"forward+lse": "return_lse=True or backward=True", "backward": "backward=True"}

_Arguments = ParamSpec("_Arguments")


def outside_torch_compile(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """Makes torch.compile break its graph and call `function` on real tensors, as a plan is no operator."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return call


def _check_not_traced(torch: Any) -> None:
    """A tracer would record the result's allocation and miss the launch, and so replay garbage."""
    modes = torch._C._TorchDispatchModeKey
    is_recording = torch._C._len_torch_dispatch_stack() and any(
        torch._C._get_dispatch_mode(mode) is not None for mode in (modes.PROXY, modes.FAKE)
    )
    if is_recording or torch.jit.is_tracing():
        raise AttentionError(
            "torch is tracing this call, and cannot see a plan's kernels: call scaled_dot_product_attention "
            "or varlen_attn instead"
        )


class _Plan:
    _is_packed: ClassVar[bool]

    def __init__(self, settings: Settings, device: str, programs: Sequence[Compiled]) -> None:
        self._settings, self._device, self._programs = settings, device, tuple(programs)
        self._callers: dict[str | None, Caller] = {}

    def __repr__(self) -> str:
        jobs = ", ".join(f"{program.variant.job} by {program.engine}" for program in self._programs)
        return f"<{type(self).__name__} for {self.target}: {jobs}>"

    @property
    def target(self) -> str:
        return self._programs[0].target

    @property
    def engine(self) -> str:
        """That of the forward pass."""
        return self._programs[0].engine

    @property
    def compiler_version(self) -> str:
        return self._programs[0].compiler_version

    def save(self, path: str | os.PathLike[str]) -> None:
        header = {"library": __version__, "settings": self._settings._asdict(), "device": self._device}
        write_or_raise(path, pack(header, self._programs), AttentionError)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. It holds code that will run, so load only files you trust."""
        try:
            header, programs = unpack(Path(path).read_bytes())
            settings = Settings(**header["settings"])
            plan = cls(
                settings._replace(window=(settings.window[0], settings.window[1])), header["device"], programs
            )
        except OSError as error:
            raise AttentionError(f"cannot read '{path}': {error.strerror or error}") from None
        except Unreadable as reason:
            raise AttentionError(f"'{path}' {reason}; build the plan again") from None
        except KeyError:
            raise AttentionError(f"'{path}' is a cache entry, not a saved plan") from None
        if bool(programs[0].variant.chunk) != cls._is_packed:
            kind = "AttentionPlan" if cls._is_packed else "VarlenPlan"
            raise AttentionError(f"'{path}' is a plan for the other call; read it with {kind}.load")
        return plan

    def _caller(self, device: Any, query: Any) -> Caller:
        if is_tensor(query):
            _check_not_traced(sys.modules["torch"])
        name = device_name(device, query)
        if name not in self._callers:
            self._callers[name] = Caller(
                self._settings, functools.partial(self._device_for, name), self._program_for
            )
        return self._callers[name]

    def _device_for(self, name: str | None, place: Place | None) -> Destination:
        if name is None and place == HOST:
            name = self._device
        if name == "sim":
            name = f"sim:{self.target}"
        device = find_device(name, place)
        if self.target not in architectures_run_by(device.target):
            raise AttentionError(
                f"the plan is for {self.target}, so it cannot run on {device}: build one for that"
            )
        # An H100 runs a plan for sm_80 as any other NVIDIA GPU does.
        return device if device.target == self.target else replace(device, hardware=portable(device.hardware))

    def _program_for(self, variant: Variant, _: Destination) -> Compiled:
        programs = [each for each in self._programs if each.variant.job.startswith(variant.job)]
        if not programs:
            raise AttentionError(
                f"the plan has no {variant.job} pass: build it with {_REMEDIES[variant.job]}"
            )
        if program := next((each for each in programs if not each.variant.misfit(variant)), None):
            return program
        raise AttentionError(
            f"the plan does not fit these arrays, as {programs[-1].variant.misfit(variant)}; build one from "
            "arrays like these, or from ArraySpecs with None for the lengths"
        )


def _arrays(*scales: Any) -> tuple[Any, ...]:
    if any(each is not None and not is_array(each) for each in scales):
        raise AttentionError(
            "a plan keeps the numbers for k_scale and v_scale that it was made with: leave them out, or "
            "make it with arrays and pass arrays"
        )
    return scales


class AttentionPlan(_Plan):
    """Make one with `plan_attention` or `load`. It takes any batch size and lengths, and never compiles."""

    _is_packed = False

    @outside_torch_compile
    def execute(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        *,
        return_lse: bool = False,
        sinks: Any = None,
        alibi_slopes: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        device: Any = None,
    ) -> Any:
        """As `scaled_dot_product_attention`. Host arrays go to the device that the plan was made for."""
        inputs = named_inputs(query, key, value, attn_mask, sinks, alibi_slopes, *_arrays(k_scale, v_scale))
        return self._caller(device, query).attend(inputs, return_lse)

    @outside_torch_compile
    def backward(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        *,
        output: Any,
        lse: Any,
        grad_output: Any,
        grad_lse: Any = None,
        sinks: Any = None,
        alibi_slopes: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        device: Any = None,
    ) -> tuple[Any, ...]:
        """The gradients of query, key, value and any sinks, given the two results of `execute`."""
        inputs = named_inputs(query, key, value, attn_mask, sinks, alibi_slopes, *_arrays(k_scale, v_scale))
        saved = {"output": output, "grad_output": grad_output, "lse": lse, "grad_lse": grad_lse}
        return tuple(self._caller(device, query).gradients(inputs, saved))


class VarlenPlan(_Plan):
    """Make one with `plan_varlen` or `load`. It takes any number of sequences, and never compiles."""

    _is_packed = True

    @outside_torch_compile
    def execute(
        self,
        query: Any,
        key: Any,
        value: Any,
        cu_seq_q: Any,
        cu_seq_k: Any,
        max_q: int,
        max_k: int,
        *,
        return_aux: Any = None,
        seqused_k: Any = None,
        block_table: Any = None,
        num_splits: int | None = None,
        sinks: Any = None,
        alibi_slopes: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        device: Any = None,
    ) -> Any:
        """As `varlen_attn`. Host arrays go to the device that the plan was made for."""
        tables, scales = (cu_seq_q, cu_seq_k, seqused_k, block_table), _arrays(k_scale, v_scale)
        inputs = packed_inputs(query, key, value, *tables, sinks, alibi_slopes, *scales)
        longest = longest_of(max_q, max_k, num_splits)
        return self._caller(device, query).attend(inputs, wants_lse(return_aux), longest)

    @outside_torch_compile
    def backward(
        self,
        query: Any,
        key: Any,
        value: Any,
        cu_seq_q: Any,
        cu_seq_k: Any,
        max_q: int,
        max_k: int,
        *,
        output: Any,
        lse: Any,
        grad_output: Any,
        grad_lse: Any = None,
        sinks: Any = None,
        alibi_slopes: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        device: Any = None,
    ) -> tuple[Any, ...]:
        """The gradients of query, key, value and any sinks, given the two results of `execute`."""
        tables, scales = (cu_seq_q, cu_seq_k, None, None), _arrays(k_scale, v_scale)
        inputs = packed_inputs(query, key, value, *tables, sinks, alibi_slopes, *scales)
        saved = {"output": output, "grad_output": grad_output, "lse": lse, "grad_lse": grad_lse}
        return tuple(self._caller(device, query).gradients(inputs, saved, longest_of(max_q, max_k, None)))


def kernel_seconds(plan: AttentionPlan, job: Job, inputs: dict[str, Any], device: str) -> float:
    """The time of one call's kernels on a GPU, for host arrays by name."""
    execution, _, views = plan._caller(device, inputs["query"]).bound(None, job, inputs)
    if not isinstance(execution, OnGpu):
        raise AttentionError(f"only kernels on a GPU can be timed, and this call on {device} has none")
    return execution.seconds(views)
