"""A compiled program that can be run, checked, counted and stored."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any
from warnings import warn

import numpy as np

from layout_passes.diagnostics import CompileWarning
from layout_passes.host.code import HostProgram
from layout_passes.host.elements import Array, dtype_of, is_integer
from layout_passes.host.errors import RunError
from layout_passes.host.signature import MODEL_SCOPE, UNUSED, ValueType, checked_inputs
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.options import CompileOptions, check_choice, options_with
from layout_passes.pipelines.running.comparison import Comparison, compare, default_tolerance
from layout_passes.pipelines.running.inputs import with_sizes, with_values
from layout_passes.pipelines.running.saved import Saved, read_saved, write_saved
from layout_passes.pipelines.runtime.readers import DeviceTexts, device_texts, read_exports, read_host_program
from layout_passes.pipelines.source import Source, make_source, read_source
from layout_passes.pipelines.versions import version_warnings

if TYPE_CHECKING:
    import torch

    from layout_passes.pipelines.result import CompileResult
    from layout_passes.pipelines.runtime.simulated import Program
    from layout_passes.simulator.counting.counts import KernelCounts

DEVICES = ("sim", "hip", "cuda")
DEFAULT_TIME_LIMIT = 30.0

Parameters = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Runnable:
    """Make one with `from_file`, `from_string` or `load`. `run` and `count` do not need IREE's compiler.

    Where a method takes `function`, the default is `main`, or the program's only function. `parameters`
    holds the program's external parameters by `scope::key`, or by `key` where there is no scope.
    """

    vmfb: bytes = field(repr=False)
    _host: HostProgram = field(repr=False)
    _texts: DeviceTexts = field(repr=False)
    _source: Source
    _driver: str
    """The runtime's driver for the target it was compiled for."""
    _input_flags: tuple[str, ...]

    @staticmethod
    def from_file(
        path: str | os.PathLike[str], options: CompileOptions | None = None, **fields: Any
    ) -> Runnable:
        """Compiles as `compile_file` does."""
        return _compiled(read_source(path), options, fields)

    @staticmethod
    def from_string(text: str | bytes, options: CompileOptions | None = None, **fields: Any) -> Runnable:
        return _compiled(make_source(text), options, fields)

    @staticmethod
    def from_torch(
        module: torch.nn.Module,
        inputs: Sequence[Any] | Mapping[str, Any],
        options: CompileOptions | None = None,
        *,
        dynamic_shapes: Any = None,
        parameters: str | os.PathLike[str] | None = None,
        **fields: Any,
    ) -> Runnable:
        """Compiles as `compile_torch` does."""
        with NO_FORK:
            from layout_passes.pipelines.compile import torch_source

        options = options_with(options, fields)
        with torch_source(module, inputs, dynamic_shapes, parameters) as source:
            return _compiled(source, options, {})

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Runnable:
        """Reads what `save` wrote. It holds code that will run, so load only files you trust."""
        return Runnable(*read_saved(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_saved(
            path, Saved(self.vmfb, self._host, self._texts, self._source, self._driver, self._input_flags)
        )

    def random_inputs(
        self, dynamic_sizes: int | Sequence[int] = (), *, seed: int = 0, function: str | None = None
    ) -> list[Array]:
        """`dynamic_sizes` is one size for every `?` in the inputs' types, or a size for each in turn."""
        return with_values(with_sizes(input_types(self, function), dynamic_sizes), seed)

    def run(
        self,
        inputs: Sequence[Any],
        device: str = "sim",
        *,
        function: str | None = None,
        parameters: Parameters | None = None,
        time_limit: float | None = DEFAULT_TIME_LIMIT,
        progress: Callable[[float], None] | None = None,
    ) -> list[Array]:
        """The results for NumPy inputs. Raises RunError, or KernelFault where the simulator finds a fault.

        A simulation estimated to take over `time_limit` seconds is refused. `progress` is called during one
        with the fraction done.
        """
        session = self.session(device, parameters=parameters)
        return session.run(inputs, function=function, time_limit=time_limit, progress=progress)

    def session(
        self,
        device: str = "sim",
        *,
        parameters: Parameters | str | os.PathLike[str] | None = None,
        replay: bool = False,
    ) -> Session:
        """For several runs that share the weights, and the program's state, such as a cache.

        `parameters` may also be the file that `compile_torch` wrote. With `replay`, calls of the same shapes
        are one CUDA graph, and do not go through IREE's runtime.
        """
        check_device(self, device)
        if replay and device != "cuda":
            raise OptionError(f"replay=True is for the device cuda; leave it out for {device}")
        if isinstance(parameters, str | os.PathLike):
            archive = _runtime().read_parameter_archive(os.fspath(parameters))
            parameters = {f"{MODEL_SCOPE}::{key}": data for key, data in archive.items()}
        return Session(self, device, parameters, replay)

    def check(
        self,
        inputs: Sequence[Any],
        results: Sequence[Array],
        *,
        tolerance: float | None = None,
        function: str | None = None,
        parameters: Parameters | None = None,
    ) -> list[Comparison]:
        """Compares each result with the reference: the program's source, computed with NumPy in f32."""
        name = self._host.entry_point(function)
        expected, caveats = reference_results(self, name, inputs, parameters, tolerance)
        if len(results) != len(expected):
            raise RunError(f"@{name} has {len(expected)} results, but {len(results)} were given to check")
        comparisons = (compare(np.asarray(got), *each) for got, each in zip(results, expected, strict=True))
        return [replace(each, caveats=(*caveats, *each.caveats)) for each in comparisons]

    def count(
        self,
        inputs: Sequence[Any] | None = None,
        *,
        dynamic_sizes: int | Sequence[int] = (),
        function: str | None = None,
        parameters: Parameters | None = None,
    ) -> list[KernelCounts]:
        """What each launch executes. Without `inputs`, only their shapes are used, at any size."""
        check_device(self, "sim")
        if inputs is None:
            inputs = with_sizes(input_types(self, function), dynamic_sizes)
        counts: list[KernelCounts] = _simulator().count(
            self._program, inputs, function=function, parameters=parameters
        )
        return counts

    @cached_property
    def _program(self) -> Program:
        program: Program = _simulator().load_program(self._host, self._texts)
        return program


class Session:
    """A program that stays on its device from the first run on. It is for one thread at a time."""

    def __init__(self, runnable: Runnable, device: str, parameters: Parameters | None, replay: bool) -> None:
        self._runnable, self._device, self._parameters, self._replay = runnable, device, parameters, replay

    def run(
        self,
        inputs: Sequence[Any],
        *,
        function: str | None = None,
        time_limit: float | None = DEFAULT_TIME_LIMIT,
        progress: Callable[[float], None] | None = None,
    ) -> list[Array]:
        """As `Runnable.run`, from the state that the run before has left."""
        host = host_of(self._runnable)
        name = host.entry_point(function)
        if self._device == "sim":
            results = self._loaded.run(inputs, name, time_limit, progress)
        else:
            types = input_types(self._runnable, name)
            arrays = checked_inputs(name, types, inputs)
            results = self._loaded.call(name, arrays, types)
        # Both devices return a scalar as a Python number, which has lost its width.
        return [
            result if type.startswith("!") else result.astype(dtype_of(type))
            for result, type in zip(results, host.result_types(name), strict=True)
        ]

    @cached_property
    def _loaded(self) -> Any:
        if self._device == "sim":
            return _simulator().Simulation(program_of(self._runnable), self._parameters)
        if self._replay:
            with NO_FORK:
                from layout_passes.pipelines.runtime.replayed import ReplayedModule

            program = self._runnable
            return ReplayedModule(program.vmfb, program._host, program._texts, self._parameters)
        return _runtime().LoadedModule(self._runnable.vmfb, self._device, self._parameters)


def _runtime() -> ModuleType:
    with NO_FORK:
        from layout_passes.pipelines.runtime import vm

    return vm


def _simulator() -> ModuleType:
    with NO_FORK:
        from layout_passes.pipelines.runtime import simulated

    return simulated


def host_of(runnable: Runnable) -> HostProgram:
    return runnable._host


def program_of(runnable: Runnable) -> Program:
    return runnable._program


def input_types(runnable: Runnable, function: str | None) -> list[ValueType]:
    return runnable._host.signatures[runnable._host.entry_point(function)]


def reference_results(
    runnable: Runnable,
    name: str,
    inputs: Sequence[Any],
    parameters: Parameters | None,
    tolerance: float | None,
) -> tuple[list[tuple[Array, float]], tuple[str, ...]]:
    """What each result must be, with the error allowed, and what a match with them would not show."""
    with NO_FORK:
        from layout_passes.pipelines.reference import evaluate

    types = input_types(runnable, name)
    given = zip(checked_inputs(name, types, inputs), types, strict=True)
    arrays = [UNUSED if type == UNUSED else value for value, type in given]
    expected, results = evaluate(runnable._source, name, arrays, parameters, runnable._input_flags), []
    for wanted, floats in zip(expected.results, expected.floats, strict=True):
        by_type = default_tolerance([*(type.dtype for type in types), *map(dtype_of, floats), wanted.dtype])
        allowed = 0.0 if is_integer(wanted.dtype) else by_type if tolerance is None else tolerance
        results.append((wanted, allowed))
    return results, expected.caveats


def check_device(runnable: Runnable, device: str) -> None:
    check_choice("the device", device, DEVICES)
    if device not in ("sim", runnable._driver):
        raise RunError(
            f"the program was compiled for the device {runnable._driver}, so {device} cannot run it"
        )


def compile_runnable(
    source: Source, options: CompileOptions, **driver_options: Any
) -> tuple[Runnable, CompileResult]:
    """`driver_options` go to `compile_source`."""
    with NO_FORK:
        from layout_passes.pipelines.compile import compile_source

    flags = options.parsed_flags()
    if flags.outputs_mlir or flags.output_format != "vm-bytecode" or flags.compile_mode != "std":
        raise OptionError(
            "running needs a whole compile: drop --compile-to, --compile-mode and --output-format"
        )
    if flags.compile_from in ("executable-targets", "hal", "vm") or flags.split_input_file:
        raise OptionError("running needs one program with its kernels still to compile, and this is not one")
    input_flags = tuple(flag for flag in flags.library if flag.lstrip("-").startswith("iree-input-"))
    readers = {**driver_options.pop("readers", {}), "hal": read_host_program}
    if not flags.value("iree-rocm-target"):  # AMD's assembly tells all that the exports would.
        readers["executable-targets"] = read_exports
    result = compile_source(source, options, readers=readers, keep_intermediates=True, **driver_options)
    host = result.snapshots["hal"]
    texts = device_texts(result.intermediates, result.snapshots.get("executable-targets", {}))
    is_nvidia = flags.value("iree-cuda-target") or any(name.endswith(".ptx") for name in result.intermediates)
    return Runnable(result.output, host, texts, source, "cuda" if is_nvidia else "hip", input_flags), result


def _compiled(source: Source, options: CompileOptions | None, fields: dict[str, Any]) -> Runnable:
    runnable, result = compile_runnable(source, options_with(options, fields))
    for warning in (*version_warnings(), *result.warnings):
        warn(str(warning), CompileWarning, stacklevel=3)
    return runnable
