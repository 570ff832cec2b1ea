"""`attn_implementation="layout"` for the transformers library.

A model asks its implementation for a mask once, and hands that to every layer. Ours is a `_Mask`: not a
tensor, so a model that tries to compute with it fails. Given a tensor, some would add it and some negate it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from warnings import warn

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.utils import is_tracing

from layout_passes.pipelines.attention.calls import scaled_dot_product_attention
from layout_passes.pipelines.errors import AttentionError, FallbackWarning

__all__ = ["register"]

_NAME = "layout"
# Models pass these for the implementation to apply. Any other keyword is for another one, or for the model.
_UNSUPPORTED = ("indices", "block_indices", "cache")
_COMPUTES_WITH_MASK = (
    "this model computes with its attention mask, which attn_implementation='layout' does not build: "
    "use 'sdpa' with use_in_torch(), or 'eager'"
)


def register(device: str | None) -> None:
    AttentionInterface.register(_NAME, partial(_attention, device))
    AttentionMaskInterface.register(_NAME, _mask)


@dataclass(frozen=True, eq=False)
class _Mask:
    """A mask as arguments. Of the `shape` that it stands for, only the first `keys` can be seen."""

    shape: tuple[int, ...]
    keys: int
    window: tuple[int, int]  # With the last query at the last of those keys.
    visible: Any  # Booleans for all else: None, or one row of padding, or what no argument can say.
    ndim = 4

    def to(self, *_: Any, **__: Any) -> _Mask:
        """The layers of a model may lie on several devices. Each moves what it needs."""
        return self

    contiguous = to

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise AttentionError(_COMPUTES_WITH_MASK)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_COMPUTES_WITH_MASK)

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __invert__ = __bool__ = __eq__ = _refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise AttentionError(_COMPUTES_WITH_MASK)


def _mask(**asked: Any) -> Any:
    """Takes the keywords of transformers' `sdpa_mask`."""
    if isinstance(asked.get("attention_mask"), _Mask):  # `generate` makes the mask, and then the model does.
        return asked["attention_mask"]
    if (band := _as_band(**asked)) is not None:
        return band
    if asked["q_length"] != 1 and not torch.compiler.is_compiling():
        warn(
            "this model's mask is more than causality, a window and padding, so it is built in memory",
            FallbackWarning,
            stacklevel=2,
        )
    built = masking_utils.sdpa_mask(
        **{**asked, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    )
    return _Mask(tuple(built.shape), built.shape[-1], (-1, -1), built)


def _as_band(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    **_: Any,
) -> _Mask | None:
    """A skip is allowed only for the plain masks, with no overlay and no packed sequences."""
    is_causal = allow_is_causal_skip
    if not (is_causal or allow_is_bidirectional_skip):
        return None
    if local_size is None:
        plain = masking_utils.causal_mask_function if is_causal else masking_utils.bidirectional_mask_function
        if mask_function is not plain:
            return None
        window = (-1, 0 if is_causal else -1)
    elif local_size == getattr(config, "attention_chunk_size", None):
        return None
    else:
        window = (local_size - 1, 0) if is_causal else (local_size, local_size)
    keys = kv_length
    if window != (-1, -1):
        if isinstance(q_offset, torch.Tensor):  # A static cache's.
            if is_tracing(q_offset):
                return None
            q_offset = int(q_offset)
        keys = q_offset + q_length - kv_offset
        if keys > kv_length or (keys < kv_length and not is_causal):
            return None
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, None, None, kv_offset : kv_offset + keys]
        padding = padding if is_tracing(padding) or not padding.all() else None
    return _Mask((batch_size, 1, q_length, kv_length), keys, window, padding)


def _attention(
    device: str | None,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Any = None,
    softcap: float | None = None,
    s_aux: Any = None,
    sinks: Any = None,
    **others: Any,
) -> tuple[Any, None]:
    _check_keywords(module, others)
    rows, keys, window, mask = query.shape[-2], key.shape[-2], (-1, -1), attention_mask
    if isinstance(mask, _Mask):
        # A mask of one row is broadcast, as a tensor would be.
        fits = keys == mask.shape[3] and (
            rows == mask.shape[2] or (mask.shape[2] == 1 and mask.window == (-1, -1))
        )
        if not fits and (mask.window != (-1, -1) or mask.visible is not None):
            mask._refuse()
        window, keys, mask = mask.window, mask.keys if fits else keys, mask.visible
    elif (
        mask is None and rows > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    ):
        # As for `sdpa`, the first query then stands at the first key.
        window, keys = (-1, 0), rows
        if keys > key.shape[-2]:
            raise AttentionError(
                "a causal layer has more queries than keys, and no mask: use 'sdpa' or 'eager'"
            )
    if keys != key.shape[-2]:
        key, value = key[..., :keys, :], value[..., :keys, :]
    if mask is not None:
        mask = mask[..., :keys].to(query.device)
    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., :keys])
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        mask = mask.float()
    # This kind of program has the diagonal compiled in, and serves PyTorch's own calls too.
    is_triangle = bool(window == (-1, 0) and mask is None and rows == keys and rows > 1)
    output = scaled_dot_product_attention(
        *(query, key, value, mask, dropout, is_triangle, scaling, key.shape[1] != query.shape[1]),
        window_size=(-1, -1) if is_triangle or (window == (-1, 0) and rows == 1) else window,
        softcap=softcap,
        sinks=sinks if s_aux is None else s_aux,
        device=device,
    )
    return output.transpose(1, 2).contiguous(), None


def _with_bias(mask: Any, bias: Any) -> Any:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def _check_keywords(module: Any, keywords: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None:
            raise AttentionError(
                f"{type(module).__name__} passes `{name}`, which attn_implementation='layout' cannot apply: "
                "use 'sdpa' or 'eager'"
            )
    if keywords.get("output_attentions"):
        warn("attn_implementation='layout' stores no weights to return: use 'eager' for those", stacklevel=3)
