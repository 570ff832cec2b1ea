"""Builds `@main` for a variant, out of tensors whose dimensions are named loops.

    query, key = frame.read("query"), frame.read("key")             # batch0, head, row or key, depth
    scores = builder.contract(("batch0", HEAD, ROW, KEY), query, key)

The names give each op its indexing maps: here `depth` is summed, as the result lacks it. Loops of size 1 are
left out. Each input is a flat buffer, read through strides that are known only at run time. So one program
serves every length, every transposition and every broadcast, and no input is copied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, linalg, tensor, util

from layout_passes.dialect.hardware import Hardware
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.names import MAP_STORE
from layout_passes.ir.tensors import (
    attention_op,
    generic,
    loop_index,
    natural_logarithms,
    score_index,
    tensor_type,
)
from layout_passes.pipelines.attention.small_floats import converts, from_byte
from layout_passes.pipelines.attention.variant import (
    COLUMN,
    DEPTH,
    FURTHEST,
    GROUP,
    HEAD,
    KEY,
    LINE,
    LONGEST,
    MERGES,
    PAGE,
    PART,
    ROW,
    Variant,
)
from layout_passes.planning.decode import MOST_PARTS

Loops = Sequence[str]
Body = Callable[..., ir.Value]
IndexOf = Callable[[str], Int]


class Indexed(NamedTuple):
    """A tensor, and the loop that runs along each of its dimensions."""

    value: ir.Value
    loops: tuple[str, ...]


class MainBuilder(Builder):
    """`@main` takes the buffers, the dynamic sizes and other numbers, each buffer's offset and strides, the
    results' steps, and the factors, of which the scale is the last.
    """

    def __init__(self, module: ir.Operation, variant: Variant, hardware: Hardware) -> None:
        at_end = ir.InsertionPoint(module.regions[0].blocks[0])
        untyped = ir.TypeAttr.get(ir.FunctionType.get([], []))
        self._function = util.FuncOp("main", untyped, sym_visibility="public", ip=at_end)
        self._entry = ir.Block.create_at_start(self._function.regions[0], [])
        super().__init__(ir.InsertionPoint(self._entry))
        self.variant = variant
        self._static_sizes = variant.sizes
        self.hardware = hardware
        # The loops of the op whose body is being built, and what gives the position along one.
        self._loops: tuple[str, ...] = ()
        self._position: Callable[[int], Int] = partial(loop_index, self)
        self._readings = {each.name: each for each in variant.inputs}

        self._buffers = {
            name: self._argument(tensor_type([None], self.type_of(name))) for name in self._readings
        }
        self.dynamic_sizes: dict[str, ir.Value] = {}
        for loop in (loop for loop, size in variant.sizes.items() if size is None):
            divisor = max(variant.mask.run, 1) if variant.mask and loop == KEY else 1
            divisor = variant.page or divisor if loop == KEY else divisor
            least, most = {MERGES: (0, 1), PART: (1, MOST_PARTS)}.get(loop, (divisor, LONGEST))
            self.dynamic_sizes[loop] = self._bounded_argument(divisor & -divisor, least, most)
        self.numbers = {name: Int(self, self._bounded_argument(1, 0, LONGEST)) for name in variant.numbers}
        self._offsets, self._strides = {}, {}
        for reading in variant.inputs:
            self._offsets[reading.name] = self._bounded_argument(reading.run, 0, LONGEST)
            for loop in variant.strided_loops(reading):
                most = FURTHEST if loop in (*variant.batch, HEAD, GROUP, PAGE) else LONGEST
                self._strides[reading.name, loop] = self._bounded_argument(reading.run, 0, most)
        self._steps = {
            (result, loop): Int(
                self, self._bounded_argument(1, 1, LONGEST if loop in (ROW, KEY) else FURTHEST)
            )
            for result, loops in enumerate(variant.strided_results)
            for loop in loops[:-1]
        }
        for result, loops in enumerate(variant.strided_results):
            self.dynamic_sizes[f"{LINE}{result}"] = math.prod(
                map(self.size, loops[:-1]), start=self.integer(1)
            ).value
        self.factors = {"v_scale": self._argument("f32")} if variant.scales_values else {}
        given_scale = self._argument("f32")
        self.scale = self.number(variant.depth**-0.5) if variant.default_scale else given_scale

    def _argument(self, type: str) -> ir.Value:
        return self._entry.add_argument(self.type(type), ir.Location.current)

    def _bounded_argument(self, divisor: int, least: int, most: int) -> ir.Value:
        given = self._argument("index")
        facts = self.attribute(
            f"[[#util.int.assumption<umin = {least}, umax = {most}, udiv = {divisor or 1}>]]"
        )
        return self.make(util.AssumeIntOp, [given.type], [given], facts).result

    def finish(self, results: Sequence[Indexed]) -> None:
        self.make(util.ReturnOp, [each.value for each in results])
        type = ir.FunctionType.get(list(self._entry.arguments.types), [each.value.type for each in results])
        self._function.function_type = ir.TypeAttr.get(type)

    def number(self, value: float) -> ir.Value:
        return self.constant(value, "f32")

    def equals(self, value: ir.Value, number: float) -> ir.Value:
        return self.value(arith.CmpFOp, arith.CmpFPredicate.OEQ, value, self.number(number))

    def widen(self, value: ir.Value) -> ir.Value:
        return value if value.type == self.type("f32") else self.value(arith.ExtFOp, self.type("f32"), value)

    def narrow(self, value: ir.Value, type: str | None = None) -> ir.Value:
        element = self.type(type or self.variant.type)
        return value if value.type == element else self.value(arith.TruncFOp, element, value)

    def index(self, loop: str) -> Int:
        """Within a body, the position along a loop."""
        if loop not in self._loops:
            return self.integer(0)
        return self.once(("index", loop), lambda: self._position(self._loops.index(loop)))

    def size(self, loop: str) -> Int:
        return self.integer(self._static_sizes[loop] or self.dynamic_sizes[loop])

    def _kept(self, loops: Loops) -> tuple[str, ...]:
        # The sums keep their loops, so that they stay contractions.
        return tuple(loop for loop in loops if self._static_sizes.get(loop) != 1 or loop in (DEPTH, COLUMN))

    def dispatch(self, body: Callable[[], list[Indexed]]) -> list[Indexed]:
        """What `body` builds, as one kernel. It goes into a draft first, as it decides the results' types."""
        draft = self.make(flow.DispatchRegionOp, [], [], [])
        with self.inside(draft.regions[0]):
            values = body()
            self.make(flow.ReturnOp, [each.value for each in values])
        loops = [loop for each in values for loop in each.loops]
        sizes = [self.dynamic_sizes[loop] for loop in loops if loop in self.dynamic_sizes]
        op = self.make(flow.DispatchRegionOp, [each.value.type for each in values], sizes, [])
        draft.regions[0].blocks[0].append_to(op.regions[0])
        draft.erase()
        return _results(op, values)

    def empty(self, loops: Loops, element: str) -> Indexed:
        loops = self._kept(loops)
        sizes = [self._static_sizes.get(loop) or self.dynamic_sizes[loop] for loop in loops]
        return Indexed(self.make(tensor.EmptyOp, sizes, self.type(element)).result, loops)

    def filled(self, loops: Loops, value: float) -> Indexed:
        empty = self.empty(loops, "f32")
        op = self.make(linalg.FillOp, [empty.value.type], [self.number(value)], [empty.value])
        linalg.fill_builtin_region(op)
        return Indexed(op.result, empty.loops)

    def _generic(self, inputs: Sequence[Indexed], start: Indexed, body: Body) -> Indexed:
        self._position = partial(loop_index, self)
        self._loops = loops = tuple(dict.fromkeys(loop for each in (start, *inputs) for loop in each.loops))
        init, *operands = ((each.value, list(map(loops.index, each.loops))) for each in (start, *inputs))
        return Indexed(generic(self, operands, init, len(loops), body).result, start.loops)

    def map(self, loops: Loops, element: str, inputs: Sequence[Indexed], body: Body) -> Indexed:
        return self._generic(inputs, self.empty(loops, element), lambda *values: body(*values[:-1]))

    def contract(self, loops: Loops, lhs: Indexed, rhs: Indexed) -> Indexed:
        """Sums `lhs * rhs`, in f32, over the loops that are not in `loops`."""

        def body(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
            return self.value(arith.AddFOp, total, self.value(arith.MulFOp, self.widen(a), self.widen(b)))

        return self._generic([lhs, rhs], self.filled(loops, 0), body)

    def attention(
        self, name: str, inputs: Sequence[Indexed], starts: Sequence[Indexed], region: Body
    ) -> list[Indexed]:
        """One of IREE's two attention ops. `inputs` are the query, key, value and any mask."""
        operands = [*inputs[:3], Indexed(self.scale, ()), *inputs[3:], *starts]
        loops = tuple(loop for loop in self._static_sizes if any(loop in each.loops for each in operands))
        self._loops, self._position = loops, partial(score_index, self)
        op = attention_op(self, [(x.value, list(map(loops.index, x.loops))) for x in operands], region, name)
        if len(starts) > 1:
            op.attributes["decomposition_config"] = natural_logarithms()
        return _results(op, starts)

    def scatter(
        self, value: Indexed, whole: Indexed, index_of: IndexOf, conditions: Callable[[], list[ir.Value]]
    ) -> Indexed:
        """`whole` with the elements of `value` that meet the conditions, each at its indices."""
        op = self.op(MAP_STORE, [whole.value.type], [value.value, whole.value], regions=1)
        with self.inside(op.regions[0], ["index"] * len(value.loops)) as position:
            self._loops, self._position = value.loops, lambda loop: Int(self, position[loop])
            place = [index_of(loop).value for loop in whole.loops]
            self.op("iree_linalg_ext.yield", (), [*place, self.all_of(conditions())])
        return Indexed(op.result, whole.loops)

    def strided(self, value: Indexed, result: int) -> Indexed:
        """`value` as one of the variant's `strided_results`: a matrix, whose lines lie as its steps say."""
        *loops, inner = self.variant.strided_results[result]

        def index_of(dimension: str) -> Int:
            if dimension == inner:
                return self.index(inner)
            return sum((self.index(loop) * self._steps[result, loop] for loop in loops), self.integer(0))

        whole = self.empty((f"{LINE}{result}", inner), self.variant.type)
        return self.scatter(value, whole, index_of, lambda: [self.constant(1, "i1")])

    def extract(self, source: Indexed, index_of: IndexOf) -> ir.Value:
        return self.value(tensor.ExtractOp, source.value, [index_of(loop).value for loop in source.loops])

    def type_of(self, name: str) -> str:
        """What an input is loaded as: bytes, for an fp8 that the GPU does not know."""
        element = self._readings[name].type
        return "i8" if element.startswith("f8") and not converts(self.hardware, element) else element

    def decoded(self, name: str, read: Indexed) -> Indexed:
        """Keys or values in the query's type, which holds every fp8."""
        element = self._readings[name].type

        def widened(value: ir.Value) -> ir.Value:
            if self.type_of(name) != element:
                value = from_byte(self, value, element)
            elif self.variant.type == "f16":
                value = self.value(arith.ExtFOp, self.type("f16"), value)
            return value if str(value.type) == self.variant.type else self.narrow(self.widen(value))

        return (
            read if element == self.variant.type else self.map(read.loops, self.variant.type, [read], widened)
        )

    def element(self, name: str, index_of: IndexOf) -> ir.Value:
        """Of an input."""
        reading, offset = self._readings[name], self._offsets[name]
        for loop in self.variant.strided_loops(reading):
            index = index_of(loop) // (reading.repeat if loop == HEAD else 1)
            step = self.value(arith.MulIOp, index.value, self._strides[name, loop])
            offset = self.value(arith.AddIOp, offset, step)
        if reading.run:
            offset = self.value(arith.AddIOp, offset, index_of(self.variant.loops_of(name)[-1]).value)
        return self.value(tensor.ExtractOp, self._buffers[name], [offset])


def _results(op: ir.Operation, like: Sequence[Indexed]) -> list[Indexed]:
    return [Indexed(result, each.loops) for result, each in zip(op.results, like, strict=True)]
