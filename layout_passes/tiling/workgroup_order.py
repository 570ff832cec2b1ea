"""Numbers a kernel's workgroups, so that those which read the same stream run together and share a cache.

A GPU starts workgroups in the order of their numbers. One with chiplets deals them out in turn, and each
chiplet has a cache of its own. With 2 chiplets, and 2 heads of 4 tiles of rows:

    number           0  1  2  3  4  5  6  7
    chiplet          a  b  a  b  a  b  a  b
    head, as dealt   0  0  0  0  1  1  1  1     both caches hold both heads' keys
    head, here       0  1  0  1  0  1  0  1     each holds one head's

Under a causal mask some rows take far longer than others. The longest then go first, and every chiplet must
get its share of them. So there chiplets are given whole heads, and share them where there are too few.

A matmul's tiles share operands along their row and along their column. Those that run together therefore
cover a square, and not a few whole rows. With 5 rows of 3 tiles, in stripes of 2 rows:

    0  2  4
    1  3  5
    6  8 10
    7  9 11
   12 13 14
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import hal, iree_codegen

from layout_passes.dialect.hardware import Hardware
from layout_passes.formula.bands import Bound
from layout_passes.formula.expr import Expr
from layout_passes.formula.structure import Structure
from layout_passes.formula.workload import extent_of
from layout_passes.ir.builder import Int
from layout_passes.planning.problem import ROWS, Problem
from layout_passes.tiling.rounds import Rounds
from layout_passes.tiling.tiles import Tiles

__all__ = ["Grid", "delinearize"]

_MOST_SETS = 64  # Of chiplets, however many a target's settings claim.


class Grid:
    """The tiles of results, by number. `skippable` bounds shorten the loops of some."""

    def __init__(
        self,
        tiles: Tiles,
        structure: Structure,
        hardware: Hardware,
        skippable: Sequence[Bound],
        resident: int,
    ) -> None:
        self.tiles, self.structure, self.hardware, self.skippable = tiles, structure, hardware, skippable
        self.builder = builder = tiles.builder
        self.parts = [builder.integer(tiles.count(name)) for name in structure.problem.columns]
        self.rows = builder.integer(replace(tiles, lengths={}).count(ROWS))
        self.columns = functools.reduce(Int.at_least, self.parts)
        self.sizes = [builder.integer(tiles.integer(each.size)) for each in structure.batch]
        self.batch = math.prod(self.sizes, start=builder.integer(1))
        self.total = self.batch * self.rows * self.columns
        self.stripe = _stripe_height(structure.problem, tiles.sizes, hardware, resident)

    def _launch(self, workgroups: Int) -> Int:
        """Sets the size of the grid, and returns this workgroup's number."""
        builder = self.builder
        builder.make(
            iree_codegen.WorkgroupCountHintOp, [workgroups.value], [ir.ShapedType.get_dynamic_size()]
        )
        return Int(builder, builder.make(hal.InterfaceWorkgroupIDOp, 0).result)

    def one_workgroup_each(self) -> dict[Expr, Int]:
        """Where this workgroup's tile is."""
        builder, number, chiplets = self.builder, self._launch(self.total), self.hardware.chiplets
        # Where sequences differ in length, a range of its own would leave one chiplet with the longest.
        if chiplets > 1 and not self.structure.lengths:
            sets = _greatest_common_divisor(self.batch, chiplets) if self.skippable else chiplets
            number = _in_one_range_for_each(number, self.total, builder.integer(sets))
        if self.stripe > 1:
            return self._starts(*self._in_stripes(number))
        together = _batch_run_together(self.structure, self.hardware) if self.skippable else 1
        counts = [self.batch // together, self.rows, builder.integer(together), self.columns]
        group, row, member, part = delinearize(number, counts)
        row = self._longest_first(row)
        return self._starts(group * together + member, row, part)

    def in_rounds(self, most: int, work: Callable[[dict[Expr, Int]], None]) -> None:
        """Has `most` workgroups, or fewer, `work` on one tile after another."""
        builder = self.builder
        own = self._launch(self.total.at_most(most))
        own, total, rows = (builder.integer(each, "i32") for each in (own, self.total, self.rows))
        rounds = Rounds(own, most, total, rows if self.skippable else None)

        def one_round(round_: Int, _: list[ir.Value]) -> list[ir.Value]:
            number = rounds.tile_in(builder.integer(round_, "i32"))
            if self.skippable:
                entry, part, row = delinearize(number, [self.batch, self.columns, self.rows])
            elif self.stripe > 1:
                entry, row, part = self._in_stripes(number)
            else:
                entry, row, part = delinearize(number, [self.batch, self.rows, self.columns])
            work(self._starts(entry, self._longest_first(row), part))
            return []

        builder.loop(0, builder.integer(rounds.count), [], one_round)

    def _in_stripes(self, number: Int) -> tuple[Int, Int, Int]:
        """The batch entry, the row and the column of a tile."""
        entry, within = delinearize(number, [self.batch, self.rows * self.columns])
        stripe, place = delinearize(within, [self.rows, self.columns * self.stripe])
        top = stripe * self.stripe
        column, down = delinearize(place, [self.columns, (self.rows - top).at_most(self.stripe)])
        return entry, top + down, column

    def _starts(self, entry: Int, row: Int, part: Int) -> dict[Expr, Int]:
        structure, sizes, dims = self.structure, self.tiles.sizes, self.structure.dims
        starts = dict(zip(structure.batch, delinearize(entry, self.sizes), strict=True))
        starts[dims[ROWS]] = row * sizes[ROWS]
        for name, count in zip(structure.problem.columns, self.parts, strict=True):
            starts[dims[name]] = part.at_most(count - 1) * sizes[name]
        return starts | {dims[name]: self.builder.integer(0) for name in structure.problem.heads}

    def _longest_first(self, row: Int) -> Int:
        """So that short tiles fill the gaps at the end."""
        return self.rows - 1 - row if any(bound.slopes[0] > 0 for bound in self.skippable) else row


def _stripe_height(problem: Problem, tile: Mapping[str, int], hardware: Hardware, resident: int) -> int:
    """In tiles. It is 1 where one row of tiles after another reads as little from memory."""
    if problem.is_chain or problem.extent(ROWS).typical <= tile[ROWS]:
        return 1
    columns = problem.columns[0]
    together = hardware.units // hardware.chiplets * resident
    is_narrow = problem.extent(columns).typical ** 2 <= together * tile[ROWS] * tile[columns]
    if is_narrow or _streamed_bytes(problem) <= hardware.cache_bytes // hardware.chiplets // 4:
        return 1
    return 1 << round(math.log2(max(1, together * tile[columns] / tile[ROWS])) / 2)


def _streamed_bytes(problem: Problem) -> int:
    """What every tile of rows reads alike, in one batch entry."""
    return problem.repeats * sum(
        math.prod(problem.extent(name).typical for name in p.other.dims) * p.other.element_bytes
        for p in problem.products
    )


def _in_one_range_for_each(number: Int, total: Int, sets: Int) -> Int:
    """Renumbers workgroups that are dealt to `sets` in turn, so that each set's are consecutive."""
    builder = number.builder
    number, total, sets = (builder.integer(each, "i32") for each in (number, total, sets))
    turn, share = number // sets, total // sets
    which, left_over = number - turn * sets, total - share * sets
    # The first sets get one more, where the total is no multiple.
    return builder.integer(which * share + which.at_most(left_over) + turn)


def _greatest_common_divisor(value: Int, number: int) -> Int:
    builder = value.builder
    value, found = builder.integer(value, "i32"), builder.constant(1, "i32")
    for divisor in (each for each in range(2, _MOST_SETS + 1) if number % each == 0):
        divides = (value // divisor * divisor).compare("eq", value)
        found = builder.select(divides, builder.constant(divisor, "i32"), found)
    return Int(builder, found)


def _batch_run_together(structure: Structure, hardware: Hardware) -> int:
    """The most batch entries, counted from the innermost, whose streams fit in half a chiplet's cache."""
    streamed = [term.other for term in structure.terms]
    problem, together, room = structure.problem, 1, hardware.cache_bytes // hardware.chiplets // 2
    size = _streamed_bytes(problem)
    for each in reversed(structure.batch):
        count = extent_of(each.size).size
        if count is None:
            break
        shared = all(each not in operand.dims for operand in streamed)
        fitting = (n for n in range(min(count, 1024), 0, -1) if count % n == 0)
        taken = next(n for n in fitting if n == 1 or shared or n * size <= room)
        together, size = together * taken, size * (1 if shared else taken)
        if taken < count:
            break
    # It must also divide what one set of chiplets gets, whatever the dynamic sizes are.
    static = math.prod(extent_of(each.size).size or 1 for each in structure.batch)
    return math.gcd(together, static // math.gcd(static, hardware.chiplets))


def delinearize(number: Int, sizes: Sequence[Int]) -> list[Int]:
    """In 32 bits, since GPUs divide slowly in 64."""
    builder, indices = number.builder, []
    number = builder.integer(number, "i32")
    for size in reversed(sizes[1:]):
        divisor = builder.integer(size, "i32")
        indices.append(builder.integer(number % divisor))
        number = number // divisor
    return [builder.integer(number), *reversed(indices)] if sizes else []
