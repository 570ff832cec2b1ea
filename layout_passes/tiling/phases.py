"""Orders the consumers' arithmetic between the scores and several sums. For dK and dV a step is:

    read the log-sum-exp,  start K.Q,  start V.dO,  the weights,  read the row sums,  the weights' gradients

A wgmma with both operands in shared memory leaves next to none of its bandwidth, so a read behind it waits
until it is done. The rows that the first lhs needs are therefore read before the scores start. That lhs
is the one with the fewest products in it, as its arithmetic can run beside the other products.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from layout_passes.formula.expr import Expr
from layout_passes.formula.structure import Structure
from layout_passes.formula.terms import Term
from layout_passes.formula.workload import is_reduction
from layout_passes.planning.problem import ONE, ROWS, STREAM

__all__ = ["Phase", "has_hash", "phases_of"]


class Phase(NamedTuple):
    """Reads those of the scores' `inputs` that are still unread, and then computes the lhs of some `sums`."""

    inputs: set[Expr]
    sums: Sequence[Term]


def has_hash(structure: Structure, sums: Sequence[Term]) -> bool:
    """Whether a sum's lhs hashes its position, as dropout does. Such a step is faster without phases.

    The hash already hides the wait for the scores, and leaves too few registers to read anything early.
    """
    plane = {structure.dims[ROWS], structure.dims[STREAM]}
    nodes = (node for term in sums for node in term.own.nodes(is_reduction))
    return any(node.op == "arith.shrui" and plane <= node.dims for node in nodes)


def phases_of(structure: Structure, sums: Sequence[Term]) -> tuple[set[Expr], list[Phase]]:
    """The inputs to read before the scores, and the phases after them."""
    parts = {term: set(term.own.nodes(is_reduction)) for term in sums}
    nodes = set[Expr]().union(*parts.values())
    if _has_second_function(nodes):
        # Its gradient needs the scores again, so phases would keep one more tile alive.
        phases = [Phase(nodes, sums)]
    else:
        by_products = sorted(sums, key=lambda term: sum(map(is_reduction, parts[term])))
        phases = [Phase(parts[term], [term]) for term in by_products]
    rows = {load for load, names in structure.score_inputs() if ONE in names}
    return rows & phases[0].inputs, phases


def _has_second_function(nodes: set[Expr]) -> bool:
    """Beside the exponential of the weights, such as a softcap's tanh."""
    return sum(node.op.startswith("math.") and not node.is_integer for node in nodes) > 1
