"""The torch ops that the reference reads itself, with PyTorch's meaning.

IREE's conversion gets these wrong or lacks them, and our passes that make up for it are among what is being
checked. So each becomes an op of no dialect, which the conversion leaves alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.graph.torch_ops import FLEX_ATTENTION, SDPA, Tensor, operator_name
from layout_passes.pipelines.reference.aligned import Tile, indices_of, part
from layout_passes.pipelines.reference.attention import Softmax, attend, masked
from layout_passes.pipelines.reference.control import BufferView
from layout_passes.pipelines.reference.interpreter import Handler, Interpreter, body_of, terminator
from layout_passes.pipelines.reference.values import element_name, held
from layout_passes.simulator.errors import UnsupportedError
from layout_passes.simulator.llvm.types import Array

_SCALARS = {"!torch.float": "f64", "!torch.int": "i64", "!torch.bool": "i1"}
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


def _flex_attention(
    score_mod: str | None, mask_mod: str | None, run: Interpreter, *operands: Any
) -> list[Array]:
    query, key, value, scale, *_ = operands

    def applied(function: str, *arguments: Array) -> Array:
        (result,) = run.call(function, [BufferView(each, "") for each in arguments])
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


def _diff(run: Interpreter, tensor: Array, order: Array, axis: Array, *ends: Array | None) -> list[Array]:
    parts = [each for each in (ends[0], tensor, ends[1]) if each is not None]
    return [np.diff(np.concatenate(parts, int(axis)), int(order), int(axis))]


_MEANINGS: dict[str, Callable[..., list[Array]]] = {
    SDPA: _scaled_dot_product_attention,
    "torch.aten.__and__.Tensor": _and,
    "torch.aten.diff": _diff,
}


def set_aside_torch_ops(module: ir.Operation) -> dict[str, Handler]:
    """Replaces the ops above with ops of no dialect, and returns the handler of each by its name."""
    if any(op.name == FLEX_ATTENTION for op in walk(module)):
        _erase_unused(module)
    handlers: dict[str, Handler] = {}
    for op in walk(module):
        meaning = _MEANINGS.get(operator_name(op))
        if op.name == FLEX_ATTENTION:
            score_mod, mask_mod = _kept(op, "score_mod", 5, module), _kept(op, "mask_mod", 4, module)
            meaning = partial(_flex_attention, score_mod, mask_mod)
        if meaning is not None and all(map(_builtin_type, _present(op.operands) + _used(op.results))):
            name = f"reference.op{len(handlers)}"
            handlers[name] = _set_aside(op, name, meaning)
    return handlers


def _present(values: Any) -> list[ir.Value]:
    return [value for value in values if str(value.type) != "!torch.none"]


def _used(results: Any) -> list[ir.Value]:
    return [result for result in _present(results) if list(result.uses)]


def _builtin_type(value: ir.Value) -> ir.Type | None:
    if str(value.type) in _SCALARS:
        return ir.Type.parse(_SCALARS[str(value.type)])
    if not str(value.type).startswith("!torch.vtensor<["):
        return None
    tensor = Tensor.of(value)
    shape = [ir.ShapedType.get_dynamic_size() if size is None else size for size in tensor.shape]
    return ir.RankedTensorType.get(shape, ir.Type.parse(tensor.dtype.lstrip("su")))


def _set_aside(op: ir.Operation, name: str, meaning: Callable[..., list[Array]]) -> Handler:
    """Puts an op called `name`, on builtin types, in the place of `op`. Returns what computes it."""
    operands, results = _present(op.operands), _used(op.results)
    is_present = [each in operands for each in op.operands]
    wanted = [number for number, each in enumerate(op.results) if each in results]
    with ir.InsertionPoint(op), op.location:
        arguments = []
        for each in operands:
            conversion = f"torch_c.to_{_SCALARS.get(str(each.type), 'builtin_tensor')}"
            arguments.append(ir.Operation.create(conversion, [_builtin_type(each)], [each]).result)
        opaque = ir.Operation.create(name, list(map(_builtin_type, results)), arguments)
        for old, new in zip(results, opaque.results, strict=True):
            old.replace_all_uses_with(
                ir.Operation.create("torch_c.from_builtin_tensor", [old.type], [new]).result
            )
    op.erase()

    def handle(run: Interpreter, opaque: ir.Operation, *arguments: Array) -> list[Array]:
        remaining = iter(arguments)
        values = meaning(run, *(next(remaining) if present else None for present in is_present))
        return [
            held(values[n], element_name(each.type)) for n, each in zip(wanted, opaque.results, strict=True)
        ]

    return handle


def _kept(attention: ir.Operation, role: str, arguments: int, module: ir.Operation) -> str | None:
    """The name of its score_mod or mask_mod, made public so that it survives though nothing calls it."""
    if f"{role}_fn" not in attention.attributes:
        return None
    name: str = attention.attributes[f"{role}_fn"].value
    function = ir.SymbolTable(module)[name].operation
    if len(body_of(function).arguments) != arguments:
        raise UnsupportedError(f"the {role} of flex_attention reads tensors that it is not given")
    ir.SymbolTable.set_visibility(function, "public")
    if role == "score_mod":
        _take_scores_in_f32(function)
    return name


def _take_scores_in_f32(function: ir.Operation) -> None:
    """PyTorch traces a score_mod in the queries' type and calls it with f32, which spreads through it."""
    block, f32 = body_of(function), ir.Type.parse("!torch.vtensor<[],f32>")
    pending = [block.arguments[0]]
    while pending:
        value = pending.pop()
        if str(value.type) in ("!torch.vtensor<[],f16>", "!torch.vtensor<[],bf16>"):
            value.set_type(f32)
            users = (use.owner.operation for use in value.uses)
            pending += [result for user in users if user.name not in _CASTS for result in user.results]
    types = ([each.type for each in values] for values in (block.arguments, terminator(block).operands))
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))


def _erase_unused(module: ir.Operation) -> None:
    """IREE cannot convert the ops that build a block mask, which only assertions of their types read."""
    for op in reversed(walk(module)):
        makes_tensors = len(op.results) and all("!torch.vtensor" in str(each.type) for each in op.results)
        is_pure = (
            makes_tensors and operator_name(op).startswith("torch.aten.")
        ) or op.name == "torch.prim.ListConstruct"
        if operator_name(op) == "torch.aten._assert_tensor_metadata" or (is_pure and not _used(op.results)):
            op.erase()
