"""layout-run: compiles a program and runs it, simulated on the CPU or on a GPU."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.host.elements import Array
from layout_passes.host.errors import RunError
from layout_passes.host.signature import checked_inputs
from layout_passes.pipelines.commands import common
from layout_passes.pipelines.commands.progress import compile_progress
from layout_passes.pipelines.commands.run_flags import add_call_arguments, check_call_arguments, not_negative
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.options import CompileOptions, add_compile_arguments, parse_compile_arguments
from layout_passes.pipelines.running import flag_values, report
from layout_passes.pipelines.running.inputs import with_sizes, with_values
from layout_passes.pipelines.running.runnable import (
    DEFAULT_TIME_LIMIT,
    DEVICES,
    Runnable,
    check_device,
    compile_runnable,
    host_of,
    input_types,
    program_of,
)
from layout_passes.pipelines.running.saved import looks_saved
from layout_passes.pipelines.runtime.drivers import open_gpu
from layout_passes.pipelines.source import read_source
from layout_passes.pipelines.target_names import find_target, names_a_gpu

_PROG = "layout-run"
_EXAMPLES = """
    layout-run attention.mlir --target=gfx942 --check
    layout-run attention.mlir --target=gfx1201 --input=@q.npy --input=@k.npy --input=@v.npy --output=@out.npy
    layout-run prefill.mlir --target=gfx950 --dynamic-sizes=2048 --counts
    layout-run attention.mlir --device=hip --check
    layout-run --self-test --device=hip
"""
_SECONDS_BEFORE_PROGRESS = 1
_VALUES_IN_A_SUMMARY, _VALUES_IN_FULL = 6, 1024


def main(argv: Sequence[str] | None = None) -> int:
    common.exit_on_termination()
    return common.run_command(_PROG, lambda: _main(sys.argv[1:] if argv is None else argv))


def _make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser(
        _PROG, "Compiles MLIR and runs it, simulated on the CPU or on a GPU.", _EXAMPLES
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="MLIR text or bytecode, - for standard input, or a file from --save")
    add("--device", choices=DEVICES, default="sim", help="default: sim, the simulator")
    add_call_arguments(parser)
    add("--output", action="append", default=[], help="one for each result: @out.npy, - to print, or empty")
    add(
        "--check", action="store_true", help="compare with the source computed by NumPy; exit 1 on a mismatch"
    )
    add("--counts", action="store_true", help="count each kernel's work; runs only for --check or --output")
    add(
        "--time-limit",
        type=not_negative(float),
        default=DEFAULT_TIME_LIMIT,
        metavar="SECONDS",
        help=f"refuse a simulation estimated to take longer (default: {DEFAULT_TIME_LIMIT:g})",
    )
    add("--save", metavar="OUT", help="store the compiled program, to run where there is no compiler")
    add("--quiet", action="store_true", help="show no progress")
    add("--self-test", action="store_true", help="in place of FILE: test the device; see --self-test --help")
    add_compile_arguments(parser)
    return parser


def _main(argv: Sequence[str]) -> int:
    if "--self-test" in argv:
        from layout_passes.pipelines.commands.self_test import self_test

        return self_test(argv)
    arguments, options = parse_compile_arguments(_make_parser(), argv)
    _check_usage(arguments)
    try:
        given = flag_values.read_inputs(arguments.input)
        parameters = flag_values.read_parameters(arguments.parameters)
        must_run = bool(arguments.check or arguments.output or not (arguments.counts or arguments.save))
        runnable = _obtain(arguments, options, must_run)
        if arguments.save:
            runnable.save(arguments.save)
        if not (must_run or arguments.counts):
            return common.EXIT_OK
        types = input_types(runnable, arguments.function)
        name = host_of(runnable).entry_point(arguments.function)
        if not arguments.input:
            given = list(with_sizes(types, arguments.dynamic_sizes))
        inputs = checked_inputs(name, types, given)
        if arguments.counts:
            for counts in runnable.count(inputs, function=name, parameters=parameters or None):
                print(report.describe_counts(counts))
        return _run(runnable, name, inputs, parameters, arguments) if must_run else common.EXIT_OK
    except RunError as error:
        source = "<stdin>" if arguments.file == "-" else arguments.file
        raise LayoutError([Diagnostic.in_file(source, str(error))]) from None


def _check_usage(arguments: argparse.Namespace) -> None:
    check_call_arguments(arguments)
    if arguments.tolerance is not None and not arguments.check:
        raise OptionError("--tolerance has no effect without --check")
    for flag in arguments.output:
        if flag not in ("", "-") and (flag[0] not in "@+" or len(flag) == 1):
            raise OptionError(
                f"--output={flag} must be @FILE, +FILE to append, - to print, or empty to discard"
            )
    for path in [flag[1:] for flag in arguments.output if flag[1:]] + [arguments.save] * bool(arguments.save):
        common.check_output(path)


def _obtain(arguments: argparse.Namespace, options: CompileOptions, must_run: bool) -> Runnable:
    if looks_saved(arguments.file):
        saved = Runnable.load(arguments.file)
        if options != CompileOptions():
            raise OptionError(
                f"'{arguments.file}' is compiled already, so it takes no target or compile options"
            )
        return saved
    if (
        options.target
        and arguments.device != "sim"
        and find_target(options.target).device != arguments.device
    ):
        raise OptionError(f"--device={arguments.device} cannot run code for --target={options.target}")
    source = read_source(arguments.file)
    if must_run and arguments.device != "sim" and not (options.target or names_a_gpu(options.iree_flags)):
        options = replace(options, target=open_gpu(arguments.device, 0).hardware.name)
    with compile_progress(arguments.quiet) as listener:
        runnable, result = compile_runnable(source, options, listener=listener)
    common.print_diagnostics(result.warnings)
    return runnable


def _run(
    runnable: Runnable,
    name: str,
    inputs: list[Any],
    parameters: dict[str, Array],
    arguments: argparse.Namespace,
) -> int:
    check_device(runnable, arguments.device)
    count = len(host_of(runnable).result_types(name))
    if arguments.output and len(arguments.output) != count:
        raise RunError(
            f"@{name} has {count} result{'s' * (count != 1)}, so it needs as many --output flags, "
            f"not {len(arguments.output)}; an empty --output= discards a result"
        )
    if arguments.device == "sim":  # Before random inputs are drawn, which is slow at such sizes.
        from layout_passes.pipelines.runtime.simulated import check_size

        check_size(program_of(runnable), inputs, name, arguments.time_limit)
    inputs = with_values(inputs, arguments.seed)
    with _progress_bar(arguments.quiet) as progress:
        results = runnable.run(
            inputs, arguments.device, function=name, parameters=parameters, time_limit=None, progress=progress
        )
    _deliver(results, arguments)
    if not arguments.check:
        return common.EXIT_OK
    comparisons = runnable.check(
        inputs, results, tolerance=arguments.tolerance, function=name, parameters=parameters
    )
    for number, comparison in enumerate(comparisons):
        if comparison.ok:
            print(f"result {number} matches the reference: {comparison}")
    if mismatches := [
        f"result {n} differs from the reference: {c}" for n, c in enumerate(comparisons) if not c.ok
    ]:
        raise RunError("\n".join(mismatches))
    return common.EXIT_OK


def _deliver(results: list[Array], arguments: argparse.Namespace) -> None:
    if not arguments.output:
        for number, result in enumerate(results):
            print(f"result {number}: {report.describe_result(result, _VALUES_IN_A_SUMMARY)}")
        return
    for path, data in flag_values.output_files(arguments.output, results).items():
        common.write_output(path, data)
    for number, (flag, result) in enumerate(zip(arguments.output, results, strict=True)):
        if flag == "-":
            print(f"result {number}: {report.describe_result(result, _VALUES_IN_FULL)}")


@contextmanager
def _progress_bar(quiet: bool) -> Iterator[Callable[[float], None] | None]:
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    style = "simulating {percentage:3.0f}% |{bar}| {elapsed}<{remaining}"
    with tqdm(total=1.0, bar_format=style, delay=_SECONDS_BEFORE_PROGRESS, leave=False) as bar:
        yield lambda done: bar.update(done - bar.n)
