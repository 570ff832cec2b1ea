"""The short way to a call's kernels, for torch tensors on a GPU that are like those of an earlier call.

A short kernel takes less time than the Python before it, so this does as little as it can. It compares and
allocates with the two helpers that torch.compile's own generated code runs on.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from layout_passes.host.errors import RunError
from layout_passes.pipelines.attention.execution import OnGpu
from layout_passes.pipelines.runtime.arrays import ALIGNMENT, Library, View
from layout_passes.pipelines.runtime.memory import ITEM_BYTES

__all__ = ["Repeat", "Repeats", "lengths_of", "remember"]

_MOST_KEYS, _MOST_OF_A_KEY = 512, 4
_Kept = TypeVar("_Kept")


def remember(table: dict[Hashable, _Kept], key: Hashable, value: _Kept) -> None:
    """In a table that starts again when it is full, so that looking something up costs no bookkeeping."""
    if len(table) >= _MOST_KEYS:
        table.clear()
    table[key] = value


def lengths_of(query: Any, key: Any) -> Hashable:
    """For a key of `Repeats`. The arrays are not checked yet, so they may be anything."""
    try:
        return int(query.numel()), int(key.numel())
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None


class Repeat:
    """A call whose tensors have passed every check."""

    def __init__(
        self, execution: OnGpu, library: Library, tensors: Sequence[Any], views: Sequence[View]
    ) -> None:
        torch = sys.modules["torch"]
        helpers = torch._C._dynamo.guards
        self._execution, self._library, self._device = execution, library, library.place[1]
        # A guard compares the type, device, shape and strides, and the flags of a lazy tensor or a wrapper.
        guards = (
            helpers.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None) for x in tensors
        )
        self._inputs = [
            (guard.check, view.layout.skew, view.layout.span * ITEM_BYTES[view.layout.dtype])
            for guard, view in zip(guards, views, strict=True)
        ]
        self._allocators = [
            partial(helpers._empty_strided_cuda, shape, strides, getattr(torch, dtype))
            for shape, strides, dtype, _ in execution.blocks
        ]
        self._current_device, self._stream_of = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        self._forward_ad = torch.autograd.forward_ad

    def pointers_of(self, tensors: Sequence[Any]) -> list[int] | None:
        """None unless they are like the first call's, and their memory has not been freed or shrunk."""
        pointers = []
        for tensor, (is_alike, skew, span) in zip(tensors, self._inputs, strict=False):
            if not is_alike(tensor):
                return None
            pointer, storage = tensor.data_ptr(), tensor.untyped_storage()
            if pointer % ALIGNMENT != skew or pointer + span > storage.data_ptr() + storage.nbytes():
                return None
            pointers.append(pointer - skew)
        return pointers

    def launch(self, pointers: list[int]) -> list[Any] | None:
        """The results, or None if this call has to go the long way."""
        if self._current_device() != self._device or self._forward_ad._current_level >= 0:
            return None
        blocks = []
        for allocate in self._allocators:
            blocks.append(block := allocate())
            pointers.append(block.data_ptr())
        try:
            self._execution.enqueue(self._stream_of(self._device), pointers)
        except RunError:  # A new thread has no context yet. The long way sets one, or says what is wrong.
            return None
        return self._execution.results(self._library, blocks)


class Repeats:
    """A key says all about a call but its tensors, and has their lengths, to leave few to try."""

    def __init__(self) -> None:
        self._table: dict[Hashable, tuple[Repeat, ...]] = {}

    def add(self, key: Hashable, repeat: Repeat) -> None:
        others = (each for each in self._table.get(key, ()) if each is not repeat)
        remember(self._table, key, (repeat, *others)[:_MOST_OF_A_KEY])

    def find(self, key: Hashable, tensors: Sequence[Any]) -> Repeat | None:
        return next((each for each in self._table.get(key, ()) if each.pointers_of(tensors)), None)

    def run(self, key: Hashable, tensors: Sequence[Any]) -> list[Any] | None:
        for repeat in self._table.get(key, ()):
            if pointers := repeat.pointers_of(tensors):
                return repeat.launch(pointers)
        return None
