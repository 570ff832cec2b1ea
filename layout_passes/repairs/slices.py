"""Rewrites the slices that IREE's own kernels get wrong, as indices into the whole binding.

For `cache[:, 1][table[p], c]` on a cache of 8 x 2 x 64, IREE computes `64 * row + c`, although rows are 128
apart. And where it reads a vector out of `x[::2]`, it takes neighbours. `cache[table[p], 1, c]` and
`x[2 * i]` are the same programs, and come out right.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import iree_tensor_ext

from layout_passes.anchoring.loop_nest import LoopNest
from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.emit import emit
from layout_passes.formula.expr import Expr, Unsupported
from layout_passes.formula.trace import Indices, Tracer
from layout_passes.graph.dispatches import tabulate
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import DISPATCH_LOAD, DISPATCH_STORE, GATHER, MAP_STORE, RESHAPES, SLICES
from layout_passes.ir.rewriting import erase_unused, replace_op
from layout_passes.ir.walking import (
    body_of,
    children,
    defined_by,
    defining_op,
    mixed_entries,
    ops_named,
    producers_in,
    segments,
    tensor_of_binding,
    users,
    whole_sizes,
)

_VIEWS = ("tensor.extract_slice", *RESHAPES, "tensor.cast")


@dataclass(frozen=True)
class MendSlices(FunctionPass):
    """Make a kernel index the whole binding for a slice with strides, and for a gather from any slice.

    Needs a kernel that is not tiled yet, and still loads with `iree_tensor_ext.dispatch.tensor.load`.
    """

    name = "mend-slices"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        try:
            # IREE would hold all of the inner one of two gathers in shared memory.
            for extract in (op for op in _gathers(function) if _reads_slice(op) or _reads_gather(op)):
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
        for extract in filter(_reads_slice, _gathers(function)):
            yield extract, "IREE alone can take the wrong elements for a gather from a slice"


@dataclass(frozen=True)
class MendReversals(FunctionPass):
    """Write as a gather a slice that keeps the size of an axis but may not keep its order.

    Needs a host function on builtin tensors, before IREE forms dispatches.
    """

    name = "mend-reversals"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        for view in self.affected(function):
            with view.location:
                tracer = _WholeTracer()
                dims = tuple(tracer.axes(view.result, "axis"))
                places = tracer.through_slice(view, view.result.type, dims)
                element = tracer.outside_element(view.operands[0], places)
                replace_op(view, [tabulate(Builder.before(view), element, dims)])
        yield from ()

    @staticmethod
    def affected(function: ir.Operation) -> list[ir.Operation]:
        """IREE moves reshapes up through slices, and takes `x[::-1]` for `x` as it has the same size."""
        ops = walk(function)
        if not any(op.name in RESHAPES for op in ops):
            return []
        return [op for op in ops if op.name == "tensor.extract_slice" and _may_reorder_whole_axis(op)]


def _may_reorder_whole_axis(view: ir.Operation) -> bool:
    axes = zip(
        view.operands[0].type.shape, mixed_entries(view, "sizes"), mixed_entries(view, "strides"), strict=True
    )
    return any(size == whole > 1 and stride != 1 for whole, size, stride in axes)


def strided_slices(function: ir.Operation) -> list[ir.Operation]:
    return [op for op in walk(function) if _is_strided(op)]


def _is_strided(op: ir.Operation) -> bool:
    if op.name not in (*SLICES, DISPATCH_STORE):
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
    """Whether these views have strides, and start at a binding, a constant or an elementwise op."""
    if not views:
        return False
    source = views[0] if views[0].name == DISPATCH_LOAD else defining_op(views[0].operands[0])
    if source is None:
        return False
    if source.name in (DISPATCH_LOAD, "arith.constant"):
        return any(map(_is_strided, views))
    # Here even the stride of an axis of one element counts, as IREE cannot fuse the op through it.
    nest = LoopNest.of(source)
    return nest is not None and not nest.reductions and any(map(_has_stride, views))


def _has_stride(view: ir.Operation) -> bool:
    return view.name in SLICES and any(stride != 1 for stride in mixed_entries(view, "strides"))


def _read_by_index(view: ir.Operation) -> None:
    """Gives a gather from the whole binding to those that read all of the view."""

    def reads_whole(use: ir.OpOperand) -> bool:
        name = use.owner.operation.name
        is_gathered_from = name in ("tensor.extract", GATHER) and use.operand_number == 0
        return not (is_gathered_from or name in (*_VIEWS, "tensor.dim"))

    if uses := [(use.owner, use.operand_number) for use in view.result.uses if reads_whole(use)]:
        tracer = _WholeTracer()
        dims = tuple(tracer.axes(view.result, "axis"))
        gathered = tabulate(Builder.after(view), tracer.element(view.result, dims), dims)
        for user, position in uses:
            user.operands[position] = gathered


def _gathers(function: ir.Operation) -> list[ir.Operation]:
    extracts = ops_named(function, "tensor.extract")
    return [op for op in extracts if op.parent != function and len(op.operands) > 1]


def _reads_slice(extract: ir.Operation) -> bool:
    return any(map(_has_gaps, _views_behind(_before_cast(extract.operands[0]))))


def _reads_gather(extract: ir.Operation) -> bool:
    source = defined_by(extract.operands[0], GATHER)
    return source is not None and len(source.operands) == 3


def _before_cast(tensor: ir.Value) -> ir.Operation | None:
    """The op that makes a tensor. Booleans are loaded as bytes, and then truncated."""
    cast = defined_by(tensor, "arith.trunci")
    return defining_op(cast.operands[0] if cast else tensor)


def _has_gaps(view: ir.Operation) -> bool:
    """Whether it may skip elements. A run of whole rows does not."""
    if view.name not in SLICES:
        return False
    whole = whole_sizes(view) if view.name == DISPATCH_LOAD else view.operands[0].type.shape
    return _has_stride(view) or mixed_entries(view, "sizes")[1:] != whole[1:]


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
            first = next(op for op in children(loads[0].block) if op in loads)
            self._wholes[value] = _on_whole(Builder.before(first), first).result
        return self.read(self._wholes.get(value, value), indices)


def _on_whole(builder: Builder, access: ir.Operation, stored: ir.Value | None = None) -> ir.Operation:
    """Loads all of the binding that `access` loads or stores a slice of, or stores `stored` as all of it."""
    *_, (binding,), dynamic = segments(access)[:-3]
    tensor = tensor_of_binding(binding)
    static = [0] * tensor.rank, tensor.shape, [1] * tensor.rank  # Offsets, sizes and strides.
    everything = [binding, dynamic, [], dynamic, [], *static]
    if stored is None:
        return builder.make(iree_tensor_ext.DispatchTensorLoadOp, tensor, *everything)
    return builder.make(iree_tensor_ext.DispatchTensorStoreOp, stored, *everything)


def _read_whole(extract: ir.Operation) -> None:
    source, tracer = extract.operands[0], _WholeTracer()
    element = tracer.element(source, tuple(map(tracer.scalar, list(extract.operands)[1:])))
    extract.result.replace_all_uses_with(emit(Builder.before(extract), element))
    erase_unused([*producers_in(source.owner.operation.block, [source]), extract])


def _write_by_index(store: ir.Operation) -> None:
    builder, value = Builder.before(store), store.operands[0]
    whole = _on_whole(builder, store).result
    scatter = builder.op(MAP_STORE, [whole.type], [value, whole], regions=1)
    with builder.inside(scatter.regions[0], ["index"] * value.type.rank) as indices:
        tracer = _WholeTracer()
        places = tracer.through_slice(store, value.type, tuple(map(tracer.scalar, indices)))
        positions = [emit(builder, place) for place in places]
        builder.op("iree_linalg_ext.yield", (), [*positions, builder.constant(1, "i1")])
    _on_whole(builder, store, scatter.result)
    store.erase()
