"""What the planner's record says of a kernel: its sizes, how its work is divided, and the ranking.

The planner sees split keys as a larger batch and a band: 128 heads in 32 parts are a batch of 4096 that keeps
1/32 of its scores. The program has neither, so both are taken out again here.
"""

from __future__ import annotations

from dataclasses import replace

from layout_passes.dialect.hardware import Hardware
from layout_passes.pipelines.explaining.model import (
    BusyCycles,
    CandidateReport,
    Estimated,
    KernelReport,
    RoleReport,
    Sizes,
    TiledSize,
    WorkDivision,
)
from layout_passes.pipelines.explaining.records import KernelInput
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.result import Planning
from layout_passes.planning.plan import roles_of
from layout_passes.planning.problem import ROWS, STREAM, Problem, Role
from layout_passes.planning.runners_up import Candidate, comparable_time, differences

_SKIPPING_PASS = "skip-masked-tiles"  # Importing the pass would load IREE.


def with_plan(
    kernel: KernelReport, planning: Planning, dispatch: KernelInput, options: CompileOptions
) -> KernelReport:
    assert dispatch.hardware is not None
    work, decision = _work(kernel, planning, dispatch, options), planning.decision
    chosen, *runners_up = (
        _candidate(each, planning, dispatch.hardware) for each in (decision.chosen, *decision.runners_up)
    )
    estimated = Estimated(chosen.bottleneck, "the planner's cost model", chosen, tuple(runners_up))
    kernel = replace(kernel, work=work, estimated=estimated)
    if len(kernel.contractions) != len(planning.problem.products):
        return kernel
    if dispatch.sizes and len(kernel.contractions) == 1:
        return replace(kernel, contractions=(replace(kernel.contractions[0], sizes=dispatch.sizes),))
    sizes = {each.name: each.size for each in work.sizes}
    stream, repeats = sizes[STREAM], sizes.get("repeats", 1)
    sizes[STREAM] = None if stream is None or repeats is None else stream * repeats
    contractions = (
        replace(
            each, sizes=Sizes(sizes["batch"], sizes[ROWS], sizes[product.produced], sizes[product.reduced])
        )
        for each, product in zip(kernel.contractions, planning.problem.products, strict=True)
    )
    return replace(kernel, contractions=tuple(contractions))


def _work(
    kernel: KernelReport, planning: Planning, dispatch: KernelInput, options: CompileOptions
) -> WorkDivision:
    problem, plan = planning.problem, planning.decision.chosen.plan
    batch = problem.batch // (dispatch.split.parts if dispatch.split else 1)
    sizes = [TiledSize("batch", None if dispatch.has_dynamic_batch else batch, batch, 1, "workgroups")]
    for name, extent in problem.extents:
        over = "steps" if name == STREAM else "nothing" if name in problem.heads else "workgroups"
        sizes.append(TiledSize(name, extent.size, extent.typical, plan.tile(name), over))
    if problem.repeats > 1:
        repeats = None if dispatch.has_dynamic_repeats else problem.repeats
        sizes.append(TiledSize("repeats", repeats, problem.repeats, 1, "steps"))
    return WorkDivision(
        sizes=tuple(sizes),
        band_keeps=problem.density if problem.density < 1 and not dispatch.split else None,
        skips_tiles=_SKIPPING_PASS not in options.disabled_passes,
        mask_bytes=problem.mask_bytes,
        key_mask_bytes=dispatch.key_mask_bytes,
        spare_registers=0 if planning.is_given else dispatch.spare_registers,
        roles=tuple(_role(role, problem, kernel) for role in roles_of(problem, plan)),
    )


def _role(role: Role, problem: Problem, kernel: KernelReport) -> RoleReport:
    # Results with the same columns are told apart only by their numbers.
    is_clear = len(kernel.contractions) == len(problem.products) and (
        role.side < 2 or (role.kind == "result" and len(problem.results) == 1)
    )
    anchor = kernel.contractions[role.product].operands[role.side] if is_clear else None
    return RoleReport(role.name, anchor, role.kind, role.tile.dims, role.tile.element_bytes)


def _candidate(candidate: Candidate, planning: Planning, hardware: Hardware) -> CandidateReport:
    terms, best = candidate.estimate, planning.decision.chosen
    cycles, simds = candidate.launch_cycles(planning.problem), hardware.units * hardware.simds
    relative_cost = terms.microseconds / best.estimate.microseconds
    if candidate.plan.producers != best.plan.producers:
        relative_cost = comparable_time(candidate) / comparable_time(best)
    return CandidateReport(
        plan=candidate.plan,
        relative_cost=round(relative_cost, 3),
        mma_cycles=round(terms.mma_cycles, 1),
        alu_cycles=round(terms.alu_cycles, 1),
        shared_cycles=round(terms.shared_cycles, 1),
        registers=terms.registers,
        shared_bytes=terms.shared_bytes,
        subgroups_per_simd=terms.subgroups_per_simd,
        workgroups=terms.workgroups,
        fill=round(terms.fill, 3),
        bottleneck=terms.bottleneck,
        lost_because=candidate.reason or None,
        steps=round(candidate.steps(planning.problem), 1),
        busy_cycles=BusyCycles(
            matrix=round(cycles["matrix cores"] / simds, 1),
            vector=round(cycles["vector arithmetic"] / simds, 1),
            shared=round(cycles["shared memory"] / hardware.units, 1),
        ),
        differences=differences(candidate.plan, best.plan),
    )
