"""The planner's guarantees on the full-size workloads in ../shared, counted in the simulator.

Each file's name draws its target. LAYOUT_TEST_TARGET names others, or `all`.
"""

import math
import re

import pytest
from support.paths import SHARED
from support.targets import AMD_TARGETS, RDNA_TARGETS, has_elements_of, named_targets, target_for

from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.running.runnable import compile_runnable
from layout_passes.pipelines.source import read_source

FOLDER = SHARED / "workloads"
TARGETS = (*AMD_TARGETS, "sm_80")
DYNAMIC_SIZE = 1024
LACKING = {target: ["f32"] for target in RDNA_TARGETS} | {"sm_80": ["f32", "i8"]}  # Types with no intrinsic.


def cases():
    named = named_targets(TARGETS)
    for path in sorted(FOLDER.rglob("*.mlir")):
        text = path.read_text()
        targets = [target for target in named or TARGETS if has_elements_of(target, text)]
        if not named:
            # A report says which target it is about.
            targets = re.findall(r"Should .*(gfx\d+)", text) or [target_for(path.stem, targets)]
        yield from (pytest.param(path, target, id=f"{path.stem}-{target}") for target in targets)


def compiled(path, target, **options):
    runnable, result = compile_runnable(read_source(path), CompileOptions(target=target, **options))
    sizes = DYNAMIC_SIZE if "?x" in path.read_text() else ()
    return result, [] if target == "sm_80" else runnable.count(dynamic_sizes=sizes)


@pytest.mark.shared
@pytest.mark.parametrize(("path", "target"), list(cases()))
def test_guarantees(path, target):
    result, launches = compiled(path, target)
    plannings = [kernel.planning for kernel in result.kernels if kernel.planning]
    operands = path.read_text().partition("->")[0][:600]
    lacking = [name for name in LACKING.get(target, ()) if re.search(rf"x\d+x{name}>,", operands)]
    excused = [f"no matrix instruction for {name}" for name in lacking]
    assert [w for w in result.warnings if not any(text in w.message for text in excused)] == []
    assert all(launch.resources.vector_spills == 0 for launch in launches)
    if "attention" not in path.read_text().partition("func.func")[2]:
        assert lacking or all(launch.mma_flops for launch in launches)
        return
    (planning,) = plannings
    problem, is_decode = planning.problem, "decode" in path.name
    # Without a split, the 128 heads of one decode fill an integrated GPU, and keep NVIDIA's memory busy.
    is_filled = planning.hardware.units <= 8 or target.startswith("sm_")
    is_split = is_decode and (not is_filled or "gqa" in path.name)
    assert len(result.kernels) == 1 + is_split
    rows, keys, head, columns = (extent.size or DYNAMIC_SIZE for _, extent in problem.extents)
    if is_decode or lacking or head < 16:
        return
    assert planning.decision.chosen.plan.kernel == "mma"
    for launch in launches:
        sizes = [math.ceil(size / 16) * 16 for size in (rows, keys, head, columns)]
        needed = 2 * problem.batch * sizes[0] * sizes[1] * (sizes[2] + sizes[3])
        limit = 1.1 if rows % 128 == keys % 128 == head % 16 == 0 else 1.25
        if head > 256 and target in RDNA_TARGETS:
            limit = 1.5
        assert 0 < launch.mma_flops <= limit * needed


@pytest.mark.shared
def test_a_run_time_scale_costs_no_matrix_instructions(tmp_path):
    given = FOLDER / "reports" / "attention_f32_scale.mlir"
    constant = tmp_path / "constant.mlir"
    constant.write_text(
        given.read_text().replace("tensor.extract %scale_in[] : tensor<f32>", "arith.constant 0.1 : f32")
    )
    found = [compiled(path, "gfx942") for path in (given, constant)]
    steps = [result.kernels[0].planning.decision.chosen.plan.steps for result, _ in found]
    assert steps[0] == steps[1]
    assert found[0][1][0].mma_instructions == found[1][1][0].mma_instructions > 0


@pytest.mark.shared
def test_a_long_head_is_loaded_straight_into_lds():
    _, (launch,) = compiled(FOLDER / "reports" / "attention_long_single_head.mlir", "gfx950")
    assert launch.direct_loads > 0
    assert launch.shared_writes.total == 0


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "target", "why"),
    [
        ("matmul_dynamic_m", "gfx942", "no matrix instructions"),
        ("matmul_skinny_m7", "gfx950", "split from one"),
        ("matmul_batch", "gfx1100", "no more through global and shared memory"),
        ("matmul_4096", "gfx942", "no more through global and shared memory"),
    ],
)
def test_why_the_planner_has_a_matmul(name, target, why):
    result, _ = compiled(FOLDER / f"{name}.mlir", target)
    assert why in result.kernels[0].planning.why
