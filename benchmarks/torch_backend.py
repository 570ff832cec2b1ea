"""Times a Llama model of the transformers library on a GPU, with PyTorch's default attention and with ours.

    python benchmarks/torch_backend.py                              # compiles and times
    python benchmarks/torch_backend.py --compile-for cuda:sm_90a    # only fills the folder; needs no GPU

With a folder that is filled, the first form needs no compiler. It exits with 1 if the logits disagree.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from layout_passes.pipelines import fill_cache, register_transformers, use_in_torch
from layout_passes.pipelines.runtime.cache import FOLDER_VARIABLE

# The layers of Llama 3 8B. Training takes fewer of them, so that the activations fit.
_HEADS = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 16384,
}
_LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000}
_TINY = {"hidden_size": 32, "intermediate_size": 8, "vocab_size": 8}
_LAYERS, _TRAINED_LAYERS, _STEPS = 32, 8, 16
_WAYS = ("default", "FA-2", "switch", '"layout"')
_MOST_DIFFERENCE = 1.5  # From the default's logits, as a multiple of FA-2's.

Step = Callable[[], Any]


def llama(sizes: dict[str, int], layers: int, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        config = LlamaConfig(**_HEADS, **sizes, num_hidden_layers=layers)
        return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)


@contextmanager
def computed(model: Any, way: str) -> Iterator[None]:
    model.set_attn_implementation("layout" if way == '"layout"' else "sdpa")
    hooks: dict[str, Any] = {
        "switch": partial(use_in_torch, strict=True),
        "FA-2": partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    }
    with hooks.get(way, nullcontext)():
        yield


def tokens(model: Any, batch: int, length: int) -> Any:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def prefill(model: Any, batch: int, length: int) -> Step:
    return partial(torch.no_grad()(model), tokens(model, batch, length), logits_to_keep=1)


def decode(model: Any, batch: int, length: int) -> Step:
    """Each step has a length that none has had before, as in a long generation."""
    cache, token = DynamicCache(config=model.config), tokens(model, batch, 1)
    with torch.no_grad():  # The cache is given by position, since transformers has renamed it.
        model(tokens(model, batch, length), None, None, cache, logits_to_keep=1)
    return partial(torch.no_grad()(model), token, None, None, cache)


def training(model: Any, batch: int, length: int) -> Step:
    given, optimiser = tokens(model, batch, length), torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> None:
        model(given, labels=given, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def milliseconds(step: Step, count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / count


def report(model: Any, task: Callable[..., Step], batch: int, length: int, rounds: int) -> None:
    """A step warms the GPU for the next, so the ways take turns in random order. The first round warms up.

    The ratio is the mean of the rounds', with its standard error.
    """
    step, times = task(model, batch, length), defaultdict(list)
    rounds = max(2, rounds // 8 if task is decode else rounds)  # A round of decoding has many steps.
    for turn in range(rounds + 1):
        for way in random.Random(turn).sample(_WAYS, len(_WAYS)):
            with computed(model, way):
                times[way].append(milliseconds(step, _STEPS if task is decode else 1))
    cells = " | ".join(f"{statistics.mean(times[way][1:]):.1f}" for way in _WAYS)
    ratios = [a / b for a, b in zip(times["default"][1:], times["switch"][1:], strict=True)]
    ratio = f"{statistics.mean(ratios):.3f} ± {statistics.stdev(ratios) / rounds**0.5:.3f}"
    print(f"| {task.__name__}, {batch} x {length} | {cells} | {ratio} |", flush=True)


def logits_agree(model: Any) -> bool:
    given, logits = tokens(model, 2, 1024), {}
    for way in _WAYS:
        with computed(model, way), torch.no_grad():
            logits[way] = model(given).logits.float()
    differences = {way: float((logits[way] - logits["default"]).square().mean().sqrt()) for way in _WAYS[1:]}
    print("\nRoot mean square difference from the default's logits:", differences)
    return max(differences.values()) <= _MOST_DIFFERENCE * differences["FA-2"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--compile-for", metavar="DEVICE", help="such as cuda:sm_90a or hip:gfx942")
    parser.add_argument("--folder", type=Path, default=Path("build/torch_backend"), help="for the plan cache")
    parser.add_argument(
        "--rounds", type=int, default=48, help="of each way; decoding takes an eighth (default: %(default)s)"
    )
    arguments = parser.parse_args()
    os.environ.setdefault(FOLDER_VARIABLE, str(arguments.folder))
    if arguments.compile_for:
        tiny = llama(_TINY, 1, "cpu")
        count = fill_cache(lambda: (decode(tiny, 2, 8)(), training(tiny, 2, 8)()), arguments.compile_for)
        print(f"{count} programs are in {os.environ[FOLDER_VARIABLE]}")
        return 0
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU; use --compile-for to fill a folder for a machine that has one")
    register_transformers()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16; times in milliseconds\n")
    print(f"| Step | {' | '.join(_WAYS)} | default / switch |\n|{' --- |' * (len(_WAYS) + 2)}")
    model = llama(_LARGE, _LAYERS, "cuda")
    for task, batch, length in (
        (prefill, 4, 2048),
        (prefill, 1, 8192),
        (decode, 1, 1024),
        (decode, 16, 4096),
    ):
        report(model, task, batch, length, arguments.rounds)
    model = llama(_LARGE, _TRAINED_LAYERS, "cuda")
    for batch, length in ((4, 2048), (1, 8192)):
        report(model, training, batch, length, arguments.rounds)
    return 0 if logits_agree(model) else 1


if __name__ == "__main__":
    sys.exit(main())
