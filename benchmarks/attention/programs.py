"""Compiles what is timed: our kernel, IREE's, and ours with other plans or with passes left out."""

from __future__ import annotations

import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from workloads import Workload

from layout_passes.diagnostics import LayoutError
from layout_passes.dialect.products import portable
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.options import SWITCHABLE_PASSES, CompileOptions
from layout_passes.pipelines.result import CompileResult
from layout_passes.pipelines.source import make_source
from layout_passes.pipelines.target_names import find_target
from layout_passes.pipelines.tuning.candidates import choices_in, plan_file_of
from layout_passes.planning.plan import Plan
from layout_passes.planning.plan_file import format_plans
from layout_passes.planning.problem import STREAM

_FOR_OTHER_OPS = ("fuse-attention", "share-weights", "merge-dispatches", "split-sums", "cheap-activations")
OPTIONAL_PASSES = tuple(name for name in SWITCHABLE_PASSES if name not in ("anchor-layouts", *_FOR_OTHER_OPS))
_CANDIDATES = 8
_MOST_SCORES_FOR_IREE = 1 << 25  # Of one head. IREE builds a causal mask in memory, and is slow.


def compile_programs(workload: Workload, target: str, folder: Path, extras: Collection[str]) -> None:
    """Writes `NAME.vmfb` files to `folder`. One that would equal `ours.vmfb` is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.vmfb"):
        stale.unlink()

    def compiled(**options: Any) -> CompileResult:
        return compile_source(make_source(workload.mlir()), CompileOptions(**{"target": target, **options}))

    def save(name: str, **options: Any) -> None:
        if (output := compiled(**options).output) != ours.output:
            (folder / f"{name}.vmfb").write_bytes(output)

    ours = compiled()
    (folder / "ours.vmfb").write_bytes(ours.output)
    try:
        if workload.queries * workload.keys <= _MOST_SCORES_FOR_IREE:
            # This gives the bytes that iree-compile does, which has no sm_90a.
            stock = compiled(configs="iree", target=portable(find_target(target)).name)
            (folder / "IREE.vmfb").write_bytes(stock.output)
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
    kernel, choices = next(iter(choices_in(ours).items()))
    plans: dict[str, Plan] = {}
    if "candidates" in extras:
        plans |= {f"candidate {rank}": plan for rank, plan in enumerate(choices.ranked[1:_CANDIDATES], 2)}
    if "pipelined" in extras and not choices.ranked[0].pipelined:
        plans |= _pipelined(choices.ranked[0])
    for name, plan in plans.items():
        with plan_file_of(format_plans([(kernel, choices.hardware, plan)])) as path:
            try:
                save(name, plan=path)
            except LayoutError as error:
                print(f"{workload.name}: no '{name}': {error.diagnostics[0].message}", file=sys.stderr)


def _pipelined(plan: Plan) -> dict[str, Plan]:
    """Scores that run ahead take registers, which a shorter step gives back."""
    plan = replace(plan, pipelined=True, buffers=2, transfers=(), schedule=None)
    halved = tuple((name, max(16, size // 32 * 16) if name == STREAM else size) for name, size in plan.tiles)
    return {"pipelined": plan, "pipelined, with half the step": replace(plan, tiles=halved)}
