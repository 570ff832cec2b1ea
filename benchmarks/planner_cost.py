"""Times planning alone, and the whole compile, for each file on each target.

python benchmarks/planner_cost.py FILE... [--target=gfx942]
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from layout_passes.diagnostics import LayoutError
from layout_passes.dialect.hardware import HARDWARE
from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.source import read_source
from layout_passes.planning.planner import choose_plan


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--target", action="append", choices=HARDWARE, help="default: all; may be repeated")
    arguments = parser.parse_args()
    print("| file | target | compile, s | planning, ms for the slowest kernel |\n| --- | --- | --- | --- |")
    for path in arguments.files:
        for target in arguments.target or HARDWARE:
            start = time.perf_counter()
            try:
                kernels = compile_source(read_source(path), CompileOptions(target=target)).kernels
            except LayoutError:
                print(f"| {path.stem} | {target} | does not compile | |")
                continue
            whole, planning = time.perf_counter() - start, [0.0]
            for problem in (kernel.planning.problem for kernel in kernels if kernel.planning):
                start = time.perf_counter()
                choose_plan.__wrapped__(problem, HARDWARE[target])
                planning.append(time.perf_counter() - start)
            print(f"| {path.stem} | {target} | {whole:.1f} | {max(planning) * 1e3:.0f} |", flush=True)


if __name__ == "__main__":
    main()
