"""The plans that are worth a try for each kernel of a program, and how to compile with them."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.pipelines.driver.kernel_names import is_version_of
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.result import CompileResult
from layout_passes.planning.plan import Plan
from layout_passes.planning.planner import Decision, NoPlan, Preferences

if TYPE_CHECKING:
    from iree.compiler import ir

_STAGE = "kernels"  # The last one before the planner rewrites them.


@dataclass(frozen=True)
class Choices:
    hardware: Hardware
    ranked: tuple[Plan, ...]
    """The planner's best, its own pick first."""
    default: Plan | None
    """What the compile used. None for a kernel that it left to IREE."""


def candidate_readers(options: CompileOptions) -> dict[str, Callable[[ir.Operation], Any]]:
    """With these, `choices_in` also knows the kernels that are left to IREE or have a plan from a file."""
    intrinsic = Intrinsic.named(options.intrinsic) if options.intrinsic else None
    return {_STAGE: partial(_decisions, Preferences(options.forced_kernel, intrinsic))}


def _decisions(preferences: Preferences, module: ir.Operation) -> dict[str, tuple[Hardware, Decision]]:
    """Runs in the compile's worker, which alone loads the compiler."""
    from layout_passes.formula.expr import Unsupported
    from layout_passes.pipelines.driver.kernels import find_kernels
    from layout_passes.tiling.plan_kernels import Tileable

    found = {}
    for kernel in find_kernels(module):
        with suppress(Unsupported, NoPlan):
            tileable = Tileable.of(kernel.function)
            found[kernel.name] = tileable.hardware, tileable.decide(preferences)
    return found


def choices_in(compiled: CompileResult) -> dict[str, Choices]:
    """By kernel. One with a config of the user's has none, as that wins over any plan."""
    configured = [each.name for each in compiled.kernels if each.config_origin == "user"]
    found = {
        name: Choices(hardware, _ranked(decision), None)
        for name, (hardware, decision) in compiled.snapshots.get(_STAGE, {}).items()
        if not any(is_version_of(each, name) for each in configured)
    }
    for name, planning in ((each.name, each.planning) for each in compiled.kernels if each.planning):
        # The compile's own decision has learnt from any spills, but one for a given plan has no runners-up.
        ranked = found[name].ranked if planning.is_given and name in found else _ranked(planning.decision)
        found[name] = Choices(planning.hardware, ranked, planning.decision.chosen.plan)
    return found


def _ranked(decision: Decision) -> tuple[Plan, ...]:
    return tuple(each.plan for each in (decision.chosen, *decision.runners_up))


@contextmanager
def plan_file_of(plans: str) -> Iterator[str]:
    """The path of a temporary file with this text."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(plans, file=file, flush=True)
        yield file.name
