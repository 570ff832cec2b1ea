"""layout-compile: takes iree-compile's flags and does its job, with our layouts."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Sequence

from layout_passes.pipelines.commands import common
from layout_passes.pipelines.commands.progress import compile_progress
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.iree_flags import IreeFlags, flag_name, iree_compile_path
from layout_passes.pipelines.options import add_compile_arguments, parse_compile_arguments
from layout_passes.pipelines.result import CompileResult
from layout_passes.pipelines.source import read_source

_PROG = "layout-compile"
_EXAMPLES = """
    layout-compile attention.mlir --target=gfx942 -o attention.vmfb
    layout-compile model.mlir --target=mi300x --iree-codegen-tuning-spec-path=spec.mlir -o model.vmfb
    layout-compile attention.mlir --target=gfx1201 --iree-hal-dump-executable-files-to=dump -o /dev/null
    layout-compile attention.mlir --iree-hal-target-device=hip --iree-rocm-target=gfx950 -o attention.vmfb
"""
# Flags that compile nothing, and what iree-compile calls each.
_QUESTIONS_FOR_IREE = {
    "help-iree": "help",
    **{
        name: name
        for name in (
            "help-hidden",
            "help-list",
            "help-list-hidden",
            "iree-list-plugins",
            "iree-hal-list-target-backends",
        )
    },
}


def main(argv: Sequence[str] | None = None) -> int:
    common.exit_on_termination()
    return common.run_command(_PROG, lambda: _compile(sys.argv[1:] if argv is None else argv))


def _make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser(
        _PROG,
        "Compiles MLIR for IREE, as iree-compile does, with this library's passes placing the layouts.",
        _EXAMPLES,
    )
    parser.add_argument("input", metavar="FILE", help="MLIR text or bytecode, or - for standard input")
    parser.add_argument(
        "-o", "--o", dest="output", default="-", metavar="OUT", help="default: standard output"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress and no summary line")
    parser.add_argument("--help-iree", action="store_true", help="list IREE's flags and exit")
    add_compile_arguments(parser)
    return parser


def _compile(argv: Sequence[str]) -> int:
    argv = common.with_flag_files(argv)
    for word in argv:
        if word.startswith("-") and flag_name(word) in _QUESTIONS_FOR_IREE:
            return subprocess.call([iree_compile_path(), f"--{_QUESTIONS_FOR_IREE[flag_name(word)]}"])
    arguments, options = parse_compile_arguments(_make_parser(), argv)
    if arguments.output == "-" and sys.stdout.isatty() and _is_binary(options.parsed_flags()):
        raise OptionError("the output is binary and standard output is a terminal: give -o FILE")
    common.check_output(arguments.output)
    source = read_source(arguments.input)
    with compile_progress(arguments.quiet) as listener:
        result = compile_source(source, options, listener=listener)
    common.print_diagnostics(result.warnings)
    common.write_output(arguments.output, result.output)
    if not arguments.quiet:
        print(f"{_PROG}: {_summary(result)}", file=sys.stderr)
    return common.EXIT_OK


def _is_binary(flags: IreeFlags) -> bool:
    return flags.emit_bytecode if flags.outputs_mlir else flags.output_format != "vm-c"


def _summary(result: CompileResult) -> str:
    total, anchored = len(result.kernels), len(result.anchored)
    summary = f"anchored {anchored} of {total} kernel{'s' * (total != 1)}"
    if anchored < total:
        summary += f"; {total - anchored} passed through to IREE"
    return summary
