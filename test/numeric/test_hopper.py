"""Kernels with producers and consumers. On a GPU of three units, even small ones take several rounds."""

import json
import os
from dataclasses import replace

import pytest
from devices import DEVICE, SMALL_HOPPER, check_each, slow
from support.attention import Attention
from support.contractions import Matmul
from support.targets import named_targets

from layout_passes.pipelines import compile_string

WGMMA = "NV_WGMMA_F32_64xNx16_F16"
PLAIN = Attention(200, 400, 64, spread=4.0)

pytestmark = pytest.mark.skipif(
    DEVICE == "hip" or "sm_90a" not in (named_targets() or ["sm_90a"]), reason="it is for sm_90a"
)


def check_with_wgmma(problems, **options):
    intrinsic = WGMMA.replace("F16", problems[0].element.upper())
    check_each(problems, SMALL_HOPPER, intrinsic=intrinsic, **options)


def paths_of(problem, folder):
    if os.environ.get("LAYOUT_TEST_LOAD"):
        return None
    flags, path = ["--compile-to=executable-configurations"], folder / "plan.json"
    intrinsic = WGMMA.replace("F16", problem.element.upper())
    compile_string(problem.mlir(), target=SMALL_HOPPER, intrinsic=intrinsic, emit_plan=path, iree_flags=flags)
    transfers = json.loads(path.read_text())["kernels"][0]["plan"]["transfers"]
    return " ".join(each["path"] for each in transfers)


@pytest.mark.parametrize("mask", [None, "causal"])
def test_any_number_of_steps_and_rounds(mask):
    """Under the mask the first tiles have no key at all, and so no step."""
    problem = replace(PLAIN, dynamic="bms", mask=mask, causal_offset=-140, heads=None)
    sizes = [(1, 1, 1), (2, 130, 128), (5, 300, 257), (3, 700, 520)]
    check_with_wgmma([replace(problem, batch=batch, queries=rows, keys=keys) for batch, rows, keys in sizes])


@pytest.mark.parametrize(
    ("problem", "paths"),
    [
        (replace(PLAIN, head_size=40, element="bf16", order="bshd", group=2), "tma tma tma tma"),
        (replace(PLAIN, head_size=36), "cp.async cp.async cp.async direct"),
        (replace(PLAIN, head_size=33), "registers registers registers direct"),
        (replace(PLAIN, mask="additive"), "tma tma tma tma tma"),
        (replace(PLAIN, mask="boolean", mask_axes="bs"), "tma tma tma tma cp.async"),
        slow(replace(PLAIN, head_size=16), "tma tma tma tma"),
        slow(replace(PLAIN, head_size=32, order="v_transposed"), "tma tma tma tma"),
        slow(replace(PLAIN, head_size=160, value_size=96), "tma tma tma tma"),
        slow(replace(PLAIN, head_size=256, keys=150), "tma tma tma tma"),
        slow(replace(PLAIN, head_size=512, keys=100, heads=1), "tma tma tma tma"),
        slow(replace(PLAIN, keys=397, order="v_transposed"), "tma tma registers tma"),
        slow(replace(PLAIN, mask="boolean", empty_rows=True), "tma tma tma tma tma"),
        slow(replace(PLAIN, mask="additive", mask_axes="sm", mask_element="f32"), "tma tma tma tma tma"),
        slow(replace(PLAIN, mask="additive", keys=398), "tma tma tma tma cp.async"),
        slow(replace(PLAIN, mask="additive", keys=397), "tma tma tma tma direct"),
        slow(replace(PLAIN, mask="boolean", mask_axes="bs", keys=397), "tma tma tma tma registers"),
        (Matmul(200, 264, 200, lhs="km", rhs="nk"), "tma tma tma"),
        slow(Matmul(300, 136, 328, batch=2, element="bf16"), "tma tma tma"),
        slow(Matmul(130, 75, 98), "cp.async registers direct"),
    ],
    ids=str,
)
def test_each_way_that_a_tile_travels(problem, paths, tmp_path):
    assert paths_of(problem, tmp_path) in (paths, None)
    check_with_wgmma([problem])


@pytest.mark.search
@pytest.mark.parametrize(
    "name", ["wide-loads", "shared-layouts", "overlap", "ping-pong", "lazy-rescale", "lean-softmax"]
)
def test_without_an_optional_pass(name):
    check_with_wgmma([replace(PLAIN, mask="causal", causal_offset=200, queries=256)], disabled_passes=[name])
