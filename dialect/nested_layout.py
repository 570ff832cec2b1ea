"""The nested layout: which subgroup, lane and register holds each element of a tile."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["LAYOUT_PREFIX", "NestedLayout", "Owner"]

LAYOUT_PREFIX = "#iree_vector_ext.nested_layout<"

# An int, a NumPy array or an IR value: anything with + * // and %.
Index = TypeVar("Index")


class Owner(NamedTuple):
    """A place in the hardware that holds one element."""

    subgroup: int
    lane: int
    register: int


@dataclass(frozen=True)
class NestedLayout:
    """The value of `#iree_vector_ext.nested_layout`. Every field has one entry per dimension.

    An index along a dimension is a mixed-radix number with the digits subgroup, batch, outer, thread and
    element, most significant first. The subgroup digit is `subgroup // subgroup_stride % subgroup_tile`, the
    thread digit is `lane // thread_stride % thread_tile`, and the other three number a lane's registers.
    """

    subgroup_tile: tuple[int, ...]
    batch_tile: tuple[int, ...]
    outer_tile: tuple[int, ...]
    thread_tile: tuple[int, ...]
    element_tile: tuple[int, ...]
    subgroup_strides: tuple[int, ...]
    thread_strides: tuple[int, ...]

    def __post_init__(self) -> None:
        for name in _FIELDS:
            values = tuple(getattr(self, name))
            if len(values) != self.rank:
                raise ValueError(f"{name} has {len(values)} entries, but subgroup_tile has {self.rank}")
            least = 1 if name.endswith("_tile") else 0
            if min(values, default=least) < least:
                raise ValueError(f"{name} is {list(values)}, but its entries must be at least {least}")
            object.__setattr__(self, name, values)
        # The stride of a tile of 1 means nothing. IREE writes 0, which makes equal layouts compare equal.
        for level in ("subgroup", "thread"):
            pairs = list(zip(getattr(self, f"{level}_tile"), getattr(self, f"{level}_strides"), strict=True))
            for dim, (count, stride) in enumerate(pairs):
                if count > 1 and stride == 0:
                    raise ValueError(
                        f"{level}_tile is {count} in dimension {dim}, so {level}_strides must not be 0 there"
                    )
            object.__setattr__(self, f"{level}_strides", tuple(s if n > 1 else 0 for n, s in pairs))

    @property
    def rank(self) -> int:
        return len(self.subgroup_tile)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tile that the layout covers."""
        tiles = (self.subgroup_tile, self.batch_tile, self.outer_tile, self.thread_tile, self.element_tile)
        return tuple(map(math.prod, zip(*tiles, strict=True)))

    @property
    def register_shape(self) -> tuple[int, ...]:
        """How many elements one lane holds along each dimension."""
        return tuple(map(math.prod, zip(self.batch_tile, self.outer_tile, self.element_tile, strict=True)))

    @property
    def register_count(self) -> int:
        """How many elements one lane holds."""
        return math.prod(self.register_shape)

    @property
    def subgroup_count(self) -> int:
        """The fewest subgroups that together hold every element."""
        return _span(self.subgroup_tile, self.subgroup_strides)

    @property
    def lane_count(self) -> int:
        """The fewest lanes per subgroup that together hold every element."""
        return _span(self.thread_tile, self.thread_strides)

    def project(self, dims: Iterable[int | None]) -> NestedLayout:
        """Selects and permutes dimensions. `None` inserts a dimension of size 1."""
        chosen = tuple(dims)
        return NestedLayout(
            *(tuple(1 if dim is None else getattr(self, name)[dim] for dim in chosen) for name in _FIELDS)
        )

    def coarsened(self, factors: Sequence[int]) -> NestedLayout:
        """The layout that has index `i / factor` in every lane where this one has `i`.

        With 4 lanes that hold 2 each, a factor of 4 leaves 2 pairs of lanes that hold 1 each. Raises
        ValueError if a group of `factor` indices would straddle two values of a digit unevenly.
        """
        fields = {name: list(getattr(self, name)) for name in _FIELDS}
        for dim, factor in enumerate(factors):
            for level in ("element", "thread", "outer", "batch", "subgroup"):
                count = fields[f"{level}_tile"][dim]
                if count % factor and factor % count:
                    raise ValueError(f"groups of {factors[dim]} do not fit its {level}_tile of {count}")
                taken = min(count, factor)
                fields[f"{level}_tile"][dim], factor = count // taken, factor // taken
                if f"{level}_strides" in fields:
                    fields[f"{level}_strides"][dim] *= taken
        return NestedLayout(*(tuple(fields[name]) for name in _FIELDS))

    @property
    def as_row(self) -> NestedLayout:
        """A vector's layout as that of a tile of one row. Any other is left as it is."""
        return self.project((None, 0)) if self.rank == 1 else self

    def origin(self, subgroup: Index | int, lane: Index | int) -> tuple[Index | int, ...]:
        """The coordinates of a lane's first element. An undistributed dimension gives the int 0."""
        coordinates = []
        for dim, size in enumerate(self.shape):
            subgroups = self.subgroup_tile[dim]
            terms = [
                _scaled_digit(position, stride, count, scale)
                for position, stride, count, scale in (
                    (subgroup, self.subgroup_strides[dim], subgroups, size // subgroups),
                    (lane, self.thread_strides[dim], self.thread_tile[dim], self.element_tile[dim]),
                )
                if count > 1
            ]
            coordinates.append(sum(terms[1:], terms[0]) if terms else 0)
        return tuple(coordinates)

    def register_offsets(self, dim: int) -> tuple[int, ...]:
        """The offsets from its origin that a lane holds along `dim`, in batch, outer, element order."""
        run = self.element_tile[dim]
        step = self.thread_tile[dim] * run
        repeats = self.batch_tile[dim] * self.outer_tile[dim]
        return tuple(repeat * step + element for repeat in range(repeats) for element in range(run))

    def elements(self, subgroup: int, lane: int) -> tuple[tuple[int, ...], ...]:
        """The coordinates that a lane holds, by register. Registers are row-major over `register_shape`."""
        origin = self.origin(subgroup, lane)
        axes = ([start + offset for offset in self.register_offsets(dim)] for dim, start in enumerate(origin))
        return tuple(itertools.product(*axes))

    def element(self, subgroup: int, lane: int, register: int) -> tuple[int, ...]:
        """The coordinates of the element in one register."""
        if not 0 <= register < self.register_count:
            raise ValueError(f"there is no register {register}: a lane holds {self.register_count} elements")
        coordinates = list(self.origin(subgroup, lane))
        for dim in reversed(range(self.rank)):
            register, position = divmod(register, self.register_shape[dim])
            coordinates[dim] += self.register_offsets(dim)[position]
        return tuple(coordinates)

    def owners(
        self, element: Sequence[int], subgroups: int | None = None, lanes: int | None = None
    ) -> tuple[Owner, ...]:
        """Every holder of an element, among `subgroups` subgroups of `lanes` lanes (default: the fewest)."""
        shape = self.shape
        if len(element) != self.rank or not all(0 <= i < n for i, n in zip(element, shape, strict=True)):
            raise ValueError(f"element {list(element)} is outside a tile of shape {list(shape)}")
        register, subgroup_origin, lane_origin = 0, [], []
        for dim, index in enumerate(element):
            run, threads = self.element_tile[dim], self.thread_tile[dim]
            within = index % (shape[dim] // self.subgroup_tile[dim])
            subgroup_origin.append(index - within)
            lane_origin.append(within // run % threads * run)
            register = register * self.register_shape[dim] + within // (run * threads) * run + within % run
        in_subgroups = [
            s for s in range(subgroups or self.subgroup_count) if list(self.origin(s, 0)) == subgroup_origin
        ]
        in_lanes = [t for t in range(lanes or self.lane_count) if list(self.origin(0, t)) == lane_origin]
        return tuple(Owner(subgroup, lane, register) for subgroup in in_subgroups for lane in in_lanes)

    def __str__(self) -> str:
        return LAYOUT_PREFIX + ", ".join(f"{name} = {list(getattr(self, name))}" for name in _FIELDS) + ">"

    def to_attr(self, context: ir.Context | None = None) -> ir.Attribute:
        from iree.compiler import ir

        return ir.Attribute.parse(str(self), context)

    @classmethod
    def from_attr(cls, attr: ir.Attribute) -> NestedLayout:
        """Reads the attribute's text, as `iree_vector_ext` has no bindings. Raises ValueError."""
        return cls.parse(str(attr))

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def parse(cls, text: str) -> NestedLayout:
        """Reads `#iree_vector_ext.nested_layout<...>` without MLIR. Raises ValueError."""
        compact = "".join(text.split())
        if not (compact.startswith(LAYOUT_PREFIX) and compact.endswith("]>")):
            raise ValueError(f"expected {LAYOUT_PREFIX}...>, but got {text}")
        entries = [entry.partition("=[") for entry in compact[len(LAYOUT_PREFIX) : -2].split("],")]
        if tuple(name for name, _, _ in entries) != _FIELDS:
            raise ValueError(f"a nested layout has the fields {', '.join(_FIELDS)}, in that order")
        try:
            lists = [tuple(map(int, numbers.split(","))) if numbers else () for _, _, numbers in entries]
        except ValueError:
            raise ValueError(f"the fields of a nested layout are lists of integers: {text}") from None
        return cls(*lists)


_FIELDS = tuple(field.name for field in fields(NestedLayout))


def _span(counts: Sequence[int], strides: Sequence[int]) -> int:
    return max((n * stride for n, stride in zip(counts, strides, strict=True) if n > 1), default=1)


def _scaled_digit(position: Any, stride: int, count: int, scale: int) -> Any:
    digit = (position if stride == 1 else position // stride) % count
    return digit if scale == 1 else digit * scale
