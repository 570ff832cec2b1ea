"""The host's arithmetic. An integer is a Python int in its type's signed range, except that i1 is 0 or 1."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from layout_passes.simulator.host.code import Op
from layout_passes.simulator.host.signature import dtype_of


def _bits(type: str) -> int:
    return 64 if type == "index" else int(type[1:])


def normalised(value: Any, type: str) -> Any:
    if type[0] in "fb":
        with np.errstate(all="ignore"):
            return float(np.array(value, np.float64).astype(dtype_of(type)))
    if type[0] != "i":
        return value
    half = 1 << (_bits(type) - 1)
    return int(value) & 1 if type == "i1" else (int(value) + half) % (2 * half) - half


def to_bytes(value: Any, type: str) -> bytes:
    return np.array(value).astype(dtype_of(type)).tobytes()


def from_bytes(data: bytes, type: str) -> Any:
    return np.frombuffer(data, dtype_of(type), count=1)[0].item()


def _truncating_divide(left: int, right: int) -> int:
    return -(-left // right) if (left < 0) != (right < 0) else left // right


def _same(*values: Any) -> Any:
    return values[0]


_SIGNED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("arith.addi", "arith.addf"), operator.add),
    **dict.fromkeys(("arith.subi", "arith.subf"), operator.sub),
    **dict.fromkeys(("arith.muli", "arith.mulf"), operator.mul),
    **dict.fromkeys(("arith.maxsi", "arith.maximumf", "arith.maxnumf"), max),
    **dict.fromkeys(("arith.minsi", "arith.minimumf", "arith.minnumf"), min),
    **dict.fromkeys(("arith.trunci", "arith.extsi", "arith.index_cast", "arith.sitofp"), _same),
    **dict.fromkeys(("arith.truncf", "arith.extf", "arith.fptosi", "arith.fptoui"), _same),
    **dict.fromkeys(("math.absi", "math.absf"), abs),
    "arith.divf": lambda left, right: np.float64(left) / right,
    "arith.negf": operator.neg,
    "arith.divsi": _truncating_divide,
    "arith.remsi": lambda left, right: left - right * _truncating_divide(left, right),
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": lambda left, right: -(-left // right),
    "arith.shrsi": operator.rshift,
    "math.sqrt": np.sqrt,
    "math.rsqrt": lambda value: 1 / np.sqrt(value),
    "math.exp": np.exp,
    "math.log": np.log,
    "math.powf": np.power,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
}
_UNSIGNED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("arith.extui", "arith.index_castui", "arith.uitofp"), _same),
    **dict.fromkeys(("arith.maxui", "util.range.max"), lambda *values: max(values)),
    **dict.fromkeys(("arith.minui", "util.range.min"), lambda *values: min(values)),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": lambda value, amount: value << min(amount, 64),
    "arith.shrui": operator.rshift,
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.ceildivui": lambda left, right: -(-left // right),
    "util.align": lambda value, multiple: -(-value // multiple) * multiple,
}
# In the order of MLIR's predicates.
_INTEGER_COMPARISONS = (operator.eq, operator.ne, *(operator.lt, operator.le, operator.gt, operator.ge) * 2)
_FLOAT_COMPARISONS = (operator.eq, operator.gt, operator.ge, operator.lt, operator.le, operator.ne)


def _compare_floats(predicate: int, left: float, right: float) -> bool:
    if math.isnan(left) or math.isnan(right):
        return predicate >= 8
    return predicate in (7, 15) or (predicate % 7 != 0 and _FLOAT_COMPARISONS[predicate % 7 - 1](left, right))


def evaluate(op: Op, values: list[Any]) -> Any:
    """The result of a scalar op, or NotImplemented if `op` is not one."""

    def unsigned() -> list[int]:
        return [value % (1 << _bits(type)) for value, type in zip(values, op.operand_types, strict=True)]

    if op.name == "arith.constant":
        result = op.attributes["value"]
    elif op.name == "arith.cmpi":
        predicate = op.attributes["predicate"]
        result = _INTEGER_COMPARISONS[predicate](*(unsigned() if predicate >= 6 else values))
    elif op.name == "arith.cmpf":
        result = _compare_floats(op.attributes["predicate"], *values)
    elif op.name == "arith.bitcast":
        result = from_bytes(to_bytes(values[0], op.operand_types[0]), op.result_types[0])
    elif op.name in _UNSIGNED:
        result = _UNSIGNED[op.name](*unsigned())
    elif op.name in _SIGNED:
        with np.errstate(all="ignore"):
            signs = [
                -value if type == "i1" else value
                for value, type in zip(values, op.operand_types, strict=True)
            ]
            result = _SIGNED[op.name](*signs)
    else:
        return NotImplemented
    return normalised(result, op.result_types[0])
