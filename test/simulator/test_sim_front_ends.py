"""Running and checking torch and ONNX programs, written out so that no framework is needed."""

import numpy as np
import pytest
from mlir_text import elementwise, function, normal, reference

from layout_passes.pipelines import CompileWarning, LayoutError, RunError, Runnable


def model(argument, result, body, resources="", opset=None):
    """@main takes %x and gives %r. A type is written as in `[4],f32`."""
    given, returned = f"!torch.vtensor<{argument}>", f"!torch.vtensor<{result}>"
    attributes = f"attributes {{torch.onnx_meta.opset_version = {opset} : si64}}" if opset else ""
    return f"""func.func @main(%x: {given}) -> {returned} {attributes} {{
        {body.replace("IN", given).replace("OUT", returned)}
        return %r : {returned}
      }}
      {{-# dialect_resources: {{builtin: {{{resources}}}}} #-}}"""


def test_a_type_that_iree_would_misread_is_refused_with_a_remedy_that_works():
    text = model("[4],f64", "[4],f64", "%r = torch.aten.neg %x : IN -> OUT")
    remedy, x = "--iree-input-demote-f64-to-f32=false", normal(4, dtype="f8")
    with pytest.raises(LayoutError, match=remedy):
        Runnable.from_string(text, target="gfx942")
    with pytest.warns(CompileWarning, match=remedy), pytest.raises(RunError, match="changed its type"):
        Runnable.from_string(text, target="gfx942", configs="iree").run([x])
    assert (Runnable.from_string(text, target="gfx942", iree_flags=[remedy]).run([x])[0] == -x).all()
    with pytest.raises(LayoutError, match="--iree-input-demote-i64-to-i32=false"):
        flags = ["--iree-input-demote-i64-to-i32"]
        Runnable.from_string(text.replace("f64", "si64"), target="gfx942", iree_flags=flags)


def test_only_a_result_that_passes_through_f16_gets_its_tolerance():
    through_f16 = """%h = arith.truncf %a : f32 to f16
        %square = arith.mulf %h, %h : f16
        %r = arith.extf %square : f16 to f32"""
    inputs = {"x": "64xf32"}
    text = function(
        inputs,
        {"rough": "64xf32", "fine": "64xf32"},
        elementwise("rough", inputs, "64xf32", through_f16),
        elementwise("fine", inputs, "64xf32", "%r = arith.mulf %a, %a : f32"),
    )
    x = normal(64, dtype="f4")
    results = [np.square(x.astype("f2")).astype("f4")] * 2
    rough, fine = Runnable.from_string(text, target="gfx942").check([x], results)
    assert rough.ok and not fine.ok


@pytest.mark.parametrize(
    ("attributes", "result", "expected"),
    [
        ("torch.onnx.axes = [-1 : si64]", "[2,1],f32", [[200 + np.log(2)], [-np.inf]]),
        ("torch.onnx.keepdims = 0 : si64", "[],f32", 200 + np.log(2)),
    ],
)
def test_onnx_log_sum_exp_does_not_overflow(attributes, result, expected):
    body = f'%r = torch.operator "onnx.ReduceLogSumExp"(%x) {{{attributes}}} : (IN) -> OUT'
    (got,) = reference(model("[2,2],f32", result, body, opset=13), np.float32([[200, 200], [-np.inf] * 2]))
    np.testing.assert_allclose(got, np.float32(expected), 1e-6, strict=True)


def test_an_empty_onnx_initializer():
    body = """%empty = torch.operator "onnx.Constant"()
            {torch.onnx.value = dense_resource<empty> : tensor<0xf32>} : () -> !torch.vtensor<[0],f32>
        %r = torch.operator "onnx.Concat"(%x, %empty) {torch.onnx.axis = 0 : si64}
            : (IN, !torch.vtensor<[0],f32>) -> OUT"""
    x = normal(4, dtype="f4")
    assert (reference(model("[4],f32", "[4],f32", body, 'empty: "0x08000000"', opset=18), x)[0] == x).all()
