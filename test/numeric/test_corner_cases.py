"""Programs that are rare, but that planned kernels must get right like any other."""

import numpy as np
import pytest
from devices import DEVICE, obtain, on_targets
from problems import Attention

pytestmark = pytest.mark.parametrize("target", [on_targets([Attention()])[0].values[1]])

PLANE = "affine_map<(a, b) -> (a, b)>"
PARALLEL = 'iterator_types = ["parallel", "parallel"]'


def maps(*operands):
    return ", ".join(f"affine_map<(m, n, k, s) -> ({', '.join(axes)})>" for axes in operands)


def attention(queries, keys, before="", mask=None, region="iree_linalg_ext.yield %score : f32", more=""):
    """Head size 16. `before` defines `%mask`, of elements `mask`, from the arguments `more`."""
    q, k = f"tensor<{queries}x16xf16>", f"tensor<{keys}x16xf16>"
    return f"""
func.func @main(%q: {q}, %k: {k}, %v: {k}{more}) -> {q} {{
  {before}
  %scale = arith.constant 0.25 : f16
  %empty = tensor.empty() : {q}
  %o = iree_linalg_ext.attention <{{
      indexing_maps = [{maps("mk", "sk", "sn", "", *["ms"][: bool(mask)], "mn")}]}}>
      ins(%q, %k, %v, %scale{", %mask" * bool(mask)}
          : {q}, {k}, {k}, f16{f", tensor<{queries}x{keys}x{mask}>" * bool(mask)}) outs(%empty : {q}) {{
  ^bb0(%score: f32):
    {region}
  }} -> {q}
  return %o : {q}
}}"""


def random(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(np.float16) for shape in shapes]


def scores_of(query, key):
    return query.astype(np.float64) @ key.T * 0.25


def attended(scores, value):
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ value / weights.sum(axis=1, keepdims=True)


def assert_close(result, expected):
    assert np.linalg.norm(result - expected) <= 2e-3 * np.linalg.norm(expected)


def test_split_cache_with_constants_in_the_score_region(target):
    region = """%cap = arith.constant 2.0 : f32
    %small = arith.divf %score, %cap : f32
    %bent = math.tanh %small : f32
    %capped = arith.mulf %bent, %cap : f32
    iree_linalg_ext.yield %capped : f32"""
    q, k, v = inputs = random((4, 16), (512, 16), (512, 16))
    (result,) = obtain(attention(4, 512, region=region), target).run(inputs, DEVICE)
    assert_close(result, attended(2 * np.tanh(scores_of(q, k) / 2), v))


def test_split_cache_with_two_results(target):
    half, single = "tensor<33x16xf16>", "tensor<33x16xf32>"
    text = attention(33, 512, f"%both:2 = flow.dispatch.region -> ({half}, {single}) {{")
    ends = f"""%added = arith.addf %o, %q : {half}
  %wide = arith.extf %o : {half} to {single}
  flow.return %added, %wide : {half}, {single}
  }}
  return %both#0, %both#1 : {half}, {single}"""
    text = text.replace(f") -> {half} {{", f") -> ({half}, {single}) {{").replace(f"return %o : {half}", ends)
    q, k, v = inputs = random((33, 16), (512, 16), (512, 16))
    added, wide = obtain(text, target).run(inputs, DEVICE)
    assert_close(added, attended(scores_of(q, k), v) + q)
    assert_close(wide, attended(scores_of(q, k), v))


def test_constant_mask_that_hides_everything(target):
    text = attention(20, 24, "%mask = arith.constant dense<false> : tensor<20x24xi1>", "i1")
    (result,) = obtain(text, target).run(random((20, 16), (24, 16), (24, 16)), DEVICE)
    assert not result.any()


def test_finite_causal_mask_with_a_negative_offset(target):
    before = f"""%blank = tensor.empty() : tensor<20x24xf32>
  %mask = linalg.generic {{indexing_maps = [{PLANE}], {PARALLEL}}} outs(%blank : tensor<20x24xf32>) {{
  ^bb0(%old: f32):
    %row = linalg.index 0 : index
    %key = linalg.index 1 : index
    %last = arith.addi %row, %offset : index
    %visible = arith.cmpi sle, %key, %last : index
    %zero = arith.constant 0.0 : f32
    %low = arith.constant -1.0e30 : f32
    %bias = arith.select %visible, %zero, %low : f32
    linalg.yield %bias : f32
  }} -> tensor<20x24xf32>"""
    q, k, v = inputs = random((20, 16), (24, 16), (24, 16))
    runnable = obtain(attention(20, 24, before, "f32", more=", %offset: index"), target)
    (result,) = runnable.run([*inputs, np.int64(-5)], DEVICE)
    assert_close(result, attended(scores_of(q, k) + np.where(np.tri(20, 24, -5), 0, -1e30), v))


def test_accumulating_in_place_with_a_second_result(target):
    a, c = "tensor<32x32xf16>", "tensor<32x32xf32>"
    text = f"""
func.func @main(%a: {a}, %b: {a}, %c: {c}) -> ({c}, {c}) {{
  %both:2 = flow.dispatch.region -> ({c}, {c}) {{
    %sum = linalg.matmul ins(%a, %b : {a}, {a}) outs(%c : {c}) -> {c}
    %negated = arith.negf %sum : {c}
    flow.return %sum, %negated : {c}, {c}
  }}
  return %both#0, %both#1 : {c}, {c}
}}"""
    lhs, rhs, start = random(*[(32, 32)] * 3)
    total, negated = obtain(text, target, kernel="mma").run([lhs, rhs, start.astype(np.float32)], DEVICE)
    assert_close(total, lhs.astype(np.float64) @ rhs + start)
    assert_close(negated, -total)


def online_attention(returned):
    q, k, acc, row = "tensor<16x16xf16>", "tensor<300x16xf16>", "tensor<16x16xf32>", "tensor<16xf32>"
    bias, types = "tensor<16x300xf16>", ", ".join([acc, row, row][i] for i in returned)
    return f"""
func.func @main(%q: {q}, %k: {k}, %v: {k}, %bias: {bias}) -> ({types}) {{
  %scale = arith.constant 0.25 : f16
  %acc = arith.constant dense<0.0> : {acc}
  %max = arith.constant dense<-3.40282347E+38> : {row}
  %sum = arith.constant dense<0.0> : {row}
  %o:3 = iree_linalg_ext.online_attention <{{
      indexing_maps = [{maps("mk", "sk", "sn", "", "ms", "mn", *"mm")}]}}>
      ins(%q, %k, %v, %scale, %bias : {q}, {k}, {k}, f16, {bias})
      outs(%acc, %max, %sum : {acc}, {row}, {row}) {{
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  }} -> {acc}, {row}, {row}
  return {", ".join(f"%o#{i}" for i in returned)} : {types}
}}"""


def test_online_attention_whose_maximum_is_not_used(target):
    q, k, v = random((16, 16), (300, 16), (300, 16))
    bias = np.broadcast_to(np.linspace(0, 3, 300), (16, 300)).astype(np.float16)
    scores = scores_of(q, k) + bias
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weighted, total = obtain(online_attention([0, 2]), target).run([q, k, v, bias], DEVICE)
    assert_close(total, weights.sum(axis=1))
    assert_close(weighted, weights @ v)


@pytest.mark.filterwarnings("error::layout_passes.pipelines.errors.CompileWarning")
def test_online_attention_whose_values_are_not_used(target):
    inputs = random((16, 16), (300, 16), (300, 16), (16, 300))
    scores = scores_of(*inputs[:2]) + inputs[3]
    maximum, total = obtain(online_attention([1, 2]), target).run(inputs, DEVICE)
    assert_close(maximum / np.log2(np.e) + np.log(total), np.log(np.exp(scores).sum(axis=1)))


def test_online_attention_keeps_the_maximum_of_an_empty_row_finite(target):
    inputs = random((16, 16), (300, 16), (300, 16), (16, 300))
    inputs[3][0] = -np.inf
    _, maximum, total = obtain(online_attention([0, 1, 2]), target).run(inputs, DEVICE)
    assert (maximum[0], total[0]) == (np.finfo(np.float32).min, 0)
    assert_close(maximum[1:], (scores_of(*inputs[:2]) + inputs[3])[1:].max(axis=1) * np.log2(np.e))


def test_computed_operand_in_a_tile_smaller_than_the_workgroup(target):
    a, b, c = "tensor<19x33xf16>", "tensor<33x21xf32>", "tensor<19x21xf32>"
    text = f"""
func.func @main(%a: {a}, %b: {b}) -> {c} {{
  %zeros = arith.constant dense<0.0> : {c}
  %product = linalg.matmul ins(%a, %b : {a}, {b}) outs(%zeros : {c}) -> {c}
  return %product : {c}
}}"""
    lhs, rhs = random((19, 33), (33, 21))
    (result,) = obtain(text, target, kernel="tile").run([lhs, rhs.astype(np.float32)], DEVICE)
    assert_close(result, lhs.astype(np.float64) @ rhs)


def test_fused_result_that_does_not_depend_on_the_attention(target):
    q = "tensor<4x16xf16>"
    consumer = f"""%r:2 = linalg.generic {{indexing_maps = [{", ".join([PLANE] * 4)}], {PARALLEL}}}
      ins(%o, %x : {q}, {q}) outs(%empty, %empty : {q}, {q}) {{
  ^bb0(%attended: f16, %other: f16, %old: f16, %older: f16):
    %square = arith.mulf %other, %other : f16
    %sum = arith.addf %attended, %square : f16
    linalg.yield %sum, %square : f16, f16
  }} -> ({q}, {q})
  return %r#0, %r#1 : {q}, {q}"""
    text = attention(4, 60, more=f", %x: {q}").replace(f"-> {q} {{", f"-> ({q}, {q}) {{")
    query, key, value, x = inputs = random((4, 16), (60, 16), (60, 16), (4, 16))
    total, square = obtain(text.replace(f"return %o : {q}", consumer), target).run(inputs, DEVICE)
    assert_close(square, x * x)
    assert_close(total, attended(scores_of(query, key), value) + x * x)
