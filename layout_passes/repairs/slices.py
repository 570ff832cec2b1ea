"""Rewrites the slices that IREE's own kernels get wrong, as indices into the whole binding.

For `cache[:, 1][table[p], c]` on a cache of 8 x 2 x 64, IREE computes `64 * row + c`, although rows are 128
apart. And where it reads a vector out of `x[::2]`, it takes neighbours. `cache[table[p], 1, c]` and
`x[2 * i]` are the same programs, and come out right.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.builder import Builder, defining_op, segments
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.emit import emit
from layout_passes.formula.expr import Expr, Unsupported, dim
from layout_passes.formula.trace import (
    DISPATCH_LOAD,
    DISPATCH_STORE,
    GATHER,
    Indices,
    Tracer,
    tensor_of_binding,
)
from layout_passes.graph.dispatches import tabulate
from layout_passes.loop_nest import LoopNest
from layout_passes.tiling.tile_ops import body_of, erase_unused, mixed_entries, producers_in, users

__all__ = ["MendSlices", "strided_slices"]

_VIEWS = ("tensor.extract_slice", "tensor.expand_shape", "tensor.collapse_shape", "tensor.cast")
_SLICES = (DISPATCH_LOAD, "tensor.extract_slice")


@dataclass(frozen=True)
class MendSlices(FunctionPass):
    """Make a kernel index the whole binding for a slice with strides, and for a gather from any slice."""

    name = "mend-slices"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        try:
            for extract in _gathers_from_slices(function):
                with extract.location:
                    _read_whole(extract)
            views = [op for op in walk(function) if _can_be_indexed(_views_behind(op))]
            for view in views:
                with view.location:
                    _read_by_index(view)
            erase_unused(producers_in(body_of(function), [view.result for view in views]))
            for store in [op for op in strided_slices(function) if op.name == DISPATCH_STORE]:
                with store.location:
                    _write_by_index(store)
        except Unsupported as reason:
            yield Diagnostic.at(
                function.location,
                f"IREE would get a slice in this kernel wrong, and it cannot be rewritten, because {reason}; "
                "index the whole tensor",
            )

    def mistakes_of_iree(self, function: ir.Operation) -> Iterator[tuple[ir.Operation, str]]:
        for op in strided_slices(function):
            yield op, "IREE alone can take the wrong elements for a slice with strides"
        for extract in _gathers_from_slices(function):
            yield extract, "IREE alone can take the wrong elements for a gather from a slice"


def strided_slices(function: ir.Operation) -> list[ir.Operation]:
    return [op for op in walk(function) if _is_strided(op)]


def _is_strided(op: ir.Operation) -> bool:
    if op.name not in (*_SLICES, DISPATCH_STORE):
        return False
    pairs = zip(mixed_entries(op, "sizes"), mixed_entries(op, "strides"), strict=True)
    return any(size != 1 and stride != 1 for size, stride in pairs)


def _views_behind(op: ir.Operation | None) -> list[ir.Operation]:
    """The views that lead to `op`, from the first on. That is a load, if they come from a binding."""
    views: list[ir.Operation] = []
    while op is not None and op.name in _VIEWS:
        views.insert(0, op)
        op = defining_op(op.operands[0])
    return [op, *views] if op is not None and op.name == DISPATCH_LOAD else views


def _can_be_indexed(views: list[ir.Operation]) -> bool:
    """Whether these views have strides, and start at a binding or at an elementwise op."""
    if not any(map(_is_strided, views)):
        return False
    source = defining_op(views[0].operands[0])
    nest = LoopNest.of(source) if source is not None else None
    return views[0].name == DISPATCH_LOAD or (nest is not None and not nest.reductions)


def _read_by_index(view: ir.Operation) -> None:
    """Gives a gather from the whole binding to those that read all of the view."""

    def reads_whole(use: ir.OpOperand) -> bool:
        name = use.owner.operation.name
        is_gathered_from = name in ("tensor.extract", GATHER) and use.operand_number == 0
        return not (is_gathered_from or name in (*_VIEWS, "tensor.dim"))

    if uses := [(use.owner, use.operand_number) for use in view.result.uses if reads_whole(use)]:
        tracer = _WholeTracer()
        dims = [dim(f"axis{axis}", size) for axis, size in enumerate(tracer.shape(view.result))]
        gathered = tabulate(Builder.after(view), tracer.element(view.result, tuple(dims)), dims)
        for user, position in uses:
            user.operands[position] = gathered


def _gathers_from_slices(function: ir.Operation) -> Iterator[ir.Operation]:
    for extract in walk(function):
        is_gather = (
            extract.name == "tensor.extract" and extract.parent != function and len(extract.operands) > 1
        )
        if is_gather and any(map(_has_gaps, _views_behind(_before_cast(extract.operands[0])))):
            yield extract


def _before_cast(tensor: ir.Value) -> ir.Operation | None:
    """The op that makes a tensor. Booleans are loaded as bytes, and then truncated."""
    op = defining_op(tensor)
    return defining_op(op.operands[0]) if op is not None and op.name == "arith.trunci" else op


def _has_gaps(view: ir.Operation) -> bool:
    """Whether it may skip elements. A run of whole rows does not."""
    if view.name not in _SLICES:
        return False
    if view.name == DISPATCH_LOAD:
        marker, dynamic = ir.ShapedType.get_dynamic_size(), iter(segments(view)[1])
        whole = [
            next(dynamic) if size == marker else size for size in tensor_of_binding(view.operands[0]).shape
        ]
    else:
        whole = view.operands[0].type.shape
    sizes, strides = mixed_entries(view, "sizes"), mixed_entries(view, "strides")
    return any(stride != 1 for stride in strides) or sizes[1:] != whole[1:]


class _WholeTracer(Tracer):
    """Reads whole each binding that it comes to. It leaves index arithmetic as the program wrote it."""

    def __init__(self) -> None:
        super().__init__()
        self._wholes: dict[ir.Value, ir.Value] = {}

    def scalar(self, value: ir.Value) -> Expr:
        return self.outside_scalar(value)

    def outside_element(self, value: ir.Value, indices: Indices) -> Expr:
        loads = [op for op in users(value) if op.name == DISPATCH_LOAD]
        if loads and value not in self._wholes:
            first = next(view.operation for view in loads[0].block if view.operation in loads)
            self._wholes[value] = _on_whole(Builder.before(first), first).result
        whole = self._wholes.get(value, value)
        return Expr("extract", str(whole.type.element_type), indices, self.source(whole))


def _on_whole(builder: Builder, access: ir.Operation, stored: ir.Value | None = None) -> ir.Operation:
    """Loads all of the binding that `access` loads or stores a slice of, or stores `stored` as all of it."""
    *_, (binding,), dynamic = segments(access)[:-3]
    tensor = tensor_of_binding(binding)
    entries = {"offsets": [0] * tensor.rank, "sizes": tensor.shape, "strides": [1] * tensor.rank}
    statics = {f"static_{name}": ir.DenseI64ArrayAttr.get(each) for name, each in entries.items()}
    groups = [[binding], dynamic, [], dynamic, []]
    if stored is None:
        return builder.grouped(DISPATCH_LOAD, [tensor], groups, statics)
    return builder.grouped(DISPATCH_STORE, [], [[stored], *groups], statics)


def _read_whole(extract: ir.Operation) -> None:
    source, tracer = extract.operands[0], _WholeTracer()
    element = tracer.element(source, tuple(map(tracer.scalar, list(extract.operands)[1:])))
    extract.result.replace_all_uses_with(emit(Builder.before(extract), element, lambda _: None))
    erase_unused([*producers_in(source.owner.operation.block, [source]), extract])


def _write_by_index(store: ir.Operation) -> None:
    builder, value = Builder.before(store), store.operands[0]
    whole = _on_whole(builder, store).result
    scatter = builder.op("iree_linalg_ext.map_store", [whole.type], [value, whole], regions=1)
    with builder.inside(scatter.regions[0], ["index"] * value.type.rank) as indices:
        tracer = _WholeTracer()
        places = tracer.through_slice(store, value.type, tuple(map(tracer.scalar, indices)))
        positions = [emit(builder, place, lambda _: None) for place in places]
        builder.op("iree_linalg_ext.yield", (), [*positions, builder.constant(1, "i1")])
    _on_whole(builder, store, scatter.result)
    store.erase()
