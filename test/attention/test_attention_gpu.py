"""The launch path, against a mock of each driver. The HIP mock's kernels run in the simulator."""

import ctypes
import gc
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from attention_cases import CASES, assert_close, reference

from layout_passes.pipelines import AttentionError, RunError, attention_support, plan_attention
from layout_passes.pipelines import scaled_dot_product_attention as attention
from layout_passes.pipelines.attention import calls, dlpack, gpu
from layout_passes.pipelines.attention.problem import Operand
from layout_passes.simulator.buffers import Buffer, Span
from layout_passes.simulator.host.commands import Launch
from layout_passes.simulator.simulation import SimulatedDevice

PLAIN = CASES["plain"]
HOOK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), *[ctypes.c_void_p] * 2, ctypes.c_size_t
)


class Driver:
    def __init__(self, path):
        self.library, self.launches, self.on_launch = ctypes.CDLL(str(path)), [], lambda *_: 0
        self._hook = HOOK(self._launched)
        ctypes.c_void_p.in_dll(self.library, "hook").value = ctypes.cast(self._hook, ctypes.c_void_p).value

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def _launched(self, name, sizes, stream, parameters, size):
        self.launches.append({"sizes": sizes[:7], "stream": stream or 0, "device": self.current.value})
        return self.on_launch(name.decode(), tuple(sizes[:3]), ctypes.string_at(parameters, size))

    def simulate(self, inputs):
        """Runs the forward kernel of `inputs` on the memory that each launch points at."""
        (compiled,) = plan_attention(*inputs, device="hip:gfx942")._programs
        lengths = [each.nbytes + 64 for each in inputs] + [inputs[0].nbytes]

        def run(name, grid, parameters):
            numbers = struct.unpack(f"4Q{len(parameters) // 4 - 8}I", parameters)
            memory = [
                (ctypes.c_uint8 * size).from_address(at) for at, size in zip(numbers, lengths, strict=False)
            ]
            spans = tuple(
                Span(Buffer(len(each), "memory", np.asarray(each)), 0, len(each)) for each in memory
            )
            SimulatedDevice(compiled.simulated).submit(Launch(name, grid, numbers[4:], spans))
            np.asarray(memory[-1])[:] = spans[-1].data
            return any(address % 64 for address in numbers[:4])

        self.on_launch = run


@pytest.fixture
def use_library(monkeypatch):
    def use(path):
        for kind in gpu.GPU_KINDS.values():
            monkeypatch.setattr(kind, "_library_names", lambda _: [str(path)])

    def forget():
        gpu.open_gpu.cache_clear()
        calls._shared_request.cache_clear()

    forget()
    yield use
    forget()


@pytest.fixture
def driver(tmp_path, use_library):
    if shutil.which("cc") is None:
        pytest.skip("the mock driver needs a C compiler")
    source = Path(__file__).with_name("mock_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "mock.so", source], check=True)
    use_library(tmp_path / "mock.so")
    return Driver(tmp_path / "mock.so")


class Foreign:
    """Another library's array on a GPU, `skew` bytes past an aligned address."""

    def __init__(self, array, place, skew=16):
        memory = np.zeros(array.nbytes + 256, np.uint8)
        start = -memory.ctypes.data % 64 + skew
        memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        self._array = dlpack.DeviceArray(
            array.shape, array.dtype.name, place, memory.ctypes.data + start, memory
        )
        self.__dlpack_device__, self.streams = self._array.__dlpack_device__, []

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self._array.__dlpack__()


def to_host(array):
    operand, pointer, capsule = dlpack.borrow("array", array, None)
    return dlpack.as_numpy(operand, pointer, capsule, operand.dtype).copy()


def test_host_arrays_are_copied_there_and_back(driver):
    inputs = PLAIN.arrays()
    driver.simulate(inputs)
    assert_close(attention(*inputs, device="hip"), reference(*inputs)[0])
    assert (driver.copies.value, driver.allocations.value) == (4, 0)


def test_arrays_on_the_gpu_are_passed_by_pointer_and_the_result_stays_there(driver):
    inputs = PLAIN.arrays()
    driver.simulate(inputs)
    arrays = [Foreign(each, ("hip", 1)) for each in inputs]
    output = attention(*arrays)
    assert output.__dlpack_device__() == (10, 1)
    assert_close(to_host(output), reference(*inputs)[0])
    assert [(launch["device"], launch["stream"]) for launch in driver.launches] == [(1, 0)]
    assert (driver.copies.value, driver.waits.value, driver.current.value) == (0, 1, 0)
    assert [each.streams for each in arrays] == [[0]] * 3


def test_a_result_lives_as_long_as_its_capsule(driver):
    capsule = attention(*(Foreign(each, ("hip", 0)) for each in PLAIN.arrays())).__dlpack__()
    gc.collect()
    assert driver.allocations.value == 1
    del capsule
    assert driver.allocations.value == 0


def test_bfloat16_is_exported_as_such():
    memory = np.zeros(6, np.uint16)
    array = dlpack.DeviceArray((2, 3), "bfloat16", ("cuda", 0), memory.ctypes.data, memory)
    assert dlpack.borrow("array", array, None)[:2] == (
        Operand((2, 3), (3, 1), "bfloat16"),
        memory.ctypes.data,
    )


def test_cuda_gets_its_own_stream_number_and_dynamic_shared_memory(driver):
    arrays = [Foreign(each, ("cuda", 1)) for each in PLAIN.arrays()]
    attention(*arrays)
    ((kernel,),) = [each.kernels.values() for each in plan_attention(*arrays)._programs]
    (launch,) = driver.launches
    assert launch["sizes"][3:] == [*kernel.block, kernel.shared_bytes] and kernel.shared_bytes > 0
    assert (launch["stream"], launch["device"], driver.current.value, arrays[0].streams[0]) == (1, 1, 0, 1)


def test_too_little_shared_memory_is_explained(driver):
    driver.shared_limit.value = 16
    with pytest.raises(RunError, match=r"needs \d+ bytes of shared memory, and cuda:0 has 16"):
        attention(*PLAIN.arrays(), device="cuda")


def test_a_failed_launch_gives_the_drivers_words(driver):
    driver.on_launch = lambda *_: 719
    with pytest.raises(RunError, match=r"hipModuleLaunchKernel failed: the mock says no \(error 719\)"):
        attention(*PLAIN.arrays(), device="hip")


@pytest.mark.parametrize(("device", "maker"), [("hip", "an AMD GPU"), ("cuda", "an NVIDIA GPU")])
def test_a_missing_driver_is_named(use_library, tmp_path, device, maker):
    use_library(tmp_path / "absent.so")
    with pytest.raises(RunError, match=f"needs {maker}.*absent.so cannot be loaded"):
        attention(*PLAIN.arrays(), device=device)
    assert "cannot be loaded" in attention_support(*PLAIN.arrays(), device=device).reason


def test_unusable_gpus_are_named(driver):
    def reason(device):
        return attention_support(*PLAIN.arrays(), device=device).reason

    assert "there is no device hip:2: the driver sees 2" in reason("hip:2")
    driver.major.value = 7
    assert "is an sm_70, and the kernels need sm_80" in reason("cuda")
    (ctypes.c_char * 64).in_dll(driver.library, "architecture").value = b"gfx90a:xnack-"
    assert "is a gfx90a, and there are kernels only for gfx942" in reason("hip")
    driver.start_status.value = 100
    assert "needs an NVIDIA GPU and its driver, but cuInit failed: the mock says no" in reason("cuda")


def test_a_plan_for_another_gpu_is_refused(driver):
    plan = plan_attention(*PLAIN.arrays(), device="hip:gfx942")
    (ctypes.c_char * 64).in_dll(driver.library, "architecture").value = b"gfx1100"
    with pytest.raises(AttentionError, match="the kernels are for gfx942, but hip:0 is a gfx1100"):
        plan.execute(*PLAIN.arrays())


def test_mismatched_devices_are_named(driver):
    query, key, value = PLAIN.arrays()
    with pytest.raises(AttentionError, match="query is on hip:0, key is on hip:1, value is on the host"):
        attention(Foreign(query, ("hip", 0)), Foreign(key, ("hip", 1)), value)
    with pytest.raises(AttentionError, match="the arrays are on hip:0, but device is 'sim:gfx942'"):
        attention(*(Foreign(each, ("hip", 0)) for each in (query, key, value)), device="sim:gfx942")
