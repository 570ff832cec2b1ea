"""Follows a value to its anchor through the reshapes that packing and vectorization put in between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.dialect.digits import Digits, digits_of, merged, regroup, split
from layout_passes.dialect.to_layout import TO_LAYOUT, Anchor
from layout_passes.ir.names import RESHAPES
from layout_passes.ir.walking import defining_op, reassociation, shape

__all__ = ["FREE", "FROM_LOOP", "AnchorTracer", "Reach", "carried", "relayed_operands"]

# One entry per dimension. None is a broadcast dimension, which takes whatever its user wants.
Dims = tuple[Digits | None, ...]

_CASTS = frozenset(
    {"arith.extf", "arith.extsi", "arith.extui", "arith.truncf", "arith.trunci", "tensor.cast"}
)
_VECTOR_RESHAPES = frozenset({"vector.shape_cast", "vector.extract"})
_REASSOCIATIONS = frozenset(RESHAPES)
_TRANSPOSES = frozenset({"vector.transpose", "linalg.transpose"})
_PACKS = frozenset({"linalg.pack", "linalg.unpack"})
_RELAYS = (
    _CASTS | _VECTOR_RESHAPES | _REASSOCIATIONS | _TRANSPOSES | _PACKS | {"tensor.pad", "vector.broadcast"}
)
# Ops that produce any part of their result in any lane, at no cost.
_ANYWHERE = frozenset(
    {"arith.constant", "ub.poison", "vector.step", "vector.gather", "iree_vector_ext.transfer_gather"}
)
_MAX_DEPTH = 128


@dataclass(frozen=True)
class Reach:
    """An anchor, and its layout as it arrives at a value. `dims` is None if a reshape cuts through it."""

    anchor: ir.Operation | None
    dims: Dims | None


# A value that needs no anchor, and one that brings its layout out of a loop. Tell them apart with `is`.
FREE = Reach(None, None)
FROM_LOOP = Reach(None, None)


class AnchorTracer:
    """Finds anchors within one function, visiting each value once."""

    def __init__(self) -> None:
        self._sources: dict[tuple[ir.Value, bool], Reach | None] = {}
        self._sinks: dict[ir.Value, list[Reach] | None] = {}

    def source(self, value: ir.Value, fused: bool = False, depth: int = 0) -> Reach | None:
        """The anchor that gives `value` its layout.

        With `fused`, arithmetic may lie in between, as it does once the body of a linalg op is vectorized.
        """
        if (value, fused) not in self._sources:
            self._sources[value, fused] = (
                self._find_source(value, fused, depth) if depth < _MAX_DEPTH else None
            )
        return self._sources[value, fused]

    def sinks(self, value: ir.Value, depth: int = 0) -> list[Reach] | None:
        """The anchors that `value` flows into, or None if some use of it gets by without one."""
        if value not in self._sinks:
            found = self._find_sinks(value, depth)
            self._sinks[value] = None if found is None else list(dict.fromkeys(found))
        return self._sinks[value]

    def _find_sinks(self, value: ir.Value, depth: int) -> list[Reach] | None:
        found = []
        for use in value.uses:
            user = use.owner.operation
            if user.name == TO_LAYOUT:
                found.append(_at_anchor(user))
            elif user.name == "vector.yield" and user.parent.name == "vector.mask":
                if (masked := self.sinks(user.parent.results[use.operand_number], depth + 1)) is None:
                    return None
                found += masked
            elif user.name != "tensor.dim":
                relayed = depth < _MAX_DEPTH and value in relayed_operands(user)
                onward = self.sinks(user.result, depth + 1) if relayed else None
                if onward is None:
                    return None
                found += (carried(reach, user, value, forward=False) for reach in onward)
        return found

    def _find_source(self, value: ir.Value, fused: bool, depth: int) -> Reach | None:
        op = defining_op(value)
        if fused and (not shape(value) or (op is not None and op.name in _ANYWHERE)):
            return _at_anchor(op) if op is not None and op.name == TO_LAYOUT else FREE
        if op is None:
            return None
        if op.name == TO_LAYOUT:
            return _at_anchor(op)
        if fused and op.name == "scf.for":
            return FROM_LOOP
        operands = relayed_operands(op)
        if fused and op.name.startswith(("arith.", "math.")):
            operands = list(op.operands)
        reaches = [self.source(operand, fused, depth + 1) for operand in operands]
        for operand, reach in zip(operands, reaches, strict=True):
            if reach is not None and reach is not FREE:
                return carried(reach, op, operand, forward=True)
        return FREE if reaches and None not in reaches else None


def _at_anchor(op: ir.Operation) -> Reach:
    try:
        return Reach(op, digits_of(Anchor.from_op(op).layout))
    except ValueError:
        return FREE  # The guard reports such an anchor itself, once.


def relayed_operands(op: ir.Operation) -> list[ir.Value]:
    """The operands whose elements `op` only moves, converts or masks."""
    if op.name == "arith.select":
        return [op.operands[1], op.operands[2]]
    return [op.operands[0]] if op.name in _RELAYS and len(op.results) == 1 else []


def carried(reach: Reach, op: ir.Operation, operand: ir.Value, forward: bool) -> Reach:
    """Carries a layout from `operand` to the result of `op`, or back."""
    if reach.dims is None:
        return reach
    dims: Dims | None = reach.dims
    to_shape = shape(op.results[0] if forward else operand)
    if op.name in _TRANSPOSES:
        order = list(op.attributes["permutation"])
        dims = _permuted(reach.dims, order if forward else _inverse(order))
    elif op.name == "vector.broadcast":
        dims = _broadcast(reach.dims, shape(operand), shape(op.results[0]), forward)
    elif op.name in _VECTOR_RESHAPES | _REASSOCIATIONS | _PACKS:
        known = [digits for digits in reach.dims if digits is not None]
        if len(known) < len(reach.dims):
            dims = (None,) * len(to_shape)
        elif op.name in _VECTOR_RESHAPES:
            dims = regroup(known, to_shape)
        elif op.name in _REASSOCIATIONS:
            dims = _reassociated(known, op, to_shape)
        elif (op.name == "linalg.pack") == forward:
            dims = _packed(known, op)
        else:
            dims = _unpacked(known, op)
    return Reach(reach.anchor, dims)


def _permuted(dims: Sequence[Digits | None], order: Sequence[int]) -> Dims:
    return tuple(dims[index] for index in order)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(index) for index in range(len(order))]


def _broadcast(dims: Dims, small: Sequence[int | None], large: Sequence[int | None], forward: bool) -> Dims:
    added = len(large) - len(small)
    kept = zip(dims if forward else dims[added:], small, large[added:], strict=True)
    tail = tuple(digits if before == after else None for digits, before, after in kept)
    return (*(() if size == 1 else None for size in large[:added]), *tail) if forward else tail


def _reassociated(dims: Sequence[Digits], op: ir.Operation, to_shape: Sequence[int | None]) -> Dims | None:
    groups = reassociation(op)
    if not groups:
        return ((),) * len(to_shape)
    if len(to_shape) == len(groups):
        return tuple(merged(digit for index in group for digit in dims[index]) for group in groups)
    result: list[Digits] = []
    for digits, group in zip(dims, groups, strict=True):
        sizes = [to_shape[index] for index in group]
        # A unit dimension in front takes no part of an overhang.
        units = next((at for at, size in enumerate(sizes) if size != 1), len(sizes) - 1)
        pieces = regroup([digits], sizes[units:])
        if pieces is None:
            return None
        result += [*[()] * units, *pieces]
    return tuple(result)


def _outer_order(op: ir.Operation, rank: int) -> list[int]:
    order = list(op.attributes["outer_dims_perm"]) if "outer_dims_perm" in op.attributes else []
    return order or list(range(rank))


def _packed(dims: Sequence[Digits], op: ir.Operation) -> Dims | None:
    outer, inner = list(dims), []
    for dim, size in zip(op.attributes["inner_dims_pos"], op.attributes["static_inner_tiles"], strict=True):
        halves = split(outer[dim], size) if size > 0 else None
        if halves is None:
            return None
        outer[dim] = halves[0]
        inner.append(halves[1])
    return (*_permuted(outer, _outer_order(op, len(outer))), *inner)


def _unpacked(dims: Sequence[Digits], op: ir.Operation) -> Dims:
    positions = list(op.attributes["inner_dims_pos"])
    rank = len(dims) - len(positions)
    outer = [dims[index] for index in _inverse(_outer_order(op, rank))]
    for dim, inner in zip(positions, dims[rank:], strict=True):
        outer[dim] = merged((*outer[dim], *inner))
    return tuple(outer)
