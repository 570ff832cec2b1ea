"""Replaces a kernel's body with the loops and tiles of a plan, and a config on each contraction."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce

from iree.compiler import ir
from iree.compiler.dialects import arith

from layout_passes.dialect import records
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.launch import PLANNED, Launch
from layout_passes.dialect.memory_ops import StepOp, TransferOp, TransposedTransferOp
from layout_passes.formula.bands import Bound, separate_bounds
from layout_passes.formula.expr import (
    ALWAYS,
    ROW_MAX,
    ROW_SUM,
    Expr,
    apply,
    both,
    compare,
    constant,
    laid_out_like,
    select,
)
from layout_passes.formula.kernel_trace import Store
from layout_passes.formula.lengths import is_length, when_stored
from layout_passes.formula.normalisation import shows_maximum
from layout_passes.formula.softmax import LOWEST
from layout_passes.formula.structure import Structure
from layout_passes.formula.terms import Term
from layout_passes.guards.planned_kernel import MOVEMENT, Movement
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.rewriting import erase_unused
from layout_passes.ir.tensors import filled, generic
from layout_passes.ir.walking import attributes_of, body_of, children, terminator
from layout_passes.isa import family_of
from layout_passes.planning.limits import MOST_STEPS
from layout_passes.planning.plan import TWIN, Plan, config_of, maps_of
from layout_passes.planning.problem import ONE, ROWS, STREAM
from layout_passes.tiling.phases import has_hash, phases_of
from layout_passes.tiling.scratch import add_scratch
from layout_passes.tiling.softmax import SoftmaxForm
from layout_passes.tiling.tiles import Tiles
from layout_passes.tiling.unpacking import unpacked_tile
from layout_passes.tiling.workgroup_order import Grid, delinearize

__all__ = ["replacing_body", "tile_kernel"]

_PLANE = (ROWS, STREAM)
_FLOAT_OPS = arith.ExtFOp, arith.MulFOp, arith.AddFOp
_INTEGER_OPS = arith.ExtSIOp, arith.MulIOp, arith.AddIOp


def tile_kernel(
    function: ir.Operation, structure: Structure, plan: Plan, hardware: Hardware, at: ir.Location
) -> None:
    """`at` is where the kernel's main op is in the user's file."""
    with replacing_body(function, structure, plan, hardware, at) as tiles:
        _Tiler(function, structure, plan, hardware, tiles.builder).run(tiles)


@contextmanager
def replacing_body(
    function: ir.Operation, structure: Structure, plan: Plan, hardware: Hardware, at: ir.Location
) -> Iterator[Tiles]:
    """The block writes the new body. The function is then a planned kernel."""
    old, builder = children(body_of(function))[:-1], Builder.before(terminator(body_of(function)))
    with at:
        tiles = Tiles(
            builder, family_of(hardware), structure.dims, dict(plan.tiles), {}, {}, {}, structure.lengths
        )
        yield replace(tiles, buffers=_buffers(structure, tiles))
    erase_unused(old)
    size, workgroups = hardware.subgroup_size, plan.resident(hardware)
    configuration = family_of(hardware).ask_for_occupancy(function, plan.subgroups_per_simd, workgroups)
    launch = Launch((plan.all_subgroups * size, 1, 1), size, configuration=configuration)
    function.attributes["translation_info"] = launch.to_attr()
    function.attributes[PLANNED] = ir.UnitAttr.get()
    staged = tuple(transfer for transfer in plan.transfers if transfer.is_staged)
    function.attributes[MOVEMENT] = records.to_attr(Movement(staged, plan.schedule))


def _buffers(structure: Structure, tiles: Tiles) -> dict[object, ir.Value]:
    """Each binding as a flat buffer of each type that it is read as. Formulas already count its offset."""
    buffers: dict[object, ir.Value] = {}
    for load in structure.loads():
        if (load.detail, load.type) not in buffers:
            old = load.detail.value.owner.operation
            kept = attributes_of(old)
            flat = f"memref<?x{load.type}, #hal.descriptor_type<storage_buffer>>"
            groups = [[tiles.builder.constant(0, "index")], [tiles.uniform(load.args[1])]]
            buffers[load.detail, load.type] = tiles.builder.grouped(old.name, [flat], groups, kept).result
    return buffers


class _Tiler:
    def __init__(
        self, function: ir.Operation, structure: Structure, plan: Plan, hardware: Hardware, builder: Builder
    ) -> None:
        self.function, self.structure, self.plan, self.hardware = function, structure, plan, hardware
        self.builder = builder
        self.dims = structure.dims
        self.operands: dict[str, ir.Value] = {}  # This step's tiles, by their transfers' names.
        self.outer = [term for term in structure.terms if not term.product.gives_scores]
        # For each product that other products feed: the band of its operand, and the operand within it.
        plane, fill = [self.dims[name] for name in _PLANE], -math.inf if structure.problem.softmax else 0
        self.bands = {
            term.own: separate_bounds(term.own.args[0] if fill else term.own, fill, plane)
            for term in self.outer
            if term.product.own is None
        }
        each = [bounds for bounds, _ in self.bands.values()]
        self.skippable = [
            bound for bound in (each[0] if each else ()) if all(bound in other for other in each)
        ]
        # These give the stream its length, whose own tail takes their place.
        self.ends = [bound for bound in self.skippable if is_length(bound) and bound.is_certain]
        self.skippable = [bound for bound in self.skippable if bound not in self.ends]
        # Without phases each sum starts as soon as it has its lhs, which a turn leaves no room for.
        suits_phases = not structure.problem.softmax and (
            plan.ping_pong or not has_hash(structure, self.outer)
        )
        self.has_phases = bool(plan.producers and self.bands) and len(self.outer) > 1 and suits_phases
        self.softmax = None
        if structure.problem.softmax:
            exact_maximum = any(shows_maximum(store.value) for store in structure.stores)
            length = structure.problem.extent(STREAM).size
            is_one_step = not structure.repeats and length is not None and length <= plan.tile(STREAM)
            first = self.outer[0]
            self.softmax = SoftmaxForm.of(
                self.bands[first.own][1],
                first.product.type,
                exact_maximum,
                is_one_step,
                hardware.mma_flushes_subnormals,
            )

    def run(self, tiles: Tiles) -> None:
        builder = self.builder
        resident = self.plan.resident(self.hardware)
        grid = Grid(tiles, self.structure, self.hardware, self.skippable, resident)
        if self.plan.schedule is None or not self.plan.schedule.persistent:
            self._rows_if_stored(tiles.at(grid.one_workgroup_each()))
            return
        most = self.hardware.units * resident
        if maps := sum(transfer.is_bulk for transfer in self.plan.transfers):
            edges = 0 if self.structure.problem.is_chain else 2 * len(self.outer)  # One for each operand.
            add_scratch(builder, self.function, most, maps + edges)
        grid.in_rounds(most, lambda starts: self._rows_if_stored(tiles.at(starts)))

    def _rows_if_stored(self, tiles: Tiles) -> None:
        rows = self.dims[ROWS]
        conditions = (when_stored(store, rows) for store in self.structure.stores)
        is_stored = reduce(partial(apply, "arith.ori", "i1"), conditions)
        if ROWS in tiles.lengths:
            is_stored = both(is_stored, compare(rows, "slt", tiles.lengths[ROWS]))
        self._only_if(tiles, is_stored, partial(self._rows, tiles))

    def _only_if(self, tiles: Tiles, condition: Expr, effect: Callable[[], None]) -> None:
        self.builder.only_if(None if condition == ALWAYS else tiles.uniform(condition), effect)

    def _rows(self, tiles: Tiles) -> None:
        """All the work for one tile of rows."""
        builder = self.builder
        state = [filled(builder, tiles.shape((ROWS, t.product.produced)), t.node.type, 0) for t in self.outer]
        if self.softmax:
            state += [filled(builder, tiles.shape((ROWS,)), "f32", start) for start in (LOWEST, 0)]
        if self.structure.repeats:
            sizes = [builder.integer(tiles.integer(each.size)) for each in self.structure.repeats]

            def repeat(counter: Int, carried: list[ir.Value]) -> Sequence[ir.Value]:
                starts = dict(zip(self.structure.repeats, delinearize(counter, sizes), strict=True))
                return self._stream(tiles.at(starts), carried)

            state = list(builder.loop(0, math.prod(sizes), state, repeat).results)
        else:
            state = self._stream(tiles, state)
        self._store(tiles, state)

    def _stream(self, tiles: Tiles, state: Sequence[ir.Value]) -> list[ir.Value]:
        def step(counter: Int, carried: list[ir.Value]) -> list[ir.Value]:
            StepOp.create(self.builder.point, counter.value)
            return self._step(tiles.at({self.dims[STREAM]: counter * tiles.sizes[STREAM]}), carried)

        steps = tiles.count(STREAM)
        if isinstance(steps, Int):
            steps = steps & (2 * MOST_STEPS - 1)  # The host has checked it. This tells the back end.
        return list(self.builder.loop(0, steps, state, step).results)

    def _step(self, tiles: Tiles, carried: list[ir.Value]) -> list[ir.Value]:
        if self.has_phases:
            return self._sums(tiles, self._owns_in_phases(tiles), carried)
        tiles = self._with_staged_inputs(self._with_scores(tiles))
        if not self.softmax:
            return self._sums(tiles, (self._own(tiles, term) for term in self.outer), carried)
        scores = self._banded(tiles, self.softmax.scores, self.bands[self.outer[0].own][0], -math.inf)
        weights, carried = self.softmax.step(self.builder, scores, carried)
        return self._sums(tiles, [self._as_operand(tiles, weights)] * len(self.outer), carried)

    def _sums(self, tiles: Tiles, owns: Iterable[ir.Value | None], carried: list[ir.Value]) -> list[ir.Value]:
        """If `owns` is lazy, each sum starts before the next one's lhs is computed."""
        for index, (term, own) in enumerate(zip(self.outer, owns, strict=True)):
            carried[index] = self._product(tiles, term, own, carried[index])
        return carried

    def _with_scores(self, tiles: Tiles) -> Tiles:
        for term in self.structure.terms:
            if term.product.gives_scores:
                start = filled(self.builder, tiles.shape(_PLANE), term.node.type, 0)
                tiles = tiles.knowing(term.node, self._product(tiles, term, None, start), _PLANE)
        return tiles

    def _own(self, tiles: Tiles, term: Term) -> ir.Value | None:
        """The lhs of a sum, if it is computed from the scores."""
        if term.own not in self.bands:
            return None
        bounds, formula = self.bands[term.own]
        return self._banded(tiles, formula, bounds, 0)

    def _owns_in_phases(self, tiles: Tiles) -> list[ir.Value | None]:
        """The scores, and then every sum's lhs. The sums start together, with no arithmetic in between."""
        early, phases = phases_of(self.structure, self.outer)
        tiles = self._with_scores(self._with_staged_inputs(tiles, early))
        owns: dict[Term, ir.Value | None] = {}
        for phase in phases:
            tiles = self._with_staged_inputs(tiles, phase.inputs)
            owns |= {term: self._own(tiles, term) for term in phase.sums}
        return [owns[term] for term in self.outer]

    def _as_operand(self, tiles: Tiles, weights: ir.Value) -> ir.Value:
        """The softmax's weights after any dropout, in the type of the values."""
        term = self.outer[0]
        kept = select(self.structure.kept_weights, term.own, constant(0, "f32"))
        return tiles.knowing(term.own, weights, _PLANE).tile(kept.to(term.product.type), _PLANE)

    def _with_staged_inputs(self, tiles: Tiles, only: Container[Expr] | None = None) -> Tiles:
        roles = self.structure.problem.input_roles
        for role, (load, names) in zip(roles, self.structure.score_inputs(), strict=True):
            is_due = load not in tiles.known and (only is None or load in only)
            if is_due and (transfer := self.plan.transfer(role.name)).is_staged:
                is_vector = ONE in names
                tile = tiles.one_row(load, STREAM) if is_vector else tiles.tile(load, names, transfer.is_bulk)
                staged = TransferOp.create(self.builder.point, tile, role.name, is_vector).result
                tiles = tiles.knowing(load, staged, (STREAM,) if is_vector else names)
        return tiles

    def _banded(self, tiles: Tiles, formula: Expr, bounds: list[Bound], fill: float) -> ir.Value:
        bounds = [bound for bound in bounds if bound not in self.ends] + tiles.tail(_PLANE, STREAM)
        return tiles.masked(_laid_out(tiles, formula, _PLANE), _PLANE, bounds, fill, self.skippable)

    def _product(self, tiles: Tiles, term: Term, own: ir.Value | None, start: ir.Value) -> ir.Value:
        builder, product, index = self.builder, term.product, self.structure.terms.index(term)

        def operand(side: str, formula: Expr, names: tuple[str, str]) -> ir.Value:
            # A copy is padded with zeros already; what is computed from one need not be zero there.
            tail = [] if tiles.is_copy(formula, names) else tiles.tail(names, product.reduced)
            transfer = self.plan.transfer(f"{side}{index + 1}")
            if transfer.path == TWIN and product.twin is not None:
                twin = f"B{product.twin + 1}"
                return TransposedTransferOp.create(builder.point, self.operands[twin], twin).result
            if packed := term.packed[side == "B"]:
                tile = unpacked_tile(tiles, packed, names, transfer, product.is_scaled)
                return tile if product.is_scaled else tiles.masked(tile, names, tail, 0)
            tile = tiles.masked(tiles.tile(formula, names, transfer.is_bulk), names, tail, 0)
            self.operands[transfer.operand] = tile
            return tile

        values = {
            (0, 2): ("A", operand("A", term.own, (ROWS, product.reduced)) if own is None else own),
            (2, 1): ("B", operand("B", term.other, (product.reduced, product.produced))),
        }
        wide = product.accumulator
        extend, multiply, add = _FLOAT_OPS if wide.startswith("f") else _INTEGER_OPS

        def body(lhs: ir.Value, rhs: ir.Value, total: ir.Value) -> ir.Value:
            if product.type != wide:
                lhs, rhs = (builder.value(extend, total.type, each) for each in (lhs, rhs))
            return builder.value(add, total, builder.value(multiply, lhs, rhs))

        inputs = []
        for loops in maps_of(self.plan, index)[:2]:
            side, tile = values[loops]
            if self.plan.transfer(name := f"{side}{index + 1}").is_staged and not term.packed[side == "B"]:
                tile = TransferOp.create(builder.point, tile, name).result
            inputs.append((tile, loops))
        op = generic(builder, inputs, (start, (0, 1)), 3, body)
        op.attributes["lowering_config"] = config_of(self.structure.problem, self.plan, index).to_attr()
        return op.result

    def _store(self, tiles: Tiles, state: list[ir.Value]) -> None:
        scales: dict[Expr, float] = {}
        for term, tile in zip(self.outer, state, strict=False):
            tiles = tiles.knowing(term.node, tile, (ROWS, term.product.produced))
        if self.softmax:
            maximum, total = (Expr(name, "f32", self.outer[0].own.args) for name in (ROW_MAX, ROW_SUM))
            tiles = tiles.knowing(maximum, state[-2], (ROWS,)).knowing(total, state[-1], (ROWS,))
            scales = dict.fromkeys(tiles.known, 0.5**self.softmax.boost) | {
                maximum: self.softmax.maximum_unit
            }
        stores, scaled = self.structure.stores, {n: n * constant(s, "f32") for n, s in scales.items()}
        roles = (role for role in self.structure.problem.roles if role.kind == "result")

        def computed(store: Store) -> ir.Value:
            return _laid_out(tiles, store.value.substitute(scaled), self.structure.stored_dims(store))

        def write(store: Store) -> None:
            names, tile = self.structure.stored_dims(store), early.get(store) or computed(store)
            tiles.store(
                store.target, tile, names, self.plan.transfer(next(roles).name) if names[1:] else None
            )

        # In place, every result is computed before the first overwrites what the others read.
        early = {store: computed(store) for store in stores if self.structure.is_in_place}
        for store in stores:
            self._only_if(tiles, when_stored(store, self.dims[ROWS]), partial(write, store))


def _laid_out(tiles: Tiles, value: Expr, names: tuple[str, ...]) -> ir.Value:
    alike = [formula for formula, (_, spanned) in tiles.known.items() if spanned == names]
    return tiles.tile(laid_out_like(value, alike), names)
