"""Times a compiled matmul or convolution beside PyTorch's. It needs torch and IREE's runtime only."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import timing
import torch
from matmul_workloads import Convolution, Linear, Quantised
from torch.nn import functional

from layout_passes.host.elements import dtype_of, element_of
from layout_passes.host.signature import ValueType
from layout_passes.pipelines.runtime.vm import LoadedModule

PEER = "peer"

Case = tuple[list[Any], Callable[..., Any], list[Any]]
"""Our program's inputs, and PyTorch's function with its own."""


def _normal(problem: Any, *shape: int, scale: float = 1) -> Any:
    return torch.randn(shape, dtype=timing.TYPES[problem.element], device=timing.DEVICE) * scale


def _linear(problem: Any) -> Case:
    weights = _normal(problem, problem.n, problem.k, scale=problem.k**-0.5)
    tensors = [_normal(problem, problem.m, problem.k), weights, *[_normal(problem, problem.n)] * problem.bias]

    def layer(*operands: Any) -> Any:
        result = functional.linear(*operands)
        return functional.gelu(result) if problem.gelu else result

    return list(map(timing.on_host, tensors)), layer, tensors


def _quantised(problem: Any) -> Case:
    """PyTorch gets the weights already widened."""
    groups, count = (problem.n, problem.k // problem.group), 1 << int(problem.stored[1:])
    low = -count // 2 if problem.signed else 0
    stored = torch.randint(low, low + count, (*groups, problem.group), device=timing.DEVICE)
    x = _normal(problem, problem.m, groups[1], problem.group)
    scales = _normal(problem, *groups, scale=problem.k**-0.5 / count)
    zeros = [_normal(problem, *groups) + count / 2] * bool(problem.zeros)
    wide = (stored.to(x.dtype) - sum(each[..., None] for each in zeros)) * scales[..., None]
    weights = stored.to(torch.int8).cpu().numpy().astype(dtype_of(problem.stored))
    arrays = [timing.on_host(x), weights, *map(timing.on_host, (scales, *zeros))]
    return arrays, functional.linear, [x.flatten(1), wide.flatten(1)]


def _convolution(problem: Any) -> Case:
    """PyTorch gets both operands with their channels last, which is its faster form."""
    side, window = problem.size + problem.window - 1, problem.window
    image = _normal(problem, problem.batch, side, side, problem.channels)
    weights = _normal(problem, window, window, problem.channels, problem.filters, scale=0.05)
    filters = weights.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return (
        [timing.on_host(image), timing.on_host(weights)],
        lambda *operands: functional.conv2d(*operands).permute(0, 2, 3, 1),
        [image.permute(0, 3, 1, 2), filters],
    )


def measure(problem: Any, programs: Mapping[str, Path], rounds: int) -> dict[str, dict[str, float]]:
    """For each program and the peer, its time and its relative L2 error against float64."""
    torch.manual_seed(0)
    case = {Linear: _linear, Quantised: _quantised, Convolution: _convolution}[type(problem)]
    arrays, peer, tensors = case(problem)
    expected = peer(*(each.double() for each in tensors))
    calls: dict[str, timing.Call] = {PEER: lambda: peer(*tensors)}
    errors = {PEER: timing.relative_error(peer(*tensors), expected)}
    types = [ValueType(element_of(each.dtype), each.shape) for each in arrays]
    for name, path in programs.items():
        module = LoadedModule(path.read_bytes(), timing.DRIVER)
        calls[name] = module.bound("main", arrays, types)
        (result,) = module.on_host(calls[name]())
        found = torch.from_numpy(result.astype("f4")).to(timing.DEVICE)
        errors[name] = timing.relative_error(found, expected)
    spans = timing.kernel_spans(calls, rounds)
    return {name: {"microseconds": timing.median_time(spans[name]), "error": errors[name]} for name in calls}
