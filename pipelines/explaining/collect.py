"""Compiles a program, or reads one that is anchored already, and gathers its report."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Iterable
from dataclasses import replace

from layout_passes.diagnostics import LayoutError
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.driver.supervisor import Listener
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.explaining.code_object import measure
from layout_passes.pipelines.explaining.model import KernelReport, OtherCompile, Report
from layout_passes.pipelines.explaining.reasons import with_reasons
from layout_passes.pipelines.explaining.records import ReadRecord, edit_stages
from layout_passes.pipelines.iree_flags import flag_name
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.source import Source, make_source
from layout_passes.pipelines.target_names import find_target
from layout_passes.planning.plan_file import read_plans
from layout_passes.simulator.assembly import read_kernels
from layout_passes.simulator.hot_loop.figures import figures_of

_ONE_KERNEL = """func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = arith.addf %x, %x : tensor<64xf32>
  return %y : tensor<64xf32>
}"""


def report_on(
    source: Source,
    options: CompileOptions,
    compare: str | os.PathLike[str] | None = None,
    listener: Listener | None = None,
) -> Report:
    """`compare` is "iree" or a plan file. Raises LayoutError and OptionError, as a compile does."""
    flags = options.parsed_flags()
    if flags.compile_to != "end" or flags.compile_mode not in ("std", "hal-executable"):
        raise OptionError("a report needs the whole compile: drop --compile-to and --compile-mode")
    other = None if compare is None else _other_options(options, os.fspath(compare))
    if b"to_layout" in source.data and (report := _anchored(source, options)).kernels:
        asked = [other, options.kernel, options.intrinsic, options.plan, options.emit_plan]
        if any(each is not None for each in asked):
            raise OptionError(
                f"'{source.name}' is anchored already, so nothing is planned: drop --compare, --kernel, "
                "--intrinsic, --plan and --emit-plan, or give the program that it came from"
            )
        return report
    report = _compiled(source, options, listener)
    if compare is None or other is None:
        return report
    label = "IREE" if other.configs == "iree" else os.fspath(compare)
    try:
        comparison = OtherCompile(label, _compiled(source, other, listener).kernels)
    except LayoutError as error:
        if other.plan is not None:
            raise
        comparison = OtherCompile(label, (), str(error))  # That IREE cannot compile it is the answer.
    return replace(report, comparison=comparison)


def _other_options(options: CompileOptions, compare: str) -> CompileOptions:
    # The files that the user asked for describe the first compile.
    flags = [flag for flag in options.iree_flags if "dump" not in flag_name(flag)]
    plain = replace(options, kernel="auto", intrinsic=None, plan=None, emit_plan=None, iree_flags=flags)
    if compare == "iree":
        return replace(plain, configs="iree")
    if not os.path.exists(compare) and difflib.get_close_matches(compare.lower(), ["iree"]):
        raise OptionError(f"--compare is '{compare}', which is no plan file; did you mean iree?")
    read_plans(compare)  # A mistake in it should not wait for the first compile.
    return replace(plain, configs="auto", plan=compare)


def _compiled(source: Source, options: CompileOptions, listener: Listener | None) -> Report:
    editor = functools.partial(edit_stages, "beside_the_compile", ())
    result = compile_source(source, options, keep_intermediates=True, listener=listener, edit_stages=editor)
    assemblies = {(each.target.name, each.name): each for each in read_kernels(result.intermediates)}
    kernels = []
    for record in result.kernels:
        if isinstance(record, ReadRecord) and (kernel := record.kernel):
            measured = None
            if assembly := assemblies.get((kernel.target or "", kernel.name)):
                kernel, measured = replace(kernel, hot_loop=figures_of(assembly)), measure(assembly)
            kernels.append(with_reasons(kernel, record, measured, options))
    linked = (_with_partner(kernel, kernels) for kernel in kernels)
    return Report(source.name, tuple(linked), warnings=tuple(map(str, result.warnings)))


def _with_partner(kernel: KernelReport, kernels: list[KernelReport]) -> KernelReport:
    """Names a split attention's merge, and the other way round. Both have the attention's location."""

    def the_one(fitting: Iterable[KernelReport]) -> str | None:
        found = [each for each in fitting if each.target == kernel.target]
        # Equal kernels are compiled once, and keep the location of the first.
        found = [each for each in found if each.location == kernel.location] or found
        return found[0].name if len(found) == 1 else None

    if split := kernel.split:
        merged_by = the_one(each for each in kernels if each.merge and each.merge.parts == split.parts)
        return replace(kernel, split=replace(split, merged_by=merged_by))
    if merge := kernel.merge:
        attention = the_one(each for each in kernels if each.split and each.split.parts == merge.parts)
        return replace(kernel, merge=replace(merge, of=attention))
    return kernel


def _anchored(source: Source, options: CompileOptions) -> Report:
    arch = find_target(options.target).arch if options.target else None
    flags = ["--compile-to=input", *["--split-input-file"] * options.parsed_flags().split_input_file]
    reading = CompileOptions(iree_flags=flags, timeout=options.timeout)
    editor = functools.partial(edit_stages, "instead_of_the_compile", (arch, "start"))
    records = compile_source(source, reading, edit_stages=editor).kernels
    kernels: list[KernelReport] = [r.kernel for r in records if isinstance(r, ReadRecord) and r.kernel]
    why = "The input has these anchors already. It was not compiled, so nothing is measured or ranked."
    others = sorted({kernel.target for kernel in kernels if arch and kernel.target and kernel.target != arch})
    warnings = (f"warning: the input is for {other}, which wins over --target" for other in others)
    return Report(
        source.name, tuple(replace(kernel, why=why) for kernel in kernels), warnings=tuple(warnings)
    )


def intrinsics_of(target: str) -> tuple[Intrinsic, ...]:
    """What IREE says that a target has, the virtual ones included, and what only the planner knows of."""
    options = CompileOptions(target=target, iree_flags=["--compile-to=executable-configurations"])
    editor = functools.partial(edit_stages, "for_the_target", ())
    (record,) = compile_source(make_source(_ONE_KERNEL), options, edit_stages=editor).kernels
    assert isinstance(record, ReadRecord)
    return tuple(dict.fromkeys((*record.intrinsics, *find_target(target).intrinsics)))
