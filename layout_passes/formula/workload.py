"""How much work a kernel's formulas stand for, as the cost models count it."""

from __future__ import annotations

from collections.abc import Sequence

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.bands import Bound
from layout_passes.formula.expr import CONTRACT, REDUCTIONS, Expr
from layout_passes.formula.kernel_trace import Store
from layout_passes.formula.lengths import is_read_from_memory
from layout_passes.formula.polynomial import Polynomial, divisor_of, largest_of
from layout_passes.planning.problem import Extent

__all__ = [
    "density_of",
    "extent_of",
    "is_function",
    "is_reduction",
    "mask_bytes_of",
    "work_of",
]

_FUNCTION_WORK = 10  # Instructions, for one such as `tanh`.


def extent_of(size: Expr) -> Extent:
    return (
        Extent(size.number) if size.number is not None else Extent(None, divisor_of(size), largest_of(size))
    )


def is_function(node: Expr) -> bool:
    return len(node.dims) > 1 and (node.op.startswith("math.") or node.op == "arith.sitofp")


def work_of(stores: Sequence[Store]) -> int:
    """About how many instructions it takes to get from loads and sums to what is stored."""
    nodes = {n for store in stores for n in store.value.nodes(lambda n: n.op in (CONTRACT, "load"))}
    return sum(_FUNCTION_WORK if n.op.startswith("math.") else n.op.startswith("arith.") for n in nodes)


def mask_bytes_of(scores: list[Expr], along: list[Expr]) -> int:
    """Of one element of each tensor that the scores read, and that varies along all those dimensions."""
    loads = {node for each in scores for node in each.nodes(is_reduction) if node.op == "load"}
    return sum(bits_of(load.type) // 8 for load in loads if load.dims.issuperset(along))


def density_of(bounds: list[Bound], plane: list[Expr]) -> float:
    """The share of a few sampled rows that the bounds keep, with typical values for what is dynamic."""
    rows, length = (extent_of(each.size).typical for each in plane)

    def typical(offset: Expr) -> int:
        atoms = {atom for monomial in Polynomial.of(offset).terms for atom in monomial}
        values = {a: Polynomial.of(extent_of(a).typical if a.op == "scalar" else 0) for a in atoms}
        return int(Polynomial.of(offset).replaced(values).expr().number)

    # Where an edge lies is not known if that is read from memory. A slanting one is taken to hide half.
    unknown = [bound for bound in bounds if is_read_from_memory(bound.offset)]
    bounds = [bound for bound in bounds if bound not in unknown]
    share = 0.5 if any(all(bound.slopes) for bound in unknown) else 1.0
    kept = 0.0
    for row in ((rows - 1) * (2 * i + 1) / 16 for i in range(8)):
        first, end = 0.0, float(length)
        for bound in bounds:
            margin, slope = bound.slopes[0] * row + typical(bound.offset), bound.slopes[1]
            first = max(first, -margin / slope) if slope > 0 else first
            end = min(end, margin / -slope + 1) if slope < 0 else end
        kept += max(0, end - first) / length / 8
    return max(round(kept * share, 3), 0.001) if kept > 0 else 1.0


def is_reduction(node: Expr) -> bool:
    return node.op in REDUCTIONS
