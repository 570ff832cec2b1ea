"""Finds a GPU's driver library, so that the attention call and IREE's runtime use the same one."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from layout_passes.host.errors import RunError

OR_SIMULATE = ", or use the simulator (the device sim)"
HIP_PATH_VARIABLE = "IREE_HIP_DYLIB_PATH"
"""IREE's: entries between semicolons, each a folder that has the library, or `file:` and a library."""

NEEDS = {
    "hip": "an AMD GPU and ROCm's HIP library, version 6 or later",
    "cuda": "an NVIDIA GPU and its driver",
}

# Only ROCm's development package has the first.
_HIP_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")


def hip_library_names() -> list[str]:
    """What to try, in order."""
    # PyTorch ships its own copy, and its streams mean nothing to any other.
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    loaded = [line.split(maxsplit=5)[-1] for line in lines if "/libamdhip64" in line]
    entries = filter(None, os.environ.get(HIP_PATH_VARIABLE, "").split(";"))
    chosen = [name for entry in entries for name in _libraries_at(entry)]
    rocm = os.environ.get("ROCM_PATH") or "/opt/rocm"
    return [*loaded[:1], *chosen, *_HIP_NAMES, *_libraries_at(os.path.join(rocm, "lib"))]


def _libraries_at(entry: str) -> list[str]:
    if entry.startswith("file:"):
        return [entry.removeprefix("file:")]
    return [os.path.join(entry, name) for name in _HIP_NAMES]


def load_library(kind: str, names: Sequence[str]) -> ctypes.CDLL:
    """The first of `names` that loads. The RunError has the loader's words, which may name a dependency."""
    failures = []
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            failures.append(str(error) if str(error).startswith(name) else f"{name}: {error}")
    remedy = (
        f"install ROCm, or point ROCM_PATH or {HIP_PATH_VARIABLE} at it"
        if kind == "hip"
        else "install the driver"
    )
    raise RunError(
        f"the device {kind} needs {NEEDS[kind]}, but {os.path.basename(names[0])} cannot be loaded; "
        f"{remedy}{OR_SIMULATE}. The loader says:\n  " + "\n  ".join(failures)
    )
