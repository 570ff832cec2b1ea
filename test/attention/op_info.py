"""Runs PyTorch's own sample inputs for attention, its OpInfo, and counts the results and the refusals.

python test/attention/op_info.py sim:gfx942 float16 bfloat16 float32 float64
"""

import sys
from collections import Counter

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db

from layout_passes.pipelines import AttentionError, scaled_dot_product_attention

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4}


def samples(dtype):
    (info,) = (each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention")
    return list(info.sample_inputs("cpu", getattr(torch, dtype), requires_grad=True))


def outcome(sample, device):
    def ours(*arrays, **changes):
        torch.manual_seed(0)
        return scaled_dot_product_attention(*arrays, **sample.kwargs | changes, device=device)

    inputs = [sample.input, *sample.args]
    try:
        output = ours(*inputs)
    except AttentionError as error:
        return f"refused: {error}"
    mask = sample.kwargs.get("attn_mask")
    inputs += [mask] * (mask is not None and mask.requires_grad)
    query, key, value, *bias = wide = [each.detach().double().requires_grad_() for each in inputs]
    settings = sample.kwargs | {"dropout_p": 0.0} | ({"attn_mask": bias[0]} if bias else {})
    # With one-hot values the output is the weights. Ours then shows which were dropped.
    one_hot, keys = torch.eye(*value.shape[-2:]).expand(value.shape).contiguous(), value.shape[-2]
    with sdpa_kernel(SDPBackend.MATH):
        weights = torch.nn.functional.scaled_dot_product_attention(query, key, one_hot.double(), **settings)
        wanted = torch.nn.functional.scaled_dot_product_attention(query, key, value, **settings)
    if share := sample.kwargs["dropout_p"]:
        flat = (torch.zeros_like(inputs[0], requires_grad=True), inputs[1], one_hot.to(output.dtype))
        wanted = (weights * (ours(*flat) != 0) / (1 - share))[..., :keys] @ value
    given = torch.randn(output.shape).to(output.dtype)
    got = output, *torch.autograd.grad(output, inputs, given)
    exact = wanted, *torch.autograd.grad(wanted, wide, given.double())
    # The samples reach 9, so most weights are 0 or 1, and a gradient is a difference of large products.
    sizes = [wanted.abs().max(), *[max(each.abs().max() for each in exact)] * len(inputs)]
    limit = TOLERANCES[str(output.dtype).removeprefix("torch.")]
    errors = [
        float(((a - b).abs().max() / size).detach()) for a, b, size in zip(got, exact, sizes, strict=True)
    ]
    return "agrees" if all(error <= limit for error in errors) else f"WRONG by {errors}"


if __name__ == "__main__":
    for dtype in sys.argv[2:]:
        print(dtype, dict(Counter(outcome(each, sys.argv[1]) for each in samples(dtype))), flush=True)
