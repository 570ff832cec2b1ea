"""Gives a kernel one more binding, of memory that the host allocates for each launch and frees after it.

Tensor maps must lie in global memory. In a global of the module, launches that run at once would share them.
"""

from __future__ import annotations

import math

from iree.compiler import ir
from iree.compiler.dialects import stream

from layout_passes.base import functions, walk
from layout_passes.dialect.global_ops import ScratchOp
from layout_passes.ir.builder import Builder
from layout_passes.ir.executables import entry_point, exports_of, host_ops_named, variant_of
from layout_passes.ir.names import SUBSPAN
from layout_passes.ir.walking import attributes_of, body_of, ops_named, segments, symbol_name
from layout_passes.isa.tma import MAP_BYTES

__all__ = ["add_scratch", "provide_scratch"]

_BINDING = "#hal.pipeline.binding<"
_READ_AND_WRITE = 3  # Of `stream.resource_access`.


def add_scratch(builder: Builder, function: ir.Operation, workgroups: int, maps: int) -> None:
    model = ops_named(function, SUBSPAN)[0]
    # A pipeline layout has no Python binding.
    bindings, _, flags = str(model.attributes["layout"]).rpartition("]")
    how = ", Indirect" if "Indirect" in flags else ""
    layout = builder.attribute(f"{bindings}, {_BINDING}storage_buffer{how}>]{flags}")
    attributes = {"layout": layout, "binding": f"{bindings.count(_BINDING)} : index"}
    room = f"memref<{workgroups}x{maps}x{MAP_BYTES}xi8, #hal.descriptor_type<storage_buffer>>"
    ScratchOp.create(builder.point, builder.grouped(SUBSPAN, [room], [[], []], attributes).result)
    _set_layout(function, layout)


def _set_layout(function: ir.Operation, layout: ir.Attribute) -> None:
    for op in ops_named(function, SUBSPAN, "hal.interface.constant.load"):
        op.attributes["layout"] = layout


def provide_scratch(function: ir.Operation) -> None:
    """If the kernel has scratch, tells its executable, and makes the host program pass it."""
    found, variant = ScratchOp.among(walk(function)), variant_of(function)
    if not found or variant is None:
        return
    binding, executable = found[0].binding, variant.parent
    layout = binding.owner.attributes["layout"]
    # One launch serves every variant, so they all take the binding.
    for export in exports_of(function, executable):
        export.attributes["layout"] = layout
    for sibling in (each for each in functions(executable) if symbol_name(each) == symbol_name(function)):
        _set_layout(sibling, layout)
    names = list(entry_point(variant, function))
    for region in host_ops_named(executable.parent, "stream.cmd.execute"):
        launches = ops_named(region, "stream.cmd.dispatch")
        if ours := [op for op in launches if names in (e.value for e in op.attributes["entry_points"])]:
            with region.location:
                _allocate_around(region, ours, math.prod(binding.type.shape))


def _allocate_around(region: ir.Operation, launches: list[ir.Operation], size: int) -> None:
    """The launches of one region may run at once, so each gets a part of its own."""
    builder, affinity = Builder.before(region), region.attributes.get("affinity")
    transient, timepoint = builder.type("!stream.resource<transient>"), region.result.type
    total = builder.constant(size * len(launches), "index")
    resources, sizes, awaited = segments(region)
    # It waits for nothing: IREE's canonicalizer crashes on an allocation that waits for another.
    room, allocated = builder.make(
        stream.ResourceAllocaOp, transient, timepoint, total, affinity=affinity
    ).results
    ready = builder.make(stream.TimepointJoinOp, [*awaited, allocated]).result if awaited else allocated
    inner = body_of(region).add_argument(transient, region.location)
    for place, launch in enumerate(launches):
        workload, uniforms, *bindings = segments(launch)
        added = inner, total, builder.constant(place * size, "index"), builder.constant(size, "index")
        groups = [workload, uniforms, *([*old, new] for old, new in zip(bindings, added, strict=True))]
        accesses = [*launch.attributes["resource_accesses"], builder.attribute(f"{_READ_AND_WRITE} : i32")]
        attributes = attributes_of(launch) | {"resource_accesses": ir.ArrayAttr.get(accesses)}
        Builder.before(launch).grouped(launch.name, [], groups, attributes)
        launch.erase()
    groups = [[*resources, room], [*sizes, total], [ready]]
    widened = builder.grouped(region.name, [timepoint], groups, attributes_of(region), regions=1)
    body_of(region).append_to(widened.regions[0])
    freed = builder.make(
        stream.ResourceDeallocaOp, room, total, await_timepoint=widened.result, affinity=affinity
    )
    region.result.replace_all_uses_with(freed.result)
    region.erase()
