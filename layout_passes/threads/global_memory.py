"""One thread's loads and stores of a tile in global memory. Nothing outside the tile's sizes is touched.

Say a tile of 64x64 has only 40 rows inside its tensor, and a lane's next run is in row 48. The run's place is
`48 * stride + column`, and it is not valid, as 48 is not below 40. On AMD its index is then moved past the
end of the buffer resource, where a load gives zero and a store is dropped. On NVIDIA a load reads the tile's
first element and discards it, and a store is branched around.

In a tile with pages, an access starts from its page's offset. A buffer resource serves a whole subgroup, so
where its lanes may be in different pages, AMD does as NVIDIA does.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, memref, vector

from layout_passes.dialect.declared_op import constant_of
from layout_passes.dialect.global_ops import GlobalOp
from layout_passes.dialect.hardware import bits_of
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.formula.expr import wrapped
from layout_passes.ir.builder import Int
from layout_passes.ir.walking import element_type, users
from layout_passes.isa.traffic import Elements, global_width, groups_of, highest_origin, inside
from layout_passes.planning.limits import TILE_REACH
from layout_passes.threads.pages import offset_of_page, page_and_place
from layout_passes.threads.registers import Registers, Thread

__all__ = ["GlobalTile", "Place"]


@dataclass(frozen=True)
class Place:
    """Where one access goes. `valid` is None if it is always inside the tile."""

    memref: ir.Value
    index: ir.Value
    valid: ir.Value | None
    start: ir.Value  # Of the tile or the page, which a load may read in its place.


class GlobalTile:
    """The tile of a load or a store."""

    def __init__(self, thread: Thread, access: GlobalOp) -> None:
        self.thread, self.binding, self.offset = thread, access.binding, access.offset
        self.shape, self.element = tuple(access.tile.type.shape), element_type(access.tile)
        self.minor, self.run, self.backward = access.minor, access.run, access.backward
        self.page = access.page
        self.sizes, self.strides = (
            tuple(map(_number_or_value, each)) for each in (access.sizes, access.strides)
        )
        if access.starts:
            self._cut_from_plane(access)

    def _cut_from_plane(self, access: GlobalOp) -> None:
        builder = self.thread.builder
        starts, sizes, strides = (
            [builder.integer(x) for x in each] for each in (access.starts, access.sizes, access.strides)
        )
        steps = (start * stride for start, stride in zip(starts, strides, strict=True))
        self.offset = self.offset if self.page else sum(steps, builder.integer(self.offset)).value
        dims = zip(sizes, starts, self.shape, strict=True)
        self.sizes = tuple((size - start).at_most(tile).value for size, start, tile in dims)

    def runs(self, layout: NestedLayout) -> list[Elements]:
        """The groups of a thread's elements that one access moves."""
        minor, width = self.minor, global_width(layout, self.shape, self.minor, self.run)
        per_dim = [
            groups_of(layout.register_offsets(d), width if d == minor else 1) for d in range(layout.rank)
        ]
        return [tuple(itertools.product(*block)) for block in itertools.product(*per_dim)]

    def _word(self, number: ir.Value | int) -> Int | int:
        return number if isinstance(number, int) else self.thread.builder.integer(number, "i32")

    def place(
        self,
        layout: NestedLayout,
        elements: Elements,
        position: Sequence[Int | int] | None = None,
        only_if: Sequence[ir.Value] = (),
    ) -> Place:
        """`position` overrides the coordinates that the layout gives the thread."""
        thread, builder = self.thread, self.thread.builder
        highest = [highest_origin(layout, dim) + elements[0][dim] for dim in range(layout.rank)]
        if position is None and all(high < size for high, size in zip(highest, self.shape, strict=True)):
            # Kept apart from the thread's origin, the offsets end up in the instruction.
            origin, offsets = thread.origin(layout), elements[0]
        else:
            highest = list(self.shape) if position else highest
            origin = tuple(position or inside(layout, elements, self.shape, thread.subgroup, thread.lane))
            offsets = (0,) * layout.rank
        strides, checks = [self._word(stride) for stride in self.strides], list(only_if)
        for dim, size in enumerate(self.sizes):
            may_be_past = not isinstance(size, int) or (size < self.shape[dim] and highest[dim] >= size)
            if may_be_past and dim != self._cut_off_dim():
                checks.append(
                    builder.integer(origin[dim], "i32").compare("lt", self._word(size) - offsets[dim])
                )
        valid = builder.all_of(checks) if checks else None
        start, is_shared = self.offset, True
        if self.page:
            whole = all(high < size for high, size in zip(highest, self.shape, strict=True))
            numbers, origin, offsets = page_and_place(
                self.shape, self.page, layout if whole else None, origin, offsets
            )
            start = offset_of_page(builder, self.offset, numbers).value
            is_shared = all(isinstance(number, int) for number in numbers)
        own, fixed = (sum(a * b for a, b in zip(each, strides, strict=True)) for each in (origin, offsets))
        if thread.hardware.buffer_loads and is_shared:
            index = builder.integer(own + self._behind() + fixed, "i32").value
            if valid is not None:
                at_2_gib = wrapped((1 << 34) // bits_of(self.element), "i32")
                index = builder.select(valid, index, builder.constant(at_2_gib, "i32"))
            resource = self._resource(start)
            return Place(
                resource, builder.value(arith.IndexCastUIOp, builder.type("index"), index), None, start
            )
        place = Int(builder, start) + builder.integer(own) + builder.integer(fixed)
        # A page past the tile's end may be anywhere, but the first is in the tensor.
        first = offset_of_page(builder, self.offset, [0] * layout.rank).value if self.page else start
        return Place(self.binding, place.value, valid, first)

    def _behind(self) -> Int | int:
        """How many elements the tile's lowest address lies before its first element."""
        builder = self.thread.builder
        total: Int | int = 0
        for dim in self.backward:
            size, stride = (builder.integer(each[dim], "i32") for each in (self.sizes, self.strides))
            total = total - stride.at_most(0) * (size - 1).at_least(0)
        return total

    def _cut_off_dim(self) -> int | None:
        """The dimension whose size the end of the buffer resource checks, at no cost to the lanes.

        Each of its rows must end before the next one starts.
        """
        if not self.thread.hardware.buffer_loads or len(self.shape) != 2 or self.page:
            return None
        major = 1 - self.minor
        between, along, size = self.strides[major], self.strides[self.minor], self.sizes[major]
        if not (isinstance(between, int) and isinstance(along, int)) or (
            isinstance(size, int) and size >= self.shape[major]
        ):
            return None
        are_apart = 0 <= along * (self.shape[self.minor] - 1) < between
        fits = between * self.shape[major] * bits_of(self.element) <= TILE_REACH * 8
        return major if are_apart and fits and bits_of(self.element) >= 8 else None

    def _valid_bytes(self) -> ir.Value:
        builder, dim = self.thread.builder, self._cut_off_dim()
        if dim is None:
            return builder.constant(TILE_REACH, "i64")
        row_bytes = self._word(self.strides[dim]) * (bits_of(self.element) // 8)
        # Clamping the rows would make a median of three, and that takes the resource to vector registers.
        size = (builder.integer(self.sizes[dim], "i32") * row_bytes).at_least(0)
        return builder.value(arith.ExtUIOp, builder.type("i64"), size.value)

    def _resource(self, offset: ir.Value) -> ir.Value:
        """A buffer resource that starts at the tile, so that offsets fit in 32 bits in any binding.

        It covers at most `TILE_REACH` bytes, so an access at 2 GiB falls outside.
        """
        builder = self.thread.builder

        def make() -> ir.Value:
            length = builder.constant(TILE_REACH * 8 // bits_of(self.element), "index")
            start = Int(builder, offset) - (builder.integer(self._behind()) if self.backward else 0)
            whole, unknown = self.binding.type, ir.ShapedType.get_dynamic_size()
            onward = ir.MemRefType.get(
                [unknown], whole.element_type, ir.StridedLayoutAttr.get(unknown, [1]), whole.memory_space
            )
            rest = builder.make(
                memref.ReinterpretCastOp,
                onward,
                self.binding,
                [start.value],
                [length],
                [],
                [unknown],
                [unknown],
                [1],
            ).result
            reach = self._valid_bytes()
            return builder.make(amdgpu.FatRawBufferCastOp, rest, validBytes=reach, resetOffset=True).result

        return builder.once(
            (
                "resource",
                self.binding,
                offset,
                self._valid_bytes(),
                self.backward and (self.backward, self.sizes, self.strides),
            ),
            make,
        )

    def _alignment(self, elements: Elements) -> int:
        return len(elements) * bits_of(self.element) // 8

    def load(self, layout: NestedLayout) -> Registers:
        is_stored, fragments = any(not len(op.results) for op in users(self.binding) if GlobalOp.of(op)), []
        for elements in self.runs(layout):
            place, result = self.place(layout, elements), self.thread.vector_type(len(elements), self.element)
            fragments.append((elements, self._loaded(place, result, self._alignment(elements), is_stored)))
        return Registers(self.thread, layout, self.element, fragments)

    def _loaded(self, place: Place, result: ir.VectorType, alignment: int, is_stored: bool) -> ir.Value:
        builder = self.thread.builder

        def load(index: ir.Value) -> ir.Value:
            return builder.make(vector.LoadOp, result, place.memref, [index], alignment=alignment).result

        if place.valid is None:
            return load(place.index)
        if is_stored:  # Reading the first element instead would race with the thread that stores it.
            zeros = builder.constant(0, self.element, result.shape[0])
            return builder.branch(place.valid, lambda: [load(place.index)], [zeros]).result
        loaded = load(builder.select(place.valid, place.index, place.start))
        return builder.select(place.valid, loaded, builder.constant(0, self.element, result.shape[0]))

    def store(self, held: Registers) -> None:
        # Lanes that share a row may have rounded its sum differently, so one alone writes it.
        builder, is_owner = self.thread.builder, self.thread.is_first_lane(held.layout)
        for elements in self.runs(held.layout):
            place, values = self.place(held.layout, elements, only_if=is_owner), held.take(elements)
            operands = values, place.memref, [place.index]
            store = partial(builder.make, vector.StoreOp, *operands, alignment=self._alignment(elements))
            builder.only_if(place.valid, store)


def _number_or_value(value: ir.Value) -> ir.Value | int:
    number = constant_of(value)
    return value if number is None else number
