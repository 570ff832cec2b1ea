"""Checks a plan that a person wrote or edited against its problem and GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.lowering_config import MalformedConfig
from layout_passes.planning.candidates import intrinsics_for, is_transposed, k_step, whole_size
from layout_passes.planning.needs import needs_of
from layout_passes.planning.plan import Plan, layouts_of
from layout_passes.planning.problem import ROWS, Problem

__all__ = ["plan_mistakes"]

_MOST_THREADS = 1024
# Beyond these, a plan is a slip of the hand and would take minutes to compile.
_MOST_OVERFLOW = 2  # Times the registers of a lane.
_MOST_INSTRUCTIONS = 4000  # In one step, which is unrolled.


def plan_mistakes(problem: Problem, plan: Plan, hardware: Hardware) -> list[str]:
    """Mistakes with their remedies. Later checks rely on earlier ones, so only the first kind is given."""
    checks = (_form, _steps, _coverage, _chaining, _resources)
    return next(
        (found for check in checks if (found := list(dict.fromkeys(check(problem, plan, hardware))))), []
    )


def _form(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    names = [name for name, _ in problem.extents]
    if set(names) != set(dict(plan.tiles)):
        yield f"tiles names {', '.join(dict(plan.tiles))}, but the kernel's dimensions are {', '.join(names)}"
    if bool(plan.steps) == (plan.lanes is not None):
        yield "a plan needs either steps, for the matrix cores, or lanes; give one of them"
    elif plan.steps and len(plan.steps) != len(problem.products):
        yield f"there are {len(plan.steps)} steps, but the kernel has {len(problem.products)} contractions"
    if plan.subgroups * hardware.subgroup_size > _MOST_THREADS:
        yield (
            f"{plan.subgroups} subgroups of {hardware.subgroup_size} exceed a workgroup's {_MOST_THREADS} "
            "threads; use fewer"
        )
    if problem.is_chain and plan.column_subgroups > 1:
        yield (
            f"column_subgroups is {plan.column_subgroups}, but a row of scores must stay in one subgroup; "
            "use 1"
        )
    if plan.lanes and plan.lanes.run & (plan.lanes.run - 1):
        yield f"the lanes' run is {plan.lanes.run}; use a power of two"
    if plan.buffers > 2:
        yield f"buffers is {plan.buffers}; use 0, 1 or 2"
    if (
        plan.lanes
        and (count := plan.lanes.rows * plan.lanes.stream * plan.lanes.inner) != hardware.subgroup_size
    ):
        yield f"the lanes multiply to {count}, but a subgroup of {hardware.arch} has {hardware.subgroup_size}"


def _steps(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    for product, step in zip(problem.products, plan.steps, strict=False):
        usable, name = intrinsics_for(product, hardware), step.intrinsic.name
        if step.intrinsic not in usable:
            names = ", ".join(intrinsic.name for intrinsic in usable) or "none; use lanes"
            yield (
                f"intrinsic {name} does not take {product.type} operands on target {hardware.arch}; those "
                f"that do: {names}"
            )
        elif problem.is_chain and step.transposed != is_transposed(step.intrinsic):
            yield (
                f"with {name}, scores reach the next contraction in registers only if transposed is "
                f"{str(not step.transposed).lower()}"
            )


def _coverage(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    for name in problem.heads:
        if plan.tile(name) < (size := whole_size(problem.extent(name))):
            yield f"the {name} tile is {plan.tile(name)}, but must cover the whole head of {size}"
    for index, product in enumerate(problem.products):
        try:
            own, _, result = layouts_of(problem, plan, index)
        except MalformedConfig as error:
            yield from error.problems
            continue
        depth = own.shape[1]
        if plan.steps:
            depth = math.ceil(depth / k_step(plan.steps[index])) * k_step(plan.steps[index])
        for name, covered in zip(
            (ROWS, product.produced, product.reduced), (*result.shape, depth), strict=True
        ):
            if covered != plan.tile(name):
                yield (
                    f"the {name} tile is {plan.tile(name)}, which the subgroups and lanes do not divide; "
                    f"the next size that they do is {covered}"
                )


def _chaining(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    layouts = [layouts_of(problem, plan, index) for index in range(len(problem.products))]
    pairs = list(zip(problem.products, layouts, strict=True))
    for scores in (result for product, (_, _, result) in pairs if product.gives_scores):
        for number, (product, (own, _, _)) in enumerate(pairs, 1):
            if product.own is not None or plan.lanes:
                continue
            if scores.thread_tile[0] != own.thread_tile[0]:
                yield (
                    f"step {number} spreads rows over {own.thread_tile[0]} lanes, but the scores over "
                    f"{scores.thread_tile[0]}; use intrinsics of one shape"
                )
            elif own.thread_tile[1] > 1 and scores.element_tile[1] != own.element_tile[1]:
                yield (
                    f"step {number} has k_run {own.element_tile[1]}, but the scores come in runs of "
                    f"{scores.element_tile[1]}; use that"
                )


def _resources(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    needs = needs_of(problem, plan, hardware)
    registers, shared = needs.registers(plan.buffers), needs.shared_bytes(plan.buffers)
    if shared > hardware.shared_bytes_per_workgroup:
        yield (
            f"the tiles take up to {shared} bytes of shared memory, but {hardware.arch} has "
            f"{hardware.shared_bytes_per_workgroup}; use smaller tiles or fewer buffers, or set padded "
            "to false"
        )
    if registers > _MOST_OVERFLOW * hardware.max_registers:
        yield (
            f"the tiles take about {registers} registers, but a lane has {hardware.max_registers}; use "
            "smaller tiles or more subgroups"
        )
    if needs.alu > _MOST_INSTRUCTIONS:
        yield (
            f"a step takes about {needs.alu:.0f} instructions in each lane, but at most {_MOST_INSTRUCTIONS} "
            "are unrolled; use smaller tiles or more subgroups"
        )
