"""Rotates the loop over the stream, so that the next tiles are fetched while these are used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.builder import Builder, Int
from layout_passes.tiling.shared_tiles import SharedTile, is_async
from layout_passes.tiling.tile_ops import (
    LOAD,
    STORE,
    WORKGROUP_MEMORY,
    PlannedKernel,
    PlannedPass,
    at_step,
    body_of,
    children,
    element_type,
    erase_unused,
    mark,
    marked,
    producers_in,
    sliced,
    users,
)

__all__ = ["Overlap"]


@dataclass(frozen=True)
class Overlap(PlannedPass):
    """Fetch the next step's tiles during this one: into registers, or straight into a second buffer."""

    name = "overlap"

    def rewrite(self, kernel: PlannedKernel) -> None:
        buffers = kernel.choice("buffers", 1)
        for loop in kernel.with_role("stream") if buffers else ():
            order = children(body_of(loop))
            tiles = [tile for tile in SharedTile.all_in(kernel) if tile.store in order]
            if tiles:
                _Rotation(loop, buffers).run(sorted(tiles, key=lambda tile: order.index(tile.load)))


class _Rotation:
    def __init__(self, loop: ir.Operation, buffers: int) -> None:
        self.loop, self.buffers, self.block = loop, buffers, body_of(loop)
        self.before = Builder.before(loop)
        self.start, self.stop = (Int(self.before, bound) for bound in list(loop.operands)[:2])

    def run(self, tiles: list[SharedTile]) -> None:
        """`tiles` are in the order in which a step reads them."""
        old = producers_in(self.block, [tile.store.operands[0] for tile in tiles])
        order = children(self.block)
        below_stores = order[max(order.index(tile.store) for tile in tiles) + 1]
        copied = [tile for tile in tiles if is_async(tile.store)]
        carried = [tile for tile in tiles if not is_async(tile.store)]
        if self.buffers > 1:
            self._copy_ahead(copied, Builder.before(below_stores))
        elif copied and copied[0] == tiles[0] and (later := self._read_after_product(tiles)):
            # With one buffer each, the first product's tile is refilled while the second's is read.
            self._copy_ahead(copied[:1], Builder.before(later))
        self._fetch_ahead(carried, Builder.before(below_stores))
        erase_unused(old)
        _read_last(self.loop)

    def _read_after_product(self, tiles: list[SharedTile]) -> ir.Operation | None:
        """The op after the first tile's product, if another tile is read later than that."""
        order, product = children(self.block), users(tiles[0].reader.result)[0]
        return order[order.index(product) + 1] if order.index(tiles[-1].load) > order.index(product) else None

    def _counter(self, builder: Builder) -> Int:
        return Int(builder, self.block.arguments[0])

    def _slots(self, tile: SharedTile) -> ir.Value:
        """The buffer, with a leading dimension of copies if it gets more than one."""
        old = tile.alloc
        if self.buffers == 1:
            return old.result
        shaped = old.result.type
        stacked = ir.MemRefType.get(
            [self.buffers, *shaped.shape], shaped.element_type, None, shaped.memory_space
        )
        kept = {name: old.attributes[name] for name in old.attributes}
        slots = Builder.before(old).op(old.name, [stacked], (), kept).result
        for op, position in ((tile.store, 1), (tile.load, 0)):
            op.operands[position] = self._slot(slots, self._counter(Builder.before(op)))
        old.erase()
        return slots

    def _slot(self, slots: ir.Value, step: Int) -> ir.Value:
        if self.buffers == 1:
            return slots
        _, rows, columns = slots.type.shape
        one = f"memref<{rows}x{columns}x{element_type(slots)}, strided<[{columns}, 1], offset: ?>, {WORKGROUP_MEMORY}>"
        offsets = [step % self.buffers, 0, 0]
        return sliced(
            step.builder, "memref.subview", one, slots, offsets, [1, rows, columns], [1, 1, 1]
        ).result

    def _copy_ahead(self, tiles: Sequence[SharedTile], inside: Builder) -> None:
        slots = [self._slots(tile) for tile in tiles]

        def copy_if_there(step: Int, ahead: int) -> None:
            def copy() -> list[ir.Value]:
                for tile, buffer in zip(tiles, slots, strict=True):
                    value = at_step(self.loop, tile.store.operands[0], step)
                    store = step.builder.op(STORE, (), [value, self._slot(buffer, step)])
                    mark(store, copy=marked(tile.store, "copy"), ahead=ahead)
                return []

            step.builder.branch(step.compare("lt", self.stop), copy)

        if tiles:
            copy_if_there(self.start, 0)
            copy_if_there(self._counter(inside) + 1, 1)
        for tile in tiles:
            tile.store.erase()

    def _fetch_ahead(self, tiles: Sequence[SharedTile], inside: Builder) -> None:
        if not tiles:
            return
        # The last step fetches its own tiles again, which costs less than a branch around the loads.
        following = (self._counter(inside) + 1).at_most(self.stop - 1)
        firsts, nexts = (
            [at_step(self.loop, tile.store.operands[0], step) for tile in tiles]
            for step in (self.start, following)
        )
        for tile, first in zip(tiles, firsts, strict=True):
            self._slots(tile)
            tile.store.operands[0] = self.block.add_argument(first.type, self.loop.location)
        terminator = children(self.block)[-1]
        Builder.before(terminator).op("scf.yield", (), [*terminator.operands, *nexts])
        terminator.erase()
        old, operands = self.loop, [*self.loop.operands, *firsts]
        kept = {name: old.attributes[name] for name in old.attributes}
        self.loop = self.before.op(
            "scf.for", [value.type for value in operands[3:]], operands, kept, regions=1
        )
        self.block.append_to(self.loop.regions[0])
        for result, replacement in zip(old.results, self.loop.results, strict=False):
            result.replace_all_uses_with(replacement)
        old.erase()


def _read_last(loop: ir.Operation) -> None:
    """Reads staged operands after the first fetch is under way, so that the two share one wait."""
    siblings = children(loop.block)
    for op in siblings[: siblings.index(loop)]:
        if op.name == LOAD and op.operands[0].owner.name == "memref.alloc":
            for moved in (op, *users(op.result)):
                moved.move_before(loop)
