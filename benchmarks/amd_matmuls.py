"""Prints the counts of the headline matmuls on AMD targets, with IREE's in brackets. No GPU is needed.

They come from the assembly and the simulator, and are no times. docs/benchmarks.md defines them.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

from amd_table import MISSING, parse_with_targets, print_header, print_row
from matmul_workloads import HEADLINE, name_of

from layout_passes.diagnostics import LayoutError
from layout_passes.host.errors import RunError
from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.running.runnable import compile_runnable
from layout_passes.pipelines.source import make_source
from layout_passes.simulator.assembly import Resources
from layout_passes.simulator.hot_loop.figures import Latencies, loop_figures

LISTED = ("gfx942", "gfx950", "gfx1100", "gfx1201")
COLUMNS = ("global MB", "LDS cycles, millions", "LDS stalls, estimate", "spills")


def _counts(problem: Any, options: CompileOptions) -> tuple[bool, list[str]]:
    """Whether the planner has the matmul, and a cell for each column."""
    runnable, result = compile_runnable(make_source(problem.mlir()), options)
    launches = runnable.count(dynamic_sizes=[getattr(problem, axis) for axis in problem.dynamic])
    largest = max(launches, key=lambda each: each.global_read_bytes)
    estimates = loop_figures(result.intermediates, Latencies())[largest.kernel].estimates
    assert isinstance(largest.resources, Resources)
    return any(kernel.planning for kernel in result.kernels), [
        f"{sum(each.global_read_bytes + each.global_write_bytes for each in launches) / 1e6:.0f}",
        f"{sum(each.shared_cycles for each in launches) / 1e6:.2f}",
        f"{estimates.lds_stalls:.0f}" if estimates else MISSING,
        str(largest.resources.vector_spills),
    ]


def _cells(problem: Any, target: str) -> list[str]:
    is_planned, ours = _counts(problem, CompileOptions(target=target))
    if not is_planned:
        return ["IREE's", *ours]
    try:
        _, irees = _counts(problem, CompileOptions(target=target, configs="iree"))
    except (LayoutError, RunError) as error:
        print(f"{name_of(problem)}: IREE's kernel cannot be counted: {error}", file=sys.stderr)
        irees = [MISSING] * len(COLUMNS)
    return ["ours", *(f"{own} ({other})" for own, other in zip(ours, irees, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments = parse_with_targets(parser, LISTED)
    print_header("target", "workload", "kernel", *COLUMNS)
    for target in arguments.targets:
        for problem in HEADLINE:
            print_row(target, name_of(problem), *_cells(problem, target))


if __name__ == "__main__":
    main()
