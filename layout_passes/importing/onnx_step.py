"""GroupQueryAttention's inputs, checked against each other: new tokens, and the cache they are to join."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects.tensor import ExtractOp

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.onnx_node import Node, Remediable
from layout_passes.importing.onnx_scores import BATCH, HEADS, LENGTH, WIDTH
from layout_passes.importing.size_checks import require_same_size, require_size
from layout_passes.importing.torch_ops import NARROW, Tensor, TorchBuilder
from layout_passes.ir.builder import Int

TOKENS = 1  # The dimension, before heads are split.

Element: TypeAlias = Callable[[Int, Int, Int, Int], ir.Value]
"""Writes the ops that give the element at a sequence, a head, a token and a column."""


class Input(IntEnum):
    QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE, SEQLENS_K, TOTAL_SEQUENCE_LENGTH, COS_CACHE, SIN_CACHE = range(9)
    POSITION_IDS, ATTENTION_BIAS, HEAD_SINK, K_SCALE, V_SCALE, Q_NORM_WEIGHT, K_NORM_WEIGHT = range(9, 16)
    QUERY_SEQLENS = 16


def reader(torch: TorchBuilder, tensor: Tensor) -> Callable[..., ir.Value]:
    """What reads the element at some indices, inside a kernel. Those that are left out are 0."""
    builder, source = torch.builder, torch.to_builtin(tensor)

    def read(*indices: Int) -> ir.Value:
        zeros = [builder.integer(0)] * (tensor.rank - len(indices))
        return builder.value(ExtractOp, source, [each.value for each in (*indices, *zeros)])

    return read


def index_reader(torch: TorchBuilder, integers: Tensor) -> Callable[..., Int]:
    read = reader(torch, integers)
    return lambda *indices: torch.builder.integer(read(*indices))


@dataclass(frozen=True)
class Tokens:
    """The new queries, keys or values: some columns of a batch x length x hidden size tensor."""

    source: Tensor
    first_column: int
    heads: int
    head_size: int

    def reader(self, torch: TorchBuilder) -> Element:
        read = reader(torch, self.source)
        return lambda sequence, head, token, column: read(
            sequence, token, head * self.head_size + column + self.first_column
        )


class Step:
    """The constructor raises Unsupported, and leaves checks of dynamic sizes in the program."""

    def __init__(self, node: Node) -> None:
        self.node, self.torch = node, node.torch
        self.query, self.key, self.value = _new_tokens(node)
        self.source = self.query.source
        self.batch, self.rows = self.size(self.source, BATCH), self.size(self.source, TOKENS)
        self.past_key, self.past_value = node.input_pair(Input.PAST_KEY, "past keys and past values")
        if self.past_key and self.past_value:
            self._check_past(self.past_key, self.past_value)
        self.past = self.size(self.past_key, LENGTH) if self.past_key else 0
        self.read_total = self._total_reader()
        self.last_keys = self._per_sequence(Input.SEQLENS_K)
        self.counts = node.input(Input.QUERY_SEQLENS) and self._per_sequence(Input.QUERY_SEQLENS)
        self.bias = node.input(Input.ATTENTION_BIAS)
        if self.bias and (self.bias.rank != 4 or not self.bias.is_float):
            raise Unsupported(f"its attention_bias is a {self.bias.value.type}, and not floats of rank 4")

    def size(self, tensor: Tensor, dim: int) -> Int | int:
        static = tensor.shape[dim]
        return self.torch.extent(tensor, dim) if static is None else static

    def require_batch(self, tensor: Tensor, name: str) -> None:
        message = f"its {name} and its queries differ in batch size"
        require_same_size(self.torch, (tensor, BATCH), (self.source, BATCH), message)

    def is_first_prompt(self) -> ir.Value:
        """Whether there is no past, inside a kernel. With query_seqlens, the total does not tell."""
        if self.counts:
            return self.torch.builder.constant(False, "i1")
        return self.read_total().compare("eq", self.rows)

    def by_head(self, tokens: Tokens, length: Int | int, element: Element) -> Tensor:
        """A batch x heads x `length` x head size tensor."""
        return self.torch.tabulate(
            [self.batch, tokens.heads, length, tokens.head_size], self.source.dtype, element
        )

    def _check_past(self, key: Tensor, value: Tensor) -> None:
        for past in (key, value):
            if past.rank != 4 or past.dtype != self.source.dtype:
                raise Unsupported(f"its past is a {past.value.type}, and not {self.source.dtype} of rank 4")
            self.require_batch(past, "past")
            require_size(
                self.torch, past, HEADS, self.key.heads, "its past and new keys or values differ in heads"
            )
            message = "its past and new keys or values differ in head size"
            require_size(self.torch, past, WIDTH, self.key.head_size, message)
        message = "its past keys and values differ in length"
        require_same_size(self.torch, (key, LENGTH), (value, LENGTH), message)

    def _total_reader(self) -> Callable[[], Int]:
        """What gives total_sequence_length, on the host or inside a kernel."""
        total = self._integers(Input.TOTAL_SEQUENCE_LENGTH)
        if total.rank:
            require_size(self.torch, total, 0, 1, "its total_sequence_length is not one number")
        size = self.node.size_behind(total)
        return (lambda: size) if size else index_reader(self.torch, total)

    def _integers(self, which: Input) -> Tensor:
        """Exporters also write a list as a column, and one number as a scalar."""
        given = self.node.input(which)
        if given is None or given.dtype != "si32" or given.shape[1:] not in ((), (1,)):
            found = f"a {given.value.type}" if given else "missing"
            raise Unsupported(f"its {which.name.lower()} is {found}, and must be a list of int32")
        return self.torch.squeeze(given, range(1, given.rank))

    def _per_sequence(self, which: Input) -> Tensor:
        vector = self.torch.with_rank(self._integers(which), 1)
        self.require_batch(vector, which.name.lower())
        return self.torch.with_shape(vector, self.source.shape[:1])


def _new_tokens(node: Node) -> list[Tokens]:
    """Without keys and values, the first input has the query heads, the key heads and the value heads."""
    query, (key, value) = node.input(Input.QUERY), node.input_pair(Input.KEY, "keys and values")
    if query is None or any(each.rank != 3 for each in (query, key, value) if each):
        raise Unsupported("its query, key and value are not tensors of rank 3")
    if query.dtype not in (*NARROW, "f32") or any(each.dtype != query.dtype for each in (key, value) if each):
        raise Unsupported("its query, key and value are not all f16, all bf16 or all f32")
    if 0 in query.shape:
        raise Unsupported("its query is empty")
    heads, shared, width = node.number("num_heads", 0), node.number("kv_num_heads", 0), query.shape[-1]
    if min(heads, shared) <= 0:
        raise Unsupported(f"{heads} query heads cannot share {shared} key heads")
    count = heads if key else heads + 2 * shared
    if width is None or width % count:
        raise Unsupported(f"a hidden size of {width or '?'} cannot be split into {count} heads")
    size = width // count
    if key is None or value is None:
        parts = (0, heads), (heads, shared), (heads + shared, shared)
        return [Tokens(query, first * size, count, size) for first, count in parts]
    if key.shape[TOKENS] == 0:
        reason = "it has no new keys, and only reads another layer's cache"
        raise Remediable(reason, "export that layer as ONNX's Attention, with nonpad_kv_seqlen")
    for each in (key, value):
        if (found := each.shape[-1]) != shared * size:
            raise Unsupported(f"its keys or values are {found or '?'} wide, and not {shared} heads of {size}")
        for dim, name in ((BATCH, "batch size"), (TOKENS, "length")):
            message = f"its queries and new keys or values differ in {name}"
            require_same_size(node.torch, (query, dim), (each, dim), message)
    return [Tokens(query, 0, heads, size), Tokens(key, 0, shared, size), Tokens(value, 0, shared, size)]
