"""FlexAttention that captures tensors and sizes, or gives its rows' statistics, against PyTorch in f64."""

import numpy as np
import pytest
from model_support import arrays, as_module, attention_kernels, compiled, exported
from support.arrays import relative_error

from layout_passes.pipelines import LayoutError, RunError, Runnable

pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated"),
]


def flex(query, key, value, score_mod=None, mask_mod=None, **options):
    """Makes its block mask inside the model."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    sizes = query.shape[0], None, query.shape[2], key.shape[2]
    blocks = mask_mod and create_block_mask(mask_mod, *sizes, device="cpu")
    return flex_attention(query, key, value, score_mod, blocks, enable_gqa=True, **options)


def heads(batch=2, queries=50, keys=70):
    """Four query heads share two key heads."""
    import torch

    torch.manual_seed(0)
    return [torch.randn(batch, *sizes, 32).half() for sizes in ((4, queries), (2, keys), (2, keys))]


def through(exporter, function, inputs, folder, target="gfx942", shapes=None):
    import exporters

    exporters.EXPORTERS[exporter](as_module(function), inputs, folder / "flex.mlirbc", shapes and (shapes,))
    return compiled(folder / "flex.mlirbc", target)


def check(program, function, inputs):
    """Statistics are not rounded to f16, so they must be closer. Returns the results."""
    results = program.run(arrays(inputs))
    wanted = function(*(each.double() if each.is_floating_point() else each for each in inputs))
    for got, expected in zip(results, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
        is_empty = expected.isneginf().numpy()
        assert (np.isneginf(got) == is_empty).all()
        tolerance = 2e-3 if got.dtype == np.float16 else 1e-5
        assert relative_error(got[~is_empty], expected.numpy()[~is_empty]) < tolerance
    return results


def test_every_way_to_read_a_captured_tensor_is_one_kernel(tmp_path):
    import torch

    slopes, buckets = 2.0 ** -torch.arange(3.0, 7), torch.linspace(-1, 1, 32).reshape(8, 4)

    def attend(query, key, value, cap, bias, by_distance, is_token):
        def score_mod(score, batch, head, row, key):
            score = (score / cap).tanh() * cap + slopes[head] * (key - row) + bias[batch][0][row][key]
            learnt = torch.nn.functional.embedding((row - key).abs().clamp(max=7), buckets)[head]
            return score + learnt + by_distance[head, row - key]  # From the end, if it is negative.

        return flex(
            query, key, value, score_mod, lambda b, h, row, key: is_token[b, key] & ((row > 9) ^ (h == 1))
        )

    inputs = [*heads(), torch.tensor(2.0), torch.randn(2, 1, 53, 75).half(), torch.randn(4, 120)]
    inputs.append(torch.rand(2, 70) > 0.3)
    program, result = through("turbine", attend, inputs, tmp_path, "sm_80")
    assert len(attention_kernels(result)) == len(result.kernels) == 1
    results = check(program, attend, inputs)
    assert all(each.ok for each in program.check(arrays(inputs), results))


def test_a_length_for_each_sequence_skips_tiles(tmp_path):
    import torch

    def attend(query, key, value, lengths):
        return flex(query, key, value, None, lambda b, h, row, key: key < lengths[b], return_lse=True)

    short, long = ([*heads(keys=512), torch.tensor(lengths)] for lengths in ([0, 100], [512, 512]))
    program, result = through("fx", attend, short, tmp_path, "gfx1100")
    assert len(attention_kernels(result)) == len(result.kernels) == 1
    check(program, attend, short)
    (few,), (all_keys,) = (program.count(arrays(each)) for each in (short, long))
    assert few.mma_flops < all_keys.mma_flops / 3


def test_documents_and_sinks_with_a_dynamic_batch_and_lengths(tmp_path):
    import torch

    def attend(query, key, value, documents, sinks):
        earlier = key.shape[2] - query.shape[2]

        def mask_mod(batch, head, row, key):
            return (key < row + earlier) & (documents[batch, row + earlier] == documents[batch, key])

        output, lse = flex(query, key, value, None, mask_mod, return_lse=True)
        return (output * (lse - sinks[:, None]).sigmoid()[..., None]).to(output.dtype), lse

    def inputs(batch, queries, keys):
        return [*heads(batch, queries, keys), torch.randint(3, (batch, keys)).sort().values, torch.randn(4)]

    batch, rows, keys, ids = (torch.export.Dim(name, max=999) for name in ("batch", "rows", "keys", "ids"))
    shapes = ({0: batch, 2: rows}, *[{0: batch, 2: keys}] * 2, {0: batch, 1: ids}, None)
    program, result = through("turbine", attend, inputs(2, 50, 70), tmp_path, "gfx950", shapes)
    (kernel,) = attention_kernels(result)
    assert kernel.planning.problem.density < 1
    assert not result.warnings
    for sizes in ((3, 20, 150), (1, 37, 37)):
        given = inputs(*sizes)
        results = check(program, attend, given)
    assert all(each.ok for each in program.check(arrays(given), results))
    given[3] = given[3][:, :30].contiguous()
    with pytest.raises(RunError, match="dimension 1 is too short for the key index"):
        program.run(arrays(given))


def test_compile_torch_with_a_captured_parameter_and_captured_state(tmp_path):
    import torch

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Parameter(torch.tensor([-1.0, -2, -3, -4]))
            self.register_buffer("seen", torch.tensor(3))

        def forward(self, *inputs):
            seen = self.seen.clone()
            self.seen.add_(20)
            return flex(
                *inputs,
                lambda score, b, h, row, key: score + self.slopes.exp()[h] * key,
                lambda b, h, row, key: key <= row + seen,
            )

    layer, inputs, archive = Layer().requires_grad_(False), heads(queries=5), tmp_path / "weights.irpa"
    program = Runnable.from_torch(layer, inputs, parameters=archive, target="gfx1201")
    session = program.session(parameters=archive)
    for _ in range(2):
        check(session, layer, inputs)
    assert layer.seen == 43


def test_both_statistics_through_an_exporter_as_it_comes(tmp_path, monkeypatch):
    from torch.nn.attention import flex_attention as module

    # PyTorch computes the largest scores on any device, but gives them out only on a GPU.
    options = module._apply_kernel_options
    monkeypatch.setattr(module, "_apply_kernel_options", lambda *given: options(*given[:5]))

    def attend(*inputs):
        asked = module.AuxRequest(lse=True, max_scores=True)
        output, (lse, largest) = flex(*inputs, None, lambda b, h, row, key: row > key + h, return_aux=asked)
        return output, lse, largest

    program, result = compiled(exported(attend, heads(), tmp_path / "flex.mlir", "turbine"), "sm_90a")
    assert len(attention_kernels(result)) == len(result.kernels) == 1
    assert not result.warnings
    check(program, attend, heads())


def test_a_log_sum_exp_that_pytorch_leaves_in_log2_has_a_warning(tmp_path):
    def attend(*inputs):
        return flex(*inputs, return_lse=True, kernel_options={"BACKEND": "FLASH"})[1]

    program, result = through("fx", attend, heads(), tmp_path)
    assert ["in units of log2" in each.message for each in result.warnings] == [True]
    check(program, attend, heads())


def test_through_onnx(tmp_path):
    import torch

    def attend(query, key, value, slopes):
        def score_mod(score, batch, head, row, key):
            return score + slopes[head] * (key - row)

        return flex(query, key, value, score_mod, lambda b, h, row, key: row > key)

    inputs = [*heads(), torch.rand(4) / 8]
    program, result = through("onnx", attend, inputs, tmp_path)
    (kernel,) = attention_kernels(result)
    assert kernel.planning.problem.density < 1
    check(program, attend, inputs)


def test_the_tables_of_a_dynamic_block_mask_cannot_be_read(tmp_path):
    import torch
    from torch.nn.attention.flex_attention import create_block_mask

    def count_blocks(tokens):
        length = tokens.shape[0]
        return create_block_mask(lambda b, h, q, k: q >= k, 1, 1, length, length, "cpu").kv_num_blocks

    with pytest.raises(LayoutError, match="computes with the tables of a block mask of dynamic length"):
        through("fx", count_blocks, [torch.ones(200)], tmp_path, shapes=({0: torch.export.Dim.DYNAMIC},))


def test_blocks_are_checked_under_no_grad_too(tmp_path):
    import torch
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    none = torch.zeros(1, 1, 1).int()
    blocks = BlockMask.from_kv_blocks(
        none, none[None], mask_mod=lambda b, h, q, k: q >= k, seq_lengths=(50, 70)
    )

    @torch.no_grad()
    def attend(*inputs):
        return flex_attention(*inputs, block_mask=blocks, enable_gqa=True)

    with pytest.raises(ValueError, match="disagree on whether query 0 sees key 0"):
        through("fx", attend, heads(), tmp_path)
