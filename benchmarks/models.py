"""Checks whole models against PyTorch on a GPU, and times them beside PyTorch and IREE's own compile.

    python benchmarks/models.py prepare build/models --target=h100     # needs the compiler and the extras
    python benchmarks/models.py run build/models                       # needs the extras and a GPU

The two steps can be on different machines. `--generated-weights` keeps the folder under 10 MB.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "samples" / "models"))

FORMAT_VERSION = 2
# Batch, and tokens or image patches.
SIZES = {"text-encoder": (8, 512), "causal-decoder": (4, 1024), "vision-transformer": (8, 256)}
# Of the Llama-style decoder: how many tokens a call brings, and how many are in the cache before them.
STEPS = {"llama-prefill": (1024, 0), "llama-decode": (1, 512)}
_DECODER_LAYERS = 4
TOLERANCE = 1e-2
# PyTorch's result is stored for one token in this many.
_TOKEN_STEP = 13
_TIME_LIMIT = 1200
_PROFILED_CALLS = 5

Arrays = dict[str, Any]
Recipes = dict[str, tuple[list[int], float, float]]


def generated(name: str, shape: list[int], mean: float, deviation: float) -> np.ndarray:
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return (noise * deviation + mean).astype(np.float16)


def _arrays_of(module: Any, inputs: tuple[Any, ...], generates_weights: bool) -> tuple[Arrays, Recipes]:
    """What is stored, and how to generate the rest. The module and the inputs get the generated values."""
    import torch

    weights = {f"model::{name}": tensor for name, tensor in module.named_parameters()}
    stored, recipes = {}, {}
    for name, tensor in {**weights, **{f"input{i}": each for i, each in enumerate(inputs)}}.items():
        if tensor.is_floating_point() and (generates_weights or name not in weights):
            recipes[name] = (list(tensor.shape), float(tensor.float().mean()), float(tensor.float().std()))
            tensor.copy_(torch.from_numpy(generated(name, *recipes[name])))
        else:
            stored[name] = tensor.numpy()
    if not inputs[0].is_floating_point():  # Rows of the vocabulary that are never read compress to nothing.
        vocabulary = module.model.get_input_embeddings().weight
        vocabulary[~torch.isin(torch.arange(len(vocabulary)), inputs[0])] = 0
    return stored, recipes


def _describe(model: str, label: str, module: Any, inputs: int, recipes: Recipes, folder: Path) -> None:
    config = module.model.config
    manifest = {
        "version": FORMAT_VERSION,
        "label": f"{model}, {label}, {config.num_hidden_layers} layers",
        "inputs": inputs,
        "recipes": recipes,
        "config": config.to_dict(),
        "keywords": getattr(module, "keywords", []),
    }
    (folder / f"{model}.json").write_text(json.dumps(manifest))


def prepare_decoder(model: str, args: argparse.Namespace) -> None:
    """As `prepare_sample`, but its weights are always generated, and IREE alone cannot compile it."""
    import torch
    from model_peers import Decoder

    from layout_passes.pipelines import Runnable

    torch.manual_seed(0)
    (length, start), layers = STEPS[model], args.layers or _DECODER_LAYERS
    module, wide = Decoder(layers), Decoder(layers, dtype=torch.float32)
    inputs = torch.randint(module.model.config.vocab_size, (1, length)), torch.tensor([start])
    stored, recipes = _arrays_of(module, inputs, generates_weights=True)
    wide.load_state_dict(module.state_dict())
    stored["expected"] = wide(*inputs).half().numpy()
    np.savez_compressed(args.folder / f"{model}.npz", **stored)
    with tempfile.TemporaryDirectory() as scratch:
        ours = Runnable.from_torch(module, inputs, parameters=Path(scratch, "model.irpa"), target=args.target)
    ours.save(args.folder / f"{model}.zip")
    _describe(model, f"{length} after {start} tokens", module, len(inputs), recipes, args.folder)


def prepare_sample(model: str, args: argparse.Namespace) -> None:
    """Writes both programs, the arrays or how to generate them, and PyTorch's result in f32."""
    from harness import iree_compile, layout_compile, measure

    from layout_passes.pipelines import Runnable

    sample = import_module("catalogue").SAMPLES[model]
    module = sample.load(args.layers)
    batch, length = args.batch or SIZES[model][0], args.length or SIZES[model][1]
    is_dynamic = args.dynamic and sample.longest is not None
    inputs = sample.inputs(module, batch, length)
    stored, recipes = _arrays_of(module, inputs, args.generated_weights)
    wide = [each.float() if each.is_floating_point() else each for each in inputs]
    stored["expected"] = copy.deepcopy(module).float()(*wide)[:, ::_TOKEN_STEP].half().numpy()
    np.savez_compressed(args.folder / f"{model}.npz", **stored)

    with tempfile.TemporaryDirectory() as scratch:
        source, legal = Path(scratch, "model.mlirbc"), Path(scratch, "legal.mlirbc")
        exporters = import_module("exporters")
        shapes = exporters.dynamic_length(inputs, sample.longest) if is_dynamic else None
        exporters.with_turbine(module, inputs, source, shapes, Path(scratch, "model.irpa"))
        # IREE alone cannot convert the ops that transformers builds its masks with.
        opt = [str(Path(sys.executable).with_name("layout-opt")), "--legalize-torch-masks", "--emit-bytecode"]
        subprocess.run([*opt, source, "-o", legal], check=True)
        commands = layout_compile(source, args.target), iree_compile(legal, args.target)
        outputs = Path(scratch, "ours.vmfb"), args.folder / f"{model}.iree.vmfb"
        for compiler, command, output in zip(("ours", "IREE"), commands, outputs, strict=True):
            output.unlink(missing_ok=True)
            done = measure([*command, "-o", str(output)], _TIME_LIMIT)
            outcome = "compiled" if done.status == 0 else f"FAILED: {done.stderr[:400]}"
            print(f"{model}, {compiler}: {outcome} in {done.cpu_seconds:.0f} CPU seconds", flush=True)
        Runnable.from_file(source, target=args.target).save(args.folder / f"{model}.zip")
    label = f"{batch}x{length}{' (dynamic)' * is_dynamic}"
    label += ", generated weights" if args.generated_weights else ", real weights"
    _describe(model, label, module, len(inputs), recipes, args.folder)


def run(path: Path, args: argparse.Namespace) -> bool:
    """Prints one model's errors and times. Returns whether ours is right, and its kernels are the fastest."""
    from model_peers import on_gpu, peer_calls

    manifest = json.loads(path.read_text())
    if manifest["version"] != FORMAT_VERSION:
        raise SystemExit(f"{path} is from another release; run `prepare` again")
    arrays = {name: generated(name, *recipe) for name, recipe in manifest["recipes"].items()}
    arrays.update(np.load(path.with_suffix(".npz")))
    expected = arrays["expected"].astype(np.float64)
    weights = {name: array for name, array in arrays.items() if "::" in name}
    given = [arrays[f"input{i}"] for i in range(manifest["inputs"])]
    calls = our_calls(path, weights, given, args.device)
    errors = {
        name: float(np.linalg.norm(call()[0][:, ::_TOKEN_STEP] - expected) / np.linalg.norm(expected))
        for name, call in calls.items()
    }
    calls |= peer_calls(on_gpu(manifest["config"], manifest["keywords"]), given)
    times, totals = wall_times(calls, args.rounds), {}
    print(manifest["label"])
    for name, call in calls.items():
        profiles = sorted((kernel_times(call) for _ in range(_PROFILED_CALLS)), key=lambda k: sum(k.values()))
        kernels = profiles[len(profiles) // 2]
        totals[name] = sum(kernels.values())
        error = f"; relative error {errors[name]:.1e}" if name in errors else ""
        print(f"  {name}: {times[name]:.3f} ms end to end, {totals[name]:.3f} in kernels{error}", flush=True)
        for kernel, spent in sorted(kernels.items(), key=lambda pair: -pair[1])[: args.kernels]:
            print(f"    {spent:8.3f} ms  {kernel[:100]}")
    is_right = all(error < TOLERANCE for name, error in errors.items() if name != "IREE")
    return is_right and min(totals, key=totals.__getitem__).startswith("ours")


def our_calls(path: Path, weights: Arrays, inputs: list[Any], device: str) -> dict[str, Callable[[], Any]]:
    """Ours on IREE's runtime and replayed, and IREE's own program if it has one."""
    from layout_passes.pipelines import Runnable

    ours = Runnable.load(path.with_suffix(".zip"))
    sessions = {"ours": ours.session(device, parameters=weights)}
    if device == "cuda":
        sessions["ours, replayed"] = ours.session(device, parameters=weights, replay=True)
    if (stock := path.with_suffix(".iree.vmfb")).exists():
        sessions["IREE"] = replace(ours, vmfb=stock.read_bytes()).session(device, parameters=weights)
    calls = {name: partial(session.run, inputs) for name, session in sessions.items()}
    for call in calls.values():  # So that the calls which are checked and timed are repetitions.
        call(), call()
    return {**calls}


def wall_times(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median milliseconds from inputs on the host to the result on the host. Calls take turns."""
    spans: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            spans[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in spans.items()}


def kernel_times(call: Callable[[], Any]) -> dict[str, float]:
    """Milliseconds in each kernel during one call."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
    totals: dict[str, float] = defaultdict(float)
    for event in trace.events():
        if event.device_type.name == "CUDA" and not event.name.startswith(("Memcpy HtoD", "Memcpy DtoH")):
            totals[event.name] += event.time_range.elapsed_us() / 1e3
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    first, second = steps.add_parser("prepare"), steps.add_parser("run")
    for step in (first, second):
        step.add_argument("folder", type=Path)
    first.add_argument("--target", default="sm_80")
    first.add_argument("--models", nargs="+", choices=[*SIZES, *STEPS], default=[*SIZES, *STEPS])
    first.add_argument("--generated-weights", action="store_true", help="seeded, with the real ones' spread")
    first.add_argument("--dynamic", action="store_true", help="compile the text models for any length")
    for size in ("--layers", "--batch", "--length"):
        first.add_argument(size, type=int)
    second.add_argument("--device", default="cuda", help="IREE's driver: cuda or hip")
    second.add_argument("--rounds", type=int, default=30)
    second.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N costliest kernels")
    args = parser.parse_args()
    if args.step == "prepare":
        args.folder.mkdir(parents=True, exist_ok=True)
        for model in args.models:
            (prepare_sample if model in SIZES else prepare_decoder)(model, args)
        return
    if not (manifests := sorted(args.folder.glob("*.json"))):
        parser.error(f"there are no models in '{args.folder}'; run `prepare` first")
    if failed := [path.stem for path in manifests if not run(path, args)]:
        print(f"wrong, missing, or with more time in kernels than another: {', '.join(failed)}")
    sys.stdout.flush()
    # With both IREE's runtime and torch's profiler loaded, Python's teardown has been seen to crash.
    os._exit(1 if failed else 0)


if __name__ == "__main__":
    main()
