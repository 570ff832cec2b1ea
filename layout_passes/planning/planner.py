"""Ranks the candidate plans of a problem and picks one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.products import portable
from layout_passes.isa.hopper import RegisterSplit
from layout_passes.planning.bar import Bar, shortfall
from layout_passes.planning.candidates import (
    buffer_counts,
    mma_tilings,
    pipelines,
    plain_tilings,
    residences,
)
from layout_passes.planning.cost import Estimate, estimate
from layout_passes.planning.decode import forms_with_roles, is_decode, merge_tiling, suits_decode
from layout_passes.planning.limits import SHORT_WARPGROUP_STEP
from layout_passes.planning.matmul_cost import estimate_matmul
from layout_passes.planning.needs import Needs, needs_of
from layout_passes.planning.plan import Plan, round_up
from layout_passes.planning.problem import ROWS, STREAM, Problem
from layout_passes.planning.role_cost import estimate_with_roles
from layout_passes.planning.role_legality import products_fit_launch
from layout_passes.planning.runners_up import Candidate, comparable_time, why_it_lost
from layout_passes.planning.suitability import FEWEST_MMA_ROWS, mma_obstacle
from layout_passes.planning.transfers import buffered, completed, spelt_out, transfers_for
from layout_passes.planning.warpgroups import warpgroup_forms, warpgroup_tilings

__all__ = [
    "Decision",
    "NoPlan",
    "Preferences",
    "choose_orientation",
    "choose_plan",
    "estimate_of",
    "wasted_work",
]

KernelKind = Literal["auto", "mma", "tile"]

_RUNNERS_UP = 11
_FINALISTS = 16
_SHORTEST_CACHE = 256
# By a vector instruction. CDNA's others are reached by copies, which fill the room that pipelining makes.
_NAMEABLE_REGISTERS = 256


class NoPlan(Exception):
    """No plan meets what was asked for. The text gives the reason and what is available."""


@dataclass(frozen=True)
class Preferences:
    """What the user forces, and how many registers to keep free after a plan was seen to spill."""

    kernel: KernelKind = "auto"
    intrinsic: Intrinsic | None = None
    spare_registers: int = 0
    typical_length: int | None = None  # Of dynamic sizes, for a plan with producers.
    bar: Bar | None = None  # What a matmul's plan must be no worse than.
    merges_parts: bool = False  # Whether it is the attention that merges the parts of split keys.


@dataclass(frozen=True)
class Decision:
    """The chosen plan and the runners-up. `obstacle` says what keeps a plain kernel off the matrix cores."""

    chosen: Candidate
    runners_up: tuple[Candidate, ...] = ()
    obstacle: str | None = None
    headroom: int = 0  # Registers between the estimate and what the plan may use.


def wasted_work(problem: Problem, plan: Plan, unit: int = 16) -> float:
    """The MMA work of a plan over that of the problem with every size rounded up to `unit`."""
    tiles = dict(plan.tiles)
    sizes = {name: extent.typical for name, extent in problem.extents}
    parts = max(-(-sizes[name] // tiles[name]) for name in problem.columns)
    inner = [product.reduced if product.gives_scores else product.produced for product in problem.products]
    waste = parts * sum(tiles[name] for name in inner) / sum(round_up(sizes[name], unit) for name in inner)
    for name in (ROWS, STREAM):
        if problem.extent(name).size is not None:
            waste *= round_up(sizes[name], tiles[name]) / round_up(sizes[name], unit)
    return waste


def _allowed_waste(problem: Problem) -> float:
    lengths = [problem.extent(name) for name in (ROWS, STREAM)]
    if not problem.is_chain or any(length.typical <= 64 for length in lengths):
        return 4.0
    aligned = all(length.size is None or length.size % 128 == 0 for length in lengths)
    heads = all(problem.extent(name).typical % 16 == 0 for name in (*problem.heads, *problem.columns))
    return 1.095 if aligned and heads else 1.25


def _register_limit(plan: Plan, hardware: Hardware) -> int:
    if plan.producers:
        asked = plan.schedule.producer_registers if plan.schedule else 0
        split = RegisterSplit.of(plan.subgroups, plan.resident(hardware), asked, hardware)
        return split.consumer if split.producer >= asked else 0
    per_simd = -(-plan.subgroups // hardware.simds)
    most = min(hardware.max_registers, _NAMEABLE_REGISTERS) if plan.pipelined else hardware.max_registers
    return min(most, hardware.register_file // per_simd)


def estimate_of(problem: Problem, plan: Plan, hardware: Hardware) -> Estimate:
    """Of a plan with its transfers and schedule."""
    return _model_for(problem, plan)(problem, plan, hardware, needs_of(problem, plan, hardware))


def _model_for(problem: Problem, plan: Plan) -> Callable[[Problem, Plan, Hardware, Needs], Estimate]:
    if not plan.producers:
        return estimate
    return estimate_with_roles if problem.is_chain else estimate_matmul


class _Ranking:
    def __init__(self, problem: Problem, hardware: Hardware, spare: int, bar: Bar | None) -> None:
        self.problem, self.hardware, self.spare, self.bar = problem, hardware, spare, bar
        self.allowed = _allowed_waste(problem)
        # On Hopper it is that of sm_80, whose plans the model was fitted to. Longer steps spill.
        self.room_without_roles = portable(hardware).shared_bytes_per_workgroup

    def excess(self, plan: Plan) -> float:
        return 0 if plan.lanes else max(0, math.ceil(100 * (wasted_work(self.problem, plan) - self.allowed)))

    def key(self, candidate: Candidate) -> tuple[bool, bool, float]:
        """Two things hide stalls that the model does not see: a second subgroup, and fetching ahead."""
        plan, found = candidate.plan, candidate.estimate
        lonely = found.subgroups_per_simd < 2 and found.workgroups > self.hardware.units
        waits = plan.buffers < max(buffer_counts(self.problem, plan)) - 1 and found.subgroups_per_simd < 4
        return lonely, waits, found.microseconds

    def variants(self, tiling: Plan, paddings: Iterable[bool] = (True, False)) -> Iterator[Candidate]:
        """The ways to run a tiling that fit the registers and shared memory."""
        problem, hardware = self.problem, self.hardware
        narrow = (
            t.minor == 1 and t.element_bytes < 4 and t.run * t.element_bytes >= 16 for t in problem.results
        )
        stage = hardware.keeps_short_runs and bool(tiling.steps) and all(narrow)
        for residence, padded in itertools.product(residences(problem, tiling, hardware), paddings):
            plan = replace(tiling, residence=residence, padded=padded, stage_results=stage)
            plan = replace(plan, transfers=transfers_for(problem, plan, hardware))
            needs = needs_of(problem, plan, hardware)
            needs.held += self.spare
            in_sequence = ((plan, buffers) for buffers in buffer_counts(problem, tiling))
            for form, buffers in (*pipelines(problem, plan, needs, hardware), *in_sequence):
                variant = buffered(problem, form, buffers)
                if self.bar and shortfall(problem, variant, self.bar, hardware.units):
                    continue
                fits = needs.shared_bytes(variant) <= self.room_without_roles
                if fits and needs.registers(variant) <= _register_limit(variant, hardware):
                    yield Candidate(variant, estimate(problem, variant, hardware, needs))

    def with_roles(self, tilings: Iterable[Plan]) -> list[Candidate]:
        """Ranks the best form of each tiling for warpgroups. They are few, so none is screened out."""
        forms = (warpgroup_forms(self.problem, tiling, self.hardware) for tiling in tilings)
        best = (min(self._fitting(each), key=self.key, default=None) for each in forms)
        # The model does not see all that a short step costs, so one is only for where no other fits.
        enough = min(SHORT_WARPGROUP_STEP, self.problem.extent(STREAM).typical)
        return sorted(filter(None, best), key=lambda each: (each.plan.tile(STREAM) < enough, self.key(each)))

    def _fitting(self, forms: Iterable[Plan]) -> Iterator[Candidate]:
        problem, hardware = self.problem, self.hardware
        for form in forms:
            if not products_fit_launch(problem, form, hardware):
                continue
            plan = spelt_out(problem, form, hardware)
            needs = needs_of(problem, plan, hardware)
            needs.held += self.spare
            fits = needs.shared_bytes(plan) <= plan.shared_room(hardware)
            if fits and needs.registers(plan) <= _register_limit(plan, hardware):
                yield Candidate(plan, _model_for(problem, plan)(problem, plan, hardware, needs))

    def for_decode(self, forced: Intrinsic | None) -> list[Candidate]:
        """The first that fits of the plans that were measured to be best."""
        problem, hardware = self.problem, self.hardware
        tilings = (
            each for each in mma_tilings(problem, hardware, forced, True) if suits_decode(problem, each)
        )
        forms = (each for tiling in tilings for each in self.variants(tiling, [False]))
        plain = (each for each in forms if (each.plan.buffers, each.plan.residence) == (2, "direct"))
        with_roles = self._fitting(forms_with_roles(problem, hardware, forced))
        return list(itertools.islice(itertools.chain(with_roles, plain), 1))

    def screened(self, tiling: Plan) -> Candidate | None:
        """The first variant that hides its stalls, or else the best of those that fit."""
        tried = []
        for candidate in self.variants(tiling, [False]):
            tried.append(candidate)
            if not any(self.key(candidate)[:2]):
                break
        return min(tried, key=self.key, default=None)

    def rank(self, tilings: Iterable[Plan]) -> list[Candidate]:
        """Screens the tilings that waste least, and then costs every variant of the best."""
        screened: list[Candidate] = []
        by_excess = sorted((self.excess(tiling), number, tiling) for number, tiling in enumerate(tilings))
        for _, alike in itertools.groupby(by_excess, key=lambda entry: entry[0]):
            if screened := [found for *_, tiling in alike if (found := self.screened(tiling))]:
                break
        ranked: dict[Plan, Candidate] = {}
        for finalist in sorted(screened, key=self.key)[:_FINALISTS]:
            tiling = replace(finalist.plan, schedule=None, pipelined=False, ping_pong=False)
            for candidate in self.variants(tiling):
                # Padding is simpler to address, so it is given up only for a gain.
                twin = ranked.get(padded := replace(candidate.plan, padded=True))
                if twin is None or self.key(candidate) < (
                    *self.key(twin)[:2],
                    0.97 * twin.estimate.microseconds,
                ):
                    ranked[padded] = candidate
        return sorted(ranked.values(), key=self.key)

    def finished(self, candidate: Candidate) -> Candidate:
        """Tells the register allocator the occupancy that the estimate counts on."""
        found, hardware = candidate.estimate, self.hardware
        plan = replace(candidate.plan, swapped=self.problem.is_swapped)
        if plan.producers:
            return replace(candidate, plan=plan)
        used = math.ceil(math.ceil(found.workgroups / hardware.units) * plan.subgroups / hardware.simds)
        asked = min(hardware.most_subgroups_asked, found.subgroups_per_simd, max(2, used))
        asked = min(asked, 2) if is_decode(self.problem, hardware) and plan.steps else asked
        return replace(candidate, plan=replace(plan, subgroups_per_simd=asked))

    def reason(self, loser: Candidate, winner: Candidate) -> str:
        is_measured = bool(winner.plan.producers) or suits_decode(self.problem, winner.plan)
        if is_decode(self.problem, self.hardware) and is_measured:
            return "a decode was measured to be fastest where subgroups without rows do some of the copying"
        lonely, waits, _ = (a > b for a, b in zip(self.key(loser), self.key(winner), strict=True))
        return why_it_lost(self.problem, loser, winner, lonely, waits)


def _merged(without_roles: list[Candidate], with_roles: list[Candidate]) -> list[Candidate]:
    """The better kind first. The best of the other is kept as a runner-up, to show why it lost."""
    if not (without_roles and with_roles):
        return without_roles or with_roles
    first, second = sorted((with_roles, without_roles), key=lambda kind: comparable_time(kind[0]))
    return [*first[:_RUNNERS_UP], second[0]]


@functools.lru_cache(maxsize=512)
def choose_plan(problem: Problem, hardware: Hardware, preferences: Preferences | None = None) -> Decision:
    """The best plan by the cost model. Raises NoPlan. Equal problems are planned once."""
    preferences = preferences or Preferences()
    if length := preferences.typical_length:
        guessed = tuple((name, replace(extent, guess=length)) for name, extent in problem.extents)
        usual = replace(preferences, typical_length=None)
        decision = choose_plan(replace(problem, extents=guessed), hardware, usual)
        return decision if decision.chosen.plan.producers else choose_plan(problem, hardware, usual)
    forced = preferences.kernel == "mma" or preferences.intrinsic is not None
    obstacle = mma_obstacle(problem, hardware, preferences.intrinsic)
    if forced and obstacle:
        raise NoPlan(obstacle)
    rows, is_long = problem.extent(ROWS).typical, problem.extent(STREAM).typical >= _SHORTEST_CACHE
    few_rows = problem.is_chain and rows < FEWEST_MMA_ROWS and is_long and not forced
    few_rows &= not is_decode(problem, hardware)
    ranking, ranked = _Ranking(problem, hardware, preferences.spare_registers, preferences.bar), []
    if preferences.kernel != "tile" and not obstacle and not few_rows:
        ranked = ranking.rank(mma_tilings(problem, hardware, preferences.intrinsic))
        if not ranked and problem.is_chain:
            ranked = ranking.rank(mma_tilings(problem, hardware, preferences.intrinsic, overshoot=True))
        with_roles = ranking.with_roles(warpgroup_tilings(problem, hardware, preferences.intrinsic))
        ranked = _merged(ranked, with_roles)
        if is_decode(problem, hardware):
            first = ranking.for_decode(preferences.intrinsic)
            ranked = first + [each for each in ranked if each not in first]
        if not ranked and preferences.bar:
            free = choose_plan(problem, hardware, replace(preferences, bar=None)).chosen.plan
            worse = shortfall(problem, free, preferences.bar, hardware.units)
            raise NoPlan(f"its best plan {worse or 'is a plain kernel'}")
        if not ranked:
            obstacle = (
                f"no tiling for the matrix cores fits the registers and shared memory of {hardware.arch}"
            )
            if forced:
                raise NoPlan(obstacle)
    if not ranked:
        problem = problem.widened()
        ranking = _Ranking(problem, hardware, preferences.spare_registers, None)
        is_merge = preferences.merges_parts
        ranked = ranking.rank(
            [merge_tiling(problem, hardware)] if is_merge else plain_tilings(problem, hardware)
        )
    if not ranked:
        raise NoPlan(f"no tiling fits the registers and shared memory of {hardware.arch}")
    best, *others = map(ranking.finished, ranked[: _RUNNERS_UP + 1])
    best = replace(best, plan=completed(problem, best.plan, hardware))
    runners_up = tuple(replace(other, reason=ranking.reason(other, best)) for other in others)
    budget = hardware.register_file // best.plan.subgroups_per_simd
    headroom = (
        min(budget, _register_limit(best.plan, hardware))
        - best.estimate.registers
        + preferences.spare_registers
    )
    return Decision(best, runners_up, obstacle if preferences.kernel == "auto" else None, headroom)


def choose_orientation(
    problem: Problem, swapped: Problem | None, hardware: Hardware, preferences: Preferences
) -> Decision:
    """The better of the decisions for a problem and for its `swapped` form. Raises NoPlan."""
    if swapped is not None and swapped.packed_operands > problem.packed_operands:
        with suppress(NoPlan):
            return choose_plan(swapped, hardware, preferences)
    decision = choose_plan(problem, hardware, preferences)
    with suppress(NoPlan):
        other = (
            choose_plan(swapped, hardware, preferences)
            if swapped and swapped.packed_operands == problem.packed_operands
            else decision
        )
        return min(decision, other, key=lambda each: comparable_time(each.chosen))
    return decision
