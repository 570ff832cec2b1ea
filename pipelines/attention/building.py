"""Compiles a variant's program. The one part of the attention calls that needs IREE's compiler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.pipelines.attention.compiled import Compiled, Kernel
from layout_passes.pipelines.attention.programs import program_text
from layout_passes.pipelines.attention.schedule import schedule_of
from layout_passes.pipelines.attention.variant import Variant
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.result import CompileResult
from layout_passes.pipelines.source import make_source
from layout_passes.pipelines.versions import iree_versions, version_warnings
from layout_passes.simulator.host.importer import import_host_program

_SOURCE_NAME = "attention.mlir"
_IMAGES = (".hsaco", ".ptx")
# These keep the launches in `@main` itself, each with its own buffers.
_DIRECT_COMMANDS = ("--iree-hal-memoization=false", "--iree-hal-indirect-command-buffers=false")


def compile_variant(variant: Variant, engine: str, options: CompileOptions) -> Compiled:
    """`options` name the target and the kind of kernel. Raises LayoutError."""
    result = compile_source(
        make_source(program_text(variant), _SOURCE_NAME),
        replace(options, iree_flags=(*options.iree_flags, *_DIRECT_COMMANDS)),
        observe=["executable-targets", "hal"],
        keep_intermediates=True,
    )
    _check_is_planned(variant, result)
    files = {
        name: data
        for name, data in result.intermediates.items()
        if name.endswith(_IMAGES) or (name.endswith((".optimized.ll", ".rocmasm")) and "rocm" in name)
    }
    with NO_FORK:
        kernels = _kernels(result, files)
        host_program = import_host_program(result.snapshots["hal"])
    return Compiled(
        variant,
        str(options.target),
        engine,
        iree_versions().get("iree-base-compiler", "unknown"),
        [*version_warnings(), *(diagnostic.message for diagnostic in result.warnings)],
        schedule_of(host_program),
        kernels,
        files,
    )


def _check_is_planned(variant: Variant, result: CompileResult) -> None:
    """Left to IREE, the same program would hold every score in memory."""
    chains = sum(bool(kernel.planning and kernel.planning.problem.is_chain) for kernel in result.kernels)
    if chains != (wanted := 2 if variant.job == "backward" else 1):
        message = f"the planner took {chains} of the {wanted} attention kernels; drop any IREE flags"
        raise LayoutError([Diagnostic("error", _SOURCE_NAME, 0, 0, message)])


def _kernels(result: CompileResult, files: Mapping[str, bytes]) -> dict[str, Kernel]:
    kernels, planned = {}, {kernel.name for kernel in result.kernels if kernel.planning}
    with ir.Context() as context:
        context.enable_multithreading(False)  # A forked child would wait for LLVM's threads for ever.
        module = ir.Module.parse(result.snapshots["executable-targets"])
        ops = list(walk(module.operation))
        functions = {op.attributes["sym_name"].value: op for op in ops if op.name == "llvm.func"}
        for attributes in (op.attributes for op in ops if op.name == "hal.executable.export"):
            name = attributes["sym_name"].value
            image = next(each for each in files if each.endswith(_IMAGES) and name.encode() in files[each])
            block = [size.value for size in attributes["workgroup_size"]]
            shared = (
                attributes["workgroup_local_memory"].value if "workgroup_local_memory" in attributes else 0
            )
            # IREE reads the grid's size for one thing: the step of the loop that it puts around a kernel.
            loops = name not in planned and any(map(_reads_grid_size, walk(functions[name])))
            kernels[name] = Kernel(image, block, shared, loops)
    return kernels


def _reads_grid_size(op: ir.Operation) -> bool:
    if op.name == "llvm.call" and "callee" in op.attributes:
        return bool(op.attributes["callee"].value == "__ockl_get_num_groups")
    return bool(op.name == "nvvm.read.ptx.sreg.nctaid.x")
