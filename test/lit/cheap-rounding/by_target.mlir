// RUN: layout-opt --target=gfx942 --cheap-rounding %s | FileCheck %s --check-prefixes=CHECK,CHEAP
// RUN: layout-opt --target=gfx950 --cheap-rounding %s | FileCheck %s --check-prefixes=CHECK,CONVERTS

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [64, 1, 1] subgroup_size = 64>
#same = affine_map<(m, n) -> (m, n)>
#elementwise = {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
!scores = tensor<16x32xf32>
!narrow = tensor<16x32xbf16>
!rows = tensor<16xf32>

// Only weights are rounded cheaply, and only where no instruction converts.
// CHECK: "layout_passes.softmax_step"
// CHEAP: arith.constant 32768 : i32
// CHEAP: arith.shrui
// CHEAP: arith.bitcast %{{.+}} : i16 to bf16
// CONVERTS: arith.truncf
// CHECK: linalg.generic
// CHECK: arith.truncf
func.func @step(%scores: !scores, %maximum: !rows, %total: !rows, %sums: !scores, %blank: !narrow)
    attributes {layout_passes.planned, translation_info = #launch} {
  %one = arith.constant 1.0 : f32
  %zero = arith.constant 0.0 : f32
  %0:4 = "layout_passes.softmax_step"(%scores, %one, %one, %zero, %zero, %maximum, %total, %sums) {lean = false, lazy = false}
      : (!scores, f32, f32, f32, f32, !rows, !rows, !scores) -> (!scores, !rows, !rows, !scores)
  %weights = linalg.generic #elementwise ins(%0#0 : !scores) outs(%blank : !narrow) {
  ^bb0(%x: f32, %old: bf16):
    %y = arith.truncf %x : f32 to bf16
    linalg.yield %y : bf16
  } -> !narrow
  %result = linalg.generic #elementwise ins(%0#3 : !scores) outs(%blank : !narrow) {
  ^bb0(%x: f32, %old: bf16):
    %y = arith.truncf %x : f32 to bf16
    linalg.yield %y : bf16
  } -> !narrow
  return
}
