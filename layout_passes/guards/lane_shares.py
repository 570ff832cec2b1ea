"""Follows the shares that `reduce_within_lanes` leaves, to the ops that join them across lanes."""

from __future__ import annotations

from collections.abc import Iterator

from iree.compiler import ir

from layout_passes.dialect.compute_ops import AcrossLanesOp, AnyOp, WithinLanesOp
from layout_passes.guards.planned_kernel import PlannedKernel, refusal
from layout_passes.ir.walking import body_of

__all__ = ["sources_of_shares"]


def sources_of_shares(kernel: PlannedKernel) -> dict[ir.Operation, list[WithinLanesOp]]:
    """For each `reduce_across_lanes`, the reductions that it completes. Raises LayoutError."""
    sources: dict[ir.Operation, list[WithinLanesOp]] = {}
    for within in kernel.all(WithinLanesOp):
        for user in _final_users(within.result):
            reduction = AcrossLanesOp.of(user) or WithinLanesOp.of(user)
            if reduction is not None and reduction.kind != within.kind:
                raise refusal(
                    user, f"this {reduction.kind} takes the shares of a {within.kind}; use one kind"
                )
            if AcrossLanesOp.of(user):
                sources.setdefault(user, []).append(within)
            elif not WithinLanesOp.of(user) and not AnyOp.of(user):
                raise refusal(
                    user,
                    f"this {user.name} takes only one lane's share of each row; join the shares first, with "
                    f"{AcrossLanesOp.name}",
                )
    for across in kernel.all(AcrossLanesOp):
        if across.op not in sources:
            raise refusal(across.op, f"this takes whole rows; give it the shares of a {WithinLanesOp.name}")
    return sources


def _final_users(shares: ir.Value) -> Iterator[ir.Operation]:
    """Shares pass through loops, branches and arithmetic on each row by itself."""
    pending, seen = [shares], {shares}
    while pending:
        for use in pending.pop().uses:
            user, position = use.owner.operation, use.operand_number
            if user.name == "scf.yield" or user.name == "scf.for":
                holder, position = (
                    (user.parent, position) if user.name == "scf.yield" else (user, position - 3)
                )
                carried = [body_of(holder).arguments[position + 1]] if holder.name == "scf.for" else []
                onward = [holder.results[position], *carried]
            elif (
                user.name in ("linalg.generic", "arith.select")
                and user.results[0].type.shape == shares.type.shape
            ):
                onward = list(user.results)
            else:
                # A later reduction can only take them as its start, and so adds its own shares to them.
                onward = list(user.results) if WithinLanesOp.of(user) else []
                yield user
            pending += set(onward) - seen
            seen.update(onward)
