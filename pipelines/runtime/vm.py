"""Runs a vmfb with IREE's runtime."""

from __future__ import annotations

import ctypes
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from iree import runtime

from layout_passes.host.elements import Array, from_storage, is_integer, to_storage
from layout_passes.host.errors import InputError, RunError
from layout_passes.host.signature import Input, ValueType
from layout_passes.pipelines.forks import NO_FORK, claim_driver, is_inherited
from layout_passes.pipelines.runtime.devices import usual_name, wrong_gpu
from layout_passes.pipelines.runtime.drivers import open_gpu
from layout_passes.pipelines.runtime.libraries import (
    HIP_PATH_VARIABLE,
    NEEDS,
    hip_library_names,
    load_library,
)

_ELEMENT_TYPES = {
    "i1": "BOOL_8",
    "index": "INT_64",
    **{f"{sign}i{bits}": f"{sign.upper()}INT_{bits}" for sign in ("", "s", "u") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    "bf16": "BFLOAT_16",
    "f8E4M3FN": "FLOAT_8_E4M3_FN",
    "f8E4M3FNUZ": "FLOAT_8_E4M3_FNUZ",
    "f8E5M2": "FLOAT_8_E5M2",
    "f8E5M2FNUZ": "FLOAT_8_E5M2_FNUZ",
    "f8E8M0FNU": "FLOAT_8_E8M0_FNU",
    "complex<f32>": "COMPLEX_64",
    "unused": "INT_8",
}
_NARROW_INTEGERS = [f"{sign}i{bits}" for sign in ("", "s", "u") for bits in range(2, 8)]
# What `vm.fail` raises: a status code and the program's own message, which a stack trace may follow.
_PROGRAM_STOPS = re.compile(
    r"Error invoking function: <vm>:0: \w+; (?P<message>.*?)(; )?(\n\[ ?\d+\] .*|\s*)\Z", re.DOTALL
)


@contextmanager
def _explained(what: str, remedy: str = "") -> Iterator[None]:
    """The runtime raises one of several built-in types, with a source position and a trace in the text."""
    try:
        yield
    except (RuntimeError, ValueError, LookupError, NotImplementedError) as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        if stop := _PROGRAM_STOPS.match(str(error)):
            raise InputError(f"the program stops with: {stop['message']}") from None
        clauses = [clause for clause in lines[0].split(": ") if ".c:" not in clause and ".cc:" not in clause]
        cause = ": ".join(clauses)[:500].rstrip(": ")
        raise RunError(f"{what}{remedy}. IREE's runtime says: {cause}") from None


def open_device(driver: str) -> Any:
    if driver in NEEDS:
        claim_driver(driver)
    elif driver == "local-task" and is_inherited(driver):
        driver = "local-sync"  # The same work, without the threads that only the parent has.
    with NO_FORK:
        return _device(driver)


@cache
def _device(driver: str) -> Any:
    if driver == "cuda":
        load_library(driver, ["libcuda.so"])  # By IREE's name for it. IREE would drop the loader's error.
    remedy = f"; it needs {NEEDS[driver]}, or use --device=sim" if driver in NEEDS else ""
    with _explained(f"cannot open the device {driver}", remedy):
        device = (_hip_driver() if driver == "hip" else runtime.get_driver(driver)).create_default_device()
    # A forked child must never close it, as that would wait for those threads.
    os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(device)))
    return device


def _hip_driver() -> Any:
    """On its own, IREE would look only for the bare name libamdhip64.so."""
    library = load_library("hip", hip_library_names())
    given = os.environ.get(HIP_PATH_VARIABLE)
    os.environ[HIP_PATH_VARIABLE] = f"file:{library._name}"
    try:
        return runtime.get_driver("hip")
    finally:
        del os.environ[HIP_PATH_VARIABLE]
        if given is not None:
            os.environ[HIP_PATH_VARIABLE] = given


def read_parameter_archive(path: str) -> dict[str, Array]:
    """The bytes of each entry of an .irpa, .safetensors or .gguf file."""
    index = runtime.ParameterIndex()
    with _explained(f"cannot read parameters from '{path}'"):
        index.load(path)
        return {
            key: np.resize(np.frombuffer(entry.splat_pattern, np.uint8), entry.length)
            if entry.is_splat
            else np.array(entry.file_view, np.uint8)
            for key, entry in index.items()
        }


def check_is_for_this_gpu(vmfb: bytes) -> None:
    """sm_80 code runs on every GPU that we take. Of sm_90a code, the driver would say only that it is bad."""
    if b".target sm_90a" in vmfb:
        gpu = open_gpu("cuda", 0)
        if why := wrong_gpu("sm_90a", gpu.hardware, gpu.product):
            raise RunError(f"{why}: compile with --target={usual_name(gpu.hardware)}")


class LoadedModule:
    """A vmfb on a device, with its parameters."""

    def __init__(self, vmfb: bytes, driver: str, parameters: Mapping[str, Array] | None = None) -> None:
        if driver == "cuda":
            check_is_for_this_gpu(vmfb)
        self.device = open_device(driver)
        instance = runtime.VmInstance()
        with _explained(f"cannot load the program on the device {driver}"):
            self.module = runtime.VmModule.copy_buffer(instance, vmfb)
            providers = runtime.create_io_parameters_module(instance, *_providers(parameters or {}))
            self.context = runtime.VmContext(
                instance, [providers, runtime.create_hal_module(instance, self.device), self.module]
            )

    def call(self, function: str, inputs: Sequence[Input], types: Sequence[ValueType]) -> list[Array]:
        results = self.bound(function, inputs, types)()
        with _explained(f"@{function} failed"):
            return self.on_host(results)

    def bound(self, function: str, inputs: Sequence[Input], types: Sequence[ValueType]) -> Callable[[], Any]:
        """Uploads the inputs, for a call that can be repeated. That leaves its results on the device."""
        arguments = runtime.VmVariantList(len(inputs))
        with _explained(f"@{function} failed"):
            for value, type in zip(inputs, types, strict=True):
                if isinstance(value, ValueType):
                    raise InputError("running on a device needs the inputs' values, not only their types")
                if type.is_tensor:
                    arguments.push_ref(self._upload(value, type).ref)
                elif is_integer(value.dtype):
                    arguments.push_int(int(value))
                else:
                    arguments.push_float(float(value))

        def invoke() -> Any:
            results = runtime.VmVariantList(1)
            with _explained(f"@{function} failed"):
                self.context.invoke(self.module.lookup_function(function), arguments, results)
            return results

        return invoke

    def on_host(self, results: Any) -> list[Array]:
        return [self._download(results.get_variant(number)) for number in range(len(results))]

    def _upload(self, array: Array, type: ValueType) -> Any:
        buffer = self.device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL,
            allowed_usage=runtime.BufferUsage.DEFAULT,
            device=self.device,
            buffer=to_storage(array),
        )
        return runtime.HalBufferView(buffer, array.shape, _element_type(type.element))

    def _download(self, value: Any) -> Array:
        if not isinstance(value, runtime.VmRef):
            return np.asarray(value)
        view = value.deref(runtime.HalBufferView)
        element = next(
            (
                name
                for name in (*_ELEMENT_TYPES, *_NARROW_INTEGERS)
                if _element_type(name) == int(view.element_type)
            ),
            None,
        )
        if element is None:
            raise RunError(
                f"results of the runtime's element type {int(view.element_type):#x} are not supported"
            )
        # As bytes, because the runtime's arrays do not know every type.
        size = ValueType(element, tuple(view.shape)).nbytes
        raw = runtime.HalBufferView(view.get_buffer(), [size], runtime.HalElementType.UINT_8)
        data = np.array(runtime.DeviceArray(self.device, raw).to_host())
        return from_storage(data, element, tuple(view.shape))


def _element_type(element: str) -> int:
    if element in _NARROW_INTEGERS:
        sign, _, bits = element.partition("i")
        return _element_type(f"{sign}i8") - 8 + int(bits)  # The low byte of a code is the width.
    return int(getattr(runtime.HalElementType, _ELEMENT_TYPES[element]))


def _providers(parameters: Mapping[str, Array]) -> list[Any]:
    indices: dict[str, Any] = defaultdict(runtime.ParameterIndex)
    for name, value in parameters.items():
        scope, _, key = name.rpartition("::")
        indices[scope].add_buffer(key, to_storage(value))
    return [index.create_provider(scope=scope) for scope, index in indices.items()]
