"""Matmuls as they are planned by default: their results, and that each takes the path that it is here for."""

import math
from dataclasses import replace

import numpy as np
import pytest
from devices import DEVICE, SMALL_HOPPER, check, obtain, slow
from support.arrays import DTYPES
from support.contractions import Convolution, Linear, Quantised
from support.targets import named_targets

from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.source import make_source

pytestmark = pytest.mark.skipif(DEVICE != "sim" or bool(named_targets()), reason="each names its own target")


def kernels_of(problem, target, **options):
    return compile_source(make_source(problem.mlir()), CompileOptions(target=target, **options)).kernels


@pytest.mark.parametrize(
    ("problem", "is_swapped"),
    [
        (Linear(8, 200, 320), True),
        slow(Linear(1, 256, 512, element="bf16"), True),
        slow(Linear(24, 384, 640, bias=True, residual=True), True),
        slow(Linear(256, 328, 192, bias=True, gelu=True), False),
        slow(Linear(256, 131, 136, rhs="kn"), False),
        slow(Linear(150, 256, 128, dynamic="m"), False),
    ],
    ids=str,
)
def test_hopper_in_either_orientation(problem, is_swapped):
    check(problem, SMALL_HOPPER)
    (kernel,) = kernels_of(problem, SMALL_HOPPER)
    assert kernel.planning.decision.chosen.plan.swapped == is_swapped


def test_nvidia_plans_a_convolution():
    (kernel,) = kernels_of(Convolution(), "sm_80")
    assert kernel.planning.decision.chosen.plan.steps


@pytest.mark.parametrize("target", ["gfx942", slow("h100")])
def test_a_long_sum_is_split_without_atomics(target):
    problem = Linear(8, 64, 8192, bias=True)
    runnable = check(problem, target)  # The simulator stops if two workgroups write to one place.
    parts, total = runnable.count(problem.inputs())
    assert parts.workgroups >= 8 and parts.mma_flops > 0 and total.mma_flops == 0
    assert len(kernels_of(problem, target, disabled_passes=["split-sums"])) == 1


def test_amd_keeps_irees_config_where_no_plan_is_as_good():
    (large,), (thin,) = (kernels_of(Linear(rows, 14336, 4096), "gfx942") for rows in (4096, 8))
    assert "no more through global and shared memory" in large.planning.why
    assert thin.planning is None and thin.why_irees.startswith("its best plan ")


def test_a_matmul_past_the_planners_limits_is_left_to_iree_with_a_warning():
    options = CompileOptions(target="sm_80")
    result = compile_source(make_source(Linear(64, 64, (1 << 28) + 16).mlir()), options)
    assert [each.planning for each in result.kernels] == [None]
    assert "keeps IREE's config, which is slower, as the rows of one tile" in result.warnings[0].message


WEIGHTS = Quantised(16, 128, 512)


@pytest.mark.parametrize(
    ("problem", "target"),
    [
        (WEIGHTS, "gfx942"),
        slow(replace(WEIGHTS, zeros="i4", flat=True), "h100"),
        slow(replace(WEIGHTS, element="bf16", signed=True, group=32), "h100"),
        slow(replace(WEIGHTS, stored="f8E4M3FN"), "h100"),
        slow(replace(WEIGHTS, stored="i8", zeros="f16"), "sm_80"),
        slow(replace(WEIGHTS, stored="i8", signed=True, rhs="gjn", scales="gn"), "gfx950"),
        slow(replace(WEIGHTS, zeros="f16", dynamic="m"), "gfx1201"),
    ],
    ids=str,
)
def test_quantised_weights_are_never_written_out_wide(problem, target):
    (counts,) = check(problem, target, disabled_passes=["split-sums"]).count(problem.inputs())
    assert counts.mma_flops > 0 and counts.global_write_bytes < problem.n * problem.k


_ACTIVATION = """
func.func @main(%x: tensor<4096xf32>) -> tensor<4096xf16> {{
  %one = arith.constant dense<1.0> : tensor<4096xf32>
  {}
  %narrow = arith.truncf %y : tensor<4096xf32> to tensor<4096xf16>
  return %narrow : tensor<4096xf16>
}}"""
_LOGISTIC = """%e = math.exp %x : tensor<4096xf32>
  %sum = arith.addf %e, %one : tensor<4096xf32>
  %y = arith.divf %one, %sum : tensor<4096xf32>"""


@pytest.mark.parametrize(
    ("ops", "exact"),
    [
        ("%y = math.erf %x : tensor<4096xf32>", np.vectorize(math.erf)),
        ("%y = math.tanh %x : tensor<4096xf32>", np.tanh),
        (_LOGISTIC, lambda x: 1 / (1 + np.exp(x))),
    ],
    ids=["erf", "tanh", "logistic"],
)
@pytest.mark.search
@np.errstate(all="ignore")
def test_cheap_activations_are_within_one_step_of_f16_everywhere(ops, exact):
    sizes = np.geomspace(1e-7, 200, 2044)
    x = np.concatenate([sizes, -sizes, [0, -0.0, 3e38, -3e38, np.inf, -np.inf, np.nan, 1]]).astype(np.float32)
    (result,) = obtain(_ACTIVATION.format(ops), "sm_80").run([x])
    expected = exact(x.astype(np.float64)).astype(DTYPES["f16"])
    assert (np.isnan(result) == np.isnan(expected)).all()
    assert not (np.abs(result - expected) > np.abs(np.spacing(expected))).any()
