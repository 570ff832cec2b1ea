"""Times decode, paged caches, ragged prefill and the attention variants on a GPU, beside PyTorch's kernels.

    python benchmarks/serving.py                              # compiles and times
    python benchmarks/serving.py --compile-for cuda:h100      # only fills the folder; needs no GPU

With a folder that is filled, the first form needs no compiler. It exits with 1 if a result is wrong.
"""

from __future__ import annotations

import argparse
import itertools
import os
import random
import statistics
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from serving_batches import Batch
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

sys.path.insert(0, str(Path(__file__).resolve().parent / "attention"))

import timing
from report import CUDNN, FLASH, table
from timing import Call

from layout_passes.pipelines import plan_attention, plan_varlen, scaled_dot_product_attention, varlen_attn
from layout_passes.pipelines.runtime.cache import FOLDER_VARIABLE

GROUPS = (1, 4, 7, 8)
DECODES = [
    (batch, keys << 10)
    for batch, keys in itertools.product((1, 4, 16, 32, 100, 128), (1, 2, 8, 32, 128))
    if batch * keys <= 2048
]
_LARGE_CACHE = 256_000_000
_TOLERANCE = 1e-3
_WINDOW, _SOFTCAP = 1024, 50.0


def _lengths(count: int, longest: int) -> list[int]:
    rng = random.Random(count)
    return [rng.randint(longest // 32, longest) for _ in range(count)]


PREFILLS = {
    "4 of 4096": [4096] * 4,
    "8 of up to 8192": _lengths(8, 8192),
    "64 of up to 1024": _lengths(64, 1024),
}
MIXED = {
    "decode, 127 of 1k and 1 of 128k": ([1] * 128, [1024] * 127 + [131072]),
    "decode, 64 of up to 16k": ([1] * 64, _lengths(64, 16384)),
    "4 draft tokens, 32 of up to 16k": ([4] * 32, _lengths(32, 16384)),
    "a chunk of 2048, and 63 decodes": ([2048] + [1] * 63, [4096, *_lengths(63, 8192)]),
    "a chunk of 128 after 64k": ([128], [65536]),
}


def variants(device: str) -> dict[str, dict[str, Any]]:
    slopes = 2 ** -torch.linspace(0.5, 8, 16, device=device)
    return {
        "softcap": {"softcap": _SOFTCAP},
        "window": {"window_size": (_WINDOW, 0)},
        "ALiBi": {"alibi_slopes": slopes},
    }


def compile_for(device: str) -> None:
    for group in GROUPS:
        plan_attention(*Batch([1] * 2, [64] * 2, group, "meta").dense(), enable_gqa=True, device=device)
        batch = Batch([2] * 2, [64] * 2, group, "meta")
        for arguments, keywords in (batch.packed(), batch.paged()):
            plan_varlen(*arguments[:5], **keywords, device=device)
    for keywords, depth in itertools.product(variants("meta").values(), (64, 128)):
        batch = Batch([8192] * 2, [8192] * 2, 1, "meta", 16, depth)
        plan_attention(*batch.dense(), is_causal=True, **keywords, device=device)


class Timer:
    def __init__(self, rounds: int) -> None:
        self.rounds, self.wrong = rounds, list[str]()

    def __call__(self, name: str, batch: Batch, calls: dict[str, Call]) -> dict[str, float]:
        """Microseconds, by contender. Each gives (tokens, heads, size), as far as a view can."""
        for contender, call in calls.items():
            if not (error := batch.error(call())) < _TOLERANCE:
                self.wrong.append(f"{name}, {contender}: an error of {error:.1e}")
        spans = timing.kernel_spans(calls, self.rounds)
        return {contender: timing.median_time(each) for contender, each in spans.items()}


def _ours_packed(batch: Batch) -> dict[str, Call]:
    forms = {"packed": batch.packed(), "paged": batch.paged()}
    return {
        name: partial(varlen_attn, *arguments, **keywords) for name, (arguments, keywords) in forms.items()
    }


def _peer(name: str, *tensors: Any) -> Any:
    with sdpa_kernel(timing.PEERS[name]):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True)


def _pytorchs_varlen(batch: Batch) -> Call:
    """The operator behind PyTorch's `varlen_attn`, which takes grouped heads in every release."""
    arguments = batch.packed()[0]
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, 0.0, True, False)[0]


def copy_speed(rounds: int) -> float:
    """Bytes read and written in a microsecond."""
    source = torch.randn(1 << 28, device=timing.DEVICE)
    target = torch.empty_like(source)
    spans = timing.kernel_spans({"copy": partial(torch.neg, source, out=target)}, rounds)
    return float(2 * source.nbytes / timing.median_time(spans["copy"]))


def _summary(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"


def decode(timer: Timer) -> Iterator[str]:
    rows, speeds, shares, costs, over_dense, copy = [], [], [], [], [], copy_speed(timer.rounds)
    for count, keys in DECODES:
        times = []
        for group in GROUPS:
            batch = Batch([1] * count, [keys] * count, group, timing.DEVICE)
            tensors = batch.dense()
            calls = {name: partial(_peer, name, *tensors) for name in timing.PEERS} | _ours_packed(batch)
            calls["ours"] = partial(scaled_dot_product_attention, *tensors, enable_gqa=True)
            times.append(timer(f"{count} x {keys}, group {group}", batch, calls))
            shares += [batch.cache_bytes / times[-1]["ours"] / copy] * (batch.cache_bytes >= _LARGE_CACHE)
        speeds += [min(each[CUDNN], each[FLASH]) / each["ours"] for each in times]
        costs += [each["paged"] / each["packed"] for each in times]
        over_dense += [each["paged"] / each["ours"] for each in times]
        of_four = (f"{times[1][name]:.1f}" for name in ("ours", CUDNN, FLASH, "packed", "paged"))
        rows.append(
            [f"{count} x {keys >> 10}k", *of_four, *(f"{each:.2f}" for each in speeds[-len(GROUPS) :])]
        )
    header = [
        "Batch x keys",
        "Ours",
        CUDNN,
        FLASH,
        "Packed",
        "Paged",
        *(f"x faster, group {n}" for n in GROUPS),
    ]
    yield table(header, rows)
    yield f"Speed over the faster peer's: {_summary(speeds)}."
    yield f"Caches from 256 MB on, over the copy speed of {copy / 1e6:.2f} TB/s: {_summary(shares)}."
    yield f"Paged time over packed: {_summary(costs)}. Over the dense call's: {_summary(over_dense)}."


def ragged(timer: Timer) -> Iterator[str]:
    prefills = ((f"{name}, group {n}", each, each, n) for name, each in PREFILLS.items() for n in (1, 4, 7))
    for cases in (prefills, ((name, *lengths, 4) for name, lengths in MIXED.items())):
        rows, speeds, costs = [], [], []
        for name, queries, keys, group in cases:
            batch = Batch(queries, keys, group, timing.DEVICE)
            times = timer(name, batch, _ours_packed(batch) | {"peer": _pytorchs_varlen(batch)})
            speeds.append(times["peer"] / times["packed"])
            costs.append(times["paged"] / times["packed"])
            rows.append([name, *(f"{each:.0f}" for each in times.values()), f"{speeds[-1]:.2f}"])
        yield table(["Sequences", "Packed", "Paged", "PyTorch", "x PyTorch"], rows)
        yield f"Speed over PyTorch's: {_summary(speeds)}. Paged time over packed: {_summary(costs)}."


def _flex(batch: Batch, tensors: Sequence[Any]) -> Call:
    length, slopes = batch.keys[0], batch.variants.get("alibi_slopes")
    left = batch.variants.get("window_size", (None,))[0]

    def is_seen(_: Any, __: Any, query: Any, key: Any) -> Any:
        return (key <= query) if left is None else (key <= query) & (query - key <= left)

    def capped(score: Any, *_: Any) -> Any:
        return _SOFTCAP * torch.tanh(score / _SOFTCAP)

    def biased(score: Any, _: Any, head: Any, query: Any, key: Any) -> Any:
        return score + slopes[head] * (key - query)  # type: ignore[index]

    change = capped if "softcap" in batch.variants else None if slopes is None else biased
    mask = create_block_mask(is_seen, None, None, length, length, device=timing.DEVICE)
    return partial(torch.compile(flex_attention, dynamic=False), *tensors, score_mod=change, block_mask=mask)


def against_flex(timer: Timer) -> Iterator[str]:
    rows = []
    for (name, keywords), depth in itertools.product(variants(timing.DEVICE).items(), (64, 128)):
        batch = Batch([8192] * 2, [8192] * 2, 1, timing.DEVICE, 16, depth, keywords)
        tensors = batch.dense()
        ours = partial(scaled_dot_product_attention, *tensors, is_causal=True, **keywords)
        calls = {"ours": ours, "flex": _flex(batch, tensors)}
        by_token = {who: partial(lambda call: call().transpose(1, 2), call) for who, call in calls.items()}
        times = timer(f"{name}, head {depth}", batch, dict(by_token))
        speed = times["flex"] / times["ours"]
        rows.append(
            [f"{name}, head size {depth}", *(f"{each:.0f}" for each in times.values()), f"{speed:.2f}"]
        )
    yield table(["Variant", "Ours", "FlexAttention", "x FlexAttention"], rows)


PARTS = {"decode": decode, "ragged": ragged, "variants": against_flex}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--compile-for", metavar="DEVICE", help="such as cuda:h100")
    parser.add_argument("--folder", default="build/serving", help="the plan cache (default: %(default)s)")
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all; may be repeated")
    parser.add_argument("--rounds", type=int, default=7, help="calls of each kind (default: %(default)s)")
    arguments = parser.parse_args()
    os.environ[FOLDER_VARIABLE] = arguments.folder
    if arguments.compile_for:
        compile_for(arguments.compile_for)
        return 0
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU; use --compile-for to fill a folder for a machine that has one")
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, f16; times in microseconds")
    timer = Timer(arguments.rounds)
    for part in arguments.part or PARTS:
        print(f"\n### {part}", *PARTS[part](timer), sep="\n\n", flush=True)
    print(*(f"WRONG: {each}" for each in timer.wrong), sep="\n")
    return 1 if timer.wrong else 0


if __name__ == "__main__":
    sys.exit(main())
