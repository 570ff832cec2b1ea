"""The way into the simulator. Import it late, so that a process which only uses a GPU need not load that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from layout_passes.host.code import HostProgram
from layout_passes.host.elements import Array
from layout_passes.host.errors import KernelFault, TooLargeError
from layout_passes.pipelines.runtime.launches import Work
from layout_passes.pipelines.runtime.readers import DeviceTexts
from layout_passes.simulator.buffers import Buffer, Span
from layout_passes.simulator.counting.counts import count
from layout_passes.simulator.counting.profile import estimated_seconds
from layout_passes.simulator.host.commands import Command, Copy, Dispatch
from layout_passes.simulator.host.machine import HostTensor, Machine, arguments_of
from layout_passes.simulator.host.trace import DependsOnData, Trace
from layout_passes.simulator.program import DeviceModule, Program
from layout_passes.simulator.simulation import SimulatedDevice, Simulation, check_size

__all__ = ["Program", "Simulation", "check_size", "count", "load_program", "simulate_work"]
# A replay takes the interpreter of host programs, and simulates no kernel.
__all__ += ["Buffer", "Command", "Copy", "DependsOnData", "Dispatch", "HostTensor", "Machine", "Span"]
__all__ += ["Trace", "arguments_of"]

_MOST_SECONDS = 120


def load_program(host: HostProgram, texts: DeviceTexts) -> Program:
    return Program(host, (DeviceModule(**each) for each in texts))


def simulate_work(
    program: Program, work: Work, inputs: Mapping[str, Array], sizes: Sequence[int]
) -> list[Array]:
    """Makes the launches that a driver would be given. Returns the results' bytes, of these `sizes`."""
    buffers = [Buffer(array.nbytes, name, array) for name, array in inputs.items()]
    buffers += [Buffer(size, "a result or temporary") for size in work.allocations]

    def span(number: int, offset: int) -> Span:
        return Span(buffers[number], offset, buffers[number].size - offset)

    launches = [
        Dispatch(name, (x, y, z), tuple(constants), tuple(span(*binding) for binding in bindings))
        for name, (x, y, z), constants, bindings in work.launches
    ]
    seconds = 0.0
    for launch in launches:  # One may write the lengths that decide how long the next takes.
        seconds += estimated_seconds(program.kernel(launch.kernel), launch)
        if seconds > _MOST_SECONDS:
            raise TooLargeError(
                f"simulating this attention would take about {seconds:,.0f} s or more, over the limit of "
                f"{_MOST_SECONDS} s; use smaller arrays, or device='hip' or 'cuda'"
            )
        SimulatedDevice(program).submit(launch)
    results: list[Array] = []
    for size, (number, offset) in zip(sizes, work.results, strict=False):
        result = Span(buffers[number], offset, size)
        if not result.written.all():
            cause = f"part of result {len(results)} is never written"
            raise KernelFault("unwritten", cause, result.buffer.last_writer or "(none)")
        results.append(result.data.copy())
    return results
