"""The checks of `legality` that are about producers, consumers and wgmma."""

from __future__ import annotations

from collections.abc import Iterator

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa import BULK_COPY, IN_PLACE, family_of
from layout_passes.isa.hopper import MOST_CONSUMERS, WARPGROUP, RegisterSplit
from layout_passes.isa.tma import store_obstacle
from layout_passes.isa.wgmma import layouts_obstacle
from layout_passes.planning.plan import (
    DIRECT,
    TWIN,
    Plan,
    Transfer,
    anchor_of,
    layouts_of,
    roles_and_transfers,
    roles_of,
)
from layout_passes.planning.problem import Problem, Role
from layout_passes.planning.role_transfers import can_take_twin
from layout_passes.planning.transfers import spelt_out

__all__ = ["products_fit_launch", "result_mistake", "role_form", "role_movement"]


def role_form(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    kinds = {step.intrinsic.is_async for step in plan.steps} or {False}
    if plan.producers and not family_of(hardware).has_roles:
        yield f"{hardware.arch} cannot have producers; set that to 0"
    elif plan.stage_inputs and not plan.producers:
        yield "only producers can stage the scores' inputs; clear stage_inputs"
    elif kinds != {bool(plan.producers)} or (plan.persistent and not plan.producers):
        yield (
            "wgmma and producers go together, and persistent needs them; give every step a wgmma and set "
            f"producers to {WARPGROUP}, or give none one, set producers to 0 and clear persistent"
        )
    elif plan.producers not in (0, WARPGROUP):
        yield f"producers is {plan.producers}; use {WARPGROUP}, which is one warpgroup"
    elif plan.producers and (plan.row_subgroups % WARPGROUP or plan.subgroups > MOST_CONSUMERS):
        yield f"row_subgroups is {plan.row_subgroups}; use a multiple of {WARPGROUP}, up to {MOST_CONSUMERS}"
    elif plan.producers and (plan.column_subgroups > 1 or not plan.promote):
        yield "a wgmma takes its whole rhs from shared memory; set column_subgroups to 1, and promote"
    elif plan.producers and any(step.transposed or step.k_run != 2 for step in plan.steps):
        yield "a wgmma has its own order of operands; clear transposed, and set k_run to 2"
    elif plan.producers and plan.resident(hardware) * plan.all_subgroups > MOST_CONSUMERS + WARPGROUP:
        yield f"subgroups_per_simd is {plan.subgroups_per_simd}, which leaves too few registers; lower it"
    elif plan.producers and not products_fit_launch(problem, plan, hardware):
        yield (
            "the launch has too few registers for the result of one wgmma; "
            "use narrower tiles, or lower row_subgroups or subgroups_per_simd"
        )


def products_fit_launch(problem: Problem, plan: Plan, hardware: Hardware) -> bool:
    split = RegisterSplit.of(plan.subgroups, plan.resident(hardware), 0, hardware)
    return all(split.takes_product(plan.tile(product.produced)) for product in problem.products)


def result_mistake(
    problem: Problem, plan: Plan, role: Role, transfer: Transfer, shared: SharedLayout
) -> str | None:
    """In a staged result of a plan with producers."""
    tile = role.tile
    if not transfer.is_bulk or not tile.is_plane:
        return f"with producers a result is staged only by {BULK_COPY.name}, into a plane; use {DIRECT}"
    if (shared.shape[0], shared.element_bytes) != (
        plan.tile(tile.dims[0]),
        tile.element_bytes,
    ) or shared.flaw:
        return "the shared layout must have the tile's rows and element_bytes, and a place for each element"
    columns = problem.extent(tile.dims[1]).size
    obstacle = store_obstacle(anchor_of(problem, plan, role), plan.subgroups, shared, tile.run, columns)
    return obstacle and f"{BULK_COPY.name} cannot be used, as {obstacle}"


def role_movement(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    plan = spelt_out(problem, plan, hardware)
    schedule = plan.schedule
    assert schedule is not None
    if (schedule.producers, schedule.persistent) != (plan.producers, plan.persistent):
        yield "the schedule must have the plan's producers and persistent"
    if schedule.subjects("softmax") and not (
        plan.producers and problem.softmax and schedule.multiplies_ahead
    ):
        yield "the schedule can run a softmax ahead only with producers, and with its scores"
    for role, transfer in roles_and_transfers(problem, plan):
        is_in_place = transfer.is_staged and transfer.read == IN_PLACE.name
        if transfer.is_bulk and not (plan.persistent and role.tile.is_plane):
            yield f"{role.name} can go by {BULK_COPY.name} only with persistent, and no negative stride"
        if transfer.path == TWIN:
            if (
                not (plan.producers and role.side == 1 and can_take_twin(problem, plan, role))
                or schedule.multiplies_ahead
            ):
                yield f"{role.name} has no twin to be read from in the same step, and in tiles of its size"
        elif is_in_place != bool(plan.producers) and (is_in_place or role.side == 1):
            yield f"{role.name} must be read by {IN_PLACE.name} exactly if a wgmma takes it"
        elif is_in_place and role.tile.packing:
            yield f"{role.name} is unpacked in registers, so it cannot be read by {IN_PLACE.name}"
        elif is_in_place and role.side == 0:
            result = layouts_of(problem, plan, role.product)[2]
            if obstacle := layouts_obstacle(plan.steps[role.product].intrinsic, result, is_lhs_shared=True):
                yield f"{role.name} cannot be read by {IN_PLACE.name}: {obstacle}"
    aheads = {(task.action, task.subject): task.ahead for task in schedule.tasks}
    for role in (
        role for role in roles_of(problem, plan) if plan.producers and ("write", role.name) in aheads
    ):
        if aheads["write", role.name] != aheads.get(("multiply", str(role.product + 1))) or schedule.subjects(
            "fetch"
        ):
            yield f"producers run ahead by themselves; write {role.name} for its product, with no fetch"
