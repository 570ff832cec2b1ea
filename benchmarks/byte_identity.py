"""Checks that `layout-compile --configs=iree` writes the same bytes as `iree-compile`.

    python benchmarks/byte_identity.py FILE_OR_FOLDER... [--target=gfx942]...

It compares whole vmfb files, which hold the device code. A case that IREE does not compile cleanly is listed
and not compared. Exits with 1 if a case differs, if only we refuse it, or if nothing was compared.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import iree_compile, measure

from layout_passes.pipelines import CompileOptions, LayoutError
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.source import read_source

AMD_TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
IDENTICAL, NO_REFERENCE = "identical", "no reference"


def compare(source: Path, target: str, time_limit: float) -> tuple[str, str]:
    """The verdict on one case, and its details."""
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder, "reference.vmfb")
        run = measure(iree_compile(source, target, "-o", str(reference)), time_limit)
        if run.status is None:
            return NO_REFERENCE, f"iree-compile took over {time_limit:g} s"
        if run.status != 0 or "error:" in run.stderr:
            return NO_REFERENCE, "iree-compile " + ("reports an error" if "error:" in run.stderr else "dies")
        expected = reference.read_bytes()
    try:
        result = compile_source(read_source(source), CompileOptions(target=target, configs="iree"))
    except LayoutError as error:
        return "refused", error.diagnostics[0].message
    counts = f"anchored {len(result.anchored)} of {len(result.kernels)}"
    if any(kernel.pipeline == "VectorDistribute" and not kernel.anchors for kernel in result.kernels):
        return "not anchored", counts
    return IDENTICAL if result.output == expected else "different", counts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--target", action="append", help="default: the four AMD targets")
    parser.add_argument("--time-limit", type=float, default=60, help="seconds for iree-compile, per case")
    arguments = parser.parse_args()
    sources = [found for path in arguments.paths for found in (sorted(path.rglob("*.mlir")) or [path])]
    verdicts: Counter[str] = Counter()
    for source in sources:
        for target in arguments.target or AMD_TARGETS:
            verdict, details = compare(source, target, arguments.time_limit)
            verdicts[verdict] += 1
            print(f"{source.name:40} {target:8} {verdict:13} {details}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return 0 if verdicts[IDENTICAL] and verdicts.keys() <= {IDENTICAL, NO_REFERENCE} else 1


if __name__ == "__main__":
    sys.exit(main())
