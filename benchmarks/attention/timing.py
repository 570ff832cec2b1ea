"""Times compiled programs and PyTorch's attention on one GPU. It needs torch and IREE's runtime only."""

from __future__ import annotations

import itertools
import statistics
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from report import CUDNN, FLASH
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from workloads import Workload

from layout_passes.host.elements import dtype_of, element_of
from layout_passes.host.signature import ValueType
from layout_passes.pipelines.runtime.vm import LoadedModule

Call = Callable[[], Any]

DEVICE, DRIVER = "cuda", "hip" if torch.version.hip else "cuda"  # For torch, and for IREE.
PEERS = {FLASH: SDPBackend.FLASH_ATTENTION, CUDNN: SDPBackend.CUDNN_ATTENTION}
TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
_FLUSH_BYTES = 256 << 20
_FLUSH_KERNEL = "bitwise_not"
_VISIBLE_SHARE = 0.7


def kernel_spans(calls: Mapping[str, Call], rounds: int) -> dict[str, list[list[float]]]:
    """For each call and round, the microseconds that each of its kernels takes, from a cold cache.

    Calls take turns, so that a drifting clock treats them alike.
    """
    flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device=DEVICE)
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
    return spans_by_call(trace.events(), list(calls), rounds)


def spans_by_call(events: Sequence[Any], names: Sequence[str], rounds: int) -> dict[str, list[list[float]]]:
    kernels = [e for e in events if e.device_type.name == "CUDA" and not e.name.startswith("Mem")]
    spans: list[list[float]] = []
    for event in sorted(kernels, key=lambda event: event.time_range.start):
        if _FLUSH_KERNEL in event.name:
            spans.append([])
        elif spans:
            spans[-1].append(event.time_range.elapsed_us())
    spans = spans[1::2]
    if len(spans) != rounds * len(names) or not all(spans):
        raise SystemExit(
            f"the profiler saw {len(spans)} of {rounds * len(names)} calls, or one ran no kernel"
        )
    return {name: spans[i :: len(names)] for i, name in enumerate(names)}


def median_time(spans: Sequence[Sequence[float]]) -> float:
    return statistics.median(map(sum, spans))


def random_tensors(workload: Workload, device: str) -> list[Any]:
    """The query, key and value as PyTorch takes them, with the query's heads in one axis."""
    torch.manual_seed(0)
    query, *others = (
        torch.randn(shape, dtype=TYPES[workload.element], device=device) for shape in workload.shapes
    )
    return [query.flatten(1, 2), *others]


def random_mask(workload: Workload) -> Any:
    """With PyTorch's four axes. Each row keeps a key, and a padded batch at least half of them."""
    shape = workload.mask_shapes[1]
    if workload.mask == "bias":
        return torch.randn(shape, dtype=TYPES[workload.element], device=DEVICE)
    keys = torch.arange(workload.keys, device=DEVICE)
    if workload.mask == "padding":
        return keys < torch.randint(workload.keys // 2, workload.keys + 1, (*shape[:-1], 1), device=DEVICE)
    return (torch.rand(shape, device=DEVICE) < _VISIBLE_SHARE) | (keys == 0)


def as_bias(mask: Any, dtype: Any) -> Any:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def reference(
    workload: Workload, tensors: Sequence[Any], scale: float, bias: Any = None, grad_output: Any = None
) -> list[Any]:
    """The output and, given `grad_output`, the three gradients. In float64, a head at a time."""
    exact = [each.detach().double() for each in tensors]
    output, gradients = torch.empty_like(exact[0]), [torch.zeros_like(each) for each in exact]
    heads = workload.heads * workload.group
    hidden = torch.ones(workload.queries, workload.keys, dtype=torch.bool, device=DEVICE).triu(1)
    for b, h in itertools.product(range(workload.batch), range(heads)):
        places = (b, h), (b, h // workload.group), (b, h // workload.group)
        query, key, value = leaves = [
            each[place].requires_grad_(grad_output is not None)
            for each, place in zip(exact, places, strict=True)
        ]
        scores = (query * scale) @ key.T
        if bias is not None:
            scores = scores + bias.expand(workload.batch, heads, -1, -1)[b, h]
        if workload.causal:
            scores = scores.masked_fill(hidden, -torch.inf)
        result = scores.softmax(-1) @ value
        output[b, h] = result.detach()
        if grad_output is not None:
            parts = torch.autograd.grad(result, leaves, grad_output[b, h].double())
            for total, place, part in zip(gradients, places, parts, strict=True):
                total[place] += part
    return [output] if grad_output is None else [output, *gradients]


def relative_error(result: Any, expected: Any) -> float:
    return float((result.detach().reshape(expected.shape).double() - expected).norm() / expected.norm())


def compiled_call(
    workload: Workload, path: Path, tensors: Sequence[Any], mask: Any = None
) -> tuple[Call, Any]:
    """A call of a vmfb on copies of these tensors, and its result."""
    arrays = [on_host(each).reshape(shape) for each, shape in zip(tensors, workload.shapes, strict=True)]
    if mask is not None:
        arrays.append(on_host(mask).reshape(workload.mask_shapes[0]))
    module = LoadedModule(path.read_bytes(), DRIVER)
    call = module.bound("main", arrays, [ValueType(element_of(each.dtype), each.shape) for each in arrays])
    (result,) = module.on_host(call())
    return call, torch.from_numpy(result.view(np.int16).copy()).to(DEVICE).view(TYPES[workload.element])


def on_host(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # NumPy has it only through ml_dtypes.
        return tensor.view(torch.int16).numpy().view(dtype_of("bf16"))
    return tensor.numpy()


def peer_attention(name: str, workload: Workload, *tensors: Any, scale: float | None = None) -> Any:
    """`tensors` are the query, key, value and any mask."""
    with sdpa_kernel(PEERS[name]):
        return torch.nn.functional.scaled_dot_product_attention(
            *tensors, is_causal=workload.causal, scale=scale, enable_gqa=workload.group > 1
        )


def peers_result(name: str, workload: Workload, call: Call) -> Any:
    """None if the peer cannot take this problem, as FlashAttention-2 takes no mask."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return call()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        print(f"{workload.name}: {name} is left out, as PyTorch says: {cause}", file=sys.stderr)
        return None


def measure(workload: Workload, programs: Mapping[str, Path], rounds: int) -> dict[str, dict[str, float]]:
    """For each program and peer, its time and its relative L2 error against float64."""
    tensors = random_tensors(workload, DEVICE)
    mask = random_mask(workload) if workload.mask else None
    # PyTorch would convert a boolean mask at every call, with kernels that are not the peer's.
    bias = None if mask is None else as_bias(mask, tensors[0].dtype)
    (expected,) = reference(workload, tensors, workload.scale, bias)
    calls, errors = {}, {}
    for name, path in programs.items():
        calls[name], result = compiled_call(workload, path, tensors, mask)
        errors[name] = relative_error(result, expected)
    for name in PEERS:
        call = partial(peer_attention, name, workload, *tensors, bias, scale=workload.scale)
        if (result := peers_result(name, workload, call)) is not None:
            calls[name], errors[name] = call, relative_error(result, expected)
    spans = kernel_spans(calls, rounds)
    return {name: {"microseconds": median_time(spans[name]), "error": errors[name]} for name in calls}
