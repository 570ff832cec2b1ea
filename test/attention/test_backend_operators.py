"""The calls as torch operators: under torch.compile, export and vmap, and on nested tensors."""

import io
import itertools
from functools import partial

import pytest
from backend_cases import GROUPED, ON, PLACE, causal_bias, compare, normal, projections, pytestmark, spelt_out
from test_attention_torch import DEVICE, check, needs_gpu, torch

from layout_passes.pipelines import (
    AttentionError,
    AuxRequest,
    CompileOptions,
    LayoutError,
    attention_support,
    compile_torch,
    register_torch_operators,
    varlen_attn,
)
from layout_passes.pipelines import scaled_dot_product_attention as attention

__all__ = ["pytestmark", "torch"]


def grouped(*inputs, **settings):
    return attention(*inputs, **settings, **GROUPED)


def sequences(torch, lengths=(9, 1, 14)):
    """A packed query, key and value, and their offsets."""
    inputs = [each.detach()[0].transpose(0, 1).requires_grad_() for each in projections(*[sum(lengths)] * 2)]
    return inputs, torch.tensor([0, *itertools.accumulate(lengths)], device=PLACE)


def packed(query, key, value, offsets, longest=14):
    settings = {"return_aux": AuxRequest(lse=True), "num_splits": 1, **GROUPED}
    return varlen_attn(query, key, value, offsets, offsets, longest, longest, **settings)


def one_by_one(torch, inputs, lengths, key_lengths=None, is_causal=False):
    parts = zip(
        *(x.split(n) for x, n in zip(inputs, (lengths, *[key_lengths or lengths] * 2), strict=True)),
        strict=True,
    )
    outputs, lses = zip(
        *(
            spelt_out(
                *(x.transpose(0, 1) for x in part),
                causal_bias(len(part[0]), len(part[1])) if is_causal else 0,
            )
            for part in parts
        ),
        strict=True,
    )
    return torch.cat(outputs, 1).transpose(0, 1), torch.cat(lses, 1)


def recorded(torch, run):
    """The calls of our operators that `run` makes."""
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "layout_passes":
                calls.append((operator, arguments))
            return operator(*arguments, **keywords or {})

    with Recorder():
        run()
    return calls


@pytest.mark.parametrize("kind", ["dense", "mask", "dropout", "packed"])
def test_opcheck_passes(torch, kind):
    inputs, offsets = sequences(torch)
    run = {
        "dense": lambda: grouped(*projections()),
        "mask": lambda: grouped(*projections(), normal(4, 21, 32, dtype="float32").requires_grad_()),
        "dropout": lambda: grouped(*projections(), None, 0.25),
        "packed": lambda: packed(*inputs, offsets)[0],
    }[kind]
    forward, backward = recorded(torch, lambda: run().square().sum().backward())
    torch.library.opcheck(*forward)
    torch.library.opcheck(backward[0], [x.detach() if torch.is_tensor(x) else x for x in backward[1]])


def test_one_compiled_graph_serves_every_shape(torch):
    def layer(query, key, value):
        output = grouped(query, key, value, scale=query.shape[-1] ** -0.5)
        return output.transpose(1, 2).view(len(query), -1, 128) * 2

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for sizes, stance in [((21, 33, 3), "default"), ((50, 17, 5), "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            compare(compiled, lambda *x: spelt_out(*x)[0].transpose(1, 2).flatten(2) * 2, projections(*sizes))


def test_a_packed_batch_compiles_with_a_dynamic_longest_sequence(torch):
    compiled = torch.compile(packed, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in [((9, 1, 14, 3), "default"), ((20, 5, 6, 7, 8), "fail_on_recompile")]:
        inputs, offsets = sequences(torch, lengths)
        ours = partial(compiled, offsets=offsets, longest=max(lengths))
        with torch.compiler.set_stance(stance):
            compare(ours, lambda *x, lengths=lengths: one_by_one(torch, x, lengths), inputs)


def test_every_argument_survives_the_operator(torch):
    from torch.nn.attention.bias import causal_lower_right

    inputs, sinks = [each.detach() for each in projections()], normal(4)
    options, mask = CompileOptions(disabled_passes=["lazy-rescale"], timeout=99), causal_lower_right(21, 32)
    settings = {"scale": 0.3, "window_size": (5, -1), "softcap": 3.0, "k_scale": 0.5, "v_scale": 1.5}

    def layer(*inputs):
        return grouped(*inputs, mask, sinks=sinks, options=options, return_lse=True, **settings)

    assert all(
        map(torch.equal, torch.compile(layer, fullgraph=True, backend="eager")(*inputs), layer(*inputs))
    )


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_takes_other_lengths(torch, strict):
    class Layer(torch.nn.Module):
        def forward(self, query, key, value):
            return grouped(query, key, value)

    rows, keys = torch.export.Dim("rows", min=2), torch.export.Dim("keys", min=2)
    example = tuple(each.detach() for each in projections())
    program = torch.export.export(
        Layer(), example, dynamic_shapes=[{2: rows}, {2: keys}, {2: keys}], strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    compare(torch.export.load(file).module(), spelt_out, projections(40, 7))
    if not strict and PLACE == "cpu":
        with pytest.raises(LayoutError, match=r"call torch\.nn\.functional\.scaled_dot_product_attention"):
            compile_torch(Layer(), example, target="gfx942")


def test_flops_are_counted_as_for_pytorchs_kernels(torch):
    from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

    register_torch_operators()
    with FlopCounterMode(display=False) as counter:
        grouped(*projections()).sum().backward()
    query, key = (2, 4, 21, 32), (2, 4, 32, 32)
    assert counter.get_total_flops() == sdpa_flop_count(query, key, key) + sdpa_backward_flop_count(
        query, query, key, key
    )


def test_a_mistake_shows_while_tracing(torch):
    query, key, value = (each.detach().to("meta") for each in projections())
    assert grouped(query, key, value).stride() == query.stride()
    with pytest.raises(AttentionError, match="differ in length"):
        grouped(query, key, value[:, :, 1:])


def test_the_operator_follows_autocast(torch):
    inputs = [each.detach().float().requires_grad_() for each in projections()]
    with torch.autocast(PLACE, torch.float16):
        output = torch.compile(grouped, fullgraph=True, backend="aot_eager")(*inputs)
    assert torch.equal(output, grouped(*projections()))
    assert torch.autograd.grad(output.sum(), inputs)[0].dtype == torch.float32


class TestVmap:
    def test_mapped_and_shared_inputs_with_gradients(self, torch):
        query, key, value = projections()
        ours = torch.vmap(lambda q, k, v: grouped(q, k, v, return_lse=True), (0, None, 1))
        compare(
            lambda q, k, v: ours(q, k[0], v.transpose(0, 1)),
            lambda q, k, v: spelt_out(q, k[:1], v),
            [query, key, value],
        )

    def test_a_gradient_for_each_sample(self, torch):
        query, key, value = (each.detach() for each in projections())

        def of_shared_keys(function):
            loss = lambda k, q, v: function(q[None], k[None], v[None])[0].square().sum()  # noqa: E731
            return torch.vmap(torch.func.grad(loss), (None, 0, 0))

        wanted = of_shared_keys(lambda *x: spelt_out(*x)[0])(
            *(x.cpu().double() for x in (key[0], query, value))
        )
        for wrap in (lambda f: f, torch.compile(fullgraph=True, backend="aot_eager")):
            check(wrap(of_shared_keys(grouped))(key[0], query, value), wanted, 2)

    def test_dropout_follows_the_randomness_that_is_asked_for(self, torch):
        query, key, value = (each[0] for each in projections())
        for randomness in ("same", "different"):
            mapped = torch.vmap(lambda q: grouped(q, key, value, None, 0.5), randomness=randomness)
            assert torch.equal(*mapped(query.expand(2, -1, -1, -1))) == (randomness == "same")

    def test_packed_batches(self, torch):
        (query, key, value), offsets = sequences(torch)
        outputs, _ = torch.vmap(lambda q: packed(q, key, value, offsets))(torch.stack([-query, query]))
        assert torch.equal(outputs[1], packed(query, key, value, offsets)[0])


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 2, 0)], ids=str)
def test_results_lie_as_their_inputs_do(torch, order):
    back = [order.index(axis) for axis in range(3)]
    inputs = [
        x.detach().permute(*order, 3).contiguous().permute(*back, 3).requires_grad_() for x in projections()
    ]
    output = grouped(*inputs)
    results = output, *torch.autograd.grad(output, inputs, output)
    assert [each.stride() for each in results] == [each.stride() for each in (inputs[0], *inputs)]
    compare(grouped, spelt_out, inputs)
    arrays = (each.detach().cpu().numpy() for each in inputs)
    assert attention(*arrays, enable_gqa=True, device=ON or DEVICE).flags.c_contiguous


class TestJagged:
    @pytest.mark.parametrize("is_causal", [False, True])
    def test_outputs_and_gradients(self, torch, is_causal):
        (inputs, offsets), (_, key_offsets) = sequences(torch), sequences(torch, (3, 16, 5))

        def ours(*values):
            nest = torch.nested.nested_tensor_from_jagged
            nested = [
                nest(*pair).transpose(1, 2)
                for pair in zip(values, (offsets, *[key_offsets] * 2), strict=True)
            ]
            assert attention_support(*nested, is_causal=is_causal, backward=True, **GROUPED)
            output = grouped(*nested, is_causal=is_causal)
            assert output.shape == nested[0].shape
            return output.transpose(1, 2).values()

        compare(ours, lambda *x: one_by_one(torch, x, (9, 1, 14), (3, 16, 5), is_causal), inputs)

    def test_what_has_no_packed_form_is_refused(self, torch):
        (query, key, value), offsets = sequences(torch)

        def nested(values, offsets=offsets, **more):
            return torch.nested.nested_tensor_from_jagged(values, offsets, **more).transpose(1, 2)

        refusals = {
            "with gaps": (nested(query, lengths=offsets.diff() - 1), nested(key), nested(value)),
            "key must be a jagged": (nested(query), key[None], value[None]),
            "different lengths": (nested(query), nested(key), nested(value, sequences(torch, (3, 16, 5))[1])),
            "take no attn_mask": (nested(query), nested(key), nested(value), normal(1)),
        }
        for message, arrays in refusals.items():
            with pytest.raises(AttentionError, match=message):
                grouped(*arrays)


@needs_gpu
class TestOnTheGpu:
    def test_a_graph_draws_a_new_mask_in_each_replay(self, torch):
        inputs = projections()

        def step():
            output = grouped(*inputs, None, 0.5)
            return output, *torch.autograd.grad(output, inputs, output)

        with torch.cuda.stream(stream := torch.cuda.Stream()):
            step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                results = step()
            torch.manual_seed(0)
            for _ in range(2):
                graph.replay()
            torch.manual_seed(0)
            first, second = step(), step()
            assert all(map(torch.equal, results, second)) and not torch.equal(results[0], first[0])

    def test_torch_compile_replays_a_graph(self, torch):
        compiled = torch.compile(grouped, fullgraph=True, mode="reduce-overhead")
        for seed in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            compare(compiled, spelt_out, projections(seed=seed))

    def test_a_repeated_call_still_looks_at_its_tensors(self, torch):
        from concurrent.futures import ThreadPoolExecutor

        query, key, value = (each.detach() for each in projections())
        wanted = grouped(query, key, value)
        assert torch.equal(ThreadPoolExecutor().submit(grouped, query, key, value).result(), wanted)
        with pytest.raises(AttentionError, match="lazily negated"):
            grouped(query, key, torch._neg_view(value))
        value.untyped_storage().resize_(value.nbytes - 2)
        with pytest.raises(AttentionError, match="freed or shrunk"):
            grouped(query, key, value)


@pytest.mark.skipif(PLACE != "cpu", reason="the samples are on the CPU")
def test_pytorchs_own_samples_give_its_results_or_a_refusal(torch):
    """Those of four dimensions. op_info.py runs them all."""
    import op_info

    taken = [
        each for each in op_info.samples("float16") if each.input.dim() == 4 and not each.kwargs["is_causal"]
    ]
    assert [op_info.outcome(each, ON) for each in taken[2:]] == ["agrees"] * 3
    assert "convert them to float16" in op_info.outcome(op_info.samples("float64")[0], ON)
