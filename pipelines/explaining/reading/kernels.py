"""Reads one function: its launch, anchors, contractions, changes of layout and shared buffers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from iree.compiler import ir

from layout_passes.anchoring.anchor_tracing import AnchorTracer
from layout_passes.base import walk
from layout_passes.dialect.compute_ops import SoftmaxStepOp
from layout_passes.dialect.declared_op import DeclaredOp
from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.launch import Launch
from layout_passes.dialect.lowering_config import DERIVED_THREAD_CONFIG
from layout_passes.dialect.memory_ops import CopyOp, ReadOp
from layout_passes.dialect.to_layout import TO_LAYOUT, Anchor
from layout_passes.guards.planned_kernel import PlannedKernel, anchors_of, anchors_on, layout_of
from layout_passes.guards.roles import in_place_read
from layout_passes.ir.kernel import KernelContext
from layout_passes.ir.walking import element_type, symbol_name, users
from layout_passes.isa import BULK_COPY, READS
from layout_passes.pipelines.explaining.model import (
    BufferReport,
    Change,
    Contraction,
    KernelReport,
    TileReport,
)
from layout_passes.pipelines.explaining.reading.buffers import iree_buffers, planned_buffer
from layout_passes.pipelines.explaining.reading.contractions import TiledProduct, location_of
from layout_passes.pipelines.explaining.reading.sources import Origins, price_of
from layout_passes.tiling.planned_pass import product_numbers

_ATTENTION_NAMES = (("Q", "K", "scores"), ("P", "V", "output"))
_WIDEST_SUBGROUP = 64


def read_launch(function: ir.Operation, arch: str | None = None) -> KernelReport:
    """A kernel with nothing in it yet. `arch` stands in where the function names no target."""
    found = KernelContext.of(function)
    launch, hardware = found.launch or Launch(), found.hardware
    return KernelReport(
        name=symbol_name(function),
        location=location_of(function),
        target=found.target.arch if found.target else arch,
        pipeline=found.launch.pipeline_name if found.launch else None,
        subgroups=launch.subgroup_count,
        subgroup_size=launch.subgroup_size,
        product=hardware.name if hardware and hardware.name != hardware.arch else None,
        units=hardware.units if hardware else None,
    )


def read_anchored(
    function: ir.Operation, arch: str | None = None, was_attention: bool = False
) -> KernelReport:
    """Of a function on tensors or vectors. Raises LayoutError for an anchor that has no meaning."""
    return _KernelReader(function, read_launch(function, arch)).read(was_attention)


class _KernelReader:
    def __init__(self, function: ir.Operation, kernel: KernelReport) -> None:
        self.kernel, self.surroundings = kernel, KernelContext.of(function)
        self.hardware = self.surroundings.hardware or HARDWARE.get(kernel.target or "")
        self.ops = walk(function)
        self.anchors = [op for op in self.ops if op.name == TO_LAYOUT]
        self.producers = 0
        if self.surroundings.planned and DeclaredOp.among(self.ops):
            self.producers = PlannedKernel.of(function, "layout-explain").producers  # Verifies the tile ops.
        layouts = list(map(layout_of, self.anchors))
        self.subgroups = max(
            [(kernel.subgroups or 1) - self.producers, *(layout.subgroup_count for layout in layouts)]
        )
        widths = [layout.lane_count for layout in layouts if layout.lane_count <= _WIDEST_SUBGROUP]
        self.lanes = (
            kernel.subgroup_size or (self.hardware and self.hardware.subgroup_size) or max([1, *widths])
        )
        self.sources = Origins()
        self.tiles: dict[ir.Operation, TileReport] = {}
        self.named: dict[str, TileReport] = {}

    def read(self, was_attention: bool) -> KernelReport:
        contractions = self._contractions(was_attention)
        self._name_the_rest()
        changes = tuple(dict.fromkeys(self._changes()))
        buffers = self._buffers(self.hardware, changes) if self.hardware else []
        flat = ", ".join(tile.name for tile in self.named.values() if tile.lanes > self.lanes)
        note = f"These layouts span more than a subgroup, so their lane numbers are thread numbers: {flat}."
        return replace(
            self.kernel,
            notes=(note,) * bool(flat) + tuple(self._notes_on_nominal_anchors()),
            contractions=contractions,
            anchors=tuple(self.named.values()),
            changes=changes,
            buffers=tuple(dict.fromkeys(buffers)),
        )

    def _notes_on_nominal_anchors(self) -> Iterator[str]:
        in_place = [anchor for anchor in self.anchors if in_place_read(anchor.result)]
        copies = (copy for copy in CopyOp.among(self.ops) if copy.path == BULK_COPY.name)
        in_bulk = [anchor for copy in copies for anchor in anchors_of(copy.tile)]
        for anchors, meaning in (
            (
                in_place,
                "The matrix cores read these from shared memory, so no lane holds them",
            ),
            (in_bulk, "The copy engine loads these. Lanes would hold them so only on another path"),
        ):
            if anchors:
                yield f"{meaning}: {', '.join(dict.fromkeys(self.tiles[each].name for each in anchors))}."

    def _name(self, anchor: ir.Operation, name: str, axes: tuple[str, ...] = ()) -> str:
        """Anchors that repeat one tile, as in a prefetch or a peeled loop, share a name."""
        if anchor not in self.tiles:
            layout, kind = layout_of(anchor), element_type(anchor.result)
            axes = axes if len(axes) == layout.rank else tuple(f"dim {dim}" for dim in range(layout.rank))
            base, number = name, 1
            while name in self.named and (self.named[name].layout, self.named[name].type) != (layout, kind):
                name = f"{base} ({(number := number + 1)})"
            # IREE's copies to shared memory number all threads of the workgroup as lanes.
            is_flat = layout.lane_count > self.lanes
            threads = (layout.subgroup_count, layout.lane_count) if is_flat else (self.subgroups, self.lanes)
            if self.producers and any(map(CopyOp.of, users(anchor.result))):
                threads = self.producers, self.lanes
            tile = TileReport(name, layout, *threads, axes, kind, location_of(anchor))
            self.tiles[anchor] = self.named.setdefault(name, tile)
        return self.tiles[anchor].name

    def _contractions(self, was_attention: bool) -> tuple[Contraction, ...]:
        products = [each for op in self.ops if (each := TiledProduct.of(op, self.surroundings.planned))]
        # A pipelined loop repeats its products in the prologue and the epilogue, and may reorder them.
        numbers = product_numbers([each.nest.op for each in products])
        ranks, tracer = sorted(set(numbers)), AnchorTracer()
        count = len(ranks)
        has_softmax = any(op.name in ("math.exp", "math.exp2", SoftmaxStepOp.name) for op in self.ops)
        is_attention = (count == 2 and has_softmax) or (count <= 2 and was_attention)
        found: dict[int, Contraction] = {}
        for number, product in zip(map(ranks.index, numbers), products, strict=True):
            suffix = str(number + 1) if count > 1 else ""
            names = _ATTENTION_NAMES[number] if is_attention else [letter + suffix for letter in "ABC"]
            op, operands = product.nest.op, list[str | None]()
            for name, index in zip(names, product.order, strict=True):
                reaches = [tracer.source(op.operands[index], fused=op.name == "vector.contract")]
                if index == 2:
                    reaches = [*(tracer.sinks(op.results[0]) or ()), *reaches]
                anchors = [reach.anchor for reach in reaches if reach and reach.anchor]
                given = [self._name(anchor, name, self._axes(product, index, anchor)) for anchor in anchors]
                operands.append(given[0] if given else None)
            found.setdefault(number, product.described("{2} = {0}·{1}".format(*names), tuple(operands)))
        return tuple(found[number] for number in range(count))

    @staticmethod
    def _axes(product: TiledProduct, index: int, anchor: ir.Operation) -> tuple[str, ...]:
        """Packing keeps the order of an operand's dimensions. Anything else may have transposed them."""
        op = product.nest.op
        is_direct = anchor.result == op.operands[index] or anchor.operands[0] == op.results[0]
        return product.axes(index) if is_direct or op.name != "vector.contract" else ()

    def _name_the_rest(self) -> None:
        """An anchor that fills or drains a buffer is named after the tile on the other side."""
        for read in (read for read in ReadOp.among(self.ops) if read.buffer.phase == "loop"):
            for anchor in anchors_on(read.result):  # Those of products have their names already.
                self._name(anchor, read.buffer.operand, ("M", "N")[-read.result.type.rank :])
        for anchor in self.anchors:
            for source in self.sources.of(anchor.operands[0]):
                if (before := source.reach.anchor) is None:
                    continue
                if source.through_shared and (tile := self.tiles.get(anchor)):
                    self._name(before, f"{tile.name} as loaded", tile.axes)
                elif tile := self.tiles.get(before):
                    suffix = "as stored" if source.through_shared else "finished"
                    self._name(anchor, f"{tile.name.removesuffix(' finished')} {suffix}", tile.axes)
        alike: dict[tuple[object, ...], int] = {}
        for anchor in (anchor for anchor in self.anchors if anchor not in self.tiles):
            key = (layout_of(anchor), anchor.result.type)
            self._name(anchor, f"tile {alike.setdefault(key, len(alike) + 1)}")

    def _changes(self) -> Iterator[Change]:
        for anchor in self.anchors:
            tile, sources = self.tiles[anchor], self.sources.of(anchor.operands[0])
            # A mask or a bias that is loaded on the way does not move the tile.
            for source in [each for each in sources if each.reach.anchor] or sources:
                before = self.tiles[source.reach.anchor].name if source.reach.anchor else None
                price, reason = price_of(source, anchor, tile.axes, self.surroundings.planned)
                if before != tile.name or price != "free":
                    yield Change(before, tile.name, price, reason)

    def _buffers(self, hardware: Hardware, changes: tuple[Change, ...]) -> list[BufferReport]:
        if self.surroundings.planned:
            return list(self._planned_buffers(hardware))
        kinds = {self.tiles[op].name: Anchor.from_op(op).shared_memory_conversion for op in self.anchors}
        # Other promotions, such as a DMA, have a swizzle that IREE picks later.
        if any(kind not in (None, DERIVED_THREAD_CONFIG) for kind in kinds.values()):
            return []
        readers = dict.fromkeys(self.named[change.to] for change in changes if change.price == "shared")
        launch = self.surroundings.launch
        may_pad = not (launch and launch.option("no_reduce_shared_memory_bank_conflicts"))
        return iree_buffers([tile for tile in readers if tile.layout.rank > 1], hardware, may_pad)

    def _planned_buffers(self, hardware: Hardware) -> Iterator[BufferReport]:
        copies = {copy.memref: copy for copy in CopyOp.among(self.ops)}
        for read in ReadOp.among(self.ops):
            copy, readers = copies.get(read.memref), anchors_on(read.result)
            if (
                copy
                and readers
                and not read.transposes
                and read.instruction in READS
                and (writers := anchors_of(copy.tile))
            ):
                yield planned_buffer(copy, read, self.tiles[writers[0]], self.tiles[readers[0]], hardware)
