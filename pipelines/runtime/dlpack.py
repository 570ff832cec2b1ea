"""Reads any library's array through DLPack, and offers device memory the same way."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime.memory import FP8, HOST, ITEM_BYTES, ArrayLayout, Place, Shape

# DLDeviceType. Pinned memory counts as the host's, and managed memory as the GPU's.
_PLACES = {1: "cpu", 3: "cpu", 11: "cpu", 2: "cuda", 13: "cuda", 10: "hip"}
_DEVICE_TYPES = {"cuda": 2, "hip": 10}
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BFLOAT = 4
_BYTE_TYPES = {6: "bool", **dict(enumerate(FP8, 10))}


class _DLTensor(ctypes.Structure):
    """DLTensor, with which a DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def place_of(name: str, array: Any) -> Place:
    if not hasattr(array, "__dlpack__") or not hasattr(array, "__dlpack_device__"):
        raise AttentionError(
            f"{name} is a {type(array).__name__}, but must be a NumPy array or support DLPack"
        )
    kind, index = array.__dlpack_device__()
    if kind not in _PLACES:
        raise AttentionError(
            f"{name} is on a device of DLPack type {int(kind)}: move it to the CPU, CUDA or ROCm"
        )
    return HOST if _PLACES[kind] == "cpu" else (_PLACES[kind], index)


def borrow(name: str, array: Any, stream: int | None) -> tuple[ArrayLayout, int, object]:
    """The layout, the address and what keeps it valid. Its library makes `stream` wait for the data."""
    try:
        capsule = array.__dlpack__() if stream is None else array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise AttentionError(f"{name} cannot be passed through DLPack: {error}") from None
    tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    kind = _TYPE_CODES.get(tensor.code, f"DLPack type {tensor.code}, of width ")
    dtype = (tensor.bits == 8 and _BYTE_TYPES.get(tensor.code)) or f"{kind}{tensor.bits}"
    layout = ArrayLayout.dense(
        tensor.shape[: tensor.ndim], dtype if tensor.lanes == 1 else f"vectors of {tensor.lanes} {dtype}"
    )
    if tensor.strides:
        layout = layout._replace(strides=tuple(tensor.strides[: tensor.ndim]))
    return layout, (tensor.data or 0) + tensor.byte_offset, capsule


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self._owner = interface, owner


def as_numpy(layout: ArrayLayout, pointer: int, owner: object, item: str) -> np.ndarray[Any, Any]:
    """An array of NumPy's type `item` over memory that `owner` keeps alive. Making it reads nothing."""
    strides = tuple(stride * np.dtype(item).itemsize for stride in layout.strides)
    interface = {"version": 3, "shape": layout.shape, "strides": strides, "typestr": np.dtype(item).str}
    if not pointer:
        return np.empty(layout.shape, item)
    return np.asarray(_Memory(interface | {"data": (pointer, False)}, owner))


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A finished result on a GPU, for any library's `from_dlpack`."""

    shape: Shape
    dtype: str
    _place: Place
    pointer: int = field(repr=False)
    _owner: object = field(repr=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DEVICE_TYPES[self._place[0]], self._place[1]

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("this array can be shared where it is, but not copied")
        # NumPy's capsule, relabelled: its deleter is C code, and so is safe on any thread and at exit.
        layout = ArrayLayout.dense(self.shape, self.dtype)
        capsule = as_numpy(layout, self.pointer, self._owner, f"f{ITEM_BYTES[self.dtype]}").__dlpack__()
        tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if self.dtype == "bfloat16":
            tensor.code = _BFLOAT
        return capsule
