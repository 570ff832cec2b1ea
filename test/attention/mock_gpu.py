"""Python's side of mock_driver.c, and arrays in the mock GPU's memory, which is the host's."""

import ctypes
import mmap
import struct
import subprocess
from pathlib import Path

import numpy as np
from attention_cases import TYPES

from layout_passes.pipelines.runtime import dlpack
from layout_passes.pipelines.runtime.memory import ITEM_BYTES
from layout_passes.simulator.buffers import Buffer, Span
from layout_passes.simulator.device.executor import execute, workgroups_at
from layout_passes.simulator.device.shared_memory import Garbage
from layout_passes.simulator.device.slicing import whole
from layout_passes.simulator.host.commands import Dispatch

HOOK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), *[ctypes.c_void_p] * 2, ctypes.c_size_t
)
MAP_NORESERVE = 0x4000
# Compute capability, SMs, and the shared bytes of a workgroup and of an SM.
NVIDIA_CARDS = {
    "NVIDIA A100-SXM4-80GB": (8, 0, 108, 166912, 167936),
    "NVIDIA A40": (8, 6, 84, 101376, 102400),
    "NVIDIA GeForce RTX 4090": (8, 9, 128, 101376, 102400),
    "NVIDIA H100 80GB HBM3": (9, 0, 132, 232448, 233472),
    "NVIDIA H100 PCIe": (9, 0, 114, 232448, 233472),
    "NVIDIA H100 80GB HBM3 MIG 1g.10gb": (9, 0, 16, 232448, 233472),
    "NVIDIA H200": (9, 0, 132, 232448, 233472),
    "NVIDIA B200": (10, 0, 148, 232448, 233472),
}


def build_library(path, *flags):
    source = Path(__file__).with_name("mock_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source, *flags], check=True)
    return path


def untouched_memory(size):
    """Zeros that take no room until they are written."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)


class Driver:
    def __init__(self, path):
        self.library, self.launches, self.on_launch = ctypes.CDLL(str(path)), [], lambda *_: 0
        self.allocated = []
        self._hook = HOOK(self._launched)
        ctypes.c_void_p.in_dll(self.library, "hook").value = ctypes.cast(self._hook, ctypes.c_void_p).value

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def pretend(self, architecture):
        (ctypes.c_char * 64).in_dll(self.library, "architecture").value = architecture.encode()

    def be(self, card):
        (ctypes.c_char * 64).in_dll(self.library, "product").value = card.encode()
        names = ("major", "minor", "units", "shared_limit", "shared_per_unit")
        for name, value in zip(names, NVIDIA_CARDS[card], strict=True):
            getattr(self, name).value = value

    def _launched(self, name, sizes, stream, parameters, size):
        self.launches.append({"sizes": sizes[:7], "stream": stream or 0, "device": self.current.value})
        try:
            return self.on_launch(name.decode(), tuple(sizes[:3]), ctypes.string_at(parameters, size))
        except Exception as error:  # ctypes would swallow it.
            print(error)
            return 719

    def span_at(self, address, arrays=()):
        """From there to the end of the array or the allocation."""
        assert address % 64 == 0
        regions = [*(each.region for each in arrays), *reversed(self.allocated)]
        size = next(at + size - address for at, size in regions if at <= address < at + size)
        buffer = Buffer(size, "memory")
        buffer.data = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
        buffer.written = untouched_memory(size)
        return Span(buffer, 0, size)

    def simulate(self, plan, arrays=(), chosen=np.arange):
        """Runs each launch with the plan's kernels, in place, on `arrays` and on what has been allocated.

        `chosen` gives the numbers of the workgroups to run, from their count.
        """
        self.pretend(plan.target)

        def run(name, grid, parameters):
            (program,) = (each for each in plan._programs if name in each.kernels)
            (buffers,) = (
                len(each.bindings) for each in program.schedule.work.launches if each.kernel == name
            )
            numbers = struct.unpack(f"{buffers}Q{len(parameters) // 4 - 2 * buffers}I", parameters)
            launch = Dispatch(
                name, grid, numbers[buffers:], tuple(self.span_at(each, arrays) for each in numbers[:buffers])
            )
            workgroups = workgroups_at(np.asarray(chosen(np.prod(grid))), grid)
            execute(whole(program.simulated.kernel(name)), launch, workgroups, Garbage())
            return 0

        self.on_launch = run


class Foreign:
    """Another library's array on a GPU. It starts 16 bytes past an aligned address."""

    def __init__(self, array, place=("hip", 0), strides=None, shape=None):
        """`shape` is what it is broadcast to."""
        strides = np.empty(array.shape, np.uint8).strides if strides is None else strides
        steps = [stride * array.itemsize for stride in strides]
        reaches = [(size - 1) * step for size, step in zip(array.shape, steps, strict=True)]
        memory = untouched_memory(sum(map(abs, reaches)) + 64)
        start = 16 - sum(reach for reach in reaches if reach < 0)
        raw = np.ndarray(array.shape, f"u{array.itemsize}", memory, start, steps)
        raw[...] = array.view(raw.dtype)
        shape = shape or array.shape
        self._raw = np.ndarray(shape, raw.dtype, memory, start, np.broadcast_to(raw, shape).strides)
        self._code = {"bool": 6, "bfloat16": 4, "int32": 0}.get(array.dtype.name, 2)
        self._device = ({"cuda": 2, "hip": 10}[place[0]], place[1])
        self.region, self.streams = (memory.ctypes.data, memory.size), []

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self._raw.__dlpack__()
        tensor = dlpack._DLTensor.from_address(dlpack._pointer_in(capsule, b"dltensor"))
        tensor.code, (tensor.device_type, tensor.device_id) = self._code, self._device
        return capsule


def to_host(array):
    """A view of a result."""
    operand, pointer, capsule = dlpack.borrow("array", array, None)
    return dlpack.as_numpy(operand, pointer, capsule, f"u{ITEM_BYTES[operand.dtype]}").view(
        TYPES[operand.dtype]
    )
