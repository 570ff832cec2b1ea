"""Measures the time and memory of `layout-compile` beside `iree-compile`, and the time in our passes.

    python benchmarks/compile_cost.py [--kernels 1 20 200] [--configs=iree]

Times are the least of the repeats. Memory is the sum of the peak resident sizes of a command's processes.
Exits with 1 if a ratio is over `--limit`.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import SAMPLES, Run, iree_compile, layout_compile, many_attentions, measure

from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.driver.supervisor import Listener
from layout_passes.pipelines.source import read_source

MEASURES: dict[str, Callable[[Run], float]] = {
    "wall s": lambda run: run.wall_seconds,
    "CPU s": lambda run: run.cpu_seconds,
    "memory MiB": lambda run: run.peak_bytes / 2**20,
}


class PassTimer(Listener):
    """Adds up the steps in which one of our passes runs."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._since: float | None = None

    def progress(self, step: str) -> None:
        now = time.perf_counter()
        if self._since is not None:
            self.seconds += now - self._since
        self._since = now if step.startswith("running ") else None


def side_by_side(commands: tuple[list[str], list[str]], repeats: int) -> tuple[list[Run], list[Run]]:
    """Alternates the two commands, so that a change in the machine's load meets both."""
    runs: tuple[list[Run], list[Run]] = ([], [])
    for _ in range(repeats):
        for command, results in zip(commands, runs, strict=True):
            results.append(measure([*command, "-o", "/dev/null"]))
            if results[-1].status != 0:
                sys.exit(f"{command[0]} failed:\n{results[-1].stderr}")
    return runs


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kernels", type=int, nargs="+", default=[1, 20, 200], help="1 is SDXL's attention")
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--configs", default="iree")
    parser.add_argument("--limit", type=float, default=2.0)
    arguments = parser.parse_args()
    worst = 0.0
    print(f"{'kernels':>7}  {'measure':24} {'iree-compile':>12} {'layout-compile':>14} {'ratio':>6}")
    for count in arguments.kernels:
        with tempfile.TemporaryDirectory() as folder:
            source = SAMPLES / "sdxl_attention.mlir"
            if count > 1:
                source = Path(folder, "module.mlir")
                source.write_text(many_attentions(count))
            commands = (
                iree_compile(source, arguments.target),
                layout_compile(source, arguments.target, f"--configs={arguments.configs}"),
            )
            theirs, ours = side_by_side(commands, repeats=max(1, 7 // count))
            timer = PassTimer()
            # Our passes are done by then, so LLVM need not run.
            until = ["--compile-to=executable-targets"]
            options = CompileOptions(target=arguments.target, configs=arguments.configs, iree_flags=until)
            compile_source(read_source(source), options, listener=timer)
        for name, value in MEASURES.items():
            reference, measured = min(map(value, theirs)), min(map(value, ours))
            worst = max(worst, measured / reference)
            print(f"{count:7}  {name:24} {reference:12.2f} {measured:14.2f} {measured / reference:6.2f}")
        print(
            f"{count:7}  {'our passes, ms a kernel':24} {'':12} {timer.seconds / count * 1e3:14.1f}",
            flush=True,
        )
    return 0 if worst <= arguments.limit else 1


if __name__ == "__main__":
    sys.exit(main())
