"""Matmuls and convolutions, each with its program, inputs and a float64 reference.

Products of narrow floats are exact in the accumulator's type, so only that type's rounding shows.
"""

import math
from dataclasses import dataclass

import numpy as np

from support.arrays import DTYPES, random_array
from support.mlir import Loops, affine_map, commas, main_function, tensor_of
from support.problem import Problem
from support.targets import has_element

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
class Quantised(Problem):
    """`x @ ((weights - zeros) * scales).T`, with a scale for each column and each `group` along k.

    Axes: m rows, n columns, g groups, j within a group. With `flat`, the matmul has a single k.
    """

    m: int = 8
    n: int = 128
    k: int = 256
    element: str = "f16"
    stored: str = "i4"
    signed: bool = False
    group: int = 128
    zeros: str = ""
    """The zero points' type, which is the weights' or the operands', or empty for none."""
    rhs: str = "ngj"
    scales: str = "ng"
    dynamic: str = ""
    flat: bool = False

    @property
    def result_element(self):
        return self.element

    def runs_on(self, target):
        return super().runs_on(target) and ("f8" not in self.stored or has_element(target, self.stored))

    @property
    def _loops(self):
        sizes = {"m": self.m, "n": self.n, "g": self.k // self.group, "j": self.group, "k": self.k}
        return Loops(sizes, self.dynamic)

    @property
    def _arguments(self):
        forms = {
            "%x": ("mk" if self.flat else "mgj", self.element),
            "%weights": (self.rhs, self.stored),
            "%scales": (self.scales, self.element),
            **({"%zeros": (self.scales, self.zeros)} if self.zeros else {}),
        }
        return {name: (self._loops.value(name, *form), form[1]) for name, form in forms.items()}

    def _steps(self):
        wide, sign = self.element, "s" if self.signed else "u"
        if self.stored.startswith("f"):
            return [f"%value = arith.extf %weights_one : {self.stored} to {wide}"]
        if self.zeros == self.stored:
            return [
                f"%weight = arith.ext{sign}i %weights_one : {self.stored} to i32",
                f"%zero_point = arith.ext{sign}i %zeros_one : {self.stored} to i32",
                "%difference = arith.subi %weight, %zero_point : i32",
                f"%value = arith.sitofp %difference : i32 to {wide}",
            ]
        name = "%weight" if self.zeros else "%value"
        converted = f"{name} = arith.{sign}itofp %weights_one : {self.stored} to {wide}"
        return [converted, *[f"%value = arith.subf %weight, %zeros_one : {wide}"] * bool(self.zeros)]

    def mlir(self):
        loops, wide, newline = self._loops, self.element, "\n    "
        x, *stored = (value for value, _ in self._arguments.values())
        whole, sums = loops.value("%whole", self.rhs, wide), loops.value("%sums", "mn", "f32")
        result, operand, collapse = loops.value("%result", "mn", wide), whole, ""
        if self.flat:
            operand = loops.value("%flat", self.rhs.replace("gj", "k"), wide)
            groups = "[[0], [1, 2]]" if self.rhs[0] == "n" else "[[0, 1], [2]]"
            collapse = f"%flat = tensor.collapse_shape %whole {groups} : {whole.type} into {operand.type}"
        elements = commas(f"{name}_one: {type}" for name, (_, type) in list(self._arguments.items())[1:])
        maps = commas(affine_map("mn" + x.axes[1:], each.axes) for each in (x, operand, sums))
        return main_function(
            {each.name: each.type for each in (x, *stored)},
            {result.name: result.type},
            loops.dynamic_sizes([x, *stored]),
            f"""%room = {loops.empty(whole)}
  %whole = linalg.generic {{
      indexing_maps = [{commas(affine_map(self.rhs, each.axes) for each in (*stored, whole))}],
      iterator_types = ["parallel", "parallel", "parallel"]}}
      ins({commas(each.name for each in stored)} : {commas(each.type for each in stored)})
      outs(%room : {whole.type}) {{
  ^bb0({elements}, %unused: {wide}):
    {newline.join(self._steps())}
    %scaled = arith.mulf %value, %scales_one : {wide}
    linalg.yield %scaled : {wide}
  }} -> {whole.type}""",
            collapse,
            f"""%zero = arith.constant 0.0 : f32
  %empty = {loops.empty(sums)}
  %start = linalg.fill ins(%zero : f32) outs(%empty : {sums.type}) -> {sums.type}
  %sums = linalg.contract indexing_maps = [{maps}]
      ins(%x, {operand.name} : {x.type}, {operand.type}) outs(%start : {sums.type}) -> {sums.type}
  %result = arith.truncf %sums : {sums.type} to {result.type}""",
        )

    def inputs(self, seed=0):
        generator = np.random.default_rng(seed)

        def drawn(value, element):
            shape = self._loops.shape(value.axes)
            if element.startswith("i"):  # Signless, so unsigned ones are given by their bits.
                half = 1 << (int(element[1:]) - 1)
                return generator.integers(-half, half, shape).astype(DTYPES[element])
            return random_array(generator, shape, element)

        x, weights, scales, *zeros = (drawn(*each) for each in self._arguments.values())
        return [x, weights, (scales / 16).astype(scales.dtype), *zeros]

    def reference(self, inputs):
        def spread(array, axes):
            """As float64 over n, g and j."""
            numbers = array.astype(np.float64)
            if array.dtype in (DTYPES["i4"], DTYPES["i8"]) and not self.signed:
                numbers %= 1 << int(self.stored[1:])
            ordered = np.einsum(f"{axes}->{''.join(each for each in 'ngj' if each in axes)}", numbers)
            return ordered.reshape(
                [
                    size if axis in axes else 1
                    for axis, size in zip("ngj", self._loops.shape("ngj"), strict=True)
                ]
            )

        x, weights, scales, *zeros = inputs
        values = spread(weights, self.rhs) - (spread(zeros[0], self.scales) if zeros else 0)
        # The program rounds both the difference and the product to its operands' type.
        operand = (values.astype(x.dtype).astype(np.float64) * spread(scales, self.scales)).astype(x.dtype)
        return (
            x.astype(np.float64).reshape(self.m, self.k)
            @ operand.astype(np.float64).reshape(self.n, self.k).T
        )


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
