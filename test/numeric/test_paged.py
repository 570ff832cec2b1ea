"""Paged keys and values in MLIR: their results, and what they read."""

import pytest
from devices import check, on_targets
from support.paged import PagedAttention
from support.paths import SHARED
from support.targets import SIMULATED_TARGETS, target_for

from layout_passes.pipelines import Runnable

CASES = [
    PagedAttention(),
    PagedAttention(lengths=(700, 1, 513), by_gather=True, order="htk", dynamic="bp"),
    PagedAttention(queries=70, page=5, element="bf16", by_gather=True),
    PagedAttention(queries=40, page=48, order="hkt", head_size=32),
    PagedAttention(queries=1, page=1, lengths=(300, 17), dynamic="p"),
    PagedAttention(queries=130, page=256, lengths=(300, 0), heads=1, dynamic="m"),
]


@pytest.mark.parametrize(("problem", "target"), on_targets(CASES))
def test_nothing_past_a_length_reaches_the_result(problem, target):
    check(problem, target)


@pytest.mark.parametrize("target", ["gfx942", "sm_90a"])
def test_wrong_pages_and_lengths_touch_nothing_outside_the_arrays(target):
    problem = PagedAttention(queries=70)
    query, keys, values, table, lengths = problem.inputs()
    table[0, :3], lengths[1:] = [1 << 30, -1, len(keys)], [-5, (1 << 31) - 1]
    (result,) = Runnable.from_string(problem.mlir(), target=target).run([query, keys, values, table, lengths])
    assert not result[1].any()


@pytest.mark.shared
@pytest.mark.parametrize("target", ["mi300x", "h100", target_for("serving", SIMULATED_TARGETS[4:12])])
def test_a_page_table_adds_few_bytes_and_keeps_the_matrix_cores_and_the_split(target):
    contiguous, *others = (
        Runnable.from_file(SHARED / "serving" / f"decode_{name}.mlir", target=target).count()
        for name in ("contiguous", "paged", "two_key_dims")
    )
    for kernels in others:
        read, baseline = (sum(each.global_read_bytes for each in run) for run in (kernels, contiguous))
        assert read <= 1.15 * baseline
        assert kernels[0].mma_flops and kernels[0].workgroups == contiguous[0].workgroups > 16
