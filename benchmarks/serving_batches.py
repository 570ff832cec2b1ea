"""The batches that `serving.py` times, on any device, and what each should give."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

PAGE = 16


@dataclass
class Batch:
    """Packed sequences with so many queries and keys each. `variants` are keywords of `varlen_attn`."""

    queries: Sequence[int]
    keys: Sequence[int]
    group: int
    device: str
    key_heads: int = 8
    depth: int = 128
    variants: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        self.query = self._normal(sum(self.queries), self.key_heads * self.group)
        self.key, self.value = (self._normal(sum(self.keys), self.key_heads) for _ in range(2))

    def _normal(self, tokens: int, heads: int) -> Any:
        return torch.randn(tokens, heads, self.depth, dtype=torch.float16, device=self.device)

    def _integers(self, numbers: Sequence[int]) -> Any:
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)

    @property
    def cache_bytes(self) -> int:
        return int(self.key.nbytes + self.value.nbytes)

    def dense(self) -> tuple[Any, Any, Any]:
        """For sequences of one length: (batch, heads, length, size), each contiguous."""
        tensors = (self.query, self.key, self.value)
        query, key, value = (
            x.unflatten(0, (len(self.keys), -1)).transpose(1, 2).contiguous() for x in tensors
        )
        return query, key, value

    def packed(self) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and the keywords of `varlen_attn`."""
        starts = [self._integers([0, *itertools.accumulate(each)]) for each in (self.queries, self.keys)]
        arguments = [self.query, self.key, self.value, *starts, max(self.queries), max(self.keys)]
        return arguments, {"window_size": (-1, 0), "enable_gqa": True, **self.variants}

    def paged(self) -> tuple[list[Any], dict[str, Any]]:
        """The same from shuffled pages, whose unused ends are NaN."""
        (query, _, _, starts, _, *longest), keywords = self.packed()
        counts = [-(-keys // PAGE) for keys in self.keys]
        rows = torch.randperm(sum(counts), dtype=torch.int32, device=self.device).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
        within = torch.arange(PAGE, device=self.device)
        pairs = zip(rows, self.keys, strict=True)
        places = torch.cat([(row[:, None] * PAGE + within).flatten()[:keys] for row, keys in pairs])
        pools = []
        for each in (self.key, self.value):
            pool = each.new_full((sum(counts) * PAGE, *each.shape[1:]), torch.nan)
            pool[places] = each
            pools.append(pool.unflatten(0, (-1, PAGE)))
        keywords |= {"seqused_k": self._integers(self.keys), "block_table": table}
        return [query, *pools, starts, None, *longest], keywords

    def error(self, output: Any) -> float:
        """Relative to float64, over the first and the last head of the first and the last sequence."""
        heads, got, wanted = self.query.shape[1], [], []
        outputs = output.reshape(-1, heads, self.depth).split(list(self.queries))
        for number, head in itertools.product((0, -1), (0, heads - 1)):
            got.append(outputs[number][:, head].double())
            wanted.append(self._exact(number, head))
        return float((torch.cat(got) - torch.cat(wanted)).norm() / torch.cat(wanted).norm())

    def _exact(self, number: int, head: int) -> Any:
        query = self.query.split(list(self.queries))[number][:, head].double()
        key, value = (
            each.split(list(self.keys))[number][:, head // self.group].double()
            for each in (self.key, self.value)
        )
        scores = query @ key.T * self.depth**-0.5
        places = torch.arange(len(key), device=self.device)
        behind = places[-len(query) :, None] - places
        if cap := self.variants.get("softcap"):
            scores = cap * torch.tanh(scores / cap)
        if "alibi_slopes" in self.variants:
            scores = scores - self.variants["alibi_slopes"][head] * behind
        left = self.variants.get("window_size", (len(key), 0))[0]
        return scores.masked_fill((behind < 0) | (behind > left), -torch.inf).softmax(-1) @ value
