"""Measures `layout-explain` beside `layout-compile`, and the size of what it writes.

    python benchmarks/explain_cost.py [--kernels 200] [--target=gfx942] [FILE ...]

Times are CPU seconds, the least of the repeats. Exits with 1 if a report on one kernel takes more than twice
the compile, or its page is 2 MB or more.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from harness import SAMPLES, layout_compile, many_attentions, measure

_MOST_RATIO, _MOST_BYTES = 2.0, 2_000_000
_LARGE_TILE = (
    "#iree_vector_ext.nested_layout<subgroup_tile = [2, 4], batch_tile = [8, 8], outer_tile = [1, 1], "
    "thread_tile = [4, 16], element_tile = [4, 1], subgroup_strides = [4, 1], thread_strides = [16, 1]>"
)


def least_seconds(commands: list[list[str]], repeats: int) -> list[float]:
    """Alternates the commands, so that a change in the machine's load meets them all."""
    seconds: list[list[float]] = [[] for _ in commands]
    for _ in range(repeats):
        for command, times in zip(commands, seconds, strict=True):
            if (run := measure(command)).status != 0:
                sys.exit(f"{command[0]} failed:\n{run.stderr}")
            times.append(run.cpu_seconds)
    return [min(times) for times in seconds]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    singles = [SAMPLES / "sdxl_attention.mlir", SAMPLES / "configured_matmul.mlir"]
    parser.add_argument("files", nargs="*", type=Path, default=singles, help="programs of one kernel")
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--kernels", type=int, default=200, help="in the large model; 0 leaves it out")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    explain, within = str(Path(sys.executable).with_name("layout-explain")), True
    print(f"{'input':<36}{'compile s':>10}{'explain s':>10}{'ratio':>7}{'page kB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        page, model = Path(folder, "page.html"), Path(folder, f"{arguments.kernels}_kernels.mlir")
        model.write_text(many_attentions(arguments.kernels))
        for source in [*arguments.files, *[model] * bool(arguments.kernels)]:
            compiling = layout_compile(source, arguments.target)
            commands = [[*compiling, "-o", "/dev/null"], [explain, *compiling[1:], "-o", str(page)]]
            compiled, explained = least_seconds(commands, 1 if source == model else arguments.repeats)
            ratio, size = explained / compiled, page.stat().st_size
            print(f"{source.name:<36}{compiled:>10.2f}{explained:>10.2f}{ratio:>7.2f}{size / 1000:>9.0f}")
            within &= source == model or (ratio <= _MOST_RATIO and size < _MOST_BYTES)
        (explained,) = least_seconds([[explain, "--layout", _LARGE_TILE, "-o", str(page)]], arguments.repeats)
        print(f"{'a 256x512 tile':<46}{explained:>10.2f}{page.stat().st_size / 1000:>16.0f}")
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
