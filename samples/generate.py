"""Generates text for several prompts at once, with `varlen_attn` over a paged cache.

    python samples/generate.py "The capital of France is" "One, two, three," --tokens 8 --check

The prompts are packed into one row, with no padding. A sequence takes a page when it needs one, and gives its
pages back when it ends. Without a GPU, attention runs in the simulator, at some seconds for each token.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from layout_passes.pipelines import varlen_attn

PAGE = 16


class PagedCache:
    """Keys and values for each layer, as (pages, PAGE, heads, size), and each sequence's pages."""

    def __init__(self, model: Any, pages: int) -> None:
        config, self.device = model.config, model.device
        shape = (config.num_hidden_layers, 2, pages, PAGE, config.num_key_value_heads, config.head_dim)
        self.pools = torch.empty(shape, dtype=model.dtype, device=self.device)
        self.free, self.pages, self.lengths = list(range(pages)), dict[int, list[int]](), dict[int, int]()

    def extend(self, counts: dict[int, int]) -> Any:
        """Makes room for so many new tokens of each sequence. Returns their positions."""
        positions, slots = [], []
        for sequence, count in counts.items():
            pages, start = self.pages.setdefault(sequence, []), self.lengths.get(sequence, 0)
            self.lengths[sequence] = start + count
            while len(pages) * PAGE < start + count:
                pages.append(self.free.pop())
            positions += range(start, start + count)
            slots += [pages[at // PAGE] * PAGE + at % PAGE for at in range(start, start + count)]
        width, lengths = max(len(self.pages[n]) for n in counts), [self.lengths[n] for n in counts]
        self.slots, self.longest = self._tensor(slots), (max(counts.values()), max(lengths))
        self.starts, self.used = (
            self._tensor([0, *itertools.accumulate(counts.values())]),
            self._tensor(lengths),
        )
        self.table = self._tensor([(self.pages[n] + [0] * width)[:width] for n in counts])
        return self._tensor([positions])

    def release(self, sequence: int) -> None:
        self.free += self.pages.pop(sequence)

    def _tensor(self, numbers: list[Any]) -> Any:
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)


def attention(
    layer: Any, query: Any, key: Any, value: Any, _: Any, *, paged: PagedCache, **given: Any
) -> Any:
    """As transformers calls it, on (1, heads, tokens, size)."""
    keys, values = pools = paged.pools[layer.layer_idx]
    for pool, new in zip(pools, (key, value), strict=True):
        pool.flatten(0, 1)[paged.slots] = new[0].transpose(0, 1)
    output = varlen_attn(
        *(query[0].transpose(0, 1), keys, values, paged.starts, None, *paged.longest),
        scale=given["scaling"],
        window_size=((given.get("sliding_window") or 0) - 1, 0),
        softcap=given.get("softcap"),
        enable_gqa=True,
        seqused_k=paged.used,
        block_table=paged.table,
    )
    return output[None], None


@torch.no_grad()
def generate(model: Any, prompts: list[list[int]], most: int, end: int | None) -> list[list[int]]:
    """Up to `most` new tokens for each prompt, always the likeliest. The token `end` is a sequence's last."""
    AttentionInterface.register("paged_layout", attention)
    model.set_attn_implementation("paged_layout")
    cache = PagedCache(model, sum(-(-(len(prompt) + most) // PAGE) for prompt in prompts))
    pending, answers = dict(enumerate(prompts)), [list[int]() for _ in prompts]
    while pending:
        positions = cache.extend({number: len(tokens) for number, tokens in pending.items()})
        packed = torch.tensor([list(itertools.chain(*pending.values()))], device=model.device)
        last = cache.starts[1:].long() - 1
        logits = model(
            packed, position_ids=positions, use_cache=False, logits_to_keep=last, paged=cache
        ).logits
        for number, token in zip(list(pending), logits[0].argmax(-1).tolist(), strict=True):
            answers[number].append(token)
            pending[number] = [token]
            if token == end or len(answers[number]) >= most:
                cache.release(number)
                del pending[number]
    return answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help="the most to add to each prompt")
    parser.add_argument("--check", action="store_true", help="exit with 1 unless transformers gives the same")
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    prompts = tokenizer(arguments.prompts).input_ids
    answers = generate(model, prompts, arguments.tokens, tokenizer.eos_token_id)
    print(*(repr(tokenizer.decode(p + a)) for p, a in zip(prompts, answers, strict=True)), sep="\n")
    model.set_attn_implementation("eager")
    for prompt, answer in zip(prompts, answers, strict=True) if arguments.check else ():
        theirs = model.generate(
            torch.tensor([prompt], device=device), max_new_tokens=arguments.tokens, do_sample=False
        )
        if (tokens := theirs[0, len(prompt) :].tolist()) != answer:
            sys.exit(f"transformers gives {tokenizer.decode(tokens)!r}, not {tokenizer.decode(answer)!r}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
