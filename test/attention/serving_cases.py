"""A seeded grid of calls that combines pages, lengths and variants, with PyTorch's results in float64.

Every element that no sequence owns is NaN, and every table entry that none uses is far out of range.
"""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch

from layout_passes.pipelines import (
    AuxRequest,
    plan_attention,
    plan_varlen,
    scaled_dot_product_attention,
    varlen_attn,
)

_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


@dataclass(frozen=True)
class Serving:
    """`form` is how the keys are held: "dense", "packed", "slots" (with room to spare), or "paged"."""

    form: str
    queries: tuple
    keys: tuple
    key_heads: int = 2
    group: int = 1
    depth: int = 64
    columns: int = 64
    dtype: str = "float16"
    page: int = 16
    order: str = "tokens first"  # Or "heads first", or "together" for K and V in one array.
    window: tuple = (-1, -1)
    softcap: float = None
    sinks: bool = False
    alibi: str = None  # "heads" or "sequences".
    cache_type: str = None
    scales: str = None  # "numbers" or "arrays".
    splits: int = None
    padding: int = 0  # Query tokens after the last sequence.
    gradients: bool = False
    seed: int = 0

    @staticmethod
    def drawn(seed):
        rng = random.Random(seed)
        pick = rng.choice
        form, is_step = ("paged", "packed", "dense", "slots", "paged")[seed % 5], seed % 3 == 1
        count = rng.randint(2, 4)
        keys = [pick([0, 1, 15, 16, 33, 64, 130, 200, 300]) for _ in range(count - 1)] + [pick([77, 260])]
        queries = [pick([0, 1, 1, 1]) if is_step else pick([0, 1, 3, 17, 70]) for _ in keys[1:]]
        queries.insert(0, 1 if is_step else pick([2, 40, 140]))
        if form == "dense":
            queries, keys = [queries[0]] * 2, [keys[-1]] * 2
        depth, cache_type = pick([32, 64, 64, 80, 128]), pick([None] * 8 + list(_FP8))
        return Serving(
            *(form, tuple(queries), tuple(keys), pick([1, 2]), pick([1, 2, 4, 7, 8]), depth),
            columns=pick([depth, depth, 32]),
            dtype=pick(["float16", "float16", "bfloat16", "bfloat16", "float32"]),
            page=pick([1, 5, 8, 16, 16, 48, 256]),
            order=pick(["tokens first", "heads first", "together"]),
            window=pick([(-1, -1), (-1, 0), (-1, 0), (20, 0), (0, 0), (70, 5), (9, -1), (-1, 3)]),
            softcap=pick([None, None, 2.0, 300.0]),
            sinks=rng.random() < 0.3,
            alibi=pick([None, None, None, "heads", "sequences"]),
            cache_type=cache_type,
            scales=pick(["numbers", "arrays"]) if cache_type else None,
            splits=pick([None, None, 1, 3]),
            padding=0 if is_step or form == "dense" else pick([0, 0, 5]),
            gradients=form in ("dense", "packed") and not (is_step and form == "packed"),
            seed=seed,
        )

    def __str__(self):
        return f"{self.form}-{self.seed}"


class Batch:
    """A case's arguments on a device, and on the host in float64 what they stand for."""

    def __init__(self, case, place="cpu"):
        self.case, self.place = case, place
        self._generator = torch.Generator().manual_seed(case.seed)
        heads, count = case.key_heads * case.group, len(case.keys)
        self.query = self._normal(sum(case.queries) + case.padding, heads, case.depth)
        stored = getattr(torch, case.cache_type or case.dtype)
        self.key, self.value = (
            self._normal(sum(case.keys), case.key_heads, size).to(stored)
            for size in (case.depth, case.columns)
        )
        self.extras = {}
        if case.sinks:
            self.extras["sinks"] = self._normal(heads) * 2
        if case.alibi:
            shape = (count, heads) if case.alibi == "sequences" else (heads,)
            self.extras["alibi_slopes"] = torch.rand(shape, generator=self._generator) / 8
        if case.scales == "arrays":
            self.extras["k_scale"] = torch.rand(case.key_heads, generator=self._generator) + 0.5
            self.extras["v_scale"] = torch.tensor(1.5)
        self.numbers = {"k_scale": 0.75, "v_scale": 1.25} if case.scales == "numbers" else {}
        self.inputs = {"query": self.query, **self._cache(), **self.extras}
        self.inputs = {name: _moved(each, place) for name, each in self.inputs.items()}

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator).to(getattr(torch, self.case.dtype))

    def _cache(self):
        case = self.case
        if case.form == "paged":
            return self._paged()
        room = [count + 7 * (case.form == "slots") for count in case.keys]
        starts = _starts(room)
        places = torch.cat(
            [torch.arange(count) + start for count, start in zip(case.keys, starts, strict=False)]
        )
        tables = {"cu_seq_q": _starts(case.queries), "cu_seq_k": starts} if case.form != "dense" else {}
        if case.form == "slots":
            tables["seqused_k"] = torch.tensor(case.keys, dtype=torch.int32)
        key, value = self._stored(1, sum(room), places)
        return {"key": key[0], "value": value[0], **tables}

    def _paged(self):
        """The second sequence shares the first's full pages, as far as it reaches."""
        case, page = self.case, self.case.page
        counts = [-(-keys // page) for keys in case.keys]
        free = iter(torch.randperm(sum(counts) + 2, generator=self._generator).tolist())
        table = torch.full((len(counts), max(counts) + 1), -(1 << 30), dtype=torch.int32)
        for sequence, count in enumerate(counts):
            table[sequence, :count] = torch.tensor([next(free) for _ in range(count)])
        shared = min(case.keys[:2]) // page if len(counts) > 1 else 0
        table[1 : 1 + bool(shared), :shared] = table[0, :shared]
        for each in (self.key, self.value):
            each[case.keys[0] : case.keys[0] + shared * page] = each[: shared * page]
        tokens = [torch.arange(count) for count in case.keys]
        places = torch.cat(
            [row[each // page] * page + each % page for row, each in zip(table, tokens, strict=True)]
        )
        key, value = self._stored(sum(counts) + 2, page, places)
        lengths = {"cu_seq_q": _starts(case.queries), "seqused_k": torch.tensor(case.keys, dtype=torch.int32)}
        return {"key": key, "value": value, "block_table": table, **lengths}

    def _stored(self, pages, page, places):
        """Keys and values as (pages, page, heads, size), in the case's order in memory."""
        case, sizes = self.case, (self.case.depth, self.case.columns)
        both = torch.full((pages * page, case.key_heads, sum(sizes)), torch.nan)
        both[places] = torch.cat([self.key.float(), self.value.float()], -1)
        both = both.to(self.key.dtype).unflatten(0, (pages, page))
        if case.order == "together":
            return both.split(sizes, -1)
        if case.order == "heads first":
            return [each.transpose(1, 2).contiguous().transpose(1, 2) for each in both.split(sizes, -1)]
        return [each.contiguous() for each in both.split(sizes, -1)]

    def _arguments(self):
        case, keywords = self.case, dict(self.inputs)
        arrays = [keywords.pop(name) for name in ("query", "key", "value")]
        keywords |= {"window_size": case.window, "softcap": case.softcap, "enable_gqa": True, **self.numbers}
        if case.form == "dense":
            arrays = [each.unflatten(0, (len(case.keys), -1)).transpose(1, 2) for each in arrays]
            return arrays, keywords | {"return_lse": True}
        arrays += [
            keywords.pop("cu_seq_q"),
            keywords.pop("cu_seq_k", None),
            max(case.queries),
            max(case.keys),
        ]
        return arrays, keywords | {"return_aux": AuxRequest(lse=True), "num_splits": case.splits}

    def plan(self, device):
        arrays, keywords = self._arguments()
        plan = plan_attention if self.case.form == "dense" else plan_varlen
        return plan(*arrays, **keywords, backward=self.case.gradients, device=device)

    def attend(self, device=None):
        """The output as (tokens, heads, columns), and the log-sum-exp as (heads, tokens)."""
        arrays, keywords = self._arguments()
        if self.case.form != "dense":
            return varlen_attn(*arrays, **keywords, device=device)
        output, lse = scaled_dot_product_attention(*arrays, **keywords, device=device)
        return output.transpose(1, 2).flatten(0, 1), lse.transpose(0, 1).flatten(1)

    def leaves(self):
        """Those of `inputs` that have gradients, by name. Torch cannot hold that of an fp8 precisely."""
        names = ["query", *("key", "value") * (not self.case.cache_type), *["sinks"] * self.case.sinks]
        return {name: self.inputs[name].requires_grad_() for name in names}

    def expected(self):
        """As `attend`, one sequence at a time, and the leaves that it is a function of."""
        case = self.case
        given = {"query": self.query, "key": self.key, "value": self.value, **self.extras}
        wide = {name: each.detach().double().requires_grad_() for name, each in given.items()}
        key, value = (
            (wide[name] * _per_head(wide.get(scale, self.numbers.get(scale, 1)))).repeat_interleave(
                case.group, 1
            )
            for name, scale in (("key", "k_scale"), ("value", "v_scale"))
        )
        queries, keys = (*case.queries, case.padding), (*case.keys, 0)
        parts = zip(wide["query"].split(queries), key.split(keys), value.split(keys), strict=True)
        outputs, logs = zip(*(self._sequence(n, *part, wide) for n, part in enumerate(parts)), strict=True)
        return torch.cat(outputs), torch.cat(logs, 1), wide

    def _sequence(self, number, query, key, value, wide):
        case, (left, right) = self.case, self.case.window
        scores = torch.einsum("qhd,khd->hqk", query, key) / case.depth**0.5
        if case.softcap:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        ahead = torch.arange(len(key)) - torch.arange(len(query))[:, None] - (len(key) - len(query))
        if case.alibi and len(key):
            slopes = wide["alibi_slopes"][number] if case.alibi == "sequences" else wide["alibi_slopes"]
            scores = scores - slopes[:, None, None] * ahead.abs()
        scores = scores.masked_fill(
            ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0)), -torch.inf
        )
        # Without a sink, one that is far below all scores keeps a row that sees no key from being NaN.
        sinks = wide.get("sinks", torch.full((len(scores),), -1e6, dtype=torch.float64))
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
        lse = scores.logsumexp(-1)
        output = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], value)
        return output, lse.masked_fill(lse == -1e6, -torch.inf)


def _starts(lengths):
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)


def _per_head(scale):
    return torch.as_tensor(scale, dtype=torch.float64).reshape(-1, 1)


def _moved(tensor, place):
    """With its strides, and with what lies between its elements."""
    if place == "cpu":
        return tensor
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(place)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
