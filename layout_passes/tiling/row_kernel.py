"""Tiles a kernel that has no contraction. One anchor's layout is that of all its loads and stores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.merged import has_merged
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.to_layout import to_layout
from layout_passes.formula.expr import REDUCE, Expr, Unsupported
from layout_passes.formula.kernel_trace import Shapes, trace_kernel
from layout_passes.formula.main_op import main_op
from layout_passes.formula.row_structure import row_problem_of, row_structure_of
from layout_passes.formula.structure import Structure
from layout_passes.ir.dag import fold
from layout_passes.ir.kernel import KernelContext
from layout_passes.ir.names import SUBSPAN
from layout_passes.ir.tensors import filled, generic
from layout_passes.ir.walking import ops_named
from layout_passes.planning.problem import COLUMNS, ROWS
from layout_passes.planning.row_plan import plan_of, row_layout, row_obstacle
from layout_passes.tiling.launch_limits import Limit, check_launches_of, limits_of
from layout_passes.tiling.tile_kernel import replacing_body
from layout_passes.tiling.tiles import Tiles
from layout_passes.tiling.workgroup_order import Grid
from layout_passes.tiling.workloads import has_lost_ordinals

__all__ = ["RowKernel", "TileRows"]

_PLANE = (ROWS, COLUMNS)


@dataclass(frozen=True)
class RowKernel:
    function: ir.Operation
    hardware: Hardware
    structure: Structure
    shapes: Shapes

    @classmethod
    def of(cls, function: ir.Operation) -> RowKernel:
        """Raises Unsupported."""
        hardware = KernelContext.of(function).hardware
        if hardware is None or not ops_named(function, SUBSPAN) or has_lost_ordinals(function):
            raise Unsupported("it is no dispatch for a GPU that the planner knows")
        stores, shapes = trace_kernel(function, as_rows=True)
        structure = row_structure_of(stores)
        if obstacle := row_obstacle(row_problem_of(structure), hardware):
            raise Unsupported(obstacle)
        return cls(function, hardware, structure, shapes)

    def tile(self) -> list[Limit]:
        """Returns what the host must check. Raises Unsupported, before it has changed anything."""
        structure, hardware = self.structure, self.hardware
        layout = row_layout(row_problem_of(structure), hardware)
        plan = plan_of(layout)
        limits = limits_of(structure, self.shapes, plan, hardware)
        with replacing_body(self.function, structure, plan, hardware, self.function.location) as tiles:
            _write_tile(
                tiles.at(Grid(tiles, structure, hardware, (), 1).one_workgroup_each()), structure, layout
            )
        return limits


def _write_tile(tiles: Tiles, structure: Structure, layout: NestedLayout) -> None:
    builder = tiles.builder

    def anchored(tile: ir.Value) -> ir.Value:
        return to_layout(tile, layout.project(range(tile.type.rank)), ip=builder.point)

    def reduced(node: Expr) -> ir.Value:
        start = {"add": 0, "max": -math.inf, "min": math.inf}[node.detail.removeprefix("arith.")[:3]]
        terms = tiles.masked(tiles.tile(node.args[0], _PLANE), _PLANE, tiles.tail(_PLANE, COLUMNS), start)
        init = filled(builder, tiles.shape((ROWS,)), node.type, start)
        inputs = [(anchored(terms), (0, 1))]
        return generic(
            builder, inputs, (init, (0,)), 2, lambda *two: builder.pure(node.detail, node.type, *two)
        ).result

    # What several formulas use is loaded or reduced once. A reduction comes after those that go into it.
    nodes: dict[Expr, None] = {}
    for store in structure.stores:
        fold(store.value, lambda node: node.operands, lambda node, _: nodes.setdefault(node))
    for node in nodes:
        if tiles.is_copy(node, _PLANE):
            tiles = tiles.knowing(node, anchored(tiles.tile(node, _PLANE)), _PLANE)
        elif node.op == REDUCE:
            tiles = tiles.knowing(node, reduced(node), (ROWS,))
    # In place, every result is computed before the first overwrites what the others read.
    names = [structure.stored_dims(store) for store in structure.stores]
    results = [
        anchored(tiles.tile(store.value, own)) for store, own in zip(structure.stores, names, strict=True)
    ]
    for store, tile, own in zip(structure.stores, results, names, strict=True):
        tiles.store(store.target, tile, own, None)


@dataclass(frozen=True)
class TileRows(FunctionPass):
    """Write the tiles and the anchors of each copy, elementwise kernel and norm that has no config."""

    name = "tile-rows"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        if main_op(function) is not None or "translation_info" in function.attributes:
            return
        try:
            check_launches_of(function, RowKernel.of(function).tile())
        except Unsupported as reason:
            if has_merged(walk(function)):
                yield Diagnostic.at(function.location, f"this kernel cannot be tiled: {reason}")
