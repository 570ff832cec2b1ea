"""The torch ops that the reference reads itself, with PyTorch's meaning.

IREE's conversion gets these wrong or lacks them, and our passes that make up for it are among what is being
checked. So each becomes an op of no dialect, which the conversion leaves alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.host.elements import Array
from layout_passes.host.errors import UnsupportedError
from layout_passes.importing.torch_ops import (
    ANNOTATIONS,
    FLEX_ATTENTION,
    LIST,
    SDPA,
    Tensor,
    is_narrow,
    is_tensor,
    operator_name,
    torch_type,
)
from layout_passes.ir.walking import body_of, ops_named, terminator, users
from layout_passes.pipelines.reference.aligned import Tile, indices_of, part
from layout_passes.pipelines.reference.attention import Softmax, attend, masked
from layout_passes.pipelines.reference.control import BufferView
from layout_passes.pipelines.reference.flex_captures import operands_with_captures, set_aside_lookups
from layout_passes.pipelines.reference.interpreter import Interpreter
from layout_passes.pipelines.reference.stand_ins import Meaning, StandIns, used

_INT = "!torch.int"
_CASTS = ("torch.aten._to_copy", "torch.aten.to.dtype", "torch.prims.convert_element_type")


def _softmax(
    query: Array, key: Array, value: Array, scale: Array | None, modify: Callable[[Array, Tile], Array]
) -> Softmax:
    """The loops are the batch's, then the query, the key, the queries' depth and the values' depth."""
    if query.ndim > 2:  # A group of query heads shares each head of the keys and values.
        key, value = (
            np.repeat(each, query.shape[-3] // each.shape[-3], -3)
            if each.ndim > 2 and 1 < each.shape[-3] < query.shape[-3]
            else each
            for each in (key, value)
        )
    operands = query[..., :, None, :, None], key[..., None, :, :, None], value[..., None, :, None, :]
    sizes = np.broadcast_shapes(*(each.shape for each in operands))
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    keys, depth, columns = ([len(sizes) - back] for back in (3, 2, 1))
    return attend(
        [_with_rank(each, len(sizes)) for each in operands],
        sizes,
        (depth, keys, columns),
        lambda products, tile: modify(products * factor, tile),
    )


def _with_rank(value: Array, rank: int) -> Array:
    return value[(None,) * (rank - value.ndim)]


def _scaled_dot_product_attention(run: Interpreter, *operands: Any) -> list[Array]:
    query, key, value, mask, dropout, is_causal, scale, *_ = operands
    if dropout:
        raise UnsupportedError("attention with dropout has no one right result to check")

    def modify(scores: Array, tile: Tile) -> Array:
        if mask is not None:
            scores = masked(scores, part(_with_rank(mask[..., None, None], len(tile)), tile))
        rows, keys = indices_of(tile)[-4:-2]
        return masked(scores, keys <= rows) if is_causal else scores

    return [_softmax(query, key, value, scale, modify).output[..., 0, 0, :]]


class _Mod(NamedTuple):
    """A score_mod or a mask_mod: its name, and its share of the captures."""

    name: str
    captures: slice


def _flex_attention(
    score_mod: _Mod | None, mask_mod: _Mod | None, run: Interpreter, *operands: Any
) -> list[Array]:
    query, key, value, scale, *captures = operands

    def applied(mod: _Mod, *scalars: Array) -> Array:
        types = run.symbols[mod.name].attributes["function_type"].value.inputs
        pairs = zip((*scalars, *captures[mod.captures]), types, strict=True)
        arguments = [
            BufferView(each, "") if str(type) == "!hal.buffer_view" else each for each, type in pairs
        ]
        (result,) = run.call(mod.name, arguments)
        return np.asarray(result.array)

    def modify(scores: Array, tile: Tile) -> Array:
        position = [each.astype(np.int32) for each in indices_of(tile)[:4]]  # Batch, head, query and key.
        with run.iterating(()):
            scores = applied(score_mod, scores, *position).astype(scores.dtype) if score_mod else scores
            return masked(scores, applied(mask_mod, *position)) if mask_mod else scores

    softmax = _softmax(query, key, value, scale, modify)
    # The op gives the log-sum-exp and the largest score in units of log2.
    by_row = (softmax.peak + np.log(softmax.total), softmax.peak)
    return [softmax.output[..., 0, 0, :], *(each[..., 0, 0, 0] / math.log(2) for each in by_row)]


def _and(run: Interpreter, left: Array, right: Array) -> list[Array]:
    return [left & right]


def _xor(run: Interpreter, left: Array, right: Array) -> list[Array]:
    return [left ^ right]


def _diff(run: Interpreter, tensor: Array, order: Array, axis: Array, *ends: Array | None) -> list[Array]:
    parts = [each for each in (ends[0], tensor, ends[1]) if each is not None]
    return [np.diff(np.concatenate(parts, int(axis)), int(order), int(axis))]


def _log_sum_exp(run: Interpreter, tensor: Array, axes: Sequence[Any], keeps_axes: Any) -> list[Array]:
    """No axes means all."""
    along = tuple(map(int, axes)) if len(axes) and tensor.ndim else None
    wide = tensor.astype(np.float64)
    peak = np.nan_to_num(wide.max(along, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    result = np.log(np.exp(wide - peak).sum(along, keepdims=True)) + peak
    return [result if keeps_axes else result.squeeze(along)]


def _onnx_log_sum_exp(op: ir.Operation) -> Meaning:
    given = {name.removeprefix("torch.onnx."): op.attributes[name] for name in op.attributes}
    fixed_axes = [each.value for each in given.get("axes", ())]
    keeps_axes = given["keepdims"].value if "keepdims" in given else True
    may_skip = "noop_with_empty_axes" in given and given["noop_with_empty_axes"].value

    def meaning(run: Interpreter, tensor: Array, axes: Array | None = None) -> list[Array]:
        along = fixed_axes if axes is None else list(axes.reshape(-1))
        return [tensor] if may_skip and not along else _log_sum_exp(run, tensor, along, keeps_axes)

    return meaning


_MEANINGS: dict[str, Meaning] = {
    SDPA: _scaled_dot_product_attention,
    "torch.aten.__and__.Tensor": _and,
    "torch.aten.__xor__.Tensor": _xor,
    "torch.aten.diff": _diff,
    "torch.aten.logsumexp": _log_sum_exp,
}


def set_aside_torch_ops(module: ir.Operation, stand_ins: StandIns) -> None:
    """Puts a stand-in in the place of each of the ops above."""
    if ops_named(module, FLEX_ATTENTION):
        _erase_unused(module)
        for op in ops_named(module, FLEX_ATTENTION):
            _set_aside_flex_attention(op, module, stand_ins)
        _erase_unused(module)
    for op in walk(module):
        if operator_name(op) == "onnx.ReduceLogSumExp":
            stand_ins.replace(op, _onnx_log_sum_exp(op))
        elif meaning := _MEANINGS.get(operator_name(op)):
            stand_ins.replace(op, meaning)


def _set_aside_flex_attention(attention: ir.Operation, module: ir.Operation, stand_ins: StandIns) -> None:
    """Its functions are made public, so that they survive though nothing calls them."""
    operands, mods, taken = operands_with_captures(attention), dict[str, _Mod](), 0
    for role, scalars in (("score_mod", 5), ("mask_mod", 4)):
        if f"{role}_fn" not in attention.attributes:
            continue
        name = attention.attributes[f"{role}_fn"].value
        function = ir.SymbolTable(module)[name].operation
        mods[role] = _Mod(name, slice(taken, taken := taken + len(body_of(function).arguments) - scalars))
        if taken > len(operands[4:]):
            raise UnsupportedError(f"the {role} of flex_attention reads tensors that it is not given")
        ir.SymbolTable.set_visibility(function, "public")
        if role == "score_mod":
            _take_scores_in_f32(function)
        set_aside_lookups(function, stand_ins)
    meaning = partial(_flex_attention, mods.get("score_mod"), mods.get("mask_mod"))
    stand_ins.replace(attention, meaning, operands)


def _take_scores_in_f32(function: ir.Operation) -> None:
    """PyTorch traces a score_mod in the queries' type and calls it with f32, which spreads through it."""
    block, f32 = body_of(function), ir.Type.parse(torch_type((), "f32"))
    pending = [block.arguments[0]]
    while pending:
        value = pending.pop()
        if is_narrow(value) and not Tensor.of(value).rank:
            value.set_type(f32)
            pending += [result for user in users(value) if user.name not in _CASTS for result in user.results]
    types = ([each.type for each in values] for values in (block.arguments, terminator(block).operands))
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))


def _erase_unused(module: ir.Operation) -> None:
    """IREE cannot convert the ops that build a block mask, which only notes on their types read."""
    for op in reversed(walk(module)):
        makes_data = len(op.results) and all(is_tensor(each) or str(each.type) == _INT for each in op.results)
        is_known = operator_name(op).startswith(("torch.aten.", "torch.prims.", "torch.layout_passes."))
        is_pure = (makes_data and is_known) or op.name == LIST
        if operator_name(op) in ANNOTATIONS or (is_pure and not used(op.results)):
            op.erase()
