"""The figures of an AMD kernel's hot loop in words, each marked as a count or an estimate."""

from __future__ import annotations

from layout_passes.pipelines.explaining.model import KernelReport

_PER = "per 1,024 matrix cycles"


def figures(kernel: KernelReport) -> list[tuple[str, str, str]]:
    """The name, the value and the kind of each figure that the kernel has."""
    loop = kernel.hot_loop
    if loop is None or (counts := loop.counts) is None or (estimates := loop.estimates) is None:
        return []
    hidden, use = counts.hidden, estimates.matrix_use
    rows = [
        ("vector cycles", f"{counts.vector_cycles:,.0f} {_PER}", "count"),
        ("LDS instructions", f"{counts.lds_instructions:,.0f} {_PER}", "count"),
        ("hidden", "" if hidden is None else f"{hidden:.0%} of the vector cycles", "count"),
        ("longest bare stretch", f"{counts.longest_bare_stretch:,} vector cycles", "count"),
        ("ping-pong", "yes" if counts.ping_pong else "no", "count"),
        ("LDS stalls", f"{estimates.lds_stalls:,.0f} {_PER}", "estimate"),
        ("matrix-core use", "" if use is None else f"{use:.0%}", "estimate"),
    ]
    return [(name, value, kind) for name, value, kind in rows if value]


def caveats(kernel: KernelReport) -> list[str]:
    """What the figures rest on, and why any is missing."""
    if (loop := kernel.hot_loop) is None:
        return []
    if loop.counts is None or loop.estimates is None:
        return [f"There are no figures for a hot loop. {loop.left_out}"]
    latencies = loop.estimates.latencies
    basis = (
        f"One trip has {loop.counts.matrix_cycles:,} matrix cycles. Nothing here was timed: estimates assume "
        f"latencies of {latencies.lds} cycles for LDS and {latencies.global_memory} for global memory."
    )
    return [f"{basis} {loop.left_out}" if loop.left_out else basis]
