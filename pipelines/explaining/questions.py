"""Reports that need no program, and the questions that can be put to any report."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.nested_layout import LAYOUT_PREFIX, NestedLayout
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.explaining.collect import intrinsics_of
from layout_passes.pipelines.explaining.folding import pair_kernels
from layout_passes.pipelines.explaining.model import (
    ElementAnswer,
    KernelReport,
    LaneAnswer,
    ListedIntrinsic,
    Report,
    TileReport,
)
from layout_passes.pipelines.explaining.sheet import Sheet, is_drawable
from layout_passes.pipelines.target_names import find_target


def _listed(intrinsic: Intrinsic, target: str | None) -> ListedIntrinsic:
    planned = None if target is None else intrinsic in find_target(target).intrinsics
    types = (intrinsic.lhs_type, intrinsic.rhs_type, intrinsic.acc_type)
    sizes = (intrinsic.m * intrinsic.subgroups, intrinsic.n, intrinsic.k, intrinsic.blocks)
    return ListedIntrinsic(intrinsic.name, *sizes, types, intrinsic.subgroup_size, planned)


def list_intrinsics(target: str | None) -> Report:
    found = Intrinsic.all() if target is None else intrinsics_of(target)
    subject = f"Intrinsics of {find_target(target).arch}" if target else "Intrinsics"
    return Report(subject, intrinsics=tuple(_listed(intrinsic, target) for intrinsic in found))


def tiles_of(intrinsic: Intrinsic) -> tuple[TileReport, ...]:
    types = (intrinsic.lhs_type, intrinsic.rhs_type, intrinsic.acc_type)
    block = ("block",) * intrinsic.is_block

    def layout(operand: int) -> NestedLayout:
        """The subgroups that issue it together split its M."""
        one = intrinsic.layout(operand)
        if intrinsic.subgroups == 1 or operand == 1:
            return one
        return replace(one, subgroup_tile=(intrinsic.subgroups, 1), subgroup_strides=(1, 0))

    threads = intrinsic.subgroups, intrinsic.subgroup_size
    return tuple(
        TileReport(name, layout(operand), *threads, (*block, *axes), types[operand])
        for operand, (name, axes) in enumerate(zip("ABC", ("MK", "KN", "MN"), strict=True))
    )


def about_intrinsic(name: str, target: str | None) -> Report:
    try:
        intrinsic = Intrinsic.named(name)
    except ValueError as error:
        raise OptionError(str(error)) from None
    warnings = []
    if target is not None and intrinsic not in intrinsics_of(target):
        warnings.append(f"warning: {target} has no {name}; --list-intrinsics shows what it has")
    listed = (_listed(intrinsic, target),)
    subject = name + ", for each 8 of N, with B in shared memory and in no lane" * intrinsic.is_async
    return Report(subject, tiles=tiles_of(intrinsic), intrinsics=listed, warnings=tuple(warnings))


def about_layout(text: str, target: str | None) -> Report:
    """`text` may be a whole line of IR, such as the definition of an alias."""
    start = text.find(LAYOUT_PREFIX)
    attribute = text[start : text.find(">", start) + 1 or None] if start >= 0 else text
    try:
        layout = NestedLayout.parse(attribute)
    except ValueError as error:
        names = [field.name for field in fields(NestedLayout)]
        unknown = [word for word in re.findall(r"(\w+)\s*=\s*\[", attribute) if word not in names]
        hints = "".join(_suggestion(word, names) for word in unknown[:1])
        raise OptionError(f"--layout cannot be read: {error}{hints}") from None
    hardware = find_target(target) if target else None
    lanes = max(layout.lane_count, hardware.subgroup_size if hardware else 1)
    axes = tuple(f"dim {dim}" for dim in range(layout.rank))
    tile = TileReport("tile", layout, layout.subgroup_count, lanes, axes)
    if not is_drawable(tile):
        raise OptionError(
            f"--layout has the shape {list(layout.shape)} over {tile.subgroups} subgroups of {lanes} lanes, "
            "which is more than a workgroup can hold; check its tiles and strides"
        )
    warnings = []
    if hardware and layout.lane_count > hardware.subgroup_size:
        warnings.append(f"warning: it needs {lanes} lanes, but {hardware.arch} has {hardware.subgroup_size}")
    if missing := Sheet.of(tile).unowned:
        warnings.append(f"warning: no lane holds {missing:,} of the elements, as the strides overlap")
    return Report("A nested layout", tiles=(tile,), warnings=tuple(warnings))


def _suggestion(word: str, names: Sequence[str]) -> str:
    return "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(word, names, n=1))


def only(report: Report, part: str) -> Report:
    """Keeps the kernel of this name, or else those whose names contain it."""
    kept = [k for k in report.kernels if k.name == part] or [k for k in report.kernels if part in k.name]
    if not kept:
        names = [kernel.name for kernel in report.kernels]
        hint = _suggestion(part, names) or f"; the first are {', '.join(names[:5]) or 'none'}"
        raise OptionError(f"no kernel has '{part}' in its name{hint}")
    comparison = report.comparison
    if comparison is not None:
        others = [other for kernel, other in pair_kernels(report) if kernel in kept and other]
        comparison = replace(comparison, kernels=tuple(others))
    return replace(report, kernels=tuple(kept), comparison=comparison)


def _tiles(report: Report) -> Iterator[tuple[str | None, TileReport]]:
    yield from ((None, tile) for tile in report.tiles)
    for kernel in report.kernels:
        yield from ((kernel.name, tile) for tile in drawn_tiles(kernel))


def drawn_tiles(kernel: KernelReport) -> tuple[TileReport, ...]:
    """Its anchors. A kernel without any has the layouts of one matrix instruction to show."""
    intrinsic = next((each.intrinsic for each in kernel.contractions if each.intrinsic), None)
    if kernel.anchors or not isinstance(intrinsic, Intrinsic):
        return tuple(filter(is_drawable, kernel.anchors))
    return tuple(replace(tile, name=f"{tile.name} of one instruction") for tile in tiles_of(intrinsic))


def operand_tiles(kernel: KernelReport) -> list[TileReport]:
    """Those of `drawn_tiles` that a contraction takes or gives, or else all of them."""
    names, tiles = [name for each in kernel.contractions for name in each.operands], drawn_tiles(kernel)
    return [tile for tile in tiles if tile.name in names] or list(tiles)


def with_element(report: Report, element: Sequence[int]) -> Report:
    """Answers for each tile that has `element`. Dimensions of size 1 may be left out of it."""
    answers = []
    for kernel, tile in _tiles(report):
        shape, full = tile.layout.shape, tuple(element)
        if len(full) != len(shape) and len(full) == sum(size > 1 for size in shape):
            rest = iter(element)
            full = tuple(next(rest) if size > 1 else 0 for size in shape)
        if len(full) == len(shape) and all(0 <= i < size for i, size in zip(full, shape, strict=True)):
            owners = tile.layout.owners(full, tile.subgroups, tile.lanes)
            subgroups, lanes = (tuple(sorted({owner[part] for owner in owners})) for part in (0, 1))
            register = owners[0].register if owners else 0
            answers.append(ElementAnswer(kernel, tile.name, full, subgroups, lanes, register))
    if not answers:
        shapes = dict.fromkeys(f"{t.name} is {'x'.join(map(str, t.layout.shape))}" for _, t in _tiles(report))
        raise OptionError(
            f"no tile has an element {','.join(map(str, element))}, counting from 0: "
            f"{', '.join(list(shapes)[:8]) or 'there are no layouts'}"
        )
    return replace(report, element_answers=tuple(answers))


def asked_element(report: Report, kernel: KernelReport | None, tile: TileReport) -> ElementAnswer | None:
    key = (kernel and kernel.name, tile.name)
    return next((each for each in report.element_answers if (each.kernel, each.tile) == key), None)


def with_lane(report: Report, subgroup: int, lane: int) -> Report:
    answers = []
    for kernel, tile in _tiles(report):
        if 0 <= lane < tile.lanes and 0 <= subgroup < tile.subgroups:
            origin = enumerate(tile.layout.origin(subgroup, lane))
            indices = tuple(
                tuple(at + step for step in tile.layout.register_offsets(dim)) for dim, at in origin
            )
            answers.append(LaneAnswer(kernel, tile.name, subgroup, lane, indices))
    if not answers:
        tiles = [tile for _, tile in _tiles(report)]
        if not tiles:
            raise OptionError("--lane needs a layout, and there is none")
        raise OptionError(
            f"there is no lane {lane} in subgroup {subgroup}: "
            f"lanes are 0 to {max(t.lanes for t in tiles) - 1}, "
            f"and subgroups 0 to {max(t.subgroups for t in tiles) - 1}"
        )
    return replace(report, lane_answers=tuple(answers))
