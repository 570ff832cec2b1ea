"""The call and its gradients against PyTorch's, in the simulator or on the GPU that LAYOUT_TEST_DEVICE names.

With LAYOUT_TEST_SAVE the tests only fill that folder as a plan cache, for LAYOUT_TEST_LOAD to use on a
machine that has the GPU but no compiler.
"""

import os

import numpy as np
import pytest
from attention_cases import CASES, TOLERANCES, assert_close
from support.targets import AMD_TARGETS, target_for

from layout_passes.pipelines import AttentionError, attention_support, plan_attention
from layout_passes.pipelines import scaled_dot_product_attention as attention

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:attention uses the slower")]

DEVICE = os.environ.get("LAYOUT_TEST_DEVICE", "sim")
TARGET = os.environ.get("LAYOUT_TEST_TARGET", "sm_80" if DEVICE == "cuda" else "")
SAVE_TO, LOAD_FROM = os.environ.get("LAYOUT_TEST_SAVE"), os.environ.get("LAYOUT_TEST_LOAD")

needs_gpu = pytest.mark.skipif(DEVICE == "sim" or bool(SAVE_TO), reason="needs a GPU")


@pytest.fixture
def torch(monkeypatch, attention_cache):
    import torch

    if SAVE_TO or LOAD_FROM:
        monkeypatch.setenv("LAYOUT_CACHE_DIR", SAVE_TO or LOAD_FROM)
    return torch


def tensors(torch, case, place="meta" if SAVE_TO else "cpu" if DEVICE == "sim" else "cuda"):
    def convert(array):
        plain = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        return torch.from_numpy(plain).to(place, getattr(torch, array.dtype.name))

    return case.arrays(convert)


def device_for(case):
    target = TARGET if TARGET in AMD_TARGETS else target_for(case)
    return f"sim:{target}" if DEVICE == "sim" else None


def pytorch(torch, inputs, **settings):
    """PyTorch's own result in float64, and the inputs that it is a function of."""
    wide = [each.detach().cpu().double() if each.is_floating_point() else each.cpu() for each in inputs]
    leaves = [each.requires_grad_() for each in wide[:3]]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*wide, **settings), leaves


def check(got, wanted, slack=1):
    tolerance = slack * TOLERANCES[str(got.dtype).removeprefix("torch.")]
    assert_close(got.detach().double().cpu().numpy(), wanted.detach().numpy(), tolerance)


def save_only(inputs, case, **wanted):
    if SAVE_TO:
        plan_attention(*inputs, **case.settings, device=f"{DEVICE}:{TARGET}", **wanted)
        pytest.skip("compiled and saved, to run with LAYOUT_TEST_LOAD")


@pytest.mark.parametrize("case", CASES.values(), ids=str)
def test_output_matches_pytorch(torch, case):
    inputs = tensors(torch, case)
    save_only(inputs, case)
    output = attention(*inputs, **case.settings, device=device_for(case))
    assert (output.dtype, output.device) == (inputs[0].dtype, inputs[0].device)
    check(output, pytorch(torch, inputs, **case.settings)[0])


@pytest.mark.parametrize("case", CASES.values(), ids=str)
def test_gradients_match_pytorch(torch, case):
    inputs = tensors(torch, case)
    save_only(inputs, case, backward=True)
    leaves = [each.requires_grad_() for each in inputs[:3]]
    output = attention(*inputs, **case.settings, device=device_for(case))
    wanted, wide_leaves = pytorch(torch, inputs, **case.settings)
    check(output, wanted)
    given = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    ours = torch.autograd.grad(output, leaves, given)
    for got, theirs in zip(ours, torch.autograd.grad(wanted, wide_leaves, given.cpu().double()), strict=True):
        check(got, theirs, slack=2)


@pytest.mark.skipif(bool(SAVE_TO), reason="it uses the programs of the grid")
class TestAutograd:
    def test_the_gradient_of_a_sum_reaches_only_what_asks_for_it(self, torch):
        query, key, value = inputs = tensors(torch, CASES["plain"])
        key.requires_grad_()
        attention(*inputs).sum().backward()
        wanted, leaves = pytorch(torch, inputs)
        wanted.sum().backward()
        assert query.grad is None and value.grad is None
        check(key.grad, leaves[1].grad, slack=2)

    def test_changing_the_output_before_the_backward_pass_is_caught(self, torch):
        inputs = [each.requires_grad_() for each in tensors(torch, CASES["plain"])]
        output = attention(*inputs).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()

    def test_a_second_derivative_is_refused(self, torch):
        inputs = [each.requires_grad_() for each in tensors(torch, CASES["plain"])]
        gradients = torch.autograd.grad(attention(*inputs).sum(), inputs, create_graph=True)
        with pytest.raises(AttentionError, match="no second derivative"):
            gradients[0].sum().backward()

    def test_slopes_that_need_a_gradient_are_refused_for_the_backward_pass_only(self, torch):
        inputs = tensors(torch, CASES["plain"])
        slopes = torch.ones(2, device=inputs[0].device, requires_grad=True)
        assert attention_support(*inputs, alibi_slopes=slopes)
        assert "requires a gradient" in attention_support(*inputs, alibi_slopes=slopes, backward=True).reason
        with pytest.raises(AttentionError, match="alibi_slopes requires a gradient"):
            attention(*inputs, alibi_slopes=slopes)

    def test_autocast_narrows_the_inputs(self, torch):
        inputs = [each.float() for each in tensors(torch, CASES["plain"])]
        with torch.autocast(inputs[0].device.type, torch.float16):
            output = attention(*inputs)
        assert output.dtype == torch.float16
        check(output, pytorch(torch, inputs)[0])

    def test_without_keys_everything_is_zero(self, torch):
        query, key, value = tensors(torch, CASES["plain"])
        output = attention(query.requires_grad_(), key[:, :, :0], value[:, :, :0])
        output.sum().backward()
        assert output.shape == query.shape and not output.any() and not query.grad.any()

    def test_a_sparse_tensor_is_refused(self, torch):
        query, key, value = tensors(torch, CASES["plain"])
        with pytest.raises(AttentionError, match=r"key is a tensor that is .*must be dense"):
            attention(query, key.to_sparse(), value)


@needs_gpu
class TestOnTheGpu:
    def test_work_is_ordered_with_the_callers_stream(self, torch):
        query, key, value = inputs = tensors(torch, CASES["plain"])
        wanted, late = attention(*inputs), torch.zeros_like(value)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            late.copy_(value)
            output = attention(query, key, late)
            late.zero_()
            assert not stream.query(), "the call waited for the stream"
        stream.synchronize()
        assert torch.equal(output, wanted)

    def test_a_cached_call_copies_nothing(self, torch):
        inputs = tensors(torch, CASES["bool-mask"])
        attention(*inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            attention(*inputs)
            torch.cuda.synchronize()
        (name,) = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
        assert "attention" in name

    def test_a_call_can_be_captured_in_a_graph(self, torch):
        inputs = tensors(torch, CASES["plain"])
        attention(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = attention(*inputs)
        inputs[2].neg_()
        graph.replay()
        check(output, pytorch(torch, inputs)[0])

    def test_host_arrays_go_there_and_back(self, torch):
        inputs = tensors(torch, CASES["bool-mask"], "cpu")
        output = attention(*(each.numpy() for each in inputs), device=DEVICE)
        check(torch.from_numpy(output), pytorch(torch, inputs)[0])

    def test_arrays_on_two_devices_are_refused(self, torch):
        query, key, value = tensors(torch, CASES["plain"])
        with pytest.raises(AttentionError, match="key is on the host"):
            attention(query, key.cpu(), value)

    @pytest.mark.parametrize("name", ["cupy", "jax.numpy"])
    def test_other_libraries_keep_their_arrays_on_the_gpu(self, torch, name, monkeypatch):
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        library, inputs = pytest.importorskip(name), tensors(torch, CASES["plain"])
        output = library.from_dlpack(attention(*map(library.from_dlpack, inputs)))
        assert torch.from_dlpack(output).is_cuda
        check(torch.from_dlpack(output), pytorch(torch, inputs)[0])
