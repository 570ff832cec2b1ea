"""What ONNX's attention ops have in common: heads, masks, and the way to one fused attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from iree.compiler.dialects import arith
from iree.compiler.dialects.math import TanhOp

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.attention_op import (
    Attention,
    boxed,
    combined_mask,
    convert_attention,
    convert_with_statistics,
    unboxed,
)
from layout_passes.importing.onnx_node import Node, Remediable
from layout_passes.importing.size_checks import require, require_same_size
from layout_passes.importing.torch_ops import SDPA, Tensor, TorchBuilder, may_broadcast
from layout_passes.ir.walking import users

BATCH, HEADS, LENGTH, WIDTH = range(4)  # Dimensions of queries, keys and values, once their heads are split.


def split_heads(node: Node, tensor: Tensor, attribute: str) -> Tensor:
    """As batch x heads x length x head size. `attribute` counts the heads."""
    heads, width = node.number(attribute, 0), tensor.shape[-1]
    if tensor.rank == 4:
        if heads and heads != tensor.shape[HEADS]:
            raise Unsupported(f"{attribute} is {heads}, but an input has {tensor.shape[HEADS] or '?'} heads")
        return tensor
    if heads <= 0 or width is None or width % heads:
        raise Unsupported(f"a hidden size of {width or '?'} cannot be split into {attribute} = {heads} heads")
    return node.torch.swap(node.torch.unflatten(tensor, 2, heads, width // heads), HEADS)


class Scores:
    """An attention whose heads are split. It gathers what hides keys and what is added to scores."""

    def __init__(self, node: Node, query: Tensor, key: Tensor, value: Tensor) -> None:
        self.node, self.torch = node, node.torch
        self.query, self.key, self.value = query, key, value
        self.masks: list[Tensor] = []

    def per_sequence(self, lengths: Tensor) -> Tensor:
        """An integer for each sequence, in the rank of the scores."""
        if lengths.rank != 1 or lengths.dtype not in ("si32", "si64"):
            raise Unsupported(f"its lengths are a {lengths.value.type}, and not an integer for each sequence")
        message = "its lengths and its batch differ in number"
        require_same_size(self.torch, (lengths, 0), (self.query, BATCH), message)
        return self.torch.unsqueeze(lengths, 1, 2, 3)

    def within(self, lengths: Tensor) -> Tensor:
        """Which keys come before the length of their sequence."""
        return self.torch.elementwise("lt.Tensor", self._positions(self.key, -1), lengths, dtype="i1")

    def limit_distances(self, distances: Tensor, behind: int, ahead: int) -> None:
        """Hides the keys that are further than that from their query. A negative number is no limit."""
        if ahead >= 0:
            self.masks.append(self.torch.elementwise("le.Scalar", distances, ahead, dtype="i1"))
        if behind >= 0:
            self.masks.append(self.torch.elementwise("ge.Scalar", distances, -behind, dtype="i1"))

    def distances(self) -> Tensor:
        """How far each key is ahead of each query, if both count from 0."""
        rows = self.torch.unsqueeze(self._positions(self.query, -2), 1)
        return self.torch.elementwise("sub.Tensor", self._positions(self.key, -1), rows, 1)

    def _positions(self, tensor: Tensor, dim: int) -> Tensor:
        """Of the queries or the keys, which run along `dim` of the scores.

        A dynamic length is taken from a mask that has it. IREE flattens what combines the two, and
        fuse-masks cannot undo that if one length goes by two names.
        """
        if tensor.shape[LENGTH] is None:
            for mask in self.masks:
                if mask.rank == 4 and mask.shape[dim] is None:
                    return self.torch.positions(mask, dim % 4)
        return self.torch.positions(tensor, LENGTH)

    def add_short_mask(self, mask: Tensor, name: str) -> None:
        """It hides the keys beyond its end. To pad it would copy it, so the keys are cut short instead."""
        torch, covered, keys = self.torch, mask.shape[-1], self.key.shape[LENGTH]
        require_same_size(
            torch, (self.key, LENGTH), (self.value, LENGTH), "its keys and values differ in length"
        )
        if covered is None or keys is None:
            fits = torch.extent(mask, -1).compare("le", torch.extent(self.key, LENGTH))
            require(torch.builder, fits, f"attention: its {name} is longer than its keys")
        elif covered > keys:
            raise Unsupported(f"its {name} is longer than its keys ({covered} and {keys})")
        end = torch.size(mask, mask.rank - 1)
        self.key, self.value = (
            torch.aten("slice.Tensor", each.resized(LENGTH, covered), each, LENGTH, 0, end, 1)
            for each in (self.key, self.value)
        )
        self.add_mask(mask)

    def add_mask(self, mask: Tensor) -> None:
        """The mask must broadcast to the scores."""
        scores = [*((self.query, dim) for dim in range(3)), (self.key, LENGTH)]
        if not may_broadcast(mask.shape, tuple(each.shape[dim] for each, dim in scores)):
            raise Unsupported(f"a mask of type {mask.value.type} does not broadcast to its scores")
        mask = self.torch.with_rank(mask, 4)
        for dim, axis in enumerate(scores):
            if mask.shape[dim] != 1:
                message = f"its mask and its scores differ in dimension {dim}"
                require_same_size(self.torch, (mask, dim), axis, message)
        # IREE takes any size that is not the scores' own, even a dynamic one, for a broadcast.
        shape = [
            1 if size == 1 else each.shape[dim] for size, (each, dim) in zip(mask.shape, scores, strict=True)
        ]
        self.masks.append(self.torch.with_shape(mask, tuple(shape)))

    def attend(self, scale: float | None, sinks: Tensor | None = None) -> Tensor:
        """The result, with its heads still split. The node's softcap comes before the masks.

        `sinks` has a logit for each head, or one for all, that joins the softmax's sum.
        """
        torch, query, key, value = self.torch, self.query, self.key, self.value
        # The specification takes its square root, but torch.onnx.export writes a negative one as it is.
        if scale is not None and not math.isfinite(scale):
            raise Unsupported(f"its scale is {scale:g}, and must be finite")
        heads, key_heads = query.shape[HEADS], key.shape[HEADS]
        if not heads or not key_heads or heads % key_heads:
            raise Unsupported(f"{heads or '?'} query heads cannot share {key_heads or '?'} key heads")
        require_same_size(torch, (key, HEADS), (value, HEADS), "its keys and values differ in heads")
        for each in (key, value):
            require_same_size(torch, (query, BATCH), (each, BATCH), "its inputs differ in batch size")
        mask = combined_mask(torch, self.masks)
        mask = mask and torch.with_rank(mask, 4)
        cap = self.node.number("softcap", 0.0)
        if (
            not 0 <= cap < math.inf
        ):  # ONNX's reference ignores a negative one, and its function body does not.
            raise Remediable(f"its softcap is {cap:g}", "give a finite one above 0, or 0 for none")
        if not cap and not sinks:
            shape = query.resized(WIDTH, value.shape[WIDTH])
            operands = query, key, value, mask, 0.0, False, scale, heads != key_heads
            return torch.tensor(SDPA, shape, query.dtype, *operands)
        capped = partial(_capped, torch, cap) if cap else None
        attention = Attention(
            query, key, value, torch.value(scale), mask, groups_heads=True, modify_score=capped
        )
        return _with_sinks(torch, attention, sinks) if sinks else convert_attention(torch, attention)


def replace_node(node: Node, result: Tensor, key: Tensor, value: Tensor) -> None:
    """The keys and values are its present ones. If its queries' heads are joined, so are the result's."""
    torch, op = node.torch, node.op
    if users(*list(op.results)[3:]):
        reason = "its scores are an output, and a fused kernel never stores them"
        raise Remediable(reason, "remove that output, or export the model with attention spelt out")
    if Tensor.of(op.operands[0]).rank == 3:
        result = torch.flatten(torch.swap(result, HEADS), 2)
    for old, new in zip(op.results, (result, key, value), strict=False):
        if users(old):
            torch.replace(old, new)
    op.erase()


def _capped(torch: TorchBuilder, cap: float, score: Tensor, _: Sequence[Tensor]) -> Tensor:
    """In scalar ops, which IREE can leave in the score region. It would give torch's a dispatch each."""
    builder = torch.builder
    reduced = builder.value(arith.MulFOp, unboxed(torch, score), builder.constant(1 / cap, "f32"))
    capped = builder.value(arith.MulFOp, builder.value(TanhOp, reduced), builder.constant(cap, "f32"))
    return boxed(torch, capped, "f32")


def _with_sinks(torch: TorchBuilder, attention: Attention, sinks: Tensor) -> Tensor:
    """The keys keep `sum / (sum + exp(sink))` of a row's weight, which is `sigmoid(log(sum) - sink)`."""
    output, log_sum, _ = convert_with_statistics(torch, attention)
    lead = torch.elementwise("sub.Tensor", log_sum, torch.unsqueeze(torch.converted(sinks, "f32"), 1), 1)
    # A row without keys has zeros. Under a sink of -inf its share would be NaN.
    has_keys = torch.elementwise("ne.Scalar", log_sum, -math.inf, dtype="i1")
    share = torch.elementwise(
        "where.ScalarOther", has_keys, torch.elementwise("sigmoid", lead), 0.0, dtype="f32"
    )
    scaled = torch.elementwise("mul.Tensor", torch.converted(output, "f32"), torch.unsqueeze(share, WIDTH))
    return torch.converted(scaled, output.dtype)
