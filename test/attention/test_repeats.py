"""The short way that a repeated call takes on a GPU. Here CPU tensors pass for those of the mock GPU."""

from types import SimpleNamespace

import pytest
from attention_cases import CASES
from test_attention_torch import check, pytorch, tensors, torch

from layout_passes.pipelines import AttentionError, plan_attention, use_in_torch
from layout_passes.pipelines import scaled_dot_product_attention as attention
from layout_passes.pipelines.attention import caller, routing
from layout_passes.pipelines.attention.repeats import Repeats
from layout_passes.pipelines.runtime import arrays

__all__ = ["torch"]
pytestmark = pytest.mark.torch


@pytest.fixture
def gpu(torch, driver, monkeypatch):
    """Its `inputs` have been through one call, and `long_ways` counts the calls that were checked in full."""
    inputs = [each.clone() for each in tensors(torch, CASES["plain"], "cpu")]  # Aligned, as on a GPU.
    driver.simulate(plan_attention(*inputs, device="hip:gfx942"))
    state = SimpleNamespace(inputs=inputs, long_ways=0, device=0)

    def on_the_gpu(tensor):
        storage = tensor.untyped_storage()
        driver.allocated.append((storage.data_ptr(), max(storage.nbytes(), 1)))
        return tensor

    def bound(*arguments, real=caller.Caller.bound):
        state.long_ways += 1
        return real(*arguments)

    def allocate(shape, strides, dtype, device=None, real=torch.empty_strided):
        return on_the_gpu(real(shape, strides, dtype=dtype))

    state.place = on_the_gpu
    for owner, name, value in [
        (torch.Tensor, "is_cuda", True),
        (torch.Tensor, "get_device", lambda _: 0),
        (torch.version, "hip", "6.3.0"),
        (torch, "empty_strided", allocate),
        (torch._C._dynamo.guards, "_empty_strided_cuda", allocate),
        (torch._C, "_cuda_getDevice", lambda: state.device),
        (torch._C, "_cuda_getCurrentRawStream", lambda _: 0),
        (arrays, "place_of_tensor", lambda _: ("hip", 0)),
        (caller.Caller, "bound", bound),
        (routing, "_shortcuts", Repeats()),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)
    attention(*map(on_the_gpu, inputs))
    return state


def test_other_tensors_of_the_same_kind_take_it(torch, gpu):
    others = [gpu.place(-each) for each in gpu.inputs]
    results = [attention(*others)]
    with use_in_torch("hip", strict=True) as switch:
        results += [torch.nn.functional.scaled_dot_product_attention(*each) for each in (gpu.inputs, others)][
            1:
        ]
    assert (gpu.long_ways, switch.ours) == (2, 2)  # One for each way to name the device.
    for result in results:
        check(result, pytorch(torch, others)[0])


def test_other_strides_and_addresses_do_not(torch, gpu):
    query, key, value = gpu.inputs
    heads_inside = gpu.place(value.transpose(1, 2).contiguous().transpose(1, 2))
    shifted = gpu.place(torch.cat([value.flatten()[:8], value.flatten()]))[8:].view(value.shape)
    for number, other in enumerate((heads_inside, shifted), 2):
        check(attention(query, key, other), pytorch(torch, gpu.inputs)[0])
        assert gpu.long_ways == number
    gpu.device = 1
    check(attention(*gpu.inputs), pytorch(torch, gpu.inputs)[0])
    assert gpu.long_ways == 4


def test_what_the_long_way_refuses_is_still_refused(torch, gpu):
    query, key, value = gpu.inputs
    with pytest.raises(AttentionError, match="lazily negated"):
        attention(query, key, torch._neg_view(value))
    with pytest.raises(AttentionError, match="a subclass"):
        attention(query, key, value.as_subclass(type("Mine", (torch.Tensor,), {})))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(AttentionError, match="dual tensor"):
        attention(query, key, torch.autograd.forward_ad.make_dual(value, value))
    value.untyped_storage().resize_(value.nbytes - 2)
    with pytest.raises(AttentionError, match="freed or shrunk"):
        attention(query, key, value)
