"""How each kind of array is read, which stream its work goes on, and how results are made in its likeness."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from layout_passes.host.elements import Array
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime import dlpack
from layout_passes.pipelines.runtime.dlpack import DeviceArray
from layout_passes.pipelines.runtime.drivers import GPU_KINDS, open_gpu
from layout_passes.pipelines.runtime.memory import HOST, ITEM_BYTES, ArrayLayout, Place, Shape

ALIGNMENT = 64
"""Kernels assume it of each buffer. An array that starts elsewhere is passed as a buffer and an offset."""

_UNKNOWN_SIZE = 1024  # For one that depends on data.


class Result(NamedTuple):
    """A program writes `written`. The gradient of a broadcast input has axes still to be `summed`."""

    shape: Shape
    dtype: str
    written: Shape
    summed: Shape = ()
    strides: Shape | None = None
    """Those of `shape`, where they may not be contiguous. Only torch is given such a result."""

    @property
    def layout(self) -> ArrayLayout:
        """Of what is written."""
        if self.strides is None or self.summed:
            return ArrayLayout.dense(self.written, self.dtype)
        return ArrayLayout(self.written, self.strides, self.dtype)


class View(NamedTuple):
    """`data` is a host array, or an aligned address on a GPU. `owner` is any DLPack capsule behind it."""

    layout: ArrayLayout
    place: Place
    data: Any
    owner: object = None


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


@functools.cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def example_of(size: Any) -> int:
    """A symbolic size's value in the call that torch is tracing. Unlike `int`, it does not fix the size."""
    return size if isinstance(size, int) else int(size.node.hint) if size.node.has_hint() else _UNKNOWN_SIZE


def meta_layout(tensor: Any) -> ArrayLayout:
    """A tensor without memory, as it would lie on a GPU."""
    skew = example_of(tensor.storage_offset()) * tensor.element_size() % ALIGNMENT
    shape, strides = (tuple(map(example_of, each)) for each in (tensor.shape, tensor.stride()))
    return ArrayLayout(shape, strides, dtype_name(tensor.dtype), skew)


def place_of_tensor(tensor: Any) -> Place | None:
    """None on the meta device."""
    if tensor.device.type == "cuda":
        return "hip" if sys.modules["torch"].version.hip else "cuda", tensor.device.index
    return None if tensor.device.type == "meta" else HOST


def _on_gpu(layout: ArrayLayout, place: Place, pointer: int, owner: object = None) -> View:
    skew = pointer % ALIGNMENT
    return View(ArrayLayout(*layout[:3], skew), place, pointer - skew, owner)


def _distinct(array: Array) -> Array:
    """The array without the repetitions of a broadcast."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def _own_layout(array: Array) -> ArrayLayout | None:
    """None if a kernel cannot follow a host array's strides, or they skip most of the memory."""
    strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
    layout = ArrayLayout(array.shape, strides, array.dtype.name)
    is_regular = array.flags.aligned and array.dtype.isnative and min(strides, default=0) >= 0
    return layout if is_regular and layout.span <= 4 * _distinct(array).size else None


def _on_host(array: Array) -> View:
    if (layout := _own_layout(array)) is None:
        packed = ArrayLayout.dense(_distinct(array).shape, array.dtype.name)
        strides = tuple(new * (old != 0) for new, old in zip(packed.strides, array.strides, strict=True))
        layout = ArrayLayout(array.shape, strides, packed.dtype)
    return View(layout, HOST, array)


def host_memory(view: View) -> Array:
    """The elements that a host view's strides index, as a flat array. It is a copy only where it must be."""
    array = view.data
    if _own_layout(array) is None:
        array = np.array(_distinct(array), array.dtype.newbyteorder("="), order="C")
    raw = array.view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(raw, (view.layout.span,), (raw.itemsize,), writeable=False)


class Library:
    """NumPy on the host. On a GPU, any library with DLPack: its stream is unknown, so the call waits."""

    takes_strides = False
    """Whether its results may be other than contiguous."""

    def __init__(self, place: Place) -> None:
        self.place = place

    @property
    def stream(self) -> int:
        return 0 if self.place == HOST else GPU_KINDS[self.place[0]].default_stream

    def view(self, name: str, array: Any) -> View:
        if isinstance(array, np.ndarray):
            return _on_host(np.asarray(array))
        array = array.detach() if is_tensor(array) else array
        place = dlpack.place_of(name, array)
        stream = self.stream or GPU_KINDS[place[0]].default_stream if place == self.place != HOST else None
        layout, pointer, capsule = dlpack.borrow(name, array, stream)
        if place != HOST or layout.dtype not in ITEM_BYTES:
            return _on_gpu(layout, place, pointer, capsule)
        raw = dlpack.as_numpy(layout, pointer, capsule, f"u{ITEM_BYTES[layout.dtype]}")
        return _on_host(raw.view(numpy_type(layout.dtype)))

    def from_host(self, data: Array, layout: ArrayLayout) -> Any:
        """An array, from its bytes."""
        return data.view(numpy_type(layout.dtype)).reshape(layout.shape)

    def empty(self, layout: ArrayLayout) -> tuple[Any, int]:
        """An array on the GPU, and its address."""
        allocation = open_gpu(*self.place).allocate(nbytes(layout.shape, layout.dtype))
        return DeviceArray(
            layout.shape, layout.dtype, self.place, allocation.pointer, allocation
        ), allocation.pointer

    def within(self, block: Any, offset: int, layout: ArrayLayout) -> Any:
        """An array that starts so many bytes into another."""
        return DeviceArray(layout.shape, layout.dtype, self.place, block.pointer + offset, block)

    def full(self, result: Result, value: float) -> Any:
        values = np.full(result.shape, value, numpy_type(result.dtype))
        if self.place == HOST:
            return values
        gpu = open_gpu(*self.place)
        with gpu:
            array, pointer = self.empty(ArrayLayout.dense(result.shape, result.dtype))
            if values.size:
                gpu.upload(pointer, values.ctypes.data, values.nbytes)
                gpu.wait(gpu.default_stream)
        return array

    def summed(self, array: Any, result: Result) -> Any:
        """The gradient of a broadcast input, from one for each of its uses."""
        if isinstance(array, DeviceArray):
            raise AttentionError(
                "the gradient of a broadcast input needs a sum, which only torch, CuPy and host arrays have: "
                "broadcast the inputs yourself, and sum their gradients"
            )
        return array.sum(result.summed, dtype=np.float32).astype(array.dtype).reshape(result.shape)


class _Torch(Library):
    takes_strides = True

    def __init__(self, query: Any) -> None:
        self._torch, self._device = sys.modules["torch"], query.device
        self._kind = "hip" if self._torch.version.hip else "cuda"
        super().__init__(place_of_tensor(query) or HOST)

    @property
    def stream(self) -> int:
        # The private call is what torch's own generated code uses: it builds no Stream object.
        return 0 if self.place == HOST else int(self._torch._C._cuda_getCurrentRawStream(self.place[1]))

    def view(self, name: str, array: Any) -> View:
        if not isinstance(array, self._torch.Tensor) or not array.is_cuda:
            return super().view(name, array)
        pointer = array.data_ptr()
        layout = ArrayLayout(tuple(array.shape), array.stride(), dtype_name(array.dtype), pointer % ALIGNMENT)
        return View(layout, (self._kind, array.get_device()), pointer - layout.skew)

    def from_host(self, data: Array, layout: ArrayLayout) -> Any:
        tensor, pointer = self.empty(layout)
        ctypes.memmove(pointer, data.ctypes.data, data.nbytes)
        return tensor

    def empty(self, layout: ArrayLayout) -> tuple[Any, int]:
        dtype = getattr(self._torch, layout.dtype)
        tensor = self._torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=self._device)
        return tensor, tensor.data_ptr()

    def within(self, block: Any, offset: int, layout: ArrayLayout) -> Any:
        # Not a view of the block, or autograd would forbid changing the result in place.
        tensor = self._torch.empty(0, dtype=getattr(self._torch, layout.dtype), device=self._device)
        start = offset // ITEM_BYTES[layout.dtype]
        return tensor.set_(block.untyped_storage(), start, layout.shape, layout.strides)

    def _finished(self, result: Result) -> Any:
        return self.empty(result._replace(written=result.shape, summed=()).layout)[0]

    def full(self, result: Result, value: float) -> Any:
        return self._finished(result).fill_(value)

    def summed(self, array: Any, result: Result) -> Any:
        total = array.sum(result.summed, dtype=self._torch.float32)
        return self._finished(result).copy_(total.reshape(result.shape))


class _CuPy(Library):
    def __init__(self, query: Any) -> None:
        super().__init__(dlpack.place_of("query", query))
        self._cupy, self._device = sys.modules["cupy"], query.device

    @property
    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.place[1]).ptr)

    def view(self, name: str, array: Any) -> View:
        if not isinstance(array, self._cupy.ndarray):
            return super().view(name, array)
        if any(
            step % array.itemsize for size, step in zip(array.shape, array.strides, strict=True) if size > 1
        ):
            raise AttentionError(f"{name}'s strides are no multiples of its elements: pass a contiguous copy")
        layout = ArrayLayout(
            array.shape, tuple(step // array.itemsize for step in array.strides), array.dtype.name
        )
        return _on_gpu(layout, (self.place[0], array.device.id), array.data.ptr)

    def empty(self, layout: ArrayLayout) -> tuple[Any, int]:
        with self._device:
            block = self._cupy.cuda.alloc(nbytes(layout.shape, layout.dtype))
        return self._cupy.ndarray(layout.shape, numpy_type(layout.dtype), block), block.ptr

    def within(self, block: Any, offset: int, layout: ArrayLayout) -> Any:
        return self._cupy.ndarray(layout.shape, numpy_type(layout.dtype), block.data + offset)

    def full(self, result: Result, value: float) -> Any:
        with self._device:
            return self._cupy.full(result.shape, value, numpy_type(result.dtype))


def library_of(query: Any, name: str = "query") -> Library:
    """The query's library decides the stream, and the type of the results."""
    if is_tensor(query):
        return _Torch(query)
    if (cupy := sys.modules.get("cupy")) is not None and isinstance(query, cupy.ndarray):
        return _CuPy(query)
    return Library(HOST if isinstance(query, np.ndarray) else dlpack.place_of(name, query))


def nbytes(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * numpy_type(dtype).itemsize


def is_tensor(array: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor)
