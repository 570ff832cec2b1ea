"""GroupQueryAttention's cache, in which each sequence's new tokens follow its own past ones.

With seqlens_k = [4, 1], one new token `n` for each sequence and room for six:

    past     a b c d . .      present  a b c d n 0      length 5, start 4
             e . . . . .               e n 0 0 0 0      length 2, start 1

The lengths are read on the device, which cannot stop the program. So a sequence whose lengths do not fit its
tensors reads none of them, and its whole cache is NaN.
"""

from __future__ import annotations

import math

from iree.compiler import ir

from layout_passes.importing.onnx_scores import LENGTH
from layout_passes.importing.onnx_step import Element, Step, index_reader, reader
from layout_passes.importing.torch_ops import Tensor, parse_tensor_type
from layout_passes.ir.builder import Int
from layout_passes.ir.walking import users


class Cache:
    """Where a step's tokens go. Its tensors have an entry for each sequence."""

    def __init__(self, step: Step) -> None:
        self._step, torch = step, step.torch
        self.room = _room(step)
        self.lengths = torch.elementwise("add.Scalar", torch.converted(step.last_keys, "si64"), 1, 1)
        """Of the past and the new tokens together, without padding."""
        self._table = self._starts_and_counts()
        self.starts = torch.aten("select.int", self._table.shape[1:], self._table, 0, 0)
        """The position of the first new token."""
        self._read = index_reader(torch, self._table)

    def start_of(self, sequence: Int) -> Int:
        """An entry of `starts`, inside a kernel."""
        return self._read(self._step.torch.builder.integer(0), sequence)

    def present(self, past: Tensor | None, new: Element) -> Tensor:
        """Its reads are in branches, as a first prompt's past has no element that could be read in vain."""
        step, builder = self._step, self._step.torch.builder
        old = reader(step.torch, past) if past else None

        def element(sequence: Int, head: Int, position: Int, column: Int) -> ir.Value:
            token, count = position - self.start_of(sequence), self._read(builder.integer(1), sequence)
            nan, zero = (builder.constant(each, step.source.dtype) for each in (math.nan, 0))
            fill = builder.select(count.compare("lt", 0), nan, zero)
            is_new = builder.all_of([token.compare("ge", 0), token.compare("lt", count)])
            value = builder.branch(is_new, lambda: [new(sequence, head, token, column)], [fill]).result
            if old is None:
                return value
            is_old = token.compare("lt", 0)
            return builder.branch(is_old, lambda: [old(sequence, head, position, column)], [value]).result

        return step.by_head(step.key, self.room, element)

    def _starts_and_counts(self) -> Tensor:
        """A row of starts, and one of how many tokens go into the cache. They are 0 and -1 for a misfit."""
        step, torch, builder = self._step, self._step.torch, self._step.torch.builder
        last_key = index_reader(torch, step.last_keys)
        given_count = index_reader(torch, step.counts) if step.counts else None
        longest = [self.room, *([step.size(step.bias, 3)] if step.bias else ())]

        def entry(row: Int, sequence: Int) -> ir.Value:
            length = last_key(sequence) + 1
            if given_count:
                count = given_count(sequence)
                start = length - count
            else:  # A first prompt is padded on the right, and its padding goes into the cache too.
                count = builder.integer(step.rows)
                start = (length - count).at_least(0).unless(step.is_first_prompt(), 0)
            limits = [(start, step.past), (count, step.rows), *((length, most) for most in longest)]
            fits = builder.all_of(
                [test for each, most in limits for test in (each.compare("ge", 0), each.compare("le", most))]
            )
            start, count = builder.integer(0).unless(fits, start), builder.integer(-1).unless(fits, count)
            return builder.integer(count.unless(row.compare("eq", 0), start), "i32").value

        return torch.tabulate([2, step.batch], "si32", entry)


def _room(step: Step) -> Int | int:
    """The length of the present cache: that of the past one, or total_sequence_length if that is more.

    To read the total can make the host wait. So a static type comes first, and a cache that only the
    attention reads just gets enough room.
    """
    presents, builder = list(step.node.op.results)[1:3], step.torch.builder
    for shape, _ in (parse_tensor_type(each.type) for each in presents):
        if shape and len(shape) == 4 and (declared := shape[LENGTH]):
            return declared
    if step.past_key is None:
        return step.rows
    if users(*presents):
        return step.read_total().at_least(step.past)
    if isinstance(step.past, int) and isinstance(step.rows, int):
        return step.past + step.rows
    return builder.integer(step.past) + step.rows
