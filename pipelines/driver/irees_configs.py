"""Finds out what IREE would do with a matmul or a convolution, by having it configure a copy."""

from __future__ import annotations

import math
from collections.abc import Mapping

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.dialect.lowering_config import LoweringConfig, MalformedConfig
from layout_passes.formula.main_op import loops_used
from layout_passes.formula.trace import indexing_maps, is_structured
from layout_passes.pipelines.driver.compilation import Compilation
from layout_passes.pipelines.driver.kernel_names import is_version_of
from layout_passes.pipelines.driver.kernels import Kernel, copied, find_kernels
from layout_passes.planning.bar import Bar


def bars_of(compilation: Compilation, kernels: list[Kernel]) -> dict[tuple[str, str, str], Bar]:
    """For the kernels that IREE's own configs put on the matrix cores, at every size."""
    found = {}
    for batch in compilation.batches(kernels):
        compilation.step("configuring", batch)
        with copied(batch, public=True) as module:
            compilation.compiler.run_phases(module, "executable-sources", "executable-configurations")
            configured = find_kernels(module)
            for kernel in batch:
                bars = [
                    next(filter(None, map(_bar_of, walk(each.function))), None)
                    for each in configured
                    if each.key[:2] == kernel.key[:2] and is_version_of(each.name, kernel.name)
                ]
                if bars and all(bars):
                    found[kernel.key] = max(filter(None, bars), key=lambda bar: math.prod(bar.workgroup))
    return found


def _bar_of(op: ir.Operation) -> Bar | None:
    if "lowering_config" not in op.attributes or not is_structured(op):
        return None
    try:
        config = LoweringConfig.from_attr(op.attributes["lowering_config"])
    except MalformedConfig:
        return None
    if config.mma_kind is None:
        return None
    lhs, rhs, *_, result = map(loops_used, indexing_maps(op))

    def tile(sizes: Mapping[int, int]) -> tuple[int, int]:
        rows, columns = (math.prod(sizes.get(loop, 1) for loop in result - other) for other in (rhs, lhs))
        return rows, columns

    rows, columns = tile(config.tiles("workgroup"))
    if config.subgroup_basis is not None:
        down, across = tile(dict(enumerate(config.subgroup_basis.tile)))
        return Bar((rows, columns), (max(1, rows // down), max(1, columns // across)))
    down, across = tile(config.tiles("subgroup"))  # In instructions.
    return Bar((rows, columns), (down * config.mma_kind.m, across * config.mma_kind.n))
