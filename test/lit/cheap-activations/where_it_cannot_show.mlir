// RUN: layout-opt --target=gfx942 --cheap-activations %s | FileCheck %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [64, 1, 1] subgroup_size = 64>
#same = affine_map<(m, n) -> (m, n)>
#elementwise = {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
!tile = tensor<16x32xf32>

// Adding 1 drops the bits that the cheap form gets wrong. A tanh that is stored as f32 keeps them.
// CHECK: linalg.generic
// CHECK-NOT: math.erf
// CHECK: math.exp2
// CHECK: linalg.generic
// CHECK: math.tanh
func.func @activations(%tile: !tile) attributes {layout_passes.planned, translation_info = #launch} {
  %one = arith.constant 1.0 : f32
  %shifted = linalg.generic #elementwise ins(%tile : !tile) outs(%tile : !tile) {
  ^bb0(%x: f32, %old: f32):
    %erf = math.erf %x : f32
    %y = arith.addf %erf, %one : f32
    linalg.yield %y : f32
  } -> !tile
  %exact = linalg.generic #elementwise ins(%tile : !tile) outs(%tile : !tile) {
  ^bb0(%x: f32, %old: f32):
    %y = math.tanh %x : f32
    linalg.yield %y : f32
  } -> !tile
  return
}
