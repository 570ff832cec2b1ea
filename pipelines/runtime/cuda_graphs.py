"""CUDA graphs: many launches for the price of one call of the driver."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from ctypes import byref, c_ulonglong, c_void_p

from layout_passes.pipelines.runtime.drivers import Gpu

Step = Callable[[int], None]
"""Queues some work on a stream."""

# Of cuda.h. With these two, what other threads do meanwhile does not disturb a capture.
_NON_BLOCKING_STREAM, _THREAD_LOCAL_CAPTURE = 1, 1


class Graph:
    """The steps, one after another. `gpu` must be current, here and for `launch`."""

    def __init__(self, gpu: Gpu, steps: Iterable[Step]) -> None:
        self._gpu, self._executable = gpu, c_void_p()
        stream, graph = c_void_p(), c_void_p()
        gpu.call("cuStreamCreate", byref(stream), _NON_BLOCKING_STREAM)
        try:
            gpu.call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL_CAPTURE)
            try:
                for step in steps:
                    step(stream.value or 0)
            finally:
                gpu.call("cuStreamEndCapture", stream, byref(graph))
            gpu.call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_ulonglong(0))
        finally:
            if graph:
                gpu.call("cuGraphDestroy", graph)
            gpu.call("cuStreamDestroy_v2", stream)
        weakref.finalize(self, _destroy, gpu, self._executable, os.getpid()).atexit = False

    def launch(self, stream: int) -> None:
        self._gpu.call("cuGraphLaunch", self._executable, c_void_p(stream))


def _destroy(gpu: Gpu, executable: c_void_p, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has only the number.
        with gpu:
            gpu.call("cuGraphExecDestroy", executable)
