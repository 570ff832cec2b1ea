"""The planner as users reach it: flags, plan files, warnings, and what its kernels execute."""

import json
import re
from dataclasses import replace

import pytest
from support.attention import Attention
from support.mlir import line_of

from layout_passes.base import walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.pipelines import CompileOptions, LayoutError, OptionError, Runnable
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.driver import second_tries
from layout_passes.pipelines.driver.second_tries import spilled_registers
from layout_passes.pipelines.driver.stages import Stage
from layout_passes.pipelines.source import make_source, read_source

# Stops after our passes, which spares these tests LLVM.
EARLY = ("--compile-to=executable-configurations",)


def attention(batch=2, length=256, head=64, element="f16", causal=False):
    mask = "causal" if causal else None
    return Attention(
        length, length, head, batch=batch, heads=None, element=element, mask=mask, scale=0.125
    ).mlir()


LINE = line_of(attention(), "iree_linalg_ext.attention")


def planned(text, target="gfx942", edit_stages=None, **options):
    options = CompileOptions(target=target, iree_flags=EARLY, **options)
    return compile_source(make_source(text, "model.mlir"), options, edit_stages=edit_stages)


def test_an_emitted_plan_gives_the_same_program_and_an_edited_one_is_obeyed(tmp_path):
    path = tmp_path / "my plan.json"
    first = planned(attention(), emit_plan=path)
    assert planned(attention(), plan=path).output == first.output
    document = json.loads(path.read_text())
    plan = document["kernels"][0]["plan"]
    plan |= {"row_subgroups": 3, "tiles": plan["tiles"] | {"rows": 96, "stream": 32}}
    path.write_text(json.dumps(document))
    program = Runnable.from_string(attention(), target="gfx942", plan=path)
    inputs = program.random_inputs()
    assert program.check(inputs, program.run(inputs))[0].ok
    assert program.count()[0].resources.workgroup_threads == 192

    plan["tiles"]["rows"] = 100
    path.write_text(json.dumps(document))
    with pytest.raises(
        LayoutError, match=rf"model.mlir:{LINE}:\d+: error: in the plan for .* the rows tile is 100"
    ):
        planned(attention(), plan=path)
    with pytest.raises(LayoutError, match=r"there is a plan for kernel .* but the program's kernels"):
        planned(attention(length=128), plan=path)


def test_the_environment_forces_a_kernel_and_the_flag_wins(monkeypatch):
    monkeypatch.setenv("LAYOUT_KERNEL", "tile")
    assert b"amdgpu.mfma" not in planned(attention()).output
    assert (
        b"amdgpu.mfma 32x32x8" in planned(attention(), kernel="mma", intrinsic="MFMA_F32_32x32x8_F16").output
    )
    monkeypatch.setenv("LAYOUT_KERNEL", "fast")
    with pytest.raises(OptionError, match="LAYOUT_KERNEL is 'fast', but must be one of auto, mma, tile"):
        CompileOptions()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": "iree", "kernel": "mma"}, "--kernel=mma needs the planner"),
        ({"configs": "iree", "emit_plan": "p.json"}, "--emit-plan needs the planner"),
        ({"kernel": "tile", "intrinsic": "MFMA_F32_32x32x8_F16"}, "uses no matrix instruction"),
        ({"intrinsic": "MFMA_F32_32x32x8_F61"}, "did you mean MFMA_F32_32x32x8_F16"),
    ],
)
def test_options_that_contradict(options, message):
    with pytest.raises(OptionError, match=message):
        CompileOptions(**options)


def test_a_missing_matrix_instruction_is_a_warning_unless_forced():
    (warning,) = planned(attention(element="f32"), "gfx1201").warnings
    assert warning.line == LINE
    assert "does not use the matrix cores: gfx1201 has no matrix instruction for f32" in warning.message
    with pytest.raises(LayoutError, match="no matrix instruction for f32 operands, only for f16"):
        planned(attention(element="f32"), "gfx1201", kernel="mma")


def test_a_kernel_beyond_the_planner_keeps_irees_config_with_a_warning():
    (warning,) = planned(attention(head=2048)).warnings
    assert "keeps IREE's config" in warning.message
    with pytest.raises(LayoutError, match="cannot be planned as asked, because its head size"):
        planned(attention(head=2048), kernel="mma")


def test_vulkan_is_not_mistaken_for_rocm():
    flags = (
        "--iree-hal-target-device=vulkan",
        "--iree-vulkan-target=gfx1100",
        "--compile-to=executable-sources",
    )
    sources = compile_source(make_source(attention(causal=True)), CompileOptions(iree_flags=flags)).output
    assert sources.count(b"hal.executable.export") == 2


def test_a_users_config_wins(samples):
    flags = (f"--iree-codegen-tuning-spec-path={samples / 'attention_tuning_spec.mlir'}",)
    source = read_source(samples / "sdxl_attention.mlir")
    result = compile_source(source, CompileOptions(target="gfx942", kernel="tile", iree_flags=flags))
    assert [kernel.config_origin for kernel in result.kernels] == ["user"]
    assert any("has a config of its own" in warning.message for warning in result.warnings)


def test_a_planned_kernel_needs_our_anchors():
    with pytest.raises(LayoutError, match="anchor"):
        planned(attention(), disabled_passes=["anchor-layouts"])


def detach_an_anchor(compilation):
    product = next(op for op in walk(compilation.module) if "lowering_config" in op.attributes)
    product.operands[0] = product.operands[0].owner.operands[0]


def detaching_before_distribution(stages):
    place = [stage.name for stage in stages].index("threads")
    return [*stages[:place], replace(stages[place], name="sabotage", run=detach_an_anchor), *stages[place:]]


def test_the_guard_runs_again_just_before_distribution():
    with pytest.raises(LayoutError, match=rf"model.mlir:{LINE}:\d+: error: .*lhs"):
        planned(attention(), edit_stages=detaching_before_distribution)


def test_spills_are_read_from_the_compiled_program(tmp_path):
    path = tmp_path / "plan.json"
    planned(attention(head=128), "gfx1201", emit_plan=path)
    document = json.loads(path.read_text())
    plan = document["kernels"][0]["plan"]
    plan |= {"row_subgroups": 1, "tiles": plan["tiles"] | {"rows": 32, "stream": 16}, "residence": "direct"}
    path.write_text(json.dumps(document))
    options = CompileOptions(target="gfx1201", plan=path)
    result = compile_source(make_source(attention(head=128)), options, keep_intermediates=True)
    (assembly,) = (data for name, data in result.intermediates.items() if name.endswith(".rocmasm"))
    count = int(re.search(rb"\.vgpr_spill_count: (\d+)", assembly)[1])
    assert list(spilled_registers(result.output).values()) == [count]
    assert f"spills {count} registers" in result.warnings[-1].message


def fail_on_later_tries(compilation):
    if compilation.lessons.spare_registers:
        raise LayoutError([Diagnostic.at(compilation.module.location, "a later try fails")])


def failing_after_code_generation(stages):
    return [*stages, Stage("sabotage", "hal", fail_on_later_tries)]


@pytest.mark.search
def test_a_failed_try_leaves_no_dumps_for_the_simulator(monkeypatch):
    monkeypatch.setattr(
        second_tries, "spilled_registers", lambda _: {"main_dispatch_0_attention_2x256x64x64x256": 64}
    )
    source, options = make_source(attention()), CompileOptions(target="gfx1201")
    retried = compile_source(
        source, options, keep_intermediates=True, edit_stages=failing_after_code_generation
    )
    assert "spills 64 registers" in retried.warnings[-1].message
    (code,) = (data for name, data in retried.intermediates.items() if name.endswith(".hsaco"))
    assert code in retried.output


# IREE 3.14's shared-memory instructions per MFLOP, counted as below with configs="iree".
IREE_RATES = {"gfx942": (290, 328), "gfx950": (290, 328), "gfx1100": (1282, 1420), "gfx1201": (580, 657)}


@pytest.mark.parametrize("target", IREE_RATES)
@pytest.mark.parametrize(
    ("model", "shape"), [(0, (20, 4096, 64)), (1, (24, 4608, 128))], ids=["sdxl", "flux"]
)
@pytest.mark.search
def test_shared_memory_traffic(target, model, shape):
    (counts,) = Runnable.from_string(attention(*shape), target=target).count()
    needed = 4 * shape[0] * shape[1] ** 2 * shape[2]
    assert (counts.shared_instructions + counts.direct_loads) / needed * 1e6 <= IREE_RATES[target][model] / 4
    assert min(counts.shared_reads.by_width) >= 64
    assert counts.bpermutes + counts.swizzles < counts.shared_reads.total / 20
    if counts.shared_reads.cycles_confirmed:
        assert counts.shared_reads.cycles <= 1.1 * counts.shared_reads.conflict_free_cycles
    assert counts.resources.vector_spills == 0
    assert counts.resources.waves_per_simd >= 2


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_causal_attention_is_one_dispatch_of_little_over_half_the_work(target):
    (counts,) = Runnable.from_string(attention(32, 2048, 128, causal=True), target=target).count()
    assert 0.5 < counts.mma_flops / (4 * 32 * 2048**2 * 128) <= 0.6
