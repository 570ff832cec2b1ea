"""Layouts for moving a tile between global memory and a workgroup: coalesced, and wide."""

from __future__ import annotations

import functools
from typing import Literal

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.nested_layout import NestedLayout

__all__ = ["Copy", "Read", "copy_kind", "global_layout", "read_kind", "run_dim"]

Copy = Literal["registers", "cp.async", "direct-to-lds"]
Read = Literal["plain", "ldmatrix", "transpose"]

VECTOR_BYTES = 16


def run_dim(layout: NestedLayout, default: int) -> int:
    """The dimension along which a lane holds adjacent elements."""
    runs = layout.element_tile
    return default if runs[0] == runs[1] else runs.index(max(runs))


def read_kind(reader: NestedLayout, element_bytes: int, minor: int, hardware: Hardware) -> Read:
    """The best instruction to fill `reader` from a shared tile whose rows run along `minor`."""
    along = run_dim(reader, minor)
    lanes = [
        (reader.thread_tile[d], reader.thread_strides[d], reader.element_tile[d]) for d in (along, 1 - along)
    ]
    if element_bytes != 2:
        return "plain"
    if hardware.matrix_read == "ldmatrix" and lanes == [(4, 1, 2), (8, 4, 1)]:
        return "ldmatrix"
    fits = lanes[0][2] % 4 == 0 and lanes[1][0] % 16 == 0 and lanes[1][1:] == (1, 1)
    return "transpose" if hardware.matrix_read == "transpose" and along != minor and fits else "plain"


def copy_kind(
    writer: NestedLayout, shape: tuple[int, ...], element_bytes: int, minor: int, hardware: Hardware
) -> Copy:
    """The best way to bring an unchanged tile from global into shared memory, in the layout `writer`."""
    size = writer.element_tile[minor] * element_bytes
    if writer.element_tile[1 - minor] > 1:
        return "registers"
    if hardware.async_copy == "cp.async" and size >= 4:
        return "cp.async"
    # This load writes its lanes back to back, so a subgroup must cover whole rows and nothing else.
    whole_rows = writer.thread_tile[minor] * writer.element_tile[minor] == shape[minor]
    dense = whole_rows and writer.shape == shape and writer.lane_count == hardware.subgroup_size
    return "direct-to-lds" if hardware.async_copy == "direct-to-lds" and size == 16 and dense else "registers"


@functools.lru_cache(maxsize=4096)
def global_layout(
    shape: tuple[int, ...],
    minor: int,
    run: int,
    element_bytes: int,
    subgroups: int,
    lanes: int,
    depth: int = 1,
) -> NestedLayout:
    """Deals a tile out to a workgroup in runs of at most `run` elements along `minor`.

    With a `depth` above 1, a lane takes up to that many adjacent rows, to write them out transposed. The
    layout can overhang the tile; lanes that fall outside repeat the last row or run.
    """
    major, widest = 1 - minor, min(run, VECTOR_BYTES // element_bytes)
    options = []
    for width in _halvings(widest)[: 3 if depth > 1 else 2]:
        for height in _halvings(depth)[:2]:
            if shape[minor] % width or shape[major] % height:
                continue
            runs, rows = shape[minor] // width, shape[major] // height
            for across in {*_halvings(lanes), min(runs, lanes)}:
                for side_by_side in (n for n in (1, 2, 4) if subgroups % n == 0):
                    steps = (
                        -(-runs // (across * side_by_side)),
                        -(-rows // (lanes // across * subgroups // side_by_side)),
                    )
                    lane_runs = steps[0] * steps[1]
                    # A cache line is 128 bytes and a sector 32: shorter segments cost more requests.
                    segment = min(across, runs) * width * element_bytes
                    scatter = 1 + 20 / min(segment, 128) + (0.5 if segment < 32 else 0)
                    overhang = 1.1 if lane_runs * lanes * subgroups != runs * rows else 1
                    cost = lane_runs * (height * scatter + (width if height > 1 else 1)) * overhang
                    # Narrow transposed writes fill the banks only if neighbouring lanes differ in their rows.
                    cost += (
                        lane_runs
                        * width
                        * 0.8
                        * (1 < height * element_bytes / 2 < 8 and height > 1 and across > 4)
                    )
                    cost += lane_runs * width * height * element_bytes / 32
                    options.append((cost, side_by_side, -across, width, height, steps))
    if not options:
        return global_layout(
            shape, minor, max(1, widest // 4), element_bytes, subgroups, lanes, max(1, depth // 4)
        )
    _, side_by_side, across, width, height, steps = min(options)
    across = -across
    layout = NestedLayout(
        subgroup_tile=(subgroups // side_by_side, side_by_side),
        batch_tile=steps[::-1],
        outer_tile=(1, 1),
        thread_tile=(lanes // across, across),
        element_tile=(height, width),
        subgroup_strides=(side_by_side, 1),
        thread_strides=(across, 1),
    )
    return layout if minor == 1 else layout.project((1, 0))


def transposing_depth(reader: NestedLayout, element_bytes: int, minor: int, hardware: Hardware) -> int:
    """How many rows a lane should load so that `reader` gets wide reads: 1 if it gets them as it is."""
    along = run_dim(reader, minor)
    if along == minor or read_kind(reader, element_bytes, minor, hardware) != "plain":
        return 1
    return min(reader.element_tile[along], VECTOR_BYTES // element_bytes)


def _halvings(number: int) -> list[int]:
    return [1 << power for power in reversed(range(number.bit_length()))]
