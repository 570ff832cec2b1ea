"""The ops that a planned kernel's tiles are written in, and the marks that passes leave on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.builder import Builder, Int, defining_op, segments
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.hardware import HARDWARE, Hardware, bits_of
from layout_passes.dialect.launch import PLANNED, Launch
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.target import Target

LOAD, STORE = "iree_codegen.load_from_buffer", "iree_codegen.store_to_buffer"
WORKGROUP_MEMORY = "#gpu.address_space<workgroup>"
_PREFIX = "layout_passes."


def mark(op: ir.Operation, **marks: Any) -> None:
    """Leaves ints, strings, and lists or dicts of them on an op, as discardable attributes."""
    for name, value in marks.items():
        op.attributes[_PREFIX + name] = _to_attr(value)


def marked(op: ir.Operation | None, name: str, default: Any = None) -> Any:
    if op is None or _PREFIX + name not in op.attributes:
        return default
    return _from_attr(op.attributes[_PREFIX + name])


def _to_attr(value: Any) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, dict):
        return ir.DictAttr.get({key: _to_attr(item) for key, item in value.items()})
    return (
        ir.StringAttr.get(value) if isinstance(value, str) else ir.ArrayAttr.get(list(map(_to_attr, value)))
    )


def _from_attr(attr: ir.Attribute) -> Any:
    if isinstance(attr, ir.DictAttr):
        return {entry.name: _from_attr(entry.attr) for entry in attr}
    return tuple(map(_from_attr, attr)) if isinstance(attr, ir.ArrayAttr) else attr.value


@dataclass(frozen=True)
class PlannedKernel:
    """A function that the planner tiled."""

    function: ir.Operation
    hardware: Hardware
    subgroups: int

    def choice(self, name: str, default: Any) -> Any:
        """A field of the plan that no config expresses."""
        return marked(self.function, "plan", {}).get(name, default)

    def ops(self, name: str) -> list[ir.Operation]:
        return [op for op in walk(self.function) if op.name == name]

    def with_role(self, role: str) -> list[ir.Operation]:
        return [op for op in walk(self.function) if marked(op, "role") == role]


@dataclass(frozen=True)
class PlannedPass(FunctionPass):
    """A pass on planned kernels. It leaves every other function alone."""

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        if PLANNED not in function.attributes:
            return
        target, launch = Target.of(function), Launch.of(function)
        if target is None or target.arch not in HARDWARE or launch is None or not launch.subgroup_count:
            yield Diagnostic.at(
                function.location,
                f"{self.name} needs a planned kernel to have a workgroup_size, a subgroup_size and one "
                "of the "
                f"targets {', '.join(HARDWARE)}; tile it with plan-kernels",
            )
            return
        self.rewrite(PlannedKernel(function, HARDWARE[target.arch], launch.subgroup_count))

    def rewrite(self, kernel: PlannedKernel) -> None:
        raise NotImplementedError


def tensor_type(shape: Sequence[int | None], element: str) -> str:
    return f"tensor<{_dimensions(shape)}{element}>"


def _dimensions(shape: Sequence[int | None]) -> str:
    return "".join(f"{'?' if size is None else size}x" for size in shape)


def element_type(value: ir.Value) -> str:
    return str(value.type.element_type)


def element_bytes(value: ir.Value) -> int:
    return bits_of(element_type(value)) // 8


def anchored_layout(value: ir.Value) -> NestedLayout:
    return NestedLayout.from_attr(value.owner.attributes["layout"])


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def body_of(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def children(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def generic(
    builder: Builder,
    inputs: Sequence[tuple[ir.Value, Sequence[int]]],
    init: tuple[ir.Value, Sequence[int]],
    loops: int,
    body: Callable[..., ir.Value],
) -> ir.Operation:
    """A `linalg.generic`. Each operand comes with its loops; those that `init` lacks are reduced."""
    operands, names = [*inputs, init], ", ".join(f"d{i}" for i in range(loops))
    maps = (f"affine_map<({names}) -> ({', '.join(f'd{i}' for i in used)})>" for _, used in operands)
    kinds = (f"#linalg.iterator_type<{'parallel' if i in init[1] else 'reduction'}>" for i in range(loops))
    attributes = {"indexing_maps": f"[{', '.join(maps)}]", "iterator_types": f"[{', '.join(kinds)}]"}
    groups = [[value for value, _ in inputs], [init[0]]]
    op = builder.grouped("linalg.generic", [init[0].type], groups, attributes, regions=1)
    types = [getattr(value.type, "element_type", value.type) for value, _ in operands]
    with builder.inside(op.regions[0], types) as arguments:
        builder.op("linalg.yield", (), [body(*arguments)])
    return op


def elementwise(
    builder: Builder,
    inputs: Sequence[tuple[ir.Value, Sequence[int]]],
    shape: Sequence[int],
    element: str,
    body: Callable[..., ir.Value],
) -> ir.Operation:
    init = builder.pure("tensor.empty", tensor_type(shape, element)), range(len(shape))
    return generic(builder, inputs, init, len(shape), lambda *arguments: body(*arguments[:-1]))


def filled(builder: Builder, shape: Sequence[int], element: str, number: float) -> ir.Value:
    return elementwise(builder, (), shape, element, lambda: builder.constant(number, element)).result


def loop_index(builder: Builder, loop: int) -> Int:
    return Int(builder, builder.op("linalg.index", ["index"], (), {"dim": f"{loop} : i64"}).result)


def _mixed(name: str, entries: Sequence[Int | int]) -> tuple[list[ir.Value], dict[str, ir.Attribute]]:
    marker = ir.ShapedType.get_dynamic_size()
    static = ir.DenseI64ArrayAttr.get([entry if isinstance(entry, int) else marker for entry in entries])
    return [entry.value for entry in entries if isinstance(entry, Int)], {f"static_{name}": static}


def sliced(
    builder: Builder,
    name: str,
    result: str,
    source: ir.Value,
    offsets: Sequence[Int | int],
    sizes: Sequence[Int | int],
    strides: Sequence[Int | int],
) -> ir.Operation:
    """An op with offsets, sizes and strides, each entry static or not."""
    parts = [_mixed("offsets", offsets), _mixed("sizes", sizes), _mixed("strides", strides)]
    attributes = {key: attr for _, static in parts for key, attr in static.items()}
    return builder.grouped(name, [result], [[source], *(values for values, _ in parts)], attributes)


def mixed_entries(op: ir.Operation, name: str) -> list[ir.Value | int]:
    """The `offsets`, `sizes` or `strides` of an op that ends in all three."""
    marker, values = (
        ir.ShapedType.get_dynamic_size(),
        iter(segments(op)[("offsets", "sizes", "strides").index(name) - 3]),
    )
    return [next(values) if entry == marker else entry for entry in op.attributes[f"static_{name}"]]


def static_or_none(entries: Sequence[Int | int]) -> list[int | None]:
    return [entry if isinstance(entry, int) else None for entry in entries]


def strided_view(
    builder: Builder, buffer: ir.Value, offset: Int, sizes: Sequence[Int | int], strides: Sequence[Int | int]
) -> ir.Operation:
    steps = ", ".join("?" if stride is None else str(stride) for stride in static_or_none(strides))
    shaped = _dimensions(static_or_none(sizes)) + element_type(buffer)
    result = f"memref<{shaped}, strided<[{steps}], offset: ?>, {buffer.type.memory_space}>"
    return sliced(builder, "memref.reinterpret_cast", result, buffer, [offset], sizes, strides)


def load_padded(
    builder: Builder, view: ir.Value, sizes: Sequence[Int | int], shape: Sequence[int]
) -> ir.Value:
    """The tile behind a view, filled up to `shape` with zeros."""
    element = element_type(view)
    loaded = builder.op(LOAD, [tensor_type(static_or_none(sizes), element)], [view]).result
    if list(sizes) == list(shape):
        return loaded
    high, static = _mixed("high", [whole - size for whole, size in zip(shape, sizes, strict=True)])
    attributes = {**static, **_mixed("low", [0] * len(shape))[1]}
    pad = builder.grouped("tensor.pad", [tensor_type(shape, element)], [[loaded], [], high], attributes, 1)
    with builder.inside(pad.regions[0], ["index"] * len(shape)):
        builder.op("tensor.yield", (), [builder.constant(0, element)])
    return pad.result


@dataclass(frozen=True)
class GlobalView:
    """A tile of a binding. `run` aligned elements are adjacent along `minor`.

    The strides of the dimensions in `backward` may be negative.
    """

    buffer: ir.Value
    offset: ir.Value
    sizes: tuple[ir.Value | int, ...]
    strides: tuple[ir.Value | int, ...]
    minor: int
    run: int
    backward: tuple[int, ...]

    @classmethod
    def of(cls, op: ir.Operation) -> GlobalView:
        (buffer,), (offset,), *_ = segments(op)
        sizes, strides = (tuple(mixed_entries(op, name)) for name in ("sizes", "strides"))
        minor, run = marked(op, "minor", len(sizes) - 1), marked(op, "run", 1)
        return cls(buffer, offset, sizes, strides, minor, run, marked(op, "backward", ()))

    @classmethod
    def copied_by(cls, value: ir.Value) -> GlobalView | None:
        """The view that `value` is an unchanged, perhaps padded, copy of."""
        op = defining_op(value)
        if op is not None and op.name == "tensor.pad":
            op = defining_op(op.operands[0])
        view = defining_op(op.operands[0]) if op is not None and op.name == LOAD else None
        return cls.of(view) if view is not None and view.name == "memref.reinterpret_cast" else None


def inputs_of(op: ir.Operation) -> list[ir.Value]:
    """The operands of `op` and of every op inside it."""
    return [operand for nested in walk(op) for operand in nested.operands]


def dynamic_sizes(builder: Builder, tensor: ir.Value) -> list[ir.Value]:
    axes = (axis for axis in range(tensor.type.rank) if tensor.type.is_dynamic_dim(axis))
    return [builder.pure("tensor.dim", "index", tensor, builder.constant(axis, "index")) for axis in axes]


def producers_in(block: ir.Block, values: Sequence[ir.Value]) -> list[ir.Operation]:
    """The ops of `block` that `values` are computed by, in order."""
    needed, pending = set(), list(values)
    while pending:
        op = defining_op(pending.pop())
        if op is not None and op not in needed and op.block == block:
            needed.add(op)
            pending += inputs_of(op)
    return [op for op in children(block) if op in needed]


def clone_ops(
    ops: Sequence[ir.Operation], point: ir.InsertionPoint, replacements: Mapping[ir.Value, ir.Value]
) -> dict[ir.Value, ir.Value]:
    """Copies `ops` with some inputs replaced. Returns the replacements, and the copy of each result."""
    mapping = dict(replacements)
    for op in ops:
        copy = op.clone(point).operation
        for nested in walk(copy):
            for position, operand in enumerate(nested.operands):
                if operand in mapping:
                    nested.operands[position] = mapping[operand]
        mapping.update(zip(op.results, copy.results, strict=True))
    return mapping


def at_step(loop: ir.Operation, value: ir.Value, step: Int) -> ir.Value:
    """What `value`, which depends on the loop's counter alone, is at another step."""
    block = body_of(loop)
    copies = clone_ops(producers_in(block, [value]), step.builder.point, {block.arguments[0]: step.value})
    return copies.get(value, value)


def erase_unused(ops: Sequence[ir.Operation]) -> None:
    for op in reversed(ops):
        if not any(True for result in op.results for _ in result.uses):
            op.erase()
