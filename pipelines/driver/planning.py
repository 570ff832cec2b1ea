"""The stages of `--configs=auto`: which kernels the planner takes, and the passes that those go through."""

from __future__ import annotations

from layout_passes.anchoring.anchor_layouts import AnchorLayouts
from layout_passes.base import walk
from layout_passes.diagnostics import Diagnostic, LayoutError, Severity
from layout_passes.dialect.fused_attention import was_fused
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.key_split import merged_parts
from layout_passes.dialect.merged import has_merged
from layout_passes.dialect.target import target_of
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.main_op import main_op
from layout_passes.graph.dissolve_regions import DissolveRegions
from layout_passes.graph.fuse_gathers import FuseGathers
from layout_passes.graph.fuse_masks import FuseMasks
from layout_passes.graph.score_indices import PinScoreIndices, is_score_index
from layout_passes.graph.split_cache import SplitCache
from layout_passes.graph.stored_masks import WarnStoredMasks
from layout_passes.guards.verify_layouts import VerifyLayouts
from layout_passes.importing.torch_ops import operator_name
from layout_passes.ir.kernel import KernelContext
from layout_passes.ir.names import ATTENTIONS, ONLINE_ATTENTION, REGION
from layout_passes.ir.walking import ops_named
from layout_passes.pipelines.driver.compilation import Compilation
from layout_passes.pipelines.driver.irees_configs import bars_of
from layout_passes.pipelines.driver.kernels import Kernel
from layout_passes.pipelines.driver.messages import FusionLimit, MergeLimit, PlannerLimit
from layout_passes.pipelines.result import Planning
from layout_passes.planning.bar import Bar
from layout_passes.planning.planner import NoPlan, Preferences
from layout_passes.planning.suitability import is_long_matvec, is_matrix_product, mma_obstacle
from layout_passes.planning.transfers import with_plain_loads
from layout_passes.registry import ON_THREADS, ON_TILES
from layout_passes.repairs.several_results import also_writes_broadcast
from layout_passes.repairs.slices import strided_slices
from layout_passes.tiling.launch_limits import Limit, check_at_launch
from layout_passes.tiling.plan_kernels import Tileable, unused_plans
from layout_passes.tiling.transfers import WideLoads
from layout_passes.tiling.workloads import note_ordinals, restore_ordinals

_NO_MATRIX_INSTRUCTIONS = "IREE's config for it has no matrix instructions"
_NO_WORSE = "its plan moves no more through global and shared memory than IREE's config does"


def is_planning(compilation: Compilation) -> bool:
    return compilation.options.configs == "auto"


def has_planned(compilation: Compilation) -> bool:
    return any(kernel.is_planned for kernel in compilation.kernels())


def may_have_attention(compilation: Compilation) -> bool:
    """Before input conversion attention goes by many names, and all of them contain that word."""
    names = (operator_name(op).lower() for op in walk(compilation.module))
    return is_planning(compilation) and any("attention" in name for name in names)


def may_read_score_indices(compilation: Compilation) -> bool:
    return is_planning(compilation) and any(map(is_score_index, walk(compilation.module)))


def has_regions(compilation: Compilation) -> bool:
    return is_planning(compilation) and any(op.name == REGION for op in walk(compilation.module))


def dissolve_regions(compilation: Compilation) -> None:
    for remark in DissolveRegions().warnings(compilation.module):
        compilation.report(remark)
    compilation.apply_to_module(DissolveRegions())


def pin_score_indices(compilation: Compilation) -> None:
    compilation.apply_to_module(PinScoreIndices(old_kernels=compilation.plan_file.has_old_kernels))


def rewrite_graph(compilation: Compilation) -> None:
    attention = ops_named(compilation.module, *ATTENTIONS)
    if attention and compilation.spec_mentions("attention"):
        message = (
            "the tuning spec names attention ops, so their dispatches stay as IREE formed them, for it "
            "to match: masks are built in memory, and no cache is split"
        )
        compilation.report(Diagnostic.at(attention[0].location, message, severity="remark"))
        return
    if not compilation.plan_file.has_old_kernels:
        compilation.apply_to_module(FuseGathers())
    compilation.apply_to_module(FuseMasks())
    if FuseMasks.name not in compilation.options.disabled_passes:
        for warning in WarnStoredMasks().warnings(compilation.module):
            compilation.report(warning)
    given = compilation.plan_file
    compilation.apply_to_module(SplitCache(units=given.units, old_kernels=given.has_old_kernels))


def note_workloads(compilation: Compilation) -> None:
    note_ordinals(compilation.module)


def restore_workloads(compilation: Compilation) -> None:
    restore_ordinals(compilation.module)


def plan_kernels(compilation: Compilation) -> None:
    undecided, limits = [], {}
    for kernel in compilation.kernels():
        with compilation.working_on(kernel, "planning"):
            tileable = _tileable(compilation, kernel)
            if tileable is None:
                continue
            if why := _reason_to_plan(compilation, kernel, tileable):
                limits[kernel.key] = _plan(compilation, kernel, tileable, why)
            else:
                undecided.append((kernel, tileable))
    compilation.offer([kernel for kernel, _ in undecided])
    undecided = [pair for pair in undecided if pair[0].key not in compilation.left_to_iree]
    products = [
        pair
        for pair in undecided
        if is_matrix_product(pair[1].structure.problem) and not _is_irees_mxfp4(*pair)
    ]
    bars = bars_of(compilation, [kernel for kernel, _ in products])
    for kernel, tileable in products:
        with compilation.working_on(kernel, "planning"):
            problem = tileable.structure.problem
            # LLVM can take minutes over IREE's own kernel for integers that no matrix instruction takes.
            is_integer = problem.products[0].type.startswith("i")
            obstacle = mma_obstacle(problem, tileable.hardware)
            if kernel.key in bars:
                if not obstacle and _has_plan(compilation, kernel, tileable, bars[kernel.key]):
                    limits[kernel.key] = _plan(compilation, kernel, tileable, _NO_WORSE, bars[kernel.key])
            elif obstacle and not is_integer:
                _warn_off_matrix_cores(compilation, kernel, tileable, obstacle)
            else:
                limits[kernel.key] = _plan(compilation, kernel, tileable, _NO_MATRIX_INSTRUCTIONS)
    check_at_launch(compilation.module, limits)
    if given := compilation.plan_file.plans:
        for error in unused_plans(given, compilation.module, str(compilation.options.plan)):
            compilation.report(error)


def _tileable(compilation: Compilation, kernel: Kernel) -> Tileable | None:
    """None for a kernel that is not the planner's to take. It says so where a user would expect otherwise."""
    target = target_of(kernel.function)
    # Where it was timed, `tile-rows` takes the row sums.
    with_dots = compilation.plans_row_sums and not (isinstance(target, Hardware) and target.is_timed)
    op = main_op(kernel.function, with_dots)
    if op is None or target is None:
        return None

    def say(severity: Severity, message: str) -> None:
        compilation.report(Diagnostic.at(op.location, f"kernel '{kernel.name}' {message}", severity=severity))

    has_plan = compilation.plan_file.plan_for(kernel.name, target.arch) is not None
    if kernel.key in compilation.user_configured:
        check_is_not_fused(kernel, "the tuning spec then matches it")
        if has_plan or _is_forced(compilation):
            say("warning", "has a config of its own, which wins over --plan, --kernel and --intrinsic")
        return None
    try:
        return Tileable.of(kernel.function, with_dots)
    except Unsupported as reason:
        check_is_not_fused(kernel, reason)
        compilation.unplannable[kernel.key] = str(reason)
        if has_plan or _is_forced(compilation):
            say(
                "error",
                f"cannot be planned as asked, because {reason}; drop --plan, --kernel and --intrinsic",
            )
        elif op.name in ATTENTIONS:
            say("warning", f"keeps IREE's config, and may miss the matrix cores, because {reason}")
        elif (hardware := KernelContext.of(kernel.function).hardware) and hardware.is_timed:
            say("warning", f"keeps IREE's config, which is slower, as {reason}")
        return None


def check_is_not_fused(kernel: Kernel, obstacle: Exception | str) -> None:
    """For a kernel that cannot be planned. The error makes the driver try again without what formed it."""
    if has_merged(walk(kernel.function)):
        message = f"kernel '{kernel.name}' was merged from others, and cannot be planned, because {obstacle}"
        raise LayoutError([MergeLimit(**vars(Diagnostic.at(kernel.function.location, message)))]) from None
    for op in filter(was_fused, ops_named(kernel.function, *ATTENTIONS)):
        message = f"this attention is spelt out, and cannot be planned as one kernel, because {obstacle}"
        raise LayoutError([FusionLimit(**vars(Diagnostic.at(op.location, message)))]) from None


def _is_forced(compilation: Compilation) -> bool:
    return compilation.options.forced_kernel != "auto" or compilation.options.intrinsic is not None


def _reason_to_plan(compilation: Compilation, kernel: Kernel, tileable: Tileable) -> str | None:
    if compilation.plan_file.plan_for(kernel.name, tileable.hardware.arch) is not None:
        return "the plan file names it"
    if tileable.structure.problem.is_chain:
        return "it is attention"
    if _is_forced(compilation):
        return "--kernel or --intrinsic asks for it"
    if has_merged(walk(kernel.function)):
        return "it was merged from several dispatches, or split from one"
    if strided_slices(kernel.function):
        return "IREE can drop the strides of its slices"
    if also_writes_broadcast(kernel.function):
        return "IREE can race on its results, of which one is a broadcast"
    problem, hardware = tileable.structure.problem, tileable.hardware
    is_worth_it = is_matrix_product(problem) or is_long_matvec(problem)
    if hardware.is_timed and is_worth_it and not mma_obstacle(problem, hardware):
        why = "it is a matmul or a convolution, for which plans are faster than IREE's configs"
    elif problem.packed_operands and is_matrix_product(problem) and not _is_irees_mxfp4(kernel, tileable):
        why = "it has quantised operands, which IREE would widen before they reach shared memory"
    else:
        return compilation.lessons.taken_over.get(kernel.name)
    if _has_plan(compilation, kernel, tileable):
        return why
    obstacle = compilation.left_to_iree[kernel.key]
    message = f"kernel '{kernel.name}' keeps IREE's config, which is slower, as {obstacle}"
    compilation.report(Diagnostic.at(tileable.location, message, severity="warning"))
    return compilation.lessons.taken_over.get(kernel.name)


def _is_irees_mxfp4(kernel: Kernel, tileable: Tileable) -> bool:
    """Written so, it gets a scaled matrix instruction from IREE too, in a config that sets no bar."""
    is_scaled = tileable.structure.problem.products[0].is_scaled
    return is_scaled and bool(ops_named(kernel.function, "arith.scaling_extf"))


def _has_plan(compilation: Compilation, kernel: Kernel, tileable: Tileable, bar: Bar | None = None) -> bool:
    """Whether one can be launched, and clears the `bar`. Notes the reason if none does."""
    try:
        tileable.limits(tileable.decide(_preferences(compilation, kernel, tileable, bar)).chosen.plan)
    except (NoPlan, Unsupported) as reason:
        compilation.left_to_iree[kernel.key] = str(reason)
        return False
    return True


def _preferences(
    compilation: Compilation, kernel: Kernel, tileable: Tileable, bar: Bar | None
) -> Preferences:
    options, spare = compilation.options, compilation.lessons.spare_registers.get(kernel.name, 0)
    is_merge = any(merged_parts(op) is not None for op in ops_named(kernel.function, ONLINE_ATTENTION))
    if is_merge or (compilation.plans_row_sums and tileable.structure.problem.is_dots):
        return Preferences("tile", None, spare, merges_parts=is_merge)
    intrinsic = Intrinsic.named(options.intrinsic) if options.intrinsic else None
    return Preferences(options.forced_kernel, intrinsic, spare, compilation.typical_length, bar)


def _plan(
    compilation: Compilation, kernel: Kernel, tileable: Tileable, why: str, bar: Bar | None = None
) -> list[Limit]:
    """Returns what the host must check before it launches the kernel."""
    options, arch = compilation.options, tileable.hardware.arch
    if (given := compilation.plan_file.plan_for(kernel.name, arch)) is not None:
        decision = tileable.accept(given, str(options.plan))
    else:
        try:
            decision = tileable.decide(_preferences(compilation, kernel, tileable, bar))
        except NoPlan as reason:
            check_is_not_fused(kernel, reason)
            remedy = (
                "use --kernel=auto or --kernel=tile, without --intrinsic"
                if _is_forced(compilation)
                else "use --configs=iree"
            )
            message = f"kernel '{kernel.name}' cannot be planned: {reason}; {remedy}"
            limit = PlannerLimit(**vars(Diagnostic.at(tileable.location, message)), reason=str(reason))
            raise LayoutError([limit]) from None
    if decision.obstacle:
        _warn_off_matrix_cores(compilation, kernel, tileable, decision.obstacle)
    plan = decision.chosen.plan
    problem = tileable.structure_for(plan).problem
    try:
        if WideLoads.name in options.disabled_passes:
            plan = with_plain_loads(problem, plan, tileable.hardware)
        limits = tileable.tile(plan)
    except Unsupported as reason:
        check_is_not_fused(kernel, reason)
        message = f"kernel '{kernel.name}' cannot run: {reason}"
        raise LayoutError([Diagnostic.at(tileable.location, message)]) from None
    compilation.describe(kernel)
    has_scratch = any(transfer.is_bulk for transfer in plan.transfers)
    planning = Planning(tileable.hardware, problem, decision, why, given is not None, has_scratch)
    compilation.record(kernel, planning=planning)
    return limits


def _warn_off_matrix_cores(
    compilation: Compilation, kernel: Kernel, tileable: Tileable, obstacle: str
) -> None:
    message = f"kernel '{kernel.name}' does not use the matrix cores: {obstacle}"
    compilation.report(Diagnostic.at(tileable.location, message, severity="warning"))


def anchor_planned(compilation: Compilation) -> None:
    """Anchors and verifies the tiles, and then improves how they are moved."""
    kernels = compilation.apply(AnchorLayouts(), _planned(compilation))
    for a_pass in (VerifyLayouts(), *ON_TILES):
        kernels = compilation.apply(a_pass, kernels)


def distribute_planned(compilation: Compilation) -> None:
    kernels = _planned(compilation)
    for kernel in kernels:
        compilation.describe(kernel)
        compilation.record(kernel, anchors=kernel.count_anchors())
    for a_pass in ON_THREADS:
        kernels = compilation.apply(a_pass, kernels)


def _planned(compilation: Compilation) -> list[Kernel]:
    return [kernel for kernel in compilation.kernels("VectorDistribute") if kernel.is_planned]
