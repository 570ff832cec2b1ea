"""Device buffers, and unaligned gathers and scatters on their bytes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from layout_passes.simulator.llvm.types import Array

if TYPE_CHECKING:
    from layout_passes.simulator.host.commands import Dispatch

NAN_BYTE = 0xFF
"""Fills memory that nothing has written: a NaN in f16, bf16, f32, f64 and OCP's 8-bit floats."""


class Buffer:
    """One allocation. Memory is taken when first touched, so tracing a large program costs none."""

    def __init__(self, size: int, name: str, contents: Array | None = None, zeroed: bool = False) -> None:
        self.size = size
        self.name = name
        self.last_writer: str | None = None
        """The last kernel that was given this buffer to write."""
        self.outlives_call = False
        """Whether it belongs to the loaded program, and so to every call of it."""
        self.map_writers: dict[int, tuple[Dispatch, tuple[int, ...]]] = {}
        """By offset, the launch and workgroup that last put a tensor map there."""
        self.contents = contents
        """What it starts with, if anything."""
        self._zeroed = zeroed

    def __repr__(self) -> str:
        return f"Buffer({self.size}, {self.name!r})"

    @cached_property
    def data(self) -> Array:
        if self.contents is not None:
            return np.array(self.contents, order="C").reshape(-1).view(np.uint8)
        return np.zeros(self.size, np.uint8) if self._zeroed else np.full(self.size, NAN_BYTE, np.uint8)

    @cached_property
    def written(self) -> Array:
        """One byte for each of `data`: 1 once it holds a value."""
        return np.full(self.size, self._zeroed or self.contents is not None, np.uint8)


@dataclass(frozen=True)
class Span:
    """A range of a buffer, in bytes."""

    buffer: Buffer
    offset: int
    length: int

    @property
    def data(self) -> Array:
        return self.buffer.data[self.offset : self.offset + self.length]

    @property
    def written(self) -> Array:
        return self.buffer.written[self.offset : self.offset + self.length]


def _records(data: Array, size: int) -> Array:
    """Views bytes as overlapping records, one starting at each byte, so one index moves `size` bytes."""
    dtype: Any = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    return np.ndarray((max(data.size - size + 1, 0),), dtype, data.data, strides=(1,))


def gather(data: Array, offsets: Array, size: int) -> Array:
    """The `size` bytes at each offset, along a new last axis."""
    return np.ascontiguousarray(_records(data, size)[offsets])[..., None].view(np.uint8)


def scatter(data: Array, offsets: Array, values: Array) -> None:
    """Writes the bytes along the last axis of `values` at each offset."""
    records = _records(data, values.shape[-1])
    records[offsets] = np.ascontiguousarray(values).view(records.dtype)[..., 0]
