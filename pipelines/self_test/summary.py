"""The self-test's report, which people paste into bug reports. So it names no user and no folder."""

from __future__ import annotations

import os
import platform
import re
import textwrap
from collections.abc import Iterable, Mapping

import numpy as np

from layout_passes import __version__
from layout_passes.dialect.hardware import Hardware
from layout_passes.pipelines.running.processes import StepResult
from layout_passes.pipelines.self_test.cases import CASES
from layout_passes.pipelines.versions import iree_versions

_LONGEST_REMARK = 500
_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[^\s/'\":]+/)+")


def software() -> str:
    packages = {"layout-passes": __version__, **iree_versions(), "numpy": np.__version__}
    return ", ".join(f"{name} {version}" for name, version in packages.items())


def heading(device: str, record: Hardware, compiled_with: str) -> str:
    sizes = f"{record.units} units, {record.chiplets} chiplet{'s' * (record.chiplets != 1)}"
    rows = {
        "software": software(),
        "system": f"Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        "device": device,
        "record": f"{record.name}: {sizes}, {record.shared_bytes_per_workgroup:,} shared bytes a workgroup",
    }
    if compiled_with != rows["software"]:
        rows["compiled"] = compiled_with
    return "\n".join(["layout-run --self-test", *(f"{name:<10}{text}" for name, text in rows.items())])


def table(results: Mapping[str, StepResult], folders: Iterable[str]) -> str:
    width = max(map(len, results)) + 2
    lines = [f"{'case':<{width}}{'launch':<9}{'error':<9}{'limit':<9}result"]
    for name, result in results.items():
        facts = result.facts
        error, limit = (f"{facts[key]:.1e}" if key in facts else "-" for key in ("error", "tolerance"))
        verdict = "FAILED" if result.failure else f"ok  {facts.get('time', '')}".strip()
        lines.append(f"{name:<{width}}{CASES[name].path:<9}{error:<9}{limit:<9}{verdict}")
        for remark in filter(None, [result.failure, *result.warnings]):
            lines.append(textwrap.indent(without_folders(remark, folders)[:_LONGEST_REMARK], "    "))
    failed = sum(bool(result.failure) for result in results.values())
    verdict = f"FAILED: {failed}" if failed else f"PASSED: {len(results)}"
    verdict += f" of {len(results)} cases"
    if left_out := len(CASES) - len(results):
        verdict += f"; {left_out} more were left out"
    return "\n".join([*lines, "", verdict])


def without_folders(text: str, known: Iterable[str] = ()) -> str:
    """Leaves only the names of files. The `known` folders and the user's own may have spaces in theirs."""
    for folder in sorted({*known, os.path.expanduser("~"), os.getcwd()} - {"/"}, key=len, reverse=True):
        text = text.replace(folder, "/...")
    return _FOLDERS.sub("", text)
