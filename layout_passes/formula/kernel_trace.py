"""Reads a dispatch function as the formulas of what it stores.

Views, slices and transposes end up in the offsets of loads. A matmul of 4 x 8 by 8 x 16 is one `Store`:

    dims     i < 4, j < 16
    target   load(C, 16 * i + j)
    value    contract(load(A, 8 * i + k), load(B, 16 * k + j), k)

An attention is `contract(weights(scores, key), load(V, ...), key)` over `row_sum(scores, key)`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir

from layout_passes.dialect.dropout import dropout_of
from layout_passes.dialect.fused_attention import masked_score_type
from layout_passes.dialect.hardware import bits_of
from layout_passes.dialect.merged import FLOW_RESHAPE
from layout_passes.formula.expr import (
    ALWAYS,
    CONTRACT,
    REDUCE,
    ROW_MAX,
    ROW_SUM,
    WEIGHTS,
    Expr,
    Unsupported,
    apply,
    as_flag,
    constant,
    dim,
    is_zero,
    laid_out_like,
    select,
)
from layout_passes.formula.polynomial import (
    Polynomial,
    delinearize,
    divisor_of,
    linearize,
    normalized,
    strides_of,
)
from layout_passes.formula.products import contract
from layout_passes.formula.softmax import masked, max_unit
from layout_passes.formula.trace import Indices, Tracer, indexing_maps, is_structured, loops_of
from layout_passes.ir.names import (
    ASSUME,
    ATTENTION,
    ATTENTIONS,
    BITCAST,
    DISPATCH_LOAD,
    DISPATCH_STORE,
    MAP_STORE,
    SCORE_INDEX,
    SUBSPAN,
    WORKGROUPS,
)
from layout_passes.ir.walking import (
    body_of,
    children,
    defined_by,
    defining_op,
    element_type,
    first_init,
    segments,
    tensor_of_binding,
    terminator,
    users,
    whole_sizes,
)

_NEARLY_LOWEST = -3.4e38  # As people write `LOWEST` in a file.
# `maxnumf` would need to start from NaN, for a row that has nothing else.
_COMBINERS = ("arith.addf", "arith.maximumf", "arith.minimumf")
_PACKED_TYPES = ("i2", "i4", "f4E2M1FN")  # IREE gives other narrow types a byte each.


@dataclass(frozen=True)
class Store:
    """`value` is written where the `load` formula `target` would read, for every value of `dims`."""

    target: Expr
    value: Expr
    dims: Indices
    kept: Expr = ALWAYS  # Where it is false, nothing is written.


class Cut(NamedTuple):
    """One dimension of a slice, out of `whole` elements."""

    offset: Expr
    size: Expr
    stride: Expr
    whole: Expr


@dataclass(frozen=True)
class Shapes:
    """What the formulas take for granted. MLIR verifies the same, but only of static sizes."""

    equal_sizes: tuple[tuple[Expr, Expr], ...] = ()
    """Pairs of sizes that two operands give one loop."""
    cuts: tuple[Cut, ...] = ()
    """Each lies inside its tensor."""


def trace_kernel(function: ir.Operation, as_rows: bool = False) -> tuple[list[Store], Shapes]:
    """Raises Unsupported. A `load` has two arguments: an offset, and the end of its buffer, in elements.

    It takes a dispatch of the host program too. `as_rows` makes every reduction a `REDUCE`.
    """
    tracer = _KernelTracer(as_rows)
    stores = []
    for op in children(body_of(function)):
        if op.name == DISPATCH_STORE:
            try:
                stores.append(tracer.store(op))
            except RecursionError:
                raise Unsupported("its fused ops form too long a chain") from None
        elif (not len(op.results) and op != terminator(op.block)) or op.name.startswith(
            ("scf.", "func.call")
        ):
            raise Unsupported(f"it contains {op.name}")
    return stores, Shapes(tuple(tracer.equal_sizes), tuple(tracer.cuts))


class _Reordered(Exception):
    """A store reads an op that an earlier store read, but names its dimensions differently."""

    def __init__(self, renaming: dict[Expr, Expr]) -> None:
        self.renaming = renaming


class _KernelTracer(Tracer):
    def __init__(self, as_rows: bool) -> None:
        super().__init__()
        self._as_rows = as_rows
        self.equal_sizes: dict[tuple[Expr, Expr], None] = {}
        self.cuts: dict[Cut, None] = {}
        self._depth = 0
        self._outermost: dict[ir.Operation, dict[int, Expr]] = {}

    def store(self, op: ir.Operation) -> Store:
        scatter = defined_by(op.operands[0], MAP_STORE)
        value = (scatter or op).operands[0]
        indices = tuple(_index(f"out{i}", size) for i, size in enumerate(self.shape(value)))
        try:
            element = self.element(value, indices)
        except _Reordered as reordered:
            indices = _renamed(indices, reordered.renaming)
            try:
                element = self.element(value, indices)
            except _Reordered:
                raise Unsupported("it reads one contraction's result in two different orders") from None
        *place, kept = self._scattered(scatter, indices) if scatter else (*indices, ALWAYS)
        target = self.element(op.operands[1], self.through_slice(op, op.operands[0].type, tuple(place)))
        is_fresh = scatter is None or defined_by(scatter.operands[1], "tensor.empty")
        if scatter and not is_fresh and self.element(scatter.operands[1], tuple(place)) != target:
            raise Unsupported("it scatters a result over another tensor")
        if target.op == "load" and target.type in _PACKED_TYPES:
            raise Unsupported(f"it writes elements of type {target.type}")
        return Store(target, element, tuple(index for index in indices if index.op == "dim"), kept)

    def _scattered(self, scatter: ir.Operation, indices: Indices) -> Indices:
        """Where a `map_store` puts an element, and then whether it does."""
        trace = self.in_body(scatter, {}, indices.__getitem__)
        return tuple(map(trace, terminator(body_of(scatter)).operands))

    def through_slice(self, op: ir.Operation, slice_type: ir.Type, indices: Indices) -> Indices:
        is_of_tensor = op.name == "tensor.extract_slice"
        whole = self.shape(op.operands[0]) if is_of_tensor else self.integers(whole_sizes(op))
        for entries in zip(*self.slice_entries(op), whole, strict=True):
            cut = Cut(*map(normalized, entries))
            is_whole = cut == (constant(0), cut.whole, constant(1), cut.whole)
            if not is_whole and any(each.number is None for each in cut):
                self.cuts[cut] = None
        return super().through_slice(op, slice_type, indices)

    def outside_scalar(self, value: ir.Value) -> Expr:
        op = defining_op(value)
        if op is not None and op.name == ASSUME:
            assumed = self.scalar(op.operands[value.result_number])
            if any(node.op == "load" for node in assumed.nodes()):
                return assumed
        elif op is None and value.owner.owner.operation.name == WORKGROUPS:
            pass
        elif op is None or any(isinstance(operand.type, ir.ShapedType) for operand in op.operands):
            raise Unsupported(f"it contains {op.name if op else 'an argument'}")
        return Expr("scalar", str(value.type), (), self.source(value))

    def outside_element(self, value: ir.Value, indices: Indices) -> Expr:
        op = defining_op(value)
        if op is not None and op.name == SUBSPAN:
            byte_offset, dynamic = segments(op)
            return self._load(value, byte_offset, dynamic, indices)
        if op is None and value.owner.owner.operation.name == WORKGROUPS:
            return self._argument_of_dispatch(value, indices)
        if op is not None and op.name == FLOW_RESHAPE:
            (source,), before, _ = segments(op)
            flat = linearize(indices, self.shape(value))
            return self.element(source, delinearize(flat, self.sizes(source.type.shape, before)))
        if op is not None and op.name == BITCAST:
            return self._bitcast(op, indices)
        if op is not None and op.name in ATTENTIONS and not self._as_rows:
            return self._attention(op, value.result_number, indices)
        if op is not None and is_structured(op) and len(op.results) == 1:
            return self._reduction(op, indices) if self._as_rows else self._contraction(op, indices)
        return super().outside_element(value, indices)

    def _bitcast(self, op: ir.Operation, indices: Indices) -> Expr:
        """Of rows that are loaded as they lie, to narrower elements. That is a load of those."""
        source, element = op.operands[0], element_type(op.result)
        count = bits_of(element_type(source)) // bits_of(element)
        sizes, shape = self.shape(source), self.shape(op.result)
        is_by_row = len(sizes) == len(shape) > 0 and list(map(normalized, shape)) == list(
            map(normalized, (*sizes[:-1], sizes[-1] * count))
        )
        if is_by_row and (bits_of(element) % 8 == 0 or element in _PACKED_TYPES):
            along = dim("along", sizes[-1])
            load = self.element(source, (*indices[:-1], along))
            if load.op == "load" and strides_of(load.args[0], [along]) == [constant(1)]:
                offset = load.args[0].substitute({along: constant(0)}) * count + indices[-1]
                return Expr("load", element, [normalized(offset), load.args[1] * count], load.detail)
        raise Unsupported(f"it contains a {op.name} that does not just cut loaded elements up")

    def _argument_of_dispatch(self, binding: ir.Value, indices: Indices) -> Expr:
        access = users(binding)[0]
        if access.name not in (DISPATCH_LOAD, DISPATCH_STORE):
            raise Unsupported(f"it contains {access.name}")
        # Booleans become bytes only later.
        is_flag = str(tensor_of_binding(binding).element_type) == "i1"
        load = self._load(binding, [], segments(access)[-4], indices, "i8" if is_flag else None)
        return as_flag(load) if is_flag else load

    def _load(
        self,
        binding: ir.Value,
        byte_offset: list[ir.Value],
        dynamic: list[ir.Value],
        indices: Indices,
        element: str | None = None,
    ) -> Expr:
        tensor = tensor_of_binding(binding)
        if not isinstance(tensor, ir.RankedTensorType) or tensor.encoding is not None:
            raise Unsupported(f"it reads or writes a {tensor}")
        element = element or str(tensor.element_type)
        if (
            element.startswith("complex")
            or element == "index"
            or (bits_of(element) % 8 and element not in _PACKED_TYPES)
        ):
            raise Unsupported(f"it reads or writes elements of type {element}")
        sizes = self.sizes(tensor.shape, dynamic)
        start = self.scalar(byte_offset[0]) if byte_offset else constant(0)
        start = _in_elements(start, max(1, bits_of(element) // 8)) * max(1, 8 // bits_of(element))
        end = start + math.prod(sizes, start=constant(1))
        offset = normalized(start + linearize(indices, sizes))
        return Expr("load", element, [offset, end], self.source(binding))

    def _loops(self, op: ir.Operation, result: int, indices: Indices) -> dict[int, Expr]:
        map = indexing_maps(op)[first_init(op) + result]
        loops = dict(zip(loops_of(map), indices, strict=True))
        if self._depth == 0:
            earlier = self._outermost.setdefault(op, {})
            if any(earlier.get(loop, index) != index for loop, index in loops.items()):
                raise _Reordered({index: earlier.get(loop, index) for loop, index in loops.items()})
            earlier.update(loops)
        return loops

    def _reduce(self, op: ir.Operation, loops: dict[int, Expr], reduced: list[int], name: str) -> Indices:
        """Adds dims for the `reduced` loops. Equal names make two reductions share one loop later."""
        sizes = self.loop_sizes(op)
        pairs = ((normalized(sizes[loop]), normalized(size)) for loop, size in self.operand_sizes(op))
        self.equal_sizes |= dict.fromkeys(pair for pair in pairs if pair[0] != pair[1])
        added = {loop: _index(f"{name}{self._depth}.{i}", sizes[loop]) for i, loop in enumerate(reduced)}
        loops.update(added)
        dims = tuple(index for index in added.values() if index.op == "dim")
        return dims or (dim(f"{name}{self._depth}", constant(1)),)

    def _terms(self, op: ir.Operation, indices: Indices, *combiners: str) -> tuple[Expr, Indices, Expr]:
        """What a reduction combines, the dims that it runs over, and what it starts from."""
        loops = self._loops(op, 0, indices)
        rest = [loop for loop in range(indexing_maps(op)[0].n_dims) if loop not in loops]
        reduced = self._reduce(op, loops, rest, "sum")
        self._depth += 1
        try:
            term = self.summand(op, loops, *combiners)
        finally:
            self._depth -= 1
        return term, reduced, self.operand_of(op, len(op.operands) - 1, loops)

    def _reduction(self, op: ir.Operation, indices: Indices) -> Expr:
        combiner = defined_by(terminator(body_of(op)).operands[0], *_COMBINERS)
        if combiner is None or element_type(op.result) not in ("f16", "bf16", "f32"):
            raise Unsupported("it has a reduction that is no sum, maximum or minimum of floats")
        term, reduced, start = self._terms(op, indices, combiner.name)
        whole = Expr(REDUCE, "f32", [term.to("f32"), *reduced], combiner.name)
        return apply(combiner.name, "f32", whole, start.to("f32")).to(start.type)

    def _contraction(self, op: ir.Operation, indices: Indices) -> Expr:
        term, reduced, start = self._terms(op, indices, "arith.addf", "arith.addi")
        if term.op not in ("arith.mulf", "arith.muli"):
            raise Unsupported("it has a reduction that is not a sum of products")
        product = contract(term.args[0], term.args[1], reduced)
        return (product + start.to(product.type)).to(start.type)

    def _attention(self, op: ir.Operation, result: int, indices: Indices) -> Expr:
        loops = self._loops(op, result, indices)
        maps, first_result = indexing_maps(op), first_init(op)
        query, key, value, output = (set(loops_of(maps[i])) for i in (0, 1, 2, first_result))
        sizes = self.loop_sizes(op)
        for loop in sorted((((query | value) - key) | (query & value)) - output):
            if sizes[loop].number != 1:
                raise Unsupported(f"its attention sums over d{loop}, which is neither head nor keys")
        keys = self._reduce(op, loops, sorted((key | value) - query - output), "key")
        head = self._reduce(op, loops, sorted(query - output), "head")
        self._depth += 1
        try:
            product = contract(self.operand_of(op, 0, loops), self.operand_of(op, 1, loops), head)
            if product.type != "f32":
                raise Unsupported(f"its attention sums products in {product.type}")
            scaled = product * self.scalar(op.operands[3]).to("f32")
            body = body_of(op)
            modify = self.in_body(op, loops, lambda _: scaled.to(str(body.arguments[0].type)))
            read = {op.attributes["dim"].value for op in body if op.name == SCORE_INDEX}
            if stray := read - ((query | key) & (value | output)):
                raise Unsupported(f"its score region reads the index of d{min(stray)}, which no score has")
            score, flag = dropout_of(terminator(body).operands[0])
            scores, is_kept = modify(score).to("f32"), ALWAYS if flag is None else modify(flag)
            if first_result == 5:
                scores = masked(scores, self.operand_of(op, 4, loops), masked_score_type(op))
            # A kernel is planned around its weighted values. If none are used, it weights one column.
            is_weighted = result == 0 or not users(op.results[0])
            values = (
                self.operand_of(op, 2, dict.fromkeys(value, constant(0)) | loops) if is_weighted else None
            )
        finally:
            self._depth -= 1
        scores = laid_out_like(scores, [product])
        weights, largest, total = (Expr(name, "f32", [scores, *keys]) for name in (WEIGHTS, ROW_MAX, ROW_SUM))
        weighted = []
        if values is not None:
            if values.is_integer or values.type == "f64":
                raise Unsupported(f"its attention has values of type {values.type}")
            weighted = [Expr(CONTRACT, "f32", [select(is_kept, weights, constant(0, "f32")), values, *keys])]
        wanted = weighted[0] if result == 0 else total
        if op.name == ATTENTION:
            inverse = apply("arith.divf", "f32", constant(1, "f32"), total)
            wanted = wanted * select(is_zero(total), constant(0, "f32"), inverse)
        else:
            start, unit = self._starting_maximum(op, first_result), max_unit(op)
            # The op's own maximum is never below where it starts, and stays there in a row with no keys.
            floor = constant(start, "f32")
            maximum = select(is_zero(total), floor, apply("arith.maximumf", "f32", largest * unit, floor))
            if result == 1:
                wanted = maximum
            elif start > _NEARLY_LOWEST:
                shortfall = apply("arith.minimumf", "f32", largest - floor * (1 / unit), constant(0, "f32"))
                wanted = wanted * apply("math.exp", "f32", shortfall)
        return laid_out_like(wanted, weighted).to(element_type(op.results[result]))

    def _starting_maximum(self, op: ir.Operation, first: int) -> float:
        starts = []
        for operand in list(op.operands)[first:]:
            anywhere = tuple(_index(f"start{i}", size) for i, size in enumerate(self.shape(operand)))
            starts.append(self.element(operand, anywhere).number)
        if starts[0] != 0 or starts[2] != 0 or starts[1] is None or starts[1] > -1e30:
            raise Unsupported("its online_attention continues from an earlier state")
        return float(starts[1])


def _index(name: str, size: Expr) -> Expr:
    return constant(0) if size.number == 1 else dim(name, size)


def _renamed(indices: Indices, renaming: dict[Expr, Expr]) -> Indices:
    """A store's dims under the names that an earlier store gave the same loops. No two may get one name."""
    for old, new in renaming.items():
        if old != new and not (old.op == new.op == "dim" and old.size == new.size):
            raise Unsupported("its results read different parts of one contraction")
    renamed = [renaming.get(index, index) for index in indices]
    for position, index in enumerate(indices):
        while index.op == "dim" and index not in renaming and renamed.count(renamed[position]) > 1:
            renamed[position] = dim(f"{renamed[position].detail}'", index.size)
    dims = [index for index in renamed if index.op == "dim"]
    if len(set(dims)) < len(dims):
        raise Unsupported("its results read different parts of one contraction")
    return tuple(renamed)


def _in_elements(byte_offset: Expr, size: int) -> Expr:
    """A binding's offset in elements. It stays a multiple of what it is known to be a multiple of."""
    if byte_offset.number is not None:
        return constant(byte_offset.number // size)
    step = max(size, math.gcd(divisor_of(byte_offset), 64))
    return apply("arith.divui", "index", Polynomial.of(byte_offset).expr(), constant(step)) * (step // size)
