"""NVIDIA's driver API and AMD's HIP, through ctypes: enough to launch a kernel on a stream of the caller's.

IREE's runtime would run it on a stream of its own.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_void_p
from typing import Any, ClassVar

from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.products import for_device
from layout_passes.host.code import name_in_ptx
from layout_passes.host.errors import RunError
from layout_passes.pipelines.forks import claim_driver
from layout_passes.pipelines.runtime.libraries import NEEDS, hip_library_names, load_library

_PARAMETERS, _PARAMETER_BYTES = 1, 2
_NAME_BYTES = 256


class Gpu:
    """One device. Use it in a `with` block, which makes it current and then restores what was."""

    kind: ClassVar[str]
    default_stream: ClassVar[int]
    """DLPack's number for the default stream, which the driver takes too."""
    _names: ClassVar[dict[str, str]]
    _end_of_extras: ClassVar[int]

    def __init__(self, index: int) -> None:
        self.index = index
        self._library = load_library(self.kind, self._library_names())
        if lacking := [name for name in self._names.values() if not hasattr(self._library, name)]:
            raise RunError(
                f"the device {self.kind} needs {NEEDS[self.kind]}, but {self._library._name} has no "
                f"{lacking[0]}: install a newer one"
            )
        self._modules: dict[bytes, c_void_p] = {}
        self._functions: dict[tuple[bytes, str], c_void_p] = {}
        self._loading = threading.Lock()
        self._launch = getattr(self._library, self._names["launch"])
        try:
            self._call("start", 0)
            count = self._integer("count")
        except RunError as error:
            raise RunError(f"the device {self.kind} needs {NEEDS[self.kind]}, but {error}") from None
        if index >= count:
            raise RunError(f"there is no device {self.kind}:{index}: the driver sees {count}")
        self.driver_version = self._integer("version")
        self.product, self.hardware = self._identify()

    def _library_names(self) -> list[str]:
        raise NotImplementedError

    def _identify(self) -> tuple[str, Hardware]:
        """The driver's name for the GPU, and the record that is sized as it is."""
        raise NotImplementedError

    def _error_text(self, status: int) -> bytes | None:
        raise NotImplementedError

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *_: object) -> None:
        raise NotImplementedError

    def _allow_shared_memory(self, function: c_void_p, size: int) -> None:
        """Only NVIDIA's driver has to be asked."""

    def _call(self, job: str, *arguments: Any) -> None:
        self.call(self._names[job], *arguments)

    def call(self, name: str, *arguments: Any) -> None:
        """A function of the driver's, by its own name."""
        claim_driver(self.kind)
        self._check(name, getattr(self._library, name)(*arguments))

    def _integer(self, job: str, *arguments: Any) -> int:
        answer = c_int()
        self._call(job, byref(answer), *arguments)
        return answer.value

    def _check(self, name: str, status: int) -> None:
        if status:
            text = (self._error_text(status) or b"unknown error").decode(errors="replace")
            raise RunError(f"{name} failed: {text} (error {status})")

    def function(self, image: bytes, name: str, shared_bytes: int) -> c_void_p:
        """A kernel. Its module is never unloaded, as a stream or a captured graph may still refer to it."""
        if (image, name) not in self._functions:
            module, function = c_void_p(), c_void_p()
            with self, self._loading:
                if image not in self._modules:
                    self._call("load", byref(module), image)
                    self._modules[image] = module
                symbol = name_in_ptx(name) if self.kind == "cuda" else name
                self._call("function", byref(function), self._modules[image], symbol.encode())
                self._allow_shared_memory(function, shared_bytes)
            self._functions[image, name] = function
        return self._functions[image, name]

    def launcher(
        self, function: c_void_p, sizes: Sequence[int], buffers: int, constants: Sequence[int]
    ) -> Callable[[int, Sequence[int]], None]:
        """A function of a stream and the buffers' addresses. `sizes` are grid, workgroup and shared bytes."""
        words = struct.pack(f"{len(constants)}I", *constants)
        # The driver's list of extras, then the two things that it points at: a size, and the parameters.
        layout, size = struct.Struct(f"5QQ{buffers}Q{len(words)}s"), 8 * buffers + len(words)
        sizes = tuple(map(int, sizes))
        new_block = ctypes.c_uint64 * (layout.size // 8 + 1)

        def launch(stream: int, addresses: Sequence[int]) -> None:
            block = new_block()
            start = ctypes.addressof(block)
            extras = (_PARAMETERS, start + 48, _PARAMETER_BYTES, start + 40, self._end_of_extras)
            layout.pack_into(block, 0, *extras, size, *addresses, words)
            # With no `argtypes` the call is quicker. The sizes fit the int that ctypes then passes.
            if status := self._launch(function, *sizes, c_void_p(stream), None, block):
                self._check(self._names["launch"], status)

        return launch

    def allocate(self, size: int) -> Allocation:
        pointer = c_void_p()
        self._call("allocate", byref(pointer), c_size_t(max(size, 1)))
        allocation = Allocation(pointer.value or 0)
        weakref.finalize(allocation, self._free, pointer, os.getpid()).atexit = False
        return allocation

    def _free(self, pointer: c_void_p, owner: int) -> None:
        if os.getpid() != owner:  # A forked child has only the number.
            return
        with self:  # Whoever took the array may have queued work on it, on any stream.
            self._call("wait for all")
            self._call("free", pointer)

    def upload(self, pointer: int, source: int, size: int) -> None:
        self._call("upload", c_void_p(pointer), c_void_p(source), c_size_t(size))

    def download(self, target: int, pointer: int, size: int) -> None:
        self._call("download", c_void_p(target), c_void_p(pointer), c_size_t(size))

    def wait(self, stream: int) -> None:
        self._call("wait", c_void_p(stream))

    def fill(self, stream: int, pointer: int, byte: int, size: int) -> None:
        self._call("fill", c_void_p(pointer), c_ubyte(byte), c_size_t(size), c_void_p(stream))

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        self._call("copy", c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))

    def event(self) -> c_void_p:
        """A place for a time on the device's clock. It lasts as long as the process."""
        event = c_void_p()
        self._call("event", byref(event), 0)
        return event

    def record(self, stream: int, event: c_void_p) -> None:
        self._call("record", event, c_void_p(stream))

    def microseconds(self, start: c_void_p, end: c_void_p) -> float:
        """Between two events that the stream has passed."""
        milliseconds = c_float()
        self._call("elapsed", byref(milliseconds), start, end)
        return 1000 * milliseconds.value


class Allocation:
    """Device memory, freed when this object is."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer


class _Cuda(Gpu):
    kind, default_stream, _end_of_extras = "cuda", 1, 0
    _names: ClassVar[dict[str, str]] = {
        "start": "cuInit",
        "count": "cuDeviceGetCount",
        "version": "cuDriverGetVersion",
        "device": "cuDeviceGet",
        "name": "cuDeviceGetName",
        "attribute": "cuDeviceGetAttribute",
        "context": "cuDevicePrimaryCtxRetain",
        "push": "cuCtxPushCurrent_v2",
        "pop": "cuCtxPopCurrent_v2",
        "load": "cuModuleLoadData",
        "function": "cuModuleGetFunction",
        "configure": "cuFuncSetAttribute",
        "launch": "cuLaunchKernel",
        "allocate": "cuMemAlloc_v2",
        "free": "cuMemFree_v2",
        "upload": "cuMemcpyHtoD_v2",
        "download": "cuMemcpyDtoH_v2",
        "wait": "cuStreamSynchronize",
        "wait for all": "cuCtxSynchronize",
        "fill": "cuMemsetD8Async",
        "copy": "cuMemcpyDtoDAsync_v2",
        "event": "cuEventCreate",
        "record": "cuEventRecord",
        "elapsed": "cuEventElapsedTime",  # Drivers before CUDA 12.8 have no `_v2`.
    }
    # Of cuda.h's CUdevice_attribute, and one of its CUfunction_attribute.
    _UNITS, _MAJOR, _MINOR, _SHARED_BYTES_PER_UNIT, _MOST_SHARED_BYTES = 16, 75, 76, 81, 97
    _DYNAMIC_SHARED_BYTES = 8
    _VERSION_12_5 = 12050  # The first driver that reads PTX 8.5, which sm_90a kernels are written in.

    def _library_names(self) -> list[str]:
        return ["libcuda.so.1"]

    def _attribute(self, number: int) -> int:
        return self._integer("attribute", number, self._device)

    def _identify(self) -> tuple[str, Hardware]:
        self._device, self._context = self._integer("device", self.index), c_void_p()
        major, minor = self._attribute(self._MAJOR), self._attribute(self._MINOR)
        if major < 8:
            name = f"sm_{major}{minor}"
            raise RunError(f"the device cuda:{self.index} is an {name}, and the kernels need sm_80 or later")
        self._call("context", byref(self._context), self._device)
        text = ctypes.create_string_buffer(_NAME_BYTES)
        self._call("name", text, _NAME_BYTES, self._device)
        product = text.value.decode(errors="replace")
        # Unlike sm_80 code, sm_90a code runs on no later GPU.
        runs_sm_90a = (major, minor) == (9, 0) and self.driver_version >= self._VERSION_12_5
        return product, for_device(
            "sm_90a" if runs_sm_90a else "sm_80",
            product=product,
            units=self._attribute(self._UNITS),
            shared_bytes_per_workgroup=self._attribute(self._MOST_SHARED_BYTES),
            shared_bytes_per_unit=self._attribute(self._SHARED_BYTES_PER_UNIT),
        )

    def _error_text(self, status: int) -> bytes | None:
        text = c_char_p()
        self._library.cuGetErrorString(status, byref(text))
        return text.value

    def __enter__(self) -> None:
        self._call("push", self._context)

    def __exit__(self, *_: object) -> None:
        self._call("pop", byref(c_void_p()))

    def _allow_shared_memory(self, function: c_void_p, size: int) -> None:
        if size > (most := self._attribute(self._MOST_SHARED_BYTES)):
            raise RunError(
                f"the kernel needs {size} bytes of shared memory, and cuda:{self.index} has {most}: "
                f"plan for the device 'cuda:{self.hardware.name}'"
            )
        self._call("configure", function, self._DYNAMIC_SHARED_BYTES, size)


class _Hip(Gpu):
    kind, default_stream, _end_of_extras = "hip", 0, 3
    _names: ClassVar[dict[str, str]] = {
        "start": "hipInit",
        "count": "hipGetDeviceCount",
        "version": "hipRuntimeGetVersion",
        "attribute": "hipDeviceGetAttribute",
        "properties": "hipGetDevicePropertiesR0600",
        "current": "hipGetDevice",
        "choose": "hipSetDevice",
        "load": "hipModuleLoadData",
        "function": "hipModuleGetFunction",
        "launch": "hipModuleLaunchKernel",
        "allocate": "hipMalloc",
        "free": "hipFree",
        "upload": "hipMemcpyHtoD",
        "download": "hipMemcpyDtoH",
        "wait": "hipStreamSynchronize",
        "wait for all": "hipDeviceSynchronize",
        "fill": "hipMemsetD8Async",
        "copy": "hipMemcpyDtoDAsync",
        "event": "hipEventCreateWithFlags",
        "record": "hipEventRecord",
        "elapsed": "hipEventElapsedTime",
    }
    _PROPERTIES_BYTES = 8192
    _UNITS, _MOST_SHARED_BYTES, _CHIPLETS = 63, 74, 10018  # Of hip_runtime_api.h's hipDeviceAttribute_t.
    _VERSION_7 = 70_000_000
    _thread = threading.local()

    def _library_names(self) -> list[str]:
        return hip_library_names()

    def _identify(self) -> tuple[str, Hardware]:
        properties = ctypes.create_string_buffer(self._PROPERTIES_BYTES)
        self._call("properties", properties, self.index)
        # After the product's name, `gcnArchName` is the only text. Looking for it needs no struct layout.
        found = re.search(rb"gfx[0-9a-f]+", properties.raw[_NAME_BYTES:])
        target = found[0].decode() if found else "GPU of unknown architecture"
        if target not in HARDWARE:
            known = ", ".join(name for name in HARDWARE if name.startswith("gfx"))
            raise RunError(
                f"the device hip:{self.index} is a {target}, and there are kernels only for {known}"
            )
        units, shared = (
            self._integer("attribute", n, self.index) for n in (self._UNITS, self._MOST_SHARED_BYTES)
        )
        # On RDNA a unit is a WGP. HIP counts those, unless it is told to count their two CUs.
        if HARDWARE[target].matrix_op == "wmma" and os.environ.get("GPU_ENABLE_WGP_MODE") in ("0", "false"):
            units //= 2
        # An older HIP would keep its refusal as the thread's last error, which PyTorch then raises.
        knows_chiplets = self.driver_version >= self._VERSION_7
        chiplets = self._integer("attribute", self._CHIPLETS, self.index) if knows_chiplets else 0
        hardware = for_device(target, units=units, chiplets=chiplets, shared_bytes_per_workgroup=shared)
        return properties.value.decode(errors="replace"), hardware

    def _error_text(self, status: int) -> bytes | None:
        self._library.hipGetErrorString.restype = c_char_p
        text: bytes | None = self._library.hipGetErrorString(status)
        return text

    def __enter__(self) -> None:
        current = self._integer("current")
        self._call("choose", self.index)
        vars(self._thread).setdefault("earlier", []).append(current)

    def __exit__(self, *_: object) -> None:
        self._call("choose", self._thread.earlier.pop())


GPU_KINDS: dict[str, type[Gpu]] = {"cuda": _Cuda, "hip": _Hip}


@functools.cache
def open_gpu(kind: str, index: int) -> Gpu:
    """Raises RunError."""
    return GPU_KINDS[kind](index)
