"""Reads and writes ops of the torch dialect, for which IREE ships no bindings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from iree.compiler import ir

from layout_passes.builder import Builder
from layout_passes.formula.expr import Unsupported

__all__ = ["FLEX_ATTENTION", "SDPA", "Tensor", "TorchBuilder", "broadcast", "operator_name"]

SDPA = "torch.aten.scaled_dot_product_attention"
FLEX_ATTENTION = "torch.hop_flex_attention"
_PREFIX = "!torch.vtensor<["
_DTYPE_NUMBERS = {"si64": 4, "f16": 5, "f32": 6, "f64": 7, "bf16": 15}  # Those of c10::ScalarType.

Shape = tuple[int | None, ...]


def operator_name(op: ir.Operation) -> str:
    """An op's name, or the name of the ONNX or aten op that a `torch.operator` stands for."""
    name: str = op.name
    return str(op.attributes["name"].value) if name == "torch.operator" else name


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        next((size for size in sizes if size not in (1, None)), None if None in sizes else 1)
        for sizes in columns
    )


@dataclass(frozen=True)
class Tensor:
    """A `!torch.vtensor` of known rank. A dynamic size is None."""

    value: ir.Value
    shape: Shape
    dtype: str

    @classmethod
    def of(cls, value: ir.Value) -> Tensor:
        """Raises Unsupported."""
        text = str(value.type)
        if not text.startswith(_PREFIX):
            raise Unsupported(f"an operand is a {text}, and not a tensor of known rank")
        sizes, _, dtype = text[len(_PREFIX) : -1].partition("],")
        return cls(
            value, tuple(None if size == "?" else int(size) for size in sizes.split(",") if size), dtype
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    def resized(self, dim: int, *sizes: int | None) -> Shape:
        """The shape with `sizes` in place of one dimension."""
        dim %= self.rank
        return (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])


Operand: TypeAlias = Tensor | ir.Value | bool | int | float | None


class TorchBuilder:
    """Inserts aten ops before an op. Python's numbers and None become constants."""

    def __init__(self, before: ir.Operation) -> None:
        self._builder = Builder.before(before)

    def value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, Tensor):
            return operand.value
        if operand is None:
            return self._builder.pure("torch.constant.none", "!torch.none")
        if isinstance(operand, bool):
            return self._builder.pure("torch.constant.bool", "!torch.bool", value=ir.BoolAttr.get(operand))
        if isinstance(operand, int):
            return self._builder.pure("torch.constant.int", "!torch.int", value=f"{operand} : i64")
        if isinstance(operand, float):
            return self._builder.pure(
                "torch.constant.float", "!torch.float", value=ir.FloatAttr.get_f64(operand)
            )
        return operand

    def tensor(self, name: str, shape: Shape, dtype: str, *operands: Operand) -> Tensor:
        sizes = ",".join("?" if size is None else str(size) for size in shape)
        op = self._builder.op(name, [f"{_PREFIX}{sizes}],{dtype}>"], [self.value(each) for each in operands])
        return Tensor(op.result, shape, dtype)

    def aten(self, name: str, shape: Shape, first: Tensor, *operands: Operand, dtype: str = "") -> Tensor:
        """The result has the dtype of `first`, unless one is given."""
        return self.tensor(f"torch.aten.{name}", shape, dtype or first.dtype, first, *operands)

    def elementwise(self, name: str, first: Tensor, *operands: Operand, dtype: str = "") -> Tensor:
        shape = broadcast(*(each.shape for each in (first, *operands) if isinstance(each, Tensor)))
        return self.aten(name, shape, first, *operands, dtype=dtype)

    def integers(self, numbers: Sequence[Operand]) -> ir.Value:
        return self._list("int", numbers)

    def size(self, tensor: Tensor, dim: int) -> ir.Value:
        if (static := tensor.shape[dim]) is not None:
            return self.value(static)
        return self._builder.pure("torch.aten.size.int", "!torch.int", tensor.value, self.value(dim))

    def positions(self, tensor: Tensor, dim: int) -> Tensor:
        """0, 1, 2 and so on, as many as `tensor` has along `dim`."""
        size, dtype = self.size(tensor, dim), _DTYPE_NUMBERS["si64"]
        return self.tensor("torch.aten.arange", (tensor.shape[dim],), "si64", size, dtype, None, None, None)

    def converted(self, tensor: Tensor, dtype: str) -> Tensor:
        if dtype not in _DTYPE_NUMBERS:
            raise Unsupported(f"it works on {dtype}")
        return self.elementwise("to.dtype", tensor, _DTYPE_NUMBERS[dtype], False, False, None, dtype=dtype)

    def unsqueeze(self, tensor: Tensor, *dims: int) -> Tensor:
        for dim in dims:
            tensor = self.aten("unsqueeze", (*tensor.shape[:dim], 1, *tensor.shape[dim:]), tensor, dim)
        return tensor

    def slice(self, tensor: Tensor, dim: int, start: int | None, stop: int | None) -> Tensor:
        size = tensor.shape[dim]
        shape = tensor.resized(dim, None if size is None else len(range(size)[start:stop]))
        return self.aten(
            "slice.Tensor", shape, tensor, dim, start or 0, 2**63 - 1 if stop is None else stop, 1
        )

    def concatenate(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        sizes = [each.shape[dim] for each in tensors]
        shape = tensors[0].resized(dim, None if None in sizes else sum(size or 0 for size in sizes))
        return self.tensor("torch.aten.cat", shape, tensors[0].dtype, self._list("vtensor", tensors), dim)

    def swap(self, tensor: Tensor, dim: int) -> Tensor:
        """Transposes dimension `dim` and the next."""
        shape = (*tensor.shape[:dim], tensor.shape[dim + 1], tensor.shape[dim], *tensor.shape[dim + 2 :])
        return self.aten("transpose.int", shape, tensor, dim, dim + 1)

    def replace(self, old: ir.Value, new: Tensor) -> None:
        """Gives the users of `old` the new tensor, in the type that they expect."""
        value = new.value
        if value.type != old.type:
            value = self._builder.op("torch.tensor_static_info_cast", [old.type], [value]).result
        old.replace_all_uses_with(value)

    def _list(self, element: str, items: Sequence[Operand]) -> ir.Value:
        values = [self.value(each) for each in items]
        return self._builder.op("torch.prim.ListConstruct", [f"!torch.list<{element}>"], values).result
