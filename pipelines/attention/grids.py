"""Keeps a launch within what the driver takes, and within the 32 bits in which kernels number workgroups."""

from __future__ import annotations

from layout_passes.dialect.hardware import HARDWARE
from layout_passes.pipelines.attention.compiled import Kernel
from layout_passes.pipelines.attention.schedule import Launch
from layout_passes.simulator.errors import RunError

# One below what the drivers take. IREE cuts larger counts down to their limit, which may so hide any count.
_MOST_WORKGROUPS = ((1 << 31) - 2, (1 << 16) - 2, (1 << 16) - 2)


def fitted(launch: Launch, kernel: Kernel, target: str) -> Launch:
    """The launch, with fewer workgroups if it must have and the kernel makes up for them. Raises RunError."""
    limits = list(_MOST_WORKGROUPS)
    limits[0] = min(limits[0], HARDWARE[target].most_grid_threads // kernel.block[0])
    for count, limit in zip(launch.grid, limits, strict=True):
        if count > limit and not kernel.takes_any_grid:
            raise RunError(
                f"this attention needs {count:,} workgroups of {kernel.block[0]} threads, and a launch on "
                f"{target} takes at most {limit:,}: split the batch or the queries over several calls"
            )
    return launch._replace(grid=list(map(min, launch.grid, limits)))
