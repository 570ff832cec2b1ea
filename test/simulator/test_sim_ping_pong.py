"""The compiler's own ping-pong kernels, as they are and with faults planted in their LLVM IR."""

import json
import re
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
from staggering import with_polling
from support.paths import SAMPLES
from support.reference import attend

from layout_passes.pipelines import CompileOptions, KernelFault
from layout_passes.pipelines.running.comparison import compare
from layout_passes.pipelines.running.runnable import compile_runnable, program_of
from layout_passes.pipelines.source import make_source
from layout_passes.simulator.program import DeviceModule, Program
from layout_passes.simulator.simulation import Simulation

ATTENTION = (SAMPLES / "small_attention.mlir").read_text().replace("2x256x64", "1x512x64")
# gfx950 loads its tiles directly into shared memory, and gfx942 through registers.
INTRINSICS_AND_BUFFERS = {"gfx950": ("MFMA_F32_32x32x16_F16", 4), "gfx942": ("MFMA_F32_32x32x8_F16", 2)}
WAVES = 8


@cache
def compiled(target, *disabled_passes):
    intrinsic, buffers = INTRINSICS_AND_BUFFERS[target]
    plan = {
        "tiles": {"rows": 256, "stream": 64, "head": 64, "columns": 64},
        "row_subgroups": WAVES,
        "steps": [{"intrinsic": intrinsic, "transposed": True, "k_run": run} for run in (8, 4)],
        "buffers": buffers,
        "pipelined": True,
        "ping_pong": True,
    }
    kernel = {"name": "main_dispatch_0_attention_512x64x64x512", "target": target, "plan": plan}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.json")
        path.write_text(json.dumps({"format": "layout-passes-plan", "version": 3, "kernels": [kernel]}))
        options = CompileOptions(target=target, plan=path, disabled_passes=disabled_passes)
        return compile_runnable(make_source(ATTENTION), options)[0]


def is_right(target, edit=str):
    runnable = compiled(target)
    program, inputs = program_of(runnable), runnable.random_inputs()
    (module,) = program.modules
    (result,) = Simulation(Program(program.host, [DeviceModule(edit(module.llvm_ir), module.assembly)])).run(
        inputs
    )
    return compare(result, attend(*inputs).output, 2e-3).ok


def fault_of(target, edit):
    with pytest.raises(KernelFault) as caught:
        is_right(target, edit)
    return caught.value


def replacing(pattern, which, replacement):
    """An edit of one match, counted from 0."""

    def edit(llvm_ir):
        match = list(re.finditer(pattern, llvm_ir))[which]
        return llvm_ir[: match.start()] + replacement(match) + llvm_ir[match.end() :]

    return edit


def dropping(pattern, which):
    return replacing(pattern, which, lambda _: "")


BARRIER = r".*call void @llvm.amdgcn.s.barrier\(\).*\n"
HALF_BARRIER = BARRIER + "(?!  fence)"
FALL_BEHIND, CATCH_UP = 0, 1
FENCED_BARRIER = BARRIER + "(?=  fence)"
WAIT = r"(.*call void @llvm.amdgcn.wait.asyncmark\(i16 )(\d+)(.*\n)"
FIRST_LATE_LANE = 64 * WAVES // 2
on_both_targets = pytest.mark.parametrize("target", INTRINSICS_AND_BUFFERS)


@on_both_targets
def test_the_kernel_is_right(target):
    (module,) = program_of(compiled(target)).modules
    assert len(re.findall(HALF_BARRIER, module.llvm_ir)) == 2
    assert is_right(target)


def test_only_the_barriers_count_differently_from_waves_in_step():
    (staggered,), (in_step,) = compiled("gfx950").count(), compiled("gfx950", "ping-pong").count()
    assert staggered == replace(in_step, barriers=staggered.barriers, resources=staggered.resources)
    # A wave passes one barrier more in each of the seven steps, three outside them, and a half barrier.
    assert staggered.barriers - in_step.barriers == (7 + 3 + 1) * WAVES * staggered.workgroups


@on_both_targets
@pytest.mark.parametrize(("which", "lane"), [(FALL_BEHIND, FIRST_LATE_LANE), (CATCH_UP, 0)])
def test_without_its_half_barrier_a_half_ends_a_barrier_short(target, which, lane):
    fault = fault_of(target, dropping(HALF_BARRIER, which))
    assert (fault.kind, fault.lane) == ("divergence", lane)
    assert fault.cause.startswith("unequal numbers of barriers")


@on_both_targets
@pytest.mark.parametrize("which", [2, 3], ids=["start", "middle"])
def test_a_step_needs_both_its_barriers(target, which):
    assert fault_of(target, dropping(FENCED_BARRIER, which)).kind == "race"


def test_a_missing_wait():
    fault = fault_of("gfx950", dropping(WAIT, 0))
    assert fault.kind == "race"
    assert "wait is missing, or spares too many loads" in fault.cause


def _one_mark_more(wait):
    return f"{wait[1]}{int(wait[2]) + 1}{wait[3]}"


def test_a_wait_that_spares_one_load_too_many():
    fault = fault_of("gfx950", replacing(WAIT, 0, _one_mark_more))
    assert fault.kind == "race"
    assert "wait is missing, or spares too many loads" in fault.cause


def test_a_wait_that_is_too_lax_only_because_its_half_is_late():
    lax = replacing(WAIT, 1, _one_mark_more)
    assert is_right("gfx950", lambda llvm_ir: re.sub(HALF_BARRIER, "", lax(llvm_ir)))
    fault = fault_of("gfx950", lax)
    assert fault.kind == "race"
    assert f"lane {FIRST_LATE_LANE}, of another wave, waits for its direct load" in fault.cause


def test_a_late_half_that_polls_for_the_early_half_is_a_deadlock():
    def edit(llvm_ir):
        for which, label in ((FALL_BEHIND, "fall.behind"), (CATCH_UP, "catch.up")):
            llvm_ir = replacing(HALF_BARRIER, which, partial(_in_own_block, label))(llvm_ir)
        return with_polling(llvm_ir)

    fault = fault_of("gfx950", edit)
    assert (fault.kind, fault.lane) == ("deadlock", 0)
    assert f"waits at a barrier for lane {FIRST_LATE_LANE}" in fault.cause


def _in_own_block(label, barrier):
    return f"  br label %{label}\n{label}:\n{barrier[0]}"
