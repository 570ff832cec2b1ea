"""Follows a tensor back through the ops that computed it, to the formula of one of its elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg

from layout_passes.builder import defining_op, segments
from layout_passes.formula.expr import Expr, Source, Unsupported, apply, constant
from layout_passes.formula.polynomial import Polynomial, delinearize, divide, linearize

__all__ = ["DISPATCH_LOAD", "DISPATCH_STORE", "Indices", "Tracer", "indexing_maps"]

Indices = tuple[Expr, ...]

DISPATCH_LOAD = "iree_tensor_ext.dispatch.tensor.load"
DISPATCH_STORE = "iree_tensor_ext.dispatch.tensor.store"
ORDINAL = "iree_tensor_ext.dispatch.workload.ordinal"
_SLICES = (DISPATCH_LOAD, "tensor.extract_slice")
_DIVISIONS = {"arith.divsi": 0, "arith.divui": 0, "arith.floordivsi": 0, "arith.remsi": 1, "arith.remui": 1}


def indexing_maps(op: ir.Operation) -> list[ir.AffineMap]:
    maps = linalg.get_indexing_maps(op) if op.name.startswith("linalg.") else op.attributes["indexing_maps"]
    if maps is None:
        raise Unsupported(f"it contains {op.name}")
    return [attr.value for attr in maps]


def loops_of(map: ir.AffineMap) -> list[int]:
    """The loop behind each dimension of an operand that is indexed by plain loops."""
    if not all(isinstance(result, ir.AffineDimExpr) for result in map.results):
        raise Unsupported(f"an operand is indexed by {map}")
    return [result.position for result in map.results]


class Tracer:
    """Traces elementwise ops and views. Subclasses say where tracing ends, and what a reduction is."""

    def __init__(self) -> None:
        self._sources: dict[ir.Value, Source] = {}
        self._elements: dict[tuple[ir.Value, Indices], Expr] = {}
        self._scalars: dict[ir.Value, Expr] = {}

    def source(self, value: ir.Value, **facts: int | None) -> Source:
        return self._sources.setdefault(value, Source(len(self._sources), value, **facts))  # type: ignore[arg-type]

    def outside_scalar(self, value: ir.Value) -> Expr:
        """A scalar that is no arithmetic on other scalars."""
        return Expr("scalar", str(value.type), (), self.source(value))

    def outside_element(self, value: ir.Value, indices: Indices) -> Expr:
        """An element of a tensor that is no view or elementwise op."""
        op = defining_op(value)
        raise Unsupported(f"it contains {op.name}" if op else "it takes a tensor as an argument")

    def element(self, value: ir.Value, indices: Indices) -> Expr:
        if (value, indices) not in self._elements:
            self._elements[value, indices] = self._element(value, indices)
        return self._elements[value, indices]

    def _element(self, value: ir.Value, indices: Indices) -> Expr:
        op = defining_op(value)
        if op is None:
            return self.outside_element(value, indices)
        if op.name == "arith.constant":
            attr = op.attributes["value"]
            if isinstance(attr, ir.DenseElementsAttr) and attr.is_splat:
                return constant(attr.get_splat_value().value, str(value.type.element_type))
        elif op.name.startswith(("arith.", "math.")):
            args = [self.operand(operand, indices) for operand in op.operands]
            return self._arithmetic(op, str(value.type.element_type), args)
        elif op.name in ("tensor.cast", "flow.tensor.tie_shape"):
            return self.element(op.operands[0], indices)
        elif op.name in _SLICES:
            return self.element(op.operands[0], self.through_slice(op, value.type, indices))
        elif op.name in ("tensor.expand_shape", "tensor.collapse_shape"):
            flat = linearize(indices, self.shape(value))
            return self.element(op.operands[0], delinearize(flat, self.shape(op.operands[0])))
        elif op.name.startswith("linalg.") and len(op.regions):
            map = indexing_maps(op)[len(op.operands) - len(op.results) + value.result_number]
            if len(map.results) == map.n_dims:
                loops = dict(zip(loops_of(map), indices, strict=True))
                yielded = op.regions[0].blocks[0].operations[-1].operands[value.result_number]
                return self.in_body(op, loops)(yielded)
        return self.outside_element(value, indices)

    def operand(self, value: ir.Value, indices: Indices) -> Expr:
        return self.scalar(value) if _is_scalar(value) else self.element(value, indices)

    def operand_of(self, op: ir.Operation, position: int, loops: Mapping[int, Expr]) -> Expr:
        """The element of an operand that a structured op reads at one point of its loops."""
        results = indexing_maps(op)[position].results
        return self.operand(op.operands[position], tuple(_affine(each, loops, ()) for each in results))

    def in_body(
        self,
        op: ir.Operation,
        loops: Mapping[int, Expr],
        argument: Callable[[int], Expr] | None = None,
        outside: Callable[[ir.Value], Expr] | None = None,
    ) -> Callable[[ir.Value], Expr]:
        """Traces values of a structured op's body. Its arguments are its operands, unless `argument` says."""
        block = op.regions[0].blocks[0]

        @functools.cache
        def trace(value: ir.Value) -> Expr:
            inner = defining_op(value)
            if (value.owner if inner is None else inner.block) != block:
                return outside(value) if outside else self.operand(value, ())
            if inner is None:
                number = value.arg_number
                return argument(number) if argument else self.operand_of(op, number, loops)
            if inner.name in ("linalg.index", "iree_linalg_ext.index"):
                return loops[inner.attributes["dim"].value]
            # A score region from PyTorch keeps each scalar in a tensor of rank 0.
            if inner.name in ("tensor.from_elements", "tensor.extract") and len(inner.operands) == 1:
                return trace(inner.operands[0])
            if inner.name == "linalg.generic" and not indexing_maps(inner)[0].n_dims:
                nested = self.in_body(inner, {}, lambda i: trace(inner.operands[i]), trace)
                return nested(inner.regions[0].blocks[0].operations[-1].operands[value.result_number])
            traced = self._scalar_op(inner, trace) if _is_scalar(value) else None
            if traced is None:
                raise Unsupported(f"it contains {inner.name}")
            return traced

        return trace

    def scalar(self, value: ir.Value) -> Expr:
        if value not in self._scalars:
            op = defining_op(value)
            self._scalars[value] = (op and self._scalar_op(op, self.scalar)) or self.outside_scalar(value)
        return self._scalars[value]

    def _scalar_op(self, op: ir.Operation, trace: Callable[[ir.Value], Expr]) -> Expr | None:
        if len(op.results) != 1 or str(op.result.type).startswith("complex"):
            return None
        if op.name == "arith.constant":
            return constant(op.attributes["value"].value, str(op.result.type))
        if op.name.startswith(("arith.", "math.")):
            return self._arithmetic(op, str(op.result.type), [trace(operand) for operand in op.operands])
        if op.name == "affine.apply":
            map, args = op.attributes["map"].value, [trace(operand) for operand in op.operands]
            return _affine(map.results[0], dict(enumerate(args)), args[map.n_dims :])
        if op.name == "tensor.extract":
            return self.element(op.operands[0], tuple(trace(index) for index in list(op.operands)[1:]))
        if op.name == "tensor.dim" and trace(op.operands[1]).number is not None:
            size: Expr = self.shape(op.operands[0])[trace(op.operands[1]).number]
            return size
        return None

    @staticmethod
    def _arithmetic(op: ir.Operation, type: str, args: Sequence[Expr]) -> Expr:
        if op.name in _DIVISIONS and type == "index" and (parts := divide(*args)):
            return parts[_DIVISIONS[op.name]]
        attributes = {
            name: str(op.attributes[name]) for name in ("predicate", "roundingmode") if name in op.attributes
        }
        return apply(op.name, type, *args, **attributes)

    def sizes(self, shape: Sequence[int], dynamic: Sequence[ir.Value]) -> Indices:
        """Merges the static entries of a shape with the values that stand for its dynamic ones."""
        values, marker = iter(dynamic), ir.ShapedType.get_dynamic_size()
        return tuple(self.scalar(next(values)) if size == marker else constant(size) for size in shape)

    def shape(self, value: ir.Value) -> Indices:
        static, op = value.type.shape, defining_op(value)
        if value.type.has_static_shape:
            return self.sizes(static, ())
        name = op.name if op else "a block argument"
        if op is not None:
            if name == "tensor.empty":
                return self.sizes(static, list(op.operands))
            if name in _SLICES:
                return self.sizes(static, segments(op)[-2])
            if name in ("tensor.expand_shape", "flow.tensor.tie_shape"):
                return self.sizes(static, list(op.operands)[1:])
            if name == "tensor.collapse_shape":
                source = self.shape(op.operands[0])
                groups = op.attributes["reassociation"]
                return tuple(
                    functools.reduce(operator.mul, (source[i.value] for i in group)) for group in groups
                )
            if name.startswith(("arith.", "math.", "tensor.cast")):
                return self.shape(next(operand for operand in op.operands if not _is_scalar(operand)))
            if name.startswith(("linalg.", "iree_linalg_ext.")):
                return self.shape(op.operands[len(op.operands) - len(op.results) + value.result_number])
        raise Unsupported(f"the shape that comes from {name} is not known")

    def through_slice(self, op: ir.Operation, slice_type: ir.Type, indices: Indices) -> Indices:
        """The indices in the whole tensor of an element of the slice that `op` loads, stores or extracts."""
        offsets, sizes, strides = (
            self.sizes(list(op.attributes[f"static_{name}"]), values)
            for name, values in zip(("offsets", "sizes", "strides"), segments(op)[-3:], strict=True)
        )
        kept = list(zip(slice_type.shape, indices, strict=True))
        result = []
        for offset, size, stride in zip(offsets, sizes, strides, strict=True):
            dropped = size.number == 1 and not (kept and kept[0][0] == 1)
            result.append(offset if dropped else offset + kept.pop(0)[1] * stride)
        return tuple(result)

    def loop_sizes(self, op: ir.Operation) -> dict[int, Expr]:
        """The extent of each loop of a structured op, static where any operand makes it so."""
        sizes: dict[int, Expr] = {}
        for operand, map in zip(op.operands, indexing_maps(op), strict=True):
            for result, size in zip(
                map.results, () if _is_scalar(operand) else self.shape(operand), strict=True
            ):
                if isinstance(result, ir.AffineDimExpr) and (result.position not in sizes or size.number):
                    sizes[result.position] = size
        return sizes


def normalized(offset: Expr) -> Expr:
    return Polynomial.of(offset).expr()


def known_facts(value: ir.Value) -> dict[str, int | None]:
    """What `util.assume.int` promises of an integer, as the fields of a `Source`."""
    op = defining_op(value)
    if op is not None and op.name == ORDINAL:
        return known_facts(op.operands[0])
    if op is None or op.name != "util.assume.int":
        return {}
    cases = [
        {key.strip(): int(number) for key, _, number in (pair.partition("=") for pair in pairs) if number}
        for case in op.attributes["assumptions"][value.result_number]
        for pairs in [str(case).partition("<")[2].rstrip(">").split(",")]
    ]
    bounds = [case.get("umax") for case in cases]
    return {
        # A case whose largest value is 0 states no divisor, and needs none.
        "divisor": math.gcd(*(case.get("udiv", 0 if case.get("umax") == 0 else 1) for case in cases)),
        "least": min(case.get("umin", 0) for case in cases),
        "largest": None if None in bounds else max(bound or 0 for bound in bounds),
    }


def _is_scalar(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.ShapedType)


def _affine(expr: ir.AffineExpr, dims: Mapping[int, Expr], symbols: Sequence[Expr]) -> Expr:
    if isinstance(expr, ir.AffineConstantExpr):
        return constant(expr.value)
    if isinstance(expr, ir.AffineDimExpr):
        return dims[expr.position]
    if isinstance(expr, ir.AffineSymbolExpr):
        symbol: Expr = symbols[expr.position]
        return symbol
    left, right = _affine(expr.lhs, dims, symbols), _affine(expr.rhs, dims, symbols)
    if isinstance(expr, ir.AffineAddExpr):
        return left + right
    if isinstance(expr, ir.AffineMulExpr):
        return left * right
    if isinstance(expr, ir.AffineCeilDivExpr):
        left = left + right - 1
    parts = divide(left, right)
    quotient = parts[0] if parts else apply("arith.floordivsi", "index", left, right)
    return left - quotient * right if isinstance(expr, ir.AffineModExpr) else quotient
