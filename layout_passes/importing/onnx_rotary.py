"""GroupQueryAttention's rotary embedding, which turns pairs of columns by an angle for each position.

With a head size of 6 and tables 2 wide, columns 4 and 5 stay as they are, and the pairs are:

    in halves      (0, 2) and (1, 3)
    interleaved    (0, 1) and (2, 3)

Pair `i` of a token at position `p` goes from (x, y) to (x * cos - y * sin, y * cos + x * sin), with the
tables' entries at [p, i].
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects.tensor import ExtractOp

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.onnx_cache import Element, Tokens, entry_reader
from layout_passes.importing.size_checks import require, require_same_size
from layout_passes.importing.torch_ops import NARROW, Tensor, TorchBuilder
from layout_passes.ir.builder import Builder, Int


@dataclass(frozen=True)
class Rotary:
    cos: Tensor
    sin: Tensor
    positions: Tensor
    """Of each new token of each sequence."""
    is_interleaved: bool

    def reader(self, torch: TorchBuilder, tokens: Tokens) -> Element:
        """It computes in f32. A token whose position is outside the tables is NaN."""
        builder, dtype, pairs = torch.builder, tokens.source.dtype, self._pairs(torch, tokens)
        plain, position_of = tokens.reader(torch), entry_reader(torch, self.positions)
        tables, rows = [torch.to_builtin(each) for each in (self.cos, self.sin)], torch.extent(self.cos, 0)
        require(builder, rows.compare("gt", 0), "attention: its cos_cache is empty")
        apart = 1 if self.is_interleaved else pairs

        def element(sequence: Int, head: Int, token: Int, column: Int) -> ir.Value:
            position, turned = position_of(sequence, token), column.at_most(2 * pairs - 1)
            row = position.at_least(0).at_most(rows - 1)
            pair = turned // 2 if self.is_interleaved else turned % pairs
            is_second = (turned // apart % 2).compare("eq", 1)
            partner = (turned + apart).unless(is_second, turned - apart)
            own, other = (plain(sequence, head, token, each) for each in (column, partner))
            cos, sin = (builder.value(ExtractOp, each, [row.value, pair.value]) for each in tables)
            along, across = _product(builder, own, cos), _product(builder, other, sin)
            across = builder.select(is_second, across, builder.value(arith.NegFOp, across))
            result = builder.value(arith.AddFOp, along, across)
            if dtype in NARROW:
                result = builder.value(arith.TruncFOp, own.type, result)
            result = builder.select(row.compare("eq", position), result, builder.constant(math.nan, dtype))
            return builder.select(column.compare("lt", 2 * pairs), result, own)

        return element

    def _pairs(self, torch: TorchBuilder, tokens: Tokens) -> int:
        for table in (self.cos, self.sin):
            pairs = table.shape[1] if table.rank == 2 and table.dtype == tokens.source.dtype else None
            if not pairs or 2 * pairs > tokens.head_size:
                raise Unsupported(
                    f"a rotary table is a {table.value.type}, and not rows of at most "
                    f"{tokens.head_size // 2} {tokens.source.dtype}"
                )
        for dim in range(2):
            require_same_size(torch, (self.cos, dim), (self.sin, dim), "its cos_cache and sin_cache differ")
        return self.cos.shape[1] or 0


def _product(builder: Builder, *factors: ir.Value) -> ir.Value:
    wide = (
        builder.value(arith.ExtFOp, builder.type("f32"), each) if str(each.type) in NARROW else each
        for each in factors
    )
    return builder.value(arith.MulFOp, *wide)
