"""GroupQueryAttention's rotary embedding, which turns pairs of columns by an angle for each position.

With a head size of 6 and tables 2 wide, columns 4 and 5 stay as they are, and the pairs are:

    in halves      (0, 2) and (1, 3)
    interleaved    (0, 1) and (2, 3)

Pair `i` of a token at position `p` goes from (x, y) to (x * cos - y * sin, y * cos + x * sin), with the
tables' entries at [p, i].
"""

from __future__ import annotations

import math
from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.onnx_cache import Cache
from layout_passes.importing.onnx_node import Remediable
from layout_passes.importing.onnx_step import TOKENS, Element, Input, Step, Tokens, index_reader, reader
from layout_passes.importing.size_checks import require, require_same_size
from layout_passes.importing.torch_ops import NARROW, Tensor
from layout_passes.ir.builder import Builder, Int


class Rotary:
    def __init__(self, step: Step, cache: Cache) -> None:
        """Raises Unsupported."""
        self._torch, node = step.torch, step.node
        cos, sin = node.input_pair(Input.COS_CACHE, "cos_cache and sin_cache")
        if cos is None or sin is None:
            raise Remediable("it has do_rotary and no tables", "give it a cos_cache and a sin_cache")
        self._pairs, self._rows = _pairs(step, cos, sin), step.torch.extent(cos, 0)
        require(step.torch.builder, self._rows.compare("gt", 0), "attention: its cos_cache is empty")
        self._tables = [reader(step.torch, each) for each in (cos, sin)]
        self._position_of = _position_reader(step, cache)
        self._is_interleaved = node.number("rotary_interleaved", 0, (0, 1))

    def reader(self, tokens: Tokens) -> Element:
        """It computes in f32. A token whose position is outside the tables is NaN."""
        builder, dtype, pairs = self._torch.builder, tokens.source.dtype, self._pairs
        plain = tokens.reader(self._torch)
        apart = 1 if self._is_interleaved else pairs

        def element(sequence: Int, head: Int, token: Int, column: Int) -> ir.Value:
            position, turned = self._position_of(sequence, token), column.at_most(2 * pairs - 1)
            row = position.at_least(0).at_most(self._rows - 1)
            pair = turned // 2 if self._is_interleaved else turned % pairs
            is_second = (turned // apart % 2).compare("eq", 1)
            partner = (turned + apart).unless(is_second, turned - apart)
            own, other = (plain(sequence, head, token, each) for each in (column, partner))
            cos, sin = (read(row, pair) for read in self._tables)
            along, across = _product(builder, own, cos), _product(builder, other, sin)
            across = builder.select(is_second, across, builder.value(arith.NegFOp, across))
            result = builder.value(arith.AddFOp, along, across)
            if dtype in NARROW:
                result = builder.value(arith.TruncFOp, own.type, result)
            result = builder.select(row.compare("eq", position), result, builder.constant(math.nan, dtype))
            return builder.select(column.compare("lt", 2 * pairs), result, own)

        return element


def _pairs(step: Step, cos: Tensor, sin: Tensor) -> int:
    most, dtype = step.query.head_size // 2, step.source.dtype
    for table in (cos, sin):
        pairs = table.shape[1] if table.rank == 2 and table.dtype == dtype else None
        if not pairs or pairs > most:
            raise Unsupported(f"a rotary table is a {table.value.type}, and not rows of 1 to {most} {dtype}")
    for dim in range(2):
        require_same_size(step.torch, (cos, dim), (sin, dim), "its cos_cache and sin_cache differ in size")
    return cos.shape[1] or 0


def _position_reader(step: Step, cache: Cache) -> Callable[[Int, Int], Int]:
    """From a sequence and a new token. In a first prompt, all count on from the very first position_id."""
    given = step.node.input(Input.POSITION_IDS)
    if given is None:
        return lambda sequence, token: cache.start_of(sequence) + token
    if given.rank != 2 or given.dtype != "si64":
        raise Unsupported(f"its position_ids are a {given.value.type}, and not int64 of rank 2")
    step.require_batch(given, "position_ids")
    message = "its position_ids and its queries differ in length"
    require_same_size(step.torch, (given, TOKENS), (step.source, TOKENS), message)
    read = index_reader(step.torch, given)
    return lambda sequence, token: read(sequence, token).unless(step.is_first_prompt(), read() + token)


def _product(builder: Builder, *factors: ir.Value) -> ir.Value:
    wide = (
        builder.value(arith.ExtFOp, builder.type("f32"), each) if str(each.type) in NARROW else each
        for each in factors
    )
    return builder.value(arith.MulFOp, *wide)
