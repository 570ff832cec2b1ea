"""Recognises an attention in the formula of `spelt_trace`, and takes it apart as the attention op wants it.

    extf(truncf(s) * 0.125 + mask[b, n])      scale 0.125, mask `mask[b, n]`, rounded to f16 once it is added
    select(hidden[m, n], -inf, tanh(s / 8))   scale 1 / 8, region `tanh`, mask `not hidden[m, n]`
    s + bias[h, m, n] + mask[b, n]            region `+ bias[h, m, n]`, mask `mask[b, n]`

Scaling and capping go to f32, as in any fused attention. From the first sum on, the program's own types stay:
a large mask swallows a score in f16 that it does not in f32.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.formula.expr import (
    CONTRACT,
    FLOAT_CASTS,
    REDUCTIONS,
    Expr,
    Unsupported,
    apply,
    negate,
)
from layout_passes.formula.polynomial import linearize, normalized
from layout_passes.graph.dispatches import has_user_config
from layout_passes.importing.spelt_softmax import FLOATS, scores_of
from layout_passes.importing.spelt_trace import ROW_ANY, VIEWS, NeedsSplit, SpeltTracer
from layout_passes.ir.dag import fold
from layout_passes.ir.names import DISPATCHES
from layout_passes.ir.walking import body_of, children, defined_by, defining_op, element_type, users
from layout_passes.planning.limits import LARGEST_HEAD

SCALED_PRODUCT = Expr("scaled_product", "f32")
"""Stands for the score region's argument."""
_SMOOTH = ("arith.mulf", "arith.divf", "arith.negf", "math.tanh", *FLOAT_CASTS)
_MOST_MERGED_DIMS = 6


@dataclass(frozen=True)
class Operand:
    """A whole tensor. Each dimension is a group of dims, from the outermost, and one of size 1 has none."""

    value: ir.Value
    groups: tuple[tuple[Expr, ...], ...]

    @classmethod
    def of(cls, read: Expr) -> Operand | None:
        if read.op != "extract":
            return None
        groups = [_merged_dims(index) for index in read.args]
        for group, size in zip(groups, read.detail.value.type.shape, strict=True):
            if group is None or (not group and size != 1):
                return None
        operand = cls(read.detail.value, tuple(group or () for group in groups))
        return operand if len(set(operand.dims)) == len(operand.dims) else None

    @property
    def dims(self) -> list[Expr]:
        return [each for group in self.groups for each in group]


@dataclass(frozen=True)
class SpeltAttention:
    query: Operand
    key: Operand
    value: Operand
    result: Operand
    """That of the second product."""
    head: list[Expr]
    keys: list[Expr]
    columns: list[Expr]
    scale: float
    region: Expr
    """The score before its mask, from `SCALED_PRODUCT`."""
    mask: Expr | None
    """A boolean that is true where a key is visible, or a float that is added."""
    masked_score_type: str


def match_attention(first: ir.Operation, second: ir.Operation) -> SpeltAttention:
    """The attention that two linalg products and the ops between them are. Raises Unsupported."""
    if second.parent.name in DISPATCHES or has_user_config(first) or has_user_config(second):
        raise Unsupported("its products have a config or a dispatch region of their own")
    splits: dict[str, Expr] = {}
    while True:
        try:
            return _match(SpeltTracer(first, second, splits), second)
        except NeedsSplit as split:
            if split.name in splits:
                raise Unsupported("its reshapes do not agree on its heads") from None
            splits[split.name] = split.inner_size
        except RecursionError:
            raise Unsupported("too many ops lie between its products") from None


def _match(tracer: SpeltTracer, second: ir.Operation) -> SpeltAttention:
    indices, term = tracer.weighted_value()
    if term.op != "arith.mulf":
        raise Unsupported("its second product is no sum of products")
    if not tracer.keys:
        raise Unsupported("it has only one key")
    weight, value = sorted(term.args, key=lambda each: not each.has_reduction)
    scores = scores_of(weight, tracer)
    products = [node for node in scores.nodes(_is_reduction) if _is_reduction(node)]
    reads = (node for each in (scores, value) for node in each.nodes() if node.op in ("extract", "scalar"))
    reads_scores = value.has_reduction or any(read.detail.value in tracer.chain for read in reads)
    if [each.op for each in products] != [CONTRACT] or reads_scores:
        raise Unsupported("a score depends on other scores before the softmax")
    (product,), keys = products, tracer.keys
    query, key = sorted(product.args[:2], key=lambda each: not each.dims.isdisjoint(keys))
    head = list(product.reduced)
    columns = [each for each in tracer.dims_of(*indices) if each not in scores.dims]
    result = Operand.of(tracer.read(second.result, indices))
    if result is None or not query.dims.isdisjoint(keys):
        raise Unsupported("its products do not have the dimensions of an attention's")
    wanted = (query, head), (key, head + keys), (value, keys + columns)
    weights = next((each for each in second.operands if each in tracer.chain), second.result)
    harmless = {element_type(weights), "f32"}
    if narrowing := narrowing_of(second.result):
        harmless.add(element_type(narrowing.result))
    operands, factor = _operands(tracer, wanted, harmless)
    types = [element_type(each.value) for each in (*operands, result)]
    if odd := [each for each in types if each not in FLOATS]:
        raise Unsupported(f"it computes in {odd[0]}")
    if types[2] not in harmless:
        raise Unsupported(f"its weights would be rounded to {types[2]}, the type of its values")
    for name, dims in (("head", head), ("values' width", columns)):
        if not 1 < math.prod(each.size.number or math.inf for each in dims) <= LARGEST_HEAD:
            raise Unsupported(f"the size of its {name} is dynamic, or is not from 2 to {LARGEST_HEAD}")
    scores, scale = _without_scale(_smooth_in_f32(scores, product))
    scores = scores.rewrite(
        lambda node: _behind_views(tracer, node, ())[-1] if node.op == "extract" else None
    )
    return SpeltAttention(
        *operands, result, head, keys, columns, scale * factor, *_without_mask(scores, keys)
    )


def _is_reduction(node: Expr) -> bool:
    return node.op in REDUCTIONS or node.op == ROW_ANY


def _merged_dims(index: Expr) -> tuple[Expr, ...] | None:
    """`12 * b + h`, with 12 values of `h`, is `b` and `h`."""
    for order in itertools.permutations(index.dims) if len(index.dims) <= _MOST_MERGED_DIMS else ():
        if normalized(linearize(order, [each.size for each in order])) == normalized(index):
            return order
    return None


def _as_scaled(number: Expr) -> tuple[Expr, float] | None:
    """A product with a constant or a quotient by one, as a formula and a factor."""
    if number.op == "arith.mulf":
        scaled, factor = sorted(number.args, key=lambda each: each.number is not None)
        return (scaled, factor.number) if _is_moderate(factor.number) else None
    if number.op == "arith.divf" and _is_moderate(number.args[1].number):
        return number.args[0], 1 / number.args[1].number
    return None


def _is_moderate(factor: float | None) -> bool:
    """Several such factors can be multiplied out in f32."""
    return factor is not None and 1e-4 <= abs(factor) <= 1e4


def _behind_views(tracer: SpeltTracer, formula: Expr, through: Sequence[str]) -> list[Expr]:
    """Ways to write an element, each reading an earlier tensor. The ops in `through` may lie on the way.

    The last is behind every op that would cost a copy, such as the broadcast that repeats grouped heads.
    Plain reshapes before that are left alone, as they would only cut dims for nothing.
    """
    ways = [formula]
    while (read := _read_in(ways[-1])[0]).op == "extract" and _has_copy_behind(read.detail.value):
        step = tracer.one_op_back(read)
        if step is None or (step.number is None and _read_in(step)[0].op != "extract"):
            break
        if any(node.op not in (*through, "extract", "constant") for node in step.nodes(_is_read)):
            break
        ways.append(ways[-1].substitute({read: step}))
    return ways


def _is_read(node: Expr) -> bool:
    return node.op == "extract"


def _has_copy_behind(value: ir.Value) -> bool:
    while view := defined_by(value, *VIEWS):
        value = view.operands[0]
    op = defining_op(value)
    return op is not None and op.name.startswith("linalg.")


def _read_in(formula: Expr) -> tuple[Expr, float]:
    """What is left without widening casts and constant factors, and the product of those."""
    factor = 1.0
    while step := (formula.args[0], 1.0) if formula.op == "arith.extf" else _as_scaled(formula):
        formula, factor = step[0], factor * step[1]
    return formula, factor


def _operands(
    tracer: SpeltTracer, wanted: Sequence[tuple[Expr, list[Expr]]], harmless: Container[str]
) -> tuple[tuple[Operand, Operand, Operand], float]:
    """Queries, keys and values, each from its element and the dims that it must have, and their factor.

    The weights will be rounded to the values' type. So values that were widened are read narrow only if that
    type is among the `harmless`: the weights' own, or one that the result is rounded to.
    """
    scalings = ("arith.mulf", "arith.divf")
    for casts in (("arith.extf",), ()):
        throughs = (*casts, *scalings), (*casts, *scalings), casts
        found = [_earliest(tracer, *each, through) for each, through in zip(wanted, throughs, strict=True)]
        types = [element_type(operand.value) for operand, _ in found]
        if types[2] in harmless and len(set(types)) == 1:
            break
    (query, query_factor), (key, key_factor), (value, value_factor) = found
    if value_factor != 1:
        raise Unsupported("its second product has a factor")
    return (query, key, value), query_factor * key_factor


def _earliest(
    tracer: SpeltTracer, element: Expr, dims: list[Expr], through: Sequence[str]
) -> tuple[Operand, float]:
    for read, factor in map(_read_in, reversed(_behind_views(tracer, element, through))):
        if (operand := Operand.of(read)) and read.dims.issuperset(dims):
            return operand, factor
    raise Unsupported("an operand is constant, or the reshapes between its products cannot be undone")


def _is_narrowing(op: ir.Operation) -> bool:
    """Whether it is a `linalg.generic` that only rounds its one input to f16 or bf16."""
    if op.name != "linalg.generic" or len(op.operands) != 2 or len(steps := children(body_of(op))) != 2:
        return False
    cast, end = steps
    is_plain = cast.name == "arith.truncf" and "roundingmode" not in cast.attributes
    if not is_plain or cast.operands[0] != body_of(op).arguments[0] or end.operands[0] != cast.result:
        return False
    return len(op.results) == 1 and element_type(op.result) in ("f16", "bf16")


def narrowing_of(value: ir.Value) -> ir.Operation | None:
    """The op that casts a tensor or a view of it to 16 bits, if that is its only use."""
    while len(readers := [op for op in users(value) if op.name != "tensor.dim"]) == 1:
        (op,) = readers
        if op.name not in VIEWS:
            return op if _is_narrowing(op) else None
        value = op.result
    return None


def _smooth_in_f32(scores: Expr, product: Expr) -> Expr:
    """The scores in f32, from `SCALED_PRODUCT`. No rounding is left between that and the first sum."""
    smooth = {product}

    def rebuilt(node: Expr, args: list[Expr]) -> Expr:
        varying = [arg for arg in node.args if arg.has_reduction]
        is_choice = node.op == "arith.select" and not node.args[0].has_reduction
        if (node.op in _SMOOTH or is_choice) and node.type in FLOATS and smooth.issuperset(varying):
            smooth.add(node)
            wide = [arg if arg.is_integer else arg.to("f32") for arg in args]
            return wide[0] if node.op in FLOAT_CASTS else apply(node.op, "f32", *wide)
        narrow = [
            new if new.is_integer else new.to(old.type) for old, new in zip(node.args, args, strict=True)
        ]
        return Expr(node.op, node.type, narrow, node.detail)

    def known(node: Expr) -> Expr | None:
        return SCALED_PRODUCT if node == product else None if node.has_reduction else node

    if odd := [
        node.type for node in scores.nodes(_is_reduction) if node.type == "f64" and node.has_reduction
    ]:
        raise Unsupported(f"it computes in {odd[0]}")
    return fold(scores, lambda node: node.args, rebuilt, known)


def _without_scale(scores: Expr) -> tuple[Expr, float]:
    scale = 1.0
    while True:
        readers = [node for node in scores.nodes() if SCALED_PRODUCT in node.args]
        step = _as_scaled(readers[0]) if len(readers) == 1 else None
        if step is None or not _is_moderate(scale * step[1]):
            return scores, scale
        scores, scale = scores.substitute({readers[0]: SCALED_PRODUCT}), scale * step[1]


def _without_mask(scores: Expr, keys: Sequence[Expr]) -> tuple[Expr, Expr | None, str]:
    """The region, the mask, and the type of their sum."""

    def is_mask(formula: Expr) -> bool:
        return SCALED_PRODUCT not in formula.nodes() and formula.dims.issuperset(keys)

    if scores.op == "arith.select" and is_mask(condition := scores.args[0]):
        for visible, kept, hidden in (condition, *scores.args[1:]), (negate(condition), *scores.args[:0:-1]):
            if hidden.number == -math.inf:
                return _in_f32(kept), visible, "f32"
    for plain, mask in itertools.permutations(scores.args) if scores.op == "arith.addf" else ():
        if is_mask(mask):
            return _in_f32(plain), mask.args[0] if mask.op == "arith.extf" else mask, scores.type
    return scores.to("f32"), None, "f32"


def _in_f32(score: Expr) -> Expr:
    return score.args[0] if score.op == "arith.truncf" and score.args[0].type == "f32" else score.to("f32")
