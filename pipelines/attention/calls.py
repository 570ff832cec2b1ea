"""Ask, plan and compute: the three calls, which take the same arguments."""

from __future__ import annotations

import os
from typing import Any

from layout_passes.pipelines.attention.inputs import named_inputs
from layout_passes.pipelines.attention.nested import is_jagged
from layout_passes.pipelines.attention.plan import AttentionPlan
from layout_passes.pipelines.attention.requests import AttentionSupport, Recipe, request_for, support
from layout_passes.pipelines.attention.routing import again, attend
from layout_passes.pipelines.attention.settings import NO_WINDOW, settings_of
from layout_passes.pipelines.attention.tensors import is_watched
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.options import KERNEL_VARIABLE, CompileOptions
from layout_passes.pipelines.runtime.arrays import is_tensor
from layout_passes.pipelines.runtime.devices import device_name


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    device: Any = None,
    return_lse: bool = False,
    engine: str | None = None,
    options: CompileOptions | None = None,
) -> Any:
    """PyTorch's call of this name, on NumPy arrays or anything with DLPack. A new kind of call compiles.

    `device` is "hip", "cuda" or "sim:gfx942" and the like. By default it is the arrays' GPU, and the
    simulator for host arrays. With `return_lse` the result is a pair: the output, and each row's log-sum-exp.
    Raises AttentionError for the arguments, and RunError for the device.
    """
    others = None
    if sinks is alibi_slopes is k_scale is v_scale is None and is_tensor(query) and not is_watched():
        kernel = engine or os.environ.get(KERNEL_VARIABLE)
        others = (
            dropout_p,
            is_causal,
            scale,
            enable_gqa,
            window_size,
            softcap,
            device,
            return_lse,
            kernel,
            options,
        )
        if (results := again(others, query, key, value, attn_mask)) is not None:
            return (results[0], results[1]) if return_lse else results[0]
    settings = settings_of(is_causal, scale, enable_gqa, window_size, softcap, k_scale, v_scale, dropout_p)
    inputs = named_inputs(query, key, value, attn_mask, sinks, alibi_slopes, k_scale, v_scale)
    recipe = Recipe(settings, None, device_name(device, query), engine, options)
    # A tensor in a number's place hashes by identity, and may hold another number next time.
    is_fixed = others is not None and not any(
        map(is_tensor, (*others, *(window_size if isinstance(window_size, tuple) else ())))
    )
    return attend(recipe, inputs, return_lse, others if is_fixed else None)


def attention_support(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    device: Any = None,
    backward: bool = False,
    engine: str | None = None,
    options: CompileOptions | None = None,
) -> AttentionSupport:
    """Whether the forward pass, or with `backward` the backward pass, can be computed. Nothing compiles."""

    def answer() -> AttentionSupport:
        settings = settings_of(
            is_causal, scale, enable_gqa, window_size, softcap, k_scale, v_scale, dropout_p
        )
        inputs = named_inputs(query, key, value, attn_mask, sinks, alibi_slopes, k_scale, v_scale)
        request = request_for(Recipe(settings, None, device_name(device, query), engine, options))
        return request.support(inputs, backward)

    return support(answer)


def plan_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    device: Any = None,
    return_lse: bool = False,
    backward: bool = False,
    engine: str | None = None,
    options: CompileOptions | None = None,
) -> AttentionPlan:
    """Compiles for arrays or ArraySpecs like these. A device such as "hip:gfx942" needs no GPU here."""
    settings = settings_of(is_causal, scale, enable_gqa, window_size, softcap, k_scale, v_scale, dropout_p)
    inputs = named_inputs(query, key, value, attn_mask, sinks, alibi_slopes, k_scale, v_scale)
    if is_jagged(query):
        raise AttentionError("a plan takes no nested tensors: use plan_varlen, with their values and offsets")
    request = request_for(Recipe(settings, None, device_name(device, query), engine, options))
    return AttentionPlan(settings, *request.programs(inputs, return_lse, backward))
