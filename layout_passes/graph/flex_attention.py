"""Makes PyTorch's FlexAttention mean to IREE's torch conversion what it means to PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.base import FunctionPass, walk
from layout_passes.builder import Builder
from layout_passes.diagnostics import Diagnostic
from layout_passes.formula.expr import Unsupported
from layout_passes.graph.torch_ops import FLEX_ATTENTION, Tensor, TorchBuilder, operator_name
from layout_passes.tiling.tile_ops import body_of, children, clone_ops, erase_unused, users

__all__ = ["LegalizeFlexAttention"]

_SCORE, _MASK = "score_mod_fn", "mask_mod_fn"
_INDICES = 4  # Batch, head, query and key.
_F32 = "!torch.vtensor<[],f32>"
_NARROW = ("!torch.vtensor<[],f16>", "!torch.vtensor<[],bf16>")
_REMEDY = "call scaled_dot_product_attention with an attn_mask instead"


@dataclass(frozen=True)
class LegalizeFlexAttention(FunctionPass):
    """Run a `score_mod` in f32 and before the `mask_mod`, and drop the block mask that nothing reads."""

    name = "legalize-flex-attention"

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        attentions = [op for op in walk(function) if op.name == FLEX_ATTENTION]
        for op in attentions:
            try:
                with op.location:
                    _legalize(op, ir.SymbolTable(function.parent))
            except Unsupported as reason:
                yield Diagnostic.at(op.location, f"flex_attention cannot be converted: {reason}; {_REMEDY}")
        if attentions:
            _erase_block_masks(function)

    def warnings_if_skipped(self, module: ir.Operation) -> Iterator[Diagnostic]:
        for op in walk(module):
            if op.name == FLEX_ATTENTION and (_SCORE in op.attributes or _MASK in op.attributes):
                yield Diagnostic.at(
                    op.location,
                    "IREE alone can fail on flex_attention's score_mod and mask_mod, or give them the wrong "
                    "indices; leave out --configs=iree",
                    severity="warning",
                )


def _legalize(attention: ir.Operation, symbols: ir.SymbolTable) -> None:
    shapes = [Tensor.of(operand).shape for operand in list(attention.operands)[:3]]
    if any(None in shape for shape in shapes):
        raise Unsupported("a size is dynamic")
    if len({shape[-3:-2] for shape in shapes}) > 1:
        attention.attributes["enable_gqa"] = ir.BoolAttr.get(True)  # The importer drops it.
    if users(attention.results[1]):
        raise Unsupported("its log-sum-exp is used, which IREE computes in mixed units")
    score, mask = (
        symbols[attention.attributes[name].value].operation if name in attention.attributes else None
        for name in (_SCORE, _MASK)
    )
    for name, function, count in (("score_mod", score, 1 + _INDICES), ("mask_mod", mask, _INDICES)):
        if function and not (
            len(function.regions[0].blocks) == 1 and len(body_of(function).arguments) == count
        ):
            raise Unsupported(f"its {name} reads tensors, which the importer leaves out")
    if score is None:
        return
    # Other ops may share the original, with another mask.
    score = score.clone(ir.InsertionPoint(score)).operation
    attention.attributes[_SCORE] = ir.FlatSymbolRefAttr.get(symbols.insert(score).value)
    _widen(score)
    if mask is not None:
        _mask_result(score, mask)
        del attention.attributes[_MASK]


def _widen(function: ir.Operation) -> None:
    """PyTorch traces it in the queries' type, but runs it on f32 scores."""
    f32, (*ops, end) = ir.Type.parse(_F32), children(body_of(function))
    for value in (body_of(function).arguments[0], *(result for op in ops for result in op.results)):
        if str(value.type) in _NARROW:
            value.set_type(f32)
    if end.operands[0].type != f32:
        end.operands[0] = TorchBuilder(end).converted(Tensor.of(end.operands[0]), "f32").value
    signature = ir.FunctionType.get([each.type for each in body_of(function).arguments], [f32])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def _mask_result(score: ir.Operation, mask: ir.Operation) -> None:
    """IREE would mask first, and a `score_mod` such as a soft cap then makes the hidden scores finite."""
    end, (*ops, kept) = children(body_of(score))[-1], children(body_of(mask))
    indices = dict(zip(body_of(mask).arguments, list(body_of(score).arguments)[1:], strict=True))
    keep = Tensor.of(clone_ops(ops, Builder.before(end).point, indices)[kept.operands[0]])
    masked = TorchBuilder(end).elementwise(
        "where.ScalarOther", keep, end.operands[0], -float("inf"), dtype="f32"
    )
    end.operands[0] = masked.value


def _erase_block_masks(function: ir.Operation) -> None:
    """IREE fails on the ops that build one. Nothing reads them but assertions of their static types."""
    erase_unused([op for op in walk(function) if _is_pure(op)])


def _is_pure(op: ir.Operation) -> bool:
    name = operator_name(op)
    if name in ("torch.aten._assert_tensor_metadata", "torch.prim.ListConstruct"):
        return True
    makes_values = len(op.results) and all(str(r.type).startswith("!torch.vtensor") for r in op.results)
    return bool(name.startswith("torch.aten.") and makes_values)
