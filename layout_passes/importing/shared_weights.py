"""Has a batch matmul read weights that the whole batch shares where they are.

PyTorch's `linear` on a batch of sequences arrives as `batch_matmul(x, broadcast(transpose(weights)))`. With a
batch of 1, IREE keeps a transposed copy of every weight. With a dynamic batch, it writes one for each
sequence, in every call.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import linalg

from layout_passes.base import FunctionPass
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.trace import indexing_maps, loops_of
from layout_passes.graph.dispatches import has_user_config
from layout_passes.ir.builder import Builder
from layout_passes.ir.rewriting import replace_op
from layout_passes.ir.tensors import loop_maps
from layout_passes.ir.walking import body_of, defined_by, is_shaped, ops_named, terminator

__all__ = ["ShareWeights"]

BATCH_MATMUL = "linalg.batch_matmul"


@dataclass(frozen=True)
class ShareWeights(FunctionPass):
    """Fold a broadcast over the batch, and a transposition before it, into a batch matmul's indexing maps."""

    name = "share-weights"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        for op in ops_named(function, BATCH_MATMUL):
            if len(op.results) == 1 and op.parent == function and not has_user_config(op):
                with op.location:
                    _share(op)
        yield from ()


def _share(op: ir.Operation) -> None:
    *inputs, init = zip(op.operands, map(loops_of, indexing_maps(op)), strict=True)
    sources = [_source(*each) for each in inputs]
    # Only the batch may go, and one operand must keep it.
    shared = [
        0 in loops and set(used) == set(loops) - {0}
        for (_, loops), (_, used) in zip(inputs, sources, strict=True)
    ]
    if sum(shared) != 1 or not all(0 in loops for _, loops in inputs):
        return
    inputs[shared.index(True)] = sources[shared.index(True)]
    # Through a generic, IREE would move the split into heads, and so leave a tile only one head wide.
    values, used = zip(*inputs, init, strict=True)
    maps = loop_maps(indexing_maps(op)[0].n_dims, used)
    contract = Builder.before(op).make(linalg.ContractOp, [op.result.type], values[:2], values[2:], maps)
    if "cast" in op.attributes:
        contract.attributes["cast"] = op.attributes["cast"]
    body_of(op).append_to(contract.regions[0])
    replace_op(op, contract.results)


def _source(value: ir.Value, loops: list[int]) -> tuple[ir.Value, list[int]]:
    """What `value` is a broadcast or a transposition of, and the loops that index that."""
    while op := defined_by(value, "linalg.generic", "linalg.transpose", "linalg.broadcast"):
        block, maps = body_of(op), indexing_maps(op)
        is_copy = len(maps) == 2 and terminator(block).operands[0] == block.arguments[0]
        if not (
            is_copy
            and is_shaped(op.operands[0])
            and maps[0].is_projected_permutation
            and maps[1].is_permutation
        ):
            break
        own = dict(zip(loops_of(maps[1]), loops, strict=True))
        value, loops = op.operands[0], [own[loop] for loop in loops_of(maps[0])]
    return value, loops
