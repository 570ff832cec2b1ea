"""Takes FlexAttention with dynamic sizes past two limits of `torch.export`.

`create_block_mask` counts blocks. With a dynamic length, that makes the export assume more than one block,
and gives sizes that IREE's importer cannot read. Since only the `mask_mod` is compiled, the blocks are made
from a stand-in of one element. `legalize-flex-attention` refuses a program that needs the stand-in's value.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn.attention import flex_attention

_LIBRARY = torch.library.Library("layout_passes", "FRAGMENT")
_LIBRARY.define("flex_unmade_mask(Tensor like) -> Tensor")
_LIBRARY.impl("flex_unmade_mask", torch.clone, "CompositeExplicitAutograd")


@contextmanager
def dynamic_flex_attention() -> Iterator[None]:
    to_blocks = flex_attention._convert_mask_to_block_mask  # Only `create_block_mask` calls it.

    def to_static_blocks(mask: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not all(map(has_static_value, mask.shape[-2:])):
            one = torch.ones(*mask.shape[:-2], 1, 1, dtype=mask.dtype, device=mask.device)
            mask = torch.ops.layout_passes.flex_unmade_mask(one)
        return to_blocks(mask, *arguments, **keywords)

    flex_attention._convert_mask_to_block_mask = to_static_blocks
    try:
        # PyTorch's cache fails where a function indexes a captured tensor that has two dynamic sizes.
        with torch._dynamo.config.patch(fake_tensor_cache_enabled=False):
            yield
    finally:
        flex_attention._convert_mask_to_block_mask = to_blocks
