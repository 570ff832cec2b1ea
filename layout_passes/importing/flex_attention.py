"""Converts PyTorch's FlexAttention, in place of IREE's torch conversion.

IREE's conversion masks before the `score_mod`, and divides an empty row by zero. It also copies the two
functions while other threads are lowering them, and so fails at random. `flex_functions` copies them here.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass, functions, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.softmax import LOG2_E
from layout_passes.importing.attention_op import (
    Attention,
    Position,
    convert_attention,
    convert_with_statistics,
)
from layout_passes.importing.block_masks import UNMADE_MASK, check_block_mask, unread_ops
from layout_passes.importing.correction import Correction, Misreading
from layout_passes.importing.flex_captures import captures_of, drop_captures
from layout_passes.importing.flex_functions import POSITIONS, FlexFunction
from layout_passes.importing.torch_ops import (
    ANNOTATIONS,
    FLEX_ATTENTION,
    Tensor,
    TorchBuilder,
    constant_of,
    family_of,
    is_scalar_tensor,
    operator_name,
)
from layout_passes.ir.walking import body_of, ops_named, symbol_name, terminator, users

_SCALARS = {"score_mod": 1 + len(POSITIONS), "mask_mod": len(POSITIONS)}
_READS_BLOCKS = (
    "the model computes with the tables of a block mask of dynamic length, which are not made; only pass "
    "that mask to flex_attention, or export with static lengths"
)
_KEEP_CAPTURES = (
    "use compile_torch, or give the exporter what layout_passes.pipelines.pytorch.capture.captured makes of "
    "the module"
)


@dataclass(frozen=True)
class LegalizeFlexAttention(FunctionPass, Correction):
    """Turn FlexAttention into one of IREE's attention ops, with its score_mod and mask_mod as the region.

    Needs torch ops as they were exported: the unused ones tell what kind of block mask it had.
    """

    name = "legalize-flex-attention"

    def apply(self, op: ir.Operation | ir.OpView | ir.Module) -> None:
        """Also removes the functions that it has copied, since IREE cannot lower all that is in them."""
        names = {name for each in ops_named(op, FLEX_ATTENTION) for name in _function_names(each).values()}
        super().apply(op)
        names -= {call.attributes["callee"].value for call in ops_named(op, "func.call")}
        for function in functions(op):
            is_private = str(function.attributes.get("sym_visibility")) == '"private"'
            if is_private and symbol_name(function) in names:
                function.erase()

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        attentions = ops_named(function, FLEX_ATTENTION)
        unmade = [op for op in walk(function) if operator_name(op) == UNMADE_MASK]
        unread = unread_ops(function) if attentions or unmade else {}
        errors = [Diagnostic.at(op.location, _READS_BLOCKS) for op in unmade if op not in unread]
        for op in attentions:
            try:
                with op.location:
                    _convert(op, ir.SymbolTable(function.parent), unread)
            except Unsupported as reason:
                errors.append(Diagnostic.at(op.location, f"flex_attention cannot be converted: {reason}"))
        if attentions + unmade and not errors:
            # Only now, as each call marks where the next one's block mask begins. IREE cannot lower those.
            for op in (*attentions, *unread):
                op.erase()
            drop_captures(function)
        yield from errors

    def warnings(self, op: ir.Operation | ir.OpView | ir.Module) -> Iterator[Diagnostic]:
        for attention in ops_named(op, FLEX_ATTENTION):
            readers = [each for each in users(*list(attention.results)[1:]) if each.name not in ANNOTATIONS]
            if not all(map(_is_to_natural_units, readers)):
                message = (
                    "this flex_attention's log-sum-exp or largest scores are used in units of log2, as its "
                    "op gives them; if natural logarithms are meant, export it without BACKEND='FLASH'"
                )
                yield Diagnostic.at(attention.location, message, severity="warning")

    def mistakes_of_iree(self, module: ir.Operation) -> Iterator[Misreading]:
        for op in ops_named(module, FLEX_ATTENTION):
            if _function_names(op):
                yield op, "gives flex_attention's score_mod and mask_mod the wrong scores and indices"


def _convert(op: ir.Operation, symbols: ir.SymbolTable, unread: Container[ir.Operation]) -> None:
    bodies = {role: _function(symbols, role, name) for role, name in _function_names(op).items()}
    if "mask_mod" in bodies:
        check_block_mask(op, bodies["mask_mod"], unread)
    first, captures = captures_of(op)
    query, key, value = map(Tensor.of, (first, op.operands[1], op.operands[2]))
    if not query.rank == key.rank == value.rank == len(POSITIONS):
        raise Unsupported("its query, key and value are not all of rank 4")
    torch, axes = TorchBuilder(op), [(query, 0), (query, 1), (query, 2), (key, 2)]
    mods = {
        role: FlexFunction(torch, role, bodies[role], own, axes)
        for role, own in _shared_out(captures, bodies).items()
    }

    def modify_score(score: Tensor, positions: Sequence[Position]) -> Tensor:
        if "score_mod" in mods:
            score = torch.converted(mods["score_mod"].applied(positions, score), "f32")
        if "mask_mod" in mods:  # Second, or a soft cap would make the hidden scores finite again.
            visible = mods["mask_mod"].applied(positions)
            score = torch.elementwise("where.ScalarOther", visible, score, -math.inf, dtype="f32")
        return score

    # The importer drops enable_gqa. Without it, PyTorch has already refused heads that differ.
    attention = Attention(query, key, value, op.operands[3], groups_heads=True, modify_score=modify_score)
    for note in {each for each in users(*list(op.results)[1:]) if each.name in ANNOTATIONS}:
        note.erase()
    if not users(*list(op.results)[1:]):
        torch.replace(op.results[0], convert_attention(torch, attention))
        return
    output, *statistics = convert_with_statistics(torch, attention)
    torch.replace(op.results[0], output)
    for result, natural in zip(list(op.results)[1:], statistics, strict=False):
        _replace_statistic(torch, result, natural)


def _is_to_natural_units(op: ir.Operation) -> bool:
    factor = constant_of(op.operands[1]) if family_of(op) == "mul" else None
    return factor is not None and math.isclose(factor, math.log(2))


def _replace_statistic(torch: TorchBuilder, result: ir.Value, natural: Tensor) -> None:
    """The op gives it in units of log2, and `flex_attention` multiplies that by ln 2. The two cancel."""
    for product in filter(_is_to_natural_units, users(result)):
        torch.replace(product.result, natural)
    torch.replace(result, torch.elementwise("mul.Scalar", natural, LOG2_E))


def _function_names(op: ir.Operation) -> dict[str, str]:
    return {role: op.attributes[f"{role}_fn"].value for role in _SCALARS if f"{role}_fn" in op.attributes}


def _function(symbols: ir.SymbolTable, role: str, name: str) -> ir.Block:
    """The body of a score_mod or a mask_mod."""
    count = _SCALARS[role]
    function = symbols[name].operation if name in symbols else None
    if function is None or function.name != "func.func" or len(function.regions[0].blocks) != 1:
        raise Unsupported(f"its {role} @{name} is not a function with one block")
    body = body_of(function)
    scalars = [*list(body.arguments)[:count], *terminator(body).operands]
    if len(scalars) != count + 1 or not all(map(is_scalar_tensor, scalars)):
        raise Unsupported(f"its {role} @{name} does not take {count} tensors of rank 0 and return one")
    return body


def _shared_out(captures: Sequence[ir.Value], bodies: dict[str, ir.Block]) -> dict[str, list[ir.Value]]:
    """Each function's own captures, which follow its scalars."""
    wanted = {role: list(body.arguments)[_SCALARS[role] :] for role, body in bodies.items()}
    types = [argument.type for arguments in wanted.values() for argument in arguments]
    if types and not captures:
        role = next(role for role, arguments in wanted.items() if arguments)
        raise Unsupported(
            f"its {role} reads tensors or sizes, which the importer leaves out; {_KEEP_CAPTURES}"
        )
    if types != [each.type for each in captures]:
        raise Unsupported(f"its functions take other tensors than were kept for them; {_KEEP_CAPTURES}")
    remaining = iter(captures)
    return {role: [next(remaining) for _ in arguments] for role, arguments in wanted.items()}
