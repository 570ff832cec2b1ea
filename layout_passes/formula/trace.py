"""Follows a tensor back through the ops that computed it, to the formula of one of its elements.

%t = linalg.transpose %x                              (i, j) of %t is x[j, i]
%s = tensor.extract_slice %t[2, 0] [4, 4] [1, 2]      (i, j) of %s is x[2 * j, 2 + i]
%r = arith.negf %s                                    (i, j) of %r is negf(x[2 * j, 2 + i])
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from layout_passes.dialect.hardware import bits_of
from layout_passes.dialect.merged import FLOW_RESHAPE
from layout_passes.formula.assumptions import known_facts
from layout_passes.formula.expr import Expr, Source, Unsupported, apply, constant, dim
from layout_passes.formula.polynomial import DIVISIONS, delinearize, divide, divide_as_written, linearize
from layout_passes.ir.dag import fold
from layout_passes.ir.names import ARITHMETIC, BITCAST, GATHER, RESHAPES, SCORE_INDEX, SLICES
from layout_passes.ir.walking import (
    body_of,
    defining_op,
    element_type,
    first_init,
    init_of,
    is_splat,
    mixed,
    mixed_entries,
    reassociation,
    segments,
    terminator,
)

Indices = tuple[Expr, ...]

_PREDICATES = {"arith.cmpi": arith.CmpIPredicate, "arith.cmpf": arith.CmpFPredicate}
# Slices of slices can double the places at which a tensor is read with every op.
_MOST_READS = 64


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


def is_structured(op: ir.Operation) -> bool:
    """Whether it is an op of linalg with indexing maps and a body."""
    return bool(op.name.startswith("linalg.") and len(op.regions))


class Tracer:
    """Traces elementwise ops and views. Subclasses say where tracing ends, and what a reduction is."""

    def __init__(self) -> None:
        self._sources: dict[ir.Value, Source] = {}
        self._elements: dict[tuple[ir.Value, Indices], Expr] = {}
        self._reads: Counter[ir.Value] = Counter()
        self._scalars: dict[ir.Value, Expr] = {}

    def source(self, value: ir.Value) -> Source:
        if value not in self._sources:
            self._sources[value] = Source(len(self._sources), value, *known_facts(value))
        return self._sources[value]

    def read(self, tensor: ir.Value, indices: Sequence[Expr]) -> Expr:
        """An element as a `tensor.extract`, without a look at what computed it."""
        return Expr("extract", element_type(tensor), indices, self.source(tensor))

    def outside_scalar(self, value: ir.Value) -> Expr:
        """A scalar that is no arithmetic on other scalars."""
        return Expr("scalar", str(value.type), (), self.source(value))

    def outside_element(self, value: ir.Value, indices: Indices) -> Expr:
        """An element of a tensor that is no view or elementwise op."""
        op = defining_op(value)
        raise Unsupported(f"it contains {op.name}" if op else "it takes a tensor as an argument")

    def element(self, value: ir.Value, indices: Indices) -> Expr:
        if (value, indices) not in self._elements:
            self._reads[value] += 1
            if self._reads[value] > _MOST_READS:
                raise Unsupported(f"one result reads a tensor at more than {_MOST_READS} places")
            self._elements[value, indices] = self._element(value, indices)
        return self._elements[value, indices]

    def _element(self, value: ir.Value, indices: Indices) -> Expr:
        op = defining_op(value)
        if op is None:
            return self.outside_element(value, indices)
        if op.name == "arith.constant":
            if is_splat(attr := op.attributes["value"]):
                return constant(attr.get_splat_value().value, element_type(value))
        elif op.name.startswith(ARITHMETIC):
            args = [self.operand(operand, indices) for operand in op.operands]
            return self._arithmetic(op, element_type(value), args)
        elif op.name in ("tensor.cast", "flow.tensor.tie_shape"):
            return self.element(op.operands[0], indices)
        elif op.name in SLICES:
            return self.element(op.operands[0], self.through_slice(op, value.type, indices))
        elif op.name in RESHAPES:
            flat = linearize(indices, self.shape(value))
            return self.element(op.operands[0], delinearize(flat, self.shape(op.operands[0])))
        elif op.name == GATHER and len(op.operands) == 3:
            return self._gathered(op, indices)
        elif is_structured(op):
            map = indexing_maps(op)[first_init(op) + value.result_number]
            if len(map.results) == map.n_dims:
                return self.yielded(value, dict(zip(loops_of(map), indices, strict=True)))
        return self.outside_element(value, indices)

    def yielded(self, result: ir.Value, loops: Mapping[int, Expr]) -> Expr:
        """What a structured op gives that result at one point of its loops."""
        op = result.owner.operation
        return self.in_body(op, loops)(terminator(body_of(op)).operands[result.result_number])

    def summand(self, op: ir.Operation, loops: Mapping[int, Expr], *combiners: str) -> Expr:
        """What a reduction with one result adds at one point of its loops, with one of these ops."""
        init, running = len(op.operands) - 1, Expr("running", element_type(op.result))
        trace = self.in_body(op, loops, lambda i: running if i == init else self.operand_of(op, i, loops))
        total = trace(terminator(body_of(op)).operands[0])
        terms = [arg for arg in total.args if arg != running]
        if total.op not in combiners or len(terms) != 1 or running in terms[0].nodes():
            raise Unsupported("it has a reduction that is not a sum of products")
        return terms[0]

    def _gathered(self, gather: ir.Operation, indices: Indices) -> Expr:
        """The leading indices pick a row of the table, and that gives the source's leading indices."""
        source, table, _ = gather.operands
        order = list(gather.attributes["dimension_map"])
        batch = len(indices) - (source.type.rank - len(order))
        picked = {}
        for column, axis in enumerate(order):
            entry = self.element(table, (*indices[:batch], constant(column))[: table.type.rank])
            picked[axis] = entry if entry.type == "index" else apply("arith.index_cast", "index", entry)
        return self.element(source, (*(picked[axis] for axis in range(len(order))), *indices[batch:]))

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
        block = body_of(op)
        done: dict[ir.Value, Expr] = {}

        def trace(value: ir.Value) -> Expr:
            return fold(value, operands_inside, lambda each, _: one(each), done=done)

        def operands_inside(value: ir.Value) -> list[ir.Value]:
            inner = defining_op(value)
            return _arithmetic_operands(value) if inner is not None and inner.block == block else []

        def one(value: ir.Value) -> Expr:
            """Where `value` is arithmetic, its operands are traced already."""
            inner = defining_op(value)
            if (value.owner if inner is None else inner.block) != block:
                return outside(value) if outside else self.operand(value, ())
            if inner is None:
                number = value.arg_number
                return argument(number) if argument else self.operand_of(op, number, loops)
            if inner.name in ("linalg.index", SCORE_INDEX):
                return loops[inner.attributes["dim"].value]
            # A score region from PyTorch keeps each scalar in a tensor of rank 0.
            if inner.name in ("tensor.from_elements", "tensor.extract") and len(inner.operands) == 1:
                return trace(inner.operands[0])
            if inner.name == "linalg.generic" and not indexing_maps(inner)[0].n_dims:
                nested = self.in_body(inner, {}, lambda i: trace(inner.operands[i]), trace)
                return nested(terminator(body_of(inner)).operands[value.result_number])
            traced = self._scalar_op(inner, trace) if _is_scalar(value) else None
            if traced is None:
                raise Unsupported(f"it contains {inner.name}")
            return traced

        return trace

    def scalar(self, value: ir.Value) -> Expr:
        def one(each: ir.Value, _: list[Expr]) -> Expr:
            op = defining_op(each)
            return (op and self._scalar_op(op, self.scalar)) or self.outside_scalar(each)

        return fold(value, _arithmetic_operands, one, done=self._scalars)

    def _scalar_op(self, op: ir.Operation, trace: Callable[[ir.Value], Expr]) -> Expr | None:
        if len(op.results) != 1 or isinstance(op.result.type, ir.ComplexType):
            return None
        if op.name == "arith.constant":
            return constant(op.attributes["value"].value, str(op.result.type))
        if op.name.startswith(ARITHMETIC):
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
        if type.startswith("i") and bits_of(type) > 64:
            raise Unsupported(f"it computes in {type}")
        if op.name in DIVISIONS and type == "index" and (parts := divide_as_written(*args)):
            return parts[DIVISIONS[op.name]]
        if op.name == "arith.scaling_extf" and args[1].type == "f8E8M0FNU":
            return (args[0].to("f32") * args[1].to("f32")).to(type)
        enums = {"predicate": _PREDICATES.get(op.name, int), "roundingmode": arith.RoundingMode}
        attributes = {
            key: enum(op.attributes[key].value) for key, enum in enums.items() if key in op.attributes
        }
        return apply(op.name, type, *args, **attributes)

    def sizes(self, shape: Sequence[int], dynamic: Sequence[ir.Value]) -> Indices:
        """Merges the static entries of a shape with the values that stand for its dynamic ones."""
        return self.integers(mixed(shape, dynamic))

    def integers(self, entries: Sequence[ir.Value | int]) -> Indices:
        return tuple(constant(each) if isinstance(each, int) else self.scalar(each) for each in entries)

    def shape(self, value: ir.Value) -> Indices:
        static, op = value.type.shape, defining_op(value)
        if value.type.has_static_shape:
            return self.sizes(static, ())
        name = op.name if op else "a block argument"
        if op is not None:
            if name == "tensor.empty":
                return self.sizes(static, list(op.operands))
            if name in SLICES:
                return self.sizes(static, segments(op)[-2])
            if name in ("tensor.expand_shape", "flow.tensor.tie_shape"):
                return self.sizes(static, list(op.operands)[1:])
            if name in (FLOW_RESHAPE, BITCAST):
                return self.sizes(static, segments(op)[2])
            if name == "tensor.collapse_shape":
                source = self.shape(op.operands[0])
                groups = ([source[axis] for axis in group] for group in reassociation(op))
                return tuple(math.prod(sizes, start=constant(1)) for sizes in groups)
            if name.startswith((*ARITHMETIC, "tensor.cast")):
                return self.shape(next(operand for operand in op.operands if not _is_scalar(operand)))
            if name.startswith(("linalg.", "iree_linalg_ext.")):
                return self.shape(init_of(value))
        raise Unsupported(f"the shape that comes from {name} is not known")

    def axes(self, tensor: ir.Value, name: str) -> list[Expr]:
        """A dimension for each of its axes, called `name0`, `name1` and so on."""
        return [dim(f"{name}{axis}", size) for axis, size in enumerate(self.shape(tensor))]

    def slice_entries(self, op: ir.Operation) -> list[Indices]:
        """The offsets, sizes and strides of the slice that `op` loads, stores or extracts."""
        return [self.integers(mixed_entries(op, name)) for name in ("offsets", "sizes", "strides")]

    def through_slice(self, op: ir.Operation, slice_type: ir.Type, indices: Indices) -> Indices:
        """The indices in the whole tensor of an element of that slice."""
        offsets, sizes, strides = self.slice_entries(op)
        kept = list(zip(slice_type.shape, indices, strict=True))
        result = []
        for offset, size, stride in zip(offsets, sizes, strides, strict=True):
            dropped = size.number == 1 and not (kept and kept[0][0] == 1)
            result.append(offset if dropped else offset + kept.pop(0)[1] * stride)
        return tuple(result)

    def operand_sizes(self, op: ir.Operation) -> Iterator[tuple[int, Expr]]:
        """Each loop of a structured op with its extent, once for every operand that has the loop."""
        for operand, map in zip(op.operands, indexing_maps(op), strict=True):
            shape = () if _is_scalar(operand) else self.shape(operand)
            for result, size in zip(map.results, shape, strict=True):
                if isinstance(result, ir.AffineDimExpr):
                    yield result.position, size

    def loop_sizes(self, op: ir.Operation) -> dict[int, Expr]:
        """The extent of each loop of a structured op, static where any operand makes it so."""
        sizes: dict[int, Expr] = {}
        for loop, size in self.operand_sizes(op):
            if loop not in sizes or size.number:
                sizes[loop] = size
        return sizes


def _arithmetic_operands(value: ir.Value) -> list[ir.Value]:
    op = defining_op(value)
    return list(op.operands) if op and op.name.startswith(ARITHMETIC) and _is_scalar(value) else []


def _is_scalar(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.ShapedType)


def _affine(expr: ir.AffineExpr, dims: Mapping[int, Expr], symbols: Sequence[Expr]) -> Expr:
    if isinstance(expr, ir.AffineConstantExpr):
        return constant(expr.value)
    if isinstance(expr, ir.AffineDimExpr):
        return dims[expr.position]
    if isinstance(expr, ir.AffineSymbolExpr):
        return symbols[int(expr.position)]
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
