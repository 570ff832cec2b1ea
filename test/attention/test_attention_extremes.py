"""Strides, offsets and grids at the edge of 32 bits, on the mock GPU, where unused memory is free."""

from dataclasses import replace

import numpy as np
import pytest
from attention_cases import CASES, TOLERANCES, assert_close
from mock_gpu import Foreign, to_host
from support.reference import attend

from layout_passes.dialect.hardware import HARDWARE
from layout_passes.pipelines import (
    ArraySpec,
    AttentionError,
    AttentionPlan,
    RunError,
    attention_support,
    plan_attention,
)
from layout_passes.pipelines import scaled_dot_product_attention as attention
from layout_passes.pipelines.attention import building, checks
from layout_passes.pipelines.attention.building import _with_program
from layout_passes.pipelines.attention.problem import describe
from layout_passes.pipelines.attention.settings import Settings
from layout_passes.pipelines.driver.stages import Stage
from layout_passes.pipelines.runtime.drivers import open_gpu
from layout_passes.pipelines.runtime.memory import ArrayLayout

# Other tests compile these too.
PLAIN, DECODE, TRAINED = CASES["plain"], CASES["decode"], CASES["causal-grouped"]


def spread_out(array):
    """Heads 4 GiB apart or more, and rows as far apart as a tile may reach."""
    _, heads, rows, columns = array.shape
    row = max(((1 << 30) - 2048) * 2 // max(array.itemsize, 2) // max(rows, heads) // 64 * 64, columns)
    head = (1 << 32) + 64 if rows > 1 else row // 2
    return Foreign(array, strides=((1 << 33) + head * heads, head, row, 1))


@pytest.mark.parametrize(("case", "target"), [(PLAIN, "gfx942"), (DECODE, "gfx950")], ids=str)
def test_offsets_beyond_32_bits_are_followed(driver, case, target):
    inputs = case.arrays()
    arrays = [spread_out(each) for each in inputs]
    plan = plan_attention(*inputs, **case.settings, device=f"hip:{target}")
    driver.simulate(plan, arrays)
    assert_close(to_host(plan.execute(*arrays)), attend(*inputs, **case.settings).output)


def forget_row_sums(compilation):
    compilation.plans_row_sums = False


def with_irees_row_sum(variant, stages):
    """As in the plans that releases before 0.5 saved. Its kernel takes any grid."""
    program, *others = _with_program(variant, stages)
    return [program, Stage("row sums", "start", forget_row_sums), *others]


@pytest.fixture(params=[False, True])
def is_old(request, monkeypatch, tmp_path):
    if request.param:
        monkeypatch.setenv("LAYOUT_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(building, "_with_program", with_irees_row_sum)
    return request.param


@pytest.mark.search
def test_so_are_they_in_the_backward_pass(driver, monkeypatch, is_old):
    monkeypatch.setitem(HARDWARE, "gfx950", replace(HARDWARE["gfx950"], most_grid_threads=157 * 64))
    inputs = TRAINED.arrays()
    wanted = attend(*inputs, **TRAINED.settings)
    output, lse = wanted.output, wanted.lse
    given = np.random.default_rng(1).standard_normal(output.shape).astype(inputs[0].dtype)
    arrays = [spread_out(each) for each in (*inputs, output.astype(given.dtype), given)]
    arrays.append(Foreign(lse.astype(np.float32), strides=(0, (1 << 32) + 1, 1)))
    plan = plan_attention(*inputs, **TRAINED.settings, device="hip:gfx950", backward=True)
    driver.simulate(plan, arrays)
    ours = plan.backward(*arrays[:3], output=arrays[3], grad_output=arrays[4], lse=arrays[5])
    assert driver.launches[0]["sizes"][0] == (157 if is_old else 20) < lse.size
    for got, exact in zip(ours, wanted.gradients(given), strict=True):
        assert_close(to_host(got), exact, 2 * TOLERANCES[TRAINED.dtype])


def test_a_very_long_query_fills_the_far_end_of_its_result(driver):
    query, key, value = (each[:1] for each in PLAIN.arrays())
    arrays = [Foreign(query[:, :, :1], shape=(1, 2, (1 << 27) - 3, 32)), Foreign(key), Foreign(value)]
    plan = plan_attention(*PLAIN.arrays(), device="hip:gfx942")
    driver.simulate(plan, arrays, chosen=lambda count: [count - 1])
    output = to_host(plan.execute(*arrays))
    assert_close(output[0, 1, -1], attend(query, key, value).output[0, 1, 0])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.search
def test_a_chiplet_gets_whole_heads(driver, is_causal):
    """gfx942 deals its workgroups to eight chiplets in turn. Only those of the fourth are run."""
    inputs = [np.ones((4, 4, length, 32), np.float16) for length in (520, 8, 8)]
    inputs[2] *= 2 + is_causal  # Not what an earlier result has left in memory.
    arrays, plan = (
        list(map(Foreign, inputs)),
        plan_attention(*inputs, is_causal=is_causal, device="hip:gfx942"),
    )
    driver.simulate(plan, arrays, chosen=lambda count: np.arange(3, count, 8))
    rows_written = (to_host(plan.execute(*arrays)) == 2 + is_causal).all(axis=-1).sum(axis=-1)
    assert sorted(rows_written.flat) == [0] * 14 + [520] * 2


def test_the_row_sum_of_2_to_the_26_rows_stays_within_hips_grid(driver, is_old):
    inputs = TRAINED.arrays()
    plan = plan_attention(*inputs, **TRAINED.settings, device="hip:gfx950", backward=True)
    driver.pretend("gfx950")
    long = Foreign(inputs[0][:, :, :1], shape=(1, 4, 1 << 24, 64))
    lse = Foreign(np.zeros((1, 1, 1 << 24), np.float32), shape=(1, 4, 1 << 24))
    plan.backward(long, *map(Foreign, inputs[1:]), output=long, grad_output=long, lse=lse)
    threads = (1 << 32) - 64 if is_old else 1 << 29  # A planned row sum has 8 threads for each row.
    assert driver.launches[0]["sizes"][0] * driver.launches[0]["sizes"][3] == threads
    assert len(driver.launches) == 3


@pytest.mark.parametrize(("kind", "batch"), [("hip", 1 << 25), ("cuda", (1 << 30) - 1)])
def test_a_grid_that_is_too_large_is_refused(driver, kind, batch):
    one = np.zeros((1, 1, 1, 32), np.float16)
    query, key = (Foreign(one, (kind, 0), shape=(batch, 2, length, 32)) for length in (600, 2))
    with pytest.raises(RunError, match=r"would take more than \d+ workgroups; split the batch"):
        attention(query, key, key)
    assert not driver.launches and not driver.allocated


def test_the_mock_refuses_2_to_the_32_threads_as_hip_does(driver):
    def launch(workgroups):
        open_gpu("hip", 0).launcher(b"kernel", (workgroups, 1, 1, 64, 1, 1, 0), 0, [])(0, [])

    launch((1 << 26) - 1)
    with pytest.raises(RunError, match=r"hipModuleLaunchKernel failed: .* \(error 9\)"):
        launch(1 << 26)


def test_a_direct_launch_makes_the_checks_of_the_host_program(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "_LARGEST_TILE", dict.fromkeys(checks._LARGEST_TILE, 0))
    query, key, value = PLAIN.arrays()
    plan_attention(query, key, value, device="hip:gfx942").save(tmp_path / "plan")
    far = Foreign(key, strides=(64, 32, 1 << 28, 1))
    with pytest.raises(RunError, match="the rows of one tile would lie more than 2 GiB apart"):
        AttentionPlan.load(tmp_path / "plan").execute(Foreign(query), far, Foreign(value))
    assert not driver.launches


def test_a_negative_stride_is_refused_on_a_gpu(driver):
    query, key, value = PLAIN.arrays()
    backwards = Foreign(key, strides=(2 * 70 * 32, 70 * 32, -32, 1))
    with pytest.raises(AttentionError, match=r"key has the strides .* no negative one: pass a contiguous"):
        attention(Foreign(query), backwards, Foreign(value))


@pytest.mark.parametrize(
    ("rows", "shape", "strides", "message"),
    [
        (1, (1, 1, 1024, 8), (0, 0, (1 << 21) - 8, 1), "further than 32 bits reach"),
        (9, (1, 1, 16, 1024), (0, 0, 1, (1 << 21) - 8), "further than 32 bits reach"),
        (9, (1, 1, 2, 8), (0, 0, 1 << 32, 1), "further than 32 bits reach"),
        (9, (2, 1, 2, 8), ((1 << 48) + 8, 0, 8, 1), r"none may be above 2\^48"),
    ],
    ids=["a tall tile", "a wide head", "two rows", "a far batch"],
)
def test_strides_that_a_kernel_cannot_follow_are_refused(rows, shape, strides, message):
    key = ArrayLayout(shape, strides, "float16")
    query = ArrayLayout.dense((1, 1, rows, shape[-1]), "float16")
    with pytest.raises(AttentionError, match=message):
        describe("forward", {"query": query, "key": key, "value": key}, Settings())


@pytest.mark.parametrize("length", [1 << 30, (1 << 31) - 1, 1 << 32])
def test_lengths_from_2_to_the_30_are_refused(length):
    short, long = ArraySpec((4, 8), "float16"), ArraySpec((length, 8), "float16")
    for arrays in [(long, short, short), (short, long, long)]:
        assert "no size may be above 1073741823" in attention_support(*arrays, device="sim").reason
