"""Times `scaled_dot_product_attention` on a GPU: what a call adds to its kernels, and both passes' kernels.

    python benchmarks/attention_call.py                               # compiles and times
    python benchmarks/attention_call.py --compile-for cuda:sm_90a     # only fills the folder; needs no GPU

With a folder that is filled, the first form needs no compiler. It exits with 1 if a result is wrong or
differs from run to run, or if ptxas finds that sm_90a code spills or loses a Hopper instruction.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

sys.path.insert(0, str(Path(__file__).resolve().parent / "attention"))

import ptxas
import timing
import training
from report import CUDNN, FLASH
from timing import Call
from training import STATIC, settings
from workloads import SUITES, Workload

from layout_passes.pipelines import (
    attention_support,
    compile_string,
    plan_attention,
    scaled_dot_product_attention,
    use_in_torch,
)
from layout_passes.pipelines.runtime.cache import FOLDER_VARIABLE
from layout_passes.pipelines.runtime.devices import find_device

_CALLS = 2000
_ROUNDS = 10
_SWITCHED = "PyTorch's, with the switch on"


def problem(
    batch: int, heads: int, key_heads: int, rows: int, keys: int, depth: int, causal: bool = False
) -> Workload:
    name = f"{batch} x {heads}/{key_heads} x {rows}/{keys} x {depth}" + " causal" * causal
    return Workload(name, batch, key_heads, rows, keys, depth, heads // key_heads, causal)


SHORT = (problem(1, 16, 16, 128, 128, 64), problem(1, 32, 8, 1, 1024, 128))
LONG = (
    *(
        problem(16384 // length, 16, 16, length, length, depth, causal)
        for depth, causal, length in itertools.product((64, 128), (False, True), (1024, 4096))
    ),
    problem(2, 32, 8, 4096, 4096, 128, True),
)
HEADLINE = SUITES["headline"]
_PARTS = ("overhead", "forward", "backward")


def shapes_of(part: str) -> Sequence[Workload]:
    return {"overhead": SHORT, "forward": (*LONG, *HEADLINE), "backward": LONG}[part]


def device_times(call: Call) -> dict[str, float]:
    """The median microseconds of everything that one call does on the device, copies included, by name."""
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(_ROUNDS):
            call()
        torch.cuda.synchronize()
    spans = defaultdict(list)
    for event in (event for event in trace.events() if event.device_type.name == "CUDA"):
        spans[event.name].append(event.time_range.elapsed_us())
    return {
        name: statistics.median(each) * max(1, round(len(each) / _ROUNDS)) for name, each in spans.items()
    }


def latency(calls: Iterable[Call]) -> float:
    """The median microseconds from the start of a call on an idle GPU until its result is there."""
    times = []
    for call in calls:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def short_calls(shape: Workload) -> dict[str, list[Call]]:
    query, key, value = inputs = timing.random_tensors(shape, "cuda")
    ours = partial(scaled_dot_product_attention, **settings(shape))
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, **settings(shape))
    shorter = [(query, key[:, :, :-cut], value[:, :, :-cut]) for cut in range(1, 101)]
    return {
        "repeated": [partial(ours, *inputs)] * _CALLS,
        "plan.execute": [partial(plan_attention(*inputs, **settings(shape)).execute, *inputs)] * _CALLS,
        "a new length each time": [partial(ours, *each) for each in shorter],
        "PyTorch's own": [partial(theirs, *inputs)] * _CALLS,
        _SWITCHED: [partial(theirs, *inputs)] * _CALLS,
        "attention_support": [partial(attention_support, *inputs, **settings(shape))] * _CALLS,
    }


def report_overhead() -> None:
    print("| Problem | Call | Kernels | Added | Copies |\n| --- | --- | --- | --- | --- |")
    calls = {(shape, name): each for shape in SHORT for name, each in short_calls(shape).items()}

    def switch(name: str) -> AbstractContextManager[object]:
        return use_in_torch(strict=True) if name == _SWITCHED else nullcontext()

    # Once the profiler has run, every call to the driver stays slower. Cases take turns, as the host drifts.
    times = defaultdict(list)
    for turn, ((shape, name), each) in itertools.product(range(_ROUNDS), calls.items()):
        with switch(name):
            times[shape, name].append(latency(each[turn::_ROUNDS]))
    latencies = {case: statistics.median(each) for case, each in times.items()}
    for (shape, name), each in calls.items():
        with switch(name):
            work = device_times(each[0])
        copies, kernels = sum(event.startswith("Memcpy") for event in work), sum(work.values())
        print(
            f"| {shape.name} | {name} | {kernels:.1f} | {latencies[shape, name] - kernels:.0f} | {copies} |"
        )


def static_path(folder: Path, shape: Workload) -> Path:
    return folder / f"{shape.name.replace(' ', '').replace('/', '-')}.vmfb"


def compile_for(device: str, folder: Path, parts: Sequence[str]) -> list[str]:
    """Fills the plan cache, and writes the static programs. Returns the faults that ptxas finds."""
    hardware = find_device(device, None).hardware
    programs: dict[str, bytes] = {}
    for shape, backward in ((shape, part == "backward") for part in parts for shape in shapes_of(part)):
        tensors = timing.random_tensors(shape, "meta")
        plan = plan_attention(*tensors, **settings(shape), device=device, backward=backward)
        for program in plan._programs:  # Shapes that differ only in batch and lengths share theirs.
            if (code := b"\0".join(program.files.values())) not in programs.values():
                programs[f"{shape.name}, {program.variant.job}"] = code
    folder.mkdir(parents=True, exist_ok=True)
    for shape in shapes_of("forward") if "forward" in parts else ():
        programs[f"{shape.name}, static"] = compile_string(shape.mlir(), target=hardware.name)
        static_path(folder, shape).write_bytes(programs[f"{shape.name}, static"])
    assembled = ptxas.assemble_all(programs, jobs=1)
    print(ptxas.summary(assembled))
    # With run-time strides, sm_80's widest tiles are known to spill a few words.
    return ptxas.faults(assembled) if hardware.arch == "sm_90a" else []


def report_passes(folder: Path, parts: Sequence[str], rounds: int) -> list[str]:
    """Returns what is wrong with the results."""
    forwards, backwards = [], []
    if "forward" in parts:
        for title, shapes in (("Forward", LONG), ("Forward, headline workloads", HEADLINE)):
            timed = [training.forward(shape, static_path(folder, shape), rounds) for shape in shapes]
            worst = max(each.microseconds(training.OURS) / each.microseconds(STATIC) for each in timed)
            print(f"\n### {title}\n\n{training.passes_table(timed, (STATIC, FLASH, CUDNN))}\n")
            print(f"At worst the call takes {worst:.3f} times as long as the static kernel.", flush=True)
            forwards += timed
    if "backward" in parts:
        backwards = [training.backward(shape, rounds) for shape in LONG]
        print(f"\n### Backward\n\n{training.passes_table(backwards, (FLASH, CUDNN))}", flush=True)
    return [fault for each in (*forwards, *backwards) for fault in each.faults()]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--compile-for", metavar="DEVICE", help="such as cuda:sm_90a or hip:gfx942")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("build/attention_call"),
        help=f"for static programs, and the cache unless {FOLDER_VARIABLE} is set (default: %(default)s)",
    )
    parser.add_argument("--part", action="append", choices=_PARTS, help="default: all; may be repeated")
    parser.add_argument("--rounds", type=int, default=15, help="calls of each pass (default: %(default)s)")
    return parser.parse_args()


def main() -> int:
    arguments = _arguments()
    folder, parts, faults, wrong = arguments.folder, arguments.part or _PARTS, [], []
    os.environ.setdefault(FOLDER_VARIABLE, str(folder / "cache"))
    if not (arguments.compile_for or torch.cuda.is_available()):
        raise SystemExit("torch sees no GPU; use --compile-for to fill a folder for a machine that has one")
    if arguments.compile_for or importlib.util.find_spec("iree.compiler"):
        faults = compile_for(arguments.compile_for or timing.DRIVER, folder, parts)
    elif "forward" in parts and not all(
        static_path(folder, shape).exists() for shape in shapes_of("forward")
    ):
        raise SystemExit(f"{folder} lacks the static programs; fill it with --compile-for, and bring it here")
    if not arguments.compile_for:
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, f16; times in microseconds\n")
        if "overhead" in parts:
            report_overhead()
        wrong = report_passes(folder, parts, arguments.rounds)
    print(*(f"PTXAS: {each}" for each in faults), *(f"WRONG: {each}" for each in wrong), sep="\n")
    return 1 if faults or wrong else 0


if __name__ == "__main__":
    sys.exit(main())
