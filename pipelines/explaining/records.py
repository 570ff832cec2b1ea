"""What passes between the caller and the stages in `reading/`. Importing this does not load IREE."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.pipelines.explaining.model import KernelReport, Merge, Sizes, Split
from layout_passes.pipelines.result import KernelRecord
from layout_passes.planning.problem import Problem

if TYPE_CHECKING:
    from layout_passes.pipelines.driver.stages import Stage


@dataclass(frozen=True)
class KernelInput:
    """A kernel before it is configured. The planner has a `problem` for it, or it is `unplannable`."""

    hardware: Hardware | None = None
    split: Split | None = None
    merge: Merge | None = None
    problem: Problem | None = None
    unplannable: str | None = None
    sizes: Sizes | None = None  # Of its one contraction, as the program has it.
    has_dynamic_batch: bool = False  # The problem then has only a typical value.
    has_dynamic_repeats: bool = False
    key_mask_bytes: int = 0  # Of masks and biases that are the same for every row.
    spare_registers: int = 0  # Held back after an earlier try spilled.


@dataclass(frozen=True)
class ReadRecord(KernelRecord):
    kernel: KernelReport | None = None
    dispatch: KernelInput = KernelInput()
    intrinsics: tuple[Intrinsic, ...] = ()


def edit_stages(job: str, arguments: tuple[object, ...], stages: list[Stage]) -> list[Stage]:
    """Calls the function `job` of `reading.stages`, which only the worker should have to import."""
    from layout_passes.pipelines.explaining.reading import stages as jobs

    edited: list[Stage] = getattr(jobs, job)(stages, *arguments)
    return edited
