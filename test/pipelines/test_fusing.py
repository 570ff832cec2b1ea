"""When the driver fuses attention that is spelt out, and what it does where it must not."""

import json

import pytest
from support.arrays import assert_close, random_arrays
from support.reference import attend

from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.running.runnable import compile_runnable
from layout_passes.pipelines.source import make_source

PROGRAM = """
!t = tensor<32x32xf32>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {
  %zeros = arith.constant dense<0.0> : !t
  %empty = tensor.empty() : !t
  %turned = linalg.transpose ins(%k : !t) outs(%empty : !t) permutation = [1, 0]
  %scores = linalg.matmul ins(%q, %turned : !t, !t) outs(%zeros : !t) -> !t
  %weights = linalg.softmax dimension(1) ins(%scores : !t) outs(%empty : !t) -> !t
  %result = linalg.matmul ins(%weights, %v : !t, !t) outs(%zeros : !t) -> !t
  return %result : !t
}
"""


def compiled(text=PROGRAM, edit_stages=None, **fields):
    """Whether it was fused, and the warnings."""
    options = CompileOptions(target="gfx942", **fields)
    runnable, result = compile_runnable(make_source(text), options, edit_stages=edit_stages)
    inputs = [each.astype("float32") for each in random_arrays(*[(32, 32)] * 3)]
    assert_close(runnable.run(inputs)[0], attend(*inputs, scale=1).output)
    return any("attention" in each.name for each in result.kernels), [
        each.message for each in result.warnings
    ]


def test_it_is_fused_by_default():
    assert compiled() == (True, [])


@pytest.mark.parametrize("fields", [{"configs": "iree"}, {"disabled_passes": ["fuse-attention"]}])
def test_it_is_warned_of_where_fusing_is_off(fields):
    is_fused, (warning,) = compiled(**fields)
    assert not is_fused
    assert "let fuse-attention run" in warning


def test_f32_weights_are_not_rounded_to_the_type_of_the_values():
    text = PROGRAM.replace("%v: !t", "%v: tensor<32x32xbf16>").replace(
        "%v : !t, !t", "%v : !t, tensor<32x32xbf16>"
    )
    _, result = compile_runnable(make_source(text), CompileOptions(target="gfx942"))
    assert any("would be rounded to bf16" in each.message for each in result.warnings)


def test_an_older_plan_file_gets_the_kernels_that_it_names(tmp_path):
    old, again = tmp_path / "old.json", tmp_path / "again.json"
    compiled(kernel="mma", disabled_passes=["fuse-attention"], emit_plan=old)
    old.write_text(json.dumps(json.loads(old.read_text()) | {"version": 1}))
    assert not compiled(plan=old, emit_plan=again)[0]
    assert not compiled(plan=again)[0]


def with_short_heads_only(stages):
    """Runs in the worker. It sets a limit of the planner's that `fuse-attention` does not know."""
    from layout_passes.formula import structure

    structure.LARGEST_HEAD = 16
    return stages


def test_an_attention_that_cannot_be_planned_stays_spelt_out():
    is_fused, (warning,) = compiled(edit_stages=with_short_heads_only)
    assert not is_fused
    assert "cannot be planned as one kernel" in warning
