"""Three pretrained models from Hugging Face, as modules that take tensors and return one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

_PATCH = 14


def padded_tokens(config: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Random tokens. Every sequence ends in padding, and each is shorter than the one before."""
    lengths = torch.linspace(0.9 * length, 0.5 * length, batch).ceil()
    mask = torch.arange(length) < lengths[:, None]
    return {**tokens(config, batch, length), "attention_mask": mask.long()}


def tokens(config: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(config.vocab_size, (batch, length))}


def images(config: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Square images of at most `length` patches."""
    side = int(length**0.5) * _PATCH
    return {"pixel_values": torch.randn(batch, 3, side, side)}


@dataclass(frozen=True)
class Sample:
    checkpoint: str
    make_inputs: Callable[[Any, int, int], dict[str, torch.Tensor]]
    longest: int | None
    """The longest sequence that its position table covers. None if the length cannot be dynamic."""

    def load(
        self, layers: int | None = None, attention: str = "sdpa", dtype: torch.dtype = torch.float16
    ) -> HiddenStates:
        """`attention="sdpa"` is what keeps attention one op. "eager" spells it out."""
        config = transformers.AutoConfig.from_pretrained(self.checkpoint)
        config.use_cache = False
        if layers is not None:
            config.num_hidden_layers = layers
            transformers.logging.set_verbosity_error()  # Or it lists every weight that is left out.
        model = transformers.AutoModel.from_pretrained(
            self.checkpoint, config=config, attn_implementation=attention, dtype=dtype
        )
        return HiddenStates(model, list(self.make_inputs(config, 1, 1))).eval().requires_grad_(False)

    def inputs(
        self, module: HiddenStates, batch: int, length: int, seed: int = 0
    ) -> tuple[torch.Tensor, ...]:
        torch.manual_seed(seed)
        tensors = self.make_inputs(module.model.config, batch, length).values()
        return tuple(each.to(module.model.dtype) if each.is_floating_point() else each for each in tensors)


class HiddenStates(torch.nn.Module):
    """Exporters want tensors in and out, where transformers has keywords and records."""

    def __init__(self, model: torch.nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, first: torch.Tensor, second: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(**dict(zip(self.keywords, (first, second), strict=False))).last_hidden_state


SAMPLES = {
    "text-encoder": Sample("sentence-transformers/all-MiniLM-L6-v2", padded_tokens, 512),
    "causal-decoder": Sample("distilbert/distilgpt2", tokens, 1024),
    "vision-transformer": Sample("facebook/dinov2-small", images, None),
}
