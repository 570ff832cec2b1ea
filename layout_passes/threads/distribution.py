"""Turns a planned kernel's tiles into what each thread does with its share of them.

It goes through the ops in order, and keeps the `Registers` of each tile that has a layout. A tile that has
none yet, such as a load, is made only when an op asks for it in a layout. So `to_layout(load)` becomes loads
of just the elements that the anchor gives this thread, and nothing is ever converted that could have been
loaded in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith

from layout_passes.dialect.compute_ops import AcrossLanesOp, AnyOp, WithinLanesOp
from layout_passes.dialect.global_ops import LoadOp, StoreOp
from layout_passes.dialect.memory_ops import (
    BufferOp,
    CopyOp,
    HalfBarrierOp,
    ReadOp,
    SharedOp,
    StepOp,
    TransposedReadOp,
    WaitOp,
)
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.packing_ops import RepeatOp, ScaleOp, SpreadOp, UnpackOp
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.trace import indexing_maps
from layout_passes.guards.lane_shares import sources_of_shares
from layout_passes.guards.planned_kernel import (
    PlannedKernel,
    coarsened_layout,
    intrinsic_of,
    is_product,
    layout_of,
    refusal,
    source_of,
)
from layout_passes.guards.synchronisation import BARRIER
from layout_passes.ir.builder import Int
from layout_passes.ir.walking import body_of, children, defining_op, users
from layout_passes.isa import COPY_PATHS, READS
from layout_passes.threads.cross_lane import Undistributable, across_lanes, converted, lane_masks
from layout_passes.threads.elementwise import Body, chain_within_lane, create, reduce_within_lane
from layout_passes.threads.global_memory import GlobalTile
from layout_passes.threads.inference import Inference, joined, loops_by_operand
from layout_passes.threads.matrix_cores import multiply
from layout_passes.threads.registers import Registers, Thread, natural_fragments
from layout_passes.threads.shared_memory import SharedBuffer
from layout_passes.threads.unpacking import ScaledRegisters, repeated, unpacked
from layout_passes.tiling.planned_pass import starts_anew

__all__ = ["Distribution"]

_LARGE_COPY = 32  # Registers.
_COMBINERS = {"max": "arith.maxnumf", "sum": "arith.addf"}
_PAUSES = (WaitOp.name, BARRIER)
_NO_LAYOUT = "no anchor decides the layout of a tile; anchor it"


class Distribution:
    """`buffers` are by the results of the kernel's buffer ops."""

    def __init__(self, kernel: PlannedKernel, thread: Thread, buffers: dict[ir.Value, SharedBuffer]) -> None:
        self.builder = builder = thread.builder
        self.thread, self.buffers = thread, buffers
        self.counts: dict[ir.Value, ir.Value] = {}  # Integers of its own, which loops and branches hand on.
        self.sources_of_shares = sources_of_shares(kernel)
        family = self.thread.family
        steps = [step.op.block for step in kernel.all(StepOp) if step.loop is not None]
        on_matrix_cores = [block for block in steps if any(map(intrinsic_of, children(block)))]
        self.interleaved = on_matrix_cores if family.hides_vector_work else []
        barrier = family.counted_barrier if kernel.all(HalfBarrierOp) else family.barrier
        self.held: dict[ir.Value, Registers] = {}
        self.inference = Inference(self.held)
        self.handlers: dict[str, Callable[[ir.Operation], None]] = {
            "linalg.generic": self._generic,
            "scf.for": self._loop,
            "scf.if": self._branch,
            TO_LAYOUT: self._anchor,
            StoreOp.name: lambda op: self._store(StoreOp(op)),
            CopyOp.name: lambda op: self._copy(CopyOp(op)),
            WithinLanesOp.name: lambda op: self._within_lanes(WithinLanesOp(op)),
            AcrossLanesOp.name: lambda op: self._across_lanes(AcrossLanesOp(op)),
            AnyOp.name: lambda op: self._any(AnyOp(op)),
            StepOp.name: lambda op: self._step(StepOp(op)),
            WaitOp.name: lambda op: family.wait_for_copies(builder, WaitOp(op).spared),
            HalfBarrierOp.name: lambda op: family.half_barrier(self.thread, HalfBarrierOp(op).half),
            BARRIER: lambda _: barrier(builder),
            # The users of these take up their meaning.
            **dict.fromkeys(
                (
                    "tensor.empty",
                    LoadOp.name,
                    ReadOp.name,
                    TransposedReadOp.name,
                    BufferOp.name,
                    RepeatOp.name,
                    ScaleOp.name,
                    UnpackOp.name,
                ),
                lambda _: None,
            ),
        }

    def run(self, ops: Sequence[ir.Operation]) -> None:
        """Replaces `ops` with code at the builder's point."""
        self._emit(ops)
        for op in reversed([op for op in ops if op.name in self.handlers]):
            op.erase()

    def _emit(self, ops: Sequence[ir.Operation]) -> None:
        for place, op in enumerate(ops):
            if op.name in _PAUSES:
                # The next access works out its address first, while other subgroups catch up.
                for access in SharedOp.among([each for each in ops[place:] if each.name not in _PAUSES][:1]):
                    self._buffer(access)
            if op.name not in self.handlers:  # Scalar code is the same in every thread.
                self.builder.point.insert(op.detach_from_parent())
                continue
            try:
                with op.location:
                    self.handlers[op.name](op)
            except (Undistributable, Unsupported) as reason:
                raise refusal(op, str(reason)) from None

    def _buffer(self, access: SharedOp) -> SharedBuffer:
        return self.builder.once(access.op, lambda: self.buffers[access.memref].for_step(access.step))

    def _source(self, read: ReadOp) -> SharedBuffer:
        return replace(self._buffer(read), layout=read.layout)

    def registers(self, tile: ir.Value, layout: NestedLayout | None = None) -> Registers:
        """A thread's share of a tile. One that no anchor decides is made in the layout asked for."""
        layout = layout or self.inference.layout_of(tile)
        if layout is None:
            raise Undistributable(_NO_LAYOUT)
        if tile in self.held:
            return converted(self.held[tile], layout)
        return self.builder.once((tile, layout), lambda: self._on_demand(tile, layout))

    def _on_demand(self, tile: ir.Value, layout: NestedLayout) -> Registers:
        op = defining_op(tile)
        if load := LoadOp.of(op):
            return GlobalTile(self.thread, load).load(layout)
        if read := ReadOp.of(op):
            return self._source(read).read(layout, READS[read.instruction])
        if spread := SpreadOp.of(op):
            if list(layout.shape) != tile.type.shape:
                raise Undistributable(
                    f"the layout of a {spread.name} must not overhang its tile; make it fit"
                )
            held = self.registers(spread.tile, coarsened_layout(spread.op, layout, spread.factors))
            if isinstance(spread, ScaleOp):
                exponents = self.registers(
                    spread.exponents, coarsened_layout(spread.op, layout, spread.group)
                )
                return ScaledRegisters(spread, held, exponents, layout)
            return (
                unpacked(spread, held, layout)
                if isinstance(spread, UnpackOp)
                else repeated(spread, held, layout)
            )
        if op is not None and op.name == TO_LAYOUT:
            return self.registers(op.operands[0], layout)
        if op is None or op.name != "linalg.generic":
            raise Undistributable(
                f"{op.name if op else 'an argument'} gives no elements; load or compute the tile"
            )
        return self._body(op, layout).mapped()

    def _body(self, op: ir.Operation, layout: NestedLayout) -> Body:
        maps = loops_by_operand(op)

        def operand(position: int) -> Registers | ir.Value:
            value = op.operands[position]
            is_tile = isinstance(value.type, ir.ShapedType)
            return self.registers(value, layout.project(maps[position])) if is_tile else value

        return Body(self.thread, op, maps, layout, operand, in_pairs=op.block in self.interleaved)

    def _step(self, step: StepOp) -> None:
        """The first read works out its address before the copies and barriers that hold it up."""
        for read in ReadOp.among(children(step.op.block))[:1]:
            if read.step is not None and read.step == step.number:
                self._buffer(read)

    def _anchor(self, op: ir.Operation) -> None:
        used_by = users(op.result)
        if LoadOp.of(defining_op(op.operands[0])) and all(map(CopyOp.of, used_by)):
            # Loaded by the copy itself, a large tile need not sit in registers all at once.
            return
        held = self.registers(op.operands[0], layout_of(op))
        # Reads may wait for their use if it is a product in this block. `verify-barriers` allows for that.
        is_used_here = all(user.block == op.block and is_product(user) for user in used_by)
        self.held[op.result] = (
            held if is_used_here or isinstance(held, ScaledRegisters) else held.regrouped(held.grouping())
        )

    def _generic(self, op: ir.Operation) -> None:
        maps, loops = loops_by_operand(op), indexing_maps(op)[0].n_dims
        layout = joined([self.inference.loop_axis(op, loop) for loop in range(loops)]) if loops else None
        reduces = loops > len(maps[-1])
        if intrinsic := intrinsic_of(op):
            operands = [self.registers(value) for value in op.operands]
            by_blocks = self.thread.family.hides_vector_work and starts_anew(op)
            self.held[op.result] = multiply(intrinsic, operands, maps, by_blocks)
        elif layout is not None and (reduces or not all(map(AnyOp.of, users(op.result)))):
            body = self._body(op, layout)
            self.held[op.result] = body.reduced() if reduces else body.mapped()
        elif reduces:
            raise Undistributable(_NO_LAYOUT)

    def _within_lanes(self, op: WithinLanesOp) -> None:
        def combine(a: ir.Value, b: ir.Value) -> ir.Value:
            return create(self.thread, name, a.type, [a, b], {})

        name, tile = _COMBINERS[op.kind], self.registers(op.tile)
        start = self.registers(op.start, tile.layout.project([0]))
        if op.kind == "max" and self.thread.family.has_max3:
            fragments = chain_within_lane(tile, start, combine).items()
        else:
            shares = reduce_within_lane(self.thread, tile.terms(), [0], combine)
            fragments = {rows: combine(start.take(rows), share) for rows, share in shares.items()}.items()
        self.held[op.result] = Registers(self.thread, start.layout, start.element, fragments)

    def _across_lanes(self, op: AcrossLanesOp) -> None:
        def combine(a: ir.Value, b: ir.Value) -> ir.Value:
            return self.builder.pure(name, a.type, a, b)

        name, shares = _COMBINERS[op.kind], self.registers(op.shares)
        layouts = [self.inference.layout_of(each.tile) for each in self.sources_of_shares[op.op]]
        masks, *others = (lane_masks(layout, 1) if layout else [] for layout in layouts)
        if any(other != masks for other in others):
            raise Undistributable("its shares are of rows that lie in different lanes; give them one layout")
        wholes = (
            (each, across_lanes(self.thread, shares.take(each), masks, combine)) for each in shares.grouping()
        )
        self.held[op.result] = Registers(self.thread, shares.layout, shares.element, wholes)

    def _any(self, op: AnyOp) -> None:
        """Flags that nothing else uses are joined as they are computed, so that few are held at once."""
        test, layout = defining_op(op.flags), self.inference.layout_of(op.flags)
        if op.flags in self.held or layout is None or test is None:
            terms = self.registers(op.flags).terms()
        else:
            terms = self._body(test, layout).terms()
        (found,) = reduce_within_lane(
            self.thread, terms, [], partial(self.builder.value, arith.OrIOp)
        ).values()
        op.result.replace_all_uses_with(
            self.thread.family.in_any_lane(self.thread, self.thread.extract(found, 0))
        )

    def _store(self, store: StoreOp) -> None:
        GlobalTile(self.thread, store).store(self.registers(store.tile))

    def _copy(self, copy: CopyOp) -> None:
        buffer, path = self._buffer(copy), COPY_PATHS[copy.path]
        layout, source = self.inference.layout_of(copy.tile), source_of(copy)
        assert layout is not None  # The guards have seen its anchor.
        if path.is_async and source is not None:
            path.start(GlobalTile(self.thread, source), layout, buffer)
            return
        buffer.write(self.registers(copy.tile), layout)
        if (
            copy.tile not in self.held
            and layout.register_count * buffer.layout.element_bytes >= 4 * _LARGE_COPY
        ):
            # The next copy should not start before this one has freed its registers.
            self.thread.family.keep_loads_below(self.builder)

    def _flattened(self, tiles: Sequence[ir.Value], like: Sequence[Registers | None]) -> list[ir.Value]:
        vectors: list[ir.Value] = []
        for tile, model in zip(tiles, like, strict=True):
            vectors += map(self.registers(tile, model.layout).take, model.fragments) if model else [tile]
        return [*vectors, *self.counts.values()]

    def _adopt(
        self, tiles: Sequence[ir.Value], like: Sequence[Registers | None], vectors: Sequence[ir.Value]
    ) -> None:
        rest = iter(vectors)
        for tile, model in zip(tiles, like, strict=True):
            if model is None:
                tile.replace_all_uses_with(next(rest))
                continue
            fragments = [(elements, next(rest)) for elements in model.fragments]
            self.held[tile] = Registers(self.thread, model.layout, model.element, fragments)
        self.counts = dict(zip(self.counts, rest, strict=True))

    def _models(self, op: ir.Operation, tiles: Sequence[ir.Value]) -> list[Registers | None]:
        """`tiles` as they enter a loop or bypass a branch, grouped as all that takes their place will be.

        None stands for a scalar.
        """
        models: list[Registers | None] = []
        for result, tile in zip(op.results, tiles, strict=True):
            if not isinstance(tile.type, ir.RankedTensorType):
                models.append(None)
                continue
            held = self.registers(tile, self.inference.layout_of(result))
            models.append(
                held.regrouped(held.grouping() if tile in self.held else natural_fragments(held.layout))
            )
        self.inference.axis.cache_clear()
        return models

    def _block(self, op: ir.Operation, like: Sequence[Registers | None]) -> list[ir.Value]:
        *ops, terminator = children(body_of(op))
        self._emit(ops)
        return self._flattened(list(terminator.operands), like)

    def _loop(self, op: ir.Operation) -> None:
        (start, stop, _, *initial), (counter, *carried) = op.operands, body_of(op).arguments
        like = self._models(op, initial)

        def step(new_counter: Int, vectors: list[ir.Value]) -> list[ir.Value]:
            counter.replace_all_uses_with(new_counter.value)
            self._adopt(carried, like, vectors)
            return self._block(op, like)

        loop = self.builder.loop(
            Int(self.builder, start), Int(self.builder, stop), self._flattened(initial, like), step
        )
        self._adopt(list(op.results), like, list(loop.results))

    def _branch(self, op: ir.Operation) -> None:
        unchanged = list(op.regions[1].blocks[0].operations[-1].operands) if len(op.results) else []
        like = self._models(op, unchanged)
        branch = self.builder.branch(
            op.operands[0], lambda: self._block(op, like), self._flattened(unchanged, like)
        )
        self._adopt(list(op.results), like, list(branch.results))
