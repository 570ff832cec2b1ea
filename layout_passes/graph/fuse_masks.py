"""Computes attention's mask inside its dispatch, so that none is built in global memory.

IREE gives `mask[b, row, key] = key <= row and not padding[b, key]` a dispatch, which writes all of it. Here
that formula is traced, and written again just before the attention, which then reads only `padding`.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import flow

from layout_passes.base import FunctionPass
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Expr, Unsupported
from layout_passes.formula.packing import with_plain_quotients
from layout_passes.formula.polynomial import DIVISIONS, Polynomial, normalized
from layout_passes.formula.trace import indexing_maps, loops_of
from layout_passes.formula.workload import extent_of
from layout_passes.graph.dispatches import (
    attention_dispatches,
    close_regions,
    hardware_of,
    open_region,
    region_before,
    tabulate,
)
from layout_passes.graph.host_trace import HostTracer, Tables
from layout_passes.ir.builder import Builder
from layout_passes.ir.dag import fold
from layout_passes.ir.tensors import opaque
from layout_passes.ir.walking import body_of, children, first_init, is_splat

MASK = 4  # Its place among attention's operands.
# A mask is evaluated again for every head, so one that takes more than this stays in memory.
_MOST_OPS = 48
_COSTLY = ("math.", "arith.div", "arith.rem", "arith.floordiv", "arith.ceildiv")


@dataclass(frozen=True)
class FuseMasks(FunctionPass):
    """Move a mask that is cheap to compute, or is a constant band, into the dispatch of its attention.

    Needs attention in a `flow.dispatch.workgroups`, in a module whose devices the planner knows.
    """

    name = "fuse-masks"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        for rewrite in (partial(_fuse, tables={}), _move_tables_out) if hardware_of(function) else ():
            opened = [rewrite(dispatch, attention) for dispatch, attention in attention_dispatches(function)]
            if any(opened):
                close_regions(function)
        yield from ()


def _fuse(dispatch: ir.Operation, attention: ir.Operation, tables: Tables) -> bool:
    tracer = HostTracer(tables)
    mask = traced_mask(attention, tracer) if has_mask(attention) else None
    if mask is None or mask.obstacle():
        return False
    with attention.location:
        reads = {each: _stored(each, mask.dims, dispatch, tracer) for each in mask.vectors()}
        open_region(dispatch)
        attention.operands[MASK] = tabulate(
            Builder.before(attention), mask.formula.substitute(reads), mask.dims
        )
    return True


def _move_tables_out(dispatch: ir.Operation, attention: ir.Operation) -> bool:
    """IREE copies small constants into a dispatch, but a planned kernel reads tensors only from buffers."""
    tables = [op for op in children(body_of(dispatch)) if _is_table(op)]
    if not tables:
        return False
    with attention.location:
        region = open_region(dispatch)
        for table in tables:
            table.move_before(region)
            hidden = opaque(Builder.before(region), table.result)
            table.result.replace_all_uses_except(hidden, hidden.owner.operation)
    return True


def _is_table(op: ir.Operation) -> bool:
    is_tensor = op.name == "arith.constant" and isinstance(op.result.type, ir.RankedTensorType)
    return is_tensor and not is_splat(op.attributes["value"])


def has_mask(attention: ir.Operation) -> bool:
    return first_init(attention) > MASK


@dataclass(frozen=True)
class Mask:
    formula: Expr
    dims: list[Expr]
    plane: list[Expr]
    """Its longest row dimension and its longest key dimension, where it has them."""

    def varying(self, formula: Expr, stored: Container[Expr] = ()) -> list[Expr]:
        """The parts of a formula that a tile must evaluate at more than one point."""
        nodes = formula.nodes(lambda node: node.op == "extract" or node in stored)
        return [node for node in nodes if not node.dims.isdisjoint(self.plane)]

    def is_awkward(self, node: Expr) -> bool:
        """Whether it is a costly op, or a gather."""
        indices = node.args if node.op == "extract" else ()
        is_gather = any(Polynomial.of(index).split(self.plane) is None for index in indices)
        return is_gather or node.op.startswith(_COSTLY)

    def vectors(self) -> list[Expr]:
        """The awkward parts that vary along only the rows or only the keys, so are small to store."""
        found: dict[Expr, bool] = {}

        def has_awkward_part(node: Expr, operands: list[bool]) -> bool:
            return not node.dims.isdisjoint(self.plane) and (any(operands) or self.is_awkward(node))

        def has_length(node: Expr) -> bool:
            """A comparison with a number from memory must stay in sight, or the keys would not end there."""
            if node.op in ("arith.andi", "arith.select"):
                return any(map(has_length, node.args))
            reads = (each for each in node.nodes() if each.op == "extract")
            is_cheap = node.op == "arith.cmpi" and not found[node]
            return is_cheap and any(each.dims.isdisjoint(self.plane) for each in reads)

        def is_vector(node: Expr) -> bool:
            along_one = len(self.plane) == 2 and len(node.dims.intersection(self.plane)) == 1
            return along_one and node.type != "index" and found[node] and not has_length(node)

        fold(self.formula, lambda n: () if n.op == "extract" else n.operands, has_awkward_part, done=found)
        outermost = self.formula.nodes(lambda node: node.op == "extract" or is_vector(node))
        return list(filter(is_vector, outermost))

    def obstacle(self) -> str | None:
        """Why it is better left in memory, if it is."""
        vectors = set(self.vectors())
        varying = [node for node in self.varying(self.formula, vectors) if node not in vectors]
        if len(varying) > _MOST_OPS:
            return f"it takes more than {_MOST_OPS} operations for each score"
        if awkward := next(filter(self.is_awkward, varying), None):
            return f"it takes {'a gather' if awkward.op == 'extract' else awkward.op} for each score"
        # Reading a mask as large as this one saves nothing, unless a comparison comes with it.
        reads_whole = any(node.op == "extract" and node.dims.issuperset(self.dims) for node in varying)
        if reads_whole and not any(node.op == "arith.cmpi" for node in varying):
            return "it is made from a tensor of its own size, which is no cheaper to read"
        return None


def traced_mask(attention: ir.Operation, tracer: HostTracer) -> Mask | None:
    mask = attention.operands[MASK]
    try:
        query, key, loops = (loops_of(indexing_maps(attention)[i]) for i in (0, 1, MASK))
        dims = tracer.axes(mask, "mask")
        rows, keys = (
            [each for each, loop in zip(dims, loops, strict=True) if loop in ours and loop not in theirs]
            for ours, theirs in ((query, key), (key, query))
        )
        plane = [
            max(reversed(group), key=lambda d: extent_of(d.size).typical) for group in (rows, keys) if group
        ]
        tracer.plane = (plane[0], plane[1]) if len(plane) == 2 else None
        return Mask(_without_needless_divisions(tracer.element(mask, tuple(dims))), dims, plane)
    except (Unsupported, RecursionError):
        return None


def _without_needless_divisions(formula: Expr) -> Expr:
    """Beside a gather by page, IREE writes a key's position as `key / 16 * 16 + key % 16`, and so on."""

    def has_division(root: Expr) -> bool:
        return any(node.op in DIVISIONS and node.dims for node in root.nodes())

    def simpler(node: Expr) -> Expr | None:
        if node.op not in ("arith.addi", *DIVISIONS) or node.type != "index" or not has_division(node):
            return None
        plain = normalized(with_plain_quotients(node))
        return None if has_division(plain) else plain

    return formula.rewrite(simpler)


def _stored(vector: Expr, dims: list[Expr], dispatch: ir.Operation, tracer: HostTracer) -> Expr:
    """Computes part of a mask in a dispatch of its own, before `dispatch`, and returns a read of it."""
    builder, used = Builder.before(dispatch), [each for each in dims if each in vector.dims]
    region = region_before(dispatch, [([each.size for each in used], vector.type)])
    with builder.inside(region.regions[0]):
        builder.make(flow.ReturnOp, [tabulate(builder, vector, used)])
    return tracer.read(region.result, used)
