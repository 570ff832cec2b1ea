"""A kernel that cannot compile gets a cause, a remedy, and the name of whoever chose its config."""

from dataclasses import replace

import configured
import pytest
from configured import DISTRIBUTED, FUSED
from devices import DEVICE
from support.attention import Attention
from support.contractions import Matmul

from layout_passes.pipelines import CompileOptions, LayoutError
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.source import make_source

pytestmark = pytest.mark.skipif(DEVICE != "sim", reason="nothing here runs on a device")

BEFORE_LLVM = "--compile-to=executable-targets"
SQUARE = Matmul(m=64, n=64, k=64)
SMALL = Attention(queries=16, keys=64, head_size=32)


def compiled(text, target="gfx942", flags=(), **options):
    options = CompileOptions(target=target, iree_flags=[BEFORE_LLVM, *flags], **options)
    return compile_source(make_source(text, "input.mlir"), options)


def errors(text, **options):
    with pytest.raises(LayoutError) as caught:
        compiled(text, **options)
    found = [each for each in caught.value.diagnostics if each.severity == "error"]
    assert all(each.file == "input.mlir" and each.line for each in found)
    return found


def fused(problem, **keys):
    return configured.matmul(problem, FUSED | keys, pipeline="TileAndFuse").mlir()


READS_INDICES = """%column = iree_linalg_ext.index 5 : index
    %place = arith.index_cast %column : index to i32
    %bias = arith.sitofp %place : i32 to f32
    %x = arith.addf %score, %bias : f32"""
THREE_SUBGROUPS = DISTRIBUTED | {"subgroup_basis": [[1, 3, 1], [0, 1, 2]]}
ON_THREADS = {"mma_kind": None, "subgroup": None, "thread": [4, 4, 0], "padding": [64, 64, 2]}
CAUSES = {
    "promoted tile": (
        configured.matmul(SQUARE, THREE_SUBGROUPS, threads=192).mlir(),
        "all 192 threads copy a tile of [64, 32]",
    ),
    "two ragged loops": (
        configured.matmul(Matmul(m=70, n=64, k=40), DISTRIBUTED).mlir(),
        "cannot mask the lhs along more than one loop",
    ),
    "no padding": (fused(Matmul(m=70, n=64, k=64)), "padding = [64, 64, 32]"),
    "endless padding": (fused(replace(SQUARE, dynamic="k"), padding=[64, 64, 32]), "util.assume.int"),
    "padding without promotion": (
        fused(Matmul(m=40, n=64, k=64), **ON_THREADS, promote_operands=[1]),
        "add 0 to promote_operands",
    ),
    "spare subgroups in place": (
        configured.accumulating(
            configured.matmul(SQUARE, DISTRIBUTED | {"promote_operands": None}, threads=512)
        ),
        "would update it again",
    ),
    "keys without a mask": (
        configured.on_lanes(replace(SMALL, dynamic="s")).mlir(),
        "give the attention a mask that is all true",
    ),
    "dynamic head": (replace(SMALL, dynamic="k").mlir(), "bound that size with util.assume.int"),
    "indices with a config": (
        configured.on_lanes(replace(SMALL, batch=2)).mlir(region=READS_INDICES),
        "remove its config",
    ),
    "indices beyond the planner": (
        replace(SMALL, head_size=2048).mlir(region=READS_INDICES),
        "pass a mask in place of the indices",
    ),
}


@pytest.mark.parametrize(("text", "expected"), CAUSES.values(), ids=CAUSES)
def test_the_error_is_ours(text, expected):
    assert expected in errors(text)[0].message


def test_what_is_only_doubted_compiles_if_iree_can():
    # The remedies of the first three causes above, and a launch with fewer subgroups than tiles.
    texts = [
        configured.matmul(SQUARE, THREE_SUBGROUPS | {"promote_operands": None}, threads=192).mlir(),
        configured.matmul(Matmul(m=70, n=64, k=40), DISTRIBUTED | {"promote_operands": None}).mlir(),
        fused(Matmul(m=70, n=64, k=64), padding=[64, 64, 32], subgroup=[1, 2, 0]),
    ]
    result = compiled("".join(text.replace("@main", f"@f{i}") for i, text in enumerate(texts)))
    assert [kernel.config_origin for kernel in result.kernels] == ["user"] * 3


def test_a_failure_without_a_known_cause_points_at_the_users_config():
    error = errors(configured.matmul(SQUARE, {"workgroup": [8, 8, 0]}, pipeline="WinogradVectorize").mlir())[
        0
    ]
    assert "your config" in error.notes[-1].message
    assert "remove that config to let the planner choose" in error.notes[-1].message


def test_a_config_without_a_pipeline_is_checked_and_said_to_be_ignored():
    def stray(key):
        return replace(SQUARE, attributes=f"lowering_config = {configured.config({key: [32, 32, 0]})}").mlir()

    assert "did you mean workgroup?" in errors(stray("workgroups"))[0].message
    (warning,) = compiled(stray("workgroup")).warnings
    assert "names no pipeline" in warning.message


def test_a_refused_config_of_irees_own_is_not_the_users_to_edit():
    # IREE gives a matmul that sums in f16 an intrinsic that sums in f32.
    text = Matmul(m=16).mlir().replace("f32", "f16")
    (kernel,) = compiled(text).kernels
    assert (kernel.config_origin, kernel.planning.why) == ("planner", "IREE fails on it")

    (error,) = errors(text, configs="iree")
    assert error.message.startswith("IREE's own config for kernel")
    assert error.message.endswith("takes f32 there")
    assert "leave out --configs=iree" in error.notes[-1].message

    (error,) = errors(
        text, target=None, flags=["--iree-hal-target-device=amdgpu", "--iree-rocm-target=gfx90a"]
    )
    assert error.message.startswith("IREE's own config for kernel")
    assert "the planner cannot take it over" in error.notes[-1].message
