"""Compiles a variant's program."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.pipelines.attention.compiled import Compiled
from layout_passes.pipelines.attention.variant import Variant
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.result import CompileResult
from layout_passes.pipelines.runtime.launches import launch_formulas
from layout_passes.pipelines.runtime.readers import (
    IMAGES,
    SIMULATED_TEXTS,
    entry_points,
    read_exports,
    read_host_program,
)
from layout_passes.pipelines.source import make_source
from layout_passes.pipelines.target_names import find_target
from layout_passes.pipelines.versions import iree_versions, version_warnings

if TYPE_CHECKING:
    from layout_passes.pipelines.driver.compilation import Compilation
    from layout_passes.pipelines.driver.stages import Stage

_SOURCE_NAME = "attention.mlir"
# These keep the launches in `@main` itself, each with its own buffers.
_DIRECT_COMMANDS = ("--iree-hal-memoization=false", "--iree-hal-indirect-command-buffers=false")


def compile_variant(variant: Variant, engine: str, options: CompileOptions) -> Compiled:
    """`options` name the target and the kind of kernel. Raises LayoutError."""
    result = compile_source(
        make_source("module {}", _SOURCE_NAME),
        replace(options, iree_flags=(*options.iree_flags, *_DIRECT_COMMANDS)),
        readers={"executable-targets": read_exports, "hal": read_host_program},
        keep_intermediates=True,
        edit_stages=partial(_with_program, variant),
    )
    _check_is_planned(variant, result)
    files = {
        name: data
        for name, data in result.intermediates.items()
        if name.endswith((*IMAGES, *SIMULATED_TEXTS))
    }
    return Compiled(
        variant,
        find_target(str(options.target)).arch,
        engine,
        iree_versions().get("iree-base-compiler", "unknown"),
        [*version_warnings(), *(diagnostic.message for diagnostic in result.warnings)],
        launch_formulas(result.snapshots["hal"]),
        entry_points(result),
        files,
    )


def _with_program(variant: Variant, stages: list[Stage]) -> list[Stage]:
    """Runs in the worker, which alone loads the compiler."""
    from layout_passes.pipelines.attention.programs import build_main
    from layout_passes.pipelines.driver.stages import Stage

    def build(compilation: Compilation) -> None:
        hardware = find_target(str(compilation.options.target))
        build_main(compilation.module, variant, hardware)
        # IREE gives each of a backward pass's row sums a workgroup, which takes four times as long.
        compilation.plans_row_sums = variant.job == "backward"
        compilation.typical_length = variant.typical_length(hardware)

    if not variant.one_row or variant.splits:  # Its dispatches are as they should be.
        stages = [stage for stage in stages if stage.name not in ("regions", "graph", "merges")]
    return [Stage("program", "start", build), *stages]


def _check_is_planned(variant: Variant, result: CompileResult) -> None:
    """Left to IREE, the same program would hold every score in memory, and read past each length."""
    problems = [kernel.planning.problem for kernel in result.kernels if kernel.planning]
    chains = sum(problem.is_chain and (problem.is_ragged or not variant.chunk) for problem in problems)
    wanted = 1 + (variant.job == "backward" or variant.splits) + (variant.mask_gradient == "of keys")
    if chains != wanted:
        message = f"the planner took {chains} of the {wanted} attention kernels; drop any IREE flags"
        raise LayoutError([Diagnostic.in_file(_SOURCE_NAME, message)])
