"""Ask, plan and compute for a packed batch: the three calls, which take the same arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

from layout_passes.pipelines.attention.inputs import packed_inputs, wants_lse
from layout_passes.pipelines.attention.plan import VarlenPlan
from layout_passes.pipelines.attention.requests import (
    AttentionSupport,
    Recipe,
    Request,
    request_for,
    support,
)
from layout_passes.pipelines.attention.routing import attend
from layout_passes.pipelines.attention.settings import NO_WINDOW, longest_of, settings_of
from layout_passes.pipelines.attention.variant import LONGEST
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.runtime.devices import device_name


class AuxRequest(NamedTuple):
    """What `varlen_attn` is to return besides the output. PyTorch's class of this name does as well."""

    lse: bool = False


def varlen_attn(
    query: Any,
    key: Any,
    value: Any,
    cu_seq_q: Any,
    cu_seq_k: Any,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    enable_gqa: bool = False,
    seqused_k: Any = None,
    block_table: Any = None,
    num_splits: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    device: Any = None,
    engine: str | None = None,
    options: CompileOptions | None = None,
) -> Any:
    """PyTorch's call of this name, on the arrays that `scaled_dot_product_attention` takes.

    Lengths and tables on a GPU are read only there. Raises AttentionError for the arguments, and RunError for
    the device.
    """
    settings = settings_of(False, scale, enable_gqa, window_size, softcap, k_scale, v_scale)
    tables = cu_seq_q, cu_seq_k, seqused_k, block_table
    inputs = packed_inputs(query, key, value, *tables, sinks, alibi_slopes, k_scale, v_scale)
    recipe = Recipe(
        settings, longest_of(max_q, max_k, num_splits), device_name(device, query), engine, options
    )
    return attend(recipe, inputs, wants_lse(return_aux))


def varlen_support(
    query: Any, key: Any, value: Any, cu_seq_q: Any, cu_seq_k: Any, max_q: int, max_k: int, **keywords: Any
) -> AttentionSupport:
    """As `attention_support`, for the arguments of `varlen_attn` and `backward`. Nothing compiles."""

    def answer() -> AttentionSupport:
        asked = _asked(query, key, value, cu_seq_q, cu_seq_k, **keywords)
        return asked.request.support(asked.inputs, asked.backward, longest_of(max_q, max_k, asked.splits))

    return support(answer)


def plan_varlen(
    query: Any,
    key: Any,
    value: Any,
    cu_seq_q: Any,
    cu_seq_k: Any,
    max_q: int | None = None,
    max_k: int | None = None,
    **keywords: Any,
) -> VarlenPlan:
    """As `plan_attention`, for the arguments of `varlen_attn` and `backward`.

    Without `max_q` it holds the programs for decoding steps and for all other batches, and takes any.
    """
    asked = _asked(query, key, value, cu_seq_q, cu_seq_k, **keywords)
    most_queries, most_keys = (LONGEST if each is None else each for each in (max_q, max_k))
    longest = longest_of(most_queries, most_keys, asked.splits)
    device, programs = asked.request.programs(asked.inputs, asked.lse, asked.backward, longest)
    if max_q is None and longest.splits != 1:
        steps = longest._replace(queries=1)
        programs = [
            *asked.request.programs(asked.inputs, asked.lse, False, steps, checks=False)[1],
            *programs,
        ]
    return VarlenPlan(asked.request.settings, device, programs)


class _Asked(NamedTuple):
    request: Request
    inputs: dict[str, Any]
    splits: int | None
    lse: bool
    backward: bool


def _asked(
    query: Any,
    key: Any,
    value: Any,
    cu_seq_q: Any,
    cu_seq_k: Any,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    enable_gqa: bool = False,
    seqused_k: Any = None,
    block_table: Any = None,
    num_splits: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    device: Any = None,
    backward: bool = False,
    engine: str | None = None,
    options: CompileOptions | None = None,
) -> _Asked:
    settings = settings_of(False, scale, enable_gqa, window_size, softcap, k_scale, v_scale)
    tables = cu_seq_q, cu_seq_k, seqused_k, block_table
    inputs = packed_inputs(query, key, value, *tables, sinks, alibi_slopes, k_scale, v_scale)
    request = request_for(Recipe(settings, None, device_name(device, query), engine, options))
    return _Asked(request, inputs, num_splits, wants_lse(return_aux), backward)
