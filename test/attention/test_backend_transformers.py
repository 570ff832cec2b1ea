"""Unchanged models of transformers with `attn_implementation="layout"`, against their eager attention."""

import copy

import pytest
from backend_cases import ON, PLACE, normal, pytestmark
from test_attention_torch import torch

from layout_passes.pipelines import AttentionError, FallbackWarning, register_transformers

__all__ = ["pytestmark", "torch"]

_DECODER = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "head_dim": 16,
}
_DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
_WHISPER = {"vocab_size": 64, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 16, "init_std": 0.3}
_WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 32}
_VIT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0}),
    "gpt_oss": (
        "GptOssForCausalLM",
        _DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    ),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
    "vit": (
        "ViTForImageClassification",
        _VIT | {"image_size": 16, "patch_size": 4, "initializer_range": 0.3},
    ),
}


def pair(torch, name, settings=None):
    """The same weights with eager attention and with ours."""
    import transformers

    register_transformers(ON)
    kind, settings = (
        (getattr(transformers, name), settings)
        if settings
        else (getattr(transformers, MODELS[name][0]), MODELS[name][1])
    )
    models = []
    for implementation in ("eager", "layout"):
        torch.manual_seed(0)
        config = kind.config_class(**copy.deepcopy(settings), attn_implementation=implementation)
        models.append(kind(config).to(PLACE).eval())
    return models


def batch(torch, length=16):
    """Three rows of tokens: whole, padded on the left, and padded on the right."""
    tokens = torch.randint(1, 64, (3, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[1, :6], mask[2, -4:] = 0, 0
    return {"input_ids": tokens.to(PLACE), "attention_mask": mask.to(PLACE)}


def inputs_of(torch, name, is_padded):
    tokens, mask = batch(torch).values()
    decoder = {
        "decoder_input_ids": tokens[:, 8:],
        "decoder_attention_mask": mask[:, 8:] if is_padded else None,
    }
    text = {"input_ids": tokens, "attention_mask": mask if is_padded else None}
    if name == "vit":
        return {"pixel_values": normal(3, 3, 16, 16, dtype="float32")}, ...
    if name == "whisper":
        return {"input_features": normal(3, 8, 32, dtype="float32"), **decoder}, mask[:, 8:].bool()
    return (text | decoder, mask[:, 8:].bool()) if name == "t5" else (text, mask.bool())


@pytest.mark.filterwarnings("error::layout_passes.pipelines.errors.FallbackWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_its_eager_attention(torch, name):
    eager, ours = pair(torch, name)
    for is_padded in (False, True):
        inputs, real = inputs_of(torch, name, is_padded)
        with torch.no_grad():
            torch.testing.assert_close(
                ours(**inputs).logits[real], eager(**inputs).logits[real], atol=2e-4, rtol=2e-4
            )


@pytest.mark.parametrize(
    ("name", "cache"), [("llama", "dynamic"), ("llama", "static"), ("gpt_oss", "dynamic")]
)
def test_generating_gives_the_same_scores(torch, name, cache):
    inputs = {key: each[:2] for key, each in batch(torch).items()}
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "cache_implementation": cache}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    wanted, got = (model.generate(**inputs, **settings) for model in pair(torch, name))
    torch.testing.assert_close(got.logits, wanted.logits, atol=2e-4, rtol=2e-4)


@pytest.mark.skipif(PLACE != "cpu", reason="it downloads a model")
def test_a_real_model_generates_the_same_tokens(torch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    register_transformers(ON)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenise = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = tokenise(
        ["The capital of France is", "One, two, three, four,"], return_tensors="pt", padding=True
    )
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="layout", dtype=torch.float32)
    got = model.generate(**prompts, max_new_tokens=5, do_sample=False)
    model.set_attn_implementation("eager")
    assert got.equal(model.generate(**prompts, max_new_tokens=5, do_sample=False))
    assert "Paris" in tokenise.decode(got[0])


def test_twenty_steps_of_fine_tuning_follow_pytorchs_loss(torch):
    tokens, losses = batch(torch)["input_ids"], []
    for model in pair(torch, "llama"):
        optimiser = torch.optim.AdamW(model.train().parameters(), lr=3e-3)
        for _ in range(20):
            losses.append(model(tokens, labels=tokens).loss)
            losses[-1].backward(), optimiser.step(), optimiser.zero_grad()
    torch.testing.assert_close(losses[20:], losses[:20], atol=1e-3, rtol=1e-3)
    assert losses[-1] < losses[0] / 2


def test_a_model_compiles_into_one_graph_without_a_square_mask(torch):
    from torch._dynamo.testing import EagerAndRecordGraphs

    (eager, ours), inputs, backend = pair(torch, "llama"), batch(torch, 24), EagerAndRecordGraphs()
    with torch.no_grad():
        got, real = (
            torch.compile(ours, fullgraph=True, backend=backend)(**inputs),
            inputs["attention_mask"].bool(),
        )
        torch.testing.assert_close(got.logits[real], eager(**inputs).logits[real], atol=2e-4, rtol=2e-4)
    values = (node.meta.get("example_value") for node in backend.graphs[0].graph.nodes)
    shapes = {each.shape[-2:] for each in values if torch.is_tensor(each)}
    assert (24, 16) in shapes and (24, 24) not in shapes


def test_another_mask_is_built_and_that_is_said(torch):
    (eager, ours), tokens = pair(torch, "llama"), batch(torch)["input_ids"]
    inputs = {
        "input_ids": tokens,
        "position_ids": torch.arange(16, device=PLACE)[None] % 10,
        "use_cache": False,
    }
    with torch.no_grad(), pytest.warns(FallbackWarning, match="built in memory"):
        torch.testing.assert_close(ours(**inputs).logits, eager(**inputs).logits, atol=2e-4, rtol=2e-4)


def test_a_model_with_an_attention_of_its_own_is_refused(torch):
    settings = {"vocab_size": 64, "d_model": 32, "ffn_dim": 32, "num_layers": 1, "attention_heads": 2}
    _, ours = pair(torch, "XGLMForCausalLM", settings)
    with pytest.raises((AttentionError, AttributeError), match="computes with its attention mask"):
        ours(batch(torch)["input_ids"])
    # A mask of one row is built, and this model would add its booleans to the scores.
    with pytest.raises((AttentionError, AttributeError), match="computes with its attention mask"):
        ours.generate(batch(torch)["input_ids"][:, :1], max_new_tokens=2, cache_implementation="static")
