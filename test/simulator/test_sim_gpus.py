"""What sets the GPUs apart, beyond the four that most tests run on."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_close
from support.attention import Attention
from support.contractions import Matmul
from support.reference import attend

from layout_passes.dialect.hardware import HARDWARE
from layout_passes.pipelines import Runnable, attention_support
from layout_passes.simulator.targets import TARGETS


def test_small_weights_count_on_cdna2():
    """One key has weight 1, and 1,023 have 3e-5, which is subnormal in f16. They give the whole result."""
    query, key, value = (np.zeros((1, 1, length, 16), np.float16) for length in (16, 1024, 1024))
    query[..., 0], key[..., 0, 0], value[..., 1:, :] = 1, 10.5, 1
    problem = Attention(queries=16, keys=1024, head_size=16, heads=1, scale=1.0)
    runnable = Runnable.from_string(problem.mlir(), target="gfx90a", kernel="mma")
    (result,) = runnable.run([query, key, value])
    assert_close(result, attend(query, key, value, scale=1.0).output, tolerance=5e-3)


@pytest.mark.parametrize(
    ("target", "dtype", "engine"),
    [("gfx90a", np.float16, "tile"), ("gfx90a", ml_dtypes.bfloat16, "mma"), ("gfx908", np.float16, "mma")],
)
def test_f16_gradients_stay_off_the_matrix_cores_of_cdna2(target, dtype, engine):
    arrays = np.zeros((3, 1, 1, 128, 64), dtype)
    assert attention_support(*arrays, device=f"sim:{target}", backward=True).engine == engine


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ("gfx908", Attention(queries=33, keys=70, element="bf16", mask="causal")),
        ("gfx908", Matmul(m=19, n=64, element="i8", dynamic="m")),
        ("gfx90a", Attention(queries=64, head_size=40, element="bf16")),
        ("gfx1102", Attention(queries=33, keys=70)),
        ("760m", Attention(queries=8, keys=2048, heads=1)),
    ],
    ids=str,
)
@pytest.mark.search
def test_right_and_on_the_matrix_cores(target, problem):
    runnable, inputs = Runnable.from_string(problem.mlir(), target=target), problem.inputs(0)
    (result,) = runnable.run(inputs)
    assert_close(result, problem.reference(inputs), tolerance=1e-2 if problem.element == "bf16" else 2e-3)
    assert runnable.count(inputs)[0].mma_instructions


def test_the_planner_and_the_simulator_agree_on_what_a_unit_holds():
    assert set(TARGETS) == {arch for arch, record in HARDWARE.items() if record.device == "hip"}
    for arch, simulated in TARGETS.items():
        record = HARDWARE[arch]
        share = 2 / 3 if arch == "gfx908" else 1  # Of the planner's count, in the fuller of its two files.
        assert record.register_file * share == simulated.registers_per_simd, arch
        assert record.register_granule * share == simulated.register_granule, arch
        assert record.max_subgroups_per_simd == simulated.max_waves_per_simd, arch
        assert record.shared_bytes_per_unit == simulated.shared_bytes_per_unit, arch
        assert record.mma_flushes_subnormals == simulated.flushes_matrix_inputs, arch
