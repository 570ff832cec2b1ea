"""Traces the linalg ops between two products, to the formula of what the second one sums.

For `softmax(q @ k.T) @ v`, with `s = contract(q[m, h], k[n, h], h)`, that is

    exp(s - largest[m]) / row_sum(exp(s - largest[m]), n) * v[n, c]

The *chain* is all that is computed from the first product. Any other tensor is read, and not looked into.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from iree.compiler import ir

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import (
    CONTRACT,
    FLOAT_CASTS,
    ROW_SUM,
    Expr,
    Unsupported,
    apply,
    constant,
    dim,
    negate,
)
from layout_passes.formula.polynomial import (
    Polynomial,
    delinearize,
    divide_at_run_time,
    linearize,
    normalized,
)
from layout_passes.formula.trace import Indices, Tracer, indexing_maps, is_structured
from layout_passes.graph.constant_tables import read_table
from layout_passes.importing.equal_sizes import EqualSizes, exact_quotient
from layout_passes.ir.dag import reachable
from layout_passes.ir.names import ARITHMETIC, RESHAPES
from layout_passes.ir.walking import (
    body_of,
    children,
    constant_attribute,
    defined_by,
    defining_op,
    element_type,
    init_of,
    is_splat,
    reassociation,
    users,
)

ROW_ANY = "row_any"
"""Whether its first argument holds for any value of the dims that follow."""
VIEWS = (*RESHAPES, "tensor.reshape", "tensor.cast")

Splits = Mapping[str, Expr]
"""For each dim that is cut in two, by name, the size of its inner part."""


class NeedsSplit(Exception):
    """A reshape divides a dim, as when a batch of 24 is 2 sequences of 12 heads. Trace again with it cut."""

    def __init__(self, name: str, inner_size: Expr) -> None:
        self.name, self.inner_size = name, inner_size


class SpeltTracer(Tracer):
    """`first` gives the scores, and `second` weights the values. Its methods raise Unsupported."""

    def __init__(self, first: ir.Operation, second: ir.Operation, splits: Splits) -> None:
        super().__init__()
        self.chain = _chain_between(first, second)
        self._first, self._second, self._splits = first, second, splits
        self._keys: Indices = ()
        self.dims: list[Expr] = []
        """All that were made, from the outermost. A loop of size 1 has none."""
        self._sizes = EqualSizes()
        ops = {second, *(value.owner.operation for value in self.chain)}
        for op in (each for each in children(first.block) if each in ops and is_structured(each)):
            self._learn_sizes(op)

    def _learn_sizes(self, op: ir.Operation) -> None:
        known: dict[int, Expr] = {}
        for loop, size in list(self.operand_sizes(op)):
            self._sizes.learn(known.setdefault(loop, size), size)

    def weighted_value(self) -> tuple[Indices, Expr]:
        """The indices of one result of the second product, and what is summed for it."""
        op = self._second
        indices = tuple(self._index(f"out{i}", size) for i, size in enumerate(self.shape(op.result)))
        if self.element(init_of(op.result), indices).number != 0:
            raise Unsupported("its second product does not start from zero")
        loops, reduced = self._loops(op.result, indices)
        self._keys = tuple(self._index(f"key{loop}", size) for loop, size in reduced.items())
        return indices, self.summand(op, loops | dict(zip(reduced, self._keys, strict=True)), "arith.addf")

    def dims_of(self, *formulas: Expr) -> list[Expr]:
        return [each for each in self.dims if any(each in formula.dims for formula in formulas)]

    @property
    def keys(self) -> list[Expr]:
        return self.dims_of(*self._keys)

    def element(self, value: ir.Value, indices: Indices) -> Expr:
        indices = tuple(map(normalized, indices))
        if value in self.chain:
            return super().element(value, indices)
        return self._uniform(value) or self.read(value, indices)

    def one_op_back(self, read: Expr) -> Expr | None:
        """A `read` in terms of the operand of its tensor, if that op only moves, widens or scales it."""
        op = defining_op(read.detail.value)
        if op is None or not (op.name in VIEWS or _is_unary(op)):
            return None
        try:
            return self._element(read.detail.value, read.args)
        except Unsupported:
            return None

    def _element(self, value: ir.Value, indices: Indices) -> Expr:
        op = value.owner.operation
        if op.name == "linalg.softmax":
            return self._softmax(op, indices)
        if op.name == "tensor.reshape":
            flat = linearize(indices, self.shape(value))
            return self.element(op.operands[0], delinearize(flat, self.shape(op.operands[0]), self._cut))
        if op.name in RESHAPES:
            return self.element(op.operands[0], tuple(self._regrouped(op, indices)))
        if is_structured(op) and (self._loops(value, indices)[1] or op == self._first):
            return self._reduction(value, indices)
        if not (is_structured(op) or op.name.startswith((*ARITHMETIC, "tensor.cast"))):
            raise Unsupported(f"{op.name} lies between its products")
        if is_structured(op) and not _reads_whole_operands(op):
            raise Unsupported("a gather or a slice lies between its products")
        if is_structured(op):
            return self.yielded(value, self._loops(value, indices)[0])
        return super()._element(value, indices)

    def _regrouped(self, op: ir.Operation, indices: Indices) -> Iterator[Expr]:
        """Group by group, so that sizes which are equal but spelt differently are never compared."""
        groups = reassociation(op)
        if op.name == "tensor.expand_shape":
            sizes = self.shape(op.result)
            yield from (linearize([indices[i] for i in g], [sizes[i] for i in g]) for g in groups)
            return
        sizes = self.shape(op.operands[0])
        for index, group in zip(indices, groups, strict=True):
            yield from delinearize(index, [sizes[i] for i in group], self._cut)
        if not groups:
            yield from (constant(0) for _ in sizes)

    def _cut(self, flat: Expr, divisor: Expr) -> tuple[Expr, Expr]:
        """For a division that is not evident. Raises NeedsSplit if cutting a dim would make it so."""
        for each in self.dims_of(flat):
            linear = Polynomial.of(flat).split([each])
            inner = linear and exact_quotient(divisor, linear[0][0])
            outer = inner and exact_quotient(each.size, inner)
            if inner and outer and inner.number != 1 and outer.number != 1:
                raise NeedsSplit(each.detail, inner)
        return divide_at_run_time(flat, divisor)

    def _index(self, name: str, size: Expr) -> Expr:
        size = normalized(size)
        if size.number == 0:
            raise Unsupported("it is empty")
        if size.number == 1:
            return constant(0)
        if (inner := self._splits.get(name)) and (outer := exact_quotient(size, inner)):
            return self._index(f"{name}.outer", outer) * inner + self._index(f"{name}.inner", inner)
        if dim(name, size) not in self.dims:
            self.dims.append(dim(name, size))
        return dim(name, size)

    def _loops(self, result: ir.Value, indices: Indices) -> tuple[dict[int, Expr], dict[int, Expr]]:
        """The index of each loop that is known, and the size of each that is reduced."""
        op = result.owner.operation
        maps, sizes = indexing_maps(op), self.loop_sizes(op)
        written = maps[len(maps) - len(op.results) + result.result_number].results
        loops = {loop: constant(0) for loop, size in sizes.items() if size.number == 1}
        loops |= {
            e.position: i for e, i in zip(written, indices, strict=True) if isinstance(e, ir.AffineDimExpr)
        }
        return loops, {loop: sizes[loop] for loop in sorted(sizes) if loop not in loops}

    def _reduction(self, result: ir.Value, indices: Indices) -> Expr:
        op, start = result.owner.operation, self.element(init_of(result), indices)
        loops, reduced = self._loops(result, indices)
        if op == self._first:
            head = {loop: self._index(f"head{loop}", size) for loop, size in reduced.items()}
            term = self.summand(op, loops | head, "arith.addf")
            if term.op != "arith.mulf":
                raise Unsupported("its first product is no sum of products")
            return Expr(CONTRACT, term.type, [*term.args, *self.dims_of(*head.values())]) + start
        is_along_keys = len(reduced) == len(self._keys) and not any(
            each in index.dims for index in indices for each in self.keys
        )
        combiner = children(body_of(op))[-2:][0].name
        if is_along_keys and len(op.results) == 1 and (combiner, start.number) in _COMBINERS:
            term = self.summand(op, loops | dict(zip(reduced, self._keys, strict=True)), combiner)
            return self._along_keys(combiner, term)
        return self.read(result, indices)  # Such as a row's maximum, whose value does not matter.

    def _along_keys(self, combiner: str, term: Expr) -> Expr:
        if combiner == "arith.andi":
            return negate(self._along_keys("arith.ori", negate(term)))
        return Expr(ROW_SUM if combiner == "arith.addf" else ROW_ANY, term.type, [term, *self.keys])

    def _softmax(self, op: ir.Operation, indices: Indices) -> Expr:
        along = indices[op.attributes["dimension"].value]
        others = [index for axis, index in enumerate(indices) if axis != op.attributes["dimension"].value]
        if self.dims_of(along) != self.keys or set(self.dims_of(*others)) & set(self.keys):
            raise Unsupported("its softmax is not along the keys")
        score = self.element(op.operands[0], indices)
        weight = apply("math.exp", score.type, score)
        return apply("arith.divf", weight.type, weight, self._along_keys("arith.addf", weight))

    def _uniform(self, value: ir.Value) -> Expr | None:
        """The constant that fills a tensor, if one does."""
        attribute = constant_attribute(value)
        if fill := defined_by(value, "linalg.fill"):
            number = self.scalar(fill.operands[0]).number
        elif attribute is None or not isinstance(attribute.type, ir.RankedTensorType):
            number = None
        elif is_splat(attribute):
            number = attribute.get_splat_value().value
        else:
            table = read_table(attribute) if math.prod(attribute.type.shape) == 1 else None
            number = None if table is None else table.item()
        return None if number is None else constant(number, element_type(value))

    def shape(self, value: ir.Value) -> Indices:
        reshape, static = defined_by(value, "tensor.reshape"), value.type.shape
        if listed := reshape and defined_by(reshape.operands[1], "tensor.from_elements"):
            return self._static_where_known(static, [self.scalar(each) for each in listed.operands])
        try:
            return self._static_where_known(static, super().shape(value))
        except Unsupported:
            size = partial(Expr, "size", "index", detail=self.source(value))
            return self._static_where_known(static, [size([constant(axis)]) for axis in range(len(static))])

    def _static_where_known(self, static: Sequence[int], sizes: Sequence[Expr]) -> Indices:
        return tuple(
            self._sizes.spelt(size) if n < 0 else constant(n) for n, size in zip(static, sizes, strict=True)
        )

    @staticmethod
    def _arithmetic(op: ir.Operation, type: str, args: Sequence[Expr]) -> Expr:
        is_plain_cast = op.name in FLOAT_CASTS and "roundingmode" not in op.attributes and bits_of(type) >= 16
        if is_plain_cast and args[0].number is not None:
            return constant(ir.FloatAttr.get(ir.Type.parse(type), args[0].number).value, type)
        return Tracer._arithmetic(op, type, args)


# The op that adds a term to a reduction, and what such a reduction starts from.
_COMBINERS = {("arith.addf", 0), ("arith.ori", 0), ("arith.andi", 1)}


def _chain_between(first: ir.Operation, second: ir.Operation) -> set[ir.Value]:
    def beside_them(op: ir.Operation) -> ir.Operation:
        while op.block != first.block and op.parent.name.startswith("linalg."):
            op = op.parent
        if op.block != first.block or not len(op.results) or second.is_before_in_block(op):
            raise Unsupported("its scores or weights are used after its second product too")
        return op

    def readers(op: ir.Operation) -> list[ir.Operation]:
        found = [beside_them(user) for user in users(*op.results) if user.name != "tensor.dim"]
        return [each for each in found if each != second]

    if not all(isinstance(each.type, ir.RankedTensorType) for each in (*first.operands, *second.operands)):
        raise Unsupported("its products are not on tensors")
    if first.block != second.block:
        raise Unsupported("its products are in different blocks")
    return {result for op in reachable([first], readers) for result in op.results}


def _is_unary(op: ir.Operation) -> bool:
    """Whether it has one result, which it computes element by element in one step at the most."""
    if not (is_structured(op) and len(op.results) == 1 and _reads_whole_operands(op)):
        return False
    steps = [inner.name for inner in children(body_of(op))[:-1] if inner.name != "arith.truncf"]
    is_parallel = len(indexing_maps(op)[-1].results) == indexing_maps(op)[-1].n_dims
    return is_parallel and steps in ([], ["arith.extf"], ["arith.mulf"], ["arith.divf"])


def _reads_whole_operands(op: ir.Operation) -> bool:
    """A constant index is for a dimension of size 1, and no loop indexes one operand twice."""
    for operand, map in zip(op.operands, indexing_maps(op), strict=True):
        sizes = getattr(operand.type, "shape", ())
        loops = [each for each, size in zip(map.results, sizes, strict=True) if size != 1]
        if not all(isinstance(each, ir.AffineDimExpr) for each in loops):
            return False
        if len({each.position for each in loops}) < len(loops):
            return False
    return not any(inner.name == "tensor.extract" for inner in children(body_of(op)))
