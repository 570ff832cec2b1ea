"""Compiles MLIR to a vmfb, with our passes placing the layouts.

Each call runs in a process of its own, so calls may overlap, differ in flags, and outlive a crash in IREE.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from warnings import warn

from layout_passes.diagnostics import CompileWarning, Diagnostic, LayoutError
from layout_passes.pipelines.driver import dumps
from layout_passes.pipelines.driver.messages import Request, StageEditor
from layout_passes.pipelines.driver.second_tries import run_until_settled
from layout_passes.pipelines.driver.supervisor import Listener
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.files import write_atomically
from layout_passes.pipelines.forks import NO_FORK, ScratchFolder
from layout_passes.pipelines.iree_flags import TUNING_SPEC, iree_compile_path
from layout_passes.pipelines.options import CompileOptions, options_with
from layout_passes.pipelines.result import CompileResult, KernelRecord
from layout_passes.pipelines.source import Source, make_source, read_source
from layout_passes.pipelines.target_names import with_exact_target
from layout_passes.pipelines.versions import version_warnings
from layout_passes.planning.plan_file import PlanFile, format_plans, read_plans

if TYPE_CHECKING:
    import torch
    from iree.compiler import ir

_V_TRANSPOSE = "iree-global-opt-enable-attention-v-transpose"


def compile_file(path: str | os.PathLike[str], options: CompileOptions | None = None, **fields: Any) -> bytes:
    """Compiles a file of MLIR text or bytecode. Keywords set fields of CompileOptions, as `target="gfx942"`.

    Raises LayoutError if the program is refused or IREE fails, and OptionError if the options are wrong.
    """
    return _compile_to_bytes(read_source(path), options, fields)


def compile_string(text: str | bytes, options: CompileOptions | None = None, **fields: Any) -> bytes:
    """Like `compile_file`, for MLIR text or bytecode in memory."""
    return _compile_to_bytes(make_source(text), options, fields)


def compile_module(
    module: ir.Module | ir.Operation, options: CompileOptions | None = None, **fields: Any
) -> bytes:
    """Like `compile_file`, for a module. It is left unchanged, and diagnostics use its locations."""
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    return _compile_to_bytes(make_source(bytecode.getvalue(), "<module>"), options, fields)


def compile_torch(
    module: torch.nn.Module,
    inputs: Sequence[Any] | Mapping[str, Any],
    options: CompileOptions | None = None,
    *,
    dynamic_shapes: Any = None,
    parameters: str | os.PathLike[str] | None = None,
    **fields: Any,
) -> bytes:
    """Like `compile_file`, for a PyTorch module and an example of its arguments, by position or by keyword.

    `dynamic_shapes` is as for `torch.export.export`. With `parameters`, the weights go to that .irpa file,
    and the program reads them from the scope `model`.
    """
    options = options_with(options, fields)
    with torch_source(module, inputs, dynamic_shapes, parameters) as source:
        return _compile_to_bytes(source, options, {})


def torch_source(*arguments: Any) -> AbstractContextManager[Source]:
    """`pytorch.export.exported`, which needs an extra."""
    if find_spec("torch") is None:
        raise OptionError("compiling a module needs PyTorch: pip install 'layout-passes[torch]'")
    iree_compile_path()
    with NO_FORK:
        from layout_passes.pipelines.pytorch.export import exported

    return exported(*arguments)


def compile_source(
    source: Source,
    options: CompileOptions,
    *,
    observe: Iterable[str] = (),
    readers: Mapping[str, Callable[[ir.Operation], Any]] | None = None,
    keep_intermediates: bool = False,
    listener: Listener | None = None,
    edit_stages: StageEditor | None = None,
) -> CompileResult:
    """The compile behind every command and call.

    `observe` names stages ("tiles" is the anchored IR) and phases of IREE's ("executable-targets" has the
    host program and the launch sizes) after which to keep the module. `readers` name more, each with a
    function that keeps plain data in its place. They and `edit_stages` run in the worker, so they must be
    picklable: a function at the top level of a module, or a `functools.partial` of one.
    """
    iree_compile_path()  # Fails here, in plain words, on a machine without the compiler.
    flags = with_exact_target(options.parsed_flags(), options.exact_target)
    with ScratchFolder("layout-compile-") as scratch:
        worker_flags = dumps.keeping_intermediates(flags, scratch) if keep_intermediates else flags
        stops = frozenset([*observe, *(readers or ())])
        request = Request(source.name, options, worker_flags, scratch, stops, edit_stages, readers or {})
        if options.plan is not None:
            request = replace(request, plan_file=read_plans(options.plan))
        _write_inputs(source.split() if flags.split_input_file else [source], request.inputs)
        if spec := flags.value(TUNING_SPEC):  # People save it in as many ways as the input.
            request.tuning_spec.write_bytes(read_source(spec).data)
            request = replace(request, flags=request.flags.with_value(TUNING_SPEC, request.tuning_spec))
        if request.may_reform and flags.value(_V_TRANSPOSE) is None:
            # Our attention reads V as it lies, and a matmul that must write it transposed is slower.
            request = replace(request, flags=request.flags.with_value(_V_TRANSPOSE, "false"))
        try:
            finished, warnings = run_until_settled(request, listener or Listener())
        finally:  # Dumps matter most when the compile fails.
            dumps.deliver_phase_dumps(request)
            intermediates = dumps.collect_intermediates(flags, scratch)
        if options.emit_plan is not None:
            _write_plans(options.emit_plan, finished.kernels, request.plan_file)
        return CompileResult(
            output=request.output.read_bytes(),
            kernels=finished.kernels,
            warnings=(*dumps.flag_warnings(flags), *warnings),
            snapshots=finished.snapshots,
            intermediates=intermediates,
        )


def _write_plans(path: str | os.PathLike[str], kernels: Iterable[KernelRecord], followed: PlanFile) -> None:
    plans = [(k.name, k.planning.hardware, k.planning.decision.chosen.plan) for k in kernels if k.planning]
    try:
        write_atomically(path, format_plans(plans, followed.units, followed.has_old_kernels).encode())
    except OSError as error:
        message = f"cannot write the plan file: {error.strerror}"
        raise LayoutError([Diagnostic.in_file(os.fspath(path), message)]) from None


def _write_inputs(parts: list[Source], folder: Path) -> None:
    folder.mkdir()
    for index, part in enumerate(parts):
        with (folder / str(index)).open("wb") as stream:
            stream.writelines([part.data] if part.is_bytecode else [part.data, b"\0"])


def _compile_to_bytes(source: Source, options: CompileOptions | None, fields: dict[str, Any]) -> bytes:
    options = options_with(options, fields)
    for message in version_warnings():
        warn(message, CompileWarning, stacklevel=3)
    result = compile_source(source, options)
    for diagnostic in result.warnings:
        warn(str(diagnostic), CompileWarning, stacklevel=3)
    return result.output
