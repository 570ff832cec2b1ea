"""Tensors whose values are not what their memory holds: each means what it does in PyTorch, or is refused."""

import warnings

import numpy as np
import pytest
from attention_cases import CASES
from mock_gpu import Foreign
from test_attention_torch import check, pytorch, tensors

from layout_passes.pipelines import (
    ArraySpec,
    AttentionError,
    AttentionPlan,
    attention_support,
    plan_attention,
)
from layout_passes.pipelines import scaled_dot_product_attention as attention

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Lower right causal bias")]

PLAIN = CASES["plain"]
NAMES = ("query", "key", "value", "attn_mask")


@pytest.fixture
def torch():
    import torch
    import torch.nn.attention.bias

    return torch


@pytest.fixture
def bias(torch):
    return torch.nn.attention.bias


def random_inputs(torch, rows, keys):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, 2, n, 32, generator=generator).half() for n in (rows, keys, keys)]


def theirs(torch, inputs, mask):
    return pytorch(torch, inputs, attn_mask=mask)


class TestCausalBias:
    @pytest.mark.parametrize("corner", ["upper_left", "lower_right"])
    @pytest.mark.parametrize(("rows", "keys"), [(16, 64), (70, 333), (40, 40), (300, 37), (1, 200), (5, 1)])
    def test_outputs_and_gradients_match_pytorch(self, torch, bias, corner, rows, keys):
        inputs = [each.requires_grad_() for each in random_inputs(torch, rows, keys)]
        mask = getattr(bias, f"causal_{corner}")(rows, keys)
        output = attention(*inputs, mask, device="sim:gfx1201")
        wanted, leaves = theirs(torch, inputs, mask)
        check(output, wanted)
        given = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).half()
        exact = torch.autograd.grad(wanted, leaves, given.double())
        # With one key in sight the weights are constant, and so two gradients are rounding errors around 0.
        for got, each in zip(torch.autograd.grad(output, inputs, given), exact, strict=True):
            check(got, each, slack=2) if each.abs().max() > 1e-9 else check(got + 1, each + 1)

    def test_one_saved_plan_takes_every_length_and_no_other_mask(self, torch, bias, tmp_path):
        spec = ArraySpec((None, 2, None, 32), "float16")
        plan_attention(spec, spec, spec, bias.causal_lower_right(8, 8), device="sim").save(tmp_path / "plan")
        plan = AttentionPlan.load(tmp_path / "plan")
        for rows, keys in [(1, 70), (20, 150)]:
            inputs, mask = random_inputs(torch, rows, keys), bias.causal_lower_right(rows, keys)
            check(plan.execute(*inputs, mask), theirs(torch, inputs, mask)[0])
        for other, name in [(None, "None"), (bias.causal_upper_left(20, 150), "causal")]:
            with pytest.raises(AttentionError, match=f"mask causal from the lower right, not {name}"):
                plan.execute(*inputs, other)

    def test_tiles_above_the_diagonal_are_not_read(self, torch, bias):
        query, key, value = random_inputs(torch, 1024, 1100)
        value[:, :, -1] = torch.nan  # Weighted with 0 it would still spoil every row that reads its tile.
        output = attention(query, key, value, bias.causal_lower_right(1024, 1100))
        assert output[:, :, :512].isfinite().all() and output[:, :, -1].isnan().all()

    def test_what_has_no_one_meaning_is_refused(self, torch, bias):
        inputs, mask = random_inputs(torch, 4, 9), bias.causal_lower_right(4, 9)
        refusals = [
            ((*inputs, bias.causal_lower_right(4, 8)), {}, "for 4 queries and 8 keys, but there are 4 and 9"),
            ((*inputs, mask), {"is_causal": True}, "is a CausalBias and is_causal=True"),
            ((*inputs, mask[0]), {}, "was computed from a CausalBias"),
            ((mask, *inputs[1:]), {}, "query is a CausalBias, a subclass of torch.Tensor"),
        ]
        for arrays, settings, message in refusals:
            with pytest.raises(AttentionError, match=message):
                attention(*arrays, **settings)
            assert message in attention_support(*arrays, **settings).reason


def subclass(torch, tensor):
    return tensor.as_subclass(type("Mine", (torch.Tensor,), {}))


def fake(torch, tensor):
    return torch._subclasses.FakeTensorMode().from_tensor(tensor)


def distributed(torch, tensor):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        return DTensor.from_local(tensor[:1], init_device_mesh("cpu", (2,)), [Shard(0)], run_check=False)
    finally:
        torch.distributed.destroy_process_group()


def freed(torch, tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def one_byte_short(torch, tensor):
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(2 * tensor.nbytes - 1)
    return view


UNUSUAL = {
    "a Mine, a subclass": subclass,
    "a MaskedTensor, a subclass": lambda torch, x: torch.masked.masked_tensor(x, x > 0),
    "a UninitializedParameter, a subclass": lambda torch, x: torch.nn.UninitializedParameter(),
    "a tensor that is nested": lambda torch, x: torch.nested.nested_tensor(list(x)),
    "a tensor that is torch.sparse_coo": lambda torch, x: x.to_sparse(),
    "a tensor that is quantised": lambda torch, x: torch.quantize_per_tensor(x.float(), 0.1, 0, torch.qint8),
    "a lazily negated": lambda torch, x: torch.complex(x.float(), x.float()).conj().imag,
    "a lazily negated or conjugated": lambda torch, x: x.to(torch.complex64).conj(),
    "a wrapper made by": lambda torch, x: torch._to_functional_tensor(x),
    "one of autograd's zero tensors": lambda torch, x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    "a tensor whose memory has been freed": freed,
    "a tensor whose memory has been freed or shrunk": one_byte_short,
    "a MaskedArray, a subclass of numpy.ndarray": lambda torch, x: np.ma.masked_less(x.numpy(), 0),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_tensor_is_refused_wherever_it_is_given(torch, kind):
    inputs = tensors(torch, PLAIN, "cpu")
    with warnings.catch_warnings(action="ignore"):  # Of prototypes.
        unusual = UNUSUAL[kind](torch, inputs[0])
    plan = plan_attention(*inputs)
    for others in (inputs, [each.numpy() for each in inputs]):
        for name in NAMES:
            arrays = dict(zip(NAMES, others, strict=False)) | {name: unusual}
            for call in (attention, plan_attention, plan.execute):
                with pytest.raises(AttentionError, match=f"^{name} is {kind}"):
                    call(**arrays)
            assert attention_support(**arrays).reason.startswith(f"{name} is {kind}")
    saved = {"output": inputs[0], "grad_output": inputs[0], "lse": torch.zeros(inputs[0].shape[:-1])}
    for name in saved:
        with pytest.raises(AttentionError, match=f"^{name} is {kind}"):
            plan.backward(*inputs, **saved | {name: unusual})


def test_a_plan_refuses_what_only_the_calls_hand_to_an_operator(torch):
    query, key, value = tensors(torch, PLAIN, "cpu")
    plan, jagged = (
        plan_attention(query, key, value),
        torch.nested.nested_tensor(list(key), layout=torch.jagged),
    )
    for kind, unusual in {"Fake": fake(torch, key), "D": distributed(torch, key), "Nested": jagged}.items():
        with pytest.raises(AttentionError, match=f"^key is a {kind}Tensor, a subclass"):
            plan.execute(query, unusual, value)


def test_a_meta_tensor_stands_for_an_array_but_cannot_be_read(torch):
    query, key, value = PLAIN.arrays()
    meta = torch.empty(key.shape, dtype=torch.float16, device="meta")
    assert attention_support(query, meta, value)
    with pytest.raises(AttentionError, match="key is a tensor on the device meta"):
        attention(query, meta, value)


def test_a_plan_refuses_transforms_and_tracers(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    query, key, value = tensors(torch, PLAIN, "cpu")
    plan = plan_attention(query, key, value)

    def loss(x):
        return plan.execute(x, key, value).sum()

    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        with pytest.raises(AttentionError, match="query is a wrapper made by vmap, grad"):
            transform(loss)(query)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(AttentionError, match="is a dual tensor"):
        loss(torch.autograd.forward_ad.make_dual(query, query))
    for tracer in (make_fx(loss), lambda x: torch.jit.trace(loss, x)):
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(AttentionError, match="torch is tracing"),
        ):
            tracer(query)


def test_the_call_has_no_forward_derivative(torch):
    query, key, value = tensors(torch, PLAIN, "cpu")
    with torch.autograd.forward_ad.dual_level(), pytest.raises(AttentionError, match="is a dual tensor"):
        attention(torch.autograd.forward_ad.make_dual(query, query), key, value)
    with pytest.raises(AttentionError, match="is a dual tensor"):
        torch.func.jvp(lambda x: attention(x, key, value), (query,), (query,))


def test_torch_compile_breaks_its_graph_at_a_plan(torch):
    query, key, value = inputs = tensors(torch, PLAIN, "cpu")
    plan = plan_attention(*inputs)

    def model(x):
        return attention(-x, key, value) + plan.execute(x, key, value)

    assert torch.equal(torch.compile(model, backend="eager")(query), model(query))


def test_parameters_and_autograds_own_lazy_gradients_are_taken_but_no_subclass(torch):
    inputs = [torch.nn.Parameter(each) for each in tensors(torch, PLAIN, "cpu")]
    output, (wanted, leaves) = attention(*inputs), pytorch(torch, inputs)
    given = inputs[0].detach()

    def gradient(grad_output, **options):
        return torch.autograd.grad(output, inputs[1], grad_output, retain_graph=True, **options)[0]

    check(gradient(torch._neg_view(given)), torch.autograd.grad(wanted, leaves[1], -given.double())[0], 2)
    assert not gradient(torch._efficientzerotensor(given.shape, dtype=given.dtype)).any()
    assert gradient(torch.stack([-given, given]), is_grads_batched=True)[1].equal(gradient(given))
    with pytest.raises(AttentionError, match="grad_output is a Mine, a subclass"):
        gradient(subclass(torch, given))


def test_pytorch_for_rocm_calls_the_gpu_cuda(torch, driver, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.3.0")
    on_gpu = [Foreign(each, ("hip", 1)) for each in PLAIN.arrays()]
    plan = plan_attention(*on_gpu, device=torch.device("cuda", 1))
    for device in (torch.device("cuda", 1), torch.device("cuda"), "cuda:1"):
        attention(*on_gpu, device=device)
        plan.execute(*on_gpu, device=device)
    attention(*tensors(torch, PLAIN, "cpu"), device=torch.device("cuda", 1))
    assert plan.target == "gfx942"
    assert [(each["device"], each["stream"]) for each in driver.launches] == [
        (1, 0)
    ] * 7  # CUDA's would be 1.
    assert "the arrays are on hip:1" in attention_support(*on_gpu, device=torch.device("cuda", 0)).reason
