"""Mends the kernel that IREE makes of a scan, such as a cumulative sum, in its `Distribute` pipeline.

That pipeline does not distribute the scan. Every thread runs all of it, reading its running total back from
the result, which one thread clears with no barrier after it. Within a subgroup those steps keep their order.
IREE launches a second subgroup, which can read a zero and store a wrong total.
"""

from __future__ import annotations

from iree.compiler import ir

from layout_passes.dialect.launch import Launch
from layout_passes.ir.names import SCAN
from layout_passes.ir.walking import ops_named

_DISTRIBUTE = "#iree_gpu.pipeline<Distribute>"


def launch_without_race(function: ir.Operation) -> Launch | None:
    """The launch with one subgroup that a kernel needs. None if its own is safe."""
    launch = Launch.of(function)
    if launch is None or launch.pipeline != _DISTRIBUTE or (launch.subgroup_count or 1) == 1:
        return None
    return launch.with_one_subgroup() if ops_named(function, SCAN) else None
