"""What a kernel computes, reduced to what matters for tiling it.

A workgroup owns a tile of `rows` and walks along `stream`. A product either sums over a head dimension and
gives a rows x stream tile (Q.K), or sums over the stream and gives rows x columns (P.V, or a matmul).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from layout_passes.dialect.hardware import bits_of

__all__ = [
    "COLUMNS",
    "ONE",
    "PRODUCT_DIMS",
    "ROWS",
    "STREAM",
    "Extent",
    "Packing",
    "Problem",
    "Product",
    "Role",
    "Tile",
    "coarse_name",
    "split_name",
]

ROWS, STREAM, COLUMNS = "rows", "stream", "columns"
ONE = "one"  # In place of the rows, for a tile that is the same in all of them.
PRODUCT_DIMS = 3  # A single product has rows, a stream and columns. Attention has a head too.

# What the cost model assumes of a size that is known only at run time.
_TYPICAL = 2048


def coarse_name(name: str, factor: int) -> str:
    """Of the dimension whose every step is `factor` of another's, as in `stream/8`."""
    if factor == 1:
        return name
    fine, earlier = split_name(name)
    return f"{fine}/{earlier * factor}"


def split_name(name: str) -> tuple[str, int]:
    """Undoes `coarse_name`."""
    fine, _, factor = name.partition("/")
    return fine, int(factor or 1)


@dataclass(frozen=True)
class Extent:
    """A size. `size` is None if it is dynamic; `divisor` and `largest` are then what the program promises."""

    size: int | None
    divisor: int = 1
    largest: int | None = None
    guess: int = _TYPICAL

    @cached_property
    def typical(self) -> int:
        return self.size if self.size is not None else min(self.guess, self.largest or self.guess)


@dataclass(frozen=True)
class Packing:
    """How a quantised operand comes out of what is stored, between shared memory and the matrix cores."""

    wide: Tile  # The operand itself.
    factors: tuple[int, int]  # Its elements for each stored one, along each dimension.
    work: int  # Instructions for each of them.


@dataclass(frozen=True)
class Tile:
    """An operand or result in global memory. `run` aligned elements are adjacent along `dims[minor]`."""

    dims: tuple[str, str]
    type: str
    minor: int = 1
    run: int = 1
    is_copy: bool = True  # False if it is computed from what is loaded.
    is_plane: bool = False  # Whether it is a copy with strides that are not negative, nor vary by batch.
    packing: Packing | None = None
    page: tuple[int, ...] | None = None  # If it is strided only within pages: their shape, 0 for no limit.

    def page_in(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The part of a tile of that shape that one lookup finds."""
        return self.page and tuple(map(math.gcd, self.page, shape))

    def lookup(self, shape: tuple[int, ...]) -> int:
        """The length of that part along the dimension that has pages, or 0."""
        return math.gcd(max(self.page), shape[self.page.index(max(self.page))]) if self.page else 0

    @cached_property
    def element_bytes(self) -> int:
        return bits_of(self.type) // 8

    @property
    def wide(self) -> Tile:
        return self.packing.wide if self.packing else self


@dataclass(frozen=True)
class Product:
    """One contraction: (rows, reduced) x (reduced, produced). `own` is None if other products feed it."""

    reduced: str
    produced: str
    own: Tile | None
    other: Tile
    accumulator: str = "f32"
    twin: int | None = None  # An earlier product whose `other` is the transpose of this one's.
    is_scaled: bool = False  # Whether both operands are MXFP4, and the matrix cores take them so.

    @cached_property
    def type(self) -> str:
        return self.other.wide.type

    def widened(self) -> Product:
        return replace(self, own=self.own and self.own.wide, other=self.other.wide, is_scaled=False)

    @cached_property
    def gives_scores(self) -> bool:
        return self.produced == STREAM


@dataclass(frozen=True)
class Role:
    """A tile that is loaded or stored, and the product that it belongs to.

    Product `n` multiplies `An`, which has the rows, by `Bn`. So Q, K and V are A1, B1 and B2. Results are
    `out1` and so on. An operand either `stays` the same along the stream, or `streams`.
    """

    name: str
    tile: Tile
    product: int
    side: int  # 0, 1 and 2 for A, B and the result.
    kind: Literal["stays", "streams", "result"]


@dataclass(frozen=True)
class Problem:
    """`products` are in running order. Attention has two, a matmul one, a backward pass three or four.

    A copy, an elementwise kernel or a norm has none, and is not for the planner to rank.
    """

    extents: tuple[tuple[str, Extent], ...]
    products: tuple[Product, ...]
    results: tuple[Tile, ...]
    batch: int = 1  # Independent copies of the problem.
    repeats: int = 1  # Passes over the stream, for reductions over more than one dimension.
    softmax: bool = False
    mask_bytes: int = 0  # Read from memory per score.
    density: float = 1.0  # The share of the scores that no band masks.
    batch_is_dynamic: bool = False  # `batch` is then a guess.
    is_dots: bool = False  # Whether it is a batch of dot products, written as a product with ones.
    score_inputs: tuple[Tile, ...] = ()  # What the scores load along the stream: masks, biases, statistics.
    result_work: int = 0  # The instructions between a matmul's sum and what it stores.
    result_input_bytes: int = 0  # What those load for each sum, such as a residual.
    is_swapped: bool = False  # Whether a matmul's rows are those of its second operand.
    has_score_function: bool = False  # Whether the scores pass through a tanh, a distance or the like.
    is_ragged: bool = False  # Whether each batch entry reads the length of its stream from memory.

    def extent(self, name: str) -> Extent:
        fine, factor = split_name(name)
        extent = dict(self.extents)[fine]
        return (
            extent
            if factor == 1
            else Extent(extent.size and -(-extent.size // factor), guess=-(-extent.typical // factor))
        )

    def widened(self) -> Problem:
        """With operands that are unpacked as they are loaded, which is how a plain kernel takes them."""
        return replace(self, products=tuple(product.widened() for product in self.products))

    @cached_property
    def is_chain(self) -> bool:
        """Whether one product feeds another, as in attention."""
        return any(product.gives_scores for product in self.products)

    @cached_property
    def heads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(p.reduced for p in self.products if p.gives_scores))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(p.produced for p in self.products if not p.gives_scores)) or (COLUMNS,)

    @cached_property
    def roles(self) -> tuple[Role, ...]:
        roles = []
        for index, product in enumerate(self.products):
            if product.own is not None:
                stays = product.gives_scores
                roles.append(Role(f"A{index + 1}", product.own, index, 0, "stays" if stays else "streams"))
            roles.append(Role(f"B{index + 1}", product.other, index, 1, "streams"))
        produced = [product.produced for product in self.products]
        for number, tile in enumerate(self.results, 1):
            roles.append(Role(f"out{number}", tile, produced.index(tile.dims[1]), 2, "result"))
        return tuple(roles)

    @cached_property
    def input_roles(self) -> tuple[Role, ...]:
        """`M1` and so on. They are read in the layout of the first product's result."""
        return tuple(Role(f"M{n}", tile, 0, 2, "streams") for n, tile in enumerate(self.score_inputs, 1))

    @cached_property
    def packed_operands(self) -> int:
        return sum(role.tile.packing is not None for role in self.roles)

    @cached_property
    def matmul_bytes(self) -> int:
        """Of its operands and results, each once. A convolution's window is taken to stay in the cache."""
        sizes = (
            math.prod(self.extent(name).typical for name in role.tile.dims) * role.tile.element_bytes
            for role in self.roles
        )
        return self.batch * sum(sizes)

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {'?' if e.size is None else e.size}" for name, e in self.extents)
        return f"batch {self.batch}, {sizes}, {self.products[0].type}"
