"""One product of a kernel: its formulas, and the tiles of its operands as the planner sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layout_passes.dialect.hardware import Hardware, bits_of
from layout_passes.formula.expr import (
    WEIGHTS,
    Expr,
)
from layout_passes.formula.packing import (
    Packed,
    coarse,
    coarsened,
    packed_of,
)
from layout_passes.formula.paging import address_of
from layout_passes.formula.ranges import range_of
from layout_passes.planning.limits import LONGEST_PLANE
from layout_passes.planning.problem import (
    ROWS,
    STREAM,
    Packing,
    Product,
    Tile,
    coarse_name,
)


@dataclass(frozen=True)
class Term:
    """The formulas behind one `Product`: `node` is the sum of `own * other`."""

    node: Expr
    own: Expr
    other: Expr
    product: Product
    packed: tuple[Packed | None, Packed | None] = (None, None)  # `own` and `other`, if they travel so.


def run_of(load: Expr, dims: Sequence[Expr]) -> tuple[int, int]:
    """The dimension along which a load is contiguous, and how many elements it can take at once."""
    address = address_of(load, dims)
    return address.run(dims, load.type) if address else (len(dims) - 1, 1)


def term_of(
    node: Expr, own: Expr, other: Expr, reduced: str, produced: str, dims: dict[str, Expr], hardware: Hardware
) -> Term:
    if other.type.startswith("f8") and not any(i.lhs_type == other.type for i in hardware.intrinsics):
        other = other.to("f16")
    chained = own.has_reduction
    own = own if own.op == WEIGHTS else own.to(other.type)
    own_tile = None if chained else tile_of(own, (ROWS, reduced), dims)
    other_tile = tile_of(other, (reduced, produced), dims)
    return Term(node, own, other, Product(reduced, produced, own_tile, other_tile, node.type))


def with_packing(term: Term, dims: dict[str, Expr], hardware: Hardware) -> Term:
    """A wgmma takes its rhs from shared memory as it is, so there only the lhs can travel packed."""

    def packed(formula: Expr, wide: Tile) -> tuple[Packed | None, Tile]:
        plane = [dims[name] for name in wide.dims]
        if (found := packed_of(formula, plane, dims[STREAM])) is None:
            return None, wide
        first, second = map(coarse_name, wide.dims, found.factors)
        stored = dict(zip((first, second), map(coarse, plane, found.factors), strict=True))
        tile = tile_of(coarsened(found.load, plane, found.factors), (first, second), stored)
        return found, replace(tile, packing=Packing(wide, found.factors, _unpacking_work(found)))

    product = term.product
    if product.own is None or not any(each.lhs_type == product.type for each in hardware.intrinsics):
        return term
    own, own_tile = packed(term.own, product.own)
    other, other_tile = (
        (None, product.other) if hardware.async_flops_per_cycle else packed(term.other, product.other)
    )
    planes = ([dims[name] for name in tile.dims] for tile in (product.own, product.other))
    are_mx = all(
        each and each.mx_scales(plane, dims[STREAM]) for each, plane in zip((own, other), planes, strict=True)
    )
    product = replace(
        product, own=own_tile, other=other_tile, is_scaled=are_mx and bool(hardware.scaled_intrinsics)
    )
    return replace(term, product=product, packed=(own, other))


def _unpacking_work(packed: Packed) -> int:
    """Instructions for each element, if two go through most of them at once."""
    nodes = packed.formula.nodes(lambda node: node.op == "load" or node.type == "index")
    return (
        1
        + sum(node.op != "load" and node.type != "index" and packed.load in node.nodes() for node in nodes)
        // 2
    )


def tile_of(formula: Expr, names: tuple[str, str], dims: dict[str, Expr]) -> Tile:
    plane = [dims[name] for name in names]
    loads = [node for node in formula.nodes() if node.op == "load" and node.dims.issuperset(plane)]
    minor, run = run_of(loads[0], plane) if loads else (1, 1)
    address = address_of(loads[0], plane) if loads else None
    strides = address.strides if address and formula in loads else None
    is_forward = strides is not None and all(range_of(stride).low >= 0 for stride in strides)
    is_plane = is_forward and all(map(_is_fixed, (*(strides or ()), *(each.size for each in plane))))
    run = min(run, 128 // bits_of(formula.type))
    return Tile(
        names, formula.type, minor, run, strides is not None, is_plane, page=address.page if address else None
    )


def _is_fixed(amount: Expr) -> bool:
    """Whether a tensor map can hold it for a whole launch. The host checks the size of what is dynamic."""
    is_visible = not any(node.op in ("dim", "load") for node in amount.nodes())
    return is_visible and range_of(amount).low <= LONGEST_PLANE
