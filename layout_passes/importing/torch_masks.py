"""Rewrites the ways of making and passing an attention mask that IREE's torch conversion fails on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Unsupported
from layout_passes.importing.torch_ops import (
    SDPA,
    Tensor,
    TorchBuilder,
    constant_of,
    family_of,
    is_none,
    operator_name,
)
from layout_passes.ir.builder import Builder
from layout_passes.ir.rewriting import replace_op

_MASK = 3  # Its place among the operands of scaled_dot_product_attention.


@dataclass(frozen=True)
class LegalizeTorchMasks(FunctionPass):
    """Give a torch attention's mask the queries' rank, and replace the mask-building ops that IREE lacks.

    Needs torch ops, before IREE's input conversion.
    """

    name = "legalize-torch-masks"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        for op in walk(function):
            if rewrite := _REWRITES.get(operator_name(op)):
                # What cannot be rewritten is left for IREE to convert or refuse.
                with op.location, suppress(Unsupported):
                    rewrite(op)
        yield from ()


def _raise_mask_rank(attention: ir.Operation) -> None:
    query, mask = Tensor.of(attention.operands[0]), Tensor.of(attention.operands[_MASK])
    attention.operands[_MASK] = TorchBuilder(attention).with_rank(mask, query.rank).value


def _as_bitwise(op: ir.Operation) -> None:
    """transformers combines its causal and padding masks with `&`, and a mask_mod may use `^`."""
    name = f"torch.aten.bitwise_{family_of(op).strip('_')}.Tensor"
    same = Builder.before(op).op(name, [op.result.type], list(op.operands))
    replace_op(op, same.results)


def _diff_as_slices(op: ir.Operation) -> None:
    """transformers looks for sequences packed into one row with `torch.diff` of the positions."""
    source, order, dim, before, after = op.operands
    parts = [Tensor.of(each) for each in (before, source, after) if not is_none(each)]
    if len({(part.dtype, part.rank) for part in parts}) > 1 or parts[0].dtype == "i1" or not parts[0].rank:
        raise Unsupported("its operands are booleans or scalars, or differ in type or rank")
    order, dim = _integer(order), _integer(dim) % parts[0].rank
    torch = TorchBuilder(op)
    result = torch.concatenate(parts, dim)
    for _ in range(order):
        result = torch.elementwise(
            "sub.Tensor", torch.slice(result, dim, 1, None), torch.slice(result, dim, 0, -1), 1
        )
    torch.replace(op.result, result)
    op.erase()


def _integer(value: ir.Value) -> int:
    if (number := constant_of(value)) is None:
        raise Unsupported("an argument is not a constant")
    return int(number)


_REWRITES = {
    SDPA: _raise_mask_rank,
    "torch.aten.__and__.Tensor": _as_bitwise,
    "torch.aten.__xor__.Tensor": _as_bitwise,
    "torch.aten.diff": _diff_as_slices,
}
