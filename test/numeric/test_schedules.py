"""Pipelined and staggered loops, from no step to many.

The planner takes a dynamic length to be long, so these small runs are of the kernels that large ones get.
"""

import json
from dataclasses import replace

import numpy as np
import pytest
from devices import DEVICE, check_each, chosen_or, judge, obtain
from support.arrays import DTYPES, assert_close
from support.attention import Attention
from support.contractions import Matmul

from layout_passes.pipelines import RunError, Runnable, compile_string

LONG = Attention(40, 700, 128, heads=1, dynamic="ms", spread=4.0)
BF16 = replace(LONG, element="bf16")
KEYS = (1, 64, 65, 150, 256, 330, 700)


@chosen_or("gfx942", "sm_90a")
def test_any_number_of_steps(target):
    check_each([replace(LONG, keys=keys) for keys in KEYS], target)


@chosen_or("gfx950")
def test_workgroups_whose_loops_differ_in_length(target):
    """The first rows have no key at all, and the first workgroup no step."""
    causal = replace(BF16, queries=600, mask="causal", causal_offset=-270)
    check_each([replace(causal, keys=keys) for keys in (70, 400)], target)


@chosen_or("gfx950", "sm_80", "sm_90a")
@pytest.mark.search
def test_a_mask_from_memory(target):
    masked = replace(LONG, head_size=64, mask="boolean", empty_rows=True)
    check_each([replace(masked, keys=keys) for keys in KEYS], target)


@chosen_or("gfx942")
@pytest.mark.parametrize(("op", "function"), [("tanh", np.tanh), ("exp", np.exp)])
def test_a_score_region_leaves_no_call_in_the_loop(target, op, function):
    """The simulator refuses one. Long heads leave so little vector work that packed instructions are off."""
    problem = replace(BF16, keys=100, head_size=256, spread=1.0)
    inputs = problem.inputs()
    (result,) = obtain(problem.mlir(region=f"%x = math.{op} %score : f32"), target).run(inputs, DEVICE)
    assert_close(result, problem.reference(inputs, function), 0.02)


@pytest.mark.parametrize("target", ["gfx942"])
def test_two_barriers_in_a_row_stay_two(target, tmp_path):
    """Staggered but not pipelined, a tile is read right after it is written."""
    problem, path = Attention(128, 190, 64, heads=1), tmp_path / "plan.json"
    compile_string(problem.mlir(), target=target, intrinsic="MFMA_F32_16x16x16_F16", emit_plan=path)
    plans = json.loads(path.read_text())
    plan = plans["kernels"][0]["plan"]
    plan["tiles"].update(rows=128, stream=32)
    plan.update(row_subgroups=8, column_subgroups=1, buffers=2, pipelined=False, ping_pong=True)
    path.write_text(json.dumps(plans))
    inputs = problem.inputs()
    (result,) = Runnable.from_string(problem.mlir(), target=target, plan=path).run(inputs, "sim")
    assert judge(problem, inputs, result).ok


@chosen_or("gfx1100")
def test_a_matmul(target):
    check_each([Matmul(70, 90, k, dynamic="k") for k in KEYS], target, kernel="mma")


@chosen_or("gfx942")
@pytest.mark.parametrize(("mask", "chiplets"), [(None, 8), (None, 6), ("causal", 8), ("causal", 6)])
@pytest.mark.search
def test_grids_that_are_no_multiple_of_the_chiplets(target, mask, chiplets):
    """An MI300A has six."""
    problem = Attention(300, 20, 16, heads=None, mask=mask, dynamic="bm")
    batches = (1, 3, 4, 7, 12, 16)
    check_each([replace(problem, batch=batch) for batch in batches], f"{target},chiplets={chiplets}")


@chosen_or("gfx942")
def test_scores_that_keep_rising_or_falling(target):
    """A row's limit must follow its maximum, whether that moves in few steps, in all or in none."""
    query, key, value = BF16.inputs()
    key[..., 0] = np.arange(BF16.keys) // 4 * 4
    query[..., 0] = np.resize([0.02, 0.3, -0.3, 0], BF16.queries)
    # These rows' scores are too large for f32 to hold what the other columns would add.
    query[0, 0, 32:], query[0, 0, 32:, 0] = 0, [1e7, -1e7] * 4
    (result,) = obtain(BF16.mlir(), target).run([query, key, value], DEVICE)
    assert judge(BF16, [query, key, value], result).ok


@chosen_or("gfx942")
def test_a_nan_survives_cheap_rounding(target):
    """With all its bits set, it would round to zero."""
    query, key, value = BF16.inputs()
    query[0, 0, 7, 0] = np.array(0x7FFF, np.uint16).view(DTYPES["bf16"])
    (result,) = obtain(BF16.mlir(), target).run([query, key, value], DEVICE)
    assert (np.isnan(result.astype(np.float32)).all(axis=-1)[0, 0] == (np.arange(BF16.queries) == 7)).all()


@chosen_or("gfx942")
def test_cheap_rounding_has_no_bias(target):
    """Cutting the weights off would leave the mean of these ones 0.3% short."""
    problem = replace(BF16, online=True, spread=1.0, dynamic="s")
    query, key, value = problem.inputs()
    weighted, _, total = obtain(problem.mlir(), target).run([query, key, np.ones_like(value)], DEVICE)
    assert abs((weighted[..., 0] / total).mean() - 1) < 1e-4


@chosen_or("gfx950")
def test_nan_just_past_the_last_value(target):
    """A weight of zero would not hide it."""
    whole = "tensor<1x1x400x128xf16>"
    sliced = f"""%value = tensor.extract_slice %all[0, 0, 0, 0] [1, 1, %size_s, 128] [1, 1, 1, 1]
      : {whole} to tensor<1x1x?x128xf16>"""
    runnable = obtain(LONG.mlir(arguments={"%all": whole}, before=sliced), target)
    for problem in (replace(LONG, keys=keys) for keys in (1, 128, 333)):
        query, key, value = inputs = problem.inputs()
        padded = np.full((1, 1, 400, 128), np.nan, np.float16)
        padded[:, :, : problem.keys] = value
        assert judge(problem, inputs, runnable.run([query, key, padded], DEVICE)[0]).ok


@pytest.mark.skipif(DEVICE != "sim", reason="no GPU has room for the keys")
@chosen_or("gfx942")
def test_a_loop_too_long_to_count_in_32_bits_is_refused(target):
    runnable = obtain(replace(LONG, dynamic="s").mlir(), target)
    with pytest.raises(RunError, match=r"more than \d+ steps; split the sum"):
        runnable.count(dynamic_sizes=1 << 38)
