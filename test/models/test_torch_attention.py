"""scaled_dot_product_attention in each form that PyTorch takes, against PyTorch."""

import pytest
from model_support import attention_kernels, compiled, exported, run_torch
from support.arrays import relative_error

from layout_passes.pipelines import LayoutError

pytestmark = pytest.mark.torch

ROWS, KEYS, SIZE = 13, 21, 16

# The leading sizes of query, key and value, then the mask's shape and type, then other arguments.
CASES = {
    "plain matrices": ([(), (), ()], None, {}),
    "rank 5, more rows than keys": ([(2, 1, 2)] * 3, None, {"is_causal": True, "rows": 30}),
    "keys shared by the batch": ([(2, 3), (1, 3), (1, 3)], ((3, ROWS, KEYS), "bool"), {}),
    "each operand broadcast": ([(2, 1), (3,), (1, 1)], ((KEYS,), "half"), {}),
    "one mask column, so empty rows": ([(2,)] * 3, ((ROWS, 1), "bool"), {"scale": -0.3}),
    "grouped, f32 mask per head": ([(2, 6), (2, 2), (2, 2)], ((6, 1, KEYS), "float"), {"enable_gqa": True}),
    "fewer key than value heads": ([(12,), (2,), (3,)], None, {"enable_gqa": True, "is_causal": True}),
    "a scale that f16 lacks": ([(2,)] * 3, None, {"scale": 2e-8, "magnitude": 4000}),
}


def call(batches, mask, options):
    """A function, and its inputs."""
    import torch

    options = dict(options)
    lengths, magnitude = (options.pop("rows", ROWS), KEYS, KEYS), options.pop("magnitude", 1)
    inputs = [
        (torch.randn(*each, n, SIZE) * magnitude).half() for each, n in zip(batches, lengths, strict=True)
    ]
    if mask:
        shape, dtype = mask
        visible = torch.rand(shape) < 0.7
        bias = torch.randn(shape).masked_fill(~visible, -torch.inf)
        inputs.append(visible if dtype == "bool" else bias.to(getattr(torch, dtype)))
    return lambda *tensors: torch.nn.functional.scaled_dot_product_attention(*tensors, **options), inputs


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    import torch

    torch.manual_seed(0)
    calls = {name: call(*case) for name, case in CASES.items()}
    return run_torch(calls, tmp_path_factory.mktemp("attention") / "model.mlir")


@pytest.mark.parametrize("case", CASES)
def test_it_means_what_it_does_in_pytorch(outcomes, case):
    assert relative_error(*outcomes[case]) < 2e-3


@pytest.mark.parametrize(
    ("exporter", "dynamic", "repeats"), [("fx", True, False), ("onnx", False, False), ("fx", False, True)]
)
def test_causal_grouped_heads_are_one_kernel_that_skips_tiles(tmp_path, exporter, dynamic, repeats):
    """With `repeats`, the model copies each key head itself, as transformers does."""
    import torch

    def attend(query, *shared):
        if repeats:
            shared = [each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in shared]
        return torch.nn.functional.scaled_dot_product_attention(
            query, *shared, is_causal=True, enable_gqa=not repeats
        )

    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 150, 32).half() for heads in (6, 2, 2)]
    sizes = {0: torch.export.Dim("batch", min=2), 2: torch.export.Dim("length", min=2)}
    path = exported(attend, inputs, tmp_path / "model.mlir", exporter, [sizes] * 3 if dynamic else None)
    program, result = compiled(path, "gfx1201")
    (kernel,) = result.kernels
    assert attention_kernels(result) == [kernel]
    assert kernel.planning.problem.density < 0.6
    assert not result.warnings
    (got,) = program.run([each.numpy() for each in inputs])
    assert relative_error(got, attend(*(each.float() for each in inputs))) < 2e-3


def test_the_kernel_that_pytorch_picks_on_a_cpu(tmp_path):
    import torch

    def flash(*inputs):
        *tensors, mask = inputs
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*tensors, 0.0, True, attn_mask=mask)

    torch.manual_seed(0)
    _, inputs = call([(2, 4), (2, 2), (2, 2)], None, {})
    inputs.append(torch.randn(1, 1, ROWS, KEYS).half())
    outcomes = run_torch({"flash": (lambda *each: flash(*each)[0], inputs)}, tmp_path / "model.mlir")
    assert relative_error(*outcomes["flash"]) < 2e-3
    with pytest.raises(LayoutError, match="its log-sum-exp is used"):
        compiled(exported(flash, inputs, tmp_path / "model.mlir"))


@pytest.mark.parametrize(
    ("heads_first", "queries", "also"), [(False, 1, "dynamic"), (True, 20, "causal"), (False, 4, "by page")]
)
def test_a_cache_that_is_indexed_by_a_page_table_is_not_copied(tmp_path, heads_first, queries, also):
    import torch

    def attend(query, cache, table, lengths):
        pages = (each[table] if heads_first else each[table].transpose(2, 3) for each in cache)
        key, value = (each.transpose(1, 2).flatten(2, 3) for each in pages)
        keys, ends = torch.arange(key.shape[2]), lengths[:, None, None, None]
        mask = keys < ends
        if also == "causal":
            mask = mask & (keys <= ends - queries + torch.arange(queries)[:, None])
        if also == "by page":
            mask = mask & (table.repeat_interleave(16, 1) != 7)[:, None, None]
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)

    torch.manual_seed(0)
    cache = torch.randn(2, 30, *((2, 16) if heads_first else (16, 2)), 32).half()
    inputs = [
        torch.randn(3, 2, queries, 32).half(),
        cache,
        torch.randint(30, (3, 9)),
        torch.tensor([140, 5, 64]),
    ]
    pages = {1: torch.export.Dim("pages", min=2, max=4096)}
    shapes = [None, None, pages, None] if also == "dynamic" else None
    runnable, result = compiled(exported(attend, inputs, tmp_path / "paged.mlir", dynamic_shapes=shapes))
    (kernel,) = attention_kernels(result)
    assert kernel.planning.problem.is_ragged and (result.kernels[0] is kernel or also == "by page")
    assert all(any(product.other.page) for product in kernel.planning.problem.products)
    (output,) = runnable.run([each.numpy() for each in inputs])
    assert relative_error(output, attend(inputs[0].float(), cache.float(), *inputs[2:]).numpy()) < 2e-3
