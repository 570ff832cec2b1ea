"""A subgroup's rows of a result on their way out: into its part of a buffer, and on by the copy engine."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from iree.compiler.dialects import nvvm

from layout_passes.dialect.global_ops import BulkStoreOp
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.ir.builder import Builder
from layout_passes.isa.ampere import LdMatrix
from layout_passes.isa.hopper import Hopper
from layout_passes.isa.ptx import pointer
from layout_passes.isa.tma import TensorMap
from layout_passes.isa.traffic import Elements
from layout_passes.threads.registers import Registers, natural_fragments
from layout_passes.threads.shared_memory import SharedBuffer

__all__ = ["finish_stores", "store_in_bulk"]


def store_in_bulk(store: BulkStoreOp, held: Registers, buffer: SharedBuffer, tensor_map: TensorMap) -> None:
    thread, builder = buffer.thread, buffer.thread.builder
    width, room = held.layout.shape[1], buffer.layout.shape[1]
    first_row = held.layout.origin(thread.subgroup, 0)[0]
    for start in range(0, width, room):
        columns = range(start, min(width, start + room))
        part = _columns_of(held, columns)
        finish_stores(builder)
        Hopper.sync_lanes(builder)
        _write(part, buffer)
        Hopper.show_writes(builder)
        Hopper.sync_lanes(builder)
        builder.only_if(
            Hopper.is_elected(builder), partial(tensor_map.store, store, buffer.address, first_row, columns)
        )


def finish_stores(builder: Builder) -> None:
    """Waits until the copy engine has read all that this thread sent."""
    builder.make(nvvm.CpAsyncBulkWaitGroupOp, 0, read=True)


def _columns_of(held: Registers, columns: range) -> Registers:
    rows, repeats = held.layout.batch_tile
    layout: NestedLayout = replace(
        held.layout, batch_tile=(rows, repeats * len(columns) // held.layout.shape[1])
    )

    def in_whole(elements: Elements) -> Elements:
        return tuple((row, column + columns.start) for row, column in elements)

    fragments = ((each, held.take(in_whole(each))) for each in natural_fragments(layout))
    return Registers(held.thread, layout, held.element, fragments)


def _write(part: Registers, buffer: SharedBuffer) -> None:
    """`stmatrix` is `ldmatrix` run backwards."""
    thread, builder, matrices = part.thread, part.thread.builder, LdMatrix()
    if matrices.obstacle(part.layout, buffer.layout) or part.layout.element_tile[1] != 2:
        buffer.write(part, part.layout)
        return
    traffic = buffer.traffic(part.layout, matrices)
    shape = builder.attribute("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    order = nvvm.MMALayout.row if buffer.layout.minor == 1 else nvvm.MMALayout.col
    for access in traffic.accesses(buffer.layout):
        words = thread.words(part.take(access.elements))
        offset = builder.integer(buffer.index(traffic, access), "i32") * buffer.layout.element_bytes
        sources = [thread.extract(words, place) for place in range(len(access.matrices))]
        target = pointer(buffer.address + offset, "shared")
        builder.make(nvvm.StMatrixOp, target, sources, order, shape, nvvm.LdStMatrixEltType.B16)
