"""Checks at run time what a conversion had to assume of dynamic sizes.

A check starts as a `cf.assert`, which disappears wherever folding the sizes proves it. One that is left must
not stay an assertion, because --iree-opt-level=O1 and above strip those.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from layout_passes.base import FunctionPass, walk
from layout_passes.builder import Builder, defining_op
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Unsupported
from layout_passes.graph.torch_ops import Tensor, TorchBuilder
from layout_passes.tiling.tile_ops import mark, marked

__all__ = ["KeepSizeChecks", "is_size_check", "require", "require_same_size"]

_INVALID_ARGUMENT = 3  # IREE's status code.


def require(builder: Builder, condition: ir.Value, message: str) -> None:
    """Stops the program with `message` unless `condition` holds."""
    condition.context.get_dialect_descriptor("cf")
    mark(builder.op("cf.assert", (), [condition], {"msg": ir.StringAttr.get(message)}), size_check=True)


def require_same_size(
    torch: TorchBuilder, first: tuple[Tensor, int], second: tuple[Tensor, int], message: str
) -> None:
    """Each is a tensor and one of its dimensions. Raises Unsupported if they are known to differ."""
    sizes = [tensor.shape[dim] for tensor, dim in (first, second)]
    if None not in sizes and sizes[0] != sizes[1]:
        raise Unsupported(f"{message} ({sizes[0]} and {sizes[1]})")
    if None in sizes and first != second:
        same = torch.extent(*first).compare("eq", torch.extent(*second))
        require(torch.builder, same, f"attention: {message}; a dynamic size is never broadcast")


def is_size_check(op: ir.Operation) -> bool:
    return bool(op.name == "cf.assert" and marked(op, "size_check"))


@dataclass(frozen=True)
class KeepSizeChecks(FunctionPass):
    """Turn the checks of attention's dynamic sizes into ones that no optimisation level removes."""

    name = "keep-size-checks"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        if any(map(is_size_check, walk(function))):
            PassManager.parse("any(resolve-shaped-type-result-dims,cse,canonicalize)").run(function)
        for assertion in filter(is_size_check, walk(function)):
            with assertion.location:
                builder = Builder.before(assertion)
                codes = (builder.constant(code, "i32") for code in (0, _INVALID_ARGUMENT))
                status = builder.select(assertion.operands[0], *codes)
                # IREE fails on a check whose status it folds to zero later on.
                status = builder.op("util.optimization_barrier", ["i32"], [status]).result
                message = {"message": assertion.attributes["msg"]}
                _hoist(builder.op("util.status.check_ok", (), [status], message))
            assertion.erase()
        yield from ()


def _hoist(op: ir.Operation) -> None:
    """Moves an op up, with the arithmetic that it needs. IREE ends a command buffer at each check."""
    latest = None
    for producer in map(defining_op, op.operands):
        if producer is None or producer.block != op.block:
            continue
        if producer.name.startswith(("arith.", "affine.", "tensor.dim", "util.optimization_barrier")):
            _hoist(producer)
        if latest is None or latest.is_before_in_block(producer):
            latest = producer
    if latest is not None:
        op.move_after(latest)
    elif (first := op.block.operations[0].operation) != op:
        op.move_before(first)
