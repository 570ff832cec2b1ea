"""layout-tune: times the planner's candidates on a GPU, and writes the winners as a plan file."""

from __future__ import annotations

import argparse
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.host.errors import RunError
from layout_passes.pipelines.commands import common
from layout_passes.pipelines.commands.run_flags import add_call_arguments, check_call_arguments
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.forks import ScratchFolder
from layout_passes.pipelines.iree_flags import iree_compile_path
from layout_passes.pipelines.options import CompileOptions, add_compile_arguments, parse_compile_arguments
from layout_passes.pipelines.running import flag_values
from layout_passes.pipelines.running.processes import identify
from layout_passes.pipelines.running.saved import looks_saved
from layout_passes.pipelines.runtime.devices import wrong_gpu
from layout_passes.pipelines.runtime.drivers import GPU_KINDS
from layout_passes.pipelines.runtime.libraries import OR_SIMULATE
from layout_passes.pipelines.source import Source, read_source
from layout_passes.pipelines.target_names import find_target, names_a_gpu
from layout_passes.pipelines.tuning import report
from layout_passes.pipelines.tuning.budget import Budget, OutOfTime
from layout_passes.pipelines.tuning.bundle import IREE, OTHER_DISPATCHES, Bundle, Store, load, save
from layout_passes.pipelines.tuning.contest import Contest

_PROG = "layout-tune"
_EXAMPLES = """
    layout-tune attention.mlir --device=hip -o plan.json
    layout-tune prefill.mlir --device=cuda --dynamic-sizes=4096 --budget=120 -o plan.json
    layout-tune model.mlir --target=mi300x --save=candidates.zip
    layout-tune candidates.zip --device=hip -o plan.json
    layout-compile model.mlir --target=mi300x --plan=plan.json -o model.vmfb
"""
_BUDGET, _TIME_LIMIT, _CANDIDATES = 600.0, 60.0, 8
_MOST_CANDIDATES = 100
# What a saved file has settled.
_FOR_COMPILING = (
    "function",
    "input",
    "parameters",
    "dynamic_sizes",
    "seed",
    "tolerance",
    "candidates",
    "save",
)


def main(argv: Sequence[str] | None = None) -> int:
    common.exit_on_termination()
    return common.run_command(_PROG, lambda: _main(sys.argv[1:] if argv is None else argv))


def _make_parser() -> argparse.ArgumentParser:
    description = (
        "Compiles the planner's best candidates and IREE's own kernels, checks and times them on a GPU,\n"
        "and writes the winners as a plan file for layout-compile --plan."
    )
    parser = common.make_parser(_PROG, description, _EXAMPLES)
    add = parser.add_argument
    add("file", metavar="FILE", help="MLIR text or bytecode, - for standard input, or a file from --save")
    add("--device", choices=GPU_KINDS, help="its first GPU is used (default: the target's kind)")
    add("-o", dest="output", metavar="OUT", help="the plan file, or - for standard output")
    add("--save", metavar="OUT", help="in place of -o: only compile, to time where there is no compiler")
    add(
        "--candidates",
        type=int,
        default=_CANDIDATES,
        metavar="N",
        help="the most plans to try for each kernel (default: %(default)d)",
    )
    add(
        "--budget",
        type=float,
        default=_BUDGET,
        metavar="SECONDS",
        help="for the whole run; the best so far is then written (default: %(default)g)",
    )
    add(
        "--time-limit",
        type=float,
        default=_TIME_LIMIT,
        metavar="SECONDS",
        help="after which a candidate counts as hung (default: %(default)g)",
    )
    add_call_arguments(parser)
    add("--quiet", action="store_true", help="show no progress")
    add_compile_arguments(parser)
    return parser


def _main(argv: Sequence[str]) -> int:
    parser = _make_parser()
    arguments, options = parse_compile_arguments(parser, common.with_flag_files(argv))
    is_saved = arguments.file != "-" and looks_saved(arguments.file)
    if is_saved:
        given = [name for name in _FOR_COMPILING if getattr(arguments, name) != parser.get_default(name)]
        if given or options != CompileOptions():
            what = f"--{given[0].replace('_', '-')}" if given else "target or compile options"
            raise OptionError(f"'{arguments.file}' is compiled already, so it takes no {what}")
    _check_usage(arguments, options)
    source = None if is_saved else read_source(arguments.file)
    if source and not (arguments.device or options.target or names_a_gpu(options.iree_flags)):
        raise OptionError("say which GPU to tune for: give --device=hip, --device=cuda or a --target")
    name = source.name if source else arguments.file
    try:
        with ScratchFolder("layout-tune-") as scratch:
            _tune(arguments, options, source, Store(scratch))
    except OutOfTime as ended:
        goal = "the default was compiled" if arguments.save else "anything was timed"
        message = f"the budget of {arguments.budget:g} s ended before {goal}; give a larger --budget"
        if ended.args:
            message += f". It ran out while {ended}, which may have hung"
        raise LayoutError([Diagnostic.in_file(name, message)]) from None
    except RunError as error:
        raise LayoutError([Diagnostic.in_file(name, str(error))]) from None
    return common.EXIT_OK


def _check_usage(arguments: argparse.Namespace, options: CompileOptions) -> None:
    check_call_arguments(arguments)
    if bool(arguments.output) == bool(arguments.save):
        raise OptionError("give either -o FILE for the plan, or --save=FILE to time on another machine")
    if arguments.save == "-":
        raise OptionError("--save writes a zip archive, which is not for standard output: name a file")
    for flag, seconds in (("--budget", arguments.budget), ("--time-limit", arguments.time_limit)):
        if not 0 < seconds < math.inf:
            raise OptionError(f"{flag} is {seconds:g}, but must be a number of seconds")
    if not 1 <= arguments.candidates <= _MOST_CANDIDATES:
        raise OptionError(f"--candidates is {arguments.candidates}, but must be from 1 to {_MOST_CANDIDATES}")
    if options.configs == "iree":
        raise OptionError("tuning needs the planner, which --configs=iree turns off: drop it")
    if options.emit_plan is not None:
        raise OptionError("-o writes the plans here: drop --emit-plan")
    if options.target and arguments.device not in (None, find_target(options.target).device):
        raise OptionError(f"--device={arguments.device} cannot run code for --target={options.target}")
    # With -o, a plan file may be tuned in place.
    inputs = (arguments.file, options.plan if arguments.save else None)
    common.check_output(arguments.output or arguments.save, inputs)


def _tune(
    arguments: argparse.Namespace, options: CompileOptions, source: Source | None, store: Store
) -> None:
    """Without a source, the input is a file from --save."""
    budget = Budget(arguments.budget, arguments.quiet)
    gpu: dict[str, str] = {}
    if source is None:
        bundle = load(arguments.file, store)
    else:
        # A GPU that is missing, or is another one, should show before minutes of compiling.
        if options.target and not arguments.save:
            gpu = _find_gpu(arguments, options.exact_target, budget)
        elif not (options.target or names_a_gpu(options.iree_flags)):
            gpu = _find_gpu(arguments, None, budget)
            options = replace(options, target=gpu["record"])
        bundle = _build(arguments, options, source, store, budget)
    if arguments.save:
        save(arguments.save, bundle, store)
        _summarise_saved(arguments, bundle)
        return
    contest = Contest(bundle, store, find_target(bundle.target).device, budget, arguments.time_limit)
    gpu = gpu or _find_gpu(arguments, bundle.target, budget)
    has_ended = False
    try:
        contest.run()
        has_ended = True
        # The file goes first, so that a reader who closes the pipe does not cost the result.
        common.write_output(arguments.output, contest.plan_file())
    finally:
        if has_ended or contest.trials:  # What was timed before a Ctrl-C is shown too.
            text = sys.stderr if arguments.output == "-" else sys.stdout
            device = f"{gpu['product']}, with kernels for {bundle.target}"
            print(report.tables(contest, device), file=text, flush=True)
            _warn(bundle, list(report.warnings(contest, has_ended)))
    if arguments.output != "-":
        words = ["layout-compile", bundle.source, *bundle.flags, f"--plan={arguments.output}"]
        print(f"\nwrote {arguments.output}; compile with\n  {shlex.join(words)} -o out.vmfb")


def _find_gpu(arguments: argparse.Namespace, target: str | None, budget: Budget) -> dict[str, str]:
    """What `identify` says. Raises if the GPU cannot run code for `target`."""
    kind = find_target(target).device if target else arguments.device
    if arguments.device not in (None, kind):
        raise OptionError(f"--device={arguments.device} cannot run code for {target}: use --device={kind}")
    gpu = budget.run(f"opening the device {kind}", identify, [kind], arguments.time_limit)
    if gpu.failure:
        cause = gpu.failure.replace(OR_SIMULATE, "")  # It cannot time a kernel.
        raise common.CommandError(
            f"cannot tune: {cause}\n"
            "To time on another machine, give the MLIR with --target=GPU --save=FILE, and take FILE there."
        )
    found = find_target(gpu.facts["record"])
    if target and (why := wrong_gpu(find_target(target).arch, found, gpu.facts["product"])):
        raise common.CommandError(f"{why}: use --target={found.name}")
    return gpu.facts


def _build(
    arguments: argparse.Namespace, options: CompileOptions, source: Source, store: Store, budget: Budget
) -> Bundle:
    try:
        iree_compile_path()
    except ModuleNotFoundError as missing:
        raise common.CommandError(
            f"{missing}; or run this with --target={options.target or 'GPU'} --save=FILE on a machine that "
            "has it, and give that file here"
        ) from None
    # Late, as it brings in the simulator, which a machine that only times has no use for.
    from layout_passes.pipelines.tuning.building import Builder, Call

    inputs, parameters = (
        flag_values.read_inputs(arguments.input),
        flag_values.read_parameters(arguments.parameters),
    )
    call = Call(
        arguments.function, inputs, arguments.dynamic_sizes, arguments.seed, parameters, arguments.tolerance
    )
    builder = Builder(source, options, call, store, budget)
    common.print_diagnostics(builder.warnings)
    return builder.bundle(arguments.candidates, budget if arguments.save else budget.half())


def _summarise_saved(arguments: argparse.Namespace, bundle: Bundle) -> None:
    others = [(kernel.name, each) for kernel in bundle.kernels for each in kernel.others]
    missing = [(name, each) for name, each in others if each.obstacle not in ("", OTHER_DISPATCHES)]
    # IREE's kernels come from one compile, so they share their obstacle.
    reasons = (
        f"{'--configs=iree' if each.label == IREE else f'{each.label} for {name}'}: {each.obstacle}"
        for name, each in missing
    )
    _warn(bundle, [*bundle.caveats, *dict.fromkeys(reasons)])
    count, kernels = sum(bool(each.launches) for _, each in others), len(bundle.kernels)
    device = find_target(bundle.target).device
    print(
        f"compiled the default and {count} more for {kernels} kernel{'s' * (kernels != 1)}; time them with\n"
        f"  {shlex.join([_PROG, arguments.save, f'--device={device}', '-o', 'plan.json'])}"
    )


def _warn(bundle: Bundle, messages: Sequence[str]) -> None:
    common.print_diagnostics(Diagnostic("warning", bundle.source, 0, 0, each) for each in messages)
