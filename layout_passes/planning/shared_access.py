"""A tile in shared memory: where each element lies, and the instructions that move a layout to or from it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.planning.global_reads import VECTOR_BYTES, run_dim

__all__ = ["Access", "SharedLayout", "Traffic"]

Coordinates = tuple[int, ...]


@dataclass(frozen=True)
class SharedLayout:
    """Rows run along dimension `minor` and start `pitch` elements apart.

    Bit `i` of the row number, where set, XORs the column with `swizzle[i]`. Before that, `interleave`
    (run, lanes, count) brings together the `count` runs that one of `lanes` lanes reads in turn.
    """

    shape: tuple[int, ...]
    element_bytes: int
    minor: int
    pitch: int
    swizzle: tuple[int, ...] = ()
    interleave: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """In elements."""
        return self.shape[1 - self.minor] * self.pitch

    def gathered(self, column: Any) -> Any:
        if not self.interleave:
            return column
        run, lanes, count = self.interleave
        block = run * lanes * count
        within = column // run % lanes * (run * count) + column // (run * lanes) % count * run + column % run
        return column // block * block + within

    def swizzled(self, row: Any, column: Any) -> Any:
        for bit, mask in enumerate(self.swizzle):
            if mask:
                column = column ^ (row // (1 << bit) % 2 * mask)
        return column

    def address(self, coordinates: tuple[Any, ...]) -> Any:
        """The element offset, of ints, NumPy arrays or IR values."""
        row = coordinates[1 - self.minor]
        return row * self.pitch + self.swizzled(row, self.gathered(coordinates[self.minor]))


@dataclass(frozen=True)
class Access:
    """One instruction. It moves the registers at offsets `elements` from a lane's origin, in that order."""

    elements: tuple[Coordinates, ...]
    matrices: tuple[Coordinates, ...] = ()  # The corners of the 8x8 matrices of an ldmatrix.


@dataclass(frozen=True)
class Traffic:
    """A workgroup moving a whole tile between registers in `layout` and shared memory."""

    layout: NestedLayout
    kind: Literal["plain", "ldmatrix", "transpose"]
    subgroups: int
    lanes: int

    def accesses(self, shared: SharedLayout) -> list[Access]:
        minor, major = shared.minor, 1 - shared.minor
        offsets = [self.layout.register_offsets(dim) for dim in (0, 1)]
        if self.kind == "ldmatrix":
            return self._matrices(offsets)
        if self.kind == "transpose":
            along, groups = major, _groups(offsets[major], 4)
        else:
            columns = sorted(offsets[minor], key=shared.gathered)
            along, groups = minor, _groups(columns, self._width(shared, columns))
        return [
            Access(tuple((offset, fixed) if along == 0 else (fixed, offset) for offset in group))
            for fixed in offsets[1 - along]
            for group in groups
        ]

    def _width(self, shared: SharedLayout, columns: list[int]) -> int:
        places = np.array([shared.gathered(column) for column in columns])
        starts = np.atleast_1d(shared.gathered(self.layout.origin(*self.threads())[shared.minor]))
        width = VECTOR_BYTES // shared.element_bytes
        if self.layout.shape[shared.minor] > shared.shape[shared.minor]:
            # Past the tile a lane repeats one run (see `inside`), so an access must not span several.
            width = min(width, self.layout.element_tile[shared.minor])
        while width > 1:
            aligned = [len(places), shared.pitch, shared.shape[shared.minor], *shared.swizzle, *starts]
            if not any(number % width for number in aligned):
                groups = places.reshape(-1, width)
                if (groups == groups[:, :1] // width * width + np.arange(width)).all():
                    break
            width //= 2
        return width

    def _matrices(self, offsets: list[tuple[int, ...]]) -> list[Access]:
        paired = run_dim(self.layout, 0)
        corners = [offsets[dim][:: 2 if dim == paired else 1] for dim in (0, 1)]
        # One instruction should fill whole operand fragments, in the order of the instruction's registers.
        across = 2 if len(corners[1 - paired]) % 2 == 0 else 1
        along = next(n for n in (4, 2, 1) if n * across <= 4 and len(corners[paired]) % n == 0)
        result = []
        for firsts, seconds in itertools.product(
            _groups(corners[1 - paired], across), _groups(corners[paired], along)
        ):
            pairs = itertools.product(firsts, seconds)
            if self.layout.outer_tile[1 - paired] > 1:
                pairs = ((first, second) for second in seconds for first in firsts)  # type: ignore[assignment]
            matrices = tuple((first, second) if paired else (second, first) for first, second in pairs)
            elements = tuple(
                (x + i * (paired == 0), y + i * (paired == 1)) for x, y in matrices for i in (0, 1)
            )
            result.append(Access(elements, matrices))
        return result

    def threads(self) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
        """The subgroup and the lane of every thread."""
        return np.divmod(np.arange(self.subgroups * self.lanes), self.lanes)

    def position(self, access: Access, shared: SharedLayout, subgroup: Any, lane: Any) -> tuple[Any, ...]:
        """The coordinates whose address a lane hands to the instruction."""
        minor, major = shared.minor, 1 - shared.minor
        if self.kind == "plain":
            return inside(self.layout, access.elements, shared.shape, subgroup, lane)
        if self.kind == "transpose":
            # Sixteen lanes name a 4x16 block, four lanes to a row, and each gets one column of it.
            origin = self.layout.origin(subgroup, lane // 16 * 16)
            shifts = {major: lane % 16 // 4, minor: lane % 4 * 4}
            return tuple(origin[dim] + shifts[dim] + access.elements[0][dim] for dim in (0, 1))
        # Eight lanes name the rows of each matrix.
        position = list(self.layout.origin(subgroup, 0))
        corners = access.matrices
        for dim in (0, 1):
            for bit in range(len(corners).bit_length() - 1):
                if step := corners[1 << bit][dim] - corners[0][dim]:
                    position[dim] = position[dim] + lane // (8 << bit) % 2 * step
            position[dim] = position[dim] + corners[0][dim]
        position[major] = position[major] + lane % 8
        return tuple(position)

    def positions(self, access: Access, shared: SharedLayout) -> tuple[npt.NDArray[np.int64], ...]:
        """`position` for every thread."""
        subgroup, lane = self.threads()
        return tuple(each + 0 * lane for each in self.position(access, shared, subgroup, lane))


def inside(
    layout: NestedLayout, elements: tuple[Coordinates, ...], shape: tuple[int, ...], subgroup: Any, lane: Any
) -> tuple[Any, ...]:
    """Where a lane's `elements[0]` is. A lane that would overhang `shape` repeats the last block."""
    position = []
    for dim, origin in enumerate(layout.origin(subgroup, lane)):
        run, offset = layout.element_tile[dim], elements[0][dim]
        place, last = origin + offset, shape[dim] - run + offset % run
        if highest_origin(layout, dim) + offset >= shape[dim]:
            place = place.at_most(last) if hasattr(place, "at_most") else np.minimum(place, last)
        position.append(int(place) if isinstance(place, np.integer) else place)
    return tuple(position)


def highest_origin(layout: NestedLayout, dim: int) -> int:
    return layout.shape[dim] - 1 - layout.register_offsets(dim)[-1]


def _groups(items: Any, size: int) -> list[tuple[int, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]
