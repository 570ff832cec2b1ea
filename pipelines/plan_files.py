"""Reads and writes the files of `--plan` and `--emit-plan`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.pipelines.files import write_atomically
from layout_passes.pipelines.result import KernelRecord
from layout_passes.planning.plan import Plan
from layout_passes.planning.plan_file import format_plans, parse_plans

_MOST_BYTES = 64 << 20


def read_plans(path: str | os.PathLike[str]) -> Mapping[tuple[str, str], Plan]:
    """The plans in a file, by kernel name and target. Raises LayoutError."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise _refusal(name, f"a plan file may have {_MOST_BYTES >> 20} MiB, and this one has more")
        return parse_plans(data.decode(json.detect_encoding(data)), name)
    except OSError as error:
        raise _refusal(name, f"cannot read the plan file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise _refusal(
            name, "a plan file is JSON text, but this one is not UTF-8; --emit-plan writes one"
        ) from None


def write_plans(path: str | os.PathLike[str], kernels: Iterable[KernelRecord]) -> None:
    plans = [(k.name, k.planning.arch, k.planning.decision.chosen.plan) for k in kernels if k.planning]
    try:
        write_atomically(path, format_plans(plans).encode())
    except OSError as error:
        raise _refusal(os.fspath(path), f"cannot write the plan file: {error.strerror}") from None


def _refusal(name: str, message: str) -> LayoutError:
    return LayoutError([Diagnostic("error", name, 0, 0, message)])
