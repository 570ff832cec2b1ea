"""Describes a call: its sizes, strides and results, and the variant that computes it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from layout_passes.dialect.hardware import Hardware
from layout_passes.pipelines.attention.checks import (
    FLOATS,
    CausalMask,
    broadcasts,
    check_matrices,
    check_others,
    check_reach,
    check_types,
    leading_sizes,
)
from layout_passes.pipelines.attention.results import gradient_of, sink_terms, steps_of, summed_to
from layout_passes.pipelines.attention.settings import LARGEST_SCALE, Longest, Settings
from layout_passes.pipelines.attention.variant import (
    ANY_STRIDE,
    COLUMN,
    DEPTH,
    GROUP,
    HEAD,
    KEY,
    KEY_SLOT,
    LONGEST,
    MASK_RUN,
    MERGES,
    PART,
    ROW,
    ROW_STATISTICS,
    SEQUENCE,
    SLOT,
    Job,
    Reading,
    Variant,
)
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime.arrays import Result
from layout_passes.pipelines.runtime.memory import FP8, ITEM_BYTES, ArrayLayout, Shape, strides_like
from layout_passes.planning.decode import (
    Split,
    decode_rows,
    key_grain,
    split_as_asked,
    split_for_decode,
    split_for_prefill,
)
from layout_passes.planning.plan import round_up

ELEMENTS = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "bool": "i8",
    "int32": "i32",
    "int64": "i64",
}
ELEMENTS |= {name: f"f8{name.removeprefix('float8_').upper()}" for name in FP8}


_WIDEST_LOAD = 16
_LARGE_LENGTH, _LARGE_ROWS = 2048, 1 << 17  # The latter counts every head and batch entry.


@dataclass(frozen=True)
class Call:
    """One call. `variant` is the most specialised that fits it."""

    variant: Variant
    operands: Mapping[str, ArrayLayout]
    sizes: Mapping[str, int]
    strides: Mapping[str, Mapping[str, int]]
    scale: float
    results: tuple[Result, ...]
    settings: Settings
    longest: Longest | None = None
    numbers: Mapping[str, int] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return 0 in self.sizes.values()

    def on(self, variant: Variant, hardware: Hardware) -> Call:
        """With the sizes and numbers that depend on the program and the GPU."""
        sizes, numbers = dict(self.sizes), dict(zip(("left", "right"), self.settings.window, strict=True))
        if variant.chunk:
            # Two more sequences hold the tokens that are in none.
            listed = sizes[SEQUENCE] + 2
            sizes[SLOT] = sizes[SEQUENCE] if variant.one_row else sizes[ROW] // variant.chunk + listed
            sizes[KEY_SLOT], numbers["halvings"] = sizes[KEY] // variant.chunk + listed, listed.bit_length()
        if variant.splits:
            sizes[PART], numbers["even"], numbers["longest"] = self._split(variant, hardware)
            sizes[MERGES] = int(sizes[PART] > 1)
        numbers["dropped"] = min(round(self.settings.dropout * (LONGEST + 1)), LONGEST)
        numbers["has_grad_lse"] = int("grad_lse" in self.operands)
        call = replace(self, sizes=sizes, numbers=numbers)
        if not variant.is_old:
            return call
        if "grad_lse" in self.operands:
            raise AttentionError(
                "this plan is too old for a gradient through the log-sum-exp: build it again"
            )
        return replace(call, results=call.results[: 2 if self.variant.gives_rest else None]).contiguous()

    def contiguous(self) -> Call:
        """With results whose strides follow no input's."""
        return replace(self, results=tuple(result._replace(strides=None) for result in self.results))

    def source_of(self, name: str) -> str:
        """The operand that is passed for a program's input. A `grad_lse` that is not given goes unused."""
        return name if name in self.operands else "lse"

    def _split(self, variant: Variant, hardware: Hardware) -> Split:
        sizes, longest = self.sizes, self.longest or Longest(1, self.sizes[KEY], None)
        if longest.splits:
            return split_as_asked(longest.splits)
        keys, (left, right) = min(longest.keys, sizes[KEY]), self.settings.window
        if left >= 0 and (variant.one_row or right >= 0):
            keys = min(keys, left + max(variant.chunk, 1) + right * (not variant.one_row))
        if variant.one_row:
            entries = sizes[SEQUENCE] if variant.chunk else math.prod(sizes[loop] for loop in variant.batch)
            workgroups = entries * variant.heads * -(-variant.group // decode_rows(hardware))
            rows = entries * variant.heads * variant.group
            key_bytes = (variant.depth + variant.columns) * ITEM_BYTES[self.operands["key"].dtype]
            keys = round_up(keys, key_grain(hardware, True))  # So a decoder's next lengths find it cached.
            return split_for_decode(workgroups, rows, keys, key_bytes, hardware, bool(variant.chunk))
        workgroups = -(-sizes[ROW] // variant.chunk) * variant.heads
        return split_for_prefill(
            workgroups, (longest.queries, keys), hardware.units, 4 * math.prod(self.results[0].shape)
        )

    def lengths(self, variant: Variant) -> list[int]:
        """The elements of each buffer that the program of `variant` is given."""
        operands = (self.operands[self.source_of(each.name)] for each in variant.inputs)
        return [each.span + each.skew // ITEM_BYTES[each.dtype] for each in operands]

    def integers(self, variant: Variant) -> list[int]:
        """The integer arguments of the program of `variant`, which must cover this problem's."""
        integers = [self.sizes[loop] for loop, size in variant.sizes.items() if size is None]
        integers += [self.numbers[name] for name in variant.numbers]
        for access in variant.inputs:
            operand, strides = (
                self.operands[self.source_of(access.name)],
                self.strides[self.source_of(access.name)],
            )
            integers.append(operand.skew // ITEM_BYTES[operand.dtype])
            integers += [strides[loop] for loop in variant.strided_loops(access)]
        for result, loops in zip(self.results, variant.strided_results, strict=False):
            integers += steps_of(result, [self.sizes[loop] for loop in loops[:-1]])
        return integers

    def for_backward(self) -> dict[str, ArrayLayout]:
        """The operands of a forward problem's backward pass, given a dense gradient."""
        output = ArrayLayout.dense(self.results[0].shape, self.results[0].dtype)
        lse = ArrayLayout.dense(output.shape[1::-1] if self.longest else output.shape[:-1], "float32")
        rest = {"lse_rest": lse} if self.variant.has_vast_mask else {}
        return {**self.operands, "output": output, "grad_output": output, "lse": lse, **rest}


def describe(
    job: Job, operands: Mapping[str, ArrayLayout], settings: Settings, causal_mask: CausalMask | None = None
) -> Call:
    """`operands` are in the order of `Variant.inputs`. Raises AttentionError."""
    query, key, value = operands["query"], operands["key"], operands["value"]
    wants_mask, job = job == "backward+mask", "backward" if job == "backward+mask" else job
    check_types(operands, settings)
    check_matrices(query, key, value)
    rank = max(len(query.shape), len(key.shape), len(value.shape))
    has_heads = rank > 3 or settings.enable_gqa

    def spread(numbers: Shape, filler: int) -> Shape:
        """As (batch..., heads, rows, columns), with at least one batch dimension."""
        numbers = (filler,) * (max(rank, 3 + has_heads) - len(numbers)) + numbers
        return numbers if has_heads else (numbers[0], filler, *numbers[1:])

    shapes = {name: spread(operands[name].shape, 1) for name in ("query", "key", "value")}
    *batch, heads = leading_sizes(shapes, operands, settings.enable_gqa)
    shared = math.lcm(shapes["key"][-3], shapes["value"][-3]) or 1
    rows, depth, keys, columns = *query.shape[-2:], *value.shape[-2:]
    leading = tuple([*batch, heads] if has_heads else batch)[: None if rank > 2 else 0][-(rank - 2) :]
    output = (*leading, rows, columns)
    check_others(operands, (*leading, rows, keys), output, output[:-1], (*leading, 1, 1))
    if causal_mask:
        causal_mask.check(rows, keys, settings)
    is_causal = settings.is_causal or causal_mask is not None
    lower_right = causal_mask is not None and causal_mask.corner == "lower right"
    lower_right |= not is_causal and (max(settings.window) >= 0 or "alibi_slopes" in operands)

    sizes = {f"batch{i}": size for i, size in enumerate(batch)}
    outer = tuple(sizes)
    sizes |= {HEAD: shared, GROUP: heads // shared, ROW: rows, KEY: keys, DEPTH: depth, COLUMN: columns}
    one_row = rows == 1 and (lower_right or not is_causal) and job != "backward" and not settings.dropout
    strides, accesses = {}, []
    for name, operand in operands.items():
        if name not in _MATRIX_LOOPS:
            entries = dict(zip(outer, batch, strict=True))
            of_keys = shapes["value" if name == "v_scale" else "key"][-3]
            strides[name], access = head_input(name, operand, entries, sizes, of_keys)
            check_reach(name, operand, strides[name], sizes, ())
            accesses.append(access)
            continue
        shape, steps = operand.shape, operand.strides
        if name in ROW_STATISTICS:
            shape, steps = (*shape, 1), (*steps, 0)
        steps = spread(tuple(step * (size > 1) for size, step in zip(shape, steps, strict=True)), 0)
        own = dict(zip((*outer, HEAD, *_MATRIX_LOOPS[name]), steps, strict=True))
        repeat = 1
        if name in ("key", "value"):
            repeat = shared // shapes[name][-3] if shapes[name][-3] > 1 else 1
        else:
            own |= by_group(own[HEAD], sizes)
        inner = ROW if name in ROW_STATISTICS else _MATRIX_LOOPS[name][1]
        access = reading_of(name, operand, own, inner, sizes)
        if 0 not in sizes.values():
            check_reach(name, operand, own, sizes, (GROUP if one_row else ROW,))
        accesses.append(replace(access, has_rows=name != "attn_mask" or own[ROW] != 0, repeat=repeat))
        strides[name] = own

    scale, default_scale = scale_of(settings, depth)
    heads_and_sizes = (shared, sizes[GROUP], depth, columns)
    is_large = min(sizes[ROW], sizes[KEY]) >= _LARGE_LENGTH and math.prod(output[:-1]) >= _LARGE_ROWS
    kinds = (one_row, is_causal, default_scale, lower_right, is_large)
    variant = Variant(job, in_order(accesses), len(batch), *heads_and_sizes, *kinds)
    window = settings.window[0] >= 0, settings.window[1] >= 0 and not (is_causal or one_row)
    # A part's log-sum-exp would lose its count of keys beside a score of -1e9. `split-cache` keeps both.
    splits = one_row and not variant.has_vast_mask
    variant = replace(
        variant,
        window=window,
        softcap=settings.softcap,
        scales_values=settings.output_scale != 1,
        splits=splits,
    )
    results = [Result(output, query.dtype, output, strides=strides_like(query.shape, query.strides, output))]
    if job == "forward+lse":
        results += [Result(output[:-1], "float32", output[:-1])] * (1 + variant.gives_rest)
    if job == "backward":
        results = [
            gradient_of(operands[name], shapes[name], batch, heads if name == "query" else shared)
            for name in shapes
        ]
        results = [each._replace(dtype=query.dtype) for each in results]
        results += sink_terms(operands, (*batch, heads, rows), len(batch))
    if wants_mask:
        mask = operands["attn_mask"]
        shape = spread(mask.shape, 1)
        variant = replace(variant, mask_gradient="of keys" if shape[-2] == 1 else "of scores")
        results.append(summed_to(mask, shape, (*batch, heads, shape[-2], keys)))
    return Call(variant, operands, sizes, strides, scale, tuple(results), settings)


def in_order(readings: Sequence[Reading]) -> tuple[Reading, ...]:
    """A backward pass always takes a `grad_lse`, last, so that one program serves with and without it."""
    others = tuple(each for each in readings if each.name != "grad_lse")
    is_backward = any(each.name == "lse" for each in others)
    return (*others, Reading("grad_lse", "f32", ANY_STRIDE)) if is_backward else others


def scale_of(settings: Settings, depth: int) -> tuple[float, bool]:
    """With a number for `k_scale` in it, and whether that is the default."""
    scale = (depth**-0.5 if settings.scale is None else settings.scale) * settings.k_scale
    if not abs(scale) < LARGEST_SCALE:
        raise AttentionError(f"scale times k_scale is {scale}, but must be in float32's range")
    return scale, math.isclose(scale, depth**-0.5, rel_tol=1e-7)


def by_group(stride: int, sizes: Mapping[str, int]) -> dict[str, int]:
    """The stride from one query head to the next, as those of the two loops that the heads are."""
    return {HEAD: stride * sizes[GROUP] * (sizes[HEAD] > 1), GROUP: stride * (sizes[GROUP] > 1)}


def reading_of(
    name: str, operand: ArrayLayout, strides: dict[str, int], inner: str, sizes: Mapping[str, int]
) -> Reading:
    """An innermost dimension of size 1 counts as contiguous, also in `strides`."""
    if name == "seeds":
        return Reading(name, "i64", ANY_STRIDE)
    strides[inner] = strides[inner] if sizes[inner] > 1 else 1
    return Reading(name, ELEMENTS[operand.dtype], _run(name, operand, strides, inner, sizes[inner]))


def head_input(
    name: str, operand: ArrayLayout, entries: Mapping[str, int], sizes: Mapping[str, int], key_heads: int
) -> tuple[dict[str, int], Reading]:
    """The strides and reading of an input with a number for each head. `entries` are the batch's loops."""
    is_scale = name.endswith("scale")
    wanted = {HEAD: key_heads} if is_scale else {HEAD: sizes[HEAD] * sizes[GROUP]}
    wanted = {**entries, **wanted} if name == "alibi_slopes" else wanted
    if operand.dtype not in FLOATS:
        raise AttentionError(f"{name} is {operand.dtype}: convert it to float16, bfloat16 or float32")
    shape, full = operand.shape, tuple(wanted.values())
    if not broadcasts(shape, full) or (name == "sinks" and shape != full):
        form = "one number, or one for each key head" if is_scale else "a number for each query head"
        raise AttentionError(f"{name} has shape {shape}, but must have {form}, as in {full}")
    steps = [step * (size > 1) for size, step in zip(shape, operand.strides, strict=True)]
    strides = dict(zip(wanted, [0] * (len(full) - len(shape)) + steps, strict=True))
    if not is_scale:
        strides |= by_group(strides[HEAD], sizes)
    repeat = sizes[HEAD] // key_heads if is_scale and key_heads > 1 else 1
    return strides, Reading(name, ELEMENTS[operand.dtype], ANY_STRIDE, repeat=repeat)


_MATRIX_LOOPS = {
    "query": (ROW, DEPTH),
    "key": (KEY, DEPTH),
    "value": (KEY, COLUMN),
    "attn_mask": (ROW, KEY),
    **dict.fromkeys(("output", "grad_output", "seeds", *ROW_STATISTICS), (ROW, COLUMN)),
}


def _run(name: str, operand: ArrayLayout, strides: Mapping[str, int], inner: str, length: int) -> int:
    if strides[inner] != 1:
        return ANY_STRIDE
    item = ITEM_BYTES[operand.dtype]
    common = math.gcd(
        length, operand.skew // item, *(step for loop, step in strides.items() if loop != inner)
    )
    if name == "attn_mask":  # Its rows grow with the sequence, so two cases have to do for every length.
        return MASK_RUN if common % MASK_RUN == 0 else 1
    return 1 if name in ROW_STATISTICS else math.gcd(common, _WIDEST_LOAD // item)
