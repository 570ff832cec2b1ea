"""Spells FlexAttention out as a matmul, a softmax and a matmul, since ONNX's exporter has no op for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from layout_passes.pipelines.pytorch.flex_graphs import flex_calls, without_captures

aten = torch.ops.aten
_DIM = torch.export.Dim
Function = Callable[..., torch.Tensor]


def with_flex_spelt_out(
    program: torch.export.ExportedProgram, inputs: Sequence[torch.Tensor]
) -> torch.export.ExportedProgram:
    """`program` is what `captured` made of a module with these inputs."""
    module = program.module()
    graph = module.graph
    for call in flex_calls(graph):
        query, key, value, score_mod, blocks, scale, _, *captures = call.args
        call.target = _attention
        call.args = (without_captures(query), key, value, scale, score_mod, blocks[-1], *captures)
    # These alone read the block masks now, whose ops ONNX lacks too.
    for note in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(note)
    graph.eliminate_dead_code()
    module.recompile()
    names = program.graph_signature.user_inputs
    traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    shapes = [
        [_DIM.STATIC if isinstance(size, int) else _DIM.DYNAMIC for size in each.shape] for each in traced
    ]
    return torch.export.export(module, tuple(inputs), dynamic_shapes=shapes)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    score_mod: Function,
    mask_mod: Function,
    score_captures: Sequence[Any],
    mask_captures: Sequence[Any],
) -> tuple[torch.Tensor, ...]:
    """The output, and each row's log-sum-exp and largest score in units of log2."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (key, value))
    scores = query.float() @ key.float().mT * scale

    def modified(score: torch.Tensor, *position: torch.Tensor) -> torch.Tensor:
        visible = mask_mod(*position, *mask_captures)
        return torch.where(visible, score_mod(score, *position, *score_captures).float(), -math.inf)

    for_each: Function = modified
    for axis in reversed(range(4)):
        for_each = torch.vmap(for_each, (0, *(0 if each == axis else None for each in range(4))))
    positions = (torch.arange(size, dtype=torch.int32, device=scores.device) for size in scores.shape)
    scores = for_each(scores, *positions)
    weights = scores.softmax(-1)
    output = torch.where(weights.isnan(), 0, weights).to(value.dtype) @ value
    return output, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
