"""What the benchmarks share that compile on one machine and time on another: their flags and their folder."""

from __future__ import annotations

import argparse
import os
from collections.abc import Collection
from pathlib import Path


def make_parser(description: str | None, folder: str, suites: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--target", help="what to compile for")
    add("--folder", type=Path, default=Path(folder), help="default: %(default)s")
    add("--only", choices=("compile", "time"), help="do one half")
    add("--suite", action="append", choices=suites, help="default: all; may be repeated")
    add("--jobs", type=int, default=os.cpu_count(), help="compiles at once (default: all cores)")
    add("--rounds", type=int, default=15, help="calls of each program (default: %(default)s)")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if arguments.only != "time" and not arguments.target:
        parser.error("give --target, or --only=time for programs that are compiled already")
    return arguments


def programs_of(folder: Path, workload: str) -> dict[str, Path]:
    """What the first half left for the second, by name."""
    programs = {path.stem: path for path in sorted((folder / workload).glob("*.vmfb"))}
    if "ours" not in programs:
        raise SystemExit(f"{folder} has no programs for {workload}; compile them with --target")
    return programs


def gpu_name() -> str:
    """Exits if there is no GPU."""
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU; --only=compile builds the programs for a machine that has one")
    return str(torch.cuda.get_device_name())
