"""Prints the figures of our kernels' hot loops on AMD targets, with IREE's in brackets. No GPU is needed.

They are counts and estimates from the assembly and the simulator, not times. docs/benchmarks.md defines them.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from layout_passes.pipelines.target_names import find_target

# The programs come from the tests' writer. Without the checkout, test/layout_passes could hide the package.
sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("test", ""))

from amd_table import MISSING, parse_with_targets, print_header, print_row
from support.attention import Attention

from layout_passes.diagnostics import LayoutError
from layout_passes.pipelines import CompileOptions, KernelCounts
from layout_passes.pipelines.attention.building import compile_variant
from layout_passes.pipelines.attention.problem import describe
from layout_passes.pipelines.attention.settings import Settings
from layout_passes.pipelines.running.runnable import compile_runnable
from layout_passes.pipelines.runtime.memory import ArrayLayout
from layout_passes.pipelines.source import make_source
from layout_passes.simulator.assembly import Resources
from layout_passes.simulator.buffers import Buffer, Span
from layout_passes.simulator.counting.counts import count_launch
from layout_passes.simulator.host.commands import Dispatch
from layout_passes.simulator.hot_loop.figures import Latencies, LoopFigures, loop_figures

# One of each kind. The others have the instructions and the register file of one of these.
LISTED = ("gfx942", "gfx950", "gfx908", "gfx90a", "gfx1100", "gfx1102", "gfx1201")
IN_FULL = ("gfx942", "gfx950")
FLUX, SDXL = (24, 4608, 128), (20, 4096, 64)  # Heads, length and head size.

COLUMNS = (
    *("vector cycles", "LDS instructions", "hidden", "longest bare stretch", "ping-pong"),
    *("LDS stalls, estimate", "matrix-core use, estimate"),
    *("MMA work over needed", "LDS cycles over conflict-free", "registers", "spills", "waves per SIMD"),
)
BESIDE_IREE = (
    "vector cycles",
    "LDS instructions",
    "hidden",
    "matrix-core use, estimate",
    "MMA work over needed",
)


@dataclass(frozen=True)
class Kernel:
    figures: LoopFigures
    launch: KernelCounts
    needed_flops: float

    def cells(self) -> dict[str, str]:
        launch, resources = self.launch, self.launch.resources
        assert isinstance(resources, Resources)
        found = {
            "MMA work over needed": f"{launch.mma_flops / self.needed_flops:.2f}",
            "registers": str(resources.vector_registers),
            "spills": str(resources.vector_spills),
            "waves per SIMD": f"{resources.waves_per_simd:g}",
        }
        if ideal := launch.conflict_free_shared_cycles:
            found["LDS cycles over conflict-free"] = f"{launch.shared_cycles / ideal:.2f}"
        if (counts := self.figures.counts) and (estimates := self.figures.estimates):
            found |= {
                "vector cycles": f"{counts.vector_cycles:.0f}",
                "LDS instructions": f"{counts.lds_instructions:.0f}",
                "longest bare stretch": str(counts.longest_bare_stretch),
                "ping-pong": "yes" if counts.ping_pong else "no",
                "LDS stalls, estimate": f"{estimates.lds_stalls:.0f}",
            }
            shares = {"hidden": counts.hidden, "matrix-core use, estimate": estimates.matrix_use}
            found |= {column: f"{share:.0%}" for column, share in shares.items() if share is not None}
        return found


@dataclass(frozen=True)
class Row:
    name: str
    ours: Kernel | None
    irees: Kernel | None = None

    def cells(self) -> Iterator[str]:
        ours, irees = (kernel.cells() if kernel else {} for kernel in (self.ours, self.irees))
        for column in COLUMNS:
            beside = f" ({irees[column]})" if column in BESIDE_IREE and column in irees else ""
            yield ours.get(column, MISSING) + beside


Workload = Callable[[str, Latencies], list[Row]]


def _product_flops(heads: int, length: int, head_size: int) -> int:
    """Of one of attention's products, such as Q·K."""
    return 2 * heads * length * length * head_size


def _program(name: str, text: str, flops: float, length: int | None = None) -> dict[str, Workload]:
    """`length` is given to each dynamic size."""

    def kernel(options: CompileOptions, latencies: Latencies) -> Kernel | None:
        runnable, result = compile_runnable(make_source(text), options)
        figures = loop_figures(result.intermediates, latencies)
        if not any(each.counts for each in figures.values()):
            return None
        launch = max(runnable.count(dynamic_sizes=length or ()), key=lambda each: each.mma_flops)
        return Kernel(figures[launch.kernel], launch, flops)

    def rows(target: str, latencies: Latencies) -> list[Row]:
        ours = kernel(CompileOptions(target=target), latencies)
        try:
            return [Row(name, ours, kernel(CompileOptions(target=target, configs="iree"), latencies))]
        except LayoutError as error:
            print(f"{name}: IREE's config does not compile: {error.diagnostics[0].message}", file=sys.stderr)
            return [Row(name, ours)]

    return {name: rows}


def _forward(
    model: str, shape: tuple[int, int, int], element: str = "f16", causal: bool = False, dynamic: bool = False
) -> dict[str, Workload]:
    heads, length, head_size = shape
    options = {"element": element, "mask": "causal" if causal else None, "dynamic": "ms" if dynamic else ""}
    text = Attention(length, length, head_size, heads=heads, **options).mlir()
    name = ", ".join([model, element, *["causal"] * causal, *["dynamic"] * dynamic])
    return _program(name, text, _product_flops(*shape) * (1 if causal else 2), length if dynamic else None)


def _backward(target: str, latencies: Latencies) -> list[Row]:
    """The attention call's two large kernels. IREE has none to compare with."""
    operand = ArrayLayout.dense((1, *FLUX), "float16")
    forward = describe("forward+lse", dict.fromkeys(("query", "key", "value"), operand), Settings())
    call = describe("backward", forward.for_backward(), Settings())
    compiled = compile_variant(call.variant, "mma", CompileOptions(target=target, kernel="mma"))
    call, unused_scale = call.on(call.variant, find_target(target)), 0
    work = compiled.schedule.evaluate(
        [*call.lengths(call.variant), *call.integers(call.variant), unused_scale]
    )
    # Counting follows only the sizes, so any buffer that is large enough will do for all.
    size = max(*work.allocations, 4 * max(call.lengths(call.variant)))
    memory = Span(Buffer(size, "any array", zeroed=True), 0, size)
    figures, kernels = loop_figures(compiled.files, latencies), []
    for name, (x, y, z), constants, bindings in work.launches:
        if figures[name].counts:
            launch = Dispatch(name, (x, y, z), tuple(constants), (memory,) * len(bindings))
            kernels.append((figures[name], count_launch(compiled.simulated, launch)))
    # Each computes the scores and their gradient, and then one product for each of its results.
    products = {"dQ": 3, "dK and dV": 4}
    return [
        Row(f"Flux, f16, backward, {results}", Kernel(*kernel, number * _product_flops(*FLUX)))
        for (results, number), kernel in zip(products.items(), kernels, strict=True)
    ]


def _workloads(target: str) -> dict[str, Workload]:
    if target not in IN_FULL:
        return _forward("Flux", FLUX) | _forward("SDXL", SDXL)
    found: dict[str, Workload] = {}
    for element, causal, dynamic in itertools.product(("f16", "bf16"), (False, True), (False, True)):
        found |= _forward("Flux", FLUX, element, causal, dynamic)
    return found | _forward("SDXL", SDXL) | {"Flux, f16, backward": _backward}


def _cycles(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of cycles")
    return int(text)


def main() -> None:
    assumed = Latencies()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the workloads with this in their names")
    for flag, default in (("--lds-latency", assumed.lds), ("--global-latency", assumed.global_memory)):
        parser.add_argument(flag, type=_cycles, default=default, metavar="CYCLES", help=f"default: {default}")
    arguments = parse_with_targets(parser, LISTED)
    latencies = Latencies(arguments.lds_latency, arguments.global_latency)

    print_header("target", "workload", *COLUMNS)
    for target in arguments.targets:
        for name, workload in _workloads(target).items():
            for row in workload(target, latencies) if arguments.only in name else ():
                print_row(target, row.name, *row.cells())


if __name__ == "__main__":
    main()
