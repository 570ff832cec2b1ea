"""The shared layouts that Hopper's copy engine writes and its matrix cores read.

A tile is cut into panels whose rows are 32, 64 or 128 bytes long. In the widest, the 16-byte chunk `c` of row
`r` lies at `128 * r + 16 * (c ^ r % 8)`. The narrower ones XOR the same bits of the address, so two or four
rows share a mask.
"""

from __future__ import annotations

from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa.traffic import VECTOR_BYTES

__all__ = ["panel_obstacle", "panelled", "row_bytes", "with_rows_of"]

_ROW_BYTES = (128, 64, 32)
_PATTERN_ROWS = 8


def with_rows_of(size: int, shape: tuple[int, ...], element_bytes: int, minor: int) -> SharedLayout:
    chunk = VECTOR_BYTES // element_bytes
    masks = tuple((size << bit) // 128 * chunk for bit in range(3))
    return SharedLayout(shape, element_bytes, minor, size // element_bytes, masks, panelled=True)


def panelled(shape: tuple[int, ...], element_bytes: int, minor: int, padded: bool) -> SharedLayout:
    """Wide panels take fewer copies. Unless it may be `padded`, they divide the tile where any do."""
    length = shape[minor] * element_bytes
    fitting = (size for size in _ROW_BYTES if (size < 2 * length if padded else length % size == 0))
    return with_rows_of(next(fitting, _ROW_BYTES[-1]), shape, element_bytes, minor)


def row_bytes(shared: SharedLayout) -> int:
    return shared.pitch * shared.element_bytes


def panel_obstacle(shared: SharedLayout) -> str | None:
    """Why the hardware would not find the elements where the layout puts them."""
    if not shared.panelled or row_bytes(shared) not in _ROW_BYTES:
        return "the buffer must be panelled, with a pitch of 32, 64 or 128 bytes"
    wanted = with_rows_of(row_bytes(shared), shared.shape, shared.element_bytes, shared.minor)
    if shared != wanted:
        return (
            f"panels of {row_bytes(shared)} bytes must have the swizzle {list(wanted.swizzle)}, and no "
            "interleave or fold"
        )
    return (
        f"the buffer's rows must be a multiple of {_PATTERN_ROWS}" if shared.lines % _PATTERN_ROWS else None
    )
