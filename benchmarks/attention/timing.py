"""Times compiled programs and PyTorch's attention on one GPU. It needs torch and IREE's runtime only."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from iree import runtime
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from workloads import Workload

PEERS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
_FLUSH_BYTES = 256 << 20
_FLUSH_KERNEL = "bitwise_not"


def kernel_times(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median microseconds that each call's kernels take on the device, from a cold cache.

    Calls take turns, so that a drifting clock treats them alike.
    """
    flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(rounds):
            for call in calls.values():
                flush.bitwise_not_()
                # Reading leaves the cache clean, so that no call pays for writing the flush back.
                flush.max()
                flush[:1].bitwise_not_()
                torch.cuda.synchronize()
                call()
                torch.cuda.synchronize()
    events = [e for e in trace.events() if e.device_type.name == "CUDA" and not e.name.startswith("Mem")]
    spans: list[float] = []
    for event in sorted(events, key=lambda event: event.time_range.start):
        if _FLUSH_KERNEL in event.name:
            spans.append(0.0)
        elif spans:
            spans[-1] += event.time_range.elapsed_us()
    spans = spans[1::2]
    if len(spans) != rounds * len(calls) or min(spans) == 0:
        raise SystemExit(
            f"the profiler saw {len(spans)} of {rounds * len(calls)} calls, or one ran no kernel"
        )
    return {name: statistics.median(spans[i :: len(calls)]) for i, name in enumerate(calls)}


def reference(workload: Workload, query: Any, key: Any, value: Any) -> Any:
    """In float64, a head at a time."""
    result = torch.empty(query.shape, dtype=torch.float64, device="cuda")
    for b in range(workload.batch):
        for h in range(workload.heads):
            scores = query[b, h].double() @ key[b, h].double().T * workload.scale
            if workload.causal:
                scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(1), -torch.inf)
            result[b, h] = scores.softmax(-1) @ value[b, h].double()
    return result


def measure(workload: Workload, programs: Mapping[str, Path], rounds: int) -> dict[str, dict[str, float]]:
    """For each program and peer, its time and its relative L2 error against float64."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in workload.shapes]
    expected = reference(workload, *tensors)
    config = runtime.Config("hip" if torch.version.hip else "cuda")
    arrays = [runtime.asdevicearray(config.device, tensor.cpu().numpy()) for tensor in tensors]
    calls: dict[str, Callable[[], Any]] = {}
    errors = {}

    def add(name: str, call: Callable[[], Any], result: Any) -> None:
        calls[name] = call
        errors[name] = float((result.reshape(expected.shape).double() - expected).norm() / expected.norm())

    def with_peer(backend: SDPBackend) -> Any:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                tensors[0].flatten(1, 2),
                *tensors[1:],
                is_causal=workload.causal,
                scale=workload.scale,
                enable_gqa=workload.group > 1,
            )

    for name, path in programs.items():
        module = runtime.VmModule.copy_buffer(config.vm_instance, path.read_bytes())
        main = runtime.load_vm_module(module, config)["main"]
        add(name, partial(main, *arrays), torch.from_numpy(main(*arrays).to_host().copy()).cuda())
    for name, backend in PEERS.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                add(name, partial(with_peer, backend), with_peer(backend))
        except RuntimeError:
            print(f"{workload.name}: PyTorch has no {name} kernel for this problem on this GPU")
    times = kernel_times(calls, rounds)
    return {name: {"microseconds": times[name], "error": errors[name]} for name in calls}
