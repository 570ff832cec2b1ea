"""Times our attention kernels beside IREE's, FlashAttention-2 and cuDNN, and checks each against float64.

    python benchmarks/attention/run.py --target=sm_80            # or gfx942, with PyTorch for ROCm
    python benchmarks/attention/run.py --target=sm_80 --only=compile    # needs no GPU
    python benchmarks/attention/run.py --only=time                      # needs no compiler

It writes results.json, results.md and speed.svg to its folder, and exits with 1 if a result is wrong.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import report
from workloads import SUITES, Workload

_EXTRAS = ("passes", "pipelined", "candidates")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", help="what to compile for")
    parser.add_argument("--folder", type=Path, default=Path("build/attention"), help="default: %(default)s")
    parser.add_argument("--only", choices=("compile", "time"), help="do one half")
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all; may be repeated")
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        choices=_EXTRAS,
        help="the headline workloads with each pass left out, or pipelined; or the planner's runners-up",
    )
    parser.add_argument("--rounds", type=int, default=15, help="calls of each program (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.only != "time" and not arguments.target:
        parser.error("give --target, or --only=time for programs that are compiled already")
    return arguments


def _compile(workloads: list[Workload], arguments: argparse.Namespace) -> None:
    from programs import compile_programs

    def one(workload: Workload) -> None:
        extras = [name for name in arguments.also if name == "candidates" or workload in SUITES["headline"]]
        compile_programs(workload, arguments.target, arguments.folder / workload.name, extras)
        print(f"compiled {workload.name}", file=sys.stderr)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(one, workloads))


def _time(workloads: list[Workload], folder: Path, rounds: int) -> int:
    import torch
    from timing import measure

    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU; --only=compile builds the programs for a machine that has one")
    results = {}
    for workload in workloads:
        programs = {path.stem: path for path in sorted((folder / workload.name).glob("*.vmfb"))}
        if "ours" not in programs:
            raise SystemExit(f"{folder} has no programs for {workload.name}; compile them with --target")
        results[workload.name] = measure(workload, programs, rounds)
    gpu = f"{torch.cuda.get_device_name()} with PyTorch {torch.__version__}"
    (folder / "results.json").write_text(json.dumps({"version": 1, "gpu": gpu, "results": results}, indent=1))
    (folder / "results.md").write_text(tables := report.tables(results, gpu), encoding="utf-8")
    report.plot(results, torch.cuda.get_device_name(), folder / "speed.svg")
    wrong = report.wrong_results(results)
    print(tables, *(f"WRONG: {each}" for each in wrong), sep="\n")
    return 1 if wrong else 0


def main() -> int:
    arguments = _arguments()
    workloads = [workload for suite in arguments.suite or SUITES for workload in SUITES[suite]]
    if arguments.only != "time":
        _compile(workloads, arguments)
    return 0 if arguments.only == "compile" else _time(workloads, arguments.folder, arguments.rounds)


if __name__ == "__main__":
    sys.exit(main())
