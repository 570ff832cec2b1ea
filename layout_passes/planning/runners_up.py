"""Says how a plan differs from the chosen one, and why it lost.

The cost model counts cycles for one step of one subgroup, and those do not compare. A plan with `stream 32`
may take 2,168 cycles a step against 3,536 with `stream 64`, but it takes 4 steps against 2, and so does 23%
more. So work is compared as its sum over a whole launch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from layout_passes.planning.cost import Estimate, steps_of
from layout_passes.planning.limits import SHORT_WARPGROUP_STEP
from layout_passes.planning.plan import Plan
from layout_passes.planning.problem import PRODUCT_DIMS, ROWS, STREAM, Problem

__all__ = ["Candidate", "Difference", "choices_of", "comparable_time", "differences", "why_it_lost"]

_NOTICEABLE = 1.005
_MOST_CAUSES = 3


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    estimate: Estimate
    reason: str = ""  # Why it lost.

    def steps(self, problem: Problem) -> float:
        """How many the average workgroup takes."""
        return steps_of(problem, self.plan.tile(ROWS), self.plan.tile(STREAM))

    def launch_cycles(self, problem: Problem) -> dict[str, float]:
        """Summed over every step of every subgroup, by the names that a bottleneck has."""
        terms = self.estimate
        steps = terms.workgroups * self.plan.subgroups * self.steps(problem)
        return {
            "matrix cores": steps * terms.mma_cycles,
            "vector arithmetic": steps * terms.alu_cycles,
            "shared memory": steps * terms.shared_cycles,
        }


@dataclass(frozen=True)
class Difference:
    """One of a plan's choices, beside the chosen plan's. None is a choice that a plan does not have."""

    choice: str
    this: str | None
    chosen: str | None


def comparable_time(candidate: Candidate) -> float:
    """Between plans with and without producers. On an H200 the latter take this much over their estimates."""
    estimated, is_chain = candidate.estimate.microseconds, len(candidate.plan.tiles) > PRODUCT_DIMS
    if candidate.plan.producers:
        return estimated
    return estimated * 1.1 + 2.5 if is_chain else estimated * 1.9 + 0.5


def choices_of(plan: Plan) -> dict[str, str]:
    """What a plan decides, in words, under the names that a plan file has."""

    def for_each_product(values: Iterator[object]) -> str:
        words = [str(value) for value in values]
        return words[0] if len(set(words)) == 1 else " + ".join(words)

    choices = {name: str(size) for name, size in plan.tiles}
    choices["subgroups"] = f"{plan.row_subgroups}×{plan.column_subgroups}"
    if lanes := plan.lanes:
        choices |= {"lanes": f"{lanes.rows}×{lanes.stream}×{lanes.inner}", "run": str(lanes.run)}
    else:
        choices["intrinsic"] = for_each_product(step.intrinsic.name for step in plan.steps)
        choices["transposed"] = for_each_product(_yes(step.transposed) for step in plan.steps)
        choices["k_run"] = for_each_product(step.k_run for step in plan.steps)
    return choices | {
        "promote": _yes(plan.promote),
        "residence": plan.residence,
        "buffers": str(plan.buffers),
        "pipelined": _yes(plan.pipelined),
        "ping_pong": _yes(plan.ping_pong),
        "padded": _yes(plan.padded),
        "stage_results": _yes(plan.stage_results),
        "swapped": _yes(plan.swapped),
        **({"producers": str(plan.producers), "persistent": _yes(plan.persistent)} if plan.producers else {}),
    }


def _yes(flag: bool) -> str:
    return "yes" if flag else "no"


def differences(plan: Plan, chosen: Plan) -> tuple[Difference, ...]:
    its, winners = choices_of(plan), choices_of(chosen)
    pairs = (Difference(name, its.get(name), winners.get(name)) for name in its | winners)
    return tuple(pair for pair in (*pairs, *_movements(plan, chosen)) if pair.this != pair.chosen)


def _movements(plan: Plan, chosen: Plan) -> Iterator[Difference]:
    """The transfers and the schedule, where they do not just repeat `promote`, `residence` or `buffers`."""
    for ours in plan.transfers:
        theirs = chosen.transfer(ours.operand)
        for field in ("path", "width", "depth", "read") if ours.is_staged and theirs.is_staged else ():
            yield Difference(f"{ours.operand} {field}", *(str(getattr(x, field)) for x in (ours, theirs)))
    its, winners = choices_of(plan), choices_of(chosen)
    if all(its[name] == winners[name] for name in ("promote", "buffers", "pipelined", "ping_pong")):
        yield Difference("schedule", f"[{plan.schedule}]", f"[{chosen.schedule}]")


def why_it_lost(problem: Problem, loser: Candidate, winner: Candidate, lonely: bool, waits: bool) -> str:
    """`lonely` and `waits` say whether it lost on one of the two rules that come before the estimate."""
    if loser.plan.producers != winner.plan.producers:
        return _why_other_kind(problem, loser, winner)
    if lonely:
        others = winner.estimate.subgroups_per_simd
        against = f"against {others}" if others > 1 else "and more workgroups than run at once"
        return f"it leaves one subgroup on each SIMD, {against}, with nothing to hide its stalls"
    if waits:
        return "it fetches no tiles ahead, and has under four subgroups on a SIMD to hide the wait"
    slowdown = loser.estimate.microseconds / winner.estimate.microseconds - 1
    if slowdown < 0:
        return f"its step is under {SHORT_WARPGROUP_STEP}, which costs more than the model sees"
    if slowdown == 0:
        return "the cost model finds no difference, and the first of equals is taken"
    causes = list(_where_it_is_worse(problem, loser, winner))[:_MOST_CAUSES]
    if not causes and loser.plan.residence == "direct" != winner.plan.residence:
        causes = ["narrower loads before the loop"]
    by = f"{slowdown:.1%}" if slowdown >= 0.001 else "under 0.1%"
    return f"{by} slower: {'; '.join(causes) or 'it does no more work, but overlaps it less well'}"


def _why_other_kind(problem: Problem, loser: Candidate, winner: Candidate) -> str:
    slowdown = f"{comparable_time(loser) / comparable_time(winner) - 1:.1%} slower"
    if not loser.plan.producers:
        return f"{slowdown}: mma.sync has two thirds of wgmma's rate, and its operands pass through registers"
    rows, tile = problem.extent(ROWS).typical, loser.plan.tile(ROWS)
    if rows < tile:
        return f"{slowdown}: a wgmma takes 64 rows, and there are only {rows}"
    return f"{slowdown}: wgmma needs producers and buffers, which this little work does not make up for"


def _where_it_is_worse(problem: Problem, loser: Candidate, winner: Candidate) -> Iterator[str]:
    """What it has more of, or less where more is better. Work on its own bottleneck comes first."""
    theirs, ours = loser.estimate, winner.estimate
    their_cycles, our_cycles = loser.launch_cycles(problem), winner.launch_cycles(problem)
    for part in sorted(their_cycles, key=lambda part: part != theirs.bottleneck):
        if not our_cycles[part] and their_cycles[part]:
            yield f"it uses {part}, and the chosen plan does not"
        elif their_cycles[part] > _NOTICEABLE * our_cycles[part]:
            yield f"{their_cycles[part] / our_cycles[part] - 1:.0%} more cycles of {part}"
    if theirs.subgroups_per_simd < ours.subgroups_per_simd:
        yield _against(theirs.subgroups_per_simd, ours.subgroups_per_simd, "subgroup", " on a SIMD")
    if theirs.workgroups > ours.workgroups:
        yield _against(theirs.workgroups, ours.workgroups, "workgroup", " to load tiles for")
    # Room for more workgroups lowers the fill too, and does no harm.
    if theirs.fill < ours.fill and theirs.subgroups_per_simd <= ours.subgroups_per_simd:
        yield f"its grid fills {theirs.fill:.0%} of the GPU, against {ours.fill:.0%}"
    their_steps, our_steps = round(loser.steps(problem)), round(winner.steps(problem))
    if their_steps > our_steps:
        yield _against(their_steps, our_steps, "step")
    if winner.plan.pipelined and not loser.plan.pipelined:
        yield "the parts of its step wait for each other, as it is not pipelined"
    if winner.plan.ping_pong > loser.plan.ping_pong and loser.plan.subgroups == winner.plan.subgroups:
        yield "all its subgroups stall at the same time, as they do not ping-pong"
    if loser.plan.buffers < winner.plan.buffers:
        yield f"longer waits with {_against(loser.plan.buffers, winner.plan.buffers, 'buffer')}"
    if loser.plan.residence == "staged" != winner.plan.residence:
        yield "a trip through shared memory before the loop"
    if theirs.registers > ours.registers:
        yield _against(theirs.registers, ours.registers, "register")


def _against(theirs: int, ours: int, noun: str, rest: str = "") -> str:
    return f"{theirs:,} {noun}{'s' * (theirs != 1)}{rest}, against {ours:,}"
