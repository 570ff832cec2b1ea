"""The steps of a self-test. Each runs in a process of its own."""

from __future__ import annotations

from pathlib import Path

from layout_passes.pipelines.running.processes import StepResult
from layout_passes.pipelines.self_test.cases import CASES


def compile_case(result: StepResult, name: str, file: str, target: str) -> None:
    CASES[name].compile(target, Path(file))


def run_case(result: StepResult, name: str, file: str, device: str) -> None:
    """It keeps the comparison that came nearest to failing, or the first that did."""
    case, nearest = CASES[name], -1.0
    for comparison in case.check(Path(file), device):
        share = comparison.error / comparison.tolerance
        if share > nearest or not comparison.ok:
            nearest, result.facts = share, {"error": comparison.error, "tolerance": comparison.tolerance}
        if not comparison.ok:
            result.failure = f"wrong numbers: {comparison}"
            return
    result.facts["time"] = case.time(Path(file), device)
