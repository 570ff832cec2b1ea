"""PyTorch's FlexAttention, through IREE's FX importer to the simulator."""

import pytest
from model_support import as_module, attention_kernels, compiled, exported
from support.arrays import relative_error

from layout_passes.pipelines import LayoutError

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:flex_attention called without")]

LENGTH = 200


def flex(score_mod=None, mask_mod=None, blocks=None, **options):
    """`blocks` makes the block mask inside the model. That of a `mask_mod` is made beforehand."""
    from torch.nn.attention.flex_attention import flex_attention

    made = mask_mod and blocks_of(mask_mod)
    return lambda *inputs: flex_attention(*inputs, score_mod, blocks() if blocks else made, **options)


def blocks_of(mask_mod):
    from torch.nn.attention.flex_attention import create_block_mask

    return create_block_mask(mask_mod, 2, 4, LENGTH, LENGTH, device="cpu")


def diagonal_blocks(mask_mod=None):
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    counts, indices = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    return BlockMask.from_kv_blocks(counts, indices, mask_mod=mask_mod, seq_lengths=(LENGTH, LENGTH))


def inputs_of(key_heads=4, length=LENGTH):
    import torch

    torch.manual_seed(0)
    return [torch.randn(2, heads, length, 32).half() for heads in (4, key_heads, key_heads)]


def check(program, function, inputs):
    (got,) = program.run([each.numpy() for each in inputs])
    assert relative_error(got, function(*(each.double() for each in inputs))) < 2e-3


def with_empty_rows(batch, head, query, key):
    return query > key + head + batch


def window(batch, head, query, key):
    return (query >= key) & (query - key < 40)


def alibi(score, batch, head, query, key):
    return score + (key - query) * 2.0 ** -(head + 3)


def soft_cap(score, batch, head, query, key):
    return (score / 2).tanh() * 2


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "key_heads", "target", "exporter"),
    [
        (None, None, 4, "gfx942", "turbine"),
        (None, window, 4, "gfx950", "fx"),
        (alibi, None, 2, "gfx1100", "fx"),
        (soft_cap, with_empty_rows, 2, "gfx1201", "fx"),
    ],
)
def test_it_is_one_kernel_and_means_what_it_does_in_pytorch(
    tmp_path, score_mod, mask_mod, key_heads, target, exporter
):
    function, inputs = flex(score_mod, mask_mod, enable_gqa=key_heads != 4), inputs_of(key_heads)
    program, result = compiled(exported(function, inputs, tmp_path / "flex.mlir", exporter), target)
    (kernel,) = result.kernels
    assert attention_kernels(result) == [kernel]
    assert (kernel.planning.problem.density < 1) == (mask_mod is not None)
    check(program, function, inputs)


def test_with_a_dynamic_length(tmp_path):
    import torch

    function, shapes = flex(alibi), [{2: torch.export.Dim("length", min=2, max=999)}] * 3
    program, _ = compiled(exported(function, inputs_of(), tmp_path / "flex.mlir", dynamic_shapes=shapes))
    check(program, function, inputs_of(length=37))


def test_two_calls_of_which_one_reads_no_index(tmp_path):
    def function(*inputs):
        return flex(alibi)(*inputs) + flex(lambda score, *_: score.tanh())(*inputs)

    inputs = inputs_of(length=40)
    check(compiled(exported(function, inputs, tmp_path / "flex.mlir"))[0], function, inputs)


def test_with_a_block_mask_that_the_model_makes(tmp_path):
    import exporters

    function, path = flex(blocks=lambda: blocks_of(window)), tmp_path / "flex.mlirbc"
    exporters.with_turbine(as_module(function), inputs_of(), path)
    check(compiled(path)[0], function, inputs_of())


def test_casts_in_a_score_mod_round_and_the_score_does_not(tmp_path):
    import torch

    def score_mod(score, batch, head, query, key):
        steps = (key % 8 + 512).bfloat16() + (query + key % 8 + 4096).half() * 0.5
        return torch.where(query > key, score + steps, -1e9)

    function, inputs = flex(score_mod), inputs_of(length=40)
    check(compiled(exported(function, inputs, tmp_path / "flex.mlir"))[0], function, inputs)


@pytest.mark.parametrize("exporter", ["fx", "turbine"])
def test_with_a_block_mask_that_hides_nothing(tmp_path, exporter):
    from torch.nn.attention.flex_attention import noop_mask

    function = flex(blocks=lambda: blocks_of(noop_mask))
    check(
        compiled(exported(function, inputs_of(), tmp_path / "flex.mlir", exporter))[0], function, inputs_of()
    )


@pytest.mark.parametrize("kind", ["best blocks", "flagged blocks", "no blocks", "partial blocks"])
def test_tables_that_resemble_pytorchs_own_are_refused(tmp_path, kind):
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    def tables():
        flags = torch.eye(2)[None, None].int()
        if kind == "partial blocks":
            made = blocks_of(with_empty_rows)
            return made.kv_num_blocks, made.kv_indices
        if kind == "no blocks":
            return torch.zeros(1, 1, 1).int(), torch.zeros(1, 1, 1, 1).int()
        counts = flags.sum(-1) if kind == "flagged blocks" else torch.ones(1, 1, 2)
        return counts.int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    function = flex(
        blocks=lambda: BlockMask.from_kv_blocks(*tables(), mask_mod=window, seq_lengths=(LENGTH, LENGTH))
    )
    with pytest.raises(LayoutError, match="makes a block mask from tables"):
        compiled(exported(function, inputs_of(), tmp_path / "flex.mlir"))


def test_what_the_importer_leaves_out_is_refused(tmp_path):
    import torch

    slopes, blocks = torch.arange(4.0), diagonal_blocks()
    for function, cause in (
        (flex(lambda score, batch, head, query, key: score + slopes[head]), "its score_mod reads tensors"),
        (flex(blocks=lambda: diagonal_blocks(window)), "makes a block mask from tables"),
        # The first call has no block mask, which must not excuse the second.
        (lambda *inputs: flex()(*inputs) + flex(blocks=lambda: blocks)(*inputs), "has no mask_mod"),
    ):
        with pytest.raises(LayoutError, match=cause):
            compiled(exported(function, inputs_of(), tmp_path / "flex.mlir"))


@pytest.mark.parametrize(("exporter", "mask_mod", "place"), [("fx", None, 0), ("turbine", window, 128)])
def test_the_exporters_refuse_blocks_that_disagree_with_the_mask_mod(tmp_path, exporter, mask_mod, place):
    import exporters

    blocks = diagonal_blocks(mask_mod)
    module = as_module(flex(blocks=lambda: blocks))
    with pytest.raises(ValueError, match=f"disagree on whether query {place} sees"):
        exporters.EXPORTERS[exporter](module, inputs_of(), tmp_path / "flex.mlirbc")
    assert not list(tmp_path.iterdir())


def test_without_the_planner_it_warns(tmp_path):
    path = exported(flex(soft_cap), inputs_of(), tmp_path / "flex.mlir")
    try:
        diagnostics = compiled(path, configs="iree")[1].warnings
    except LayoutError as error:
        diagnostics = error.diagnostics
    assert any("leave out --configs=iree" in each.message for each in diagnostics)
