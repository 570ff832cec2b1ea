"""Times our attention kernels beside IREE's, FlashAttention-2 and cuDNN, and checks each against float64.

    python benchmarks/attention/run.py --target=h100             # or gfx942, with PyTorch for ROCm
    python benchmarks/attention/run.py --target=h100 --only=compile    # needs no GPU
    python benchmarks/attention/run.py --only=time                     # needs no compiler

It writes results.json, results.md and speed.svg to its folder. It exits with 1 if a result is wrong, or if
ptxas finds that the planner's pick spills or loses a Hopper instruction.
"""

from __future__ import annotations

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import halves
import ptxas
import report
from workloads import SUITES, Workload

_EXTRAS = ("passes", "pipelined", "candidates")


def _arguments() -> argparse.Namespace:
    parser = halves.make_parser(__doc__, "build/attention", SUITES)
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        choices=_EXTRAS,
        help="the headline workloads with each pass left out, or pipelined; or the planner's runners-up",
    )
    return halves.parse(parser)


def _compile(workloads: list[Workload], arguments: argparse.Namespace) -> None:
    from programs import compile_programs

    def one(workload: Workload) -> None:
        extras = [name for name in arguments.also if name == "candidates" or workload in SUITES["headline"]]
        compile_programs(workload, arguments.target, arguments.folder / workload.name, extras)
        print(f"compiled {workload.name}", file=sys.stderr)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(one, workloads))


def _assemble(workloads: list[Workload], folder: Path, jobs: int) -> tuple[str, list[str]]:
    """The table of ptxas, and the faults of the planner's picks. A variant may well spill."""
    paths = {
        workload.name if name == "ours" else f"{workload.name}, {name}": path
        for workload in workloads
        for name, path in halves.programs_of(folder, workload.name).items()
        if name != "IREE"
    }
    found = ptxas.assemble_all({label: path.read_bytes() for label, path in paths.items()}, jobs)
    picks = {label: each for label, each in found.items() if paths[label].stem == "ours"}
    shown = {label: each for label, each in found.items() if label in picks or each.faults}
    return ptxas.summary(shown), ptxas.faults(picks)


def _time(workloads: list[Workload], folder: Path, rounds: int) -> tuple[str, list[str]]:
    """The tables, and the wrong results."""
    import torch
    from timing import measure

    card, results = halves.gpu_name(), {}
    for workload in workloads:
        results[workload.name] = measure(workload, halves.programs_of(folder, workload.name), rounds)
        # If a later kernel hangs, this much is known.
        print(
            f"timed {workload.name}: {results[workload.name]['ours']['microseconds']:.1f} µs", file=sys.stderr
        )
    gpu, peak = f"{card} with PyTorch {torch.__version__}", report.peak_of(card)
    (folder / "results.json").write_text(json.dumps({"version": 1, "gpu": gpu, "results": results}, indent=1))
    report.plot(results, card, peak, folder / "speed.svg")
    return report.tables(results, gpu, peak), list(report.wrong_results(results))


def main() -> int:
    arguments = _arguments()
    workloads = [workload for suite in arguments.suite or SUITES for workload in SUITES[suite]]
    if arguments.only != "time":
        _compile(workloads, arguments)
    text, faults = _assemble(workloads, arguments.folder, arguments.jobs)
    wrong: list[str] = []
    if arguments.only != "compile":
        tables, wrong = _time(workloads, arguments.folder, arguments.rounds)
        text = f"{tables}\n{text}"
        (arguments.folder / "results.md").write_text(text, encoding="utf-8")
    print(text, *(f"PTXAS: {each}" for each in faults), *(f"WRONG: {each}" for each in wrong), sep="\n")
    return 1 if faults or wrong else 0


if __name__ == "__main__":
    sys.exit(main())
