"""Compiles what is timed: our kernel, IREE's, the planner's runners-up, and ours with passes left out."""

from __future__ import annotations

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from workloads import Workload

from layout_passes.diagnostics import LayoutError
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.options import SWITCHABLE_PASSES, CompileOptions
from layout_passes.pipelines.result import CompileResult
from layout_passes.pipelines.source import make_source
from layout_passes.pipelines.tuning.candidates import choices_in, plan_file_of
from layout_passes.planning.plan_file import format_plans

OPTIONAL_PASSES = tuple(name for name in SWITCHABLE_PASSES if name != "anchor-layouts")
_CANDIDATES = 8


def compile_programs(workload: Workload, target: str, folder: Path, extras: Collection[str]) -> None:
    """Writes `NAME.vmfb` files to `folder`. One that would equal `ours.vmfb` is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.vmfb"):
        stale.unlink()

    def compiled(**options: Any) -> CompileResult:
        return compile_source(make_source(workload.mlir()), CompileOptions(target=target, **options))

    def save(name: str, **options: Any) -> None:
        if (output := compiled(**options).output) != ours.output:
            (folder / f"{name}.vmfb").write_bytes(output)

    ours = compiled()
    (folder / "ours.vmfb").write_bytes(ours.output)
    try:
        # This gives the bytes that iree-compile does.
        (folder / "IREE.vmfb").write_bytes(compiled(configs="iree").output)
    except LayoutError as error:
        print(
            f"{workload.name}: IREE's own config does not compile: {error.diagnostics[0].message}",
            file=sys.stderr,
        )
    if "passes" in extras:
        for name in OPTIONAL_PASSES:
            save(f"without {name}", disabled_passes=[name])
        save("plan alone", disabled_passes=OPTIONAL_PASSES)
        save("plan and exp2", disabled_passes=[name for name in OPTIONAL_PASSES if name != "hardware-exp2"])
    if "candidates" in extras:
        name, choices = next(iter(choices_in(ours).items()))
        for rank, plan in enumerate(choices.ranked[1:_CANDIDATES], 2):
            with plan_file_of(format_plans([(name, choices.hardware, plan)])) as path:
                save(f"candidate {rank}", plan=path)
