"""`use_in_torch` and `fill_cache`, on code that only knows PyTorch's attention."""

import os
import sys
import warnings

import pytest
from backend_cases import ON, PLACE, causal_bias, compare, normal, projections, pytestmark, spelt_out
from test_attention_torch import check, torch

from layout_passes.pipelines import AttentionError, FallbackWarning, fill_cache, use_in_torch
from layout_passes.pipelines.attention import engines, requests
from layout_passes.pipelines.runtime.cache import cache_for

__all__ = ["pytestmark", "torch"]


@pytest.fixture
def theirs(torch):
    """Bound before the switch, as by `from torch.nn.functional import ...`."""
    function = torch.nn.functional.scaled_dot_product_attention
    return lambda *inputs, **settings: function(*inputs, **settings, enable_gqa=True)


def test_it_is_on_inside_the_block_and_only_there(torch, theirs):
    inputs = projections()
    before = theirs(*inputs)
    with use_in_torch(ON, strict=True) as switch:
        compare(theirs, spelt_out, inputs)
        with torch.inference_mode():
            check(theirs(*inputs), before.cpu().double())
        tags = [torch.compiler.config.cache_key_tag]
        with use_in_torch(ON) as inner:
            theirs(*inputs)
            tags.append(torch.compiler.config.cache_key_tag)
        torch.vmap(theirs)(*inputs)
    assert torch.equal(theirs(*inputs), before) and torch.backends.mha.get_fastpath_enabled()
    assert len({*tags, torch.compiler.config.cache_key_tag}) == 3  # Or compiled graphs would be mixed up.
    assert (switch.ours, switch.fallbacks, inner.ours) == (3, 0, 1)


def test_a_refusal_is_said_once_and_pytorch_answers(torch, theirs):
    calls = [[each.double() for each in projections(keys=keys)] for keys in (7, 9)]
    wanted = [theirs(*inputs) for inputs in calls]
    switch = use_in_torch(ON)
    try:
        with pytest.warns(FallbackWarning, match="because query, key and value are float64") as caught:
            results = [theirs(*inputs) for inputs in calls]
    finally:
        switch.remove()
    assert all(map(torch.equal, results, wanted)) and all(each.requires_grad for each in results)
    assert [each.filename for each in caught] == [__file__]
    assert (switch.ours, switch.fallbacks, len(switch.reasons)) == (0, 2, 1)
    with use_in_torch(ON, strict=True), pytest.raises(AttentionError, match=r"strict.*float64"):
        theirs(*calls[0])


def test_the_backward_pass_is_asked_about_if_it_is_needed(torch, theirs, monkeypatch):
    monkeypatch.setattr(
        engines.PlannedEngine,
        "obstacle",
        lambda _, v, __: engines.Obstacle("no") if v.job == "backward" else None,
    )
    with use_in_torch(ON) as switch, pytest.warns(FallbackWarning, match="no engine"):
        theirs(*projections()).sum().backward()
        with torch.no_grad():
            theirs(*projections())
    assert (switch.ours, switch.fallbacks) == (1, 1)


def test_what_is_left_to_pytorch_on_purpose(torch, theirs):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    query, key, value = projections()
    with use_in_torch(), pytest.warns(FallbackWarning, match="on the CPU"):
        theirs(query.cpu(), key.cpu(), value.cpu())
    with use_in_torch(ON):
        with sdpa_kernel(SDPBackend.MATH), pytest.warns(FallbackWarning, match="math kernel"):
            theirs(query, key, value)
        with pytest.warns(FallbackWarning, match=r"torch\.func"):
            torch.func.grad(lambda x: theirs(x, key, value).sum())(query)
        with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError):
            theirs(query, key[..., 1:], value)
    with pytest.raises(AttentionError, match="device is 'gpu'"):
        use_in_torch("gpu")


def test_multihead_attention_trains_and_infers(torch):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True).to(PLACE)
    tokens, padding = normal(2, 16, 32, dtype="float32"), torch.arange(16) >= torch.tensor([[16], [9]])

    def run():
        output = layer.train()(tokens, src_key_padding_mask=padding.to(PLACE))
        gradient = torch.autograd.grad(output, layer.self_attn.in_proj_weight, tokens)[0]
        with torch.no_grad():
            return output, gradient, layer.eval()(tokens, src_key_padding_mask=padding.to(PLACE))

    wanted = run()
    with use_in_torch(ON, strict=True) as switch:
        torch.testing.assert_close(run(), wanted, atol=2e-4, rtol=2e-4)
    assert switch.ours == 2


def test_a_causal_bias_and_jagged_tensors_are_reached(torch, theirs):
    from torch.nn.attention.bias import causal_lower_right

    inputs, offsets = projections(), torch.tensor([0, 21, 42], device=PLACE)
    with use_in_torch(ON, strict=True) as switch, torch.no_grad():
        banded = theirs(*inputs, causal_lower_right(21, 32))
        values = [each.transpose(1, 2)[:, :21].flatten(0, 1) for each in inputs]
        nested = theirs(*(torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2) for x in values))
    wide = [each.cpu().double() for each in inputs]
    check(banded, spelt_out(*wide, causal_bias(21, 32, 11))[0])
    check(torch.stack(nested.unbind()), spelt_out(*(each[:, :, :21] for each in wide))[0])
    assert switch.ours == 2


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
def test_torch_compile_takes_the_switch_and_export_does_not(torch, theirs, mode):
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)

    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return theirs(*inputs)

    torch.compiler.reset()
    with use_in_torch(ON, strict=True), getattr(torch, mode)(), warnings.catch_warnings(action="ignore"):
        inputs = projections()
        output = torch.compile(Layer(), fullgraph=True, dynamic=True, backend=backend)(*inputs)
        exported = torch.export.export(Layer(), tuple(inputs)).run_decompositions()
    check(output, spelt_out(*(each.detach().cpu().double() for each in inputs))[0])
    assert "layout_passes.attention" in graphs[0] and "layout_passes" not in exported.graph_module.code


@pytest.mark.skipif(PLACE != "cpu", reason="it compiles")
def test_the_cache_is_filled_ahead_and_a_terminal_is_told(torch, theirs, tmp_path, monkeypatch, capsys):
    def model(place, keys):
        query, key, value = (each.detach().to(place) for each in projections(keys=keys))
        return theirs(query, key, value, torch.ones(1, keys, dtype=torch.bool, device=place))

    monkeypatch.setenv("LAYOUT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert (
        fill_cache(torch.inference_mode()(lambda: compiled("meta", 32)), "hip:gfx1201")
        == len(os.listdir(tmp_path))
        == 2
    )
    assert capsys.readouterr().err.count("layout-passes: compiling attention for gfx1201 (forward pass") == 2

    requests._shared_request.cache_clear(), cache_for.cache_clear()
    monkeypatch.setattr(engines, "build", None)
    for keys in (16, 19):
        with use_in_torch("sim:gfx1201", strict=True):
            output = model("cpu", keys)
        check(output, model("cpu", keys).double())
