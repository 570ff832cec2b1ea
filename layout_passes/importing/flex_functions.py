"""Copies a FlexAttention `score_mod` or `mask_mod` into the region of an attention, where all is scalar.

The ops of `score + slopes.exp()[head] * (ids[batch][key] - 1)` go three ways:

    slopes.exp()                 is the same for every score, so it is computed once, before the attention
    ...[head], ids[batch][key]   each become one `tensor.extract` in the region; `ids[batch]` is never made
    +, * and -                   are copied into the region as they are
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects.tensor import ExtractOp

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.attention_op import Axis, Position, boxed, unboxed
from layout_passes.importing.size_checks import require
from layout_passes.importing.torch_ops import (
    CASTS,
    DTYPE_NUMBERS,
    LIST,
    NARROW,
    Tensor,
    TorchBuilder,
    constant_of,
    dtype_of,
    family_of,
    flat_operands,
    is_narrow,
    is_none,
    is_scalar_tensor,
    is_tensor,
    items_of,
    operator_name,
    torch_type,
)
from layout_passes.ir.builder import Int
from layout_passes.ir.rewriting import clone_ops
from layout_passes.ir.walking import defining_op, producers_in, terminator

POSITIONS = ("batch", "head", "query", "key")
_INDEX_TYPES = ("si32", "si64")  # A tensor of bytes or booleans is a mask to PyTorch, and no index.
_NARROW_NUMBERS = [DTYPE_NUMBERS[dtype] for dtype in NARROW]


@dataclass(frozen=True)
class _Lookup:
    """A tensor that is the same for every score, and for each axis its index, or None if none came yet."""

    table: ir.Value
    places: tuple[ir.Value | None, ...]

    @property
    def is_element(self) -> bool:
        return all(place is not None for place in self.places)

    def indexed(self, indices: dict[int, ir.Value]) -> _Lookup:
        """`indices` are by the axes that are still open."""
        open_axes = [axis for axis, place in enumerate(self.places) if place is None]
        given = {open_axes[axis]: index for axis, index in indices.items()}
        return _Lookup(self.table, tuple(given.get(axis, place) for axis, place in enumerate(self.places)))


class FlexFunction:
    """Making one inserts what goes before the attention. Raises Unsupported."""

    def __init__(
        self,
        torch: TorchBuilder,
        role: str,
        body: ir.Block,
        captures: Sequence[ir.Value],
        axes: Sequence[Axis],
    ) -> None:
        """`body` takes perhaps a score, then a position along each of the `axes`, then the `captures`."""
        self._torch, self._role = torch, role
        arguments, count = list(body.arguments), len(body.arguments) - len(captures)
        self._arguments, self._positions = arguments[:count], arguments[count - len(axes) : count]
        (self._result,) = terminator(body).operands
        self._lookups: dict[ir.Value, _Lookup] = {}
        self._inside: list[ir.Operation] = []
        fixed = self._sort(producers_in(body, [self._result]))
        given = dict(zip(arguments[count:], captures, strict=True))
        self._outside = clone_ops(producers_in(body, fixed), torch.builder.point, given)
        for lookup in self._lookups.values():
            self._check_size(lookup, axes)

    def _sort(self, ops: Sequence[ir.Operation]) -> list[ir.Value]:
        """Finds the lookups and the ops of the region. Returns the values that are computed before it."""
        varying, fixed = set(self._arguments), list[ir.Value]()
        for op in (op for op in ops if op.name != LIST):
            inputs = flat_operands(op)
            is_scalar = all(map(is_scalar_tensor, op.results)) and not any(map(_has_axes, inputs))
            if not is_scalar and varying.isdisjoint(inputs):
                fixed += op.results
                continue
            if not varying.isdisjoint(inputs):
                varying.update(op.results)
            if not is_scalar:
                self._lookups[op.results[0]] = self._lookup(op)
            self._inside.append(op)
        return fixed

    def _lookup(self, op: ir.Operation) -> _Lookup:
        """An op that varies and is not on scalars alone must be a step of one."""
        if not _indices_of(op):
            name = operator_name(op).removeprefix("torch.")
            raise Unsupported(
                f"its {self._role} applies {name} to more than one number for each score; index a captured "
                "tensor down to one element before computing with it"
            )
        return _lookup_of(op.results[0])

    def _check_size(self, lookup: _Lookup, axes: Sequence[Axis]) -> None:
        """A position is used as it is, so the tensor must be as long as its axis. Others are clamped."""
        torch, table = self._torch, Tensor.of(self._outside[lookup.table])
        for dim, place in enumerate(lookup.places if lookup.is_element else ()):
            number = self._position_number(place)
            least: int | None
            if number is None:
                message, least, needed = "that is empty", 1, torch.builder.integer(1)
            else:
                tensor, axis = axes[number]
                message = f"whose dimension {dim} is too short for the {POSITIONS[number]} index"
                least, needed = tensor.shape[axis], torch.extent(tensor, axis)
            message, size = f"its {self._role} reads a tensor {message}", table.shape[dim]
            if size is None or least is None:
                fits = torch.extent(table, dim).compare("ge", needed)
                require(torch.builder, fits, f"flex_attention: {message}")
            elif size < least:
                raise Unsupported(f"{message} ({size}, where {least} are needed)")

    def _position_number(self, index: ir.Value) -> int | None:
        while (op := defining_op(index)) and family_of(op) in CASTS and dtype_of(index) in _INDEX_TYPES:
            index = op.operands[0]
        return self._positions.index(index) if index in self._positions else None

    def applied(self, positions: Sequence[Position], *score: Tensor) -> Tensor:
        """Its result, in the region. It was traced with a score of the queries' type, but gets one in f32."""
        torch, values = self._torch, dict(self._outside)
        for old, new in zip(self._arguments, (*score, *positions), strict=True):
            values[old] = torch.converted(new, _wide(Tensor.of(old).dtype)).value
        for old in filter(is_scalar_tensor, self._outside):
            values[old] = self._element(self._outside[old], [])
        for op in self._inside:
            if (lookup := self._lookups.get(op.results[0])) is None:
                lists = [each.owner.operation for each in op.operands if items_of(each) != [each]]
                values = clone_ops([*lists, op], torch.builder.point, values)
            elif lookup.is_element:
                values[op.result] = self._looked_up(lookup, positions, values)
        scalar_ops = [op for op in self._inside if op.results[0] not in self._lookups]
        for result in _narrow_by_tracing(self._arguments, scalar_ops, {*self._outside, *self._lookups}):
            values[result].set_type(ir.Type.parse(torch_type((), "f32")))
        return Tensor.of(values[self._result])

    def _looked_up(
        self, lookup: _Lookup, positions: Sequence[Position], values: dict[ir.Value, ir.Value]
    ) -> ir.Value:
        torch, table, indices = self._torch, self._outside[lookup.table], []
        for dim, place in enumerate(lookup.places):
            if (number := self._position_number(place)) is not None:
                indices.append(positions[number].index)
                continue
            if is_tensor(place):
                index = torch.builder.integer(unboxed(torch, Tensor.of(values[place])))
            else:
                index = torch.builder.integer(torch.builder.pure("torch_c.to_i64", "i64", values[place]))
            size = torch.extent(Tensor.of(table), dim)
            from_start = index.unless(index.compare("lt", 0), index + size)
            indices.append(from_start.at_most(size - 1).at_least(0))
        return self._element(table, indices)

    def _element(self, table: ir.Value, indices: Sequence[Int]) -> ir.Value:
        torch, tensor = self._torch, Tensor.of(table)
        element = torch.builder.value(ExtractOp, torch.to_builtin(tensor), [each.value for each in indices])
        return boxed(torch, element, tensor.dtype).value


def _has_axes(value: ir.Value) -> bool:
    return is_tensor(value) and Tensor.of(value).rank > 0


def _indices_of(op: ir.Operation) -> dict[int, ir.Value]:
    """By axis, if the op only picks from its first operand, with single integers."""
    family, operands = family_of(op), list(op.operands)
    if family == "select" and (axis := constant_of(operands[1])) is not None:
        return {int(axis): operands[2]}
    if family not in ("index", "_unsafe_index", "embedding"):
        return {}
    indices = {axis: each for axis, each in enumerate(items_of(operands[1])) if not is_none(each)}
    are_single = all(is_scalar_tensor(each) and dtype_of(each) in _INDEX_TYPES for each in indices.values())
    return indices if are_single else {}


def _lookup_of(tensor: ir.Value) -> _Lookup:
    op = defining_op(tensor)
    if op is not None and (indices := _indices_of(op)):
        return _lookup_of(op.operands[0]).indexed(indices)
    return _Lookup(tensor, (None,) * Tensor.of(tensor).rank)


def _narrow_by_tracing(
    arguments: Sequence[ir.Value], ops: Sequence[ir.Operation], captured: set[ir.Value]
) -> Iterator[ir.Value]:
    """The 16-bit results of `ops`, but for those whose type comes from a cast or a tensor of the user's."""
    like_score, chosen = set(filter(is_narrow, arguments)), set(filter(is_narrow, captured))
    for op in ops:
        inputs = flat_operands(op)
        if family_of(op) == "type_as":
            inputs = inputs[1:]
        names_type = family_of(op) in CASTS and any(constant_of(each) in _NARROW_NUMBERS for each in inputs)
        for result in filter(is_narrow, op.results):
            if names_type or op.name == "torch.vtensor.literal":
                chosen.add(result)
            elif like_score.intersection(inputs):
                like_score.add(result)
                yield result
            elif chosen.intersection(inputs):
                chosen.add(result)
            else:  # Such as the tensor that the exporter makes of the number in `where(kept, score, -1e9)`.
                yield result


def _wide(dtype: str) -> str:
    return "f32" if dtype in NARROW else dtype
