"""Where an array is and how it lies there, whichever library owns it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Place = tuple[str, int]
"""Where an array's memory is: ("cpu", 0), or a kind of GPU and its number."""

HOST: Place = ("cpu", 0)
FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "bool": 1, "int32": 4, "int64": 8}
ITEM_BYTES |= dict.fromkeys(FP8, 1)


class ArrayLayout(NamedTuple):
    """An array without its data. `strides` count elements, and `skew` the bytes past an aligned address."""

    shape: Shape
    strides: Shape
    dtype: str
    skew: int = 0

    @staticmethod
    def dense(shape: Sequence[int], dtype: str) -> ArrayLayout:
        return ArrayLayout(tuple(shape), tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), dtype)

    @property
    def span(self) -> int:
        """How many elements lie from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


def strides_like(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> Shape:
    """For a dense array of the shape `wanted`, whose dimensions lie in the order of another array's.

    The last stays the innermost. So a query that is a transposed (batch, length, heads, size) gives such an
    output, as in PyTorch's fused kernels. A broadcast array has no order, and one row needs none. The sizes
    may be symbolic.
    """
    order = list(range(len(wanted) - 1))
    if tuple(shape[:-1]) == tuple(wanted[:-1]) and wanted[-2] != 1:
        moving = [axis for axis in order if shape[axis] != 1]
        if all(strides[axis] != 0 for axis in moving):
            by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
            order = [next(by_stride) if axis in moving else axis for axis in order]
    result, step = [1] * len(wanted), wanted[-1]
    for axis in reversed(order):
        result[axis], step = step, step * wanted[axis]
    return tuple(result)
