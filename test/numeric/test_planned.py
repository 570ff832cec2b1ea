"""Planned kernels in the cases that random shapes do not reach: fusions, decode, and passes left out."""

import numpy as np
import pytest
from devices import DEVICE, check, chosen_or, obtain, on_targets
from small import PLANE
from support.arrays import assert_close
from support.attention import Attention, attention_op
from support.contractions import Convolution, Matmul
from support.mlir import Value
from support.reference import attend

from layout_passes.pipelines.options import SWITCHABLE_PASSES

OPTIONAL = [name for name in SWITCHABLE_PASSES if name not in ("anchor-layouts", "fuse-attention")]
RAGGED = Attention(
    queries=150, keys=600, head_size=64, heads=1, mask="causal", causal_offset=400, dynamic="ms"
)

DECODE = [
    Attention(queries=1, keys=1100, head_size=128),
    Attention(queries=1, keys=700, head_size=64, group=8, order="bshd", dynamic="s"),
    Attention(queries=5, keys=1024, head_size=80, mask="boolean", empty_rows=True),
    Attention(queries=2, keys=640, head_size=32, mask="additive", group=2, element="bf16", spread=30.0),
]


@pytest.mark.parametrize(("problem", "target"), on_targets(DECODE))
@pytest.mark.search
def test_decode_splits_its_cache(problem, target):
    runnable = check(problem, target)
    if DEVICE == "sim":
        parts, _merge = runnable.count(problem.inputs())
        assert parts.workgroups >= 4 * problem.heads
        assert (parts.mma_flops > 0) == (problem.queries * (1 if problem.mask else problem.group or 1) >= 4)


@pytest.mark.skipif(DEVICE != "sim", reason="it counts instructions")
@pytest.mark.parametrize(("target", "head_size"), [("gfx1100", 512), ("gfx1201", 320)])
@pytest.mark.search
def test_few_rows_of_a_wide_head_stay_on_the_matrix_cores(target, head_size):
    problem = Attention(7, 70, head_size, batch=2, heads=1, mask="causal", dynamic="s")
    counts = check(problem, target).count(problem.inputs())[0]
    assert counts.mma_flops > 0
    assert counts.resources.vector_spills == 0


@pytest.mark.parametrize(
    ("problem", "target"), on_targets([Matmul(m=70, n=90, k=100), Convolution(channels=24)])
)
@pytest.mark.parametrize("kernel", ["mma", "tile"])
@pytest.mark.search
def test_forced_contractions(problem, target, kernel):
    runnable = check(problem, target, kernel=kernel)
    if DEVICE == "sim":
        (counts,) = runnable.count(problem.inputs())
        assert (counts.mma_flops > 0) == (kernel == "mma")


LEFT_OUT = {"all": OPTIONAL} | {"+".join(OPTIONAL[i::4]): OPTIONAL[i::4] for i in range(4)}


@pytest.mark.parametrize(("passes", "target"), on_targets(LEFT_OUT))
@pytest.mark.search
def test_any_pass_can_be_left_out(passes, target):
    check(RAGGED, target, disabled_passes=LEFT_OUT[passes])


BACKWARD_LOOPS = attention_op(
    ["%o"],
    "sknm",
    [
        Value("%q", "mk", "tensor<40x24xf16>"),
        Value("%k", "ks", "tensor<24x90xf16>"),
        Value("%v", "sn", "tensor<90x24xf16>"),
        Value("%scale", "", "f32"),
    ],
    [Value("%empty", "mn", "tensor<40x24xf16>")],
    "%x = math.tanh %score : f32",
)
FUSED = f"""
func.func @main(%q: tensor<40x24xf16>, %k8: tensor<24x90xi8>, %big: tensor<100x48xf16>, %s: tensor<f32>,
                %bias: tensor<24xf16>) -> tensor<24x40xf16> {{
  %blank = tensor.empty() : tensor<24x90xf16>
  %k = linalg.generic {{indexing_maps = [{PLANE}, {PLANE}], iterator_types = ["parallel", "parallel"]}}
      ins(%k8 : tensor<24x90xi8>) outs(%blank : tensor<24x90xf16>) {{
  ^bb0(%x: i8, %old: f16):
    %wide = arith.sitofp %x : i8 to f16
    %zero_point = arith.constant 1.5 : f16
    %y = arith.addf %wide, %zero_point : f16
    linalg.yield %y : f16
  }} -> tensor<24x90xf16>
  %v = tensor.extract_slice %big[3, 8] [90, 24] [1, 1] : tensor<100x48xf16> to tensor<90x24xf16>
  %scale = tensor.extract %s[] : tensor<f32>
  %empty = tensor.empty() : tensor<40x24xf16>
  {BACKWARD_LOOPS}
  %turned = tensor.empty() : tensor<24x40xf16>
  %result = linalg.generic {{
      indexing_maps = [{PLANE}, affine_map<(a, b) -> (b)>, affine_map<(a, b) -> (b, a)>],
      iterator_types = ["parallel", "parallel"]}}
      ins(%o, %bias : tensor<40x24xf16>, tensor<24xf16>) outs(%turned : tensor<24x40xf16>) {{
  ^bb0(%x: f16, %b: f16, %old: f16):
    %y = arith.mulf %x, %b : f16
    linalg.yield %y : f16
  }} -> tensor<24x40xf16>
  return %result : tensor<24x40xf16>
}}"""


@pytest.mark.filterwarnings("error::layout_passes.diagnostics.CompileWarning")
@chosen_or("gfx942")
def test_fused_producers_and_consumers_with_nan_beside_an_input(target):
    generator = np.random.default_rng(0)
    query, bias = (generator.standard_normal(shape).astype(np.float16) for shape in ((40, 24), 24))
    key = generator.integers(-4, 4, (24, 90)).astype(np.int8)
    big = np.full((100, 48), np.nan, np.float16)
    big[3:93, 8:32] = value = generator.standard_normal((90, 24)).astype(np.float16)
    expected = (attend(query, key.T + 1.5, value, scale=-0.125, modify=np.tanh).output * bias).T
    (result,) = obtain(FUSED, target).run([query, key, big, np.array(-0.125, np.float32), bias], DEVICE)
    assert_close(result, expected)
