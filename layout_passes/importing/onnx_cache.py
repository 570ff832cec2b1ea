"""GroupQueryAttention's cache, in which each sequence's new tokens follow its own past ones.

With seqlens_k = [4, 1], one new token `n` for each sequence and room for six:

    past     a b c d . .      present  a b c d n 0      length 5, start 4
             e . . . . .               e n 0 0 0 0      length 2, start 1

The lengths are read on the device, which cannot stop the program. So a sequence whose lengths do not fit its
tensors reads none of them, and its whole cache is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects.tensor import ExtractOp

from layout_passes.importing.onnx_scores import BATCH
from layout_passes.importing.torch_ops import Tensor, TorchBuilder
from layout_passes.ir.builder import Int
from layout_passes.ir.tensors import elementwise, loop_index

Element: TypeAlias = Callable[[Int, Int, Int, Int], ir.Value]
"""Writes the ops that give the element at a sequence, a head, a token and a column."""


@dataclass(frozen=True)
class Tokens:
    """The new queries, keys or values: some columns of a batch x length x hidden size tensor."""

    source: Tensor
    first_column: int
    heads: int
    head_size: int

    def reader(self, torch: TorchBuilder) -> Element:
        source = torch.to_builtin(self.source)

        def element(sequence: Int, head: Int, token: Int, column: Int) -> ir.Value:
            place = sequence, token, head * self.head_size + column + self.first_column
            return torch.builder.value(ExtractOp, source, [each.value for each in place])

        return element

    def tabulate(self, torch: TorchBuilder, length: Int | int, element: Element) -> Tensor:
        """A batch x heads x `length` x head size tensor."""
        builder = torch.builder
        batch = self.source.shape[BATCH] or torch.extent(self.source, BATCH).value
        sizes = [batch, self.heads, length if isinstance(length, int) else length.value, self.head_size]
        op = elementwise(
            builder,
            (),
            sizes,
            self.source.dtype,
            lambda: element(*(loop_index(builder, i) for i in range(4))),
        )
        return torch.from_builtin(op.result, self.source.dtype)


@dataclass(frozen=True)
class Sequences:
    """Each tensor has an entry for each sequence."""

    lengths: Tensor
    """Of its past and new tokens together, without padding."""
    starts: Tensor
    """The position of its first new token. Zero where the lengths do not fit."""
    counts: Tensor
    """How many new tokens go into its cache. Negative where the lengths do not fit."""


def entry_reader(torch: TorchBuilder, integers: Tensor) -> Callable[..., Int]:
    """What reads an entry as an index, inside a kernel."""
    builder, source = torch.builder, torch.to_builtin(integers)
    return lambda *place: builder.integer(builder.value(ExtractOp, source, [each.value for each in place]))


def present(
    torch: TorchBuilder,
    past: Tensor | None,
    new: Element,
    dtype: str,
    sequences: Sequences,
) -> Element:
    """It branches, as a first prompt's past is empty and has no element that could be read in vain."""
    builder, old = torch.builder, past and torch.to_builtin(past)
    start_of, count_of = entry_reader(torch, sequences.starts), entry_reader(torch, sequences.counts)

    def element(sequence: Int, head: Int, position: Int, column: Int) -> ir.Value:
        token, count = position - start_of(sequence), count_of(sequence)
        fill = builder.select(count.compare("lt", 0), *(builder.constant(x, dtype) for x in (math.nan, 0)))
        is_new = builder.all_of([token.compare("ge", 0), token.compare("lt", count)])
        value = builder.branch(is_new, lambda: [new(sequence, head, token, column)], [fill]).result
        if old is None:
            return value
        place = [each.value for each in (sequence, head, position, column)]
        return builder.branch(
            token.compare("lt", 0), lambda: [builder.value(ExtractOp, old, place)], [value]
        ).result

    return element
