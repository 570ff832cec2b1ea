"""Brings a kernel down to the few ops that distribution knows, and refuses any other."""

from __future__ import annotations

import functools

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.dialect.compute_ops import BandMaskOp
from layout_passes.dialect.declared_op import PREFIX, constant_of
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.guards.planned_kernel import PlannedKernel, refusal
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.rewriting import replace_op
from layout_passes.ir.tensors import elementwise, loop_index
from layout_passes.ir.walking import children, element_type, users
from layout_passes.isa.ptx import pinned
from layout_passes.threads.elementwise import index_part

__all__ = ["simplify"]

_ON_TILES = ("linalg.generic", TO_LAYOUT, "tensor.empty", "scf.for", "scf.if", "scf.yield")
_FAR = 1 << 30  # A corner beyond this decides the whole tile, so the rest can be done in 32 bits.


def simplify(kernel: PlannedKernel) -> None:
    """Raises LayoutError."""
    for body in dict.fromkeys(op.block for op in kernel.ops("arith.sitofp")):
        _add_offsets_last(body)
    for op in walk(kernel.function)[1:]:
        has_tiles = any(isinstance(value.type, ir.RankedTensorType) for value in (*op.operands, *op.results))
        if not has_tiles and not len(op.regions):
            continue
        with op.location:
            if mask := BandMaskOp.of(op):
                replace_op(op, [_as_arithmetic(mask, kernel)])
            elif op.name == "arith.select" and not isinstance(op.operands[0].type, ir.RankedTensorType):
                replace_op(op, [_as_branch(op)])
            elif problem := _problem(op):
                raise refusal(op, f"this {op.name} cannot be distributed: {problem}; rewrite it")


def _add_offsets_last(body: ir.Block) -> None:
    """For a bias from positions: `(lane's origin + tile's start) + element's offset`.

    Given the element's index first, LLVM keeps each distance from the diagonal in a register of its own.
    """
    for index in (op for op in children(body) if op.name == "linalg.index"):
        for total in (
            op for op in users(index.result) if op.name == "arith.addi" and op.operands[0] == index.result
        ):
            builder, loop = Builder.before(total), index.attributes["dim"].value
            with total.location:
                origin, offset = (
                    Int(builder, index_part(builder, loop, part)) for part in ("origin", "offset")
                )
                replace_op(total, [(origin + Int(builder, total.operands[1]) + offset).value])


def _as_branch(select: ir.Operation) -> ir.Value:
    """`canonicalize` makes such a select of a branch that only picks a tile."""
    condition, chosen, otherwise = select.operands
    return Builder.before(select).branch(condition, lambda: [chosen], [otherwise]).result


def _as_arithmetic(mask: BandMaskOp, kernel: PlannedKernel) -> ir.Value:
    """To spare the vector unit, it compares one sum for the lane with a constant for each element.

    In a single sum, LLVM keeps each element's index in a register throughout the loop.
    """
    builder, edges = Builder.before(mask.op), mask.edges

    def body(value: ir.Value, *corners: ir.Value) -> ir.Value:
        if kernel.spares_vector_unit:
            parts = [[index_part(builder, loop, part) for part in ("origin", "offset")] for loop in (0, 1)]
        else:
            parts = [[loop_index(builder, loop), 0] for loop in (0, 1)]
        indices = [[builder.integer(part, "i32") for part in index] for index in parts]
        sides = []
        for edge, corner in zip(edges, corners, strict=True):
            margin = builder.integer(Int(builder, corner).at_most(_FAR).at_least(-_FAR), "i32")
            least = builder.integer(0, "i32")
            for (origin, offset), slope in zip(indices, edge.slopes, strict=True):
                if slope:
                    margin, least = margin + origin * slope, least - offset * slope
            sides.append((margin, least))
        if kernel.producers and len(edges) > 1 and len({edge.slopes[1] for edge in edges}) == 1:
            # All cut a row from the same side, as a causal mask and a length do. The nearest decides.
            (_, row), (_, column) = indices
            margins = (margin + row * edge.slopes[0] for (margin, _), edge in zip(sides, edges, strict=True))
            sides = [(functools.reduce(Int.at_most, margins), 0 - column * edges[0].slopes[1])]
        conditions = []
        for margin, least in sides:
            if kernel.producers:  # Or LLVM would make the comparisons in every step, ahead of their branch.
                margin = Int(builder, pinned(builder, [margin.value])[0])
            conditions.append(margin.compare("ge", least))
        return builder.select(builder.all_of(conditions), value, mask.fill)

    inputs = [(mask.tile, range(2)), *((edge.corner, range(0)) for edge in edges)]
    return elementwise(builder, inputs, mask.tile.type.shape, element_type(mask.tile), body).result


def _problem(op: ir.Operation) -> str | None:
    if op.name not in _ON_TILES:
        known = f"a planned kernel's tiles are computed by {', '.join(_ON_TILES[:-1])} and our tile ops only"
        return None if op.name.startswith(PREFIX) else known
    tiles = [each.type for each in op.results if op.name[:3] != "scf" or isinstance(each.type, ir.ShapedType)]
    if not all(isinstance(each, ir.RankedTensorType) and each.has_static_shape for each in tiles):
        return "its results must be tiles of a static shape"
    if op.name == "linalg.generic" and len(op.results) != 1:
        return "it must have one result"
    if op.name == "scf.for" and constant_of(op.operands[2]) != 1:
        return "its step must be 1"
    if op.name == "scf.if" and any(len(block.operations) > 1 for block in op.regions[1].blocks):
        return "its else may only pass values on"
    return None
