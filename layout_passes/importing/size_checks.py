"""Checks at run time what a conversion had to assume of dynamic sizes.

A check is a `cf.assert`, which disappears wherever folding the sizes proves it. At O1 and above IREE's global
optimisation strips assertions, so one that is left goes through that phase as a `util.status.check_ok`. It
cannot stay one, because IREE fails on a status that it folds to zero later on.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import cf, util
from iree.compiler.passmanager import PassManager

from layout_passes.base import FunctionPass
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Unsupported
from layout_passes.importing.torch_ops import Tensor, TorchBuilder
from layout_passes.ir.builder import Builder, Int
from layout_passes.ir.walking import defining_op, ops_named

_CHECK = "util.status.check_ok"
_SIZE_CHECK = "layout_passes.size_check"  # Tells our checks from the program's own.
_INVALID_ARGUMENT = 3  # IREE's status code.


def require(builder: Builder, condition: ir.Value, message: str) -> None:
    """Stops the program with `message` unless `condition` holds."""
    condition.context.get_dialect_descriptor("cf")
    builder.make(cf.AssertOp, condition, message).attributes[_SIZE_CHECK] = ir.UnitAttr.get()


def require_size(torch: TorchBuilder, tensor: Tensor, dim: int, size: int, message: str) -> None:
    """Raises Unsupported if the dimension is known to have another."""
    if tensor.shape[dim] is None:
        require(torch.builder, torch.extent(tensor, dim).compare("eq", size), f"attention: {message}")
    elif tensor.shape[dim] != size:
        raise Unsupported(f"{message} ({tensor.shape[dim]} and {size})")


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
    return op.name in ("cf.assert", _CHECK) and _SIZE_CHECK in op.attributes


@dataclass(frozen=True)
class KeepSizeChecks(FunctionPass):
    """Turn the checks of attention's dynamic sizes into ones that no optimisation level removes.

    Needs the marked `cf.assert`s of the import passes, before global optimisation.
    """

    name = "keep-size-checks"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        if _checks(function, "cf.assert"):
            PassManager.parse("any(resolve-shaped-type-result-dims,cse,canonicalize)").run(function)
        for assertion in _checks(function, "cf.assert"):
            with assertion.location:
                builder = Builder.before(assertion)
                codes = (builder.constant(code, "i32") for code in (0, _INVALID_ARGUMENT))
                status = builder.select(assertion.operands[0], *codes)
                check = builder.make(util.StatusCheckOkOp, status, message=assertion.attributes["msg"])
                check.attributes[_SIZE_CHECK] = ir.UnitAttr.get()
                _hoist(check)
            assertion.erase()
        yield from ()


@dataclass(frozen=True)
class RestoreSizeChecks(FunctionPass):
    """Turn the checks of keep-size-checks back into assertions, once IREE has stripped the others.

    Needs the marked `util.status.check_ok`s of keep-size-checks, after global optimisation.
    """

    name = "restore-size-checks"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        for check in _checks(function, _CHECK):
            with check.location:
                builder = Builder.before(check)
                is_ok = Int(builder, check.operands[0]).compare("eq", 0)
                require(builder, is_ok, check.attributes["message"].value)
            check.erase()
        yield from ()


def _checks(function: ir.Operation, name: str) -> list[ir.Operation]:
    return list(filter(is_size_check, ops_named(function, name)))


def _hoist(op: ir.Operation) -> None:
    """Moves an op up, with the arithmetic that it needs. IREE ends a command buffer at each check."""
    latest = None
    for producer in map(defining_op, op.operands):
        if producer is None or producer.block != op.block:
            continue
        if producer.name.startswith(("arith.", "affine.", "tensor.dim")):
            _hoist(producer)
        if latest is None or latest.is_before_in_block(producer):
            latest = producer
    if latest is not None:
        op.move_after(latest)
    elif (first := op.block.operations[0].operation) != op:
        op.move_before(first)
