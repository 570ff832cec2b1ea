"""Turns ONNX's fused attention ops, which IREE cannot lower or spells out, into one attention each.

The standard ops mean what ONNX's specification says, and ONNX Runtime's own what it computes on a CPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from iree.compiler import ir
from iree.compiler.dialects import arith

from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Unsupported
from layout_passes.importing.onnx_group_query import convert_group_query_attention
from layout_passes.importing.onnx_node import Node, Remediable
from layout_passes.importing.onnx_scores import BATCH, HEADS, LENGTH, WIDTH, Scores, replace_node, split_heads
from layout_passes.importing.size_checks import require, require_same_size
from layout_passes.importing.torch_ops import Tensor, may_broadcast, operator_name

_NEWEST_OPSET = 29  # Attention last changed in 25. A later opset than this could change it again.
_FLOAT_TYPES = (1, 10, 11, 16)  # ONNX's numbers for f32, f16, f64 and bf16.
_WINDOWS = ("left_window_size", "right_window_size")
_SPELL_IT_OUT = (
    "export the model with opset 22 or lower and without ONNX Runtime's fusions, which spells it out"
)


@dataclass(frozen=True)
class ConvertOnnxAttention(FunctionPass):
    """Turn ONNX's and ONNX Runtime's fused attention ops, and RMSNormalization, into ops that IREE lowers.

    Needs ONNX nodes as `torch.operator`s, before IREE's input conversion.
    """

    name = "convert-onnx-attention"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        for op in walk(function):
            name = operator_name(op)
            if convert := _CONVERSIONS.get(name):
                try:
                    with op.location:
                        convert(Node(op, function))
                except Unsupported as reason:
                    remedy = reason.remedy if isinstance(reason, Remediable) else _SPELL_IT_OUT
                    message = f"this {name} cannot be compiled, because {reason}; {remedy}"
                    yield Diagnostic.at(op.location, message)


class _Attention(Scores):
    """One whose new keys and values follow all its past ones."""

    def __init__(self, node: Node, tensors: list[Tensor], heads: tuple[str, str], past: int) -> None:
        """`heads` are the attributes that count query and key heads. `past` is the past keys' input."""
        query = split_heads(node, tensors[0], heads[0])
        self.new_key, new_value = (split_heads(node, each, heads[1]) for each in tensors[1:])
        super().__init__(node, query, self.new_key, new_value)
        self.past, past_value = node.input_pair(past, "past keys and past values")
        self.key, self.value = self._after(self.past, self.key), self._after(past_value, self.value)
        self._present = self.key, self.value

    def _after(self, past: Tensor | None, new: Tensor) -> Tensor:
        if past is None:
            return new
        if past.rank != 4:
            raise Unsupported(f"its past keys or values have rank {past.rank}, not 4")
        if past.dtype != new.dtype:
            raise Unsupported("its past and new keys or values differ in type")
        for dim in (BATCH, HEADS, WIDTH):
            message = f"its past and new keys or values differ in dimension {dim}"
            require_same_size(self.torch, (past, dim), (new, dim), message)
        past = self.torch.with_shape(past, new.resized(LENGTH, past.shape[LENGTH]))
        return self.torch.concatenate([past, new], LENGTH)

    def distances(self) -> Tensor:
        """The queries come after the past keys."""
        if self.past is None:
            return super().distances()
        return self.torch.elementwise(
            "sub.Scalar", super().distances(), self.torch.size(self.past, LENGTH), 1
        )

    def refuse_lengths(self, fewest: int, most: int | None, reason: str) -> None:
        """Refuses `fewest` to `most` queries if there are more new keys, now or when the program runs."""
        queries, keys = self.query.shape[LENGTH], self.new_key.shape[LENGTH]
        if queries is not None and not fewest <= queries <= (most or queries):
            return
        if queries is not None and keys is not None:
            if queries < keys:
                raise Unsupported(reason)
            return
        builder = self.torch.builder
        count = self.torch.extent(self.query, LENGTH)
        is_fine = count.compare("ge", self.torch.extent(self.new_key, LENGTH))
        for outside in (count.compare("lt", fewest), count.compare("gt", most or 2**62)):
            is_fine = builder.value(arith.OrIOp, is_fine, outside)
        require(builder, is_fine, f"attention: {reason}")

    def finish(self, scale: float | None) -> None:
        replace_node(self.node, self.attend(scale), *self._present)


def _query_key_value(node: Node) -> list[Tensor]:
    tensors = [each for each in map(node.input, range(3)) if each and each.rank in (3, 4)]
    if len(tensors) < 3:
        raise Unsupported("its query, key and value are not three tensors of rank 3 or 4")
    if len({each.dtype for each in tensors}) > 1:
        raise Unsupported("its query, key and value differ in type")
    return tensors


def _standard_opset(node: Node) -> int:
    """IREE's importer drops a node's domain, so below opset 23 an op of this name is ONNX Runtime's own."""
    opset = node.opset or _NEWEST_OPSET
    if not 23 <= opset <= _NEWEST_OPSET:
        raise Unsupported(f"the model has opset {opset}, and this op is known at 23 to {_NEWEST_OPSET}")
    return opset


def _attention(node: Node) -> None:
    torch, opset, heads = node.torch, _standard_opset(node), ("q_num_heads", "kv_num_heads")
    known = [*heads, "is_causal", "scale", "softcap", "softmax_precision", "qk_matmul_output_mode"]
    node.expect([*known, *(_WINDOWS if opset >= 25 else ())], inputs=7 if opset >= 24 else 6, outputs=4)
    node.number("softmax_precision", 1, _FLOAT_TYPES)
    attention = _Attention(node, _query_key_value(node), heads, past=4)
    lengths = node.input(6)
    if mask := node.input(3):
        if mask.dtype != "i1" and not mask.is_float:
            raise Unsupported(f"its mask is {mask.dtype}, and must hold booleans or floats")
        # A dynamic mask that is short by mistake, such as one meant to broadcast, would hide keys silently.
        may_be_short = mask.rank and (lengths or mask.shape[-1] != attention.key.shape[LENGTH])
        if opset >= 24 and may_be_short:
            attention.add_short_mask(mask, "mask")
        else:
            attention.add_mask(mask)
    if lengths:
        if attention.past:
            raise Unsupported("it has both nonpad_kv_seqlen and past keys, which ONNX forbids")
        lengths = attention.per_sequence(lengths)
        attention.masks.append(attention.within(lengths))
    behind, ahead = (node.number(name, -1, range(-1, 2**63)) for name in _WINDOWS)
    if node.number("is_causal", 0, (0, 1)):
        ahead = 0
        if attention.past and opset < 25:
            reason = "ONNX and ONNX Runtime differ on is_causal for one query, past keys and several new keys"
            attention.refuse_lengths(1, 1, reason)
    if max(behind, ahead) >= 0:
        distances = attention.distances()
        if lengths:  # The queries are the last tokens of each sequence.
            first = torch.elementwise("sub.Scalar", lengths, torch.size(attention.query, LENGTH), 1)
            distances = torch.elementwise("sub.Tensor", distances, first, 1)
        attention.limit_distances(distances, behind, ahead)
    attention.finish(node.number("scale", None))


def _multi_head_attention(node: Node) -> None:
    """ONNX Runtime's op, in the domain com.microsoft."""
    torch = node.torch
    node.expect(("num_heads", "scale", "unidirectional", "mask_filter_value"), inputs=10, outputs=4)
    if node.input(8) or node.input(9):
        raise Unsupported("it updates its cache in place")
    tensors = _query_key_value(node)
    if tensors[0].rank != 3 or tensors[1].rank != tensors[2].rank or (tensors[1].rank == 4 and node.input(6)):
        raise Unsupported("its query must have rank 3, and its key and value rank 3, or 4 without a past")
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
    attention = _Attention(node, tensors, ("num_heads", "num_heads"), past=6)
    if padding := node.input(4):
        # In f32, as ONNX Runtime adds it: where every key is padding, the scores still count.
        filler = node.number("mask_filter_value", -10000.0)
        attention.add_mask(
            torch.elementwise("where.Scalar", _real_keys(attention, padding), 0.0, filler, dtype="f32")
        )
    if scores_bias := node.input(5):
        if scores_bias.rank != 4 or not scores_bias.is_float:
            raise Unsupported(f"its attention_bias is a {scores_bias.value.type}, and not floats of rank 4")
        attention.add_mask(scores_bias)
    if node.number("unidirectional", 0, (0, 1)) and attention.query.shape[LENGTH] != 1:
        attention.masks.append(_unidirectional(attention))
    attention.finish(node.number("scale", 0.0) or None)


def _real_keys(attention: _Attention, padding: Tensor) -> Tensor:
    torch, batch = attention.torch, attention.query.shape[BATCH]
    if padding.rank == 1 and (None in (batch, padding.shape[0]) or padding.shape[0] == batch):
        return attention.within(attention.per_sequence(padding))
    if padding.rank not in (2, 3):
        raise Unsupported(f"its key_padding_mask is a {padding.value.type}: neither lengths nor flags")
    message = "its key_padding_mask and its keys differ in length"
    require_same_size(torch, (padding, -1), (attention.key, LENGTH), message)
    return torch.elementwise("gt.Scalar", torch.unsqueeze(padding, *[1] * (4 - padding.rank)), 0, dtype="i1")


def _unidirectional(attention: _Attention) -> Tensor:
    """ONNX Runtime never masks the last query. A lone query therefore sees every key."""
    torch = attention.torch
    reason = "it is unidirectional with more new keys than queries, where ONNX Runtime's mask is no triangle"
    attention.refuse_lengths(2, None, reason)
    spare = torch.extent(attention.new_key, LENGTH) - torch.extent(attention.query, LENGTH)
    ahead = torch.from_index(spare.at_least(0))
    return torch.elementwise("le.Scalar", attention.distances(), ahead, dtype="i1")


def _rms_normalization(node: Node) -> None:
    """It comes with opset 23 as Attention does, so a model that is exported for the one has the other."""
    _standard_opset(node)
    node.expect(("axis", "epsilon", "stash_type"), inputs=2, outputs=1)
    torch, source, scale = node.torch, node.input(0), node.input(1)
    if source is None or scale is None or not source.rank:
        raise Unsupported("it needs an input with an axis, and a scale")
    axes = range(node.number("axis", -1, range(-source.rank, source.rank)) % source.rank, source.rank)
    if not may_broadcast(scale.shape, source.shape):
        raise Unsupported(f"a scale of type {scale.value.type} does not broadcast to its input")
    is_double = source.dtype == "f64" or node.number("stash_type", 1, _FLOAT_TYPES) == 11
    wide = torch.converted(source, "f64" if is_double else "f32")
    kept = (*source.shape[: axes.start], *[1] * len(axes))
    mean = torch.aten(
        "mean.dim", kept, torch.elementwise("mul.Tensor", wide, wide), torch.integers(axes), True, None
    )
    factor = torch.elementwise(
        "rsqrt", torch.elementwise("add.Scalar", mean, node.number("epsilon", 1e-5), 1)
    )
    normalized = torch.converted(torch.elementwise("mul.Tensor", wide, factor), scale.dtype)
    result = torch.elementwise("mul.Tensor", normalized, scale)
    torch.replace(node.op.result, torch.converted(result, Tensor.of(node.op.result).dtype))
    node.op.erase()


_CONVERSIONS = {
    "onnx.Attention": _attention,
    "onnx.GroupQueryAttention": convert_group_query_attention,
    "onnx.MultiHeadAttention": _multi_head_attention,
    "onnx.RMSNormalization": _rms_normalization,
}
