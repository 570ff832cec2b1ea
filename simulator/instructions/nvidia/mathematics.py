"""The float instructions that libdevice and our kernels name. Approximate ones get full precision."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from layout_passes.host.errors import UnsupportedError
from layout_passes.simulator.device.batch import Batch
from layout_passes.simulator.instructions.mathematics import flushed, fused_multiply_add
from layout_passes.simulator.instructions.registry import Context, Operation, lowers, unknown
from layout_passes.simulator.llvm.ir import Instruction
from layout_passes.simulator.llvm.types import Array, reinterpret, wrap

Function = Callable[..., Any]

_ROUNDINGS = ("rz", "rn", "rp", "rm")
"""By the immediate that LLVM gives them."""
_TO_WHOLE: dict[str, Function] = {"rz": np.trunc, "rn": np.rint, "rp": np.ceil, "rm": np.floor}

_FUNCTIONS: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x.astype(np.float64))).astype(x.dtype),
    "sqrt": np.sqrt,
    "div": np.divide,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "fabs": np.abs,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
}


def _qualifiers(instruction: Instruction) -> list[str]:
    """What follows `llvm.nvvm`."""
    return instruction.detail.split(".")[2:]


def _flushing(function: Function, instruction: Instruction) -> Function:
    if "ftz" not in _qualifiers(instruction):
        return function
    return lambda *values: flushed(function(*map(flushed, values)))


@lowers(*(f"llvm.nvvm.{name}.*" for name in _FUNCTIONS))
def _elementwise(instruction: Instruction, context: Context) -> Function:
    name, *qualifiers = _qualifiers(instruction)
    if {"rz", "rp", "rm", "nan", "xorsign"} & set(qualifiers):
        raise unknown(instruction)
    function, arity = _FUNCTIONS[name], 2 if name in ("div", "fmax", "fmin") else 1
    if any(operand.immediate() != _ROUNDINGS.index("rn") for operand in instruction.operands[arity:]):
        raise unknown(instruction, f"`{name}` with a directed rounding")
    return _flushing(lambda *values: function(*values[:arity]), instruction)


def _directed(nearest: Array, lost: Array, rounding: str) -> Array:
    """Corrects a result that was rounded to the nearest. The exact one is greater by `lost`."""
    limits = {"rz": 0.0, "rp": np.inf, "rm": -np.inf}
    went_astray = {"rz": np.sign(lost) * np.sign(nearest) < 0, "rp": lost > 0, "rm": lost < 0}[rounding]
    return np.where(went_astray, np.nextafter(nearest, nearest.dtype.type(limits[rounding])), nearest)


@lowers("llvm.nvvm.fadd.*", "llvm.nvvm.fmul.*", "llvm.nvvm.fma.*")
def _rounded_as_asked(instruction: Instruction, context: Context) -> Function:
    name, *qualifiers = _qualifiers(instruction)
    arity, dtype = 3 if name == "fma" else 2, instruction.type.dtype
    given = [_ROUNDINGS[each.immediate()] for each in instruction.operands[arity:]]
    rounding = next(each for each in (*given, *qualifiers, "rn") if each in _ROUNDINGS)
    is_exact_in_f64 = dtype == np.float32 or name == "fadd"
    if {"sat", "relu", "oob"} & set(qualifiers) or (rounding != "rn" and not is_exact_in_f64):
        raise unknown(instruction)
    to_nearest: Function = {"fadd": np.add, "fmul": np.multiply}.get(name, fused_multiply_add)

    def compute(*values: Array) -> Array:
        nearest: Array = to_nearest(*values[:arity])
        if rounding == "rn":
            return nearest
        a, b, *c = (value.astype(np.float64) for value in values[:arity])
        left, right = (a, b) if name == "fadd" else (a * b, c[0] if c else np.zeros(1))
        total = left + right
        from_right = total - left  # Knuth's sum gives what the f64 addition lost.
        lost = (left - (total - from_right)) + (right - from_right)
        return _directed(nearest, (total - nearest) + lost, rounding)

    return _flushing(compute, instruction)


@lowers(*(f"llvm.nvvm.{source}2{result}.*" for source in "fd" for result in ("i", "ui", "ll", "ull")))
def _to_integer(instruction: Instruction, context: Context) -> Function:
    name, rounding, *_ = _qualifiers(instruction)
    type = instruction.type
    if rounding in ("lo", "hi"):
        half = int(rounding == "hi")
        return lambda value: reinterpret(value, np.uint32)[..., half : half + 1]
    is_signed = "u" not in name
    low = -(2.0 ** (type.bits - 1)) if is_signed else 0.0
    high = np.nextafter(low + 2.0**type.bits, 0)

    def convert(value: Array) -> Array:
        whole = np.nan_to_num(_TO_WHOLE[rounding](value.astype(np.float64))).clip(low, high)
        return wrap(whole.astype(np.int64 if is_signed else np.uint64), type)

    return convert


@lowers("llvm.nvvm.lohi.i2d")
def _join_halves(instruction: Instruction, context: Context) -> Function:
    return lambda low, high: (low | high.astype(np.uint64) << np.uint64(32)).view(np.float64)


@lowers("llvm.nvvm.cvt.*", "llvm.nvvm.ff2f16x2.*", "llvm.nvvm.ff2bf16x2.*")
def _pack_two(instruction: Instruction, context: Context) -> Function:
    """The first operand goes to the upper half."""
    name = re.fullmatch(r"llvm\.nvvm\.(?:cvt\.rn\.(b?f16)x2\.f32|ff2(b?f16)x2\.rn)", instruction.detail)
    if name is None:
        raise unknown(instruction)
    format = np.float16 if (name[1] or name[2]) == "f16" else ml_dtypes.bfloat16

    def pack(upper: Array, lower: Array, *_: Array) -> Array:
        pair = np.concatenate(np.broadcast_arrays(lower, upper), axis=2).astype(format)
        return reinterpret(pair, instruction.type.dtype)

    return pack


@lowers("__internal_trig_reduction_slowpathd")
def _reduce_a_huge_angle(instruction: Instruction, context: Context) -> Operation:
    """libdevice calls this only beyond 2^31, so a kernel is refused when it does, and not before."""

    def refuse(batch: Batch, *_: Array) -> None:
        raise UnsupportedError("the simulator does not compute NVIDIA's f64 sin, cos or tan beyond 2^31")

    return Operation(refuse, takes_batch=True)


@lowers("llvm.nvvm.prmt")
def _permute_bytes(instruction: Instruction, context: Context) -> Function:
    """Each of the selector's four lowest nibbles names a byte. Its top bit asks for that byte's sign."""

    def permute(low: Array, high: Array, selector: Array) -> Array:
        low, high, selector = np.broadcast_arrays(low, high, selector)
        nibbles = selector >> np.arange(0, 16, 4, dtype=np.uint32) & 15
        source = reinterpret(np.concatenate([low, high], axis=2), np.uint8)
        chosen = np.take_along_axis(source, nibbles & 7, axis=2)
        return reinterpret(np.where(nibbles & 8, (chosen >> 7) * np.uint8(0xFF), chosen), np.uint32)

    return permute


@lowers("llvm.nvvm.e4m3x2.to.f16x2.rn", "llvm.nvvm.e5m2x2.to.f16x2.rn")
def _widen_two(instruction: Instruction, context: Context) -> Function:
    format = ml_dtypes.float8_e4m3fn if "e4m3" in instruction.detail else ml_dtypes.float8_e5m2
    return lambda pair: reinterpret(pair, format).astype(np.float16)
