"""Checks a call's arrays against one another, by PyTorch's rules. Each check raises AttentionError."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from layout_passes.pipelines.attention.settings import Settings
from layout_passes.pipelines.attention.variant import (
    COLUMN,
    DEPTH,
    FURTHEST,
    GROUP,
    KEY,
    LONGEST,
    ROW,
    ROW_STATISTICS,
)
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime.memory import FP8, ITEM_BYTES, ArrayLayout, Shape
from layout_passes.planning.limits import LARGEST_HEAD, TILE_REACH

__all__ = [
    "FLOATS",
    "NO_SEEDS",
    "VAST_MASKS",
    "CausalMask",
    "broadcasts",
    "check_head_sizes",
    "check_matrices",
    "check_others",
    "check_reach",
    "check_types",
    "leading_sizes",
]

FLOATS = ("float16", "bfloat16", "float32")
VAST_MASKS = ("bfloat16", "float32")
"""The types for which `Variant.has_vast_mask`."""
NO_SEEDS = (
    "dropout_p is not 0, and dropout takes its seeds from PyTorch's generator: pass torch tensors and let "
    "autograd run the backward pass, or pass 0"
)

_LARGEST_TILE = {GROUP: 512, ROW: 512, **dict.fromkeys((KEY, DEPTH, COLUMN), LARGEST_HEAD)}


class CausalMask(NamedTuple):
    """A mask that no memory holds: the triangle whose diagonal meets `corner`."""

    corner: Literal["upper left", "lower right"]
    rows: int | None = None
    keys: int | None = None

    def check(self, rows: int, keys: int, settings: Settings) -> None:
        """Against the arrays' lengths. A mask without any of its own fits all."""
        if settings.is_causal:
            raise AttentionError("attn_mask is a CausalBias and is_causal=True is given too: drop one")
        # With other lengths, what PyTorch computes depends on its back end.
        if self.rows is not None and (self.rows, self.keys) != (rows, keys):
            raise AttentionError(
                f"attn_mask is a CausalBias for {self.rows} queries and {self.keys} keys, but "
                f"there are {rows} and {keys}: make it with those lengths"
            )


def broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def check_types(operands: Mapping[str, ArrayLayout], settings: Settings) -> None:
    dtype = operands["query"].dtype
    for name in ("key", "value", "output", "grad_output"):
        allowed = (dtype, *FP8) if name in ("key", "value") else (dtype,)
        if name in operands and operands[name].dtype not in allowed:
            raise AttentionError(f"query is {dtype} but {name} is {operands[name].dtype}: give them one type")
    if dtype not in FLOATS:
        raise AttentionError(
            f"query, key and value are {dtype}: convert them to float16, bfloat16 or float32"
        )
    for name in ROW_STATISTICS:
        if name in operands and operands[name].dtype != "float32":
            raise AttentionError(
                f"{name} is {operands[name].dtype}, but must be float32, as the forward pass gave it"
            )
    if bool(settings.dropout) != ("seeds" in operands):
        raise AttentionError(NO_SEEDS)
    if "seeds" in operands and operands["seeds"].dtype != "int64":
        raise AttentionError(f"seeds is {operands['seeds'].dtype}, but must be int64")
    if mask := operands.get("attn_mask"):
        if mask.dtype not in (of_masks := dict.fromkeys(("bool", "float32", dtype))):
            raise AttentionError(f"attn_mask is {mask.dtype}, but must be {' or '.join(of_masks)}")
        if settings.is_causal:
            raise AttentionError("attn_mask and is_causal=True are both given: put the triangle in the mask")


def check_head_sizes(query: ArrayLayout, key: ArrayLayout) -> None:
    if query.shape[-1] != key.shape[-1]:
        raise AttentionError(
            f"query {query.shape} and key {key.shape} differ in head size: the last dimensions must be equal"
        )


def check_matrices(query: ArrayLayout, key: ArrayLayout, value: ArrayLayout) -> None:
    for name, operand in (("query", query), ("key", key), ("value", value)):
        if len(operand.shape) < 2:
            raise AttentionError(f"{name} has shape {operand.shape}, but needs a length and a head size")
    check_head_sizes(query, key)
    if key.shape[-2] != value.shape[-2]:
        raise AttentionError(
            f"key {key.shape} and value {value.shape} differ in length: their dimensions -2 must be equal"
        )
    if query.shape[-1] == 0:
        raise AttentionError(f"query has shape {query.shape}, but its head size must be at least 1")


def leading_sizes(
    shapes: Mapping[str, Shape], operands: Mapping[str, ArrayLayout], is_grouped: bool
) -> list[int]:
    """The batch sizes and the number of query heads, after broadcasting."""
    columns = [list(sizes) for sizes in zip(*(shape[:-2] for shape in shapes.values()), strict=True)]
    heads, *others = columns[-1]
    divides = all(count == heads or (count and heads % count == 0) for count in others)
    if is_grouped:
        if flat := [name for name in shapes if len(operands[name].shape) < 3]:
            raise AttentionError(f"enable_gqa=True needs a dimension of heads, and {flat[0]} has none")
        if not divides:
            raise AttentionError(
                f"query has {heads} heads, key {others[0]} and value {others[1]}: with enable_gqa=True "
                "the last two must divide the first"
            )
        columns[-1] = [heads]
    distinct = [set(sizes) - {1} for sizes in columns]
    if any(len(sizes) > 1 for sizes in distinct):
        listed = ", ".join(f"{name} {operands[name].shape}" for name in shapes)
        could_group = len(distinct[-1]) > 1 and divides
        hint = "; for fewer key heads than query heads, pass enable_gqa=True" if could_group else ""
        raise AttentionError(f"the batch and head dimensions of {listed} do not broadcast{hint}")
    return [min(sizes, default=1) for sizes in distinct]


def check_others(
    operands: Mapping[str, ArrayLayout], scores: Shape, output: Shape, lse: Shape, seeds: Shape
) -> None:
    if (mask := operands.get("attn_mask")) and not broadcasts(mask.shape, scores):
        raise AttentionError(f"attn_mask {mask.shape} does not broadcast to the scores' shape {scores}")
    shapes = {"output": output, "grad_output": output, "seeds": seeds, **dict.fromkeys(ROW_STATISTICS, lse)}
    for name, wanted in shapes.items():
        if name in operands and operands[name].shape != wanted:
            raise AttentionError(f"{name} has shape {operands[name].shape}, but these inputs give {wanted}")


def check_reach(
    name: str, operand: ArrayLayout, strides: Mapping[str, int], sizes: Mapping[str, int], rows: Sequence[str]
) -> None:
    """`rows` are the loops that a tile's rows run along."""
    item, remedy = ITEM_BYTES[operand.dtype], "pass a contiguous copy"
    if min(strides.values()) < 0:
        raise AttentionError(
            f"{name} has the strides {operand.strides}, and kernels take no negative one: {remedy}"
        )
    if operand.skew % item:
        raise AttentionError(f"{name} does not start at a multiple of its {item}-byte elements: {remedy}")
    if max(operand.shape, default=0) > LONGEST:
        raise AttentionError(
            f"{name} has shape {operand.shape}, and no size may be above {LONGEST}: split the call"
        )
    if max(strides.values()) > FURTHEST:
        raise AttentionError(
            f"{name} has the strides {operand.strides}, and none may be above 2^48: {remedy}"
        )
    tiled = (*rows, KEY, DEPTH, COLUMN)
    reach = sum(strides.get(loop, 0) * min(sizes[loop], _LARGEST_TILE[loop]) for loop in tiled)
    if reach > min(LONGEST, TILE_REACH // item):
        if name == "attn_mask":  # Its rows are this far apart even when it is contiguous.
            remedy += ", or fewer queries at a time"
        raise AttentionError(
            f"{name}'s strides {operand.strides} spread one tile further than 32 bits reach: {remedy}"
        )
