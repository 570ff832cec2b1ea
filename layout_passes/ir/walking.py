"""Reading IR: what defines and uses a value, what an op holds, and a value's shape and type."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.ir.dag import reachable

_T = TypeVar("_T")


def defining_op(value: ir.Value) -> ir.Operation | None:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def defined_by(value: ir.Value, *names: str) -> ir.Operation | None:
    """The op that defines `value`, if it has one of these names."""
    op = defining_op(value)
    return op if op is not None and op.name in names else None


def constant_attribute(value: ir.Value) -> ir.Attribute | None:
    op = defined_by(value, "arith.constant")
    return op.attributes["value"] if op else None


def is_splat(attribute: ir.Attribute | None) -> bool:
    return isinstance(attribute, ir.DenseElementsAttr) and bool(attribute.is_splat)


def is_resource(attribute: ir.Attribute | None) -> bool:
    """The bindings return a `dense_resource` as a plain attribute, so only a cast tells."""
    try:
        return attribute is not None and ir.DenseResourceElementsAttr(attribute) is not None
    except ValueError:
        return False


def ops_named(root: ir.Operation | ir.OpView | ir.Module, *names: str) -> list[ir.Operation]:
    return [op for op in walk(root) if op.name in names]


def symbol_name(op: ir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def attributes_of(op: ir.Operation) -> dict[str, ir.Attribute]:
    return {name: op.attributes[name] for name in op.attributes}


def reassociation(reshape: ir.Operation) -> list[list[int]]:
    """For each axis of the tensor with fewer, the axes of the other that it stands for."""
    return [[axis.value for axis in group] for group in reshape.attributes["reassociation"]]


def segments(op: ir.Operation, operands: Iterable[Any] | None = None) -> list[list[Any]]:
    """The operands of an op with `operandSegmentSizes`, or what stands for each, group by group."""
    remaining = iter(op.operands if operands is None else operands)
    return [[next(remaining) for _ in range(size)] for size in op.attributes["operandSegmentSizes"]]


def first_init(op: ir.Operation) -> int:
    """Where the operands begin that an op's results start from: the `outs` of linalg, or `iter_args`."""
    return len(op.operands) - len(op.results)


def init_of(result: ir.Value) -> ir.Value:
    op = result.owner.operation
    return op.operands[first_init(op) + result.result_number]


def users(*values: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for value in values for use in value.uses]


def body_of(op: ir.Operation, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def children(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[-1].operation


def mixed(static: Iterable[int], dynamic: Iterable[_T]) -> list[_T | int]:
    """A shape or the like, with the next of `dynamic` in the place of each `?`."""
    marker, remaining = ir.ShapedType.get_dynamic_size(), iter(dynamic)
    return [next(remaining) if entry == marker else entry for entry in static]


def mixed_entries(op: ir.Operation, name: str) -> list[ir.Value | int]:
    """The `offsets`, `sizes` or `strides` of an op that ends in all three."""
    position = ("offsets", "sizes", "strides").index(name) - 3
    return mixed(op.attributes[f"static_{name}"], segments(op)[position])


def tensor_of_binding(binding: ir.Value) -> ir.Type:
    """The type inside a `!iree_tensor_ext.dispatch.tensor`. It has no binding, so this alone parses it."""
    return ir.Type.parse(str(binding.type).partition(":")[2][:-1])


def whole_sizes(access: ir.Operation) -> list[ir.Value | int]:
    """The sizes of the binding that a dispatch's load or store takes a slice of."""
    *_, (binding,), dynamic = segments(access)[:-3]
    return mixed(tensor_of_binding(binding).shape, dynamic)


def inputs_of(op: ir.Operation) -> list[ir.Value]:
    """The operands of `op` and of every op inside it."""
    return [operand for nested in walk(op) for operand in nested.operands]


def sources_of(values: Iterable[ir.Value]) -> Iterator[ir.Value]:
    """They and all that they are computed from, in any block."""
    return reachable(list(values), lambda each: inputs_of(op) if (op := defining_op(each)) else [])


def producers_in(block: ir.Block, values: Sequence[ir.Value]) -> list[ir.Operation]:
    """The ops of `block` that `values` are computed by, in order."""
    needed, pending = set(), list(values)
    while pending:
        op = defining_op(pending.pop())
        if op is not None and op not in needed and op.block == block:
            needed.add(op)
            pending += inputs_of(op)
    return [op for op in children(block) if op in needed]


def shape(value: ir.Value) -> tuple[int | None, ...]:
    """None stands for a dynamic size. A scalar has the empty shape."""
    return tuple(None if size < 0 else size for size in value.type.shape) if is_shaped(value) else ()


def element_type(value: ir.Value) -> str:
    """Its name, such as `f16`, which is how plans and formulas hold a type."""
    return str(_scalar_type(value))


def _scalar_type(value: ir.Value) -> ir.Type:
    return value.type.element_type if is_shaped(value) else value.type


def element_bits(value: ir.Value) -> int:
    element = _scalar_type(value)
    if isinstance(element, ir.ComplexType):
        return 2 * int(element.element_type.width)
    return int(getattr(element, "width", 64))


def is_shaped(value: ir.Value) -> bool:
    return isinstance(value.type, ir.ShapedType) and value.type.has_rank


def element_bytes(value: ir.Value) -> int:
    return element_bits(value) // 8
