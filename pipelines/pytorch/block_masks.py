"""Checks FlexAttention's block masks while they can still be seen."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_mask

from layout_passes.pipelines.pytorch.flex_graphs import flex_calls


def check_block_masks(program: torch.export.ExportedProgram, inputs: Sequence[Any]) -> None:
    """Refuses a FlexAttention block mask that says more than its mask_mod, all that an importer keeps.

    `inputs` are flat. Raises ValueError.
    """
    _BlockMaskChecker(_with_own_buffers(program.module())).run(*inputs, enable_io_processing=False)


def _with_own_buffers(module: torch.nn.Module) -> torch.nn.Module:
    """Or a run would update the user's."""
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(owner, name, buffer.clone())
    return module


class _BlockMaskChecker(torch.fx.Interpreter):  # type: ignore[misc]
    def run_node(self, node: torch.fx.Node) -> Any:
        if node.target is torch.ops.higher_order.flex_attention:
            (query, key, _, _, blocks, _, _, _, captured), _ = self.fetch_args_kwargs_from_env(node)
            _check_blocks(blocks, captured, (*query.shape[:3], key.shape[2]))
        result = super().run_node(node)
        # A part of the model that is under `no_grad` or `autocast` is a graph of its own.
        if isinstance(result, torch.fx.GraphModule) and flex_calls(result.graph):
            return lambda *arguments: _BlockMaskChecker(result).run(*arguments)
        return result


def _check_blocks(blocks: Sequence[Any], captured: Sequence[torch.Tensor], scores: Sequence[int]) -> None:
    """PyTorch's kernels see all of a full block, what mask_mod keeps of a partial one, and nothing else."""
    _, _, counts, indices, full_counts, full_indices, *_, height, width, mask_mod = blocks
    batches, heads, rows, keys = scores
    row_blocks, key_blocks = torch.arange(rows) // height, torch.arange(keys) // width

    def listed(counts: torch.Tensor | None, indices: torch.Tensor, batch: int, head: int) -> torch.Tensor:
        """Which scores lie in one of the listed blocks."""
        if counts is None:
            return torch.tensor(False)
        place = batch % counts.shape[0], head % counts.shape[1]
        is_used = torch.arange(indices.shape[-1]) < counts[place][:, None]
        names = indices[place][..., None] == torch.arange(int(key_blocks[-1]) + 1)
        return (names & is_used[..., None]).any(1)[row_blocks][:, key_blocks]

    whole = create_mask(lambda b, h, q, k: mask_mod(b, h, q, k, *captured), *scores, device="cpu")
    for batch, head in itertools.product(range(batches), range(heads)):
        kept = whole[batch, head]
        seen = listed(full_counts, full_indices, batch, head) | (listed(counts, indices, batch, head) & kept)
        if not torch.equal(seen, kept):
            row, key = (seen != kept).nonzero()[0].tolist()
            raise ValueError(
                f"the blocks of a flex_attention mask and its mask_mod disagree on whether query {row} sees "
                f"key {key} (batch {batch}, head {head}), and only the mask_mod can be exported; say which "
                "keys are visible in the mask_mod, and make the block mask with create_block_mask"
            )
