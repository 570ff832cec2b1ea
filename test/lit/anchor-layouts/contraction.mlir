// RUN: layout-opt --anchor-layouts --mlir-print-local-scope %s | FileCheck %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#other = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
!lhs = tensor<64x32xf16>
!rhs = tensor<32x128xf16>
!acc = tensor<64x128xf32>

// CHECK-LABEL: @operands_and_result
// CHECK-SAME: (%[[A:\w+]]: tensor<64x32xf16>, %[[B:\w+]]: tensor<32x128xf16>, %[[C:\w+]]: tensor<64x128xf32>)
// CHECK: %[[LHS:.+]] = iree_vector_ext.to_layout %[[A]]
// CHECK-SAME: <subgroup_tile = [2, 1], batch_tile = [2, 2], outer_tile = [1, 1], thread_tile = [16, 4], element_tile = [1, 4], subgroup_strides = [2, 0], thread_strides = [1, 16]>) :
// CHECK: %[[RHS:.+]] = iree_vector_ext.to_layout %[[B]]
// CHECK-SAME: <subgroup_tile = [1, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1], subgroup_strides = [0, 1], thread_strides = [16, 1]>) :
// CHECK: %[[ACC:.+]] = iree_vector_ext.to_layout %[[C]]
// CHECK-SAME: <subgroup_tile = [2, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1], subgroup_strides = [2, 1], thread_strides = [16, 1]>) :
// CHECK: %[[PRODUCT:.+]] = linalg.matmul {{.*}} ins(%[[LHS]], %[[RHS]] : {{.*}}) outs(%[[ACC]] :
// CHECK: %[[RESULT:.+]] = iree_vector_ext.to_layout %[[PRODUCT]]
// CHECK-SAME: <subgroup_tile = [2, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1], subgroup_strides = [2, 1], thread_strides = [16, 1]>) :
// CHECK: return %[[RESULT]]
func.func @operands_and_result(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

// CHECK-LABEL: @promoted_by_default
// CHECK: to_layout {{.*}}>) : tensor<64x32xf16>
// CHECK: to_layout {{.*}} <shared_memory_conversion = #iree_gpu.derived_thread_config> : tensor<32x128xf16>
// CHECK-NOT: shared_memory_conversion
func.func @promoted_by_default(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], promote_operands = [1]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

// CHECK-LABEL: @promotion_types
// CHECK: <shared_memory_conversion = #iree_gpu.derived_thread_config> : tensor<64x32xf16>
// CHECK: <shared_memory_conversion = #iree_gpu.use_global_load_dma> : tensor<32x128xf16>
func.func @promotion_types(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], promote_operands = [1, 0],
      promotion_types = [#iree_gpu.use_global_load_dma, #iree_gpu.derived_thread_config]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

// CHECK-LABEL: @col_major
// CHECK: linalg.matmul
// CHECK-NEXT: thread_tile = [16, 4], element_tile = [1, 4], subgroup_strides = [2, 1], thread_strides = [1, 16]
func.func @col_major(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16, col_major = true>, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

// CHECK-LABEL: @rounds_up
// CHECK: subgroup_tile = [2, 1], batch_tile = [2, 1], {{.*}} : tensor<48x8xf16>
func.func @rounds_up(%a: tensor<48x8xf16>, %b: tensor<8x128xf16>, %c: tensor<48x128xf32>) -> tensor<48x128xf32>
    attributes {translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : tensor<48x8xf16>, tensor<8x128xf16>) outs(%c : tensor<48x128xf32>) -> tensor<48x128xf32>
  return %0 : tensor<48x128xf32>
}

// CHECK-LABEL: @longer_k_run
// CHECK: batch_tile = [2, 1], outer_tile = [1, 1], thread_tile = [16, 4], element_tile = [1, 8]
// CHECK: batch_tile = [1, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [8, 1]
// CHECK: batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1]
func.func @longer_k_run(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {layout_passes.planned, translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], k_run = 8}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

// CHECK-LABEL: @shorter_k_run
// CHECK: batch_tile = [2, 2], outer_tile = [1, 2], thread_tile = [16, 4], element_tile = [1, 2]
// CHECK: batch_tile = [2, 4], outer_tile = [2, 1], thread_tile = [4, 16], element_tile = [2, 1]
func.func @shorter_k_run(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {layout_passes.planned, translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], k_run = 2}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

// CHECK-LABEL: @other_pipeline
// CHECK-NOT: to_layout
// CHECK: return
func.func @other_pipeline(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #other} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}
