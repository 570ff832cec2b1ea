"""Pages, lengths and variants, combined, against PyTorch in float64.

It follows the variables of `test_attention_torch.py`. LAYOUT_TEST_SEEDS=N takes the grid's first N cases.
"""

import os
import sys

import pytest
from support.paths import SAMPLES
from support.targets import SIMULATED_TARGETS, target_for
from test_attention_torch import DEVICE, SAVE_TO, TARGET, check, torch  # noqa: F401

from layout_passes.pipelines import AttentionError, varlen_attn

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:attention uses the slower")]

# Between them these have every form, type, order and variant.
SEEDS = range(int(os.environ.get("LAYOUT_TEST_SEEDS", 0))) or (0, 3, 4, 6, 7, 9, 10, 14, 15, 22, 23, 24, 27)
PLACE = "cpu" if DEVICE == "sim" or SAVE_TO else "cuda"


@pytest.fixture
def cases(torch):  # noqa: F811
    import serving_cases

    return serving_cases


def compare(cases, case):
    batch, torch = cases.Batch(case, PLACE), sys.modules["torch"]  # noqa: F811
    if SAVE_TO:
        batch.plan(f"{DEVICE}:{TARGET}")
        pytest.skip("compiled and saved, to run with LAYOUT_TEST_LOAD")
    leaves = batch.leaves() if case.gradients else {}
    target = TARGET or target_for(case, SIMULATED_TARGETS)
    output, lse = batch.attend(f"sim:{target}" if DEVICE == "sim" else None)
    wanted, wanted_lse, wide = batch.expected()
    check(output, wanted)
    tolerance = 1e-5 if case.dtype == "float32" else 1e-3
    torch.testing.assert_close(lse.cpu().double(), wanted_lse.detach(), rtol=tolerance, atol=tolerance)
    if leaves:
        given = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        ours = torch.autograd.grad(output, list(leaves.values()), given)
        theirs = torch.autograd.grad(wanted, [wide[name] for name in leaves], given.cpu().double())
        # A row that sees one key has no gradient, so errors are measured against all gradients together.
        check(torch.cat([each.flatten() for each in ours]), torch.cat([x.flatten() for x in theirs]), slack=2)
        for got, exact in zip(ours, theirs, strict=True):
            if exact.norm() > 1e-6:
                check(got, exact, slack=4)


@pytest.mark.parametrize("seed", SEEDS)
def test_results_and_gradients_match_pytorch(cases, seed):
    compare(cases, cases.Serving.drawn(seed))


def test_latent_attention(cases):
    compare(cases, cases.Serving("paged", (1, 1), (70, 3), 1, 16, 576, 512, page=64))


def test_what_has_no_gradient_is_refused(cases):
    slopes, paged = (
        cases.Batch(cases.Serving(form, (2,), (5,), alibi="heads")) for form in ("packed", "paged")
    )
    slopes.inputs["alibi_slopes"].requires_grad_()
    paged.leaves()
    for batch, message in ((slopes, "alibi_slopes requires a gradient"), (paged, "are for inference")):
        with pytest.raises(AttentionError, match=message):
            batch.attend()


@pytest.mark.skipif(DEVICE != "sim", reason="it is the same on any device")
def test_the_sample_generates_what_transformers_does(torch, monkeypatch):  # noqa: F811
    from transformers import LlamaConfig, LlamaForCausalLM

    monkeypatch.syspath_prepend(SAMPLES)
    from generate import generate

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.3, **sizes))
    prompts = [list(range(3, 18)), [7], list(range(40, 60))]
    theirs = [
        model.generate(torch.tensor([each]), max_new_tokens=5)[0, len(each) :].tolist() for each in prompts
    ]
    assert generate(model, prompts, 5, model.config.eos_token_id) == theirs


@pytest.mark.skipif(DEVICE == "sim", reason="needs a GPU")
@pytest.mark.parametrize("queries", [(1, 1, 1), (70, 1, 4)])
class TestOnGpu:
    def batch(self, cases, queries):
        case = cases.Serving(
            "paged", queries, (300, 2000, 17), group=4, depth=128, columns=128, window=(-1, 0)
        )
        batch = cases.Batch(case, PLACE)
        if SAVE_TO:
            compare(cases, case)
        return batch

    def test_a_graph_follows_the_lengths_that_it_finds(self, cases, queries):
        batch, torch = self.batch(cases, queries), cases.torch  # noqa: F811
        lengths, graph = batch.inputs["seqused_k"], torch.cuda.CUDAGraph()
        right = lengths.clone()
        lengths.fill_(1)
        batch.attend()
        with torch.cuda.graph(graph):
            output, _ = batch.attend()
        lengths.copy_(right)
        graph.replay()
        check(output, batch.expected()[0])

    def test_a_cache_of_over_4_gib(self, cases, queries):
        batch, moved = self.batch(cases, queries), (5 << 30) // (16 * 2 * 128 * 2)
        for name in ("key", "value"):
            pool = batch.inputs[name]
            batch.inputs[name] = cases.torch.cat(
                [pool.new_full((moved, *pool.shape[1:]), float("nan")), pool]
            )
        batch.inputs["block_table"] += moved
        check(batch.attend()[0], batch.expected()[0])

    def test_wrong_tables_cause_no_fault(self, cases, queries):
        """Run under compute-sanitizer, with PYTORCH_NO_CUDA_MEMORY_CACHING=1, it shows more than that."""
        batch, wrong = self.batch(cases, queries), self.batch(cases, queries)
        for scale in (1 << 31, 3000, 80) * 3:
            for name in ("block_table", "seqused_k", "cu_seq_q"):
                wrong.inputs[name].random_(-scale, scale)
            wrong.attend()
        check(batch.attend()[0], batch.expected()[0])

    def test_one_split_gives_the_same_bits_alone(self, cases, queries):
        batch = self.batch(cases, (2, *queries[1:]))
        given, starts = batch.inputs, batch.inputs["cu_seq_q"]
        settings = {"window_size": (-1, 0), "enable_gqa": True, "num_splits": 1}

        def attend(tokens, starts, sequences, longest):
            tables = {name: given[name][sequences] for name in ("seqused_k", "block_table")}
            cache = given["key"], given["value"]
            return varlen_attn(
                given["query"][tokens], *cache, starts, None, longest, 2000, **tables, **settings
            )

        together = attend(slice(None), starts, slice(None), 4)
        assert attend(slice(2, 3), starts[1:3] - 2, slice(1, 2), 1).equal(together[2:3])
