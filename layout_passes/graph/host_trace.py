"""Traces a tensor of the host program through the dispatches, reshapes and constants that make it.

If one dispatch stores `flat[i] = i < length` and `flow.tensor.reshape` makes that 4 x 8, then element
(row, key) is `8 * row + key < length`. What cannot be followed, such as an argument, stays an `extract`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from layout_passes.dialect.merged import FLOW_RESHAPE
from layout_passes.formula.expr import Expr, Unsupported, constant, relation_of
from layout_passes.formula.polynomial import Polynomial, delinearize, divide, divide_at_run_time, linearize
from layout_passes.formula.ranges import range_of
from layout_passes.formula.trace import Indices, Tracer
from layout_passes.graph.constant_tables import formula_of, read_table
from layout_passes.graph.dispatches import declaration_of, stored_results
from layout_passes.ir.names import ASSUME, ORDINAL, WORKGROUPS
from layout_passes.ir.walking import children, defining_op, is_splat, ops_named, segments

Tables = dict[ir.Attribute, np.ndarray | None]


def _is_inside_dispatch(value: ir.Value) -> bool:
    op = defining_op(value)
    return bool((value.owner.owner if op is None else op.parent).operation.name == WORKGROUPS)


def _passed_in(argument: ir.Value) -> ir.Value:
    return segments(argument.owner.owner.operation)[1][argument.arg_number]


class HostTracer(Tracer):
    """Its formulas read only values of the host function: scalars, and `extract`s of tensors."""

    def __init__(self, tables: Tables | None = None) -> None:
        """Tracers that share `tables` read each constant once between them."""
        super().__init__()
        self._tables = {} if tables is None else tables
        self.plane: tuple[Expr, Expr] | None = None
        """A row dimension and a key dimension, over which a flattened constant may be a band."""
        self._longest: dict[Expr, int] = {}

    def element(self, value: ir.Value, indices: Indices) -> Expr:
        # A program reads no tensor past its end, so a static shape bounds the dynamic dims that index it.
        shape = value.type.shape if isinstance(value.type, ir.RankedTensorType) else ()
        for size, index in zip(shape, indices, strict=False):
            if size > 0 and len(index.dims) == 1 and (linear := Polynomial.of(index).split(list(index.dims))):
                (each,), (stride,), start = index.dims, linear[0], linear[1].number
                if stride.number == 1 and start is not None and 0 <= start < size:
                    self._longest[each] = min(size - start, self._longest.get(each, size))
        return super().element(value, indices)

    def outside_scalar(self, value: ir.Value) -> Expr:
        if not _is_inside_dispatch(value):
            return super().outside_scalar(value)
        op = defining_op(value)
        if op is not None and op.name not in (ORDINAL, ASSUME):
            raise Unsupported(f"it contains {op.name}")
        return self.scalar(_passed_in(value) if op is None else op.operands[value.result_number])

    def outside_element(self, value: ir.Value, indices: Indices) -> Expr:
        op = defining_op(value)
        if _is_inside_dispatch(value):
            if op is None:
                return self.element(_passed_in(value), indices)
            table = self._constant(op.attributes["value"], indices) if op.name == "arith.constant" else None
            return table or super().outside_element(value, indices)
        try:
            if op is not None and (traced := self._through(op, value, indices)) is not None:
                return traced
        except Unsupported:
            pass
        return self.read(value, indices)

    def _through(self, op: ir.Operation, value: ir.Value, indices: Indices) -> Expr | None:
        operands = list(op.operands)
        if op.name == WORKGROUPS:
            stored = stored_results(op)
            return self.element(stored[value.result_number], indices) if stored else None
        if op.name == "flow.tensor.splat":
            return self.scalar(operands[0])
        if op.name == FLOW_RESHAPE:
            (source,), before, after = segments(op)
            flat = linearize(indices, self.sizes(value.type.shape, after))
            sizes = self.sizes(source.type.shape, before)
            traced = self.element(source, delinearize(flat, sizes, _divide_outer_part))
            return None if traced.op == "extract" and traced.detail.value == source else traced
        if op.name in ("arith.constant", "flow.tensor.constant"):
            return self._constant(op.attributes["value"], indices)
        return self._global(op, indices) if op.name == "util.global.load" else None

    def _global(self, load: ir.Operation, indices: Indices) -> Expr | None:
        name, declared = load.attributes["global"], declaration_of(load)
        if "is_mutable" in declared.attributes:
            return None
        initializers = (op for op in children(declared.block) if op.name == "util.initializer")
        all_stores = (op for each in initializers for op in ops_named(each, "util.global.store"))
        stores = [op for op in all_stores if op.attributes["global"] == name]
        if "initial_value" in declared.attributes:
            return None if stores else self._constant(declared.attributes["initial_value"], indices)
        is_certain = len(stores) == 1 and stores[0].parent.name == "util.initializer"
        traced = self.element(stores[0].operands[0], indices) if is_certain else None
        # An initializer's own values are out of reach of the function.
        return (
            None if traced is None or any(n.op in ("extract", "scalar") for n in traced.nodes()) else traced
        )

    def _constant(self, attr: ir.Attribute, indices: Indices) -> Expr | None:
        if is_splat(attr):
            return constant(attr.get_splat_value().value, str(attr.type.element_type))
        if attr not in self._tables:
            self._tables[attr] = read_table(attr)
        table = self._tables[attr]
        if table is None:
            return None
        return formula_of(table, str(attr.type.element_type), indices, self.plane, self._longest)

    @staticmethod
    def _arithmetic(op: ir.Operation, type: str, args: Sequence[Expr]) -> Expr:
        formula = Tracer._arithmetic(op, type, args)
        truth = _evident_truth(formula) if formula.op == "arith.cmpi" else None
        return formula if truth is None else constant(truth, "i1")


def _divide_outer_part(flat: Expr, size: Expr) -> tuple[Expr, Expr]:
    """Keeps the dims out of the division where it can, as when heads and rows were merged."""
    for each in sorted(flat.dims, key=hash):
        parts, outer = divide(flat, each.size), divide(size, each.size)
        if parts and outer and parts[1] == each and outer[1].number == 0:
            quotient, remainder = _divide_outer_part(parts[0], outer[0])
            return quotient, remainder * each.size + each
    count = size.number or 1
    whole, rest = Polynomial.of(flat).multiples_and_rest(count)
    if count == 1 or not rest.is_nonnegative():
        return divide_at_run_time(flat, size)
    quotient, remainder = divide_at_run_time(rest.expr(), size)
    return whole.expr() + quotient, remainder


def _evident_truth(comparison: Expr) -> bool | None:
    """Settles a comparison of positions with a number, such as torch's test for a negative index."""
    relation, (left, right) = relation_of(comparison), map(range_of, comparison.args)
    if relation in ("eq", "ne"):
        return relation == "ne" if left.high < right.low or right.high < left.low else None
    if relation.startswith("u") and min(left.low, right.low) < 0:
        return None
    smaller, larger = (left, right) if relation[1] == "l" else (right, left)
    gap = int(relation[2] == "t")
    if smaller.high + gap <= larger.low:
        return True
    return False if smaller.low + gap > larger.high else None
