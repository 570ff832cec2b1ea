"""Evaluates formulas on the tile that a workgroup is at."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, memref

from layout_passes.dialect.compute_ops import BandMaskOp
from layout_passes.dialect.global_ops import LoadOp, StoreOp
from layout_passes.dialect.memory_ops import TransferOp
from layout_passes.formula.bands import Bound
from layout_passes.formula.emit import emit
from layout_passes.formula.expr import REDUCTIONS, Expr, both, compare, constant, select
from layout_passes.formula.paging import Address, address_of
from layout_passes.formula.polynomial import divisor_of, normalized
from layout_passes.formula.ranges import range_of
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.dag import fold
from layout_passes.ir.tensors import elementwise, loop_index
from layout_passes.ir.walking import element_type
from layout_passes.isa.family import Family
from layout_passes.planning.plan import Transfer
from layout_passes.planning.problem import STREAM

__all__ = ["Names", "Tiles"]

Names = tuple[str, ...]


@dataclass(frozen=True)
class Tiles:
    """A position in the iteration space, and the tiles that were computed there."""

    builder: Builder
    family: Family
    dims: Mapping[str, Expr]
    sizes: Mapping[str, int]
    buffers: Mapping[Expr | object, ir.Value]  # By the `detail` and the type of a load.
    starts: Mapping[Expr, Int]
    known: Mapping[Expr, tuple[ir.Value, Names]]
    lengths: Mapping[str, Expr] = field(default_factory=dict)  # Where a dimension ends before its size.

    def length(self, name: str) -> Expr:
        return self.lengths.get(name, self.dims[name].size)

    def at(self, starts: Mapping[Expr, Int]) -> Tiles:
        return replace(self, starts={**self.starts, **starts})

    def knowing(self, formula: Expr, tile: ir.Value, names: Names) -> Tiles:
        return replace(self, known={**self.known, formula: (tile, names)})

    def shape(self, names: Names) -> list[int]:
        return [self.sizes[name] for name in names]

    def uniform(self, formula: Expr) -> ir.Value:
        """A formula at the first element of the tile."""

        def given(node: Expr) -> ir.Value | None:
            if node.op == "load":
                return self.builder.value(
                    memref.LoadOp, self.buffers[node.detail, node.type], [self.uniform(node.args[0])]
                )
            return self.starts[node].value if node.op == "dim" else None

        return emit(self.builder, formula, given)

    def integer(self, formula: Expr) -> Int | int:
        number: int | None = formula.number
        return Int(self.builder, self.uniform(formula)) if number is None else number

    def count(self, name: str) -> Int | int:
        """How many tiles cover a dimension."""
        tile = self.sizes[name]
        return (self.integer(self.length(name)) + (tile - 1)) // tile

    def is_ragged(self, name: str) -> bool:
        """Whether some tile reaches past the end of the dimension."""
        size = self.length(name)
        may_be_empty = size.number is None and range_of(normalized(size)).low < 1
        return divisor_of(size) % self.sizes[name] != 0 or may_be_empty

    def tail(self, names: Names, name: str) -> list[Bound]:
        """The bound that keeps what lies within dimension `name`, if any is needed."""
        slopes = tuple(-(each == name) for each in names)
        return [Bound(slopes, self.length(name) - 1)] if self.is_ragged(name) else []

    def _extent(self, name: str) -> Int | int:
        size, tile = self.length(name), self.sizes[name]
        if not self.is_ragged(name) or (size.number is not None and size.number <= tile):
            return min(tile, size.number or tile)
        if name != STREAM or size.number is not None or not self.family.spares_vector_unit:
            return Int(self.builder, self.uniform(size - self.dims[name])).at_most(tile)
        # No step starts past the last tile. Unlike a minimum, this stays on AMD's scalar unit in 64 bits.
        builder, length = self.builder, Int(self.builder, self.uniform(size))
        last = (length - 1).at_least(0) // tile * tile
        is_last = self.starts[self.dims[name]].compare("eq", last)
        return Int(builder, builder.select(is_last, (length - last).value, builder.constant(tile, "index")))

    def _view(
        self, access: Expr, names: Names, in_plane: bool, is_store: bool = False
    ) -> tuple[list[ir.Value], dict[str, object]]:
        """The operands and the fields of a load or a store. `in_plane` gives it starts."""
        plane = [self.dims[name] for name in names]
        address = address_of(access, plane)
        assert address is not None
        minor, run = address.run(plane, access.type)
        if run > 1 and names[minor] in self.lengths:
            # A length may cut a run. A load then goes on to the tensor's end, and its user masks the rest.
            if not is_store:
                lengths = {name: length for name, length in self.lengths.items() if name != names[minor]}
                return replace(self, lengths=lengths)._view(access, names, in_plane)
            run = 1
        if in_plane:
            offset = normalized(address.offset.substitute(dict.fromkeys(plane, constant(0))))
            sizes_and_more = (*map(self.length, names), *address.strides, *plane)
            amounts = [
                self.integer(each) for each in (constant(0) if address.page else offset, *sizes_and_more)
            ]
        else:
            sizes_and_strides = [*map(self._extent, names), *map(self.integer, address.strides)]
            amounts = [0 if address.page else self.uniform(address.offset), *sizes_and_strides]
        numbers = [self.builder.integer(each).value for each in amounts]
        if address.page:
            numbers[0] = self._pages(access, address, names, run)
        backward = tuple(axis for axis, step in enumerate(address.strides) if range_of(step).low < 0)
        fields = {"minor": minor, "run": math.gcd(run, self.sizes[names[minor]]), "backward": backward}
        return [self.buffers[access.detail, access.type], *numbers], fields

    def _pages(self, access: Expr, address: Address, names: Names, run: int) -> ir.Value:
        """The offset of each page of the tile. Whatever a table says, a page stays inside its buffer."""
        assert address.page is not None
        builder, plane = self.builder, [self.dims[name] for name in names]
        page = list(map(math.gcd, address.page, self.shape(names)))
        offset = _without_division_by_padding(address.offset)
        nodes = offset.nodes(lambda node: node.dims.isdisjoint(plane))
        scalars = {node: self.uniform(node) for node in nodes if node.dims.isdisjoint(plane)}
        highest = self._last_page(access, address, names, run) if address.is_looked_up else None

        def body() -> ir.Value:
            places = {
                each: self.starts[each] + loop_index(builder, loop) * size
                if size < tile
                else self.starts[each]
                for loop, (each, size, tile) in enumerate(zip(plane, page, self.shape(names), strict=True))
            }
            found = Int(builder, self._element(offset, scalars, places.__getitem__))
            return (found if highest is None else found.apply(arith.MinUIOp, highest)).value

        counts = [tile // size for tile, size in zip(self.shape(names), page, strict=True)]
        return elementwise(builder, (), counts, "index", body).result

    def _last_page(self, access: Expr, address: Address, names: Names, run: int) -> Int:
        """The highest offset from which a page lies inside the buffer."""
        assert address.page is not None
        room = Int(self.builder, self.uniform(access.args[1])) - 1
        for name, size, stride in zip(names, address.page, address.strides, strict=True):
            extent = math.gcd(size, self.sizes[name]) if size else self._extent(name)
            room = room - (self.builder.integer(extent) - 1) * self.integer(stride)
        return room.at_least(0) // run * run

    def _element(
        self, formula: Expr, values: Mapping[Expr, ir.Value], position: Callable[[Expr], Int]
    ) -> ir.Value:
        """Within the body of an elementwise op, which has `values` for parts of the formula."""

        def given(node: Expr) -> ir.Value | None:
            if node not in values and node.op == "dim":
                return position(node).value
            if node not in values and node.op == "load":
                # A gather. Padding may compute any offset, so it is kept inside the buffer.
                offset, end = (Int(self.builder, emit(self.builder, arg, given)) for arg in node.args)
                inside = offset.at_most(end - 1).at_least(0)
                return self.builder.value(memref.LoadOp, self.buffers[node.detail, node.type], [inside.value])
            return values.get(node)

        return emit(self.builder, formula, given)

    def is_copy(self, formula: Expr, names: Names) -> bool:
        """Whether the formula is a tile of a binding that is strided, at least within pages of its rows."""
        plane = [self.dims[name] for name in names]
        is_load = formula.op == "load" and formula.dims.issuperset(plane)
        address = address_of(formula, plane) if is_load else None
        return address is not None and (address.page is None or len(names) == 2)

    def tile(self, formula: Expr, names: Names, in_plane: bool = False) -> ir.Value:
        """The tile of `formula` over the dimensions `names`. Loads past the end of a dimension give zero."""
        if formula in self.known and self.known[formula][1] == names:
            return self.known[formula][0]
        if self.is_copy(formula, names):
            view, fields = self._view(formula, names, in_plane)
            tile = ir.RankedTensorType.get(self.shape(names), self.builder.type(formula.type))
            return LoadOp.create(self.builder.point, tile, view, **fields).result
        return self._computed(formula, names)

    def one_row(self, load: Expr, name: str) -> ir.Value:
        """A load along one dimension as a tile of one row, which a buffer can hold."""
        (binding, offset, size, stride), fields = self._view(load, (name,), in_plane=False)
        one, zero = (self.builder.constant(number, "index") for number in (1, 0))
        tile = ir.RankedTensorType.get([1, self.sizes[name]], self.builder.type(load.type))
        fields |= {"minor": 1, "backward": (1,) if fields["backward"] else ()}
        return LoadOp.create(
            self.builder.point, tile, [binding, offset, one, size, zero, stride], **fields
        ).result

    def _computed(self, formula: Expr, names: Names) -> ir.Value:
        formula = _without_division_by_padding(formula)
        spans = {node: spanned for node, (_, spanned) in self.known.items()}

        def spanned(root: Expr) -> Names:
            def joined(node: Expr, parts: list[Names]) -> Names:
                return tuple(n for n in names if node == self.dims[n] or any(n in part for part in parts))

            return fold(root, lambda node: node.operands, joined, done=spans)

        def is_input(node: Expr) -> bool:
            # What varies along fewer dimensions is computed once for them, unless it is just an index.
            narrower = spanned(node) != names and not node.is_integer
            return not spanned(node) or node in self.known or narrower or self.is_copy(node, spanned(node))

        inputs = [node for node in formula.nodes(is_input) if is_input(node)]
        scalars = {node: self.uniform(node) for node in inputs if not spanned(node)}
        tiled = [node for node in inputs if spanned(node)]
        operands = [(self.tile(n, spanned(n)), [names.index(name) for name in spanned(n)]) for n in tiled]

        def position(node: Expr) -> Int:
            loop = next(i for i, name in enumerate(names) if self.dims[name] == node)
            return loop_index(self.builder, loop) + self.starts[node]

        def body(*arguments: ir.Value) -> ir.Value:
            return self._element(formula, scalars | dict(zip(tiled, arguments, strict=True)), position)

        return elementwise(self.builder, operands, self.shape(names), formula.type, body).result

    def masked(
        self,
        tile: ir.Value,
        names: Names,
        bounds: Sequence[Bound],
        fill: float,
        skippable: Sequence[Bound] = (),
    ) -> ir.Value:
        """`tile` with `fill` outside the bounds. A step wholly outside a `skippable` one adds nothing."""
        if not bounds:
            return tile
        builder, edges = self.builder, []
        for bound in bounds:
            terms = (self.dims[name] * slope for name, slope in zip(names, bound.slopes, strict=True))
            slopes = [builder.constant(slope, "index") for slope in bound.slopes]
            edges.append([self.uniform(sum(terms, bound.safe_offset)), *slopes])
        filler = builder.constant(fill, element_type(tile))
        tile = BandMaskOp.create(builder.point, tile, filler, edges, [b in skippable for b in bounds]).result
        doubtful = [bound for bound in bounds if not bound.is_certain]
        return self._masked_as_written(tile, names, doubtful, filler) if doubtful else tile

    def _masked_as_written(
        self, tile: ir.Value, names: Names, bounds: Sequence[Bound], filler: ir.Value
    ) -> ir.Value:
        """Applies the program's own comparisons, in a run where one of them wraps and so is no band."""
        builder, whole = self.builder, range(len(names))
        is_valid = functools.reduce(both, (bound.is_valid for bound in bounds))
        keep = self.tile(functools.reduce(both, (bound.condition for bound in bounds)), names)
        wraps = Int(builder, self.uniform(select(is_valid, constant(0), constant(-1)))).compare("lt", 0)

        def as_written() -> list[ir.Value]:
            inputs, choose = [(tile, whole), (keep, whole)], lambda x, kept: builder.select(kept, x, filler)
            return [elementwise(builder, inputs, self.shape(names), element_type(tile), choose).result]

        return builder.branch(wraps, as_written, [tile]).result

    def store(self, target: Expr, tile: ir.Value, names: Names, transfer: Transfer | None) -> None:
        view, fields = self._view(target, names, transfer is not None and transfer.is_bulk, is_store=True)
        if transfer is not None and transfer.is_staged:
            tile = TransferOp.create(self.builder.point, tile, transfer.operand).result
        StoreOp.create(self.builder.point, tile, view, **fields)


def _without_division_by_padding(formula: Expr) -> Expr:
    """Past a tensor's end a load gives zero. To LLVM, a division by it would prove that none is past."""

    def guarded(node: Expr, args: list[Expr]) -> Expr:
        divides = node.is_integer and ("div" in node.op or "rem" in node.op)
        if divides and args[1].dims:
            args = [args[0], select(compare(args[1], "eq", 0), constant(1, node.type), args[1])]
        return Expr(node.op, node.type, args, node.detail) if args else node

    return fold(formula, lambda node: () if node.op in REDUCTIONS else node.operands, guarded)
