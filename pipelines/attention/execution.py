"""One call bound to its program and its device, so that a repeated call only allocates and launches."""

from __future__ import annotations

import functools
import math
import statistics
import struct
import time
from collections.abc import Sequence
from typing import Any, Protocol
from warnings import warn

import numpy as np

from layout_passes.diagnostics import CompileWarning
from layout_passes.host.elements import Array
from layout_passes.pipelines.attention.compiled import Compiled
from layout_passes.pipelines.attention.problem import Call
from layout_passes.pipelines.attention.variant import KEY, Variant
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.runtime.arrays import (
    ALIGNMENT,
    Library,
    Result,
    View,
    host_memory,
    nbytes,
)
from layout_passes.pipelines.runtime.devices import SIMULATOR, Destination
from layout_passes.pipelines.runtime.drivers import Allocation
from layout_passes.pipelines.runtime.launches import Work, fitted
from layout_passes.pipelines.runtime.memory import HOST, ArrayLayout

_ROUNDS, _SECONDS_A_ROUND = 5, 0.05


class Execution(Protocol):
    def __call__(self, library: Library, views: Sequence[View]) -> list[Any]:
        """The call's results, as arrays of the library."""


def bind(call: Call, compiled: Compiled, device: Destination) -> Execution:
    """What it gives takes the views in the order of the call's operands."""
    variant = compiled.variant
    call = call.on(variant, device.hardware)
    factors = [*[call.settings.output_scale] * variant.scales_values, call.scale]
    bits = struct.unpack(f"{len(factors)}I", struct.pack(f"{len(factors)}f", *factors))
    work = compiled.schedule.evaluate([*call.lengths(variant), *call.integers(variant), *bits])
    launches = [
        fitted(each, compiled.kernels[each.kernel], device.target) for each in work.launches if all(each.grid)
    ]
    work = _by_operand(work._replace(launches=launches), call, variant)
    execution: Execution = (
        functools.partial(_in_simulator, call, compiled, work)
        if device.kind == SIMULATOR
        else OnGpu(call, compiled, work, device)
    )
    if not compiled.reads_low_bit:
        return execution
    return lambda library, views: execution(library, [*views[:3], _as_zeros_and_ones(views[3]), *views[4:]])


def _by_operand(work: Work, call: Call, variant: Variant) -> Work:
    """With its buffers numbered from the call's operands on, and not from the program's inputs."""
    names = list(call.operands)
    numbers = [names.index(call.source_of(each.name)) for each in variant.inputs]
    numbers += range(len(names), len(names) + len(work.allocations))

    def renumbered(bindings: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(numbers[buffer], offset) for buffer, offset in bindings]

    launches = [launch._replace(bindings=renumbered(launch.bindings)) for launch in work.launches]
    return Work(work.allocations, launches, renumbered(work.results))


def _as_zeros_and_ones(mask: View) -> View:
    if mask.place != HOST:
        warn(
            "this plan was saved by release 0.1, whose kernels are right only if each byte of a boolean mask "
            "is 0 or 1: build it again",
            CompileWarning,
            stacklevel=1,
        )
        return mask
    values = np.lib.stride_tricks.as_strided(host_memory(mask) != 0, mask.layout.shape, mask.layout.strides)
    return mask._replace(data=values)


def without_kernels(call: Call) -> Execution:
    """With no rows there is nothing to compute, and with no keys every row is fully masked."""
    if call.variant.job == "forward+lse" and 0 not in call.results[1].shape:
        if call.variant.has("sinks"):
            raise AttentionError(
                "there are no keys or no value columns, so no kernel runs, and the log-sum-exp cannot "
                "take in the sinks: leave them out, or ask for the output alone"
            )
        if call.sizes[KEY] and not call.variant.columns:
            raise AttentionError(
                "value has no columns, so no kernel runs and there is no log-sum-exp: pass the keys as values"
            )
    values = (0,) * len(call.results) if call.variant.job == "backward" else (0, -math.inf, 0)
    return lambda library, _: [library.full(*pair) for pair in zip(call.results, values, strict=False)]


class OnGpu:
    def __init__(self, call: Call, compiled: Compiled, work: Work, device: Destination) -> None:
        self._gpu = device.open()
        self.blocks = [ArrayLayout((size,), (1,), "uint8") for size in work.allocations]
        """What a call allocates. A result that fills its block is that, which saves cutting it out."""
        self._results: list[tuple[Result, int, int | None]] = []
        for result, (buffer, offset) in zip(call.results, work.results, strict=False):
            block = buffer - len(call.operands)
            is_whole = (
                not offset and work.allocations[block] - nbytes(result.written, result.dtype) < ALIGNMENT
            )
            self._results.append((result, block, None if is_whole else offset))
            if is_whole:
                self.blocks[block] = result.layout
        self._launches = []
        for name, grid, constants, bindings in work.launches:
            kernel = compiled.kernels[name]
            function = self._gpu.function(compiled.files[kernel.image], name, kernel.shared_bytes)
            sizes = (*grid, *kernel.block, kernel.shared_bytes)
            self._launches.append((self._gpu.launcher(function, sizes, len(bindings), constants), bindings))

    def __call__(self, library: Library, views: Sequence[View]) -> list[Any]:
        with self._gpu:
            if library.place == HOST:
                return self._through_copies(library, views)
            pointers = [view.data for view in views]
            blocks = self._allocate(library, pointers)
            self.enqueue(library.stream, pointers)
            # Another library may free or overwrite its array on a stream that we cannot see.
            if any(view.owner for view in views):
                self._gpu.wait(library.stream)
        return self.results(library, blocks)

    def _allocate(self, library: Library, pointers: list[int]) -> list[Any]:
        """The blocks. Their addresses are appended to `pointers`."""
        blocks = [library.empty(layout) for layout in self.blocks]
        pointers += [pointer for _, pointer in blocks]
        return [block for block, _ in blocks]

    def enqueue(self, stream: int, pointers: list[int]) -> None:
        for launch, bindings in self._launches:
            launch(stream, [pointers[buffer] + offset for buffer, offset in bindings])

    def results(self, library: Library, blocks: list[Any]) -> list[Any]:
        arrays = []
        for result, block, offset in self._results:
            array = blocks[block] if offset is None else library.within(blocks[block], offset, result.layout)
            arrays.append(library.summed(array, result) if result.summed else array)
        return arrays

    def _uploaded(self, views: Sequence[View]) -> list[Allocation]:
        inputs = []
        for memory in map(host_memory, views):
            inputs.append(self._gpu.allocate(memory.nbytes))
            self._gpu.upload(inputs[-1].pointer, memory.ctypes.data, memory.nbytes)
        return inputs

    def seconds(self, views: Sequence[View]) -> float:
        """What the launches take when they are queued back to back, with host arrays copied beforehand."""
        gpu = self._gpu
        with gpu:
            inputs = self._uploaded(views)
            pointers = [each.pointer for each in inputs]
            _temporaries = self._allocate(Library((gpu.kind, gpu.index)), pointers)

            def each_of(calls: int) -> float:
                start = time.perf_counter()
                for _ in range(calls):
                    self.enqueue(gpu.default_stream, pointers)
                gpu.wait(gpu.default_stream)
                return (time.perf_counter() - start) / calls

            each_of(1)  # The first launch may load the code.
            calls = math.ceil(_SECONDS_A_ROUND / each_of(1))
            return statistics.median(each_of(calls) for _ in range(_ROUNDS))

    def _through_copies(self, library: Library, views: Sequence[View]) -> list[Any]:
        gpu, inputs, written = self._gpu, self._uploaded(views), []
        pointers = [each.pointer for each in inputs]
        blocks = self._allocate(Library((gpu.kind, gpu.index)), pointers)
        self.enqueue(gpu.default_stream, pointers)
        gpu.wait(gpu.default_stream)
        for result, block, offset in self._results:
            written.append(copy := np.empty(nbytes(result.written, result.dtype), np.uint8))
            gpu.download(copy.ctypes.data, blocks[block].pointer + (offset or 0), copy.nbytes)
        return _from_host(library, written, [result for result, _, _ in self._results])


def _in_simulator(
    call: Call, compiled: Compiled, work: Work, library: Library, views: Sequence[View]
) -> list[Any]:
    with NO_FORK:
        from layout_passes.pipelines.runtime.simulated import simulate_work

    inputs = dict(zip(call.operands, map(host_memory, views), strict=True))
    sizes = [nbytes(result.written, result.dtype) for result in call.results]
    return _from_host(library, simulate_work(compiled.simulated, work, inputs, sizes), call.results)


def _from_host(library: Library, written: Sequence[Array], results: Sequence[Result]) -> list[Any]:
    arrays = [library.from_host(data, result.layout) for data, result in zip(written, results, strict=True)]
    pairs = zip(arrays, results, strict=True)
    return [library.summed(array, result) if result.summed else array for array, result in pairs]
