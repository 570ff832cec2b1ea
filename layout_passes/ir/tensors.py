"""Building the ops on tensors and buffers that take maps, regions or mixed sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor, util

from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.names import ATTENTION, SCORE_INDEX
from layout_passes.ir.walking import segments


def tensor_type(shape: Sequence[int | None], element: str) -> str:
    return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in shape)}{element}>"


def loop_maps(loops: int, operands: Iterable[Iterable[int]]) -> ir.ArrayAttr:
    """The `indexing_maps` of an op with that many loops, from the loops that index each operand."""
    maps = (ir.AffineMap.get(loops, 0, list(map(ir.AffineDimExpr.get, used))) for used in operands)
    return ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps)))


def generic(
    builder: Builder,
    inputs: Sequence[tuple[ir.Value, Sequence[int]]],
    init: tuple[ir.Value, Sequence[int]],
    loops: int,
    body: Callable[..., ir.Value],
) -> ir.Operation:
    """A `linalg.generic`. Each operand comes with its loops; those that `init` lacks are reduced."""
    values, used = zip(*inputs, init, strict=True)
    kinds = [linalg.IteratorType["parallel" if loop in init[1] else "reduction"] for loop in range(loops)]
    op = builder.make(
        linalg.GenericOp, [init[0].type], values[:-1], values[-1:], loop_maps(loops, used), kinds
    )
    types = [getattr(value.type, "element_type", value.type) for value in values]
    with builder.inside(op.regions[0], types) as arguments:
        builder.make(linalg.YieldOp, [body(*arguments)])
    return op


def attention_op(
    builder: Builder,
    operands: Sequence[tuple[ir.Value, Sequence[int]]],
    region: Callable[[ir.Value], ir.Value],
    name: str = ATTENTION,
) -> ir.Operation:
    """Query, key, value, scale, perhaps a mask, and the init of each result, each with its loops."""
    values, used = zip(*operands, strict=True)
    maps = loop_maps(len({loop for each in used for loop in each}), used)
    inits = values[-1:] if name == ATTENTION else values[-3:]
    op = builder.op(name, [each.type for each in inits], values, {"indexing_maps": maps}, regions=1)
    with builder.inside(op.regions[0], ["f32"]) as (score,):
        builder.op("iree_linalg_ext.yield", (), [region(score)])
    return op


def natural_logarithms() -> ir.Attribute:
    """The `decomposition_config` with which an `online_attention`'s maximum is not in units of log2."""
    return ir.DictAttr.get({"use_exp2": ir.BoolAttr.get(False)})


def score_index(builder: Builder, loop: int) -> Int:
    """`loop_index`, in the score region of an attention."""
    dim = ir.IntegerAttr.get(builder.type("i64"), loop)
    return Int(builder, builder.op(SCORE_INDEX, ["index"], (), {"dim": dim}).result)


def empty_tensor(builder: Builder, sizes: Sequence[ir.Value | int], element: str) -> ir.Value:
    return builder.value(tensor.EmptyOp, list(sizes), builder.type(element))


def elementwise(
    builder: Builder,
    inputs: Sequence[tuple[ir.Value, Sequence[int]]],
    shape: Sequence[ir.Value | int],
    element: str,
    body: Callable[..., ir.Value],
) -> ir.Operation:
    init = empty_tensor(builder, shape, element), range(len(shape))
    return generic(builder, inputs, init, len(shape), lambda *arguments: body(*arguments[:-1]))


def filled(builder: Builder, shape: Sequence[int], element: str, number: float) -> ir.Value:
    return elementwise(builder, (), shape, element, lambda: builder.constant(number, element)).result


def loop_index(builder: Builder, loop: int) -> Int:
    return Int(builder, builder.make(linalg.IndexOp, loop).result)


def opaque(builder: Builder, value: ir.Value) -> ir.Value:
    """The same value, with what computes it hidden from IREE's folding and fusion."""
    return builder.make(util.OptimizationBarrierOp, [value.type], [value]).result


def same_slice(builder: Builder, access: ir.Operation, source: ir.Value, result: ir.Type) -> ir.Value:
    """The part of `source` at the offsets, sizes and strides that `access` has."""
    static = (access.attributes[f"static_{name}"] for name in ("offsets", "sizes", "strides"))
    return builder.make(tensor.ExtractSliceOp, result, source, *segments(access)[-3:], *static).result


def size_of(builder: Builder, value: ir.Value, axis: int) -> ir.Value:
    return builder.value(tensor.DimOp, value, builder.constant(axis, "index"))


def dynamic_sizes(builder: Builder, value: ir.Value) -> list[ir.Value]:
    return [
        size_of(builder, value, axis) for axis in range(value.type.rank) if value.type.is_dynamic_dim(axis)
    ]
