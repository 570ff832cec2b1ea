"""Reads and writes ops of the torch dialect, for which IREE ships no bindings."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from iree.compiler import ir

from layout_passes.formula.expr import Unsupported
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.tensors import elementwise, loop_index, size_of, tensor_type
from layout_passes.ir.walking import attributes_of, defined_by
from layout_passes.ir.walking import shape as shape_of

SDPA = "torch.aten.scaled_dot_product_attention"
FLEX_ATTENTION = "torch.hop_flex_attention"
LIST = "torch.prim.ListConstruct"
ANNOTATIONS = ("torch.aten._assert_tensor_metadata", "torch.bind_symbolic_shape")
NARROW = ("f16", "bf16")
_TENSOR_TYPE = re.compile(r"!torch\.(?:vtensor<\[(?P<sizes>.*?)\]|v?tensor<.*?[]*]),(?P<dtype>.*)>")
_CONSTANTS = ("torch.constant.bool", "torch.constant.int", "torch.constant.float")
CASTS = ("to", "_to_copy", "type_as", "convert_element_type")  # As `family_of` names them.
# Those of c10::ScalarType.
DTYPE_NUMBERS = {"ui8": 0, "si8": 1, "si16": 2, "si32": 3, "si64": 4, "f16": 5, "f32": 6, "f64": 7}
DTYPE_NUMBERS |= {"i1": 11, "bf16": 15, "ui16": 27, "ui32": 28}

Shape = tuple[int | None, ...]


def operator_name(op: ir.Operation) -> str:
    """An op's name, or the name of the ONNX or aten op that a `torch.operator` stands for."""
    name: str = op.name
    return str(op.attributes["name"].value) if name == "torch.operator" else name


def family_of(op: ir.Operation) -> str:
    """`sum` for any overload of aten's or prims' `sum`, and an ONNX op's whole name. Otherwise empty."""
    name = operator_name(op)
    if name.startswith(("torch.aten.", "torch.prims.")):
        return name.split(".")[2]
    return name if name.startswith("onnx.") else ""


def constant_of(value: ir.Value) -> int | float | None:
    """The number or truth value that a torch constant holds. None for any other value."""
    op = defined_by(value, *_CONSTANTS)
    return op.attributes["value"].value if op else None


def items_of(operand: ir.Value) -> list[ir.Value]:
    """The operand itself, or the values that it lists."""
    op = defined_by(operand, LIST)
    return list(op.operands) if op else [operand]


def is_none(value: ir.Value) -> bool:
    return str(value.type) == "!torch.none"


def parse_tensor_type(type: ir.Type) -> tuple[Shape | None, str]:
    """A torch tensor's shape and dtype. Its type has no binding, so this alone parses it.

    Only a `!torch.vtensor` of known rank has a shape, and only a tensor a dtype.
    """
    found = _TENSOR_TYPE.fullmatch(str(type))
    if found is None or found["sizes"] is None:
        return None, found["dtype"] if found else ""
    sizes = filter(None, found["sizes"].split(","))
    return tuple(None if size == "?" else int(size) for size in sizes), found["dtype"]


def dtype_of(value: ir.Value) -> str:
    """Empty for what `Tensor.of` does not take."""
    shape, dtype = parse_tensor_type(value.type)
    return "" if shape is None else dtype


def is_tensor(value: ir.Value) -> bool:
    return bool(dtype_of(value))


def is_scalar_tensor(value: ir.Value) -> bool:
    return is_tensor(value) and not Tensor.of(value).rank


def is_narrow(value: ir.Value) -> bool:
    return dtype_of(value) in NARROW


def flat_operands(op: ir.Operation) -> list[ir.Value]:
    """Its operands, with the items of each list in the list's place."""
    return [item for operand in op.operands for item in items_of(operand)]


def torch_type(shape: Shape, dtype: str) -> str:
    return f"!torch.vtensor<[{','.join('?' if size is None else str(size) for size in shape)}],{dtype}>"


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        next((size for size in sizes if size not in (1, None)), None if None in sizes else 1)
        for sizes in columns
    )


def may_broadcast(shape: Shape, whole: Shape) -> bool:
    """Whether the ranks and the static sizes let `shape` broadcast to `whole`."""
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(not size or not full or size in (1, full) for size, full in pairs)


@dataclass(frozen=True)
class Tensor:
    """A `!torch.vtensor` of known rank. A dynamic size is None."""

    value: ir.Value
    shape: Shape
    dtype: str

    @classmethod
    def of(cls, value: ir.Value) -> Tensor:
        """Raises Unsupported."""
        shape, dtype = parse_tensor_type(value.type)
        if shape is None:
            raise Unsupported(f"an operand is a {value.type}, and not a tensor of known rank")
        return cls(value, shape, dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("f", "bf"))

    @property
    def builtin_type(self) -> str:
        return tensor_type(self.shape, self.dtype.removeprefix("s").removeprefix("u"))

    def resized(self, dim: int, *sizes: int | None) -> Shape:
        """The shape with `sizes` in place of one dimension."""
        dim %= self.rank
        return (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])


Operand: TypeAlias = Tensor | ir.Value | bool | int | float | None


class TorchBuilder:
    """Inserts aten ops before an op. Python's numbers and None become constants."""

    def __init__(self, before: ir.Operation) -> None:
        for dialect in ("torch", "torch_c"):
            before.context.get_dialect_descriptor(dialect)
        self.builder = Builder.before(before)

    def value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, Tensor):
            return operand.value
        if operand is None:
            return self.builder.pure("torch.constant.none", "!torch.none")
        if isinstance(operand, bool):
            return self.builder.pure("torch.constant.bool", "!torch.bool", value=ir.BoolAttr.get(operand))
        if isinstance(operand, int):
            number = ir.IntegerAttr.get(self.builder.type("i64"), operand)
            return self.builder.pure("torch.constant.int", "!torch.int", value=number)
        if isinstance(operand, float):
            return self.builder.pure(
                "torch.constant.float", "!torch.float", value=ir.FloatAttr.get_f64(operand)
            )
        return operand

    def tensor(self, name: str, shape: Shape, dtype: str, *operands: Operand) -> Tensor:
        op = self.builder.op(name, [torch_type(shape, dtype)], [self.value(each) for each in operands])
        return Tensor(op.result, shape, dtype)

    def aten(self, name: str, shape: Shape, first: Tensor, *operands: Operand, dtype: str = "") -> Tensor:
        """The result has the dtype of `first`, unless one is given."""
        return self.tensor(f"torch.aten.{name}", shape, dtype or first.dtype, first, *operands)

    def elementwise(self, name: str, first: Tensor, *operands: Operand, dtype: str = "") -> Tensor:
        shape = broadcast(*(each.shape for each in (first, *operands) if isinstance(each, Tensor)))
        return self.aten(name, shape, first, *operands, dtype=dtype)

    def integers(self, numbers: Sequence[Operand]) -> ir.Value:
        return self._list("int", numbers)

    def tensors(self, tensors: Sequence[Operand]) -> ir.Value:
        return self._list("vtensor", tensors)

    def size(self, tensor: Tensor, dim: int) -> ir.Value:
        if (static := tensor.shape[dim]) is not None:
            return self.value(static)
        return self.builder.pure("torch.aten.size.int", "!torch.int", tensor.value, self.value(dim))

    def extent(self, tensor: Tensor, dim: int) -> Int:
        """`size` as an index, for ops outside the torch dialect."""
        if (static := tensor.shape[dim]) is not None:
            return self.builder.integer(static)
        return Int(self.builder, size_of(self.builder, self.to_builtin(tensor), dim % tensor.rank))

    def from_index(self, index: Int | int) -> ir.Value:
        """An index as a torch int."""
        return self.builder.pure("torch_c.from_i64", "!torch.int", self.builder.integer(index, "i64").value)

    def to_builtin(self, tensor: Tensor) -> ir.Value:
        if tensor.dtype == "unk":
            raise Unsupported("the element type of an operand is not known")
        return self.builder.pure("torch_c.to_builtin_tensor", tensor.builtin_type, tensor.value)

    def from_builtin(self, value: ir.Value, dtype: str) -> Tensor:
        return self.tensor("torch_c.from_builtin_tensor", shape_of(value), dtype, value)

    def tabulate(self, sizes: Sequence[Int | int], dtype: str, element: Callable[..., ir.Value]) -> Tensor:
        """The tensor that has `element(*indices)` at each place."""

        def body() -> ir.Value:
            return element(*(loop_index(self.builder, loop) for loop in range(len(sizes))))

        shape = [size if isinstance(size, int) else size.value for size in sizes]
        op = elementwise(self.builder, (), shape, dtype.removeprefix("s"), body)
        return self.from_builtin(op.result, dtype)

    def positions(self, tensor: Tensor, dim: int) -> Tensor:
        """0, 1, 2 and so on, as many as `tensor` has along `dim`."""
        size, dtype = self.size(tensor, dim), DTYPE_NUMBERS["si64"]
        return self.tensor("torch.aten.arange", (tensor.shape[dim],), "si64", size, dtype, None, None, None)

    def converted(self, tensor: Tensor, dtype: str) -> Tensor:
        if dtype == tensor.dtype:
            return tensor
        if dtype not in DTYPE_NUMBERS:
            raise Unsupported(f"it works on {dtype}")
        return self.elementwise("to.dtype", tensor, DTYPE_NUMBERS[dtype], False, False, None, dtype=dtype)

    def unsqueeze(self, tensor: Tensor, *dims: int) -> Tensor:
        for dim in dims:
            tensor = self.aten("unsqueeze", (*tensor.shape[:dim], 1, *tensor.shape[dim:]), tensor, dim)
        return tensor

    def with_rank(self, tensor: Tensor, rank: int) -> Tensor:
        """Adds leading dimensions of size 1, as broadcasting does."""
        return self.unsqueeze(tensor, *[0] * (rank - tensor.rank))

    def with_shape(self, tensor: Tensor, shape: Shape) -> Tensor:
        """The same tensor, with more or fewer of its sizes known."""
        if shape == tensor.shape:
            return tensor
        return self.tensor("torch.tensor_static_info_cast", shape, tensor.dtype, tensor)

    def squeeze(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        for dim in sorted(dims, reverse=True):
            tensor = self.aten("squeeze.dim", tensor.resized(dim), tensor, dim)
        return tensor

    def unflatten(self, tensor: Tensor, dim: int, *sizes: int) -> Tensor:
        shape = tensor.resized(dim, *sizes)
        return self.aten("unflatten.int", shape, tensor, dim % tensor.rank, self.integers(sizes))

    def flatten(self, tensor: Tensor, dim: int) -> Tensor:
        """Merges dimension `dim` and the next."""
        dim %= tensor.rank
        outer, inner = tensor.shape[dim : dim + 2]
        shape = (*tensor.shape[:dim], outer and inner and outer * inner, *tensor.shape[dim + 2 :])
        return self.aten("flatten.using_ints", shape, tensor, dim, dim + 1)

    def slice(self, tensor: Tensor, dim: int, start: int | None, stop: int | None) -> Tensor:
        size = tensor.shape[dim]
        shape = tensor.resized(dim, None if size is None else len(range(size)[start:stop]))
        return self.aten(
            "slice.Tensor", shape, tensor, dim, start or 0, 2**63 - 1 if stop is None else stop, 1
        )

    def concatenate(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        sizes = [each.shape[dim] for each in tensors]
        shape = tensors[0].resized(dim, None if None in sizes else sum(size or 0 for size in sizes))
        return self.tensor("torch.aten.cat", shape, tensors[0].dtype, self.tensors(tensors), dim)

    def swap(self, tensor: Tensor, dim: int) -> Tensor:
        """Transposes dimension `dim` and the next."""
        shape = (*tensor.shape[:dim], tensor.shape[dim + 1], tensor.shape[dim], *tensor.shape[dim + 2 :])
        return self.aten("transpose.int", shape, tensor, dim, dim + 1)

    def replace(self, old: ir.Value, new: Tensor) -> None:
        """Gives the users of `old` the new tensor, in the type that they expect."""
        value = new.value
        if value.type != old.type:
            value = self.builder.op("torch.tensor_static_info_cast", [old.type], [value]).result
        old.replace_all_uses_with(value)

    def rebuild(
        self, op: ir.Operation, convert: Callable[[ir.Value], ir.Value], dtypes: Mapping[str, str]
    ) -> None:
        """Replaces `op` with one on converted operands. It computes in `dtypes`, then casts back."""
        operands = []
        for operand in op.operands:
            items = items_of(operand)
            converted = list(map(convert, items))
            if items == [operand]:
                operands += converted
            else:
                operands.append(operand if converted == items else self.tensors(converted))
        changed = [Tensor.of(old) for old in op.results if dtype_of(old) in dtypes]
        types = {old.value: torch_type(old.shape, dtypes[old.dtype]) for old in changed}
        results = [types.get(old, old.type) for old in op.results]
        copy = self.builder.op(op.name, results, operands, attributes_of(op))
        for old, new in zip(op.results, copy.results, strict=True):
            old.replace_all_uses_with(
                self.converted(Tensor.of(new), Tensor.of(old).dtype).value if old in types else new
            )
        op.erase()

    def _list(self, element: str, items: Sequence[Operand]) -> ir.Value:
        values = [self.value(each) for each in items]
        return self.builder.op(LIST, [f"!torch.list<{element}>"], values).result
