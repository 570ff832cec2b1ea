"""Writes an attention on torch tensors as one `iree_linalg_ext.attention`.

What is shared is said by the op's indexing maps, and is not copied. With 32 query heads, 8 key heads and a
causal mask, the queries' heads are split into 8 x 4, and each operand names only the loops that it has:

    query   [batch, 8, 4, row, depth]      mask    [row, key]
    key     [batch, 8,    key, depth]      result  [batch, 8, 4, row, column]
    value   [batch, 8,    key, column]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects.math import RsqrtOp
from iree.compiler.dialects.tensor import ExtractOp, FromElementsOp

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.row_statistics import attention_with_statistics
from layout_passes.importing.size_checks import require_same_size
from layout_passes.importing.torch_ops import Tensor, TorchBuilder, constant_of, is_none
from layout_passes.ir.builder import Int
from layout_passes.ir.tensors import attention_op, elementwise, empty_tensor, loop_index, score_index

_HEADS, _LENGTH, _WIDTH = -3, -2, -1

Axis = tuple[Tensor, int]
"""A dimension of a tensor, which stands for its size."""


@dataclass(frozen=True)
class Position(Tensor):
    """Where a score lies along one dimension, as an si32 of rank 0."""

    index: Int
    """The same before it was cut to 32 bits. A tensor that is read at this one is read with a stride."""


ScoreFunction = Callable[[Tensor, Sequence[Position]], Tensor]


@dataclass(frozen=True)
class Attention:
    """The operands broadcast over their leading dimensions, and the mask also over rows and keys."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: ir.Value
    """A torch float, or none for 1 / sqrt(head size)."""
    mask: Tensor | None = None
    """True where a key is visible, or a float that is added to its score."""
    groups_heads: bool = False
    """Whether neighbouring query heads may share a key head and a value head."""
    modify_score: ScoreFunction | None = None
    """Gets a scaled score and its index in each dimension, all of rank 0. It runs before the mask."""


def causal_mask(torch: TorchBuilder, query: Tensor, key: Tensor) -> Tensor:
    """Query `i` sees keys 0 to `i`, whatever the two lengths are."""
    builder, sizes = torch.builder, _sizes(torch, [(query, _LENGTH), (key, _LENGTH)])
    mask = elementwise(
        builder, (), sizes, "i1", lambda: loop_index(builder, 0).compare("ge", loop_index(builder, 1))
    )
    return torch.from_builtin(mask.result, "i1")


def combined_mask(torch: TorchBuilder, parts: Sequence[Tensor]) -> Tensor | None:
    """One mask that hides what any boolean part hides, and adds all the others."""
    visible = bias = None
    for part in parts:
        if part.dtype == "i1":
            visible = torch.elementwise("logical_and", visible, part) if visible else part
        elif bias:
            bias = torch.elementwise(
                "add.Tensor", *(torch.converted(each, "f32") for each in (bias, part)), 1
            )
        else:
            bias = part
    if visible and bias:
        return torch.elementwise("where.ScalarOther", visible, bias, -math.inf, dtype=bias.dtype)
    return bias or visible


def convert_attention(torch: TorchBuilder, attention: Attention) -> Tensor:
    """The attention's result, in the queries' type. Raises Unsupported."""
    (output,) = _converted(torch, attention, with_statistics=False)
    return output


def convert_with_statistics(torch: TorchBuilder, attention: Attention) -> list[Tensor]:
    """As `convert_attention`, followed by each row's log-sum-exp and largest score, in f32."""
    return _converted(torch, attention, with_statistics=True)


def _converted(torch: TorchBuilder, attention: Attention, with_statistics: bool) -> list[Tensor]:
    query, key, value, mask = attention.query, attention.key, attention.value, attention.mask
    if not all(each.is_float and each.rank >= 2 for each in (query, key, value)):
        raise Unsupported("its query, key and value are not all floats of rank 2 or more")
    if any(0 in each.shape for each in (query, key, value)):
        raise Unsupported("its query, key or value is empty")
    if mask and not (mask.is_float or mask.dtype == "i1"):
        raise Unsupported(f"its mask is {mask.dtype}, and must be boolean or a float")
    require_same_size(torch, (query, _WIDTH), (key, _WIDTH), "its queries and keys differ in head size")
    require_same_size(torch, (key, _LENGTH), (value, _LENGTH), "its keys and values differ in length")
    rank = max(each.rank for each in (query, key, value, mask) if each)
    query, key, value = (torch.with_rank(each, rank) for each in (query, key, value))
    attention = replace(
        attention, query=query, key=key, value=value, mask=mask and torch.with_rank(mask, rank)
    )
    if attention.groups_heads and rank > 2 and (group := _group_size(attention)) > 1:
        results = _emit(torch, _in_groups(torch, attention, group), with_statistics)
        return [torch.flatten(each, rank + _HEADS) for each in results]
    if attention.groups_heads and rank > 2:
        attention = _with_heads(torch, attention, query.shape[_HEADS])
    return _emit(torch, attention, with_statistics)


def _group_size(attention: Attention) -> int:
    """How many neighbouring query heads have both their key head and their value head in common."""
    heads, *shared = (each.shape[_HEADS] for each in (attention.query, attention.key, attention.value))
    if heads is None or None in shared:
        return 1  # They must be equal, or broadcast. That is checked when the program runs.
    for name, count in zip(("key", "value"), shared, strict=True):
        if heads % (count or 1):
            raise Unsupported(f"{heads} query heads cannot share {count} {name} heads")
    return math.gcd(*(heads // (count or 1) for count in shared))


def _with_heads(torch: TorchBuilder, attention: Attention, heads: int | None) -> Attention:
    """Repeats the heads of keys or values that have too few, as happens if the two differ in number."""

    def repeated(tensor: Tensor) -> Tensor:
        own = tensor.shape[_HEADS]
        if heads is None or own is None or own in (1, heads):
            return tensor
        single = torch.unsqueeze(tensor, tensor.rank - 2)
        sizes = [-1] * (tensor.rank - 2) + [heads // own, -1, -1]
        copies = torch.aten(
            "broadcast_to", single.resized(_HEADS, heads // own), single, torch.integers(sizes)
        )
        return torch.flatten(copies, _HEADS - 1)

    return replace(attention, key=repeated(attention.key), value=repeated(attention.value))


def _in_groups(torch: TorchBuilder, attention: Attention, group: int) -> Attention:
    """The same attention with its heads as groups x `group`, so that plain broadcasting shares the keys."""
    groups = (attention.query.shape[_HEADS] or 0) // group
    attention = _with_heads(torch, attention, groups)
    query, mask, modify = attention.query, attention.mask, attention.modify_score

    def shared(tensor: Tensor) -> Tensor:
        return torch.unsqueeze(tensor, tensor.rank - 2)

    def with_whole_head(score: Tensor, indices: Sequence[Position]) -> Tensor:
        *batch, outer, inner, row, key = indices
        head = _position(torch, outer.index * group + inner.index)
        return modify(score, [*batch, head, row, key]) if modify else score

    if mask and mask.shape[_HEADS] == 1:
        mask = shared(mask)
    elif mask:
        require_same_size(torch, (mask, _HEADS), (query, _HEADS), "its mask and queries differ in heads")
        mask = torch.unflatten(
            torch.with_shape(mask, mask.resized(_HEADS, groups * group)), _HEADS, groups, group
        )
    return replace(
        attention,
        query=torch.unflatten(query, _HEADS, groups, group),
        key=shared(attention.key),
        value=shared(attention.value),
        mask=mask,
        modify_score=modify and with_whole_head,
    )


def _emit(torch: TorchBuilder, attention: Attention, with_statistics: bool) -> list[Tensor]:
    """All operands have one rank. The loops are the batch dimensions, then row, column, depth and key."""
    builder, mask = torch.builder, attention.mask
    operands = [attention.query, attention.key, attention.value]
    batch = list(range(attention.query.rank - 2))
    row, column, depth, key = range(len(batch), len(batch) + 4)
    axes = [_common_axis(torch, [*operands, mask] if mask else operands, dim) for dim in batch]
    axes += [(operands[0], _LENGTH), (operands[2], _WIDTH), (operands[0], _WIDTH), (operands[1], _LENGTH)]
    for dim, loop, name in ((_LENGTH, row, "queries"), (_WIDTH, key, "keys")):
        if mask and mask.shape[dim] != 1:
            require_same_size(torch, (mask, dim), axes[loop], f"its mask and {name} differ in length")

    # IREE tells the loops apart by the operands that have them. Only keys and values together may lack one.
    is_shared = [operands[1].shape[dim] == operands[2].shape[dim] == 1 != _size(axes[dim]) for dim in batch]
    of_keys = [dim for dim in batch if not is_shared[dim]]
    of_scores = [*batch, row, key]
    loops = [[*batch, row, depth], [*of_keys, key, depth], [*of_keys, key, column], []]
    inputs = [
        _laid_out(torch, tensor, [*batch, *used[-2:]], used, axes)
        for tensor, used in zip(operands, loops, strict=False)
    ]
    inputs.append(_scale(torch, attention))
    if mask:
        loops.append(
            [loop for loop, size in zip(of_scores, mask.shape, strict=True) if size != 1 or loop >= row]
        )
        inputs.append(_laid_out(torch, mask, of_scores, loops[-1], axes))
    of_output, dtype = [*batch, row, column], attention.query.dtype
    sizes, looped = _sizes(torch, [axes[loop] for loop in of_output]), list(zip(inputs, loops, strict=True))

    def region(score: ir.Value) -> ir.Value:
        if not attention.modify_score:
            return score
        indices = [_position(torch, score_index(builder, loop)) for loop in of_scores]
        return unboxed(torch, attention.modify_score(boxed(torch, score, "f32"), indices))

    if with_statistics:
        output, *statistics = attention_with_statistics(builder, looped, of_output, sizes, dtype, region)
        return [torch.from_builtin(output, dtype), *(torch.from_builtin(each, "f32") for each in statistics)]
    op = attention_op(builder, [*looped, (empty_tensor(builder, sizes, dtype), of_output)], region)
    return [torch.from_builtin(op.result, dtype)]


def _size(axis: Axis) -> int | None:
    return axis[0].shape[axis[1]]


def _common_axis(torch: TorchBuilder, tensors: Sequence[Tensor], dim: int) -> Axis:
    """The size that the tensors broadcast to along `dim`: a static one, if there is one."""
    axes = [(each, dim) for each in tensors if each.shape[dim] != 1] or [(tensors[0], dim)]
    first, *others = sorted(axes, key=lambda axis: _size(axis) is None)
    for other in others:
        require_same_size(torch, first, other, f"its operands differ in dimension {dim}")
    return first


def _laid_out(
    torch: TorchBuilder, tensor: Tensor, own: Sequence[int], wanted: Sequence[int], axes: Sequence[Axis]
) -> ir.Value:
    """A tensor whose dimensions run along the loops `own`, as a builtin one with the loops `wanted`."""
    spread = [dim for dim, loop in enumerate(own) if tensor.shape[dim] == 1 and _size(axes[loop]) != 1]
    dropped = [dim for dim, loop in enumerate(own) if dim in spread or loop not in wanted]
    kept = [loop for dim, loop in enumerate(own) if dim not in dropped]
    tensor = torch.with_shape(torch.squeeze(tensor, dropped), tuple(_size(axes[loop]) for loop in kept))
    if kept == list(wanted):
        return torch.to_builtin(tensor)
    source = torch.to_builtin(tensor), [wanted.index(loop) for loop in kept]
    sizes = _sizes(torch, [axes[loop] for loop in wanted])
    return elementwise(torch.builder, [source], sizes, tensor.dtype, lambda element: element).result


def _sizes(torch: TorchBuilder, axes: Sequence[Axis]) -> list[ir.Value | int]:
    return [torch.extent(*axis).value if _size(axis) is None else _size(axis) for axis in axes]


def _scale(torch: TorchBuilder, attention: Attention) -> ir.Value:
    """In f32. IREE would round it to the queries' type, which in bf16 moves every score by up to 0.4%."""
    builder, f32 = torch.builder, ir.F32Type.get()
    if (number := constant_of(attention.scale)) is not None:
        return builder.constant(number, "f32")
    if not is_none(attention.scale):
        return builder.value(arith.TruncFOp, f32, builder.pure("torch_c.to_f64", "f64", attention.scale))
    if (size := attention.query.shape[_WIDTH]) is not None:
        return builder.constant(size**-0.5, "f32")
    width = builder.integer(torch.extent(attention.query, _WIDTH), "i32")
    return builder.value(RsqrtOp, builder.value(arith.SIToFPOp, f32, width.value))


def _position(torch: TorchBuilder, index: Int) -> Position:
    return Position(boxed(torch, torch.builder.integer(index, "i32").value, "si32").value, (), "si32", index)


def boxed(torch: TorchBuilder, scalar: ir.Value, dtype: str) -> Tensor:
    """A scalar as a torch tensor of rank 0."""
    type = ir.RankedTensorType.get([], scalar.type)
    return torch.from_builtin(torch.builder.value(FromElementsOp, type, [scalar]), dtype)


def unboxed(torch: TorchBuilder, tensor: Tensor) -> ir.Value:
    return torch.builder.value(ExtractOp, torch.to_builtin(tensor), [])
