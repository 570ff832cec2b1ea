"""Chooses into how many parts a call's keys are split, from what the host knows: no length but the longest.

Each chunk then splits its own keys evenly into that many parts, or into fewer if a part would have under
`least` keys. So a short sequence in a batch of long ones stays whole.
"""

from __future__ import annotations

from typing import NamedTuple

__all__ = ["KEY_GRAIN", "MOST_PARTS", "Split", "split_as_asked", "split_for_decode", "split_for_prefill"]

KEY_GRAIN = 64
"""A part is a multiple of this, so that few tiles straddle two."""

MOST_PARTS = 256

_WORKGROUPS_PER_UNIT = 6
_LONGEST_PART = 2048
_MOST_ROUNDS = 8
_SHORTEST_PREFILL_PART = 1024
_MOST_PARTIAL_BYTES = 256 << 20


class Split(NamedTuple):
    parts: int
    least: int


def _at_most(parts: int, keys: int) -> Split:
    """With no part left empty by the longest sequence."""
    least = max(1, -(-keys // (max(1, min(parts, MOST_PARTS)) * KEY_GRAIN))) * KEY_GRAIN
    return Split(max(1, -(-keys // least)), least)


def split_as_asked(parts: int) -> Split:
    return Split(min(parts, MOST_PARTS), KEY_GRAIN)


def split_for_decode(workgroups: int, keys: int, units: int, is_ragged: bool) -> Split:
    """`workgroups` is what one part takes."""
    room = units * _WORKGROUPS_PER_UNIT
    parts = room // workgroups
    if is_ragged or parts < 2:
        parts = max(parts, min(keys // _LONGEST_PART, _MOST_ROUNDS * room // workgroups))
    split = _at_most(parts, keys)
    return split._replace(least=min(split.least, 4 * KEY_GRAIN)) if is_ragged else split


def split_for_prefill(workgroups: int, longest: tuple[int, int], units: int, output_bytes: int) -> Split:
    """`workgroups` is what the tokens fill, and `output_bytes` what one part's results take.

    Under a causal mask a chunk has about half as many keys as its sequence has queries, or more. That gives
    each unit's share of the work. Only a chunk that would outlast it needs splitting.
    """
    queries, keys = longest
    share = max(_SHORTEST_PREFILL_PART, workgroups * min(queries, keys) // 2 // units)
    return _at_most(min(keys // share, _MOST_PARTIAL_BYTES // output_bytes), keys)
