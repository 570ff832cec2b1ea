"""What `split-cache` did to an attention, as attributes on the two ops that it leaves in its place.

One query against 4096 keys, in 128 heads, is work for 128 subgroups. Split into 32 parts of 128 keys, it is
an `online_attention` with one more loop, its last, over the parts, and an elementwise op that merges them.

Both attributes follow from their op's contents, so kernels that were equal stay equal and are compiled once.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["KeySplit", "mark_merge", "merged_parts"]

_SPLIT, _MERGE = "layout_passes.key_split", "layout_passes.merges_parts"


@dataclass(frozen=True)
class KeySplit:
    """The op's mask keeps each part to its own run of the keys."""

    parts: int
    part_keys: int | None  # The length of that run. None if the number of keys is dynamic.
    subgroups_unsplit: int  # What the whole attention had work for, with typical values for dynamic sizes.
    subgroups_wanted: int  # What keeps the GPU's memory busy.
    has_own_mask: bool  # Whether the attention had a mask operand before.

    def attach(self, attention: ir.Operation) -> None:
        from iree.compiler import ir

        known = {name: _integer(value) for name, value in asdict(self).items() if value is not None}
        attention.attributes[_SPLIT] = ir.DictAttr.get(known)

    @classmethod
    def of(cls, attention: ir.Operation) -> KeySplit | None:
        if _SPLIT not in attention.attributes:
            return None
        known = {entry.name: entry.attr.value for entry in attention.attributes[_SPLIT]}
        return cls(
            known["parts"],
            known.get("part_keys"),
            known["subgroups_unsplit"],
            known["subgroups_wanted"],
            bool(known["has_own_mask"]),
        )


def mark_merge(op: ir.Operation, parts: int) -> None:
    op.attributes[_MERGE] = _integer(parts)


def merged_parts(op: ir.Operation) -> int | None:
    """How many parts of a split attention `op` merges, if that is what it does. 0 for any number."""
    return int(op.attributes[_MERGE].value) if _MERGE in op.attributes else None


def _integer(value: int) -> ir.Attribute:
    from iree.compiler import ir

    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))
