"""Traces a tensor of the host program through the dispatches, reshapes and constants that make it."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.builder import defining_op, segments
from layout_passes.formula.expr import Expr, Unsupported, apply, at_least_zero, constant, select
from layout_passes.formula.polynomial import Polynomial, delinearize, linearize
from layout_passes.formula.trace import ORDINAL, Indices, Tracer
from layout_passes.graph.dispatches import WORKGROUPS, stored_results
from layout_passes.tiling.tile_ops import body_of, children

__all__ = ["HostTracer"]

_NUMPY_TYPES = {
    "i1": np.bool_,
    "i8": np.int8,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
}


def _is_inside_dispatch(value: ir.Value) -> bool:
    op = defining_op(value)
    return bool((value.owner.owner if op is None else op.parent).operation.name == WORKGROUPS)


def _passed_in(argument: ir.Value) -> ir.Value:
    return segments(argument.owner.owner.operation)[1][argument.arg_number]


class HostTracer(Tracer):
    """Its formulas read only values of the host function: scalars, and `extract`s of tensors."""

    def __init__(self, plane: tuple[Expr, Expr] | None = None) -> None:
        """Constants are searched for a band over `plane`: a row dimension and a key dimension."""
        super().__init__()
        self.plane = plane

    def outside_scalar(self, value: ir.Value) -> Expr:
        if not _is_inside_dispatch(value):
            return super().outside_scalar(value)
        op = defining_op(value)
        if op is not None and op.name not in (ORDINAL, "util.assume.int"):
            raise Unsupported(f"it contains {op.name}")
        return self.scalar(_passed_in(value) if op is None else op.operands[value.result_number])

    def outside_element(self, value: ir.Value, indices: Indices) -> Expr:
        op = defining_op(value)
        if _is_inside_dispatch(value):
            return (
                self.element(_passed_in(value), indices)
                if op is None
                else super().outside_element(value, indices)
            )
        try:
            if op is not None and (traced := self._through(op, value, indices)) is not None:
                return traced
        except Unsupported:
            pass
        return Expr("extract", str(value.type.element_type), indices, self.source(value))

    def _through(self, op: ir.Operation, value: ir.Value, indices: Indices) -> Expr | None:
        operands = list(op.operands)
        if op.name == WORKGROUPS:
            stored = stored_results(op)
            return self.element(stored[value.result_number], indices) if stored else None
        if op.name == "flow.tensor.splat":
            return self.scalar(operands[0])
        if op.name == "flow.tensor.reshape":
            (source,), before, after = segments(op)
            flat = linearize(indices, self.sizes(value.type.shape, after))
            traced = self.element(source, delinearize(flat, self.sizes(source.type.shape, before)))
            return None if traced.op == "extract" and traced.detail.value == source else traced
        if op.name in ("arith.constant", "flow.tensor.constant"):
            return self._constant(op.attributes["value"], indices)
        return self._global(op, indices) if op.name == "util.global.load" else None

    def _global(self, load: ir.Operation, indices: Indices) -> Expr | None:
        module = load.parent
        while module.name != "builtin.module":
            module = module.parent
        name = load.attributes["global"]
        declared = ir.SymbolTable(module)[name.value].operation
        if "is_mutable" in declared.attributes:
            return None
        if "initial_value" in declared.attributes:
            return self._constant(declared.attributes["initial_value"], indices)
        initializers = (op for op in children(body_of(module)) if op.name == "util.initializer")
        stores = [op for each in initializers for op in walk(each) if op.name == "util.global.store"]
        stored = [op.operands[0] for op in stores if op.attributes["global"] == name]
        traced = self.element(stored[0], indices) if len(stored) == 1 else None
        # An initializer's own values are out of reach of the function.
        return (
            None if traced is None or any(n.op in ("extract", "scalar") for n in traced.nodes()) else traced
        )

    def _constant(self, attr: ir.Attribute, indices: Indices) -> Expr | None:
        if not isinstance(attr, ir.DenseElementsAttr):
            return None
        element = str(attr.type.element_type)
        if attr.is_splat:
            return constant(attr.get_splat_value().value, element)
        if element not in _NUMPY_TYPES or self.plane is None:
            return None
        flat = Polynomial.of(linearize(indices, self.sizes(attr.type.shape, ())))
        matrix = _as_matrix(_elements(attr, element), flat, self.plane)
        return None if matrix is None else _as_band(matrix, element, self.plane)


def _elements(attr: ir.DenseElementsAttr, element: str) -> np.ndarray:
    try:
        return np.asarray(attr).reshape(-1)
    except (TypeError, ValueError):
        # The buffer protocol has no bf16, but the attribute's text is its bytes.
        digits = str(attr).partition('"0x')[2].partition('"')[0]
        if not digits:
            raise Unsupported("a constant cannot be read") from None
        return np.frombuffer(bytes.fromhex(digits), _NUMPY_TYPES[element])


def _as_matrix(data: np.ndarray, offset: Polynomial, plane: tuple[Expr, Expr]) -> np.ndarray | None:
    """The rows x keys matrix that `data[offset]` is, if it is the same for every value of the other dims."""
    others = sorted(offset.expr().dims - set(plane), key=hash)
    linear = offset.split([*others, *plane])
    if linear is None or None in (strides := [each.number for each in (*linear[0], linear[1])]):
        return None
    *strides, start = strides
    sizes = [each.size.number for each in (*others, *plane)]
    if strides[-1] == 1 and strides[-2] > 1 and not others:
        # A dynamic slice of a table can reach as far as the table does.
        reach = ((data.size - start) // strides[0], strides[0] - start % strides[0])
        sizes = [size or most for size, most in zip(sizes, reach, strict=True)]
    if None in sizes or min(start, *strides) < 0:
        return None
    if start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) >= data.size:
        return None
    view = np.lib.stride_tricks.as_strided(
        data[start:], sizes, [s * data.itemsize for s in strides], writeable=False
    )
    first = view[(0,) * len(others)]
    return first if (view == first).all() else None


def _as_band(matrix: np.ndarray, element: str, plane: tuple[Expr, Expr]) -> Expr | None:
    """A formula for a matrix that is one value on a run of diagonals, and another elsewhere."""
    if min(matrix.shape) < 2 or not (matrix[1:, 1:] == matrix[:-1, :-1]).all():
        return None
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]]).astype(np.float64)
    edges = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if (
        len(edges) not in (1, 2)
        or (len(edges) == 2 and diagonals[0] != diagonals[-1])
        or math.isnan(diagonals[0])
    ):
        return None
    diagonal = plane[1] - plane[0] + (matrix.shape[0] - 1)
    inside = at_least_zero(diagonal - int(edges[0]))
    if len(edges) == 2:
        inside = apply("arith.andi", "i1", inside, at_least_zero(constant(int(edges[1]) - 1) - diagonal))
    return select(inside, constant(diagonals[edges[0]], element), constant(diagonals[0], element))
