"""What can be told of a FlexAttention block mask, whose tables the FX importer leaves out.

Only the `mask_mod` reaches the op. That is all of a mask from `create_block_mask`, but the blocks of a mask
from `BlockMask.from_kv_blocks` have their own say. If the mask was made inside the model, the ops that made
its tables are still there with nothing reading them, and show which kind it was. Every `BlockMask` ends by
transposing its tables, which scatters (`index_put`) and then sorts:

    no block mask          one count of 1 and one index of 0                    -> scatter -> sort
    create_block_mask      mask -> sums of blocks -> comparison -> sum and sort -> scatter -> sort
    from_kv_blocks         any other counts and indices                         -> scatter -> sort
"""

from __future__ import annotations

from collections.abc import Container
from typing import Literal

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.formula.expr import Unsupported
from layout_passes.importing.torch_ops import (
    ANNOTATIONS,
    CASTS,
    FLEX_ATTENTION,
    LIST,
    Tensor,
    family_of,
    is_tensor,
    items_of,
    operator_name,
)
from layout_passes.ir.walking import children, defining_op, producers_in, terminator, users

UNMADE_MASK = "torch.layout_passes.flex_unmade_mask"
"""Our export puts it where `create_block_mask` evaluates a mask of dynamic length. It has no value."""
_SORT = "torch.aten.argsort.stable"
_COPIES = (*CASTS, "clone", "contiguous", "unsqueeze", "view", "_unsafe_view", "reshape")
_REMEDY = "say which keys are visible in a mask_mod, and make the block mask with create_block_mask"


def check_block_mask(attention: ir.Operation, mask_mod: ir.Block, unread: Container[ir.Operation]) -> None:
    """Raises Unsupported if the block mask may hide or show keys that its `mask_mod` does not."""
    earlier = children(attention.block)
    earlier = earlier[: earlier.index(attention)]
    ends = {op: tables for op in earlier if op in unread and (tables := _transposed_tables(op))}
    origins = {op: _origin(*tables) for op, tables in ends.items()}
    # Tables that are transposed twice were taken from one block mask to make another.
    if "tables" in origins.values() or len(set(ends.values())) < len(ends):
        raise Unsupported(
            f"the model makes a block mask from tables, which the importer leaves out; {_REMEDY}"
        )
    # A call without a block mask makes its own, after the call before it.
    start = max((place + 1 for place, op in enumerate(earlier) if op.name == FLEX_ATTENTION), default=0)
    if _is_default(mask_mod) and "constant" not in map(origins.get, earlier[start:]):
        raise Unsupported(
            f"its block mask has no mask_mod, and the importer leaves out the blocks; {_REMEDY}, or pass "
            "block_mask=None if none is hidden"
        )


def _is_default(mask_mod: ir.Block) -> bool:
    """Whether it reads no index, as PyTorch's `noop_mask`, whose only use of one is to call `new_ones`."""
    ops = producers_in(mask_mod, terminator(mask_mod).operands)
    readers = [op for op in ops if any(isinstance(each, ir.BlockArgument) for each in op.operands)]
    return all(op.name.startswith("torch.aten.new_") for op in readers)


def _source(value: ir.Value, skipped: Container[str] = _COPIES) -> ir.Value:
    """What `value` was before the ops of the skipped families."""
    while (op := defining_op(value)) is not None and family_of(op) in skipped:
        value = op.operands[0]
    return value


def _made_by(value: ir.Value, *families: str) -> ir.Operation | None:
    op = defining_op(_source(value))
    return op if op is not None and family_of(op) in families else None


def _transposed_tables(op: ir.Operation) -> tuple[ir.Value, ir.Value] | None:
    """The counts and the indices of the block mask whose transposition ends in `op`."""
    chain = producers_in(op.block, [op.operands[0]]) if operator_name(op) == _SORT else []
    scatters = [each for each in chain if "index_put" in each.name]
    if not scatters:
        return None
    # The columns that it scatters to are where(arange < counts, indices, a spare column).
    columns = items_of(scatters[-1].operands[1])[-1]
    choice = _made_by(columns, "where")
    is_listed = choice and _made_by(choice.operands[0], "lt")
    if choice is None or is_listed is None:
        return columns, columns
    return _source(is_listed.operands[1]), _source(choice.operands[1])


def _origin(counts: ir.Value, indices: ir.Value) -> Literal["constant", "mask_mod", "tables"]:
    """A constant mask is that of a call without one, or what `create_block_mask` makes of `noop_mask`."""
    if _made_by(counts, "ones") and _made_by(indices, "zeros"):
        return "constant" if Tensor.of(indices).shape == (1,) * 4 else "tables"
    total, order = _made_by(counts, "sum"), _made_by(indices, "argsort")
    if total is None or order is None or _source(total.operands[0]) != _source(order.operands[0]):
        return "tables"
    mask = _summed_mask(order.operands[0])
    if mask is None:
        return "tables"
    maker = defining_op(mask)
    is_unmade = maker is not None and operator_name(maker) == UNMADE_MASK  # Our export has checked that one.
    return "constant" if is_unmade or _made_by(mask, "new_ones", "ones") else "mask_mod"


def _summed_mask(flags: ir.Value) -> ir.Value | None:
    """The mask whose full or partial blocks `flags` marks, if they are found as `create_block_mask` does."""
    if both := _made_by(flags, "__and__", "bitwise_and"):
        first, second = map(_summed_mask, both.operands)
        return first if first == second else None
    comparison = _made_by(flags, "eq", "gt", "lt")
    sums = comparison and _made_by(comparison.operands[0], "sum")
    blocks = sums and _made_by(sums.operands[0], "permute")
    if blocks is None or Tensor.of(blocks.result).rank != 6:
        return None
    return _source(blocks.operands[0], (*_COPIES, "expand", "pad", "constant_pad_nd"))


def unread_ops(function: ir.Operation) -> dict[ir.Operation, None]:
    """The ops whose results nothing needs, such as those of a block mask, with the last one first."""
    unread: dict[ir.Operation, None] = {}
    for op in reversed(walk(function)):
        readers = users(*op.results)
        notes = [user for user in readers if user.name in ANNOTATIONS and user.operands[0] in op.results]
        if _is_pure(op) and all(user in unread or user in notes for user in readers):
            unread |= dict.fromkeys([*readers, op])
    return unread


def _is_pure(op: ir.Operation) -> bool:
    name = operator_name(op)
    if name in (LIST, UNMADE_MASK):
        return True
    gives_data = all(is_tensor(each) or str(each.type) == "!torch.int" for each in op.results)
    return bool(name.startswith(("torch.aten.", "torch.prims.")) and len(op.results) and gives_data)
