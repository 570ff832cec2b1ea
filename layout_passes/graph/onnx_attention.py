"""Turns ONNX's fused attention ops, which IREE imports but cannot lower, into torch's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Unsupported
from layout_passes.graph.torch_ops import SDPA, Tensor, TorchBuilder, operator_name

__all__ = ["ConvertOnnxAttention"]

_HEADS, _LENGTH = 1, 2  # Dimensions of a batch x heads x length x head size tensor.


@dataclass(frozen=True)
class ConvertOnnxAttention(FunctionPass):
    """Turn ONNX's Attention, MultiHeadAttention and RMSNormalization into torch ops that IREE lowers."""

    name = "convert-onnx-attention"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        for op in walk(function):
            name = operator_name(op)
            if convert := _CONVERSIONS.get(name):
                try:
                    with op.location:
                        convert(_Node(op))
                except Unsupported as reason:
                    yield Diagnostic.at(
                        op.location,
                        f"this {name} cannot be compiled, because {reason}; export the model with opset 22 "
                        "or lower and without ONNX Runtime's fusions, which spells it out",
                    )


class _Node:
    """An ONNX attention on its way to torch's. It gathers what hides keys and what is added to scores."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.torch = TorchBuilder(op)
        self.visible: list[Tensor] = []
        self.biases: list[Tensor] = []

    def attribute(self, name: str, default: Any = None) -> Any:
        key = f"torch.onnx.{name}"
        return self.op.attributes[key].value if key in self.op.attributes else default

    def input(self, number: int) -> Tensor | None:
        operands = self.op.operands
        is_given = number < len(operands) and str(operands[number].type) != "!torch.none"
        return Tensor.of(operands[number]) if is_given else None

    def query_key_value(self) -> list[Tensor]:
        tensors = [each for each in map(self.input, range(3)) if each and each.rank in (3, 4)]
        if len(tensors) < 3:
            raise Unsupported("its query, key and value are not three tensors of rank 3 or 4")
        if len({each.dtype for each in tensors}) > 1:
            raise Unsupported("its query, key and value differ in type")
        return tensors

    def split_heads(self, tensor: Tensor, attribute: str) -> Tensor:
        if tensor.rank == 4:
            return tensor
        heads, width = self.attribute(attribute, 0), tensor.shape[-1]
        if heads <= 0 or width is None or width % heads:
            raise Unsupported(
                f"a hidden size of {width or '?'} cannot be split into {attribute} = {heads} heads"
            )
        sizes = (heads, width // heads)
        split = self.torch.aten(
            "unflatten.int", tensor.resized(2, *sizes), tensor, 2, self.torch.integers(sizes)
        )
        return self.torch.swap(split, _HEADS)

    def with_past(self, new: Tensor, number: int) -> Tensor:
        past = self.input(number)
        if past and past.rank != 4:
            raise Unsupported(f"its past keys or values have rank {past.rank}, not 4")
        return self.torch.concatenate([past, new], _LENGTH) if past else new

    def within(self, key: Tensor, lengths: Tensor) -> Tensor:
        """Which keys come before the length of their sequence."""
        positions = self.torch.positions(key, _LENGTH)
        return self.torch.elementwise(
            "lt.Tensor", positions, self.torch.unsqueeze(lengths, 1, 2, 3), dtype="i1"
        )

    def distances(self, query: Tensor, key: Tensor, past: Tensor | None) -> Tensor:
        """How far each key is ahead of each query. The queries come after the past keys."""
        torch = self.torch
        rows = torch.unsqueeze(torch.positions(query, _LENGTH), 1)
        if past:
            rows = torch.elementwise("add.Scalar", rows, torch.size(past, _LENGTH), 1)
        return torch.elementwise("sub.Tensor", torch.positions(key, _LENGTH), rows, 1)

    def finish(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, joined: bool) -> None:
        """Replaces the op. If `joined`, its result has the heads side by side in its last dimension."""
        torch = self.torch
        if any(list(result.uses) for result in list(self.op.results)[3:]):
            raise Unsupported("its scores are an output, and a fused kernel never stores them")
        heads, key_heads = query.shape[_HEADS], key.shape[_HEADS]
        if not heads or not key_heads or heads % key_heads:
            raise Unsupported(f"{heads or '?'} query heads cannot share {key_heads or '?'} key heads")
        mask = self._mask((*query.shape[:3], key.shape[_LENGTH]))
        shape = query.resized(-1, value.shape[-1])
        result = torch.tensor(
            SDPA, shape, query.dtype, query, key, value, mask, 0.0, False, scale, heads != key_heads
        )
        if joined:
            result = torch.swap(result, _HEADS)
            width = shape[-1] and heads * shape[-1]
            result = torch.aten("flatten.using_ints", (*result.shape[:2], width), result, 2, 3)
        for old, new in zip(self.op.results, (result, key, value), strict=False):
            if list(old.uses):
                torch.replace(old, new)
        self.op.erase()

    def _mask(self, scores: tuple[int | None, ...]) -> Tensor | None:
        torch = self.torch
        for part in (*self.visible, *self.biases):
            pairs = zip(part.shape[::-1], scores[::-1], strict=False)
            if part.rank > 4 or any(size and full and size not in (1, full) for size, full in pairs):
                raise Unsupported(f"a mask of type {part.value.type} does not broadcast to its scores")
        visible = bias = None
        for each in self.visible:
            visible = torch.elementwise("logical_and", visible, each) if visible else each
        for each in self.biases:
            bias = torch.elementwise("add.Tensor", bias, each, 1) if bias else each
        if visible and bias:
            bias = torch.elementwise("where.ScalarOther", visible, bias, -math.inf, dtype=bias.dtype)
        if (mask := bias or visible) is None:
            return None
        mask = torch.unsqueeze(mask, *[0] * (4 - mask.rank))
        # IREE takes any size that is not the scores' own, even a dynamic one, for a broadcast.
        shape = tuple(1 if size == 1 else full for size, full in zip(mask.shape, scores, strict=True))
        if shape != mask.shape:
            mask = torch.tensor("torch.tensor_static_info_cast", shape, mask.dtype, mask)
        return mask


def _attention(node: _Node) -> None:
    """The standard op, of opset 23 and later."""
    torch = node.torch
    if node.attribute("softcap"):
        raise Unsupported("it has a softcap, and torch's attention has none")
    query, key, value = node.query_key_value()
    joined, query = query.rank == 3, node.split_heads(query, "q_num_heads")
    key = node.with_past(node.split_heads(key, "kv_num_heads"), 4)
    value = node.with_past(node.split_heads(value, "kv_num_heads"), 5)
    if mask := node.input(3):
        _add_mask(node, mask, query.dtype, key.shape[_LENGTH])
    if lengths := node.input(6):
        node.visible.append(node.within(key, lengths))
    behind = node.attribute("left_window_size", -1)
    ahead = 0 if node.attribute("is_causal") else node.attribute("right_window_size", -1)
    if max(behind, ahead) >= 0:
        distances = node.distances(query, key, node.input(4))
        if lengths:  # The queries are the last tokens of each sequence.
            first = torch.elementwise("sub.Scalar", lengths, torch.size(query, _LENGTH), 1)
            distances = torch.elementwise("sub.Tensor", distances, torch.unsqueeze(first, 1, 2, 3), 1)
        if ahead >= 0:
            node.visible.append(torch.elementwise("le.Scalar", distances, ahead, dtype="i1"))
        if behind >= 0:
            node.visible.append(torch.elementwise("ge.Scalar", distances, -behind, dtype="i1"))
    node.finish(query, key, value, node.attribute("scale"), joined)


def _add_mask(node: _Node, mask: Tensor, dtype: str, keys: int | None) -> None:
    if mask.dtype not in ("i1", dtype):
        raise Unsupported(f"its mask is {mask.dtype}, and must be boolean or {dtype}")
    covered = mask.shape[-1] if mask.rank else None
    if covered and keys and covered < keys:  # The keys beyond a short mask are hidden.
        padding = node.torch.integers([0, keys - covered])
        hidden = 0 if mask.dtype == "i1" else -math.inf
        mask = node.torch.aten("constant_pad_nd", mask.resized(-1, keys), mask, padding, hidden)
    (node.visible if mask.dtype == "i1" else node.biases).append(mask)


def _multi_head_attention(node: _Node) -> None:
    """ONNX Runtime's op, in the domain com.microsoft."""
    torch = node.torch
    if node.input(8) or node.input(9):
        raise Unsupported("it updates its cache in place")
    tensors = node.query_key_value()
    if bias := node.input(3):
        widths = [each.shape[-1] or 0 for each in tensors]
        if any(each.rank != 3 for each in tensors) or bias.shape != (sum(widths),):
            raise Unsupported(
                "its bias is not as long as the hidden sizes of its query, key and value together"
            )
        tensors = [
            torch.elementwise("add.Tensor", each, torch.slice(bias, 0, end - width, end), 1)
            for each, width, end in zip(tensors, widths, accumulate(widths), strict=True)
        ]
    query, key, value = (node.split_heads(each, "num_heads") for each in tensors)
    key, value = node.with_past(key, 6), node.with_past(value, 7)
    if padding := node.input(4):
        if padding.rank == 1 and padding.shape[0] == query.shape[0]:
            real = node.within(key, padding)
        elif padding.rank in (2, 3):
            real = torch.elementwise(
                "gt.Scalar", torch.unsqueeze(padding, *[1] * (4 - padding.rank)), 0, dtype="i1"
            )
        else:
            raise Unsupported(f"its key_padding_mask is a {padding.value.type}: neither lengths nor flags")
        filler = node.attribute("mask_filter_value", -10000.0)
        node.biases.append(torch.elementwise("where.Scalar", real, 0.0, filler, dtype=query.dtype))
    if scores_bias := node.input(5):
        node.biases.append(scores_bias)
    if node.attribute("unidirectional"):
        distances = node.distances(query, key, node.input(6))
        node.visible.append(torch.elementwise("le.Scalar", distances, 0, dtype="i1"))
    node.finish(query, key, value, node.attribute("scale") or None, joined=True)


def _rms_normalization(node: _Node) -> None:
    """It comes with opset 23 as Attention does, so a model that is exported for the one has the other."""
    torch, source, scale = node.torch, node.input(0), node.input(1)
    if source is None or scale is None or not source.rank:
        raise Unsupported("it needs an input with an axis, and a scale")
    axes = range(node.attribute("axis", -1) % source.rank, source.rank)
    wide = torch.converted(source, "f64" if source.dtype == "f64" else "f32")
    kept = (*source.shape[: axes.start], *[1] * len(axes))
    mean = torch.aten(
        "mean.dim", kept, torch.elementwise("mul.Tensor", wide, wide), torch.integers(axes), True, None
    )
    factor = torch.elementwise(
        "rsqrt", torch.elementwise("add.Scalar", mean, node.attribute("epsilon", 1e-5), 1)
    )
    normalized = torch.converted(torch.elementwise("mul.Tensor", wide, factor), scale.dtype)
    torch.replace(node.op.result, torch.elementwise("mul.Tensor", normalized, scale))
    node.op.erase()


_CONVERSIONS = {
    "onnx.Attention": _attention,
    "onnx.MultiHeadAttention": _multi_head_attention,
    "onnx.RMSNormalization": _rms_normalization,
}
