"""Keeps IREE from folding a broadcast into an attention where that changes what a loop means.

Only the indexing maps say which loops are the head and which the keys. With a head of (h1, h2), folding a
broadcast along h2 into the query leaves h2 in the key alone, and it becomes a loop over keys. IREE sees this
coming only if all of the head or all of the keys would go.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import flow

from layout_passes.anchoring.attention_loops import attentions
from layout_passes.anchoring.loop_nest import LoopNest
from layout_passes.base import FunctionPass
from layout_passes.diagnostics import Diagnostic
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import DISPATCHES, RESHAPES
from layout_passes.ir.tensors import dynamic_sizes, opaque
from layout_passes.ir.walking import body_of, children, defining_op, reassociation, shape
from layout_passes.repairs.several_results import broadcasts_of_accumulations


@dataclass(frozen=True)
class KeepBroadcasts(FunctionPass):
    """Keep unfused a broadcast along part of an attention's head or keys, or of a sum taken in place.

    Needs a host function on builtin tensors, before IREE forms dispatches.
    """

    name = "keep-broadcasts"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        for op, position in [*self.affected(function), *broadcasts_of_accumulations(function)]:
            operand = op.operands[position]
            with op.location:
                builder = Builder.before(op)
                kept = opaque(builder, operand)
                op.operands[position] = builder.value(
                    flow.TensorTieShapeOp, kept, dynamic_sizes(builder, operand)
                )
        yield from ()

    @staticmethod
    def affected(function: ir.Operation) -> Iterator[tuple[ir.Operation, int]]:
        """Attention ops, with the position of such an operand. IREE folds nothing inside a dispatch."""
        for attention in attentions(function):
            if attention.op.parent.name in DISPATCHES:
                continue
            for position, loops in enumerate(attention.maps[:3]):
                groups = (
                    {axis for axis, loop in enumerate(loops) if loop in summed}
                    for summed in (attention.head, attention.keys)
                )
                if any(_is_partly_broadcast(attention.op.operands[position], axes) for axes in groups):
                    yield attention.op, position


def _is_partly_broadcast(tensor: ir.Value, axes: set[int]) -> bool:
    """Whether the ops behind `tensor` repeat their input along some of `axes`, but not along all."""
    while axes and (op := defining_op(tensor)) is not None:
        axes = {axis for axis in axes if shape(tensor)[axis] != 1}
        if op.name in RESHAPES:
            groups = reassociation(op)
            if op.name == "tensor.collapse_shape":
                axes = {axis for number in axes for axis in groups[number]}
            else:
                axes = {number for number, group in enumerate(groups) if axes.intersection(group)}
        elif (nest := LoopNest.of(op)) and _only_moves(nest):
            loops = {nest.maps[1][axis] for axis in axes}
            kept = {axis for axis, loop in enumerate(nest.maps[0]) if loop in loops}
            if 0 < len(kept) < len(axes):
                return True
            axes = kept
        elif op.name not in ("tensor.cast", "tensor.extract_slice") or _changes_rank(op):
            return False
        tensor = op.operands[0]
    return False


def _only_moves(nest: LoopNest) -> bool:
    """A copy, a transpose or a broadcast."""
    is_unary = nest.op.name.startswith("linalg.") and len(nest.maps) == 2 and not nest.reductions
    return is_unary and len(children(body_of(nest.op))) == 1


def _changes_rank(op: ir.Operation) -> bool:
    return len(shape(op.operands[0])) != len(shape(op.result))
