"""Times the simulator on the two sample attentions, and exits 1 if it misses a limit.

    python benchmarks/simulator_speed.py [--target=gfx942 ...]

Each figure comes from a new process that loads a compiled program, so it includes reading the LLVM IR and
leaves out compiling.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

from harness import SAMPLES

from layout_passes.pipelines import Runnable
from layout_passes.simulator.targets import TARGETS

ALL_TARGETS = (*TARGETS, "sm_80", "sm_90a")
MOST_BYTES = 2 << 30
# The job, its sample, and the seconds it may take.
JOBS = (("simulate 2x256x64", "small_attention.mlir", 3.0), ("count 20x4096x64", "sdxl_attention.mlir", 10.0))


def measure(job: str, saved: Path) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds and the peak resident bytes of this process."""
    runnable = Runnable.load(saved)
    wall, cpu = time.perf_counter(), time.process_time()
    if job.startswith("count"):
        runnable.count()
    else:
        runnable.run(runnable.random_inputs())
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    # getrusage would report the parent's peak, which a new process inherits.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return wall, cpu, int(peak) * 1024


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", action="append", choices=ALL_TARGETS, help="default: all")
    parser.add_argument("--configs", help="as for layout-compile")
    arguments = parser.parse_args()
    options = {"configs": arguments.configs} if arguments.configs else {}
    missed = 0
    print("| Job | Target | Wall s | CPU s | Peak MiB | Limit |\n| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "program.zip")
        for job, sample, most_seconds in JOBS:
            for target in arguments.target or ALL_TARGETS:
                Runnable.from_file(SAMPLES / sample, None, target=target, **options).save(saved)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    wall, cpu, peak = pool.apply(measure, (job, saved))
                is_met = wall < most_seconds and peak < MOST_BYTES
                missed += not is_met
                limit = f"{most_seconds:g} s, 2 GiB: {'met' if is_met else 'MISSED'}"
                print(f"| {job} | {target} | {wall:.2f} | {cpu:.2f} | {peak >> 20} | {limit} |", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
