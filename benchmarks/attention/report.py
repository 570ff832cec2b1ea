"""Turns measurements into Markdown tables and a plot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

from workloads import SUITES, Workload

Results = Mapping[str, Mapping[str, Mapping[str, float]]]  # By workload, program and quantity.

FLASH = "FlashAttention-2"
CONTENDERS = ("ours", FLASH, "cuDNN", "IREE")
MOST_ERROR = 2e-3


def wrong_results(results: Results) -> list[str]:
    return [
        f"{workload}, {name}: relative L2 error {found['error']:.1e}"
        for workload, programs in results.items()
        for name, found in programs.items()
        if not found["error"] < MOST_ERROR
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _time(results: Results, workload: Workload, name: str) -> float:
    """A variant that was not compiled, being the same program, took the same time as ours."""
    programs = results[workload.name]
    return programs.get(name, programs["ours"])["microseconds"]


def _speed(results: Results, workloads: Sequence[Workload], name: str, rival: str) -> str:
    timed = [each for each in workloads if rival in results[each.name]]
    ratios = [_time(results, each, rival) / _time(results, each, name) for each in timed]
    return f"{geometric_mean(ratios):.2f}" if ratios else "-"


def _suite(results: Results, workloads: Sequence[Workload]) -> Iterator[str]:
    def row(workload: Workload) -> list[str]:
        found = results[workload.name]
        times = [f"{found[name]['microseconds']:.1f}" if name in found else "-" for name in CONTENDERS]
        errors = " / ".join(
            f"{found[name]['error'] * 1e4:.1f}" if name in found else "-" for name in CONTENDERS
        )
        rate = workload.flops / found["ours"]["microseconds"] / 1e6
        speeds = [_speed(results, [workload], "ours", rival) for rival in CONTENDERS[1:]]
        return [workload.name, *times, f"{rate:.0f}", *speeds, errors]

    means = [f"**{_speed(results, workloads, 'ours', rival)}**" for rival in CONTENDERS[1:]]
    header = ["workload", "ours, µs", "FA-2, µs", "cuDNN, µs", "IREE, µs", "ours, TFLOP/s"]
    header += ["x FA-2", "x cuDNN", "x IREE", "errors, 1e-4"]
    yield _table(header, [*map(row, workloads), ["geometric mean", *[""] * 5, *means, ""]])

    names = sorted({name for each in workloads for name in results[each.name]})
    if candidates := [name for name in names if name.startswith("candidate")]:
        gaps = [
            _time(results, w, "ours") / min(_time(results, w, n) for n in ["ours", *candidates])
            for w in workloads
        ]
        yield (
            f"The planner's pick takes {geometric_mean(gaps):.3f} times as long as the fastest of its top "
            f"{len(candidates) + 1} in geometric mean, and {max(gaps):.3f} times at worst."
        )
    if variants := [name for name in names if name.startswith(("pipelined", "plan ", "without "))]:

        def variant(name: str) -> list[str]:
            slowdowns = {w.name: _time(results, w, name) / _time(results, w, "ours") for w in workloads}
            worst = max(slowdowns, key=slowdowns.__getitem__)
            mean = geometric_mean(slowdowns.values())
            return [
                name,
                _speed(results, workloads, name, FLASH),
                f"{mean:.2f}",
                f"{slowdowns[worst]:.2f} ({worst})",
            ]

        yield _table(["variant", "x FA-2", "time over ours", "at worst"], map(variant, variants))


def tables(results: Results, gpu: str) -> str:
    parts = [f"Measured on {gpu}."]
    for suite, workloads in SUITES.items():
        if timed := [workload for workload in workloads if workload.name in results]:
            parts += [f"### {suite}", *_suite(results, timed)]
    return "\n\n".join(parts) + "\n"


def plot(results: Results, gpu: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    workloads = [each for each in SUITES["headline"] if each.name in results]
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(
        zip(CONTENDERS, ("#0072b2", "#e69f00", "#bbbbbb", "#cc79a7"), strict=True)
    ):
        timed = [(i, each) for i, each in enumerate(workloads) if name in results[each.name]]
        rates = [each.flops / _time(results, each, name) / 1e6 for _, each in timed]
        label = "layout-passes" if name == "ours" else name
        axes.bar([i + (place - 1.5) * 0.21 for i, _ in timed], rates, 0.2, label=label, color=colour)
    axes.set_xticks(range(len(workloads)), [each.name for each in workloads], rotation=25, ha="right")
    axes.set(ylabel="TFLOP/s", title=f"f16 attention on {gpu}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
