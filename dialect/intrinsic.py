"""Matrix instructions and the layouts that they want their operands in."""

from __future__ import annotations

import difflib
import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from layout_passes.dialect.intrinsic_table import FACTS
from layout_passes.dialect.nested_layout import NestedLayout

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["Intrinsic"]

_REAL, _VIRTUAL = "#iree_gpu.mma_layout<", "#iree_gpu.virtual_mma_layout<"
_OURS = "#layout_passes.mma_layout<"  # For wgmma and MXFP4, which IREE has no name for.


@dataclass(frozen=True)
class Intrinsic:
    """The value of `#iree_gpu.mma_layout` or `#iree_gpu.virtual_mma_layout`.

    With `col_major` the accumulator is held transposed, which IREE gets by swapping the instruction's inputs.

    A wgmma is `#layout_passes.mma_layout`. Four `subgroups` issue it together, and one instruction covers up
    to 256 columns. Its `m`, `n` and layouts are those of one subgroup and 8 columns.
    """

    name: str
    col_major: bool = False

    def __post_init__(self) -> None:
        if self.name in FACTS:
            return
        if self.name.startswith("NV_WMMA_"):
            raise ValueError(f"{self.name} has no documented lane layout; use an NV_MMA_SYNC intrinsic")
        by_upper = {name.upper(): name for name in FACTS}
        nearest = difflib.get_close_matches(self.name.upper(), by_upper, n=1)
        hint = f"; did you mean {by_upper[nearest[0]]}?" if nearest else ""
        raise ValueError(f"unknown intrinsic {self.name}{hint}")

    @classmethod
    def named(cls, name: str, col_major: bool = False) -> Intrinsic:
        """The intrinsic that IREE calls `name`. Otherwise raises ValueError, with the nearest name."""
        return cls(name, col_major)

    @classmethod
    def all(cls) -> tuple[Intrinsic, ...]:
        """Every intrinsic of IREE's that has a layout."""
        return tuple(
            cls(name) for name, facts in FACTS.items() if facts.subgroups == 1 and not facts.is_scaled
        )

    @property
    def m(self) -> int:
        return self.layout(0).shape[-2]

    @property
    def n(self) -> int:
        return self.layout(1).shape[-1]

    @property
    def k(self) -> int:
        return self.layout(0).shape[-1]

    @property
    def blocks(self) -> int:
        """How many independent products one instruction computes."""
        return self.layout(0).shape[0] if self.is_block else 1

    @property
    def is_block(self) -> bool:
        return self.layout(0).rank == 3

    @property
    def is_virtual(self) -> bool:
        """Whether IREE builds it out of other instructions."""
        return self.name.startswith(("VMFMA_", "VDMFMA_"))

    @property
    def lhs_type(self) -> str:
        return FACTS[self.name].types[0]

    @property
    def rhs_type(self) -> str:
        return FACTS[self.name].types[1]

    @property
    def acc_type(self) -> str:
        return FACTS[self.name].types[2]

    @property
    def subgroup_size(self) -> int:
        return FACTS[self.name].subgroup_size

    @property
    def subgroups(self) -> int:
        """How many issue it together."""
        return FACTS[self.name].subgroups

    @property
    def is_async(self) -> bool:
        """Whether it reads operands from shared memory itself, and runs on while its subgroups do."""
        return self.subgroups > 1

    @property
    def is_scaled(self) -> bool:
        """Whether it takes each operand as fp4 and scales, from a `layout_passes.scale`."""
        return FACTS[self.name].is_scaled

    @property
    def operand_bits(self) -> int:
        """Of an element of the lhs, in a register."""
        return 4 if self.is_scaled else int(re.findall(r"\d+", self.lhs_type)[0])

    def layout(self, operand: int) -> NestedLayout:
        """One subgroup's layout of operand 0, 1 or 2, over (M, K), (K, N) or (M, N).

        A block intrinsic's layouts have the block as a leading third dimension.
        """
        if operand not in (0, 1, 2):
            raise ValueError(f"an intrinsic has operands 0, 1 and 2, not {operand}")
        return _layout(self.name, operand, self.col_major and operand == 2)

    def __str__(self) -> str:
        suffix = ", col_major = true>" if self.col_major else ">"
        return (
            (_VIRTUAL if self.is_virtual else _OURS if self.is_async or self.is_scaled else _REAL)
            + self.name
            + suffix
        )

    def to_attr(self, context: ir.Context | None = None) -> ir.Attribute:
        from iree.compiler import ir

        return ir.Attribute.parse(str(self), context)

    @classmethod
    def from_attr(cls, attr: ir.Attribute) -> Intrinsic:
        """Reads the attribute's text, as the bindings do not give its name. Raises ValueError."""
        text = str(attr)
        if not text.startswith((_REAL, _VIRTUAL, _OURS)):
            raise ValueError(f"expected {_REAL}...> or {_VIRTUAL}...>, but got {text}")
        name, _, options = text[text.index("<") + 1 : -1].partition(",")
        return cls(name, options.strip() == "col_major = true")


@functools.cache
def _layout(name: str, operand: int, swapped: bool) -> NestedLayout:
    axes = FACTS[name].axes[operand]
    if swapped:
        # As IREE does, even where the first two are a block intrinsic's block and M. The guard refuses that.
        axes = (axes[1], axes[0], *axes[2:])
    outer, thread, strides, element = zip(*axes, strict=True)
    ones = (1,) * len(axes)
    return NestedLayout(ones, ones, outer, thread, element, ones, strides)
