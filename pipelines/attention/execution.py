"""One problem bound to its program and its device, so that a repeated call only allocates and launches."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, Protocol
from warnings import warn

import numpy as np

from layout_passes.pipelines.attention.arrays import ALIGNMENT, Library, View, host_memory, nbytes, numpy_type
from layout_passes.pipelines.attention.compiled import Compiled
from layout_passes.pipelines.attention.devices import SIMULATOR, Device
from layout_passes.pipelines.attention.dlpack import HOST
from layout_passes.pipelines.attention.grids import fitted
from layout_passes.pipelines.attention.problem import ITEM_BYTES, Problem, Result
from layout_passes.pipelines.attention.schedule import Work
from layout_passes.pipelines.errors import CompileWarning
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.simulator.errors import KernelFault, TooLargeError

_SIMULATED_SECONDS = 120


class Execution(Protocol):
    def __call__(self, library: Library, views: Sequence[View]) -> list[Any]:
        """The problem's results, as arrays of the library."""


def bind(problem: Problem, compiled: Compiled, device: Device) -> Execution:
    lengths = [each.span + each.skew // ITEM_BYTES[each.dtype] for each in problem.operands.values()]
    (scale,) = struct.unpack("I", struct.pack("f", problem.scale))
    work = compiled.schedule.evaluate([*lengths, *problem.integers(compiled.variant), scale])
    launches = [fitted(each, compiled.kernels[each.kernel], device.target) for each in work.launches]
    work = work._replace(launches=launches)
    execution: Execution = (
        _Simulated(problem, compiled, work)
        if device.kind == SIMULATOR
        else _OnGpu(problem, compiled, work, device)
    )
    if not compiled.reads_low_bit:
        return execution
    return lambda library, views: execution(library, [*views[:3], _as_zeros_and_ones(views[3]), *views[4:]])


def _as_zeros_and_ones(mask: View) -> View:
    if mask.place != HOST:
        warn(
            "this plan was saved by release 0.1, whose kernels are right only if each byte of a boolean mask "
            "is 0 or 1: build it again",
            CompileWarning,
            stacklevel=1,
        )
        return mask
    values = np.lib.stride_tricks.as_strided(host_memory(mask) != 0, mask.operand.shape, mask.operand.strides)
    return mask._replace(data=values)


def without_kernels(problem: Problem) -> Execution:
    """With no rows there is nothing to compute, and with no keys every row is fully masked."""
    values = (0, 0, 0) if problem.variant.job == "backward" else (0, -math.inf)
    return lambda library, _: [library.full(*pair) for pair in zip(problem.results, values, strict=False)]


def _finished(library: Library, array: Any, result: Result) -> Any:
    return library.summed(array, result) if result.summed else array


class _OnGpu:
    def __init__(self, problem: Problem, compiled: Compiled, work: Work, device: Device) -> None:
        self._gpu = device.open()
        self._results = list(zip(problem.results, work.results, strict=False))
        # A result that fills its buffer is allocated as an array, which is quicker than cutting one out.
        self._allocations = dict(enumerate(work.allocations, len(problem.operands)))
        self._whole = {
            buffer: result
            for result, (buffer, offset) in self._results
            if not offset and self._allocations[buffer] - nbytes(result.written, result.dtype) < ALIGNMENT
        }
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
            arrays, _temporaries = self._launch(library, [view.data for view in views])
            # Another library may free or overwrite its array on a stream that we cannot see.
            if any(view.owner for view in views):
                self._gpu.wait(library.stream)
        return [
            _finished(library, array, result)
            for array, (result, _) in zip(arrays, self._results, strict=True)
        ]

    def _launch(self, library: Library, pointers: list[int]) -> tuple[list[Any], object]:
        """Returns the results, and what keeps the temporaries alive."""
        blocks = {}
        for buffer, size in self._allocations.items():
            whole = self._whole.get(buffer)
            blocks[buffer], pointer = (
                library.empty(whole.written, whole.dtype) if whole else library.allocate(size)
            )
            pointers.append(pointer)
        for launch, bindings in self._launches:
            launch(library.stream, [pointers[buffer] + offset for buffer, offset in bindings])
        return [
            blocks[buffer]
            if buffer in self._whole
            else library.array(blocks[buffer], offset, result.written, result.dtype)
            for result, (buffer, offset) in self._results
        ], blocks

    def _through_copies(self, library: Library, views: Sequence[View]) -> list[Any]:
        gpu, inputs, results = self._gpu, [], []
        for memory in map(host_memory, views):
            inputs.append(gpu.allocate(memory.nbytes))
            gpu.upload(inputs[-1].pointer, memory.ctypes.data, memory.nbytes)
        arrays, _temporaries = self._launch(Library((gpu.kind, gpu.index)), [each.pointer for each in inputs])
        gpu.wait(gpu.default_stream)
        for array, (result, _) in zip(arrays, self._results, strict=True):
            copy = np.empty(result.written, numpy_type(result.dtype))
            gpu.download(copy.ctypes.data, array.pointer, copy.nbytes)
            results.append(_finished(library, library.from_host(copy), result))
        return results


class _Simulated:
    def __init__(self, problem: Problem, compiled: Compiled, work: Work) -> None:
        self._problem, self._compiled, self._work = problem, compiled, work

    def __call__(self, library: Library, views: Sequence[View]) -> list[Any]:
        # Imported here, so that a process which only uses a GPU does not pay for it.
        with NO_FORK:
            from layout_passes.simulator.buffers import Buffer, Span
            from layout_passes.simulator.counting.profile import estimated_seconds
            from layout_passes.simulator.host.commands import Launch
            from layout_passes.simulator.simulation import SimulatedDevice

        program, work = self._compiled.simulated, self._work
        inputs = zip(self._problem.operands, map(host_memory, views), strict=True)
        buffers = [Buffer(array.nbytes, name, array) for name, array in inputs]
        buffers += [Buffer(size, "a result or temporary") for size in work.allocations]
        launches = [
            Launch(
                name,
                (x, y, z),
                tuple(constants),
                tuple(
                    Span(buffers[number], offset, buffers[number].size - offset)
                    for number, offset in bindings
                ),
            )
            for name, (x, y, z), constants, bindings in work.launches
        ]
        seconds = sum(estimated_seconds(program.kernel(launch.kernel), launch) for launch in launches)
        if seconds > _SIMULATED_SECONDS:
            raise TooLargeError(
                f"simulating this attention would take about {seconds:,.0f} s, over the limit of "
                f"{_SIMULATED_SECONDS} s; use smaller arrays, or device='hip' or 'cuda'"
            )
        for launch in launches:
            SimulatedDevice(program).submit(launch)
        results: list[Any] = []
        for result, (number, offset) in zip(self._problem.results, work.results, strict=False):
            span = Span(buffers[number], offset, nbytes(result.written, result.dtype))
            if not span.written.all():
                cause = f"part of result {len(results)} is never written"
                raise KernelFault("unwritten", cause, span.buffer.last_writer or "(none)")
            array = span.data.view(numpy_type(result.dtype)).reshape(result.written).copy()
            results.append(_finished(library, library.from_host(array), result))
        return results
