"""How often each block of a kernel runs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from layout_passes.simulator.device.batch import Batch
from layout_passes.simulator.device.dispatch import BATCH_LANES
from layout_passes.simulator.device.executor import execute, workgroups_at
from layout_passes.simulator.device.kernel import Kernel
from layout_passes.simulator.device.masks import first
from layout_passes.simulator.device.shared_memory import Garbage
from layout_passes.simulator.device.slicing import Slice, control_and, whole
from layout_passes.simulator.errors import KernelFault
from layout_passes.simulator.host.commands import Launch
from layout_passes.simulator.llvm.types import Array

_MOST_GROUPS = 4096
_MOST_GROUPS_WITH_DATA = 32
_CONTROL_BATCH_LANES = 1 << 18

# Fitted to attention and matmul kernels on one core; good to a factor of about three.
_SECONDS_FOR_A_STEP = 5e-6
_SECONDS_FOR_AN_ELEMENT = 2e-9


@dataclass
class Profile:
    """Totals by block over the whole grid, scaled up from the sampled workgroups."""

    waves: Array
    lanes: Array
    sampled: int
    depends_on_data: bool
    witnesses: dict[int, tuple[int, ...]]
    """For each block that runs, a workgroup in which it does."""


def sample(grid: tuple[int, int, int], most: int) -> Array:
    """All workgroups, or `most` spread evenly over every axis and period, as a causal kernel needs."""
    total = math.prod(grid)
    if total <= most:
        return workgroups_at(np.arange(total), grid)
    # A stride near the golden section that shares no factor with the total visits each residue equally.
    stride = int(total * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, total) != 1:
        stride += 1
    return workgroups_at(np.array(sorted(index * stride % total for index in range(most))), grid)


def batches(workgroups: Array, code: Slice) -> Iterator[Array]:
    size = max((BATCH_LANES if code.reads_data else _CONTROL_BATCH_LANES) // code.kernel.lanes, 1)
    return (workgroups[start : start + size] for start in range(0, len(workgroups), size))


def active_totals(batch: Batch) -> tuple[int, int]:
    """The waves and the lanes that are executing."""
    if batch.active is None:
        lanes = batch.groups * batch.lanes
        return lanes // batch.wave_size, lanes
    waves, copies = batch.active_waves(), batch.groups * batch.lanes // batch.active.size
    return int(waves.sum()) * copies // batch.wave_size, int(batch.active.sum()) * copies


def profile(kernel: Kernel, launch: Launch, most_groups: int = _MOST_GROUPS) -> Profile:
    code = control_and(kernel)
    if code.reads_data:
        most_groups = max(most_groups * _MOST_GROUPS_WITH_DATA // _MOST_GROUPS, 1)
    workgroups = sample(launch.grid, most_groups)
    totals = np.zeros((len(kernel.blocks), 2))
    witnesses: dict[int, tuple[int, ...]] = {}

    def observe(block: int, batch: Batch, slots: list[Any]) -> None:
        totals[block] += active_totals(batch)
        if block not in witnesses:
            witnesses[block] = tuple(batch.workgroups[0 if batch.active is None else first(batch.active)[0]])

    for part in batches(workgroups, code):
        execute(code, launch, part, Garbage(), observe)
    totals *= math.prod(launch.grid) / max(len(workgroups), 1)
    return Profile(totals[:, 0], totals[:, 1], len(workgroups), code.reads_data, witnesses)


def estimated_seconds(kernel: Kernel, launch: Launch) -> float:
    """Roughly how long simulating every workgroup takes."""
    lanes = math.prod(launch.grid) * kernel.lanes
    try:
        visits = profile(kernel, launch, most_groups=8).waves * kernel.wave_size
    except KernelFault as fault:
        if fault.kind == "hang":
            raise
        visits = np.full(len(kernel.blocks), lanes)  # The run itself will say whether the fault is real.
    per_step = _SECONDS_FOR_A_STEP / min(max(lanes, 1), BATCH_LANES)
    return sum(
        float(count) * (per_step + _SECONDS_FOR_AN_ELEMENT * step.instruction.type.count)
        for count, block in zip(visits, whole(kernel).blocks, strict=True)
        for step in block.steps
    )
