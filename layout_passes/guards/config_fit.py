"""Checks a well-formed config against its op, its launch and its target. Nothing here needs MLIR."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from layout_passes.anchoring.contraction import ContractionDims
from layout_passes.diagnostics import Miscompile, Mistake
from layout_passes.dialect.hardware import Limits
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.launch import Launch
from layout_passes.dialect.lowering_config import TILING_LEVELS, Basis, LoweringConfig

if TYPE_CHECKING:
    from layout_passes.ir.kernel import KernelContext

__all__ = [
    "basis_problems",
    "body_problems",
    "intrinsic_problems",
    "launch_problems",
    "subgroup_size_problems",
    "thread_count_problems",
    "unknown_key_problems",
    "workgroup_tile_problems",
]

_KNOWN_KEYS = (
    *TILING_LEVELS,
    *("mma_kind", "subgroup_basis", "lane_basis", "promote_operands", "promotion_types", "k_run"),
    *("convert_acc_gemm", "expand_dims", "lowering_strategy", "padding", "padding_conv"),
    "workgroup_reordering_strategy",
)
_USE_LANES = "use a lane_basis"
_RETIRED_KEYS = {
    "subgroup_m_count": "subgroup_basis",
    "subgroup_n_count": "subgroup_basis",
    "thread_basis": "lane_basis",
}


def launch_problems(launch: Launch | None, target: Limits | None) -> Iterator[str]:
    if launch is None:
        yield Mistake(
            "this function uses layouts but has no translation_info",
            "add one with the VectorDistribute pipeline, a workgroup_size and a subgroup_size",
        )
        return
    yield from thread_count_problems(launch, target)
    yield from subgroup_size_problems(launch, target)


def thread_count_problems(launch: Launch, target: Limits | None) -> Iterator[str]:
    sizes, threads = list(launch.workgroup_size or ()), launch.thread_count
    if threads is None:
        yield Mistake(
            "translation_info has no workgroup_size", "add one, such as workgroup_size = [256, 1, 1]"
        )
    elif target and threads > target.max_threads:
        yield Mistake(
            f"workgroup_size {sizes} makes {threads} threads, but {target.arch} allows at most "
            f"{target.max_threads}",
            "use fewer subgroups",
        )
    elif target and any(size > most for size, most in zip(sizes, target.max_workgroup_sizes, strict=False)):
        yield Mistake(
            f"workgroup_size is {sizes}, but {target.arch} allows at most {list(target.max_workgroup_sizes)}",
            f"write [{threads}, 1, 1]",
        )


def subgroup_size_problems(launch: Launch, target: Limits | None) -> Iterator[str]:
    choices = " or ".join(map(str, target.subgroup_sizes if target else (32, 64)))
    if launch.subgroup_size is None:
        yield Mistake("translation_info has no subgroup_size", f"add subgroup_size = {choices}")
    elif target and launch.subgroup_size not in target.subgroup_sizes:
        yield Mistake(
            f"subgroup_size is {launch.subgroup_size}, but {target.arch} runs subgroups of {choices} lanes",
            f"write subgroup_size = {choices}",
        )


def unknown_key_problems(config: LoweringConfig, with_layouts: bool = True) -> Iterator[str]:
    if config.k_run is not None and not with_layouts:
        yield Mistake("lowering_config has k_run, which IREE would ignore", "remove it")
    for key, _ in config.other:
        if key in _RETIRED_KEYS:
            yield Mistake(
                f"lowering_config has {key}, which IREE no longer reads", f"use {_RETIRED_KEYS[key]}"
            )
        elif key not in _KNOWN_KEYS:
            completions = [known for known in _KNOWN_KEYS if known.startswith(key)]
            nearest = completions or difflib.get_close_matches(key, _KNOWN_KEYS, n=1)
            remedy = f"did you mean {nearest[0]}?" if nearest else "remove it"
            yield Mistake(f"lowering_config has the unknown key '{key}', which IREE would ignore", remedy)


def workgroup_tile_problems(
    config: LoweringConfig, reductions: Collection[int], bounds: Sequence[int | None]
) -> Iterator[str]:
    for loop, (size, bound) in enumerate(zip(config.workgroup or (), bounds, strict=False)):
        if loop in reductions and size and (bound is None or size < bound):
            yield Mistake(
                f"workgroup tiles loop {loop} by {size}, but that loop is a reduction, which workgroups "
                "cannot share",
                "write 0 there and put the size in reduction",
            )


def basis_problems(
    config: LoweringConfig, dims: ContractionDims | None, launch: Launch | None
) -> Iterator[str]:
    subgroups, lanes = config.subgroup_basis, config.lane_basis
    if subgroups and config.mma_kind and dims:
        for loop, count in enumerate(subgroups.tile):
            if loop in dims.k and count > 1:
                yield Mistake(
                    f"subgroup_basis splits the reduction {dims.name(loop)} (loop {loop}) over {count} "
                    "subgroups, and nothing would add up their partial results",
                    "split M, N or a batch instead",
                )
    if launch is None or not launch.subgroup_size:
        return
    threads, width = launch.thread_count or 0, launch.subgroup_size
    if subgroups and threads > 0 and _span(subgroups) > (launch.subgroup_count or 0):
        yield Mistake(
            f"subgroup_basis {subgroups} needs {_span(subgroups)} subgroups, but a workgroup of {threads} "
            f"threads has {launch.subgroup_count} of {width} lanes",
            f"lower the counts, or write workgroup_size = [{_span(subgroups) * width}, 1, 1]",
        )
    if lanes and not config.mma_kind and _span(lanes) > width:
        yield Mistake(
            f"lane_basis {lanes} needs {_span(lanes)} lanes, but subgroup_size is {width}",
            "lower the counts, or move a factor to subgroup_basis",
        )


def body_problems(intrinsic: Intrinsic, extras: Sequence[str], otherwise: str = _USE_LANES) -> Iterator[str]:
    """`otherwise` says how to do without an intrinsic, which depends on the pipeline."""
    if extras:
        unsigned = "the operands are unsigned: " if "arith.extui" in extras else ""
        yield Miscompile(
            f"{unsigned}the body has {', '.join(extras)}, but the intrinsic {intrinsic.name} only widens "
            "signed inputs, multiplies and adds",
            otherwise if unsigned else f"move the rest to an op of its own, or {otherwise}",
        )


def intrinsic_problems(
    intrinsic: Intrinsic, types: Sequence[str | None], kernel: KernelContext, otherwise: str = _USE_LANES
) -> Iterator[str]:
    """`types` are the element types of the lhs, rhs and accumulator, or None where one is not yet known."""
    launch, target, available = kernel.launch, kernel.target, kernel.intrinsics
    plain = (other for other in available if not (other.is_block or other.is_virtual or other.is_scaled))
    fitting = [other.name for other in plain if not _misfits(other, types)]
    if fitting:
        remedy = f"use {' or '.join(fitting)}"
    elif target:
        remedy = f"{target.arch} has no intrinsic for these types, so convert the operands or {otherwise}"
    else:
        remedy = "choose an intrinsic for these types, or convert the operands"
    if target and Intrinsic(intrinsic.name) not in available:
        yield Mistake(f"the target {target.arch} does not have the intrinsic {intrinsic.name}", remedy)
    if intrinsic.is_block and intrinsic.col_major:
        yield Mistake(
            f"col_major on the block intrinsic {intrinsic.name} makes IREE swap the accumulator's block and "
            "M dimensions, not M and N",
            "remove col_major",
        )
    elif intrinsic.col_major and intrinsic.m != intrinsic.n:
        yield Mistake(
            f"col_major needs a square intrinsic, but {intrinsic.name} has M = {intrinsic.m} and N = "
            f"{intrinsic.n}, so the transposed accumulator would not match the inputs",
            "remove col_major",
        )
    if misfits := _misfits(intrinsic, types):
        has = " and ".join(f"the {role} has element type {actual}" for role, actual, _ in misfits)
        wants = " and ".join(wanted for _, _, wanted in misfits)
        yield Mistake(f"{has}, but the intrinsic {intrinsic.name} takes {wants} there", remedy)
    if launch is None or not launch.subgroup_size:
        return
    lanes = intrinsic.subgroup_size
    if launch.subgroup_size != lanes:
        can_run = target is None or lanes in target.subgroup_sizes
        yield Mistake(
            f"subgroup_size is {launch.subgroup_size}, but the intrinsic {intrinsic.name} needs {lanes} "
            "lanes",
            f"write subgroup_size = {lanes}" if can_run else remedy,
        )
    elif launch.thread_count and launch.thread_count % lanes:
        yield Mistake(
            f"a workgroup of {launch.thread_count} threads leaves a subgroup partly empty, but the "
            f"intrinsic {intrinsic.name} needs all {lanes} lanes",
            f"make workgroup_size a multiple of {lanes}",
        )


def _misfits(intrinsic: Intrinsic, types: Sequence[str | None]) -> list[tuple[str, str, str]]:
    wanted = (intrinsic.lhs_type, intrinsic.rhs_type, intrinsic.acc_type)
    triples = zip(("lhs", "rhs", "accumulator"), types, wanted, strict=True)
    return [(role, actual, want) for role, actual, want in triples if actual is not None and actual != want]


def _span(basis: Basis) -> int:
    """How many ids it takes to reach every position. Leading counts that no loop maps to only repeat work."""
    return max((n * stride for n, stride in zip(basis.tile, basis.strides, strict=True) if n > 1), default=1)
