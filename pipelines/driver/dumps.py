"""Carries IREE's dump flags across the cuts, and says when a flag cannot be carried."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from layout_passes.diagnostics import Diagnostic
from layout_passes.pipelines.driver.messages import Request
from layout_passes.pipelines.iree_flags import PHASES, IreeFlags, flag_name

_BACK_END_DUMPS = ("iree-hal-dump-executable-intermediates-to", "iree-hal-dump-executable-binaries-to")
_ALL_DUMPS = "iree-hal-dump-executable-files-to"

_CHANGED_BY_CUTS = {
    "mlir-timing": "prints one report for each leg of the compile, and leaves out our passes",
    "mlir-pass-statistics": "prints one report for each leg of the compile, and leaves out our passes",
    "mlir-print-ir-tree-dir": "numbers its files anew in each leg of the compile, so some may be overwritten",
}


def flag_warnings(flags: IreeFlags) -> list[Diagnostic]:
    return [
        Diagnostic("warning", None, 0, 0, f"--{name} {effect}")
        for name, effect in _CHANGED_BY_CUTS.items()
        if flags.value(name) not in (None, "false", "0")
    ]


def deliver_phase_dumps(request: Request) -> None:
    """Moves each phase's file to the user's folder, from the leg that ran that phase.

    A leg also dumps phases that were over before it began, as they are by then, under the same names.
    """
    if not request.flags.dump_phases_to:
        return
    legs = sorted(request.phase_dumps.glob("*..*"), key=lambda leg: PHASES.index(leg.name.split("..")[0]))
    delivered = set()
    for leg in legs:
        for dump in leg.iterdir():
            if dump.name not in delivered:
                delivered.add(dump.name)
                Path(request.flags.dump_phases_to).mkdir(parents=True, exist_ok=True)
                shutil.move(dump, Path(request.flags.dump_phases_to, dump.name))


def keeping_intermediates(flags: IreeFlags, scratch: Path) -> IreeFlags:
    """`flags`, with the back end's dumps sent to `scratch`, where no file of an earlier compile can be."""
    others = [flag for flag in flags.library if flag_name(flag) not in _BACK_END_DUMPS]
    return replace(flags, library=(*others, *(f"--{name}={scratch / name}" for name in _BACK_END_DUMPS)))


def collect_intermediates(flags: IreeFlags, scratch: Path) -> dict[str, bytes]:
    """Reads what `keeping_intermediates` caught, and copies it to where the user's `flags` wanted it."""
    files: dict[str, bytes] = {}
    for name in _BACK_END_DUMPS:
        caught = scratch / name
        if caught.is_dir():
            files |= {path.name: path.read_bytes() for path in sorted(caught.iterdir()) if path.is_file()}
            if wanted := flags.value(name) or flags.value(_ALL_DUMPS):
                shutil.copytree(caught, wanted, dirs_exist_ok=True)
    return files
