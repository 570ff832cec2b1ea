"""Runs the body of a `linalg.generic` on one thread's registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from layout_passes.dialect.declared_op import constant_of
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.dag import fold
from layout_passes.ir.walking import attributes_of, body_of, children, element_type
from layout_passes.isa.traffic import Elements
from layout_passes.threads.cross_lane import Combine, Undistributable, across_lanes, lane_masks
from layout_passes.threads.registers import Registers, Thread, natural_fragments

__all__ = ["Body", "chain_within_lane", "create", "index_part", "reduce_within_lane"]

_PART = "part"  # Of a `linalg.index` that `index_part` made.
_FUSABLE = frozenset({"arith.mulf", "arith.addf", "arith.subf"})
_LLVM_ARITHMETIC = {"arith.mulf": "llvm.fmul", "arith.addf": "llvm.fadd", "arith.subf": "llvm.fsub"}
_LLVM_CASTS = {"arith.truncf": "llvm.fptrunc", "arith.extf": "llvm.fpext"}


class Body:
    """A generic's body over an iteration space in `layout`. `operand` gives scalars or registers.

    `in_pairs` makes ops on two elements, which are small enough to fit behind a matrix instruction.
    """

    def __init__(
        self,
        thread: Thread,
        op: ir.Operation,
        maps: Sequence[Sequence[int]],
        layout: NestedLayout,
        operand: Callable[[int], Registers | ir.Value],
        in_pairs: bool = False,
    ) -> None:
        self.thread, self.maps, self.layout, self.in_pairs = thread, maps, layout, in_pairs
        self.operand, self.element = functools.cache(operand), element_type(op.result)
        self.sizes = dict(zip(maps[-1], op.result.type.shape, strict=True))
        self.arguments = list(body_of(op).arguments)
        *ops, terminator = children(body_of(op))
        self.yielded = terminator.operands[0]
        self.definitions = {
            inner.result: (inner.name, list(inner.operands), attributes_of(inner)) for inner in ops
        }

    def grouping(self) -> list[Elements]:
        """The coarsest of the operands that span the iteration space, so that it need not be shuffled."""
        whole = list(range(self.layout.rank))
        spanning = [
            self.operand(i).grouping() for i, loops in enumerate(self.maps[:-1]) if list(loops) == whole
        ]
        groups = min(spanning, key=len) if spanning else natural_fragments(self.layout)
        if self.in_pairs and all(len(group) % 2 == 0 for group in groups):
            return [group[first : first + 2] for group in groups for first in range(0, len(group), 2)]
        return groups

    def terms(self, of: ir.Value | None = None) -> Iterator[tuple[Elements, ir.Value]]:
        """A value of the body, by default its result, one group of elements at a time."""
        return ((each, self.evaluate(self.yielded if of is None else of, each)) for each in self.grouping())

    def mapped(self) -> Registers:
        return Registers(self.thread, self.layout, self.element, self.terms())

    def reduced(self) -> Registers:
        name, operands, attributes = self.definitions.get(self.yielded, ("", [], {}))
        terms = [value for value in operands if value != self.arguments[-1]]
        if (len(operands), len(terms)) != (2, 1):
            raise Undistributable("a reduction must end by combining one value with its accumulator")

        def combine(a: ir.Value, b: ir.Value) -> ir.Value:
            return create(self.thread, name, a.type, [a, b], attributes)

        def unfused(a: ir.Value, b: ir.Value) -> ir.Value:
            return self.thread.builder.pure(name, a.type, a, b, **attributes)

        kept = self.maps[-1]
        shares = reduce_within_lane(self.thread, self.terms(terms[0]), kept, combine)
        summed = [loop for loop in range(self.layout.rank) if loop not in kept]
        masks = [mask for loop in summed for mask in lane_masks(self.layout, loop)]
        # Where a share is one product, an FMA would round only the partner's, and the lanes would disagree.
        join = unfused if all(len(self.layout.register_offsets(loop)) == 1 for loop in summed) else combine
        start = self.operand(len(self.maps) - 1)
        fragments = (
            (key, combine(start.take(key), across_lanes(self.thread, share, masks, join)))
            for key, share in shares.items()
        )
        return Registers(self.thread, self.layout.project(kept), self.element, fragments)

    def evaluate(self, wanted: ir.Value, elements: Elements) -> ir.Value:
        """The vector of a body value at the given points. What is the same at all of them stays scalar."""
        thread = self.thread

        def spread(value: ir.Value) -> ir.Value:
            return (
                value if isinstance(value.type, ir.VectorType) else thread.vector_of([value] * len(elements))
            )

        def operands_of(value: ir.Value) -> Sequence[ir.Value]:
            return self.definitions[value][1] if value in self.definitions else ()

        def make(value: ir.Value, operands: list[ir.Value]) -> ir.Value:
            if value in self.arguments:
                position = self.arguments.index(value)
                held = self.operand(position)
                points = tuple(tuple(each[loop] for loop in self.maps[position]) for each in elements)
                return held.take(points) if isinstance(held, Registers) else held
            if value not in self.definitions:
                return value
            name, _, attributes = self.definitions[value]
            if name == "linalg.index":
                return self._index(attributes["dim"].value, elements, attributes.get(_PART))
            if not any(isinstance(operand.type, ir.VectorType) for operand in operands):
                return create(thread, name, value.type, operands, attributes)
            if self._is_upper_half(value) and (packed := _upper_halves(thread, operands[0])) is not None:
                return packed
            if name == "memref.load":
                indices = (thread.extract(operands[1], i) for i in range(len(elements)))
                return thread.vector_of(
                    [thread.builder.pure(name, value.type, operands[0], i) for i in indices]
                )
            return create(
                thread,
                name,
                ir.VectorType.get([len(elements)], value.type),
                list(map(spread, operands)),
                attributes,
            )

        return spread(fold(wanted, operands_of, make))

    def _is_upper_half(self, value: ir.Value) -> bool:
        """Whether it is an i32 that is shifted down by 16 and cast to i16."""
        name, operands, _ = self.definitions[value]
        if (name, str(value.type)) != ("arith.trunci", "i16") or str(operands[0].type) != "i32":
            return False
        name, operands, _ = self.definitions.get(operands[0], ("", [], {}))
        return bool(name == "arith.shrui" and constant_of(operands[1]) == 16)

    def _index(self, loop: int, elements: Elements, part: ir.Attribute | None) -> ir.Value:
        thread, builder = self.thread, self.thread.builder
        origin = builder.integer(thread.origin(self.layout)[loop], "i32").value
        if part is not None and part.value == "origin":
            return builder.integer(origin).value

        def constants(numbers: list[int]) -> ir.Value:
            words = thread.vector_type(len(numbers), "i32")
            attr = ir.DenseElementsAttr.get(np.array(numbers, np.int32), type=words)
            return builder.value(arith.ConstantOp, words, attr)

        offsets = [each[loop] for each in elements]
        steps, origins = constants(offsets), thread.vector_of([origin] * len(elements))
        total = Int(builder, origins) + Int(builder, steps)
        size, run = self.sizes.get(loop, self.layout.shape[loop]), self.layout.element_tile[loop]
        if self.layout.shape[loop] > size:
            # Lanes that overhang the tile repeat its last run, and must compute the same for it.
            total = total.at_most(Int(builder, constants([size - run + offset % run for offset in offsets])))
        if part is not None:
            total = total - Int(builder, origins) if self.layout.shape[loop] > size else Int(builder, steps)
        return builder.value(arith.IndexCastOp, thread.vector_type(len(elements), "index"), total.value)


def index_part(builder: Builder, loop: int, part: Literal["origin", "offset"]) -> ir.Value:
    """For a `Body`: the index of a lane's first element, or how far each element is from that."""
    index = builder.make(linalg.IndexOp, loop)
    index.attributes[_PART] = ir.StringAttr.get(part)
    return index.result


def _upper_halves(thread: Thread, shifted: ir.Value) -> ir.Value | None:
    """One instruction for each two, where the family has one. LLVM finds it only within a basic block."""
    whole, count = shifted.owner.operands[0], shifted.type.shape[0]
    if count % 2:
        return None
    halves = [(thread.extract(whole, position), 1) for position in range(count)]
    return thread.paired(halves, "i16")


def create(
    thread: Thread, name: str, result: ir.Type, operands: list[ir.Value], attributes: dict[str, ir.Attribute]
) -> ir.Value:
    """An op of a body, on scalars or vectors."""
    builder = thread.builder
    types = {str(getattr(each, "element_type", each)) for each in (result, *(v.type for v in operands[:1]))}
    if name in _FUSABLE and types == {"f32"}:
        attributes = {**attributes, "fastmath": builder.attribute("#arith.fastmath<contract>")}
    elif name in _LLVM_CASTS and types == {"f32", "bf16"} and "roundingmode" not in attributes:
        # IREE expands these into integer arithmetic, also where the GPU has an instruction.
        name, attributes = _LLVM_CASTS[name], {}
    elif name in _LLVM_ARITHMETIC and types == {"bf16"}:
        name, attributes = _LLVM_ARITHMETIC[name], {}
    elif name == "arith.extf" and (wide := _from_fp8(thread, operands[0], result)) is not None:
        return wide
    return builder.pure(name, result, *operands, **attributes)


def _from_fp8(thread: Thread, values: ir.Value, result: ir.Type) -> ir.Value | None:
    """By way of f16, where the family has an instruction for that. Each step is exact."""
    halves = thread.family.widened_fp8(thread, values) if isinstance(result, ir.VectorType) else None
    if halves is None or halves.type == result:
        return halves
    wide = create(thread, "arith.extf", thread.vector_type(result.shape[0], "f32"), [halves], {})
    cast = "arith.truncf" if str(result.element_type) == "bf16" else "arith.extf"
    return wide if wide.type == result else create(thread, cast, result, [wide], {})


def reduce_within_lane(
    thread: Thread, terms: Iterable[tuple[Elements, ir.Value]], kept: Sequence[int], combine: Combine
) -> dict[Elements, ir.Value]:
    """Combines the terms that agree in the `kept` dimensions: whole vectors first, then their elements."""
    partial: dict[Elements, ir.Value] = {}
    for elements, value in terms:
        key = tuple(tuple(each[loop] for loop in kept) for each in elements)
        partial[key] = combine(partial[key], value) if key in partial else value
    totals: dict[Elements, ir.Value] = {}
    for key, value in partial.items():
        if len(set(key)) == len(key):
            totals[key] = value
            continue
        for position, offsets in enumerate(key):
            one = thread.vector_of([thread.extract(value, position)])
            totals[offsets,] = combine(totals[offsets,], one) if (offsets,) in totals else one
    return totals


def chain_within_lane(tile: Registers, start: Registers, combine: Combine) -> dict[Elements, ir.Value]:
    """Combines each row into `start`, one element after another.

    LLVM makes one instruction of `max(max(so_far, a), b)`. On vectors it does not, and spends another on each
    element, to quieten a NaN.
    """
    thread, totals = tile.thread, dict[Elements, ir.Value]()
    for elements, values in tile.terms():
        for position, (row, _) in enumerate(elements):
            key = ((row,),)
            so_far = totals[key] if key in totals else thread.extract(start.take(key), 0)
            totals[key] = combine(so_far, thread.extract(values, position))
    return {key: thread.vector_of([total]) for key, total in totals.items()}
