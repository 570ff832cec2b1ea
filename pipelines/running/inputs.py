"""Seeded random inputs, and the sizes that dynamic shapes leave open."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

import ml_dtypes
import numpy as np

from layout_passes.host.elements import Array, integer_range, is_integer
from layout_passes.host.errors import InputError
from layout_passes.host.signature import UNUSED, Input, ValueType


def with_sizes(types: Sequence[ValueType], dynamic_sizes: int | Sequence[int]) -> list[ValueType]:
    """Fills in each dynamic size: all with one number, or each with the next of several."""
    sizes = [dynamic_sizes] if isinstance(dynamic_sizes, int) else list(dynamic_sizes)
    needed = sum(type.shape.count(None) for type in types)
    if len(sizes) != needed and not (len(sizes) == 1 and needed):
        remedy = (
            "give one size for all, or one for each, as in --dynamic-sizes=128" if needed else "give none"
        )
        raise InputError(
            f"the inputs ({', '.join(map(str, types))}) have {needed} dynamic size{'s' * (needed != 1)}, "
            f"but {len(sizes)} {'was' if len(sizes) == 1 else 'were'} given: {remedy}"
        )
    if any(size < 0 for size in sizes):
        raise InputError(f"a dynamic size cannot be negative, as {min(sizes)} is")
    remaining = repeat(sizes[0]) if len(sizes) == 1 else iter(sizes)
    return [
        replace(type, shape=tuple(next(remaining) if size is None else size for size in type.shape))
        for type in types
    ]


def with_values(inputs: Sequence[Input], seed: int) -> list[Array]:
    """Draws the inputs of which only the type is given."""
    return [
        random_array(each, seed, number) if isinstance(each, ValueType) else each
        for number, each in enumerate(inputs)
    ]


def random_array(type: ValueType, seed: int, position: int) -> Array:
    """Values that suit what a tensor of this type usually is. Each position has its own stream."""
    random, dtype, shape = np.random.default_rng([seed, position]), type.dtype, type.sizes
    if dtype == np.bool_:
        return np.asarray(random.random(shape, np.float32) < 0.75)
    if is_integer(dtype):
        # Bytes and narrower are quantised data. Wider integers are mostly indices, which must stay small.
        held = integer_range("i8" if type == UNUSED else type.element)
        assert held is not None
        low, high = (held.start, held.stop - 1) if dtype.itemsize == 1 else (0, 7)
        drawn = random.integers(low, high, shape, dtype if dtype.kind in "iu" else np.int8, endpoint=True)
        return np.asarray(drawn).astype(dtype, copy=False)
    if not shape or dtype == ml_dtypes.float8_e8m0fnu:
        return np.asarray(random.uniform(0.05, 0.25, shape)).astype(dtype)  # A scale.
    return random.standard_normal(shape, np.float32).astype(dtype)
