"""Checks a plan that a person wrote or edited against its problem and GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.lowering_config import MalformedConfig
from layout_passes.isa import COPY_PATHS, PLAIN_COPY, PLAIN_READ, copy_paths_of, family_of, reads_of
from layout_passes.isa.traffic import VECTOR_BYTES
from layout_passes.planning.candidates import intrinsics_for, is_transposed, k_step, whole_size
from layout_passes.planning.limits import MOST_COPIES, MOST_STAGES
from layout_passes.planning.needs import needs_of
from layout_passes.planning.plan import DIRECT, Plan, Transfer, anchor_of, layouts_of, roles_of
from layout_passes.planning.problem import ROWS, Problem, Role
from layout_passes.planning.role_legality import result_mistake, role_form, role_movement
from layout_passes.planning.transfers import copy_of, spelt_out

__all__ = ["plan_mistakes"]

_DERIVE = "change that, or remove transfers and schedule to have them derived"
_MOST_THREADS = 1024
# Beyond these, a plan is a slip of the hand and would take minutes to compile.
_MOST_OVERFLOW = 2  # Times the registers of a lane.
_MOST_INSTRUCTIONS = 4000  # In one step, which is unrolled.


def plan_mistakes(problem: Problem, plan: Plan, hardware: Hardware) -> list[str]:
    """Mistakes with their remedies. Later checks rely on earlier ones, so only the first kind is given."""
    checks = (_form, _steps, role_form, _coverage, _chaining, _transfers, _roles, _schedule, _resources)
    return next(
        (found for check in checks if (found := list(dict.fromkeys(check(problem, plan, hardware))))), []
    )


def _form(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    names = [name for name, _ in problem.extents]
    if set(names) != set(dict(plan.tiles)):
        yield f"tiles names {', '.join(dict(plan.tiles))}, but the kernel's dimensions are {', '.join(names)}"
    if plan.swapped != problem.is_swapped:
        yield "only the operands of a single matmul or convolution can be swapped; clear that"
    if bool(plan.steps) == (plan.lanes is not None):
        yield "a plan needs either steps, for the matrix cores, or lanes; give one of them"
    elif plan.steps and len(plan.steps) != len(problem.products):
        yield f"there are {len(plan.steps)} steps, but the kernel has {len(problem.products)} contractions"
    if plan.all_subgroups * hardware.subgroup_size > _MOST_THREADS:
        yield (
            f"{plan.all_subgroups} subgroups of {hardware.subgroup_size} exceed a workgroup's "
            f"{_MOST_THREADS} threads; use fewer"
        )
    if problem.is_chain and plan.column_subgroups > 1:
        yield (
            f"column_subgroups is {plan.column_subgroups}, but a row of scores must stay in one subgroup; "
            "use 1"
        )
    if plan.lanes and plan.lanes.run & (plan.lanes.run - 1):
        yield f"the lanes' run is {plan.lanes.run}; use a power of two"
    if plan.buffers > (MOST_STAGES if plan.producers else MOST_COPIES if plan.pipelined else 2):
        yield (
            f"buffers is {plan.buffers}; use 0, 1 or 2, or up to {MOST_COPIES} with pipelined, or "
            f"{MOST_STAGES} with producers"
        )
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


def _transfers(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    names = [role.name for role in roles_of(problem, plan)]
    if plan.transfers and [transfer.operand for transfer in plan.transfers] != names:
        yield f"transfers must be for {', '.join(names)}, in that order; {_DERIVE}"
        return
    for role, transfer in zip(roles_of(problem, plan), plan.transfers, strict=False):
        if transfer.is_staged and (mistake := _transfer_mistake(problem, plan, role, transfer, hardware)):
            yield f"in the transfer of {role.name}, {mistake}; {_DERIVE}"


def _transfer_mistake(
    problem: Problem, plan: Plan, role: Role, transfer: Transfer, hardware: Hardware
) -> str | None:
    copy, paths, reads = copy_of(role.tile, plan, hardware), copy_paths_of(hardware), reads_of(hardware)
    if plan.producers and transfer.shared is None:
        return "a plan with producers must give the shared layout"
    if plan.producers and transfer.shared is not None and role.kind == "result":
        if transfer.shared.minor != copy.minor:
            return f"the shared layout's minor must be {copy.minor}, along which the tile is contiguous"
        return result_mistake(problem, plan, role, transfer, transfer.shared)
    if role.kind == "result":
        paths, reads = {PLAIN_COPY.name: PLAIN_COPY}, {PLAIN_READ.name: PLAIN_READ}
    if transfer.path not in paths:
        return f"the path is '{transfer.path}', but {hardware.arch} has {', '.join((DIRECT, *paths))}"
    if transfer.read not in reads:
        return f"the read is '{transfer.read}', but {hardware.arch} has {', '.join(reads)}"
    if transfer.minor != copy.minor:
        return f"minor is {transfer.minor}, but the tile is contiguous along dimension {copy.minor}"
    block, widest = (transfer.width, transfer.depth), VECTOR_BYTES // copy.element_bytes
    if any(widest % size for size in block) or not copy.takes(*block):
        return f"width and depth must be powers of two up to {widest} that divide the tile {list(copy.shape)}"
    most_copies = MOST_STAGES if plan.producers else MOST_COPIES if role.kind == "streams" else 1
    if transfer.copies > most_copies or (transfer.reread and role.kind != "stays"):
        return (
            f"only an operand that streams may have more copies than one, up to {MOST_COPIES}, and only one "
            "that stays may be reread"
        )
    shared = transfer.shared or copy.plain_buffer()
    if (shared.shape, shared.element_bytes) != (copy.shape, copy.element_bytes):
        return (
            f"the shared layout must have the shape {list(copy.shape)} and {copy.element_bytes} element_bytes"
        )
    if shared.flaw:
        return f"the shared layout cannot hold the tile: {shared.flaw}"
    path = paths[transfer.path]
    if path.is_async and not (role.tile.is_copy and shared.minor == copy.minor):
        return f"{path.name} takes only a tile that is loaded as it is, and cannot transpose it"
    if transfer.page not in (0, page := role.tile.lookup(copy.shape)):
        return f"page is {transfer.page}, but must be {page} for this operand in tiles of this size"
    obstacle = path.page_obstacle(role.tile.page_in(copy.shape), shared)
    if obstacle := obstacle or path.obstacle(copy.layout(*block), shared, role.tile.run, hardware):
        return f"{path.name} cannot be used, as {obstacle}"
    obstacle = reads[transfer.read].obstacle(anchor_of(problem, plan, role), shared)
    return obstacle and f"{transfer.read} cannot be used, as {obstacle}"


def _roles(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    return (f"{mistake}; {_DERIVE}" for mistake in role_movement(problem, plan, hardware))


def _schedule(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    plan = spelt_out(problem, plan, hardware)
    assert plan.schedule is not None
    places = {
        (task.action, task.subject): (place, task.ahead) for place, task in enumerate(plan.schedule.tasks)
    }
    products = [str(number + 1) for number in range(len(problem.products))]
    roles = [
        role
        for role in roles_of(problem, plan)
        if role.kind == "streams" and plan.transfer(role.name).is_staged
    ]
    names, fetches = [role.name for role in roles], plan.schedule.subjects("fetch")
    leaders = [task.subject for task in plan.schedule.tasks if task.action == "multiply" and task.ahead]
    order = plan.schedule.subjects("multiply")
    if sorted(order) != products or not _is_sorted(number for number in order if number not in leaders):
        yield f"the schedule must multiply {', '.join(products)} once each, and in that order; {_DERIVE}"
        return
    for number in leaders:
        is_scores = problem.products[int(number) - 1].gives_scores
        if not is_scores or f"B{number}" not in names or places["multiply", number][1] > 1:
            yield (
                f"the schedule multiplies {number} ahead, but only a product of scores whose B is staged can "
                f"run ahead, and by one step; {_DERIVE}"
            )
            return
    can_stagger = family_of(hardware).can_stagger and problem.is_chain and plan.subgroups > 1
    if plan.schedule.staggered and not can_stagger and not plan.producers:
        yield "only attention on 2 or more subgroups of CDNA can be staggered; clear ping_pong and staggered"
    has_stray_fetch = len(set(fetches) & set(names)) < len(fetches)
    if sorted(plan.schedule.subjects("write")) != sorted(names) or has_stray_fetch:
        yield (
            f"the schedule must write each staged operand that streams once ({', '.join(names) or 'none'}), "
            f"and may fetch each once; {_DERIVE}"
        )
        return
    for role in roles:
        transfer, (place, ahead) = plan.transfer(role.name), places["write", role.name]
        used_at, used_ahead = places["multiply", products[role.product]]
        # The buffer holds the tiles from this step's, until it is used, to the one that is written.
        if not 0 < ahead - used_ahead + (place < used_at) <= transfer.copies:
            yield (
                f"the schedule writes {role.name} when its buffer has no room, or too late; write it before "
                "its product needs it, and at most as many products early as it has copies"
            )
        if role.name in fetches and (
            COPY_PATHS[transfer.path].is_async or places["fetch", role.name][1] != ahead + 1
        ):
            yield (
                f"the schedule can fetch {role.name} only on the path {PLAIN_COPY.name}, and a step further "
                f"ahead than it writes it; {_DERIVE}"
            )


def _is_sorted(numbers: Iterable[str]) -> bool:
    return all(first < second for first, second in itertools.pairwise(numbers))


def _resources(problem: Problem, plan: Plan, hardware: Hardware) -> Iterator[str]:
    plan = spelt_out(problem, plan, hardware)
    needs = needs_of(problem, plan, hardware)
    registers, shared = needs.registers(plan), needs.shared_bytes(plan)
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
