"""Matmuls and convolutions, each with its program, inputs and a float64 reference.

Products of narrow floats are exact in the accumulator's type, so only that type's rounding shows.
"""

import math
from dataclasses import dataclass

import numpy as np

from support.arrays import random_array
from support.mlir import Loops, affine_map, commas, main_function, tensor_of
from support.problem import Problem

_GELU = """%half = arith.constant 0.5 : f32
    %one = arith.constant 1.0 : f32
    %root = arith.constant 1.41421354 : f32
    %scaled = arith.divf %x, %root : f32
    %erf = math.erf %scaled : f32
    %shifted = arith.addf %erf, %one : f32
    %share = arith.mulf %shifted, %half : f32
    %gelu = arith.mulf %x, %share : f32"""


@dataclass(frozen=True)
class Matmul(Problem):
    """Axes: b batch, m rows, n columns, k depth."""

    m: int = 128
    n: int = 128
    k: int = 128
    batch: int | None = None
    element: str = "f16"
    lhs: str = "mk"
    rhs: str = "kn"
    dynamic: str = ""
    attributes: str = ""
    """Of the contraction, such as a `compilation_info`."""

    @property
    def result_element(self):
        return {"i8": "i32", "f64": "f64"}.get(self.element, "f32")

    @property
    def _loops(self):
        return Loops({"b": self.batch, "m": self.m, "n": self.n, "k": self.k}, self.dynamic)

    @property
    def _values(self):
        return (
            self._loops.value("%lhs", "b" + self.lhs, self.element),
            self._loops.value("%rhs", "b" + self.rhs, self.element),
            self._loops.value("%result", "bmn", self.result_element),
        )

    def mlir(self):
        loops, (lhs, rhs, result), total = self._loops, self._values, self.result_element
        maps = commas(affine_map(loops.letters, each.axes) for each in self._values)
        return main_function(
            {lhs.name: lhs.type, rhs.name: rhs.type},
            {result.name: result.type},
            loops.dynamic_sizes([lhs, rhs]),
            f"""%zero = arith.constant {"0" if total == "i32" else "0.0"} : {total}
  %empty = {loops.empty(result)}
  %zeros = linalg.fill ins(%zero : {total}) outs(%empty : {result.type}) -> {result.type}
  %result = linalg.contract indexing_maps = [{maps}] {{{self.attributes}}}
      ins(%lhs, %rhs : {lhs.type}, {rhs.type}) outs(%zeros : {result.type}) -> {result.type}""",
        )

    def inputs(self, seed=0):
        generator = np.random.default_rng(seed)
        return [random_array(generator, self._loops.shape(x.axes), self.element) for x in self._values[:2]]

    def reference(self, inputs):
        arrays = (array.astype(np.float64) for array in inputs)
        return np.einsum("{},{}->{}".format(*(each.axes for each in self._values)), *arrays, optimize=True)


@dataclass(frozen=True)
class Linear(Problem):
    """A layer as PyTorch has it: weights by columns, sums in f32, and a result of the operands' type."""

    m: int = 128
    n: int = 128
    k: int = 128
    element: str = "f16"
    rhs: str = "nk"
    dynamic: str = ""
    bias: bool = False
    gelu: bool = False
    residual: bool = False

    @property
    def result_element(self):
        return self.element

    @property
    def _loops(self):
        return Loops({"m": self.m, "n": self.n, "k": self.k}, self.dynamic)

    @property
    def _arguments(self):
        axes = {"%x": "mk", "%weights": self.rhs, "%bias": "n" * self.bias, "%residual": "mn" * self.residual}
        return [self._loops.value(name, used, self.element) for name, used in axes.items() if used]

    def mlir(self):
        loops, narrow, (x, weights, *added) = self._loops, self.element, self._arguments
        sums, result = loops.value("%sums", "mn", "f32"), loops.value("%result", "mn", narrow)
        steps = [f"{each.name}_wide = arith.extf {each.name}_one : {narrow} to f32" for each in added]
        value = "%sums_one"
        if self.bias:
            steps.append(f"%biased = arith.addf {value}, %bias_wide : f32")
            value = "%biased"
        if self.gelu:
            steps.append(_GELU.replace("%x", value))
            value = "%gelu"
        if self.residual:
            steps.append(f"%added = arith.addf {value}, %residual_wide : f32")
            value = "%added"
        inputs = [sums, *added]
        elements = commas(f"{each.name}_one: {'f32' if each is sums else narrow}" for each in inputs)
        newline = "\n    "
        return main_function(
            {each.name: each.type for each in self._arguments},
            {result.name: result.type},
            loops.dynamic_sizes([x, weights]),
            f"""%zero = arith.constant 0.0 : f32
  %empty = {loops.empty(sums)}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {sums.type}) -> {sums.type}
  %sums = linalg.contract indexing_maps = [{commas(affine_map("mnk", v.axes) for v in (x, weights, sums))}]
      ins(%x, %weights : {x.type}, {weights.type}) outs(%zeros : {sums.type}) -> {sums.type}
  %room = {loops.empty(result)}
  %result = linalg.generic {{
      indexing_maps = [{commas(affine_map("mn", each.axes) for each in (*inputs, result))}],
      iterator_types = ["parallel", "parallel"]}}
      ins({commas(each.name for each in inputs)} : {commas(each.type for each in inputs)})
      outs(%room : {result.type}) {{
  ^bb0({elements}, %unused: {narrow}):
    {newline.join(steps)}
    %narrow = arith.truncf {value} : f32 to {narrow}
    linalg.yield %narrow : {narrow}
  }} -> {result.type}""",
        )

    def inputs(self, seed=0):
        generator = np.random.default_rng(seed)
        return [random_array(generator, self._loops.shape(x.axes), self.element) for x in self._arguments]

    def reference(self, inputs):
        x, weights, *added = (array.astype(np.float64) for array in inputs)
        result = np.einsum(f"mk,{self.rhs}->mn", x, weights, optimize=True) + (added[0] if self.bias else 0)
        if self.gelu:
            result = result * (1 + np.vectorize(math.erf)(result / math.sqrt(2))) / 2
        return result + (added[-1] if self.residual else 0)


@dataclass(frozen=True)
class Convolution(Problem):
    """NHWC by HWCF, with no padding."""

    size: int = 8
    """Of the output, in both directions."""
    window: int = 3
    channels: int = 64
    filters: int = 64
    batch: int = 2
    element: str = "f16"

    result_element = "f32"

    @property
    def _shapes(self):
        image = self.size + self.window - 1
        return (
            (self.batch, image, image, self.channels),
            (self.window, self.window, self.channels, self.filters),
            (self.batch, self.size, self.size, self.filters),
        )

    def mlir(self):
        image, weights, result = (
            tensor_of(shape, element)
            for shape, element in zip(self._shapes, (self.element, self.element, "f32"), strict=True)
        )
        return f"""
func.func @main(%image: {image}, %weights: {weights}) -> {result} {{
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : {result}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {result}) -> {result}
  %result = linalg.conv_2d_nhwc_hwcf ins(%image, %weights : {image}, {weights})
      outs(%zeros : {result}) -> {result}
  return %result : {result}
}}
"""

    def inputs(self, seed=0):
        generator = np.random.default_rng(seed)
        return [random_array(generator, shape, self.element) for shape in self._shapes[:2]]

    def reference(self, inputs):
        image, weights = (array.astype(np.float64) for array in inputs)
        windows = np.lib.stride_tricks.sliding_window_view(image, (self.window, self.window), axis=(1, 2))
        return np.einsum("nyxchw,hwcf->nyxf", windows, weights, optimize=True)
