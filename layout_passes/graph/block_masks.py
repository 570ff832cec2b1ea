"""What can be told of a FlexAttention block mask, whose tables the FX importer leaves out.

Only the `mask_mod` reaches the op. That is all of a mask from `create_block_mask`, but the blocks of a mask
from `BlockMask.from_kv_blocks` have their own say. If the mask was made inside the model, the ops that made
its tables are still there with nothing reading them, and show which kind it was. Every `BlockMask` ends by
transposing its tables, which scatters (`index_put`) and then sorts:

    no block mask          zeros   -> scatter -> sort
    create_block_mask      sort    -> scatter -> sort
    from_kv_blocks         tables  -> scatter -> sort
"""

from __future__ import annotations

from collections.abc import Container
from typing import Literal

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.formula.expr import Unsupported
from layout_passes.graph.torch_ops import FLEX_ATTENTION, Tensor, is_tensor, operator_name
from layout_passes.tiling.tile_ops import children, producers_in, users

__all__ = ["check_block_mask", "unread_ops"]

_SORT = "torch.aten.argsort.stable"
_ANNOTATIONS = ("torch.aten._assert_tensor_metadata", "torch.bind_symbolic_shape")
_REMEDY = "say which keys are visible in a mask_mod, and make the block mask with create_block_mask"


def check_block_mask(attention: ir.Operation, mask_mod: ir.Block, unread: Container[ir.Operation]) -> None:
    """Raises Unsupported if the block mask may hide or show keys that its `mask_mod` does not."""
    earlier = children(attention.block)
    earlier = earlier[: earlier.index(attention)]
    if any(_origin(op) == "tables" for op in earlier if op in unread):
        raise Unsupported(
            f"the model makes a block mask from tables, which the importer leaves out; {_REMEDY}"
        )
    # A call without a block mask makes its own, after the call before it.
    start = max((place + 1 for place, op in enumerate(earlier) if op.name == FLEX_ATTENTION), default=0)
    if _is_default(mask_mod) and not any(_origin(op) == "absent" for op in earlier[start:] if op in unread):
        raise Unsupported(
            f"its block mask has no mask_mod, and the importer leaves out the blocks; {_REMEDY}, or pass "
            "block_mask=None if none is hidden"
        )


def _is_default(mask_mod: ir.Block) -> bool:
    """Whether it reads no index, as PyTorch's `noop_mask`, whose only use of one is to call `new_ones`."""
    ops = producers_in(mask_mod, children(mask_mod)[-1].operands)
    readers = [op for op in ops if any(isinstance(each, ir.BlockArgument) for each in op.operands)]
    return all(op.name.startswith("torch.aten.new_") for op in readers)


def _origin(op: ir.Operation) -> Literal["absent", "mask_mod", "tables"] | None:
    """Where the block mask came from whose transposition ends in `op`. None for any other op."""
    chain = producers_in(op.block, [op.operands[0]]) if operator_name(op) == _SORT else []
    scatters = [each for each in chain if "index_put" in each.name]
    if not scatters:
        return None
    sources = producers_in(op.block, [scatters[-1].operands[1]])
    if any(operator_name(each) == _SORT for each in sources):
        return "mask_mod"
    is_empty = any(
        each.name == "torch.aten.zeros" and Tensor.of(each.result).shape == (1,) * 4 for each in sources
    )
    return "absent" if is_empty else "tables"


def unread_ops(function: ir.Operation) -> dict[ir.Operation, None]:
    """The ops whose results nothing needs, such as those of a block mask, with the last one first."""
    unread: dict[ir.Operation, None] = {}
    for op in reversed(walk(function)):
        readers = [user for result in op.results for user in users(result)]
        notes = [user for user in readers if user.name in _ANNOTATIONS and user.operands[0] in op.results]
        if _is_pure(op) and all(user in unread or user in notes for user in readers):
            unread |= dict.fromkeys([*readers, op])
    return unread


def _is_pure(op: ir.Operation) -> bool:
    name = operator_name(op)
    if name in ("torch.prim.ListConstruct", "torch.aten.size.int"):
        return True
    is_aten = name.startswith(("torch.aten.", "torch.prims."))
    return bool(is_aten and len(op.results) and all(map(is_tensor, op.results)))
