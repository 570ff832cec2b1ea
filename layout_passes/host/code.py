"""A host program as plain data, which runs and is stored without IREE's compiler."""

from __future__ import annotations

import base64
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from layout_passes.host.errors import InputError
from layout_passes.host.signature import ValueType


def name_in_ptx(kernel: str) -> str:
    """IREE respells a name such as `main$async_dispatch_0`."""
    return re.sub(r"\W", "_", kernel, flags=re.ASCII)


@dataclass
class Op:
    """An op of IREE's `hal` phase. Values are numbered within their function."""

    name: str
    operands: list[int]
    results: list[int]
    attributes: dict[str, Any]
    operand_types: list[str]
    result_types: list[str]
    successors: list[int]


@dataclass
class HostBlock:
    arguments: list[int]
    ops: list[Op]


@dataclass
class HostProgram:
    functions: dict[str, list[HostBlock]] = field(default_factory=dict)
    initializers: list[str] = field(default_factory=list)
    """The functions that run once, before any other."""
    signatures: dict[str, list[ValueType]] = field(default_factory=dict)
    """The inputs of each function that a user can call."""
    globals: dict[str, Any] = field(default_factory=dict)
    constants: list[bytes] = field(default_factory=list, repr=False)

    def entry_point(self, name: str | None) -> str:
        """The function called `name`; by default `main`, or the only one there is."""
        if name is None and len(self.signatures) == 1:
            return next(iter(self.signatures))
        if (name or "main") not in self.signatures:
            available = ", ".join(f"@{each}" for each in self.signatures) or "none"
            raise InputError(
                f"the program has no public function @{name or 'main'} to run; it has {available}"
            )
        return name or "main"

    def result_types(self, function: str) -> list[str]:
        """As MLIR writes them. A tensor's is `!hal.buffer_view`."""
        ends = (block.ops[-1] for block in self.functions[function])
        return next((op.operand_types for op in ends if op.name.endswith(".return")), [])

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"constants": [base64.b64encode(data).decode() for data in self.constants]}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> HostProgram:
        return HostProgram(
            {
                name: [HostBlock(block["arguments"], [Op(**op) for op in block["ops"]]) for block in blocks]
                for name, blocks in stored["functions"].items()
            },
            stored["initializers"],
            {
                name: [ValueType(each["element"], tuple(each["shape"]), each["is_tensor"]) for each in inputs]
                for name, inputs in stored["signatures"].items()
            },
            stored["globals"],
            [base64.b64decode(data) for data in stored["constants"]],
        )
