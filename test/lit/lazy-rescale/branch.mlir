// RUN: layout-opt --target=gfx1201 --lazy-rescale --expand-softmax %s | FileCheck %s
// RUN: layout-opt --target=sm_80 --lazy-rescale --expand-softmax %s | FileCheck %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [32, 1, 1] subgroup_size = 32>
!scores = tensor<16x32xf32>
!rows = tensor<16xf32>

// Maxima cross lanes, and the sums are rescaled, only in the branch.
// CHECK: %[[SHARES:.+]] = "layout_passes.reduce_within_lanes"{{.*}}kind = "max"
// CHECK: arith.cmpf ogt
// CHECK: %[[GREW:.+]] = "layout_passes.any_in_subgroup"
// CHECK: scf.if %[[GREW]]
// CHECK-NEXT: "layout_passes.reduce_across_lanes"(%[[SHARES]])
// CHECK: math.exp2
// CHECK: scf.yield {{.*}}%arg1, %arg2, %arg3
func.func @step(%scores: !scores, %maximum: !rows, %total: !rows, %sums: !scores)
    attributes {layout_passes.planned, translation_info = #launch} {
  %scale = arith.constant 0.25 : f32
  %one = arith.constant 1.0 : f32
  %zero = arith.constant 0.0 : f32
  %slack = arith.constant 6.0 : f32
  %0:4 = "layout_passes.softmax_step"(%scores, %scale, %one, %zero, %slack, %maximum, %total, %sums) {lean = false, lazy = false}
      : (!scores, f32, f32, f32, f32, !rows, !rows, !scores) -> (!scores, !rows, !rows, !scores)
  return
}
