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
