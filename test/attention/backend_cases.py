"""What the tests of the PyTorch back end share. Most use one shape, so that few programs are compiled.

They run in the simulator, or with LAYOUT_TEST_DEVICE on a GPU. A run in the simulator with LAYOUT_TEST_TARGET
and LAYOUT_TEST_SAVE fills a folder for LAYOUT_TEST_LOAD to use there.
"""

import pytest
from test_attention_torch import DEVICE, SAVE_TO, TARGET

IS_SIMULATED = DEVICE == "sim" or bool(SAVE_TO)
PLACE, ON = ("cpu", f"sim:{TARGET or 'gfx942'}") if IS_SIMULATED else ("cuda", None)
GROUPED = {"enable_gqa": True, "device": ON}

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:attention uses the slower")]


def normal(*shape, seed=0, dtype="float16"):
    import torch

    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(PLACE, getattr(torch, dtype))


def projections(rows=21, keys=32, batch=2, seed=0):
    """Query, key and value with the heads inside, as a model's projections leave them."""
    shapes = (batch, rows, 4, 32), (batch, keys, 2, 32), (batch, keys, 2, 32)
    return [normal(*shape, seed=seed + n).transpose(1, 2).requires_grad_() for n, shape in enumerate(shapes)]


def spelt_out(query, key, value, bias=0.0, kept=1.0):
    """The output and the log-sum-exp. `kept` multiplies the weights."""
    key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5 + bias
    peak = scores.detach().amax(-1)  # Without this, torch's own gradient of logsumexp is wrong at -1e38.
    return (scores.softmax(-1) * kept) @ value, peak + (scores - peak[..., None]).logsumexp(-1)


def causal_bias(rows, keys, diagonal=0):
    import torch

    return torch.full((rows, keys), -torch.inf, dtype=torch.float64).triu(diagonal + 1)


def compare(ours, reference, inputs, slack=2):
    """The results of two functions and their gradients. The second gets the inputs in float64, on the CPU."""
    import torch
    from test_attention_torch import check

    wide = [each.detach().cpu().double().requires_grad_() for each in inputs]
    got, wanted = (each if isinstance(each, tuple) else (each,) for each in (ours(*inputs), reference(*wide)))
    wanted = wanted[: len(got)]
    given = [normal(*each.shape, seed=9).to(each.dtype) for each in got]
    exact = torch.autograd.grad(wanted, wide, [each.cpu().double() for each in given])
    for first, second in zip(
        (*got, *torch.autograd.grad(got, inputs, given)), (*wanted, *exact), strict=True
    ):
        assert first.shape == second.shape
        check(first.to(inputs[0].dtype) if first.abs().max() < 1e4 else first, second, slack)
