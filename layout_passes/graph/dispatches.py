"""Opens an attention dispatch that IREE has formed, so that it can use the program's values again."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import flow
from iree.compiler.passmanager import PassManager

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.target import device_targets, target_of
from layout_passes.formula.emit import emit
from layout_passes.formula.expr import Expr
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import (
    ATTENTIONS,
    DISPATCH_LOAD,
    DISPATCH_STORE,
    DISPATCHES,
    ORDINAL,
    TIE_SHAPE,
    WORKGROUPS,
)
from layout_passes.ir.rewriting import clone_ops, replace_op
from layout_passes.ir.tensors import elementwise, loop_index, same_slice, tensor_type
from layout_passes.ir.walking import body_of, children, ops_named, producers_in, segments, shape, terminator

USER_CONFIG = ("compilation_info", "lowering_config", "translation_info")
_CLOSE = (
    "iree-dispatch-creation-convert-dispatch-regions-to-workgroups,iree-dispatch-creation-convert-tensor-to-flow,"
    "cse,iree-flow-canonicalize,iree-dispatch-creation-materialize-default-workgroup-count-region"
)


def has_user_config(op: ir.Operation) -> bool:
    """Whether an op, or one of attention's two contractions, carries a config."""
    entries = op.attributes.get("decomposition_config", ()) if op.name in ATTENTIONS else ()
    holders = [op.attributes, *(entry.attr for entry in entries if isinstance(entry.attr, ir.DictAttr))]
    return any(name in holder for holder in holders for name in USER_CONFIG)


def hardware_of(function: ir.Operation) -> Hardware | None:
    """The GPU that a host function's program is for. None unless the planner knows every target it names."""
    module = function.parent
    globals = (
        [op for op in children(body_of(module)) if op.name == "util.global"] if module is not None else []
    )
    devices = [
        op.attributes["initial_value"]
        for op in globals
        if "initial_value" in op.attributes and str(op.attributes["type"]) == "!hal.device"
    ]
    found = [target for device in devices for target in device_targets(device)] or [target_of(function)]
    known = [target for target in found if isinstance(target, Hardware)]
    return known[0] if known and len(known) == len(found) else None


def stored_results(dispatch: ir.Operation) -> list[ir.Value] | None:
    """What a dispatch stores, result by result. None if it writes in place, or in part."""
    tied = dispatch.attributes.get("tied_operands", ())
    stores = ops_named(dispatch, DISPATCH_STORE)
    outputs = list(body_of(dispatch).arguments)[len(segments(dispatch)[1]) :]
    whole = {
        op.operands[1]: op.operands[0]
        for op in stores
        if op.block == body_of(dispatch) and not any(op.attributes["static_offsets"])
    }
    if any(index.value >= 0 for index in tied) or len(stores) != len(outputs) or set(whole) != set(outputs):
        return None
    values = [whole[output] for output in outputs]
    return values if [v.type for v in values] == [r.type for r in dispatch.results] else None


def attention_dispatches(function: ir.Operation) -> list[tuple[ir.Operation, ir.Operation]]:
    """Each dispatch that can be opened and has one attention op without a config, with that op."""
    found = []
    for dispatch in ops_named(function, WORKGROUPS):
        ops = children(body_of(dispatch))
        attention = [op for op in ops if op.name in ATTENTIONS]
        if len(attention) == 1 and not any(map(has_user_config, ops)) and stored_results(dispatch):
            found.append((dispatch, attention[0]))
    return found


def new_region(before: ir.Operation, types: Sequence[ir.Type], dims: Sequence[ir.Value]) -> ir.Operation:
    """An empty region that runs on the device that `before` does."""
    region = Builder.before(before).make(flow.DispatchRegionOp, types, dims, [])
    if before.name in DISPATCHES and "stream.affinity" in before.attributes:
        region.attributes["stream.affinity"] = before.attributes["stream.affinity"]
    return region


def region_before(dispatch: ir.Operation, results: Sequence[tuple[Sequence[Expr], str]]) -> ir.Operation:
    """`new_region`, where each result comes as its sizes and element type."""
    builder = Builder.before(dispatch)
    types = [
        builder.type(tensor_type([size.number for size in sizes], element)) for sizes, element in results
    ]
    dynamic = [size for sizes, _ in results for size in sizes if size.number is None]
    return new_region(dispatch, types, [emit(builder, size) for size in dynamic])


def declaration_of(load: ir.Operation) -> ir.Operation:
    """The `util.global` that an op loads."""
    module = load.parent
    while module.name != "builtin.module":
        module = module.parent
    return ir.SymbolTable(module)[load.attributes["global"].value].operation


def open_region(dispatch: ir.Operation) -> ir.Operation:
    """Replaces a dispatch with a `flow.dispatch.region` that holds the same ops."""
    _, arguments, _, result_dims = segments(dispatch)
    builder, block, results = Builder.before(dispatch), body_of(dispatch), stored_results(dispatch)
    region = new_region(dispatch, [result.type for result in dispatch.results], result_dims)
    outside = dict(zip(block.arguments, arguments, strict=False))
    with builder.inside(region.regions[0]):
        end = builder.make(flow.ReturnOp, results or [])
    for argument, value in outside.items():
        if argument.type == value.type:
            argument.replace_all_uses_with(value)
    for op in children(block)[:-1]:
        if op.name == DISPATCH_LOAD:
            cut = same_slice(Builder.before(end), op, outside[op.operands[0]], op.result.type)
            op.result.replace_all_uses_with(cut)
        elif op.name in (ORDINAL, TIE_SHAPE):
            op.result.replace_all_uses_with(op.operands[0])
        elif op.name != DISPATCH_STORE:
            op.move_before(end)
    replace_op(dispatch, region.results)
    return region


def separate_results(region: ir.Operation) -> None:
    """Replaces a region with one for each result. What several results need is computed in each."""
    if len(region.results) == 1:
        return
    block, dims = body_of(region), iter(segments(region)[0])
    for result, value in zip(region.results, terminator(block).operands, strict=True):
        builder = Builder.before(region)
        alone = new_region(region, [result.type], [next(dims) for size in shape(result) if size is None])
        with builder.inside(alone.regions[0]):
            copies = clone_ops(producers_in(block, [value]), builder.point, {})
            builder.make(flow.ReturnOp, [copies.get(value, value)])
        result.replace_all_uses_with(alone.result)
    region.erase()


def close_regions(function: ir.Operation) -> None:
    """Turns the regions in a function back into dispatches, as IREE's own flow does."""
    PassManager.parse(f"any({_CLOSE})").run(function)


def sizes_along(builder: Builder, dims: Sequence[Expr]) -> list[ir.Value | int]:
    return [emit(builder, each.size) if each.size.number is None else each.size.number for each in dims]


def tabulate(builder: Builder, formula: Expr, dims: Sequence[Expr]) -> ir.Value:
    """The tensor whose element at `dims` is `formula`."""

    def index(node: Expr) -> ir.Value | None:
        return loop_index(builder, dims.index(node)).value if node.op == "dim" else None

    sizes = sizes_along(builder, dims)
    return elementwise(builder, (), sizes, formula.type, lambda: emit(builder, formula, index)).result
