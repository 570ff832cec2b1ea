"""Times our matmuls beside cuBLAS and our convolutions beside cuDNN, and checks each against float64.

    python benchmarks/matmuls.py --target=h100
    python benchmarks/matmuls.py --target=h100 --only=compile    # needs no GPU
    python benchmarks/matmuls.py --only=time                     # needs no compiler

It exits with 1 if a result is wrong, or if ptxas finds that a kernel spills or loses a Hopper instruction.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent / "attention"))

import halves
import ptxas
from matmul_workloads import SUITES, name_of
from report import MOST_ERROR, table

Timed = Mapping[str, Mapping[str, float]]
"""By program, its microseconds and its error."""


def _compile(suite: str, problem: Any, arguments: argparse.Namespace) -> None:
    from layout_passes.dialect.products import portable
    from layout_passes.pipelines.compile import compile_string
    from layout_passes.pipelines.target_names import find_target

    folder = arguments.folder / suite / name_of(problem)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ours.vmfb").write_bytes(compile_string(problem.mlir(), target=arguments.target))
    if suite == "convolutions":
        target = portable(find_target(arguments.target)).name  # IREE has no sm_90a.
        (folder / "IREE.vmfb").write_bytes(compile_string(problem.mlir(), target=target, configs="iree"))


def suite_table(results: Mapping[str, Timed], peer: str) -> str:
    others = {"peer": peer} | ({"IREE": "IREE"} if all("IREE" in each for each in results.values()) else {})
    ratios = {
        workload: [timed[name]["microseconds"] / timed["ours"]["microseconds"] for name in others]
        for workload, timed in results.items()
    }
    rows = [
        [
            workload,
            *(f"{timed[name]['microseconds']:.1f}" for name in ("ours", *others)),
            *(f"{ratio:.2f}" for ratio in ratios[workload]),
            " / ".join(f"{timed[name]['error'] * 1e4:.1f}" for name in ("ours", *others)),
        ]
        for workload, timed in results.items()
    ]
    means = (f"**{geometric_mean(column):.2f}**" for column in zip(*ratios.values(), strict=True))
    times = [f"{label}, µs" for label in ("ours", *others.values())]
    header = ["workload", *times, *(f"× {label}" for label in others.values()), "errors, 1e-4"]
    return table(header, [*rows, ["geometric mean", *[""] * len(times), *means, ""]])


def wrong_results(problem: Any, timed: Timed) -> Iterator[str]:
    for name, found in timed.items():
        if not found["error"] <= MOST_ERROR[problem.element]:  # A NaN is wrong too.
            yield f"{name_of(problem)}, {name}: the relative error is {found['error']:.1e}"


def _time(suites: list[str], arguments: argparse.Namespace) -> list[str]:
    """Prints each suite's table as soon as it is known. Returns the wrong results."""
    import torch
    from matmul_timing import measure

    print(f"Measured on {halves.gpu_name()} with PyTorch {torch.__version__}.")
    wrong: list[str] = []
    for suite in suites:
        results = {}
        for problem in SUITES[suite]:
            programs = halves.programs_of(arguments.folder / suite, name_of(problem))
            timed = measure(problem, programs, arguments.rounds)
            results[name_of(problem)] = timed
            wrong += wrong_results(problem, timed)
        peer = "cuDNN" if suite == "convolutions" else "cuBLAS"
        print(f"\n### {suite}\n\n{suite_table(results, peer)}", flush=True)
    return wrong


def main() -> int:
    arguments = halves.parse(halves.make_parser(__doc__, "build/matmuls", SUITES))
    suites = arguments.suite or list(SUITES)
    problems = [(suite, problem) for suite in suites for problem in SUITES[suite]]
    if arguments.only != "time":
        with ThreadPoolExecutor(arguments.jobs) as pool:
            list(pool.map(lambda pair: _compile(pair[0], pair[1], arguments), problems))
    ours = {}
    for suite, problem in problems:
        programs = halves.programs_of(arguments.folder / suite, name_of(problem))
        ours[f"{suite}, {name_of(problem)}"] = programs["ours"].read_bytes()
    assembled = ptxas.assemble_all(ours, arguments.jobs)
    wrong = _time(suites, arguments) if arguments.only != "compile" else []
    faults = ptxas.faults(assembled)
    print(f"\nptxas has read {len(assembled)} programs.")
    print(*(f"PTXAS: {each}" for each in faults), *(f"WRONG: {each}" for each in wrong), sep="\n")
    return 1 if faults or wrong else 0


if __name__ == "__main__":
    sys.exit(main())
