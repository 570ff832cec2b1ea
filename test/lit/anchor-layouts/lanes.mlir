// RUN: layout-opt --anchor-layouts --verify-layouts --mlir-print-local-scope %s | FileCheck %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>

// CHECK-LABEL: @matvec
// CHECK: <subgroup_tile = [4, 1], batch_tile = [2, 2], outer_tile = [1, 1], thread_tile = [1, 64], element_tile = [1, 8], subgroup_strides = [1, 0], thread_strides = [0, 1]>
// CHECK: <subgroup_tile = [1], batch_tile = [2], outer_tile = [1], thread_tile = [64], element_tile = [8], subgroup_strides = [0], thread_strides = [1]>
// CHECK: <subgroup_tile = [4], batch_tile = [2], outer_tile = [1], thread_tile = [1], element_tile = [1], subgroup_strides = [1], thread_strides = [0]>
// CHECK: linalg.matvec
// CHECK: <subgroup_tile = [4], batch_tile = [2], outer_tile = [1], thread_tile = [1], element_tile = [1], subgroup_strides = [1], thread_strides = [0]>
func.func @matvec(%a: tensor<8x1024xf16>, %b: tensor<1024xf16>, %c: tensor<8xf32>) -> tensor<8xf32>
    attributes {translation_info = #launch} {
  %0 = linalg.matvec {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[4, 1], [0, 1]], lane_basis = [[1, 64], [0, 1]], thread = [0, 8]}>}
      ins(%a, %b : tensor<8x1024xf16>, tensor<1024xf16>) outs(%c : tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @derived_copy
// CHECK-NOT: to_layout
// CHECK: linalg.copy
// CHECK-NEXT: <subgroup_tile = [1, 1], batch_tile = [2, 1], outer_tile = [1, 1], thread_tile = [32, 8], element_tile = [1, 8], subgroup_strides = [0, 0], thread_strides = [8, 1]>
func.func @derived_copy(%a: tensor<64x64xf16>, %b: tensor<64x64xf16>) -> tensor<64x64xf16>
    attributes {translation_info = #launch} {
  %0 = linalg.copy {lowering_config = #iree_gpu.derived_thread_config}
      ins(%a : tensor<64x64xf16>) outs(%b : tensor<64x64xf16>) -> tensor<64x64xf16>
  return %0 : tensor<64x64xf16>
}

// CHECK-LABEL: @scan
// CHECK: thread_tile = [1, 64], element_tile = [1, 2]
// CHECK: thread_tile = [1, 64], element_tile = [1, 2]
// CHECK: subgroup_tile = [4], batch_tile = [1]
// CHECK: %[[SCAN:.+]]:2 = iree_linalg_ext.scan
// CHECK: to_layout %[[SCAN]]#0
// CHECK: to_layout %[[SCAN]]#1
func.func @scan(%in: tensor<4x128xf32>, %out: tensor<4x128xf32>, %sum: tensor<4xf32>) -> tensor<4x128xf32>
    attributes {translation_info = #launch} {
  %0:2 = iree_linalg_ext.scan {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[4, 1], [0, 1]], lane_basis = [[1, 64], [0, 1]], thread = [0, 2]}>}
      dimension(1) inclusive(true) ins(%in : tensor<4x128xf32>) outs(%out, %sum : tensor<4x128xf32>, tensor<4xf32>) {
  ^bb0(%x: f32, %y: f32):
    %total = arith.addf %x, %y : f32
    iree_linalg_ext.yield %total : f32
  } -> tensor<4x128xf32>, tensor<4xf32>
  return %0#0 : tensor<4x128xf32>
}

// CHECK-LABEL: @dynamic_with_a_bound
// CHECK-NOT: alloca
// CHECK: linalg.copy
// CHECK-NEXT: batch_tile = [3, 1], outer_tile = [1, 1], thread_tile = [32, 8], element_tile = [1, 8]
func.func @dynamic_with_a_bound(%in: tensor<?x64xf16>, %rows: index) -> tensor<?x64xf16>
    attributes {translation_info = #launch} {
  %size = affine.min affine_map<(d0) -> (d0, 96)>(%rows)
  %tile = tensor.extract_slice %in[0, 0] [%size, 64] [1, 1] : tensor<?x64xf16> to tensor<?x64xf16>
  %0 = linalg.copy {lowering_config = #iree_gpu.derived_thread_config}
      ins(%tile : tensor<?x64xf16>) outs(%tile : tensor<?x64xf16>) -> tensor<?x64xf16>
  return %0 : tensor<?x64xf16>
}
