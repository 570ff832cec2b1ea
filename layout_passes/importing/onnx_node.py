"""Reads an ONNX node as IREE's importer writes it."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

from iree.compiler import ir

from layout_passes.formula.expr import Unsupported
from layout_passes.graph.constant_tables import read_table
from layout_passes.importing.torch_ops import (
    Tensor,
    TorchBuilder,
    dtype_of,
    is_none,
    is_tensor,
    operator_name,
)
from layout_passes.ir.builder import Int
from layout_passes.ir.walking import defined_by, users

OPSET = "torch.onnx_meta.opset_version"
# ONNX's inference does not know ONNX Runtime's ops, and IREE's importer gives what has no type that of None.
_GIVE_TYPES = "add it to the graph's value_info, as `python -m onnxruntime.tools.symbolic_shape_infer` does"
_PREFIX = "torch.onnx."
_OPERATOR = "torch.operator"
_KEEP_A_SIZE = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Remediable(Unsupported):
    """A refusal for which there is a better remedy than to spell the op out."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


class Node:
    """A `torch.operator`, and a builder of the torch ops that will replace it. Methods raise Unsupported."""

    def __init__(self, op: ir.Operation, function: ir.Operation) -> None:
        self.op = op
        self.torch = TorchBuilder(op)
        self.opset: int | None = function.attributes[OPSET].value if OPSET in function.attributes else None

    def expect(self, attributes: Container[str], inputs: int, outputs: int) -> None:
        """Refuses a node that has more than its conversion understands."""
        for name in self.op.attributes:
            if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) not in attributes:
                raise Unsupported(f"its attribute {name.removeprefix(_PREFIX)} is unknown{self._at_opset()}")
        if not all(map(is_none, list(self.op.operands)[inputs:])):
            raise Unsupported(f"it has more than the {inputs} inputs that are known{self._at_opset()}")
        if not 1 <= len(self.op.results) <= outputs:
            raise Unsupported(f"it has {len(self.op.results)} outputs, and not 1 to {outputs}")
        for number, result in enumerate(self.op.results):
            if is_none(result) and users(result):
                raise Remediable(f"the model does not give the type of its output {number}", _GIVE_TYPES)

    def _at_opset(self) -> str:
        return f" at opset {self.opset}" if self.opset else ""

    def number(self, name: str, default: Any, allowed: Collection[int] | None = None) -> Any:
        """An attribute that is a float or an integer."""
        if _PREFIX + name not in self.op.attributes:
            return default
        attribute = self.op.attributes[_PREFIX + name]
        kind = ir.IntegerAttr if isinstance(default, int) else ir.FloatAttr
        if not isinstance(attribute, kind) or (allowed is not None and attribute.value not in allowed):
            raise Unsupported(f"its {name} of {getattr(attribute, 'value', attribute)} has no meaning")
        return attribute.value

    def text(self, name: str, default: str) -> str:
        if _PREFIX + name not in self.op.attributes:
            return default
        attribute = self.op.attributes[_PREFIX + name]
        return str(getattr(attribute, "value", attribute))

    def input_pair(self, first: int, names: str) -> tuple[Tensor | None, Tensor | None]:
        """Two inputs in a row, which come together or not at all."""
        one, other = self.input(first), self.input(first + 1)
        if (one is None) != (other is None):
            raise Unsupported(f"it has only one of {names}")
        return one, other

    def input(self, number: int) -> Tensor | None:
        if number >= len(self.op.operands):
            return None
        operand = self.op.operands[number]
        if is_none(operand) and defined_by(operand, _OPERATOR):
            raise Remediable(f"the model does not give the type of its input {number}", _GIVE_TYPES)
        return None if is_none(operand) else Tensor.of(operand)

    def size_behind(self, number: Tensor) -> Int | None:
        """If an integer is one of a tensor's sizes, as `Cast(Gather(Shape(mask), 1))` is, that size.

        IREE would compute it on the device, where the host has to wait for it.
        """
        value = number.value
        while (op := _node_of(value, *_KEEP_A_SIZE)) and dtype_of(op.operands[0]) in ("si32", "si64"):
            value = op.operands[0]
        if (gather := _node_of(value, "Gather")) is None:
            return None
        shape, constant = _node_of(gather.operands[0], "Shape"), _node_of(gather.operands[1], "Constant")
        if shape is None or constant is None or _PREFIX + "value" not in constant.attributes:
            return None
        is_part = any(_PREFIX + name in shape.attributes for name in ("start", "end"))
        dims = read_table(constant.attributes[_PREFIX + "value"])
        if is_part or dims is None or dims.size != 1 or not is_tensor(shape.operands[0]):
            return None
        tensor, dim = Tensor.of(shape.operands[0]), int(dims.item())
        return self.torch.extent(tensor, dim) if -tensor.rank <= dim < tensor.rank else None


def _node_of(value: ir.Value, *names: str) -> ir.Operation | None:
    op = defined_by(value, _OPERATOR)
    return op if op is not None and operator_name(op).removeprefix("onnx.") in names else None
