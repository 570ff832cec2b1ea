"""Keeps IREE from overwriting an argument that is still needed.

A result that is stored in an argument, as by PyTorch's `x.copy_(y)`, becomes a `hal.tensor.alias`. IREE sees
no link between that and the tensor that it imported from the same argument. So the kernel that computes `y`
may write while it, or another, still reads `x`. And an argument that is returned as it is has no further use
that IREE can see, so a matmul may sum into it in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.graph.new_dispatch import NewDispatch, give_workloads
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import FLOW_RENAMINGS, FLOW_VIEWS, WORKGROUPS
from layout_passes.ir.walking import children, defined_by, is_shaped, ops_named, segments, shape, users

__all__ = ["KeepArguments"]

_IMPORT, _ALIAS, _BARRIER = "hal.tensor.import", "hal.tensor.alias", "util.optimization_barrier"
_UPDATE = "flow.tensor.update"


@dataclass(frozen=True)
class KeepArguments(FunctionPass):
    """Store a result in an argument only once that has been read, and keep one that is returned unchanged.

    Needs formed dispatches.
    """

    name = "keep-arguments"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        imports = ops_named(function, _IMPORT)
        if any([_save_if_given_out(each) for each in imports]):
            give_workloads(function)
        for op in imports:
            for user in users(op.operands[0]):
                with user.location:
                    if user.name == _ALIAS:
                        _copy_after_reads(user, op.result)
                    elif user.name == "util.return" and user.block == op.block:
                        _use_until(user, op.result)
        yield from ()


def _save_if_given_out(imported: ir.Operation) -> bool:
    """The old value of an overwritten argument may be a result, or be stored in another argument.

    It is then copied first, by a kernel, as IREE takes a clone out again.
    """
    argument, buffer = imported.result, imported.operands[0]
    aliases = [op for op in users(buffer) if op.name == _ALIAS]

    def gives_out(op: ir.Operation) -> bool:
        ends = _readers(op.result) if op.name in FLOW_VIEWS else [op]
        return any(end.name.startswith("hal.tensor.") and end not in aliases for end in ends)

    uses = [(use.owner.operation, use.operand_number) for use in argument.uses]
    if not aliases or not (uses := [(op, place) for op, place in uses if gives_out(op)]):
        return False
    ops = children(imported.block)
    dims = [each for each in imported.operands if str(each.type) == "index"]
    dims = dims[len(dims) - shape(argument).count(None) :]
    with imported.location:
        new = NewDispatch(ops[ops.index(imported) + 1])
        copy = new.finish([(new.load(argument, dims), dims)], is_merged=False).result
    for op, place in uses:
        op.operands[place] = copy
    return True


def _copy_after_reads(alias: ir.Operation, argument: ir.Value) -> None:
    """The host waits at each barrier for its operand, and no kernel writes through one."""
    stored = alias.operands[0]
    if defined_by(stored, _BARRIER) or _is_updated_in_place(stored, argument):
        return
    readers, ops = set(_readers(argument)), children(alias.block)
    earlier = (op for op in ops[: ops.index(alias)] if not readers.isdisjoint(walk(op)))
    if read := [result for op in earlier for result in op.results if is_shaped(result)]:
        for each in (each for each in read if each != stored):
            _barrier(alias, each)
        alias.operands[0] = _barrier(alias, stored)


def _use_until(end: ir.Operation, argument: ir.Value) -> None:
    readers = list(_readers(argument))
    if all(op.name != _BARRIER for op in readers) and any(
        _is_updated_in_place(result, argument) for op in readers for result in op.results
    ):
        _barrier(end, argument)


def _barrier(before: ir.Operation, value: ir.Value) -> ir.Value:
    return ir.Operation.create(_BARRIER, [value.type], [value], ip=Builder.before(before).point).result


def _readers(tensor: ir.Value) -> Iterator[ir.Operation]:
    for user in users(tensor):
        yield from _readers(user.result) if user.name in FLOW_VIEWS else [user]


def _is_updated_in_place(value: ir.Value, argument: ir.Value) -> bool:
    """IREE orders such updates itself, and they write only what changes."""
    while op := defined_by(value, *FLOW_RENAMINGS, _UPDATE, WORKGROUPS):
        if op.name != WORKGROUPS:
            value = op.operands[0]
            continue
        tied = [each.value for each in op.attributes.get("tied_operands", ())]
        if not tied or (place := tied[list(op.results).index(value)]) < 0:
            return False
        value = segments(op)[1][place]
    return bool(value == argument)
