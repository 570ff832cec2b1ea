"""Dropout, and the gradients of a mask, through the log-sum-exp, and of rows that are masked throughout."""

import numpy as np
import pytest
from backend_cases import GROUPED, PLACE, compare, normal, projections, pytestmark, spelt_out
from test_attention_torch import torch

from layout_passes.pipelines import AttentionError, attention_support, merge_attention, plan_attention
from layout_passes.pipelines import scaled_dot_product_attention as attention

__all__ = ["pytestmark", "torch"]


def kept_by(torch, share, rows, keys=32, batch=2):
    """The mask that the next call uses. Equal weights and one-hot values show it, 32 keys at a time."""
    state = torch.get_rng_state() if PLACE == "cpu" else torch.cuda.get_rng_state()
    query, key, _ = (torch.zeros_like(each, requires_grad=True) for each in projections(rows, keys, batch))
    parts = []
    for value in torch.eye(keys).to(query).split(32, -1):
        torch.set_rng_state(state) if PLACE == "cpu" else torch.cuda.set_rng_state(state)
        parts.append(attention(query, key, value.contiguous().expand(key.shape), None, share, **GROUPED))
    weights = torch.cat(parts, -1).detach().cpu() * keys * (1 - share)
    assert torch.allclose(weights, weights.round(), atol=2e-3) and weights.max() < 1.5
    return weights.round().double()


class TestDropout:
    def test_the_gradients_are_those_of_the_mask_that_was_used(self, torch):
        torch.manual_seed(3)
        kept = kept_by(torch, 0.3, rows=150, keys=160) / 0.7
        torch.manual_seed(3)
        compare(
            lambda *x: attention(*x, None, 0.3, return_lse=True, **GROUPED),
            lambda *x: spelt_out(*x, kept=kept),
            projections(150, 160),
        )

    @pytest.mark.parametrize("share", [0.1, 0.5])
    def test_the_mask_has_the_right_share_and_no_pattern(self, torch, share):
        torch.manual_seed(0)
        kept = torch.stack([kept_by(torch, share, rows=128, keys=128) for _ in range(2)])
        noise = ((kept - (1 - share)) / (share * (1 - share)) ** 0.5).numpy()

        def deviations(values, axes=None):
            """Of a mean of independent values whose variance is 1."""
            means = np.atleast_1d(values.mean(axes))
            return means * (values.size / means.size) ** 0.5

        assert abs(deviations(noise)) < 4
        for axis, size in enumerate(noise.shape):  # Calls, batch entries, heads, rows and keys.
            others = tuple(each for each in range(noise.ndim) if each != axis)
            assert np.abs(deviations(noise, others)).max() < 4.5
            for shift in range(1, (size + 1) // 2):
                assert abs(deviations(noise * np.roll(noise, shift, axis))) < 4.5
            assert abs(deviations(noise.take([0], axis) * noise.take([1], axis))) < 4.5
        # No two rows or columns are alike, and a hash that xors the row with the key would show in squares.
        for lines in (noise[0, 0].reshape(-1, 128), noise[0, 0].swapaxes(-1, -2).reshape(-1, 128)):
            pairs = (lines @ lines.T)[np.triu_indices(len(lines), 1)] / 128**0.5
            assert 0.97 < pairs.std() < 1.03 and np.abs(pairs).max() < 9  # Equal lines would give 11.
        squares = noise[..., ::2, :] * noise[..., 1::2, :]
        assert abs(deviations(squares[..., ::2] * squares[..., 1::2])) < 4

    def test_it_repeats_under_a_seed_and_only_then(self, torch):
        inputs, results = projections(), []
        for seed in (1, None, 1, 2):
            if seed:
                torch.manual_seed(seed)
            results.append(attention(*inputs, None, 0.2, **GROUPED))
        assert [torch.equal(results[0], each) for each in results] == [True, False, True, False]

    def test_all_may_be_dropped_and_no_more(self, torch):
        inputs = projections()
        output = attention(*inputs, None, 1.0, **GROUPED)
        assert not any(each.any() for each in (output, *torch.autograd.grad(output.sum(), inputs)))
        with pytest.raises(AttentionError, match=r"dropout_p is 1\.5, but must be from 0 to 1"):
            attention(*inputs, None, 1.5, **GROUPED)

    def test_checkpointing_draws_the_same_mask_again(self, torch):
        from torch.utils.checkpoint import checkpoint

        def layer(*inputs):
            return attention(*inputs, None, 0.2, **GROUPED).square().sum()

        inputs, results = projections(), []
        for run in (layer, lambda *x: checkpoint(layer, *x, use_reentrant=False)):
            torch.manual_seed(0)
            results.append(torch.autograd.grad(run(*inputs), inputs))
        assert all(map(torch.equal, *results))

    def test_arrays_without_a_generator_are_refused(self, torch):
        arrays = [each.detach().cpu().numpy() for each in projections()]
        with pytest.raises(AttentionError, match="takes its seeds from PyTorch's generator"):
            attention(*arrays, None, 0.1, enable_gqa=True)
        assert "takes its seeds" in attention_support(*arrays, None, 0.1, enable_gqa=True).reason


@pytest.mark.parametrize("shape", [(2, 4, 21, 32), (1, 4, 21, 32), (21, 32), (2, 1, 1, 32), (32,)], ids=str)
def test_a_mask_gets_its_gradient(torch, shape):
    bias = normal(*shape, seed=5, dtype="float32")
    bias[..., 3] = -torch.inf
    compare(
        lambda *x: attention(*x, return_lse=True, **GROUPED),
        spelt_out,
        [*projections(), bias.requires_grad_()],
    )


@pytest.mark.parametrize("lowest", [np.finfo(np.float32).min, -1e30])
def test_a_row_that_is_masked_throughout_with_a_finite_value(torch, lowest):
    bias = torch.zeros(2, 1, 21, 32, device=PLACE)
    bias[0, :, :5], bias[1, ..., :7] = float(lowest), float(lowest)
    inputs = [*projections(), bias.requires_grad_()]
    compare(lambda *x: attention(*x, **GROUPED), spelt_out, inputs)

    plan = plan_attention(*inputs, backward=True, **GROUPED)
    output = plan.execute(*inputs)
    wanted = torch.autograd.grad(output, inputs[:3], given := normal(*output.shape))
    with torch.no_grad():
        output, lse = plan.execute(*inputs, return_lse=True)
        assert all(
            map(torch.equal, plan.backward(*inputs, output=output, lse=lse, grad_output=given), wanted)
        )


def test_the_log_sum_exp_alone_has_a_gradient(torch):
    query, key, value = projections()
    compare(
        lambda *x: attention(*x, value, return_lse=True, **GROUPED)[1],
        lambda *x: spelt_out(*x, value.detach().cpu().double())[1],
        [query, key],
    )


class TestMerging:
    def test_parts_of_the_keys_give_the_whole_and_its_gradients(self, torch):
        def in_parts(query, key, value):
            pairs = zip(key.split([9, 0, 23], 2), value.split([9, 0, 23], 2), strict=True)
            parts = [attention(query, *pair, return_lse=True, **GROUPED) for pair in pairs]
            return merge_attention(*zip(*parts, strict=True))

        compare(in_parts, spelt_out, projections())

    def test_a_row_without_keys_is_zero_and_has_no_nan(self, torch):
        outputs, lses = torch.zeros(2, 3, 5, 8, requires_grad=True), torch.zeros(2, 5, 3)
        lses[:, 1] = -torch.inf
        output, lse = merge_attention(outputs, lses.requires_grad_(), packed=True)
        assert not output.any() and lse[1].isneginf().all()
        assert all(each.isfinite().all() for each in torch.autograd.grad(output.sum(), (outputs, lses)))
        with pytest.raises(AttentionError, match="pass packed=True"):
            merge_attention(outputs, lses)

    def test_numpy_arrays_are_weighted_by_their_sums(self, torch):
        output, lse = merge_attention(np.float16([[[1]], [[5]]]), np.log(np.float32([[3], [1]])))
        assert output.dtype == np.float16 and output == 2 and np.allclose(lse, np.log(4))
