"""Joins neighbouring dispatches wherever one of our kernels can do the work of both.

IREE forms only what its own code generation can take. So one layer of a transformer has a dispatch for each
transposition of heads, two for each layer norm, and often one for a matmul's cast. Here a producer goes into
its consumer in these cases:

    producer                  consumer                  the merged kernel
    a copy or transposition   a contraction             reads the copy's source, with other strides
    a dequantisation          a matmul                  unpacks the weights as it multiplies
    a contraction             elementwise               computes that from its tile of sums
    elementwise, or a norm    elementwise, or a norm    keeps the row in registers

Each merge is made on trial and traced. It is kept only if its tiles and accesses are as good as before.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.hardware import Hardware, bits_of
from layout_passes.dialect.merged import FLOW_RESHAPE
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.packing import packed_of
from layout_passes.formula.polynomial import strides_of
from layout_passes.formula.structure import Structure
from layout_passes.formula.trace import indexing_maps, loops_of
from layout_passes.formula.workload import work_of
from layout_passes.graph.dispatch_structure import structure_of_dispatch
from layout_passes.graph.dispatches import hardware_of, stored_results
from layout_passes.graph.new_dispatch import NewDispatch, dims_of, give_workloads, source_of_reshapes
from layout_passes.ir.names import DISPATCH_LOAD, WORKGROUPS
from layout_passes.ir.rewriting import replace_op
from layout_passes.ir.tensors import elementwise
from layout_passes.ir.walking import defined_by, element_type, mixed, ops_named, segments, users
from layout_passes.isa.traffic import VECTOR_BYTES
from layout_passes.planning.problem import ROWS, STREAM, Problem, Tile

__all__ = ["MergeDispatches"]

_FEW_ELEMENTS = 1 << 15  # A kernel with no more takes as long as its launch, whatever it computes.
_CHEAP_WORK = 2  # Instructions for each element, which cost less than a trip through memory.
_MOST_WORK = 400  # In one kernel. Merged kernels are seldom alike, and each is compiled.
_MOST_OPERANDS = 24


@dataclass(frozen=True)
class MergeDispatches(FunctionPass):
    """Move copies into the contractions that read them, elementwise ops behind them, and join norms' parts.

    Needs `flow.dispatch.workgroups`, in a module whose devices the planner knows.
    """

    name = "merge-dispatches"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        if (hardware := hardware_of(function)) and function.name != "util.initializer":
            merger = _Merger(hardware)
            if any([merger.take_in_producers(each) for each in ops_named(function, WORKGROUPS)]):
                give_workloads(function)
        yield from ()


class _Merger:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._structures: dict[ir.Operation, Structure | None] = {}

    def _structure(self, dispatch: ir.Operation) -> Structure | None:
        if dispatch not in self._structures:
            self._structures[dispatch] = structure_of_dispatch(dispatch, self._hardware)
        return self._structures[dispatch]

    def take_in_producers(self, consumer: ir.Operation) -> bool:
        """Returns whether it took any. Those before it have taken theirs already."""
        refused: list[ir.Operation] = []
        has_merged = False
        while producer := next((each for each in _producers(consumer) if each not in refused), None):
            if (
                merged := self._tried(producer, consumer) or self._tried_in_order(producer, consumer)
            ) is None:
                refused.append(producer)
                continue
            operands = segments(consumer)[1]
            del self._structures[consumer]
            replace_op(consumer, merged.results)
            self._erase_unused(operands)
            consumer, has_merged = merged, True
        return has_merged

    def _erase_unused(self, values: list[ir.Value]) -> None:
        """Two values may come from one op, which must not be looked at once it is gone."""
        pending = [op for each in values if (op := defined_by(each, FLOW_RESHAPE, WORKGROUPS))]
        pending = list(dict.fromkeys(pending))
        while pending:
            if users(*(op := pending.pop()).results):
                continue
            source = defined_by(op.operands[0], FLOW_RESHAPE, WORKGROUPS) if op.name == FLOW_RESHAPE else None
            if source is not None and source not in pending:
                pending.append(source)
            self._structures.pop(op, None)
            op.erase()

    def _tried(
        self, producer: ir.Operation, consumer: ir.Operation, order: Sequence[int] = ()
    ) -> ir.Operation | None:
        affinities = {str(each.attributes.get("stream.affinity")) for each in (producer, consumer)}
        if producer.block != consumer.block or len(affinities) > 1:
            return None
        if (first := self._structure(producer)) is None or (second := self._structure(consumer)) is None:
            return None
        is_shared = any(user != consumer for user in _readers(list(producer.results)))
        if not _is_promising(first, second, is_shared):
            return None
        with consumer.location:
            try:
                merged = _merged(producer, consumer, order)
            except Unsupported:
                return None
        after = structure_of_dispatch(merged, self._hardware)
        if (
            after is None
            or len(segments(merged)[1]) > _MOST_OPERANDS
            or not _is_as_good(first, second, after)
        ):
            merged.erase()
            return None
        self._structures[merged] = after
        return merged

    def _tried_in_order(self, producer: ir.Operation, consumer: ir.Operation) -> ir.Operation | None:
        """IREE joins a matmul's bias to the transposition of heads. The matmul takes the bias alone.

        Returns the transposition that is left, which the next contraction can then take.
        """
        first, second = self._structure(producer), self._structure(consumer)
        if first is None or second is None or not first.terms or _is_copy(second):
            return None
        order = _order_of_reading(producer, consumer)
        if not order or (merged := self._tried(producer, consumer, order)) is None:
            return None
        with consumer.location:
            new, dims = NewDispatch(consumer), segments(consumer)[3]
            loaded = new.load(merged.result, segments(merged)[3])
            back = [order.index(axis) for axis in range(len(order))]
            return new.finish([(_transposed(new, loaded, segments(merged)[3], back)[0], dims)])


def _producers(consumer: ir.Operation) -> Iterator[ir.Operation]:
    return filter(None, (defined_by(source_of_reshapes(each), WORKGROUPS) for each in segments(consumer)[1]))


def _readers(tensors: list[ir.Value]) -> Iterator[ir.Operation]:
    for user in users(*tensors):
        yield from _readers([user.result]) if user.name == FLOW_RESHAPE else [user]


def _order_of_reading(producer: ir.Operation, consumer: ir.Operation) -> list[int]:
    """The axes of a consumer's one result, in the order that the producer's has. Empty if they agree."""
    (stored, *others), operands = stored_results(consumer) or [], segments(consumer)[1]
    op = None if others else defined_by(stored, "linalg.generic")
    for value, map in zip(op.operands, indexing_maps(op), strict=True) if op else ():
        load, written = defined_by(value, DISPATCH_LOAD), indexing_maps(op)[-1]
        binding = load.operands[0] if load else None
        if not (isinstance(binding, ir.BlockArgument) and map.is_permutation and written.is_permutation):
            continue
        if source_of_reshapes(operands[binding.arg_number]) in list(producer.results):
            return [] if map == written else [loops_of(written).index(loop) for loop in loops_of(map)]
    return []


def _transposed(
    new: NewDispatch, value: ir.Value, dims: list[ir.Value], order: Sequence[int]
) -> tuple[ir.Value, list[ir.Value]]:
    """`value` with its axes in that order. It and the result come with the host's dynamic sizes."""
    sizes = [mixed(value.type.shape, dims)[axis] for axis in order]
    inside = [size if isinstance(size, int) else new.scalar(size) for size in sizes]
    loops = [order.index(axis) for axis in range(len(order))]
    copy = elementwise(new.builder, [(value, loops)], inside, element_type(value), lambda element: element)
    return copy.result, [size for size in sizes if not isinstance(size, int)]


def _merged(producer: ir.Operation, consumer: ir.Operation, order: Sequence[int]) -> ir.Operation:
    """With an `order`, it gives its one result transposed so."""
    new = NewDispatch(consumer)
    produced = new.inline(producer, {})
    values = new.inline(consumer, {result: produced[result] for result in producer.results})
    dims = dims_of(consumer.results, segments(consumer)[3])
    results = [(values[result], dims[result]) for result in consumer.results]
    return new.finish([_transposed(new, *results[0], order)] if order else results)


def _elements(structure: Structure) -> int:
    """Of its grid of tiles, with typical values for dynamic sizes."""
    problem = structure.problem
    return problem.batch * math.prod(extent.typical for name, extent in problem.extents if name != STREAM)


def _is_copy(structure: Structure) -> bool:
    """A gather is none: a contraction would hold its indices and do its arithmetic at every step."""
    values = [store.value for store in structure.stores]
    return all(
        value.op == "load" and all(node.op != "load" for node in value.args[0].nodes()) for value in values
    )


def _widens(structure: Structure) -> bool:
    """Whether it makes floats of narrower elements, as a dequantisation does."""
    if len(structure.stores) != 1 or not _is_elementwise(structure) or structure.stores[0].value.is_integer:
        return False
    (store,) = structure.stores
    return any(
        each.op == "load" and (each.is_integer or bits_of(each.type) == 8) for each in store.value.nodes()
    )


def _is_elementwise(structure: Structure) -> bool:
    return not any(store.value.has_reduction for store in structure.stores)


def _is_promising(producer: Structure, consumer: Structure, is_shared: bool) -> bool:
    """A producer that `is_shared` with other readers stays, and so is computed twice."""
    if consumer.terms:
        return _is_copy(producer) or (_widens(producer) and not consumer.problem.is_chain)
    if producer.terms:
        return _is_elementwise(consumer) and not is_shared
    is_repeated = is_shared or _elements(consumer) > _elements(producer)
    is_small = max(_elements(producer), _elements(consumer)) <= _FEW_ELEMENTS
    is_cheap = work_of(producer.stores) <= _CHEAP_WORK and len(producer.loads()) <= 2 * len(producer.stores)
    return not is_repeated or (_is_elementwise(producer) and (is_small or is_cheap))


def _is_as_good(producer: Structure, consumer: Structure, merged: Structure) -> bool:
    if work_of(merged.stores) > _MOST_WORK:
        return False
    before = producer if producer.terms else consumer
    if not before.terms:
        # A tile that is smaller, or a gather in place of a wide load, costs more than the launch saved.
        is_small = _elements(merged) <= _FEW_ELEMENTS
        return not merged.terms and (is_small or _gathers(merged) <= _gathers(producer) + _gathers(consumer))
    old, new = before.problem, merged.problem
    if before is consumer and not _is_copy(producer):
        # Groups join the stream, so only the results show that the tiles are as they were.
        return old.results == new.results and old.batch == new.batch and _packed(merged) > _packed(before)
    if _sizes(old) != _sizes(new) or len(old.roles) - len(old.results) != len(new.roles) - len(new.results):
        return False
    inputs = (role.tile for problem in (old, new) for role in problem.roles if role.kind != "result")
    tiles = list(inputs)
    pairs = zip(tiles[: len(tiles) // 2], tiles[len(tiles) // 2 :], strict=True)
    widest = max((_width(tile) for tile in old.results if tile.minor == 1), default=0)
    return (
        all(_width(now) >= _width(then) and now.is_plane >= then.is_plane for then, now in pairs)
        and all(not widest or (tile.minor == 1 and _width(tile) >= widest) for tile in new.results)
        and _gathers(merged) <= _gathers(before)
    )


def _packed(structure: Structure) -> int:
    """How many of its operands can travel packed, in one orientation or the other."""
    stream, count = structure.dims[STREAM], 0
    for term in structure.terms:
        for operand, name in ((term.own, ROWS), (term.other, term.product.produced)):
            count += packed_of(operand, (structure.dims[name], stream), stream) is not None
    return count


def _sizes(problem: Problem) -> tuple[object, ...]:
    return problem.batch, problem.repeats, [extent.size for _, extent in problem.extents]


def _width(tile: Tile) -> int:
    """The bytes of one access."""
    return min(VECTOR_BYTES, tile.run * tile.element_bytes)


def _gathers(structure: Structure) -> int:
    """How many of its loads go an element at a time, for each element of a tile."""
    dims = [each for name, each in structure.dims.items() if each.size.number != 1]
    spanning = (load for load in structure.loads() if len(load.dims.intersection(dims)) >= min(2, len(dims)))
    return sum(strides_of(load.args[0], dims) is None for load in spanning)
