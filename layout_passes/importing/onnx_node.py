"""Reads an ONNX node as IREE's importer writes it."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

from iree.compiler import ir

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.torch_ops import Tensor, TorchBuilder, is_none

OPSET = "torch.onnx_meta.opset_version"
_PREFIX = "torch.onnx."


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

    def input_pair(self, first: int, names: str) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Two inputs in a row, which come together or not at all."""
        one, other = self.input(first), self.input(first + 1)
        if one and other:
            return one, other
        if one or other:
            raise Unsupported(f"it has only one of {names}")
        return None, None

    def input(self, number: int) -> Tensor | None:
        operands = self.op.operands
        return (
            Tensor.of(operands[number]) if number < len(operands) and not is_none(operands[number]) else None
        )
