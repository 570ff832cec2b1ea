"""An op's `#iree_gpu.lowering_config`: its tile sizes, intrinsic, distribution and promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from layout_passes.dialect.intrinsic import Intrinsic

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["DERIVED_THREAD_CONFIG", "TILING_LEVELS", "Basis", "LoweringConfig", "MalformedConfig"]

DERIVED_THREAD_CONFIG = "#iree_gpu.derived_thread_config"
TILING_LEVELS = ("workgroup", "partial_reduction", "reduction", "serial", "subgroup", "thread", "lane")

_PREFIX = "#iree_gpu.lowering_config<"


class MalformedConfig(ValueError):
    """A config that has no meaning. `problems` names each mistake, and `readable` holds the other keys."""

    def __init__(self, *problems: str, readable: LoweringConfig | None = None) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
        self.readable = readable


@dataclass(frozen=True)
class Basis:
    """A grid of subgroups or lanes, numbered row-major. Loop `i` is split over `counts[mapping[i]]` of them.

    The work is repeated along entries of `counts` that no loop maps to.
    """

    counts: tuple[int, ...]
    mapping: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "counts", tuple(self.counts))
        object.__setattr__(self, "mapping", tuple(self.mapping))
        if min(self.counts, default=1) < 1:
            raise ValueError(
                f"has a count of {min(self.counts)} in {list(self.counts)}, but counts must be positive; "
                "write 1 for a dimension that is not split"
            )
        for loop, entry in enumerate(self.mapping):
            if not 0 <= entry < len(self.counts):
                raise ValueError(
                    f"maps loop {loop} to entry {entry}, which is out of range for {len(self.counts)} "
                    f"counts; use indices from 0 to {len(self.counts) - 1}"
                )
            if self.counts[entry] > 1 and entry in self.mapping[:loop]:
                raise ValueError(
                    f"maps both loop {self.mapping.index(entry)} and loop {loop} to entry {entry}, so only "
                    "the diagonal blocks would be computed; give each loop its own entry"
                )

    @property
    def size(self) -> int:
        """How many subgroups or lanes the grid has."""
        return math.prod(self.counts)

    @property
    def tile(self) -> tuple[int, ...]:
        """How many ways each loop is split."""
        return tuple(self.counts[entry] for entry in self.mapping)

    @property
    def strides(self) -> tuple[int, ...]:
        """For each loop, how far apart the ids of neighbours along it are."""
        return tuple(math.prod(self.counts[entry + 1 :]) for entry in self.mapping)

    def __str__(self) -> str:
        return str([list(self.counts), list(self.mapping)])


@dataclass(frozen=True)
class LoweringConfig:
    """The value of `#iree_gpu.lowering_config`. `None` stands for an absent key.

    `promotion_types` holds attributes as text, and `other` the remaining keys with their values as text.
    """

    workgroup: tuple[int, ...] | None = None
    partial_reduction: tuple[int, ...] | None = None
    reduction: tuple[int, ...] | None = None
    serial: tuple[int, ...] | None = None
    subgroup: tuple[int, ...] | None = None
    thread: tuple[int, ...] | None = None
    lane: tuple[int, ...] | None = None
    mma_kind: Intrinsic | None = None
    subgroup_basis: Basis | None = None
    lane_basis: Basis | None = None
    promote_operands: tuple[int, ...] | None = None
    promotion_types: tuple[str, ...] | None = None
    k_run: int | None = None
    other: tuple[tuple[str, str], ...] = ()
    padding: tuple[int, ...] | None = None

    def tiles(self, level: str) -> dict[int, int]:
        """The loops that a tiling level, or `padding`, gives a size, with those sizes."""
        return {loop: size for loop, size in enumerate(getattr(self, level) or ()) if size}

    def to_attr(self, context: ir.Context | None = None) -> ir.Attribute:
        from iree.compiler import ir

        return ir.Attribute.parse(str(self), context)

    def __str__(self) -> str:
        entries = [(_quoted(key), text) for key, text in self.other]
        for key in _READERS:
            value = getattr(self, key)
            if value is not None:
                text = f"[{', '.join(map(str, value))}]" if isinstance(value, tuple | list) else str(value)
                entries.append((key, text))
        return _PREFIX + "{" + ", ".join(f"{key} = {text}" for key, text in sorted(entries)) + "}>"

    @classmethod
    def from_attr(cls, attr: ir.Attribute) -> LoweringConfig:
        """Raises MalformedConfig. It avoids IREE's accessors, which crash on some malformed configs."""
        from iree.compiler.dialects import iree_gpu

        if not iree_gpu.LoweringConfigAttr.isinstance(attr):
            raise MalformedConfig(f"lowering_config must be {_PREFIX}{{...}}>, but it is {attr}")
        values: dict[str, Any] = {}
        other, problems = [], []
        for entry in iree_gpu.LoweringConfigAttr(attr).attributes:
            if entry.name not in _READERS:
                other.append((entry.name, str(entry.attr)))
                continue
            try:
                values[entry.name] = _READERS[entry.name](entry.attr)
            except ValueError as problem:
                problems.append(f"{entry.name} {problem}")
        config = cls(**values, other=tuple(other))
        if problems:
            raise MalformedConfig(*problems, readable=config)
        return config


def _quoted(key: str) -> str:
    if key.isascii() and key.isidentifier():
        return key
    return '"' + "".join(f"\\{byte:02X}" for byte in key.encode()) + '"'


def _items(attr: ir.Attribute) -> list[ir.Attribute] | None:
    from iree.compiler import ir

    return list(attr) if isinstance(attr, ir.ArrayAttr) else None


def _integers(attr: ir.Attribute) -> tuple[int, ...] | None:
    from iree.compiler import ir

    items = _items(attr)
    if items is None or not all(isinstance(item, ir.IntegerAttr) for item in items):
        return None
    return tuple(item.value for item in items)


def _read_tile_sizes(attr: ir.Attribute) -> tuple[int, ...]:
    sizes = _integers(attr)
    if sizes is None:
        raise ValueError(f"tile sizes are {attr}; write a flat list of integers, one for each loop")
    if min(sizes, default=0) < 0:
        raise ValueError(f"tile sizes are {attr}, but none may be negative; write 0 to leave a loop whole")
    return sizes


def _read_padding(attr: ir.Attribute) -> tuple[int, ...]:
    sizes = _integers(attr)
    if sizes is None or min(sizes, default=0) < 0:
        raise ValueError(f"is {attr}; write a flat list of positive integers, one for each loop")
    return sizes


def _read_basis(attr: ir.Attribute) -> Basis:
    halves = [_integers(half) for half in _items(attr) or ()]
    if len(halves) != 2 or halves[0] is None or halves[1] is None:
        raise ValueError(
            f"is {attr}; write two lists of integers, [counts, mapping], such as [[2, 2, 1], [0, 1, 2]]"
        )
    return Basis(halves[0], halves[1])


def _read_intrinsic(attr: ir.Attribute) -> Intrinsic:
    try:
        return Intrinsic.from_attr(attr)
    except ValueError as problem:
        raise ValueError(f"is not an intrinsic with a layout: {problem}") from None


def _read_operand_numbers(attr: ir.Attribute) -> tuple[int, ...]:
    numbers = _integers(attr)
    if numbers is None:
        raise ValueError(f"is {attr}; write a list of operand numbers, such as [0, 1] for the lhs and rhs")
    return numbers


def _read_promotion_types(attr: ir.Attribute) -> tuple[str, ...]:
    # IREE's parser has checked that this is a list of promotion attributes, one for each promoted operand.
    return tuple(map(str, _items(attr) or ()))


def _read_k_run(attr: ir.Attribute) -> int:
    from iree.compiler import ir

    if not isinstance(attr, ir.IntegerAttr) or attr.value < 1:
        raise ValueError(f"is {attr}; write a positive integer")
    return int(attr.value)


_READERS: dict[str, Callable[[ir.Attribute], object]] = {
    **dict.fromkeys(TILING_LEVELS, _read_tile_sizes),
    "padding": _read_padding,
    "mma_kind": _read_intrinsic,
    "subgroup_basis": _read_basis,
    "lane_basis": _read_basis,
    "promote_operands": _read_operand_numbers,
    "promotion_types": _read_promotion_types,
    "k_run": _read_k_run,
}
