"""Reads an address that is strided only within pages.

Key `k` of a cache with pages of 16 lies at `table[k / 16] * 16384 + k % 16 * 1024 + d`. That is
`1024 * k + d`, and a rest that changes only with `k / 16`. So a tile of 64 keys is four strided pages, and
takes four lookups. Rows that are gathered one by one are pages of 1, and nothing need be read from memory:
the queries of grouped heads, as rows, are pages of one token's heads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import Expr, constant
from layout_passes.formula.packing import coarseness, with_plain_quotients
from layout_passes.formula.polynomial import Polynomial, divisor_of, strides_of
from layout_passes.formula.ranges import range_of

__all__ = ["Address", "address_of"]


@dataclass(frozen=True)
class Address:
    """`offset` moves by `strides` along a tile's dimensions.

    With a `page`, it does so only within so many elements, from a multiple of that on. 0 stands for a
    dimension that has no pages.
    """

    offset: Expr
    strides: tuple[Expr, ...]
    page: tuple[int, ...] | None = None
    is_looked_up: bool = False  # Whether memory says where the pages are, so that they may be anywhere.

    def run(self, dims: Sequence[Expr], element: str) -> tuple[int, int]:
        """The dimension along which it is contiguous, and how many elements one access can take."""
        numbers = [stride.number for stride in self.strides]
        if 1 not in numbers:
            return len(dims) - 1, 1
        minor = len(numbers) - 1 - numbers[::-1].index(1)
        amounts = [
            self.offset - dims[minor],
            dims[minor].size,
            constant(self.page[minor] if self.page else 0),
        ]
        return minor, math.gcd(128 // bits_of(element), *map(divisor_of, amounts))


def address_of(access: Expr, dims: Sequence[Expr]) -> Address | None:
    """None if each element must be looked up."""
    if (strides := strides_of(access.args[0], dims)) is not None:
        return Address(access.args[0], tuple(strides))
    offset = Polynomial.of(with_plain_quotients(access.args[0]))
    strided = Polynomial(
        term for term in offset.terms.items() if strides_of(Polynomial([term]).expr(), dims) is not None
    )
    rest, strides = (offset - strided).expr(), strides_of(strided.expr(), dims)
    along = [each for each in dims if each in rest.dims]
    if len(along) > 1 or strides is None:
        return None
    if not along:  # The pages lie back to back.
        return Address(offset.expr(), tuple(strides))
    size = coarseness(rest, along[0])
    is_looked_up = any(node.op == "load" and along[0] in node.dims for node in rest.nodes())
    if is_looked_up:  # Only a page that the program reads whole is known to lie within its tensor.
        size = math.gcd(size, divisor_of(along[0].size))
    if size == 1:
        strides[dims.index(along[0])] = constant(0)
    if any(range_of(stride).low < 0 for stride in strides):
        return None
    page = tuple(size if each == along[0] else 0 for each in dims)
    return Address(offset.expr(), tuple(strides), page, is_looked_up)
