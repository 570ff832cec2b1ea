"""`layout-opt`: runs passes on MLIR, in the manner of `mlir-opt`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from layout_passes.base import Pass, functions, walk
from layout_passes.diagnostics import CompileWarning, Diagnostic, LayoutError
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.products import portable
from layout_passes.dialect.target import target_of
from layout_passes.pipelines.commands import common
from layout_passes.pipelines.commands.expectations import mismatches
from layout_passes.pipelines.source import Source, read_source
from layout_passes.pipelines.target_names import find_target, target_attribute

if TYPE_CHECKING:
    from iree.compiler import api, ir

    from layout_passes.pass_pipeline import PipelineEntry

_PROG = "layout-opt"
_SEPARATOR = b"// -----\n"
_EXAMPLES = """
    layout-opt --anchor-layouts --verify-layouts tile.mlir
    layout-opt --print-contraction-info model.mlir -o /dev/null
    layout-opt --pass-pipeline='builtin.module(func.func(anchor-layouts,canonicalize))' - < tile.mlir
    layout-opt --target=mi300x --load-pass-plugin=my_passes.py --my-pass --verify-layouts tile.mlir
    layout-opt --split-input-file --verify-diagnostics --verify-configs mistakes.mlir
"""
_CLEAN_UPS = ("canonicalize", "cse")  # The only passes of MLIR's that have flags of their own.
_SWITCHES = {
    "--split-input-file": "treat the parts between `// -----` lines as separate inputs",
    "--verify-diagnostics": "succeed only if the diagnostics are those in expected-error {{...}} comments",
    "--emit-bytecode": "write MLIR bytecode, not text",
    "--allow-unregistered-dialect": "accept ops of dialects that IREE does not know",
    "--mlir-print-debuginfo": "print source locations",
    "--mlir-print-local-scope": "print attributes in place, without aliases",
    "--mlir-print-op-generic": "print every op in the generic form",
    "--mlir-print-ir-after-all": "print the IR on standard error after each pass",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    return _surviving_crashes(lambda: common.run_command(_PROG, lambda: _opt(words)))


def _surviving_crashes(command: Callable[[], int]) -> int:
    """Runs the command in a child process, since IREE's parser and passes abort on some inputs."""
    if not hasattr(os, "fork") or "iree.compiler" in sys.modules:  # Its threads would not survive a fork.
        return command()
    child = os.fork()
    if child == 0:
        common.exit_on_termination()
        try:
            status = command()
        except SystemExit as request:
            status = request.code if isinstance(request.code, int) else common.EXIT_BAD_USAGE
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    for number in common.stopping_signals():
        signal.signal(number, lambda received, _: _stop(child, received))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status >= 0:
        return status
    print(
        f"{_PROG}: error: IREE died ({signal.strsignal(-status)}); its passes crash on malformed configs, so "
        "try --verify-configs first, and --mlir-print-ir-after-all to see which pass it was",
        file=sys.stderr,
    )
    return common.EXIT_BAD_INPUT


def _stop(child: int, number: int) -> None:
    # A child inside a native pass would not act on a gentler signal until that pass ends.
    os.kill(child, signal.SIGKILL)
    sys.exit(128 + number)


def _add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    purpose = "add the passes that a Python file defines; may be repeated"
    parser.add_argument("--load-pass-plugin", action="append", default=[], metavar="FILE", help=purpose)


def _make_parser(known: Sequence[type[Pass]]) -> argparse.ArgumentParser:
    parser = common.make_parser(_PROG, "Runs layout passes, and IREE's and MLIR's, on MLIR.", _EXAMPLES)
    parser.add_argument(
        "input", nargs="?", default="-", help="MLIR text or bytecode (default: standard input)"
    )
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="default: standard output")
    parser.add_argument(
        "--target", metavar="GPU", help="the GPU of IR that names none, such as gfx942 or mi300x"
    )
    _add_plugin_flag(parser)
    for switch, purpose in _SWITCHES.items():
        parser.add_argument(switch, action="store_true", help=purpose)
    passes = parser.add_argument_group(
        "passes",
        "They run in the order given, as do --canonicalize and --cse. Options: --NAME='key=value ...'",
    )
    passes.add_argument(
        "--pass-pipeline",
        dest="pipelines",
        action="append",
        default=[],
        metavar="PIPELINE",
        help="a pipeline in MLIR's syntax, with any of these passes, IREE's and MLIR's",
    )
    for kind in known:
        purpose = (kind.__doc__ or "").strip().partition("\n")[0].replace("%", "%%")
        if options := [field.name.replace("_", "-") for field in dataclasses.fields(kind) if field.init]:
            purpose += f" Options: {', '.join(options)}."
        try:
            passes.add_argument(
                f"--{kind.name}", dest="pipelines", action="append_const", const=kind.name, help=purpose
            )
        except argparse.ArgumentError:
            parser.error(f"--{kind.name} is an option of {_PROG}; give {kind.__name__} another name")
    return parser


def _normalized(word: str, known: Sequence[type[Pass]]) -> str:
    """Accepts MLIR's spellings: a single dash, and a pass flag with options."""
    flag, equals, value = word.partition("=")
    name = flag.lstrip("-") if flag.startswith("-") else ""
    if name in _CLEAN_UPS or any(name == kind.name for kind in known):
        return f"--pass-pipeline={name}{{{value}}}"
    return f"--{name}{equals}{value}" if f"--{name}" in (*_SWITCHES, "--pass-pipeline") else word


def _opt(argv: Sequence[str]) -> int:
    from iree.compiler import api

    from layout_passes.pass_pipeline import PipelineError, parse_pipeline
    from layout_passes.plugins import known_passes

    early = argparse.ArgumentParser(prog=_PROG, add_help=False, allow_abbrev=False)
    _add_plugin_flag(early)
    files = early.parse_known_args(argv)[0].load_pass_plugin
    known = known_passes(files, lambda warning: common.print_diagnostics([warning]))
    parser = _make_parser(known)
    args = parser.parse_args([_normalized(word, known) for word in argv])
    args.target = None if args.target is None else find_target(args.target)
    warnings.simplefilter("ignore", CompileWarning)  # They are reported as diagnostics.
    if args.emit_bytecode and args.split_input_file:
        parser.error("--emit-bytecode writes one module, so it cannot be used with --split-input-file")
    try:
        steps = [step for text in args.pipelines for step in parse_pipeline(text, known)]
    except PipelineError as error:
        parser.error(str(error))
    if args.output != "-":
        common.check_output(args.output)
    source = read_source(args.input)
    outputs, failed = [], False
    # What a pass prints must not end up inside bytecode.
    with contextlib.redirect_stdout(sys.stderr if args.emit_bytecode else sys.stdout):
        session = api.Session()
        for part in source.split() if args.split_input_file else [source]:
            output, diagnostics = _process(session, part, steps, args)
            if args.verify_diagnostics:
                diagnostics = mismatches(part, diagnostics)
            common.print_diagnostics(diagnostics)
            failed |= _has_error(diagnostics)
            outputs.append(output)
    if not failed or (args.output == "-" and any(outputs)):
        common.write_output(args.output, _SEPARATOR.join(outputs))
    return common.EXIT_BAD_INPUT if failed else common.EXIT_OK


def _process(
    session: api.Session, source: Source, steps: Sequence[PipelineEntry], args: argparse.Namespace
) -> tuple[bytes, list[Diagnostic]]:
    """The printed result, which is empty after an error, and all that was reported on the way."""
    from iree.compiler import ir

    from layout_passes.pass_pipeline import run_pipeline

    diagnostics: list[Diagnostic] = []

    def collect(reported: ir.Diagnostic) -> bool:
        found = Diagnostic.from_mlir(reported)
        notes = tuple(note for note in found.notes if not note.message.startswith("see current operation"))
        diagnostics.append(dataclasses.replace(found, notes=notes))
        return True

    def after(step: PipelineEntry) -> None:
        if _has_error(diagnostics):  # Some of IREE's passes report an error and carry on.
            raise LayoutError(())
        diagnostics.extend(step.warnings(module))
        if args.mlir_print_ir_after_all:
            print(f"// -----// IR Dump After {step.name} //----- //\n{_text(module, args)}", file=sys.stderr)

    context = session.context
    context.enable_multithreading(False)
    context.emit_error_diagnostics = True
    # To MLIR, our tile ops are of an unknown dialect too.
    context.allow_unregistered_dialects = args.allow_unregistered_dialect or b"layout_passes" in source.data
    from layout_passes.ir.builder import load_dialects

    load_dialects(context)
    with context, context.attach_diagnostic_handler(collect), session.invocation() as invocation:
        try:
            module = _parse(session, invocation, source)
            if context.allow_unregistered_dialects and not args.allow_unregistered_dialect:
                _refuse_unknown_ops(module)
            if args.target is not None:
                _set_target(module, args.target)
            run_pipeline(steps, module, after)
            return _bytecode(module) if args.emit_bytecode else _text(module, args).encode(), diagnostics
        except LayoutError as error:
            diagnostics += error.diagnostics
        except ir.MLIRError:
            pass  # The handler has its reasons.
    if not _has_error(diagnostics):
        diagnostics.append(Diagnostic.in_file(source.name, "one of IREE's passes failed without a message"))
    # A broken bytecode file is reported at a made-up name.
    return b"", [
        dataclasses.replace(d, file=source.name) if d.file in (None, "-") else d for d in diagnostics
    ]


def _parse(session: api.Session, invocation: api.Invocation, source: Source) -> ir.Operation:
    from iree.compiler import api, ir

    if source.is_bytecode:
        return ir.Module.parse(source.data).operation
    # Of the parsers in the bindings, only this one takes both a file name and several top-level ops.
    name = source.name.encode(errors="replace").decode()
    if not invocation.parse_source(api.Source.wrap_buffer(session, source.data + b"\0", buffer_name=name)):
        raise LayoutError(())
    return invocation.export_module()


def _refuse_unknown_ops(module: ir.Operation) -> None:
    for op in walk(module):
        if not (op.name.startswith("layout_passes.") or module.context.is_registered_operation(op.name)):
            message = f"{op.name} is of an unknown dialect; to accept it, pass --allow-unregistered-dialect"
            raise LayoutError([Diagnostic.at(op.location, message)])


def _set_target(module: ir.Operation, wanted: Hardware) -> None:
    from iree.compiler import ir

    names = {wanted.name, portable(wanted).name}  # IR that an earlier release wrote for h100 says sm_80.
    for function in functions(module):
        own = target_of(function)
        is_that_gpu = isinstance(own, Hardware) and bool(names & {own.name, own.arch})
        if own is not None and not is_that_gpu:
            message = (
                f"this function is for {getattr(own, 'name', own.arch)}, not {wanted.name}; drop --target, "
                "which is for IR that names no GPU"
            )
            raise LayoutError([Diagnostic.at(function.location, message)])
    if any(target_of(function) is None for function in functions(module)):
        module.attributes["hal.executable.target"] = ir.Attribute.parse(target_attribute(wanted))


def _has_error(diagnostics: Sequence[Diagnostic]) -> bool:
    return any(diagnostic.severity == "error" for diagnostic in diagnostics)


def _text(module: ir.Operation, args: argparse.Namespace) -> str:
    text: str = module.get_asm(
        enable_debug_info=args.mlir_print_debuginfo,
        use_local_scope=args.mlir_print_local_scope,
        print_generic_op_form=args.mlir_print_op_generic,
    )
    return text + "\n"


def _bytecode(module: ir.Operation) -> bytes:
    stream = io.BytesIO()
    module.write_bytecode(stream)
    return stream.getvalue()
