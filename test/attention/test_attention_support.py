"""The support query, and the messages that it shares with the call."""

import subprocess
import sys

import numpy as np
import pytest
from attention_cases import CASES
from support.targets import AMD_TARGETS

from layout_passes.pipelines import ArraySpec, AttentionError, CompileOptions, attention_support
from layout_passes.pipelines import scaled_dot_product_attention as attention


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


Q, K = zeros(2, 4, 5, 16), zeros(2, 4, 7, 16)

REFUSALS = [
    ((Q, K[..., :8], K), {}, r"query \(2, 4, 5, 16\) and key \(2, 4, 7, 8\) differ in head size"),
    ((Q, K, K[:, :, :6]), {}, "key .* and value .* differ in length"),
    ((Q[0, 0, 0], K, K), {}, r"query has shape \(16,\), but needs a length and a head size"),
    ((Q[..., :0], K[..., :0], K), {}, "head size must be at least 1"),
    ((zeros(3, 4, 5, 16), K, K), {}, r"query \(3, 4, 5, 16\), .* do not broadcast$"),
    (
        (Q, K[:, :2], K[:, :2]),
        {},
        "do not broadcast; for fewer key heads than query heads, pass enable_gqa=True",
    ),
    ((Q, K[:, :3], K[:, :3]), {"enable_gqa": True}, "query has 4 heads, key 3 and value 3"),
    ((Q, K[0, 0], K[0, 0]), {"enable_gqa": True}, "needs a dimension of heads, and key has none"),
    ((Q, K.astype("f4"), K), {}, "query is float16 but key is float32"),
    ([x.astype("f8") for x in (Q, K, K)], {}, "are float64: convert them to float16, bfloat16 or float32"),
    ([x.astype("i1") for x in (Q, K, K)], {}, "are int8: convert them"),
    ((Q, K, K, zeros(5, 7, dtype="i8")), {}, "attn_mask is int64, but must be bool or float32 or float16"),
    (
        (Q, K, K, zeros(7, 5)),
        {},
        r"attn_mask \(7, 5\) does not broadcast to the scores' shape \(2, 4, 5, 7\)",
    ),
    ((Q, K, K, zeros(1, 2, 4, 5, 7)), {}, "does not broadcast to the scores' shape"),
    ((Q, K, K, zeros(5, 7)), {"is_causal": True}, "attn_mask and is_causal=True are both given"),
    ((Q, K.tolist(), K), {}, "key is a list, but must be a NumPy array or support DLPack"),
    ((Q, K, K), {"dropout_p": 0.1}, "dropout takes its seeds from PyTorch's generator"),
    ((Q, K, K), {"scale": float("nan")}, "scale is nan, but must be a finite number"),
    ((Q, K, K), {"scale": "big"}, "scale is 'big'"),
    ((Q, K, K), {"device": "tpu"}, "device is 'tpu', but must be hip, cuda or sim"),
    ((Q, K, K), {"device": "sim:gfx1030"}, "unknown target 'gfx1030': the architectures are gfx908"),
    ((Q, K, K), {"device": "hip:sm_80"}, "hip cannot run sm_80: use 'cuda:sm_80'"),
    ((Q, K, K), {"engine": "fast"}, "engine is 'fast', but must be one of mma, tile"),
    ((Q, K, K), {"options": CompileOptions(target="gfx942")}, "options.target does not apply"),
    ((Q, K, K), {"options": {"kernel": "tile"}}, "options is a dict, but must be a CompileOptions"),
    ((Q, K, K), {"options": CompileOptions(configs="iree")}, "need the planner"),
    (
        (Q, K, K),
        {"options": CompileOptions(intrinsic="WMMAR3_F32_16x16x16_F16")},
        "not among the intrinsics for f16 operands on gfx942: MFMA_F32_16x16x16_F16",
    ),
    (
        (Q, K, K),
        {"engine": "tile", "options": CompileOptions(intrinsic="MFMA_F32_16x16x16_F16")},
        "options.intrinsic needs the mma engine, but engine is 'tile'",
    ),
    ([zeros(4, 2048)] * 3, {}, "no engine can compute this attention on gfx942: .*head size is 2048"),
    (
        [zeros(4, 8, dtype="f4")] * 3,
        {"device": "sim:gfx1100", "engine": "mma"},
        "no matrix instruction for f32",
    ),
]


@pytest.mark.parametrize(("arrays", "settings", "message"), REFUSALS, ids=[each[2][:30] for each in REFUSALS])
def test_the_call_raises_what_the_query_answers(arrays, settings, message):
    with pytest.raises(AttentionError, match=message) as raised:
        attention(*arrays, **settings)
    answer = attention_support(*arrays, **settings)
    assert (bool(answer), answer.engine, answer.reason) == (False, None, str(raised.value))


@pytest.mark.parametrize(
    "device", [*(f"hip:{target}" for target in AMD_TARGETS), "cuda:sm_80", "cuda:sm_90a"]
)
@pytest.mark.parametrize("backward", [False, True])
def test_the_grid_is_supported(device, backward):
    for case in CASES.values():
        answer = attention_support(*case.arrays(), **case.settings, device=device, backward=backward)
        assert answer and bool(answer.reason) == (answer.engine == "tile")


def test_forward_and_backward_are_answered_separately():
    wide = [ArraySpec((None, 8, None, 1024), "bfloat16")] * 3
    assert attention_support(*wide, device="hip:mi300x", engine="mma")
    answer = attention_support(*wide, device="hip:mi300x", engine="mma", backward=True)
    assert not answer and "no tiling for the matrix cores fits" in answer.reason


def test_the_widest_head_on_the_matrix_cores_depends_on_the_gpu():
    wide = [ArraySpec((None, 8, None, 1024), "float16")] * 3
    assert [attention_support(*wide, device=f"hip:{gpu}").engine for gpu in ("gfx942", "gfx1100")] == [
        "mma",
        "tile",
    ]


def test_engines_are_chosen_in_order_unless_forced(monkeypatch):
    assert attention_support(Q, K, K).engine == "mma"
    assert attention_support(Q[:, :, :1], K, K).engine == "tile"
    assert attention_support(Q[:, :, :1], K, K, engine="mma").engine == "mma"
    forced = CompileOptions(intrinsic="MFMA_F32_32x32x8_F16")
    assert attention_support(Q[:, :, :1], K, K, options=forced).engine == "mma"
    monkeypatch.setenv("LAYOUT_KERNEL", "tile")
    assert attention_support(Q, K, K).engine == "tile"


def test_specs_need_a_device_and_fixed_heads():
    assert "pass one" in attention_support(*[ArraySpec((4, 8), "float16")] * 3).reason
    for shape in [(1, None, 4, 8), (4, None), (-1, 8)]:
        answer = attention_support(*[ArraySpec(shape, "float16")] * 3, device="sim")
        assert "only batch sizes and lengths may be None" in answer.reason


def test_a_spec_takes_numpy_integers():
    assert attention_support(*[ArraySpec(tuple(np.array([2, 4, 8])), np.float16)] * 3, device="sim")


def test_strides_beyond_the_kernels_reach_are_refused():
    far = np.lib.stride_tricks.as_strided(K, (1 << 10, 1 << 22), (1 << 23, 2))
    assert "further than 32 bits reach" in attention_support(far, far, far).reason


def test_the_query_loads_no_compiler():
    script = """if True:
        import sys
        from layout_passes.pipelines import ArraySpec, attention_support
        assert attention_support(*[ArraySpec((9, 64), "float16")] * 3, device="sim", backward=True)
        assert not [name for name in sys.modules if name.startswith(("iree", "torch"))]
    """
    subprocess.run([sys.executable, "-c", script], check=True)
