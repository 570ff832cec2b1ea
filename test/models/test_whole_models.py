"""The three sample models, from Hugging Face through each exporter to the simulator."""

import functools
import subprocess
import sys
from itertools import cycle

import pytest
from model_support import attention_kernels, compiled, matrix_instructions
from support.arrays import relative_error
from support.targets import MAIN_TARGETS

from layout_passes.pipelines.runtime.vm import read_parameter_archive

pytestmark = pytest.mark.torch

MODELS = ("text-encoder", "causal-decoder", "vision-transformer")
# The models run in f16, where PyTorch itself is about 1e-3 from its f32 result.
TOLERANCE = 5e-3


@pytest.fixture(scope="module")
def exported(tmp_path_factory, samples):
    """A whole model with external parameters, from the sample's own command."""

    @functools.cache
    def export(model):
        path = tmp_path_factory.mktemp(model) / "model.mlirbc"
        arguments = [model, "-o", path, "--parameters", path.with_suffix(".irpa")]
        subprocess.run([sys.executable, samples / "models" / "export.py", *arguments], check=True)
        return path

    return export


# Each model for two targets. The next test has other pairs.
@pytest.mark.parametrize(("model", "target"), list(zip(sorted(MODELS * 2), cycle(MAIN_TARGETS))))
def test_every_attention_of_a_whole_model_is_on_the_matrix_cores(exported, model, target):
    _, result = compiled(exported(model), target)
    # Its layers are alike, so they share one kernel.
    (kernel,) = [kernel for kernel in result.kernels if "attention" in kernel.name]
    assert attention_kernels(result) == [kernel]
    assert matrix_instructions(result, kernel) > 0
    assert not any("softmax" in each.name for each in result.kernels)
    assert not result.warnings


@pytest.mark.parametrize(
    ("model", "exporter", "target", "lengths"),
    [
        ("text-encoder", "turbine", "gfx942", [19, 64]),
        ("text-encoder", "fx", "gfx1100", [40]),
        ("text-encoder", "onnx", "gfx1201", [19, 48]),
        ("causal-decoder", "turbine", "gfx1201", [33, 7]),
        ("causal-decoder", "fx", "gfx950", [32]),
        ("causal-decoder", "onnx", "gfx942", [32]),
        ("causal-decoder", "onnx", "gfx1100", [9, 20]),
        ("vision-transformer", "turbine", "gfx1100", [25]),
        ("vision-transformer", "fx", "gfx942", [16]),
        ("vision-transformer", "onnx", "gfx950", [36]),
    ],
    ids=str,
)
def test_one_layer_matches_pytorch_in_the_simulator(tmp_path, model, exporter, target, lengths):
    """With more than one length, the program is exported once, with a dynamic one."""
    import exporters
    import torch
    from catalogue import SAMPLES

    sample, path, archive = SAMPLES[model], tmp_path / "model.mlir", tmp_path / "model.irpa"
    module = sample.load(layers=1)
    example = sample.inputs(module, 2, lengths[0])
    shapes = exporters.dynamic_length(example, sample.longest) if len(lengths) > 1 else None
    parameters = None
    if exporter == "turbine":
        exporters.with_turbine(module, example, path, shapes, archive)
        parameters = {f"model::{key}": data for key, data in read_parameter_archive(str(archive)).items()}
    else:
        exporters.EXPORTERS[exporter](module, example, path, shapes)
    program, result = compiled(path, target)
    (kernel,) = attention_kernels(result)
    assert matrix_instructions(result, kernel) > 0
    assert not result.warnings
    reference = sample.load(layers=1).to(torch.float32)
    for length in lengths:
        inputs = sample.inputs(module, 2, length, seed=length)
        (got,) = program.run([each.numpy() for each in inputs], parameters=parameters, time_limit=None)
        expected = reference(*(each.float() if each.is_floating_point() else each for each in inputs))
        assert relative_error(got, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("exporter", "attention", "options", "remedy"),
    [("fx", "eager", {}, 'attn_implementation="sdpa"'), ("onnx", "sdpa", {"opset": 20}, "opset_version=23")],
)
def test_attention_that_is_spelt_out_is_fused_or_else_gets_one_warning(
    tmp_path, command, exporter, attention, options, remedy
):
    import exporters
    from catalogue import SAMPLES

    sample, path = SAMPLES["text-encoder"], tmp_path / "model.mlir"
    module = sample.load(layers=3, attention=attention)
    exporters.EXPORTERS[exporter](module, sample.inputs(module, 1, 32), path, **options)
    _, result = compiled(path)
    assert len(attention_kernels(result)) == 1
    assert not result.warnings
    lowered = tmp_path / "linalg.mlirbc"
    flags = ["--target=gfx942", "--disable-pass=fuse-attention", "--compile-to=input", "--emit-mlir-bytecode"]
    done = command("layout-compile", path, *flags, "-o", lowered)
    assert done.returncode == 0, done.stderr
    (warning,) = [line for line in done.stderr.splitlines() if "warning:" in line]
    assert "spelt out as matmul, softmax and matmul in 3 places" in warning
    assert remedy in warning
    assert ("modeling_bert.py:" if exporter == "fx" else "model.mlir:") in warning
    again = command(
        "layout-opt", "--warn-unfused-attention", lowered, "--emit-bytecode", "-o", tmp_path / "out"
    )
    assert "in 3 places" in again.stderr


@pytest.mark.parametrize("exporter", ["fx", "onnx"])
def test_a_decoder_with_grouped_heads_rms_norms_and_left_padding(tmp_path, exporter):
    import exporters
    import torch
    import transformers
    from catalogue import HiddenStates

    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    module = HiddenStates(transformers.LlamaModel(config).half(), ["input_ids", "attention_mask"]).eval()
    inputs = torch.randint(100, (2, 40)), (torch.arange(40) >= torch.tensor([[0], [7]])).long()
    exporters.EXPORTERS[exporter](module.requires_grad_(False), inputs, tmp_path / "model.mlir")
    program, result = compiled(tmp_path / "model.mlir")
    (kernel,) = attention_kernels(result)
    assert kernel.planning.problem.mask_bytes == 0
    (got,) = program.run([each.numpy() for each in inputs], time_limit=None)
    assert relative_error(got, module.float()(*inputs)) < TOLERANCE
