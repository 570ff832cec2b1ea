"""Sets of lanes. A mask is a boolean array over (workgroup, lane) that broadcasts, or None for all lanes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from layout_passes.simulator.llvm.types import Array

Mask = Array | None

ALL: Array = np.ones((1, 1), bool)
NONE: Array = np.zeros((1, 1), bool)


def both(mask: Mask, other: Array) -> Array:
    return other if mask is None else mask & other


def union(masks: Iterable[Mask]) -> Array:
    lanes = NONE
    for mask in masks:
        if mask is None:
            return ALL
        lanes = mask if lanes is NONE else lanes | mask
    return lanes


def any_along(flags: Array, axis: int, keepdims: bool = False) -> Array:
    return np.asarray(flags.any(axis=axis, keepdims=keepdims))


def simplified(mask: Array) -> Mask:
    """The same lanes, without the axes along which the mask does not vary."""
    if mask.shape[1] > 1 and (mask == mask[:, :1]).all():
        mask = mask[:, :1]
    if mask.shape[0] > 1 and (mask == mask[:1]).all():
        mask = mask[:1]
    return None if mask.size == 1 and mask[0, 0] else mask


def factored(mask: Mask) -> tuple[Mask, Mask]:
    """Some workgroups, and the lanes that are set in each of them. If those differ, None and `mask`."""
    if mask is None or mask.shape[1] == 1:
        return mask, None
    if len(mask) == 1:
        return None, mask
    groups, lanes = any_along(mask, 1, keepdims=True), any_along(mask, 0, keepdims=True)
    if np.count_nonzero(mask) != np.count_nonzero(groups) * np.count_nonzero(lanes):
        return None, mask
    return simplified(groups), None if lanes.all() else lanes


def first(mask: Array) -> tuple[int, int]:
    """The workgroup and lane of the first entry that is set."""
    group, lane = np.unravel_index(mask.argmax(), mask.shape)[:2]
    return int(group), int(lane)


def at(value: Array, group: int, lane: int) -> Any:
    """What one lane holds of an array that broadcasts over (workgroup, lane)."""
    return value[group if value.shape[0] > 1 else 0, lane if value.shape[1] > 1 else 0]


def spread(value: Array, groups: int, lanes: int) -> Array:
    if value.shape[0] == groups and value.shape[1] == lanes:
        return value
    return np.broadcast_to(value, (groups, lanes, *value.shape[2:]))


def merge(mask: Array, new: Any, old: Any) -> Any:
    """`new` in the lanes of `mask` and `old` in the others."""
    if new is old:
        return new
    if isinstance(new, tuple):
        return tuple(merge(mask, *members) for members in zip(new, old, strict=True))
    return np.where(mask[..., None], new, old)
