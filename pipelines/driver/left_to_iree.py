"""The stages for what IREE compiles itself: the kernels that the planner did not take, and integers."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from layout_passes.anchoring.attention_loops import AttentionLoops, attentions
from layout_passes.base import functions, walk
from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.target import target_of, with_plain_capability
from layout_passes.formula.main_op import main_op
from layout_passes.graph.dispatches import hardware_of, has_user_config
from layout_passes.graph.score_indices import is_score_index
from layout_passes.importing.torch_ops import operator_name
from layout_passes.pipelines.driver.compilation import Compilation
from layout_passes.pipelines.driver.kernels import Kernel
from layout_passes.pipelines.driver.planning import is_planning
from layout_passes.repairs.accumulators import padded_accumulations, sum_into_zeros
from layout_passes.repairs.arguments import KeepArguments
from layout_passes.repairs.attention_limits import SCORE_INDICES, head_problems, loop_problems, reads_indices
from layout_passes.repairs.broadcasts import KeepBroadcasts
from layout_passes.repairs.dynamic_results import private_tiles
from layout_passes.repairs.integers import REMAINDERS, KeepProductsWrapped, MendRemainders, WidenHostIntegers
from layout_passes.repairs.scans import launch_without_race
from layout_passes.repairs.several_results import also_writes_broadcast
from layout_passes.repairs.slices import MendReversals, MendSlices
from layout_passes.repairs.softmax import convert_maximum, mend_softmax, softmax_faults, wants_natural_maximum
from layout_passes.repairs.subgroup_sums import keep_to_one_subgroup

_REMAINDER_OPS = (*REMAINDERS, "torch.aten.remainder", "torch.aten.fmod", "onnx.Mod")
_LEAVE_OUT = "leave out --configs=iree"
_OTHER_TARGET = f"it knows only {', '.join(HARDWARE)}, through ROCm and CUDA"


def screen_score_indices(compilation: Compilation) -> None:
    """This cannot wait for the kernels: IREE may merge the loops first, and then fail on the indices."""
    # A function inside an executable is a kernel already, and is screened with the others.
    for function in (each for each in functions(compilation.module) if each.parent == compilation.module):
        for attention in filter(reads_indices, attentions(function)):
            if not is_planning(compilation):
                _warn(compilation, attention.op, f"this attention may be wrong: {SCORE_INDICES}")
            elif hardware_of(function) is None:
                compilation.report(_indices_error(attention, _OTHER_TARGET))
            elif has_user_config(attention.op):
                compilation.report(_indices_error(attention, None))


def has_score_indices(compilation: Compilation) -> bool:
    return any(map(is_score_index, walk(compilation.module)))


def prepare_for_fusion(compilation: Compilation) -> None:
    """For what IREE gets wrong as it forms dispatches, which no kernel shows afterwards."""
    if is_planning(compilation):
        compilation.apply_to_module(KeepBroadcasts())
        compilation.apply_to_module(MendReversals())
        return
    for host in functions(compilation.module):
        for op, _ in KeepBroadcasts.affected(host):
            _warn(
                compilation, op, "IREE can mix up the head and the keys where part of either is a broadcast"
            )
        for op in MendReversals.affected(host):
            _warn(compilation, op, "IREE can drop a slice that reverses or repeats a whole axis")


def keep_arguments(compilation: Compilation) -> None:
    compilation.apply_to_module(KeepArguments())


def screen_kernels(compilation: Compilation) -> None:
    """Refuses what IREE would die on or miscompile, and says whose config each kernel will have."""
    kernels = [kernel for kernel in compilation.kernels() if not kernel.is_planned]
    # IREE may take the worker down with it, so the caller learns now what to say then.
    compilation.advise({k.name: _advice(compilation, k) for k in kernels if target_of(k.function)})
    for kernel in kernels:
        if _is_native(kernel) and also_writes_broadcast(kernel.function):
            fault = "IREE can race on this kernel's results, of which one is a broadcast"
            remedy = "compute that one in a dispatch of its own" if is_planning(compilation) else _LEAVE_OUT
            compilation.report(
                Diagnostic.at(kernel.function.location, f"{fault}; {remedy}", severity="warning")
            )
        for attention in attentions(kernel.function):
            with compilation.working_on(kernel, "screening"), attention.op.location:
                _screen(compilation, kernel, attention)


def _screen(compilation: Compilation, kernel: Kernel, attention: AttentionLoops) -> None:
    has_config = kernel.key in compilation.user_configured
    problems = [*loop_problems(attention), *head_problems(attention, has_config)]
    if _is_native(kernel) and (problem := next(iter(problems), None)):
        raise LayoutError([Diagnostic.at(attention.op.location, problem)])
    if reads_indices(attention) and is_planning(compilation):
        raise LayoutError([_indices_error(attention, _obstacle(compilation, kernel))])
    if wants_natural_maximum(attention) and is_planning(compilation):
        convert_maximum(attention)
    elif wants_natural_maximum(attention):
        _warn(
            compilation, attention.op, "IREE ignores use_exp2 = false, and keeps the maximum in units of log2"
        )


def mend_attention(compilation: Compilation) -> None:
    """After IREE has configured the kernels, so that a tuning spec has seen them as they were."""
    for kernel in compilation.kernels():
        for attention in attentions(kernel.function):
            if not is_planning(compilation):
                for fault in softmax_faults(attention):
                    _warn(compilation, attention.op, fault)
                continue
            with compilation.working_on(kernel, "mending the attention of"), attention.op.location:
                mend_softmax(attention)
                if compilation.has_irees_config(kernel):
                    keep_to_one_subgroup(kernel.function, attention)


def mend_slices(compilation: Compilation) -> None:
    mend, kernels = MendSlices(), [kernel for kernel in compilation.kernels() if not kernel.is_planned]
    if is_planning(compilation):
        compilation.apply(mend, [kernel for kernel in kernels if _is_native(kernel)])
        return
    for op, mistake in (each for kernel in kernels for each in mend.mistakes_of_iree(kernel.function)):
        _warn(compilation, op, mistake)


def may_have_remainders(compilation: Compilation) -> bool:
    names = {operator_name(op) for op in walk(compilation.module)}
    return is_planning(compilation) and any(name.startswith(_REMAINDER_OPS) for name in names)


def mend_remainders(compilation: Compilation) -> None:
    compilation.apply_to_module(MendRemainders())


def mend_integers(compilation: Compilation) -> None:
    """Again for remainders, as IREE and the planner have added their own."""
    if is_planning(compilation):
        compilation.apply_to_module(MendRemainders())
        compilation.apply_to_module(WidenHostIntegers())
        kernels = (kernel for kernel in compilation.kernels() if not kernel.is_planned)
        compilation.apply(
            KeepProductsWrapped(), [k for k in kernels if k.key not in compilation.user_configured]
        )
    elif narrow := [op for each in functions(compilation.module) for op in WidenHostIntegers.affected(each)]:
        _warn(compilation, narrow[0], "IREE's host code does not wrap i8 and i16, so this can be wrong")


def mend_scans(compilation: Compilation) -> None:
    for kernel in compilation.kernels():
        if (launch := launch_without_race(kernel.function)) and is_planning(compilation):
            kernel.function.attributes["translation_info"] = launch.to_attr()
        elif launch:
            message = "IREE lets several subgroups race through this scan, which can give wrong numbers"
            _warn(compilation, kernel.function, message)


def mend_accumulators(compilation: Compilation) -> None:
    for op in (each for kernel in compilation.kernels() for each in padded_accumulations(kernel.function)):
        if is_planning(compilation):
            sum_into_zeros(op)
        else:
            _warn(compilation, op, "IREE pads an accumulator from memory, which can give wrong numbers")


def mend_tiles(compilation: Compilation, kernels: Sequence[Kernel]) -> None:
    """For VectorDistribute kernels that IREE has just tiled."""
    for kernel in kernels:
        for tile in private_tiles(kernel.function):
            if is_planning(compilation):
                with tile.fill.location:
                    tile.sum_in_place()
            else:
                message = "IREE sums a tile of dynamic size in private memory, which can give wrong numbers"
                _warn(compilation, kernel.function, message)


def _is_native(kernel: Kernel) -> bool:
    """Whether it goes through IREE's pipelines for ROCm and CUDA."""
    target = target_of(kernel.function)
    return target is not None and target.is_native


def _warn(compilation: Compilation, op: ir.Operation, fault: str) -> None:
    compilation.report(Diagnostic.at(op.location, f"{fault}; {_LEAVE_OUT}", severity="warning"))


def _indices_error(attention: AttentionLoops, obstacle: str | None) -> Diagnostic:
    remedy = "remove its config, or its match in the tuning spec, to let the planner take it"
    if obstacle:
        remedy = f"the planner cannot take it because {obstacle}, so pass a mask in place of the indices"
    return Diagnostic.at(
        attention.op.location, f"this attention cannot be left to IREE: {SCORE_INDICES}; {remedy}"
    )


def _advice(compilation: Compilation, kernel: Kernel) -> str:
    is_auto, obstacle = is_planning(compilation), _obstacle(compilation, kernel)
    if kernel.key in compilation.user_configured:
        chooser = "IREE" if obstacle else "the planner"
        flag = "" if is_auto or obstacle else " and --configs=iree"
        return (
            f"the likely cause is your config for '{kernel.name}', from the program or a tuning spec; remove "
            f"that config{flag} to let {chooser} choose"
        )
    chosen = f"IREE chose the config of '{kernel.name}'"
    if obstacle:
        return (
            f"{chosen}, and the planner cannot take it over ({obstacle}); change the op's sizes or types, or "
            "give it a compilation_info"
        )
    return chosen if is_auto else f"{chosen}; leave out --configs=iree to let the planner take it over"


def _obstacle(compilation: Compilation, kernel: Kernel) -> str | None:
    """Why the planner cannot take a kernel: what it found if it tried, or else what shows at a glance."""
    if kernel.key in compilation.unplannable:
        return compilation.unplannable[kernel.key]
    if not isinstance(target_of(kernel.function), Hardware):
        return _OTHER_TARGET
    return None if main_op(kernel.function) else "it has no matmul, convolution or attention"


def show_compute_capability(compilation: Compilation) -> None:
    """IREE reads no number in "sm_90a", takes it for a GPU before Ampere, and lets `maximumf` drop NaNs.

    Its passes look for a target on a variant's module first, and only its back end on the variant itself.
    """
    for kernel in compilation.kernels():
        if (target := with_plain_capability(kernel.variant.attributes["target"])) is not None:
            kernel.function.parent.attributes["hal.executable.target"] = target
