"""A program to tune, and a mock GPU on which a test says what each contender does."""

import ctypes
import hashlib
import struct
import time
from types import SimpleNamespace

import numpy as np
from mock_gpu import Driver
from support.reference import attend

from layout_passes.pipelines.running.processes import StepResult, in_a_process
from layout_passes.pipelines.runtime import drivers
from layout_passes.pipelines.tuning import budget, replay

ATTENTION, MATMUL = "main_dispatch_0_attention_64x64x64x64", "main_dispatch_2_matmul_16x64x64_f16xf16xf32"
# IREE keeps the matmul, which has few rows, and the planner takes the attention, which is there twice. The
# last result is a fill and a copy.
PROGRAM = """
!t = tensor<64x64xf16>
!few = tensor<16x64xf16>
!sums = tensor<16x64xf32>
func.func private @attend(%q: !t, %k: !t, %v: !t) -> !t {
  %scale = arith.constant 0.125 : f16
  %empty = tensor.empty() : !t
  %result = iree_linalg_ext.attention <{indexing_maps = [
      affine_map<(m, n, k, s) -> (m, k)>, affine_map<(m, n, k, s) -> (s, k)>,
      affine_map<(m, n, k, s) -> (s, n)>, affine_map<(m, n, k, s) -> ()>,
      affine_map<(m, n, k, s) -> (m, n)>]}>
      ins(%q, %k, %v, %scale : !t, !t, !t, f16) outs(%empty : !t) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !t
  return %result : !t
}
func.func @main(%q: !t, %k: !t, %v: !t) -> (!sums, tensor<66x64xf16>) {
  %first = call @attend(%q, %k, %v) : (!t, !t, !t) -> !t
  %second = call @attend(%first, %k, %v) : (!t, !t, !t) -> !t
  %zeros = arith.constant dense<0.0> : !sums
  %few = tensor.extract_slice %second[0, 0] [16, 64] [1, 1] : !t to !few
  %sums = linalg.matmul ins(%few, %v : !few, !t) outs(%zeros : !sums) -> !sums
  %twos = arith.constant dense<2.0> : tensor<66x64xf16>
  %padded = tensor.insert_slice %q into %twos[1, 0] [64, 64] [1, 1] : !t into tensor<66x64xf16>
  return %sums, %padded : !sums, tensor<66x64xf16>
}
"""


def tile_at(address, dtype=np.float16):
    size = 64 * 64 * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(64, 64)


class Card:
    """NumPy stands in for the kernels. Steps run in this process, unless they are to hang or crash.

    `behaviour` is by kernel and label: microseconds, a list of them to cycle through, "wrong", "idle", "hang"
    or "crash". Any other contender takes 100 us.
    """

    def __init__(self, patch, library, bundle):
        self.behaviour, self.seconds_a_step, self.clock, self.launched = {}, 0, 0, {}
        self.patch, self.driver = patch, Driver(library)
        self.driver.on_launch = self._launch
        self.labels = {}
        for kernel in bundle.kernels:
            launches = [bundle.default.commands[place] for place in bundle.default.places_of(kernel.name)]
            for each in (kernel.default, *kernel.others):
                self.labels[kernel.name, (each.launches or launches)[0].image] = each.label
        function = drivers.Gpu.function

        def named_with_image(gpu, image, name, shared_bytes):
            return function(gpu, image, f"{name} {hashlib.sha256(image).hexdigest()}", shared_bytes)

        patch.setenv("IREE_HIP_DYLIB_PATH", f"file:{library}")
        patch.setattr(drivers.Gpu, "function", named_with_image)
        patch.setattr(budget, "in_a_process", self._step)
        patch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + self.clock))
        patch.setattr(replay, "_MOST_ROUNDS", replay._FEWEST_ROUNDS)

    def _what(self, kernel, image):
        return self.behaviour.get((kernel, self.labels.get((kernel, image), "IREE")), 100)

    def _step(self, step, arguments, time_limit):
        if step is replay.check_and_time:
            if self.seconds_a_step > time_limit:
                self.clock += time_limit
                return StepResult("no answer", timed_out=True)
            self.clock += self.seconds_a_step
            for command in (each for recording in arguments[3] for each in recording.commands if each.kernel):
                if (fault := self._what(command.kernel, command.image)) in ("hang", "crash"):
                    with self.patch.context() as patch:
                        patch.setenv("MOCK_FAULT", fault)
                        return in_a_process(step, arguments, time_limit if fault == "hang" else 60)
        step(result := StepResult(), *arguments)
        return result

    def _launch(self, name, grid, parameters):
        kernel, image = name.split()
        what, self.launched[name] = self._what(kernel, image), self.launched.get(name, 0) + 1
        if what == "idle":
            return 0
        if kernel == ATTENTION:
            *inputs, output, offset = struct.unpack("4QI", parameters)
            result = tile_at(output + offset)
            result[...] = attend(*map(tile_at, inputs), scale=0.125).output
        else:
            left, right, output = struct.unpack("3Q", parameters)
            result = tile_at(output, np.float32)[:16]
            result[...] = tile_at(left + 8192)[:16].astype(np.float32) @ tile_at(right).astype(np.float32)
        if what == "wrong":
            result[3, 5] += 50
        else:
            ctypes.c_double.in_dll(self.driver.library, "microseconds").value += np.take(
                what, self.launched[name], mode="wrap"
            )
        return 0
