"""Times `scaled_dot_product_attention` on a GPU: what a call adds to its kernels, and the backward pass.

With --compile-for it only fills the plan cache (set LAYOUT_CACHE_DIR), for a machine without the compiler.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from layout_passes.pipelines import attention_support, plan_attention, scaled_dot_product_attention

Call = Callable[[], Any]

_CALLS = 500
_ROUNDS = 10


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    key_heads: int
    rows: int
    keys: int
    depth: int
    causal: bool = False

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.heads}/{self.key_heads} x {self.rows}/{self.keys} x {self.depth}"
        return sizes + " causal" * self.causal

    @property
    def settings(self) -> dict[str, Any]:
        return {"is_causal": self.causal, "enable_gqa": self.heads != self.key_heads}

    def tensors(self, device: str) -> list[Any]:
        shapes = [(self.heads, self.rows), *[(self.key_heads, self.keys)] * 2]
        return [
            torch.randn(self.batch, *each, self.depth, dtype=torch.float16, device=device) for each in shapes
        ]


SHORT = (Shape(1, 16, 16, 128, 128, 64), Shape(1, 32, 8, 1, 1024, 128))
LONG = (
    *(
        Shape(16384 // length, 16, 16, length, length, depth, causal)
        for depth, causal, length in itertools.product((64, 128), (False, True), (1024, 4096))
    ),
    Shape(2, 32, 8, 4096, 4096, 128, True),
)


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


def short_calls(shape: Shape) -> dict[str, list[Call]]:
    query, key, value = inputs = shape.tensors("cuda")
    ours = partial(scaled_dot_product_attention, **shape.settings)
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, **shape.settings)
    shorter = [(query, key[:, :, :-cut], value[:, :, :-cut]) for cut in range(1, 64)]
    return {
        "repeated": [partial(ours, *inputs)] * _CALLS,
        "plan.execute": [partial(plan_attention(*inputs, **shape.settings).execute, *inputs)] * _CALLS,
        "a new length each time": [partial(ours, *each) for each in shorter],
        "PyTorch's own": [partial(theirs, *inputs)] * _CALLS,
        "attention_support": [partial(attention_support, *inputs, **shape.settings)] * _CALLS,
    }


def report_overhead() -> None:
    calls = {(shape, name): each for shape in SHORT for name, each in short_calls(shape).items()}
    # Once the profiler has run, every call to the driver stays slower.
    latencies = {case: latency(each) for case, each in calls.items()}
    for (shape, name), each in calls.items():
        work = device_times(each[0])
        copies, kernels = sum(event.startswith("Memcpy") for event in work), sum(work.values())
        print(f"| {shape} | {name} | {kernels:.1f} | {latencies[shape, name] - kernels:.0f} | {copies} |")


def report_forward(shape: Shape) -> None:
    inputs = shape.tensors("cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        calls = (scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention)
        ours, peer = (sum(device_times(partial(call, *inputs, **shape.settings)).values()) for call in calls)
    print(f"| {shape} | {ours:.0f} | {peer:.0f} | {peer / ours:.2f} |")


def report_backward(shape: Shape) -> None:
    inputs = [each.requires_grad_() for each in shape.tensors("cuda")]
    given = torch.randn_like(inputs[0])
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = torch.nn.functional.scaled_dot_product_attention(*inputs, **shape.settings)
    outputs = (scaled_dot_product_attention(*inputs, **shape.settings), flash)
    calls = [partial(torch.autograd.grad, output, inputs, given, retain_graph=True) for output in outputs]
    pairs = zip(*(call() for call in calls), strict=True)
    difference = max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs)
    ours, theirs = map(device_times, calls)
    total, peer = sum(ours.values()), sum(theirs.values())
    parts = " + ".join(f"{ours[name]:.0f}" for name in sorted(ours))
    print(f"| {shape} | {total:.0f} ({parts}) | {peer:.0f} | {peer / total:.2f} | {difference:.1e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-for", metavar="DEVICE", help="such as cuda:sm_80 or hip:gfx942")
    if device := parser.parse_args().compile_for:
        for shape in (*SHORT, *LONG):
            for backward in {False, shape in LONG}:
                plan_attention(*shape.tensors("meta"), **shape.settings, device=device, backward=backward)
        return
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU; use --compile-for to fill a cache for a machine that has one")
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, f16; times in microseconds\n")
    print("| Problem | Call | Kernels | Added | Copies |\n| --- | --- | --- | --- | --- |")
    report_overhead()
    print("\n| Problem | Forward | FlashAttention-2 | Speed ratio |\n| --- | --- | --- | --- |")
    for shape in LONG:
        report_forward(shape)
    print("\n| Problem | Backward (delta + dQ + dK, dV) | FlashAttention-2 | Speed ratio | Difference |")
    print("| --- | --- | --- | --- | --- |")
    for shape in LONG:
        report_backward(shape)


if __name__ == "__main__":
    main()
