"""Ops of no dialect that stand in for torch ops. IREE's conversion leaves them for NumPy to compute."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from iree.compiler import ir

from layout_passes.host.elements import Array
from layout_passes.importing.torch_ops import (
    Shape,
    Tensor,
    dtype_of,
    is_none,
    is_tensor,
    items_of,
    torch_type,
)
from layout_passes.ir.builder import Builder
from layout_passes.ir.tensors import tensor_type
from layout_passes.pipelines.reference.interpreter import Handler, Interpreter
from layout_passes.pipelines.reference.values import element_name, held, unsigned

Meaning = Callable[..., list[Array]]
"""Takes the interpreter and a value for each operand, which may be None or a list. Returns the results."""

_SCALARS = {"!torch.float": "f64", "!torch.int": "i64", "!torch.bool": "i1"}


class StandIns:
    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}
        """What computes each, by its name."""

    def replace(self, op: ir.Operation, meaning: Meaning, operands: Sequence[ir.Value] = ()) -> None:
        """Leaves `op` alone if it takes or gives something other than numbers and tensors of known rank.

        `meaning` gets `operands` in place of the op's own, if there are any.
        """
        results, operands = used(op.results), operands or list(op.operands)
        if not all(map(_builtin_type, [*_flattened(operands), *results])):
            return
        wanted = [number for number, each in enumerate(op.results) if each in results]

        def used_results(*arguments: Any) -> list[Array]:
            values = meaning(*arguments)
            return [values[number] for number in wanted]

        with ir.InsertionPoint(op), op.location:
            made = self.insert(used_results, operands, [_kind(each) for each in results])
        for old, new in zip(results, made, strict=True):
            old.replace_all_uses_with(new)
        op.erase()

    def insert(
        self, meaning: Meaning, operands: Sequence[ir.Value], results: Sequence[tuple[Shape, str]]
    ) -> list[ir.Value]:
        """Adds a stand-in at the insertion point. `results` holds the shape and torch dtype of each."""
        lengths = [len(items_of(each)) if items_of(each) != [each] else None for each in operands]
        absent = [is_none(each) for each in operands]
        dtypes = list(map(dtype_of, _flattened(operands)))

        def handle(run: Interpreter, op: ir.Operation, *arguments: Array) -> list[Array]:
            remaining = map(_with_its_sign, arguments, dtypes)

            def taken(is_absent: bool, length: int | None) -> Array | list[Array] | None:
                if is_absent:
                    return None
                return next(remaining) if length is None else [next(remaining) for _ in range(length)]

            values = meaning(run, *map(taken, absent, lengths))
            return [
                held(value, element_name(each.type)) for value, each in zip(values, op.results, strict=True)
            ]

        builder, arguments = Builder(ir.InsertionPoint.current), []
        for each in _flattened(operands):
            conversion = f"torch_c.to_{_SCALARS.get(str(each.type), 'builtin_tensor')}"
            arguments.append(builder.op(conversion, [_builtin_type(each)], [each]).result)
        name = f"reference.op{len(self.handlers)}"
        self.handlers[name] = handle
        opaque = builder.op(name, [_tensor_type(*each) for each in results], arguments)
        return [
            builder.op("torch_c.from_builtin_tensor", [torch_type(*kind)], [each]).result
            for kind, each in zip(results, opaque.results, strict=True)
        ]


def used(results: Iterable[ir.Value]) -> list[ir.Value]:
    return [result for result in results if not is_none(result) and list(result.uses)]


def _with_its_sign(value: Array, dtype: str) -> Array:
    """The reference holds every integer as signed, and only torch's type says that it is not."""
    return held(unsigned(value, dtype), "i64") if dtype.startswith("ui") else value


def _flattened(operands: Iterable[ir.Value]) -> list[ir.Value]:
    return [item for each in operands if not is_none(each) for item in items_of(each)]


def _builtin_type(value: ir.Value) -> str:
    """Empty if it has none."""
    return _tensor_type(*_kind(value)) if is_tensor(value) else _SCALARS.get(str(value.type), "")


def _kind(value: ir.Value) -> tuple[Shape, str]:
    tensor = Tensor.of(value)
    return tensor.shape, tensor.dtype


def _tensor_type(shape: Shape, dtype: str) -> str:
    return tensor_type(shape, dtype.lstrip("su"))
