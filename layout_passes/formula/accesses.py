"""Refuses a kernel whose loads and stores one grid of tiles cannot make."""

from __future__ import annotations

from typing import TYPE_CHECKING

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import (
    ALWAYS,
    Expr,
    Unsupported,
    constant,
)
from layout_passes.formula.paging import address_of
from layout_passes.formula.polynomial import largest_of
from layout_passes.planning.limits import LARGEST_HEAD, TILE_REACH

if TYPE_CHECKING:
    from layout_passes.formula.structure import Structure


def check_accesses(structure: Structure) -> None:
    """Raises Unsupported."""
    _check_results(structure)
    _check_reach(structure)


def _check_results(structure: Structure) -> None:
    """One grid of workgroups must write every element of every result, and read none that another wrote."""
    dims, stores = structure.dims, structure.stores
    for term in structure.terms:
        unspanned = (dims[name] for name in dims if name not in (term.product.reduced, term.product.produced))
        if not term.other.dims.isdisjoint(unspanned):
            raise Unsupported("one of its products varies along the columns of another")
    for store in stores:
        address = address_of(store.target, [dims[name] for name in structure.stored_dims(store)])
        may_scatter = structure.problem.is_chain and store.kept != ALWAYS
        if address is None or (not may_scatter and (address.page or store.kept != ALWAYS)):
            raise Unsupported("it scatters a result")
    if structure.is_in_place:
        targets = {store.target for store in stores}
        written = {target.detail for target in targets}
        strays = [load for load in structure.loads() if load.detail in written and load not in targets]
        if strays or len({frozenset(store.dims) for store in stores}) > 1:
            raise Unsupported("it overwrites what other workgroups read")


def strided_part(load: Expr, along: Expr, tile: int) -> tuple[Expr, int]:
    """A load's stride, and the most elements of a tile that it holds for. A gather's is 0."""
    if (address := address_of(load, [along])) is None:
        return constant(0), tile
    return address.strides[0], min(tile, address.page[0]) if address.page else tile


def _check_reach(structure: Structure) -> None:
    """Refuses static strides that are too large for the largest tile. The host checks the others."""
    for load in structure.loads():
        reach = 1
        for each in structure.dims.values():
            stride, count = strided_part(load, each, LARGEST_HEAD)
            reach += (min(largest_of(each.size) or count, count) - 1) * abs(stride.number or 0)
        if reach * bits_of(load.type) // 8 > TILE_REACH:
            raise Unsupported("the rows of one tile would lie more than 2 GiB apart")
