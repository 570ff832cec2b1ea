"""`varlen_attn` on NumPy arrays and on a mock GPU. `test_serving.py` has its grid against PyTorch."""

from itertools import accumulate

import numpy as np
import pytest
from attention_cases import assert_close
from mock_gpu import Foreign, to_host
from support.reference import attend

from layout_passes.pipelines import (
    ArraySpec,
    AttentionError,
    AttentionPlan,
    AuxRequest,
    VarlenPlan,
    plan_varlen,
    scaled_dot_product_attention,
    varlen_attn,
    varlen_support,
)
from layout_passes.pipelines.attention import caller, engines
from layout_passes.simulator.counting import profile
from layout_passes.simulator.counting.counts import count_launch
from layout_passes.simulator.simulation import SimulatedDevice

PAGE, HEADS, GROUP, DEPTH = 16, 2, 2, 32


def batch(queries, keys, seed=0):
    """The arguments of a causal call on a paged cache, by name."""
    rng, width = np.random.default_rng(seed), -(-max(keys) // PAGE)

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float16)

    return {
        "query": normal(sum(queries), HEADS * GROUP, DEPTH),
        **{name: normal(len(keys) * width, PAGE, HEADS, DEPTH) for name in ("key", "value")},
        "cu_seq_q": np.int32([0, *accumulate(queries)]),
        "cu_seq_k": None,
        "max_q": max(queries),
        "max_k": max(keys),
        "seqused_k": np.int32(keys),
        "block_table": rng.permutation(len(keys) * width).reshape(len(keys), width).astype(np.int32),
        "window_size": (-1, 0),
        "enable_gqa": True,
    }


def expected(given):
    outputs = []
    for rows, pages, keys in zip(
        np.split(given["query"], given["cu_seq_q"][1:-1]),
        given["block_table"],
        given["seqused_k"],
        strict=True,
    ):
        key, value = (given[name][pages].reshape(-1, HEADS, DEPTH)[:keys] for name in ("key", "value"))
        mask = np.tri(len(rows), keys, keys - len(rows), dtype=bool)
        outputs.append(attend(*(x.swapaxes(0, 1) for x in (rows, key, value)), mask, enable_gqa=True).output)
    return np.concatenate(outputs, 1).swapaxes(0, 1)


def test_a_stream_of_batches_compiles_nothing_new(monkeypatch):
    plan_varlen(**batch([2], [5]) | {"max_q": None})
    monkeypatch.setattr(engines, "build", None)
    stream = [([1], [1]), ([1, 0, 1], [700, 3, 0]), ([150, 1, 4], [150, 2500, 9]), ([3] * 9, [20] * 9)]
    for given in (batch(*lengths) for lengths in stream):
        assert_close(varlen_attn(**given), expected(given))


def test_with_one_split_a_sequence_has_the_same_bits_in_any_batch():
    together = batch([1, 40, 1], [333, 40, 3000])
    first = {"query": together["query"][:1], "cu_seq_q": np.int32([0, 1]), "max_q": 1, "max_k": 333}
    alone = together | first | {name: together[name][:1] for name in ("seqused_k", "block_table")}
    assert varlen_attn(**alone, num_splits=1).tobytes() == varlen_attn(**together, num_splits=1)[0].tobytes()


@pytest.mark.parametrize(("queries", "rows"), [([1] * 4, 16), ([130, 1, 0, 5], 256)])
def test_the_work_is_that_of_the_sequences_rounded_up_to_tiles(monkeypatch, queries, rows):
    """On gfx942 no tile has more than so many `rows`, or 128 keys."""
    keys, flops, submit = [100, 2048, 900, 1], [], SimulatedDevice.submit

    def counted(device, launch):
        flops.append(count_launch(device._program, launch).mma_flops)
        submit(device, launch)

    monkeypatch.setattr(SimulatedDevice, "submit", counted)
    monkeypatch.setattr(profile, "_MOST_GROUPS_WITH_DATA", 1 << 20)
    varlen_attn(**batch(queries, keys), engine="mma")
    tiles = sum(-(-q * GROUP // rows) * -(-k // 128) for q, k in zip(queries, keys, strict=True))
    assert 0 < sum(flops) <= 1.15 * tiles * rows * 128 * HEADS * 4 * DEPTH


def test_tokens_that_are_in_no_sequence_get_zeros():
    given = batch([1, 1, 1], [40, 50, 60]) | {"cu_seq_q": np.int32([1, 2, 2, 2])}
    output, lse = varlen_attn(**given, return_aux=AuxRequest(lse=True))
    assert output[1].all() and not output[::2].any() and (lse[:, ::2] == -np.inf).all()


@pytest.mark.parametrize("queries", [[1, 1, 1], [20, 1, 3]])
def test_wrong_pages_and_lengths_touch_nothing_outside_the_arrays(monkeypatch, queries):
    """The simulator faults on any such access."""
    monkeypatch.setattr(caller, "check_entries", lambda *_: None)
    given = batch(queries, [40, 50, 60])
    right = expected(given)
    given["block_table"][1, :3], given["seqused_k"][2] = [1 << 30, -1, len(given["key"])], (1 << 31) - 1
    given["cu_seq_q"][[0, -1]] = -7, 1 << 30
    assert_close(varlen_attn(**given)[: queries[0]], right[: queries[0]])


def test_a_cache_of_over_4_gib_is_read_on_the_gpu_and_so_are_its_tables(driver):
    given = batch([1, 1], [20, 32])
    arrays = {name: Foreign(each) for name, each in given.items() if isinstance(each, np.ndarray)}
    strides = (1 << 30, HEADS * DEPTH, DEPTH, 1)
    arrays |= {name: Foreign(given[name], strides=strides) for name in ("key", "value")}
    driver.simulate(plan_varlen(**given, device="hip:gfx942"), list(arrays.values()))
    assert_close(to_host(varlen_attn(**given | arrays)), expected(given))
    assert driver.copies.value == 0


def test_a_plan_is_saved_and_takes_steps_and_chunks(tmp_path):
    cache, integers = ArraySpec((None, PAGE, HEADS, DEPTH), "float16"), ArraySpec((None,), "int32")
    query, table = ArraySpec((None, HEADS * GROUP, DEPTH), "float16"), ArraySpec((None, None), "int32")
    settings = {"window_size": (-1, 0), "enable_gqa": True}
    plan = plan_varlen(
        query, cache, cache, integers, None, seqused_k=integers, block_table=table, **settings, device="sim"
    )
    plan.save(tmp_path / "plan")
    for given in (batch([1, 1], [90, 7]), batch([9, 2], [9, 70])):
        arguments = {name: each for name, each in given.items() if name not in settings}
        assert_close(VarlenPlan.load(tmp_path / "plan").execute(**arguments), expected(given))
    with pytest.raises(AttentionError, match=r"read it with VarlenPlan\.load"):
        AttentionPlan.load(tmp_path / "plan")


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_80", "sm_90a"])
def test_latent_attention_decodes_on_the_matrix_cores(target):
    query, cache = np.zeros((1, 16, 576), np.float16), np.zeros((1, 64, 1, 576), np.float16)
    tables = {"seqused_k": np.int32([9]), "block_table": np.int32([[0]]), "enable_gqa": True}
    answer = varlen_support(
        query, cache, cache[..., :512], np.int32([0, 1]), None, 1, 9, **tables, device=f"sim:{target}"
    )
    assert answer.engine == "mma"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": np.int32([[0, 1], [9, 3]])}, r"block_table\[1, 0\] is 9, but must be from 0 to 3"),
        ({"seqused_k": np.int32([20, 33])}, r"seqused_k\[1\] is 33, but must be from 0 to 32"),
        ({"seqused_k": np.int32([-1, 3])}, r"seqused_k\[0\] is -1"),
        ({"cu_seq_q": np.int32([0, 4, 3])}, r"cu_seq_q\[2\] is 3, below the 4 before it"),
        ({"cu_seq_q": np.int32([0, 2, 6])}, r"cu_seq_q\[2\] is 6, but must be from 0 to 5"),
        ({"max_q": 2}, "gives sequence 1 is 3, but must be from 0 to 2, which is max_q"),
        ({"max_k": 19}, "keys of sequence 0 is 20, but must be from 0 to 19, which is max_k"),
        ({"max_k": np.zeros(1)}, "max_k is a ndarray, but must be an int"),
        ({"seqused_k": None}, "block_table is given without seqused_k"),
        ({"block_table": None}, "cu_seq_k is None, and there is no block_table"),
        ({"seqused_k": np.int32([1, 2, 3])}, r"must be \(N,\) for N sequences, and cu_seq_q has N = 2"),
        ({"seqused_k": np.float32([1, 2])}, "must be int32 or int64"),
        ({"enable_gqa": False}, "pass enable_gqa=True"),
        ({"window_size": 5}, "must be two ints"),
        ({"softcap": -1}, "softcap is -1"),
        ({"sinks": np.float32([1])}, r"must have a number for each query head, as in \(4,\)"),
        ({"k_scale": np.float32([1, 2, 3])}, "one for each key head"),
        ({"return_aux": True}, "must be an AuxRequest"),
    ],
)
def test_a_wrong_argument_is_named_by_the_call_and_by_the_query(change, message):
    given = batch([2, 3], [20, 5]) | change
    with pytest.raises(AttentionError, match=message) as raised:
        varlen_attn(**given)
    assert varlen_support(**given).reason == str(raised.value)


def test_a_cache_has_no_gradients():
    assert "for inference" in varlen_support(**batch([2], [5]), backward=True).reason


def test_a_causal_window_of_the_dense_call_starts_at_the_first_key():
    query, key, value = np.random.default_rng(0).standard_normal((3, 1, 2, 50, DEPTH)).astype(np.float16)
    band = np.tri(20, 50, dtype=bool) & ~np.tri(20, 50, -5, dtype=bool)
    output = scaled_dot_product_attention(query[..., :20, :], key, value, is_causal=True, window_size=(4, 9))
    assert_close(output, attend(query[..., :20, :], key, value, band).output)


@pytest.mark.parametrize("added", [-1e9, np.finfo(np.float32).min])
def test_a_split_decode_whose_keys_all_have_a_huge_number_added_gives_the_mean(added):
    query, key, value = (
        np.random.default_rng(0).standard_normal((1, 2, rows, 32)).astype(np.float16)
        for rows in (1, 1025, 1025)
    )
    output = scaled_dot_product_attention(
        query, key, value, np.full((1, 1025), added, np.float32), device="sim"
    )
    assert_close(output, value.astype(np.float64).mean(2, keepdims=True))


def test_a_log_sum_exp_that_no_kernel_would_compute_is_refused():
    given = batch([3], [20]) | {"return_aux": AuxRequest(lse=True)}
    no_pages = {"block_table": np.zeros((1, 0), np.int32), "seqused_k": np.int32([0])}
    with pytest.raises(AttentionError, match="cannot take in the sinks"):
        varlen_attn(**given | no_pages, sinks=np.ones(HEADS * GROUP, np.float32))
    with pytest.raises(AttentionError, match="value has no columns"):
        varlen_attn(**given | {"value": given["value"][..., :0]})
