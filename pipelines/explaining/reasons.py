"""Adds to a kernel who chose its layouts and why, and what is likely to limit it."""

from __future__ import annotations

from dataclasses import replace

from layout_passes.dialect.hardware import Hardware
from layout_passes.pipelines.explaining.from_plan import with_plan
from layout_passes.pipelines.explaining.model import Estimated, KernelReport, Measured, NamedIntrinsic
from layout_passes.pipelines.explaining.records import KernelInput, ReadRecord
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.result import Planning
from layout_passes.planning.problem import ROWS, Problem
from layout_passes.planning.suitability import is_matrix_product, mma_obstacle


def with_reasons(
    kernel: KernelReport, record: ReadRecord, measured: Measured | None, options: CompileOptions
) -> KernelReport:
    dispatch = record.dispatch
    notes = (*kernel.notes, *_notes(kernel, dispatch, measured))
    kernel = replace(kernel, measured=measured, notes=notes, split=dispatch.split, merge=dispatch.merge)
    if record.planning is not None:
        kernel = _planned(with_plan(kernel, record.planning, dispatch, options), record.planning, options)
    elif record.config_origin == "planner":
        why = "It has no contraction, so the planner laid it out for wide accesses, and ranked nothing."
        merges = "It merges the parts of an attention whose keys are split. " * bool(kernel.merge)
        kernel = replace(kernel, chosen_by="planner", why=merges + why)
    else:
        kernel = _configured(kernel, record, options)
    if measured and measured.vector_spills:
        basis = f"the code object spills {measured.vector_spills} vector registers to memory"
        return replace(kernel, estimated=replace(kernel.estimated, bottleneck="register spills", basis=basis))
    return kernel


def _notes(kernel: KernelReport, dispatch: KernelInput, measured: Measured | None) -> list[str]:
    notes = []
    if measured is None and dispatch.hardware and dispatch.hardware.dialect == "nvvm":
        notes.append(
            f"Nothing is measured for {kernel.target}: IREE emits PTX, and NVIDIA's driver allocates "
            "registers only when it loads the kernel."
        )
    elif measured is None:
        notes.append(f"Nothing is measured: no code object for {kernel.target or 'this target'} can be read.")
    if kernel.contractions and not kernel.anchors:
        note = (
            f"IREE's {kernel.pipeline} pipeline places no anchors, so there are no layouts of whole tiles to "
            "show."
        )
        if dispatch.problem and dispatch.hardware:
            path = "tile" if mma_obstacle(dispatch.problem, dispatch.hardware) else "mma"
            note += f" --kernel={path} gives the kernel to the planner, which places them."
        notes.append(note)
    return notes


def _planned(kernel: KernelReport, planning: Planning, options: CompileOptions) -> KernelReport:
    if options.disabled_passes:
        note = (
            f"The kernel was compiled without {', '.join(sorted(options.disabled_passes))}. Its transfers, "
            "schedule and estimates are shown as planned, with every pass on."
        )
        kernel = replace(kernel, notes=(*kernel.notes, note))
    if planning.decision.chosen.plan.swapped:
        note = "The operands are swapped, so a tile's M is the program's N, and its N the program's M."
        kernel = replace(kernel, notes=(*kernel.notes, note))
    obstacle = planning.decision.obstacle
    if planning.decision.chosen.plan.lanes and obstacle is None:
        if planning.is_given:
            obstacle = "the plan file asks for the plain kernel"
        elif options.forced_kernel == "tile":
            obstacle = "--kernel=tile asks for the plain kernel"
        else:
            obstacle = _too_thin(planning.problem, ROWS)
    how = "It follows that plan." if planning.is_given else "It took the best plan by its cost model."
    return replace(
        kernel,
        chosen_by="plan file" if planning.is_given else "planner",
        why=f"The planner has this kernel because {planning.why}. {how}",
        obstacle=obstacle,
    )


def _too_thin(problem: Problem, name: str) -> str:
    """The letters are those of the first contraction."""
    first = problem.products[0]
    letter = {ROWS: "M", first.produced: "N", first.reduced: "K"}.get(name, name)
    return (
        f"with {letter} = {problem.extent(name).typical} a matrix instruction would be mostly padding; "
        "the planner uses one with --kernel=mma"
    )


def _configured(kernel: KernelReport, record: ReadRecord, options: CompileOptions) -> KernelReport:
    dispatch, is_users = record.dispatch, record.config_origin == "user"
    on_cores = any(each.intrinsic for each in kernel.contractions)
    if is_users:
        why = "Your config or tuning spec sets this kernel's tiles, so nothing was ranked."
    elif options.configs == "iree":
        why = "IREE's heuristics chose the config, as --configs=iree asks. They report no runners-up."
    elif kernel.merge and not kernel.contractions:
        why = "It merges the parts of an attention whose keys are split. IREE's heuristics chose its config."
    elif not kernel.contractions:
        why = "IREE's heuristics chose the config, as the kernel has no contraction to plan."
    elif dispatch.unplannable:
        why = (
            f"IREE's heuristics chose the config. The planner cannot take the kernel: {dispatch.unplannable}."
        )
    elif record.why_irees:
        why = f"IREE's heuristics chose the config. The planner left it alone, as {record.why_irees}."
    elif on_cores:
        why = "IREE's heuristics chose the config. It uses the matrix cores, so the planner left it alone."
    else:
        why = "IREE's heuristics chose the config, and the planner did not take the kernel over."
    obstacle, estimated = None, Estimated()
    if kernel.contractions and not on_cores and not (kernel.measured and kernel.measured.loop.matrix):
        obstacle = "your config has no mma_kind" if is_users else _obstacle(dispatch)
    if kernel.measured and dispatch.hardware:
        estimated = _from_instructions(kernel, kernel.measured, dispatch.hardware)
    return replace(
        kernel, chosen_by="user" if is_users else "iree", why=why, obstacle=obstacle, estimated=estimated
    )


def _obstacle(dispatch: KernelInput) -> str:
    """The planner's answer, for a kernel whose config is IREE's."""
    problem, irees = dispatch.problem, "IREE's heuristics chose no matrix instruction"
    if problem is None or dispatch.hardware is None:
        return f"{irees}, and the planner cannot take the kernel: {dispatch.unplannable}"
    if obstacle := mma_obstacle(problem, dispatch.hardware):
        return obstacle
    if not is_matrix_product(problem):
        return _too_thin(problem, min(problem.extents, key=lambda each: each[1].typical)[0])
    return f"{irees}; the planner would"


def _from_instructions(kernel: KernelReport, measured: Measured, hardware: Hardware) -> Estimated:
    """The busiest unit, if each SIMD runs one step of the main loop at the hardware's peak rates."""
    loop, lanes = measured.loop, (kernel.subgroup_size or hardware.subgroup_size) * hardware.simds
    intrinsic = next((each.intrinsic for each in kernel.contractions if each.intrinsic), None)
    plain = loop.vector - loop.transcendental
    cycles = {
        "vector arithmetic": plain * hardware.alu_cycles + loop.transcendental * hardware.exp_cycles,
        "shared memory": loop.shared_bytes_per_lane * lanes / hardware.shared_bytes_per_cycle,
    }
    if isinstance(intrinsic, NamedIntrinsic):  # Its rate is not known.
        return Estimated()
    if intrinsic is not None:
        if (rate := dict(hardware.flops_per_cycle).get(intrinsic.operand_bits)) is None:
            return Estimated()
        flops = 2 * intrinsic.blocks * intrinsic.m * intrinsic.n * intrinsic.k
        share = 2 if intrinsic.is_virtual else 1  # A virtual intrinsic is two instructions.
        cycles["matrix cores"] = loop.matrix * flops / share / rate
    else:
        # Without matrix instructions little is reused, so loads come from memory and not from a cache.
        per_cycle = hardware.memory_gb_per_s / hardware.clock_ghz / hardware.units
        cycles["global memory"] = loop.global_bytes_per_lane * lanes / per_cycle
    terms = ", ".join(f"{unit} {count:,.0f}" for unit, count in cycles.items())
    return Estimated(
        max(cycles, key=cycles.__getitem__), f"cycles of those instructions at peak rates: {terms}"
    )
