"""PyTorch's FlexAttention, through IREE's FX importer to the simulator."""

import pytest
from model_support import attention_kernels, compiled, relative_error

from layout_passes.pipelines import LayoutError

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:flex_attention called without")]

LENGTH = 200


def flex(score_mod=None, mask_mod=None, **options):
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = mask_mod and create_block_mask(mask_mod, None, None, LENGTH, LENGTH, device="cpu")

    class Flex(torch.nn.Module):
        def forward(self, query, key, value):
            return flex_attention(query, key, value, score_mod, blocks, **options)

    return Flex()


def exported(module, path, key_heads=4):
    import exporters
    import torch

    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, LENGTH, 32).half() for heads in (4, key_heads, key_heads)]
    exporters.with_fx_importer(module, inputs, path)
    return inputs


def window(batch, head, query, key):
    return (query >= key) & (query - key < 40)


def alibi(score, batch, head, query, key):
    return score + (key - query) * 2.0 ** -(head + 3)


def soft_cap(score, batch, head, query, key):
    return (score / 2).tanh() * 2


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "key_heads", "target"),
    [
        (None, None, 4, "gfx942"),
        (None, window, 4, "gfx950"),
        (alibi, None, 2, "gfx1100"),
        (soft_cap, window, 4, "gfx1201"),
    ],
)
def test_it_is_one_kernel_and_means_what_it_does_in_pytorch(tmp_path, score_mod, mask_mod, key_heads, target):
    module = flex(score_mod, mask_mod, enable_gqa=key_heads != 4)
    inputs = exported(module, tmp_path / "flex.mlirbc", key_heads)
    program, result = compiled(tmp_path / "flex.mlirbc", target)
    (kernel,) = attention_kernels(result)
    assert (kernel.planning.problem.density < 1) == (mask_mod is not None)
    (got,) = program.run([each.numpy() for each in inputs])
    assert relative_error(got, module(*(each.float() for each in inputs))) < 2e-3


def test_what_iree_would_get_wrong_is_refused(tmp_path):
    import torch

    slopes = torch.arange(4.0)
    for module, cause in (
        (flex(lambda score, batch, head, query, key: score + slopes[head]), "its score_mod reads tensors"),
        (flex(mask_mod=window, return_lse=True), "its log-sum-exp is used"),
    ):
        exported(module, tmp_path / "flex.mlirbc")
        with pytest.raises(LayoutError, match=cause):
            compiled(tmp_path / "flex.mlirbc")


def test_without_the_planner_it_warns(tmp_path):
    exported(flex(soft_cap), tmp_path / "flex.mlirbc")
    try:
        diagnostics = compiled(tmp_path / "flex.mlirbc", configs="iree")[1].warnings
    except LayoutError as error:
        diagnostics = error.diagnostics
    assert any("leave out --configs=iree" in each.message for each in diagnostics)
