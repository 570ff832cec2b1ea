"""Runs a program on NVIDIA's driver, without IREE's runtime, and repeats a call as one CUDA graph.

The simulator's interpreter follows the host program, and lists the launches of a call. They depend only on
the inputs' shapes, the scalar arguments and the program's globals. So they can be repeated for as long as
those stay the same.

A decoder's count of tokens is a global that each call puts in a new buffer. The graph then ends with a copy
back into the old one, and the global stays as it was.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from ctypes import c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from layout_passes.host.code import HostProgram, name_in_ptx
from layout_passes.host.elements import Array, from_storage, to_storage
from layout_passes.host.errors import InputError, UnsupportedError
from layout_passes.host.signature import Input, ValueType
from layout_passes.pipelines.runtime.cuda_graphs import Graph, Step
from layout_passes.pipelines.runtime.drivers import Allocation, open_gpu
from layout_passes.pipelines.runtime.readers import DeviceTexts
from layout_passes.pipelines.runtime.simulated import (
    Buffer,
    Command,
    Copy,
    DependsOnData,
    Dispatch,
    HostTensor,
    Machine,
    Span,
    Trace,
    arguments_of,
)
from layout_passes.pipelines.runtime.vm import check_is_for_this_gpu

_MOST_GRAPHS = 8  # Each keeps its own inputs, results and temporaries on the device.
_PTX_MODULE = re.compile(rb"\.version \d+\.\d+\s+\.target sm_[^\0]*")
_ENTRY = re.compile(rb"\.entry (\S+)\([^{]*?\.(?:max|req)ntid (\d+), (\d+), (\d+)")
_REMEDY = "run it without replay=True"


@dataclass(frozen=True)
class _Call:
    """It holds the commands because their buffers' memory lasts as long as they do."""

    arguments: list[Any]
    commands: list[Command]
    results: list[Any]
    launch: Step


class ReplayedModule:
    """A vmfb on the first NVIDIA GPU, with its parameters. It is called as a `LoadedModule` is."""

    def __init__(
        self, vmfb: bytes, host: HostProgram, texts: DeviceTexts, parameters: Mapping[str, Array] | None
    ) -> None:
        check_is_for_this_gpu(vmfb)
        self._gpu = open_gpu("cuda", 0)
        self._shared_bytes = {name: size for each in texts for name, size in each["shared_bytes"].items()}
        self._entries = {
            name.decode(): (image, [int(size) for size in block])
            for image in _PTX_MODULE.findall(vmfb)
            for name, *block in _ENTRY.findall(image)
        }
        self._memory: weakref.WeakKeyDictionary[Buffer, Allocation] = weakref.WeakKeyDictionary()
        self._calls: dict[Hashable, _Call] = {}  # The one that was used longest ago is first.
        self._trace = Trace()
        self._machine, setup = self._traced(lambda: Machine(host, self._trace, parameters or {}))
        with self._gpu:
            while setup:  # A weight that is gathered into another buffer is freed as soon as it is there.
                self._step(setup[0])(self._gpu.default_stream)
                del setup[0]

    def call(self, function: str, inputs: Sequence[Input], types: Sequence[ValueType]) -> list[Array]:
        arrays = [each for each in inputs if not isinstance(each, ValueType)]
        if len(arrays) < len(inputs):
            raise InputError("running on a device needs the inputs' values, not only their types")
        key = (
            function,
            *(x.shape if type.is_tensor else x.tobytes() for x, type in zip(arrays, types, strict=True)),
        )
        with self._gpu:
            if call := self._calls.pop(key, None):
                self._calls[key] = call
            else:
                call = self._new_call(key, function, arrays, types)
            for argument, array in zip(call.arguments, arrays, strict=True):
                if isinstance(argument, HostTensor):
                    self._upload(self._address(argument.span), to_storage(array))
            call.launch(self._gpu.default_stream)
            self._gpu.wait(self._gpu.default_stream)
            return [self._on_host(each) for each in call.results]

    def _traced(self, work: Callable[[], Any]) -> tuple[Any, list[Command]]:
        self._trace.commands = []
        try:
            return work(), self._trace.commands
        except DependsOnData:
            cause = "the host program reads values from its tensors, so it cannot be replayed"
            raise UnsupportedError(f"{cause}; {_REMEDY}") from None

    def _new_call(
        self, key: Hashable, function: str, arrays: Sequence[Array], types: Sequence[ValueType]
    ) -> _Call:
        machine, before = self._machine, self._machine.globals
        shaped = [
            ValueType(t.element, x.shape) if t.is_tensor else x for x, t in zip(arrays, types, strict=True)
        ]
        arguments, machine.globals = arguments_of(shaped, types), dict(before)
        try:
            results, commands = self._traced(lambda: machine.invoke(function, arguments))
            copies = _copies_back(before, machine.globals, results)
            commands += copies or []
            graph = Graph(self._gpu, [self._step(each) for each in commands])
        finally:
            after, machine.globals = machine.globals, before
        call = _Call(arguments, commands, results, graph.launch)
        if copies is None:  # It is good for once, as are all those that began from the old globals.
            machine.globals, self._calls = after, {}
        else:
            self._calls = dict([*self._calls.items(), (key, call)][-_MOST_GRAPHS:])
        return call

    def _address(self, span: Span) -> int:
        buffer = span.buffer
        if buffer not in self._memory:
            allocation = self._gpu.allocate(buffer.size)
            if buffer.contents is not None:
                self._upload(allocation.pointer, buffer.contents)
            self._memory[buffer] = allocation
        return self._memory[buffer].pointer + span.offset

    def _upload(self, address: int, array: Array) -> None:
        if (data := np.ascontiguousarray(array)).size:
            self._gpu.upload(address, data.ctypes.data, data.nbytes)

    def _on_host(self, result: Any) -> Array:
        if not isinstance(result, HostTensor):
            return np.asarray(result)
        if (data := np.empty(result.type.nbytes, np.uint8)).size:
            self._gpu.download(data.ctypes.data, self._address(result.span), data.size)
        return from_storage(data, result.type.element, result.type.sizes)

    def _step(self, command: Command) -> Step:
        """Whatever a capture forbids, such as allocating, is done now."""
        gpu = self._gpu
        if 0 in (command.grid if isinstance(command, Dispatch) else [command.target.length]):
            return lambda stream: None
        if isinstance(command, Dispatch):
            return self._launch(command)
        target, size = self._address(command.target), command.target.length
        if isinstance(command, Copy):
            source = self._address(command.source)
            return lambda stream: gpu.copy(stream, target, source, size)
        if len(command.pattern) not in (1, 2, 4):
            raise UnsupportedError(f"the driver cannot fill with {len(command.pattern)} bytes; {_REMEDY}")
        name, word = f"cuMemsetD{8 * len(command.pattern)}Async", int.from_bytes(command.pattern, "little")
        count = c_size_t(size // len(command.pattern))
        return lambda stream: gpu.call(name, c_void_p(target), c_uint(word), count, c_void_p(stream))

    def _launch(self, launch: Dispatch) -> Step:
        if name_in_ptx(launch.kernel) not in self._entries or launch.kernel not in self._shared_bytes:
            raise UnsupportedError(f"the program has no PTX for its kernel '{launch.kernel}'; {_REMEDY}")
        (image, block), shared = self._entries[name_in_ptx(launch.kernel)], self._shared_bytes[launch.kernel]
        function = self._gpu.function(image, launch.kernel, shared)
        addresses = [self._address(each) for each in launch.bindings]
        start = self._gpu.launcher(function, (*launch.grid, *block, shared), len(addresses), launch.constants)
        return lambda stream: start(stream, addresses)


def _copies_back(
    before: Mapping[str, Any], after: Mapping[str, Any], results: list[Any]
) -> list[Copy] | None:
    """What puts each global's new value where its old one was. None if that could change something else."""
    held, shown = _spans_in(before.values()), _spans_in(results)
    copies = []
    for old, new in ((before[name], new) for name, new in after.items() if not _is_same(before[name], new)):
        if not (isinstance(old, Span) and isinstance(new, Span) and old.length == new.length):
            return None
        is_alone = sum(_overlap(old, each) for each in (*held, *shown)) <= 1
        if not is_alone or any(new.buffer is each.buffer for each in held):
            return None
        copies.append(Copy(new, old))
    return copies


def _is_same(old: Any, new: Any) -> bool:
    """As floats, 0.0 and -0.0 would be equal."""
    return repr(old) == repr(new) if isinstance(old, float | np.floating) else bool(old == new)


def _spans_in(values: Iterable[Any]) -> list[Span]:
    spans = (each.span if isinstance(each, HostTensor) else each for each in values)
    return [each for each in spans if isinstance(each, Span)]


def _overlap(first: Span, second: Span) -> bool:
    ends = min(first.offset + first.length, second.offset + second.length)
    return first.buffer is second.buffer and max(first.offset, second.offset) < ends
