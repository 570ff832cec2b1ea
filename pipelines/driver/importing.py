"""The stages around IREE's input conversion, on a model as its exporter wrote it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from iree.compiler import ir

from layout_passes.base import functions, walk
from layout_passes.diagnostics import Diagnostic, Severity
from layout_passes.graph.dispatches import hardware_of
from layout_passes.importing.correction import Correction, Misreading
from layout_passes.importing.flex_attention import LegalizeFlexAttention
from layout_passes.importing.fuse_attention import FuseAttention
from layout_passes.importing.narrow_arithmetic import WidenNarrowArithmetic
from layout_passes.importing.onnx_attention import ConvertOnnxAttention
from layout_passes.importing.reductions import LegalizeReductions
from layout_passes.importing.size_checks import KeepSizeChecks, RestoreSizeChecks, is_size_check
from layout_passes.importing.torch_attention import ConvertTorchAttention
from layout_passes.importing.torch_masks import LegalizeTorchMasks
from layout_passes.importing.torch_ops import FLEX_ATTENTION, operator_name
from layout_passes.importing.unfused_attention import WarnUnfusedAttention
from layout_passes.importing.unsigned_operands import WidenUnsignedOperands
from layout_passes.importing.views import LegalizeViews
from layout_passes.pipelines.driver.compilation import Compilation
from layout_passes.repairs.boundary import has_f64_boundary, reinterpreted_tensors


def prepare_import(compilation: Compilation) -> None:
    if (limit := compilation.lessons.fusion_limit) is not None:
        message = f"{limit.message}; so none in this program is fused, and their scores go through memory"
        compilation.report(replace(limit, severity="warning", message=message))
    elif not _is_fusing(compilation):
        _warn_of_unfused(compilation)
    # These change only programs that IREE would fail on, so they run whoever chooses the configs.
    for a_pass in (ConvertOnnxAttention(), LegalizeTorchMasks()):
        compilation.apply_to_module(a_pass)
    _correct(compilation, ConvertTorchAttention())
    for warning in LegalizeFlexAttention().warnings(compilation.module):
        compilation.report(warning)
    _correct(compilation, LegalizeFlexAttention())
    _correct(compilation, WidenUnsignedOperands())
    _correct(compilation, LegalizeReductions())
    _correct(compilation, LegalizeViews())
    if any(op.name == FLEX_ATTENTION for op in walk(compilation.module)):
        # IREE's conversion of it reads functions that other threads are rewriting.
        compilation.compiler.context.enable_multithreading(False)
    refines = compilation.flags.value("iree-torch-enable-shape-refinement") not in (None, "false", "0")
    _correct(compilation, WidenNarrowArithmetic(refines))


def _is_fusing(compilation: Compilation) -> bool:
    options = compilation.options
    return not (
        options.configs != "auto"
        or FuseAttention.name in options.disabled_passes
        or compilation.lessons.fusion_limit
        or compilation.plan_file.has_old_kernels
        or compilation.spec_mentions("attention")
    )


def _warn_of_unfused(compilation: Compilation) -> None:
    if WarnUnfusedAttention.name not in compilation.options.disabled_passes:
        for warning in WarnUnfusedAttention().warnings(compilation.module):
            compilation.report(warning)


def may_have_softmax(compilation: Compilation) -> bool:
    """Before input conversion it goes by many names, and may be inside another op."""
    names = (operator_name(op).lower() for op in walk(compilation.module))
    return _is_fusing(compilation) and any("softmax" in name or name.endswith(".exp") for name in names)


def fuse_attention(compilation: Compilation) -> None:
    if all(map(hardware_of, functions(compilation.module))):
        compilation.apply_to_module(FuseAttention())
    _warn_of_unfused(compilation)


def _correct(compilation: Compilation, correction: Correction) -> None:
    if remedy := _way_to_enable(compilation, correction.name):
        _warn(compilation, correction.mistakes_of_iree(compilation.module), remedy)
    else:
        compilation.apply_to_module(correction)


def _way_to_enable(compilation: Compilation, name: str) -> str | None:
    """None if the pass runs. It does not where the user has asked for what IREE makes of the program."""
    if compilation.options.configs != "auto":
        return "leave out --configs=iree"
    if name == ConvertTorchAttention.name and compilation.spec_mentions("attention"):
        return "drop the tuning spec, for which attention ops keep IREE's form"
    return None


def _warn(compilation: Compilation, mistakes: Iterable[Misreading], remedy: str) -> None:
    """Once for each kind, since a model repeats its layers."""
    places: dict[str, list[ir.Operation]] = {}
    for op, mistake in mistakes:
        places.setdefault(mistake, []).append(op)
    for mistake, (first, *others) in places.items():
        where = f" (in {1 + len(others)} places, first here)" if others else ""
        message = f"the result can be wrong: IREE alone {mistake}{where}; {remedy}"
        compilation.report(Diagnostic.at(first.location, message, severity="warning"))


def may_change_types(compilation: Compilation) -> bool:
    flags = compilation.flags.library
    is_asked = any("iree-input-demote" in flag or "iree-input-promote" in flag for flag in flags)
    return is_asked or has_f64_boundary(compilation.module)


def check_boundary(compilation: Compilation) -> None:
    severity: Severity = "error" if compilation.options.configs == "auto" else "warning"
    places = {mistake: op for op, mistake in reversed(list(reinterpreted_tensors(compilation.module)))}
    for mistake, first in places.items():
        compilation.report(Diagnostic.at(first.location, mistake, severity=severity))


def has_size_checks(compilation: Compilation) -> bool:
    return any(map(is_size_check, walk(compilation.module)))


def keep_size_checks(compilation: Compilation) -> None:
    compilation.apply_to_module(KeepSizeChecks())


def restore_size_checks(compilation: Compilation) -> None:
    compilation.apply_to_module(RestoreSizeChecks())
