"""The benchmark's models as PyTorch runs them, and a Llama-style decoder that needs no checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
import transformers

CACHE_LENGTH = 1024
# The layers of Llama 3.2 1B, with a smaller vocabulary.
_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64, "vocab_size": 32000}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_WARM_UP_CALLS = 3


class Decoder(torch.nn.Module):  # type: ignore[misc]
    """Gives the last token's logits. Each call says where its tokens start, so that it can be repeated."""

    def __init__(self, layers: int, device: str = "cpu", dtype: Any = torch.float16) -> None:
        super().__init__()
        config = transformers.LlamaConfig(num_hidden_layers=layers, **_LLAMA)
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device)
        self.cache = transformers.StaticCache(config, CACHE_LENGTH)
        self.cache.early_initialization(1, config.num_key_value_heads, config.head_dim, dtype, device)
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{number}", getattr(layer, name), persistent=False)
        self.eval().requires_grad_(False)

    def forward(self, tokens: Any, start: Any) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(start.view_as(layer.cumulative_length))
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits


def on_gpu(config: Mapping[str, Any], keywords: Sequence[str]) -> Any:
    """The model of that config, with random weights. Without `keywords` for its inputs, it is the decoder."""
    with torch.device("cuda"):
        if not keywords:
            return Decoder(config["num_hidden_layers"], "cuda")
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.float16, attn_implementation="sdpa"
        )
    return import_module("catalogue").HiddenStates(model, list(keywords)).eval().requires_grad_(False)


def peer_calls(module: Any, inputs: Sequence[Any]) -> dict[str, Callable[[], Any]]:
    """Eager, compiled, and compiled and captured in a CUDA graph. Each goes from host to host."""
    tensors = [torch.from_numpy(each).cuda() for each in inputs]
    torch.set_grad_enabled(False)
    compiled, graph = torch.compile(module), torch.cuda.CUDAGraph()
    for _ in range(_WARM_UP_CALLS):
        module(*tensors), compiled(*tensors)
    with torch.cuda.graph(graph):
        captured = compiled(*tensors)

    def replayed(*_: Any) -> Any:
        graph.replay()
        return captured

    def from_host(function: Callable[..., Any]) -> Any:
        for tensor, array in zip(tensors, inputs, strict=True):
            tensor.copy_(torch.from_numpy(array))
        return function(*tensors).cpu()

    functions = {"eager": module, "torch.compile": compiled, "CUDA graph": replayed}
    return {name: partial(from_host, function) for name, function in functions.items()}
