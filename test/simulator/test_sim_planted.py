"""Faults planted in real compiles and in their LLVM IR. Each must be reported, or make the result wrong."""

import re
from dataclasses import replace
from functools import cache, partial

import numpy as np
import planting
import pytest
from staggering import staggered, with_polling
from support.paths import SAMPLES
from support.reference import attend

from layout_passes.pipelines import CompileOptions, KernelFault
from layout_passes.pipelines.running.comparison import compare
from layout_passes.pipelines.running.runnable import compile_runnable, program_of
from layout_passes.pipelines.source import make_source
from layout_passes.simulator.counting.counts import count
from layout_passes.simulator.program import DeviceModule, Program
from layout_passes.simulator.simulation import Simulation

MATMUL = (SAMPLES / "configured_matmul.mlir").read_text()
ATTENTION = (SAMPLES / "small_attention.mlir").read_text()
DOUBLE = """
func.func @main(%x: tensor<1001xf32>) -> tensor<1001xf32> {
  %twice = arith.addf %x, %x : tensor<1001xf32>
  return %twice : tensor<1001xf32>
}"""

DIRECT = """
#config = #iree_gpu.lowering_config<{
  workgroup = [64, 64, 0], reduction = [0, 0, 2], subgroup = [2, 2, 0],
  mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x32_F16>, promote_operands = [0, 1],
  promotion_types = [#iree_gpu.use_global_load_dma, #iree_gpu.use_global_load_dma]}>
#launch = #iree_codegen.translation_info<
  pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [256, 1, 1] subgroup_size = 64,
  {gpu_pipeline_options = #iree_gpu.pipeline_options<
    prefetch_num_stages = 2, no_reduce_shared_memory_bank_conflicts = true>}>
""" + MATMUL[MATMUL.index("#compilation =") :].replace("128", "256")


REFERENCES = {ATTENTION: lambda *inputs: attend(*inputs).output, DOUBLE: lambda x: 2 * x}


@cache
def compiled(text, target, change=None):
    edit = partial(planting.unguarded, change) if change else None
    return compile_runnable(
        make_source(text), CompileOptions(target=target, configs="iree"), edit_stages=edit
    )[0]


def verdict(text, runnable, program=None):
    inputs = runnable.random_inputs()
    try:
        (result,) = Simulation(program or program_of(runnable)).run(inputs)
    except KernelFault as fault:
        assert fault.kernel.startswith("main_dispatch_0")
        assert fault.kind == "unwritten" or None not in (fault.workgroup, fault.lane, fault.instruction)
        return "global race" if fault.cause.startswith("global-memory race") else fault.kind
    expected = REFERENCES.get(text, np.matmul)(*(array.astype(np.float64) for array in inputs))
    return "right" if compare(result, expected, 2e-3).ok else "wrong"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (planting.nothing, "right"),
        (planting.swap_lane_strides_of_lhs, "wrong"),
        (planting.swap_lane_strides_of_rhs, "wrong"),
        (planting.transpose_accumulator, "wrong"),
        (planting.swap_subgroup_strides_of_accumulator, "wrong"),
    ],
)
def test_a_wrong_anchor(change, expected):
    assert verdict(MATMUL, compiled(MATMUL, "gfx942", change)) == expected


def test_subgroups_splitting_k():
    text = MATMUL.replace("[[2, 2, 1],", "[[2, 1, 2],")
    assert text != MATMUL
    assert verdict(text, compiled(text, "gfx942", planting.nothing)) == "wrong"


def _plus(amount):
    return lambda match: f"{match[1]}{int(match[2]) + amount}"


BARRIER = r".*call void @llvm.amdgcn.s.barrier(.wait)?\(.*"
SHARED_STORE = r"  store <8 x half> .*addrspace\(3\).*"
ROW_OF_RESULT = r"(or disjoint i32 )%(\w+), %(\w+)(?=\n.*getelementptr.*addrspace.7.)"
TAIL = r"(sub nuw nsw i32 )(1001)"

# The program, the target, which match of a pattern to replace with what, and how it is caught.
EDITS = {
    "barrier before reading Q": (ATTENTION, "gfx942", 0, BARRIER, "", "race"),
    "barrier before overwriting K": (ATTENTION, "gfx942", 1, BARRIER, "", "race"),
    "barrier before reading K": (ATTENTION, "gfx942", 2, BARRIER, "", "race"),
    "second half of a split barrier": (ATTENTION, "gfx1201", 2, BARRIER, "", "race"),
    "first half of a split barrier": (
        ATTENTION,
        "gfx1201",
        2,
        r".*call void .*barrier.signal.*",
        "",
        "deadlock",
    ),
    "part of V not staged": (ATTENTION, "gfx942", -1, SHARED_STORE, "", "uninitialised"),
    "shared tile a row short": (ATTENTION, "gfx942", 0, r"(global \[1 x \[)(64)", _plus(-1), "out-of-bounds"),
    "last key tile skipped": (ATTENTION, "gfx942", 0, r"(ult i32 %\w+, )(192)", _plus(-64), "wrong"),
    "one key tile too many": (ATTENTION, "gfx942", 0, r"(ult i32 %\w+, )(192)", _plus(1), "wrong"),
    "buffer bound an element short": (
        ATTENTION,
        "gfx942",
        -1,
        r"(i16 0, i\d+ )(65536)",
        _plus(-2),
        "unwritten",
    ),
    "result store dropped": (ATTENTION, "gfx942", -1, r"  store .*addrspace\(7\).*", "", "unwritten"),
    "sum over the wrong lanes": (
        ATTENTION,
        "gfx942",
        1,
        r"(swizzle\(i32 %\w+, i32 )(16415)",
        _plus(-8192),
        "wrong",
    ),
    "A and B swapped": (
        ATTENTION,
        "gfx942",
        0,
        r"16f16\((<4 x half> %\w+), (<4 x half> %\w+)",
        r"16f16(\2, \1",
        "wrong",
    ),
    "half-waves that differ": (
        ATTENTION,
        "gfx1100",
        0,
        r"(and i32 %\w+, )(15)\b",
        _plus(16),
        "operand-mismatch",
    ),
    "wait for one direct load too few": (DIRECT, "gfx950", 0, r"(wait.asyncmark\(i16 )(1)", _plus(1), "race"),
    "workgroups share their rows": (ATTENTION, "gfx942", -1, ROW_OF_RESULT, r"\1%\2, 0", "global race"),
    "waves share their rows": (ATTENTION, "gfx942", -1, ROW_OF_RESULT, r"\1%\3, 0", "global race"),
    "values read from the result": (
        ATTENTION,
        "gfx942",
        0,
        r"(rsrc\S+ \S+ nonnull )%2",
        r"\1%3",
        "global race",
    ),
    "tail one short": (DOUBLE, "gfx942", -1, TAIL, _plus(-1), "unwritten"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_the_llvm_ir(name):
    text, target, which, pattern, replacement, expected = EDITS[name]
    runnable = compiled(text, target)
    assert verdict(text, runnable) == "right"
    program = program_of(runnable)
    (module,) = program.modules
    match = list(re.finditer(pattern, module.llvm_ir))[which]
    new = replacement(match) if callable(replacement) else match.expand(replacement)
    edited = DeviceModule(
        module.llvm_ir[: match.start()] + new + module.llvm_ir[match.end() :], module.assembly
    )
    assert verdict(text, runnable, Program(program.host, [edited])) == expected


def _without_barrier_in(label):
    return lambda llvm_ir: re.sub(rf"(?<=\n{label}:\n).*\n", "", llvm_ir)


def _first_wait(replacement):
    return lambda llvm_ir: re.sub(r"(.*wait.asyncmark\(i16 )1(.*)", replacement, llvm_ir, count=1)


def _single_barriers(llvm_ir):
    return re.sub(r"(.*s.barrier\(\)\n)\1", r"\1", llvm_ir)


# The program, the target, an edit to its staggered kernel, and how it is caught.
STAGGERED = {
    "attention": (ATTENTION, "gfx942", str, "right"),
    "direct loads": (DIRECT, "gfx950", str, "right"),
    "no wait": (DIRECT, "gfx950", _first_wait(""), "race"),
    "a lax wait": (DIRECT, "gfx950", _first_wait(r"\g<1>2\2"), "race"),
    "waits placed for waves in step": (DIRECT, "gfx950", _single_barriers, "race"),
    "no fences": (ATTENTION, "gfx942", partial(re.sub, r"  fence .*", ""), "race"),
    "no barrier to fall behind": (ATTENTION, "gfx942", _without_barrier_in("fall.behind"), "divergence"),
    "no barrier to catch up": (ATTENTION, "gfx942", _without_barrier_in("catch.up"), "divergence"),
    "polling for the waves that wait": (ATTENTION, "gfx942", with_polling, "deadlock"),
}


def _staggered_program(runnable, edit=str):
    program = program_of(runnable)
    (module,) = program.modules
    return Program(program.host, [DeviceModule(edit(staggered(module.llvm_ir)), module.assembly)])


@pytest.mark.parametrize("name", STAGGERED)
def test_an_edit_to_a_staggered_kernel(name):
    text, target, edit, expected = STAGGERED[name]
    runnable = compiled(text, target)
    assert verdict(text, runnable, _staggered_program(runnable, edit)) == expected


@pytest.mark.parametrize(
    ("text", "target"), [(ATTENTION, "gfx942"), (DIRECT, "gfx950")], ids=["qkv", "direct"]
)
def test_staggering_changes_no_count_but_the_barriers(text, target):
    runnable = compiled(text, target)
    (plain,) = runnable.count()
    (counts,) = count(_staggered_program(runnable), runnable.random_inputs())
    assert counts == replace(plain, barriers=2 * plain.barriers + 4 * plain.workgroups)


SCATTER = """
func.func @main(%rows: tensor<3x512xf32>, %places: tensor<3xi32>, %into: tensor<4x512xf32>)
    -> tensor<4x512xf32> {
  %result = iree_linalg_ext.scatter dimension_map = [0] unique_indices(true)
      ins(%rows, %places : tensor<3x512xf32>, tensor<3xi32>) outs(%into : tensor<4x512xf32>) {
  ^bb0(%new: f32, %old: f32):
    iree_linalg_ext.yield %new : f32
  } -> tensor<4x512xf32>
  return %result : tensor<4x512xf32>
}"""


def test_a_scatter_races_only_if_equal_indices_bring_different_rows():
    runnable, twice = compiled(SCATTER, "gfx942"), np.int32([2, 0, 2])
    rows, _, into = runnable.random_inputs()
    assert (runnable.run([rows[[0, 1, 0]], twice, into])[0][2] == rows[0]).all()
    with pytest.raises(KernelFault, match=r"global-memory race: .* writes another value"):
        runnable.run([rows, twice, into])
