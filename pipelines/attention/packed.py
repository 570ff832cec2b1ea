"""Checks the arrays of a packed batch by the rules of PyTorch's `varlen_attn`, and finds its variant."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from layout_passes.host.elements import Array
from layout_passes.pipelines.attention.checks import check_head_sizes, check_others, check_reach, check_types
from layout_passes.pipelines.attention.problem import (
    ELEMENTS,
    Call,
    by_group,
    head_input,
    in_order,
    reading_of,
    scale_of,
)
from layout_passes.pipelines.attention.results import sink_terms
from layout_passes.pipelines.attention.settings import Longest, Settings
from layout_passes.pipelines.attention.variant import (
    ANY_STRIDE,
    COLUMN,
    DEPTH,
    GROUP,
    HEAD,
    KEY,
    LONGEST,
    PAGE,
    ROW,
    ROW_STATISTICS,
    SEQUENCE,
    Job,
    Reading,
    Variant,
)
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime.arrays import Result
from layout_passes.pipelines.runtime.memory import ArrayLayout

__all__ = ["NO_CACHE_GRADIENT", "TABLES", "check_entries", "describe_packed"]

TABLES = ("cu_seq_q", "cu_seq_k", "seqused_k", "block_table")
"""The inputs that hold lengths and page numbers."""

NO_CACHE_GRADIENT = (
    "seqused_k and block_table are for inference, and have no gradients: call under torch.no_grad(), "
    "or pack the keys and pass cu_seq_k alone"
)

_DIMENSIONS = {
    "query": (ROW, HEAD, DEPTH),
    "key": (PAGE, KEY, HEAD, DEPTH),
    "value": (PAGE, KEY, HEAD, COLUMN),
    **dict.fromkeys(("output", "grad_output"), (ROW, HEAD, COLUMN)),
    "seeds": (ROW, HEAD, COLUMN),
    **dict.fromkeys(ROW_STATISTICS, (HEAD, ROW)),
    **dict.fromkeys(TABLES[:3], (SEQUENCE,)),
    "block_table": (SEQUENCE, PAGE),
}


def describe_packed(
    job: Job, operands: Mapping[str, ArrayLayout], settings: Settings, longest: Longest
) -> Call:
    """`operands` are in the order of `Variant.inputs`. Raises AttentionError."""
    check_types(operands, settings)
    sequences, is_paged = _count_sequences(operands, job), "block_table" in operands
    query, key, value = (operands[name] for name in ("query", "key", "value"))
    _check_shapes(query, key, value, is_paged, settings.enable_gqa)
    (tokens, heads, depth), key_heads, columns = query.shape, key.shape[-2], value.shape[-1]
    output, page = (tokens, heads, columns), key.shape[1] if is_paged else 0
    check_others(operands, (), output, (heads, tokens), (1, heads, 1))
    keys = page * operands["block_table"].shape[1] * (key.shape[0] > 0) if is_paged else key.shape[0]
    if keys > LONGEST:
        raise AttentionError(f"block_table has room for {keys} keys, and the most is {LONGEST}: cut it short")
    sizes = {SEQUENCE: sequences, HEAD: key_heads, GROUP: heads // max(key_heads, 1), ROW: tokens, KEY: keys}
    sizes |= {DEPTH: depth, COLUMN: columns}

    strides, readings = {}, []
    for name, operand in operands.items():
        if name not in _DIMENSIONS:
            own, reading = head_input(name, operand, {SEQUENCE: sequences}, sizes, key_heads)
        else:
            dimensions = _DIMENSIONS[name][-len(operand.shape) :]
            steps = (step * (size > 1) for size, step in zip(operand.shape, operand.strides, strict=True))
            own = dict(zip(dimensions, steps, strict=True))
            if ROW in own:
                own |= by_group(own[HEAD], sizes)
            if name in TABLES:
                reading = Reading(name, ELEMENTS[operand.dtype], ANY_STRIDE)
            elif name in ROW_STATISTICS:
                reading = Reading(name, "f32", ANY_STRIDE)
            else:
                reading = reading_of(name, operand, own, dimensions[-1], sizes)
        if 0 not in sizes.values():
            check_reach(
                name,
                operand,
                own,
                sizes | {KEY: page or keys},
                (ROW,) if name in ROW_STATISTICS else (ROW, GROUP),
            )
        strides[name] = own
        readings.append(reading)

    scale, is_default = scale_of(settings, depth)
    # One split promises the same bits in any batch, and so the same program.
    one_row = longest.queries <= 1 and longest.splits != 1 and job != "backward"
    one_row &= not (settings.dropout or settings.is_causal)
    variant = Variant(
        *(job, in_order(readings), 0, key_heads, sizes[GROUP], depth, columns, one_row),
        is_causal=settings.is_causal,
        default_scale=is_default,
        window=(settings.window[0] >= 0, settings.window[1] >= 0 and not one_row),
        softcap=settings.softcap,
        scales_values=settings.output_scale != 1,
        splits=job != "backward",
        chunk=1,
        page=page,
    )
    results = [Result(output, query.dtype, output), Result((heads, tokens), "float32", (heads, tokens))]
    if job == "backward":
        results = [Result(each.shape, query.dtype, each.shape) for each in (query, key, value)]
        results += sink_terms(operands, (heads, tokens), 0)
    wanted = tuple(results[: 1 if job == "forward" else None])
    return Call(variant, operands, sizes, strides, scale, wanted, settings, longest)


def _count_sequences(operands: Mapping[str, ArrayLayout], job: Job) -> int:
    if "block_table" in operands and "seqused_k" not in operands:
        raise AttentionError("block_table is given without seqused_k: say how many keys each sequence has")
    if "block_table" not in operands and "cu_seq_k" not in operands:
        raise AttentionError(
            "cu_seq_k is None, and there is no block_table: say where each sequence's keys are"
        )
    if job == "backward" and "seqused_k" in operands:
        raise AttentionError(NO_CACHE_GRADIENT)
    sequences = sum(operands["cu_seq_q"].shape[:1]) - 1
    for name in (name for name in TABLES if name in operands):
        operand, rank, is_sum = operands[name], len(_DIMENSIONS[name]), name.startswith("cu_")
        if operand.dtype not in ("int32", "int64"):
            raise AttentionError(f"{name} is {operand.dtype}, but must be int32 or int64")
        if len(operand.shape) != rank or operand.shape[0] != max(sequences, 0) + is_sum:
            wanted = "(N + 1,)" if is_sum else "(N,)" if rank == 1 else "(N, pages of a sequence)"
            count = "" if name == "cu_seq_q" else f", and cu_seq_q has N = {sequences}"
            raise AttentionError(
                f"{name} has shape {operand.shape}, but must be {wanted} for N sequences{count}"
            )
    return sequences


def _check_shapes(
    query: ArrayLayout, key: ArrayLayout, value: ArrayLayout, is_paged: bool, enable_gqa: bool
) -> None:
    if len(query.shape) != 3 or not query.shape[-1]:
        raise AttentionError(f"query has shape {query.shape}, but must be (tokens, heads, head size)")
    form = (
        "(pages, page size, heads, head size)"
        if is_paged
        else "(tokens, heads, head size) without block_table"
    )
    for name, operand in (("key", key), ("value", value)):
        if len(operand.shape) != 3 + is_paged:
            raise AttentionError(f"{name} has shape {operand.shape}, but must be {form}")
    if key.shape[:-1] != value.shape[:-1]:
        raise AttentionError(f"key {key.shape} and value {value.shape} may differ only in their head size")
    check_head_sizes(query, key)
    heads, key_heads = query.shape[1], key.shape[-2]
    if heads != key_heads and not (enable_gqa and key_heads and heads % key_heads == 0):
        remedy = (
            "the second must divide the first" if enable_gqa else "for fewer key heads, pass enable_gqa=True"
        )
        raise AttentionError(f"query has {heads} heads and key {key_heads}: {remedy}")


def check_entries(tables: Mapping[str, Array], operands: Mapping[str, ArrayLayout], longest: Longest) -> None:
    """For host arrays whose shapes are right. Raises AttentionError, naming the first wrong entry."""
    key = operands["key"].shape
    queries = _lengths("cu_seq_q", tables["cu_seq_q"], operands["query"].shape[0])
    _check_range("the length that cu_seq_q gives sequence {}", queries, longest.queries, "max_q")
    if "block_table" in tables:
        keys, table = tables["seqused_k"], tables["block_table"]
        _check_range("seqused_k[{}]", keys, table.shape[1] * key[1], "the room in a row of block_table")
        is_used = np.arange(table.shape[1]) * key[1] < keys[:, None]
        _check_range("block_table[{}]", table, key[0] - 1, "key's last page", is_used)
    else:
        keys = _lengths("cu_seq_k", tables["cu_seq_k"], key[0])
        if "seqused_k" in tables:
            _check_range("seqused_k[{}]", tables["seqused_k"], keys, "the room that cu_seq_k gives it")
            keys = tables["seqused_k"]
    _check_range("the number of keys of sequence {}", keys, longest.keys, "max_k")


def _lengths(name: str, starts: Array, tokens: int) -> Array:
    _check_range(f"{name}[{{}}]", starts, tokens, "the number of tokens")
    lengths = np.diff(starts)
    for place in np.flatnonzero(lengths < 0)[:1]:
        raise AttentionError(
            f"{name}[{place + 1}] is {starts[place + 1]}, below the {starts[place]} before it: "
            "pass the running sum of the lengths"
        )
    return lengths


def _check_range(
    entry: str, values: Array, most: Array | int, limit: str, where: Array | bool = True
) -> None:
    for place in map(tuple, np.argwhere(((values < 0) | (values > most)) & where)[:1]):
        raise AttentionError(
            f"{entry.format(', '.join(map(str, place)))} is {values[place]}, but must be from 0 to "
            f"{np.broadcast_to(most, values.shape)[place]}, which is {limit}"
        )
