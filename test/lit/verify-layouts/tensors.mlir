// RUN: layout-opt --verify-layouts --verify-diagnostics %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
#lhs = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 1], batch_tile = [2, 2], outer_tile = [1, 1], thread_tile = [16, 4], element_tile = [1, 4],
  subgroup_strides = [2, 0], thread_strides = [1, 16]>
#rhs = #iree_vector_ext.nested_layout<
  subgroup_tile = [1, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1],
  subgroup_strides = [0, 1], thread_strides = [16, 1]>
#acc = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1],
  subgroup_strides = [2, 1], thread_strides = [16, 1]>
#long_runs = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 1], batch_tile = [2, 1], outer_tile = [1, 1], thread_tile = [16, 4], element_tile = [1, 8],
  subgroup_strides = [2, 0], thread_strides = [1, 16]>
#swapped_subgroups = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1],
  subgroup_strides = [1, 2], thread_strides = [16, 1]>
#split_k = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 2], batch_tile = [2, 1], outer_tile = [1, 1], thread_tile = [16, 4], element_tile = [1, 4],
  subgroup_strides = [2, 1], thread_strides = [1, 16]>
!lhs = tensor<64x32xf16>
!rhs = tensor<32x128xf16>
!acc = tensor<64x128xf32>

func.func @fits(%a: !lhs, %b: !rhs, %c: !acc) -> !acc attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : !lhs
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : !rhs
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : !acc
  %product = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%lhs, %rhs : !lhs, !rhs) outs(%acc : !acc) -> !acc
  %result = iree_vector_ext.to_layout %product to layout(#acc) : !acc
  return %result : !acc
}

func.func @no_config(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{it has no lowering_config to derive one from}}
  %0 = linalg.matmul
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @not_anchored(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{run anchor-layouts while it is a linalg op}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @host_code_needs_no_layout(%a: !lhs, %b: !rhs, %c: !acc) -> !acc {
  %0 = linalg.matmul
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @operand_bypasses(%a: !lhs, %b: !rhs, %c: !acc) -> !acc attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : !lhs
  // expected-note @below {{the op bypasses it}}
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : !rhs
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : !acc
  // expected-error @below {{the rhs of this linalg.matmul is not connected to a layout anchor}}
  %product = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%lhs, %b : !lhs, !rhs) outs(%acc : !acc) -> !acc
  %result = iree_vector_ext.to_layout %product to layout(#acc) : !acc
  return %result : !acc
}

func.func @result_bypasses(%a: !lhs, %b: !rhs, %c: !acc) -> !acc attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : !lhs
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : !rhs
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : !acc
  // expected-error @below {{the result of this linalg.matmul is used without passing through its layout anchor}}
  %product = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%lhs, %rhs : !lhs, !rhs) outs(%acc : !acc) -> !acc
  %result = iree_vector_ext.to_layout %product to layout(#acc) : !acc
  return %product : !acc
}

func.func @not_the_intrinsics(%a: !lhs, %b: !rhs, %c: !acc) -> !acc attributes {translation_info = #launch} {
  // expected-note @below {{the lhs is anchored as}}
  %lhs = iree_vector_ext.to_layout %a to layout(#long_runs) : !lhs
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : !rhs
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : !acc
  // expected-error @below {{along K it has 4 lanes (thread stride 16) x 8 elements in a lane, but the intrinsic needs whole steps of 4 lanes (thread stride 16) x 4 elements in a lane}}
  %product = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%lhs, %rhs : !lhs, !rhs) outs(%acc : !acc) -> !acc
  %result = iree_vector_ext.to_layout %product to layout(#acc) : !acc
  return %result : !acc
}

func.func @k_run_on_one_side(%a: !lhs, %b: !rhs, %c: !acc) -> !acc attributes {layout_passes.planned, translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#long_runs) : !lhs
  // expected-note @below {{the rhs is anchored as}}
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : !rhs
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : !acc
  // expected-error @below {{the layout of the rhs is not that of the intrinsic}}
  %product = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], k_run = 8}>}
      ins(%lhs, %rhs : !lhs, !rhs) outs(%acc : !acc) -> !acc
  %result = iree_vector_ext.to_layout %product to layout(#acc) : !acc
  return %result : !acc
}

func.func @subgroups_share_k(%a: !lhs, %b: !rhs, %c: !acc) -> !acc attributes {translation_info = #launch} {
  // expected-note @below {{the lhs is anchored as}}
  %lhs = iree_vector_ext.to_layout %a to layout(#split_k) : !lhs
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : !rhs
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : !acc
  // expected-error @below {{the layout of the lhs splits the reduction K over 2 subgroups}}
  %product = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%lhs, %rhs : !lhs, !rhs) outs(%acc : !acc) -> !acc
  %result = iree_vector_ext.to_layout %product to layout(#acc) : !acc
  return %result : !acc
}

func.func @result_disagrees(%a: !lhs, %b: !rhs, %c: !acc) -> !acc attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : !lhs
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : !rhs
  // expected-note @below {{the accumulator is anchored as}}
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : !acc
  // expected-error @below {{along M: the accumulator has 2 subgroups (stride 2) x 32 elements, but the result has 2 subgroups (stride 1) x 32 elements}}
  // expected-error @below {{along N: the accumulator has 2 subgroups (stride 1)}}
  %product = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%lhs, %rhs : !lhs, !rhs) outs(%acc : !acc) -> !acc
  // expected-note @below {{the result is anchored as}}
  %result = iree_vector_ext.to_layout %product to layout(#swapped_subgroups) : !acc
  return %result : !acc
}

func.func @meaningless(%a: tensor<64xf32>) -> tensor<64xf32> attributes {translation_info = #launch} {
  // expected-error @below {{thread_tile is 64 in dimension 0, so thread_strides must not be 0}}
  %0 = iree_vector_ext.to_layout %a to layout(#iree_vector_ext.nested_layout<
      subgroup_tile = [1], batch_tile = [1], outer_tile = [1], thread_tile = [64],
      element_tile = [1], subgroup_strides = [0], thread_strides = [0]>) : tensor<64xf32>
  return %0 : tensor<64xf32>
}

func.func @too_small(%a: tensor<128xf32>) -> tensor<128xf32> attributes {translation_info = #launch} {
  // expected-error @below {{this layout covers [64], which is less than its tensor<128xf32>}}
  %0 = iree_vector_ext.to_layout %a to layout(#iree_vector_ext.nested_layout<
      subgroup_tile = [1], batch_tile = [1], outer_tile = [1], thread_tile = [64],
      element_tile = [1], subgroup_strides = [0], thread_strides = [1]>) : tensor<128xf32>
  return %0 : tensor<128xf32>
}

func.func @overlapping(%a: tensor<8x8xf32>) -> tensor<8x8xf32> attributes {translation_info = #launch} {
  // expected-error @below {{thread_tile [8, 8] overlaps itself with thread_strides [1, 1]}}
  %0 = iree_vector_ext.to_layout %a to layout(#iree_vector_ext.nested_layout<
      subgroup_tile = [1, 1], batch_tile = [1, 1], outer_tile = [1, 1], thread_tile = [8, 8],
      element_tile = [1, 1], subgroup_strides = [0, 0], thread_strides = [1, 1]>) : tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}

func.func @too_many_subgroups(%a: tensor<8xf32>) -> tensor<8xf32> attributes {translation_info = #launch} {
  // expected-error @below {{needs 8 subgroups, but a workgroup of 256 threads has 4}}
  %0 = iree_vector_ext.to_layout %a to layout(#iree_vector_ext.nested_layout<
      subgroup_tile = [8], batch_tile = [1], outer_tile = [1], thread_tile = [1],
      element_tile = [1], subgroup_strides = [1], thread_strides = [0]>) : tensor<8xf32>
  return %0 : tensor<8xf32>
}

func.func @too_many_lanes(%a: tensor<256xf32>) -> tensor<256xf32> attributes {translation_info = #launch} {
  // expected-error @below {{needs 128 lanes, but the launch has 64}}
  %0 = iree_vector_ext.to_layout %a to layout(#iree_vector_ext.nested_layout<
      subgroup_tile = [2], batch_tile = [1], outer_tile = [1], thread_tile = [128],
      element_tile = [1], subgroup_strides = [1], thread_strides = [1]>) : tensor<256xf32>
  return %0 : tensor<256xf32>
}

func.func @lanes_across_the_workgroup(%a: tensor<256xf32>) -> tensor<256xf32> attributes {translation_info = #launch} {
  %0 = iree_vector_ext.to_layout %a to layout(#iree_vector_ext.nested_layout<
      subgroup_tile = [1], batch_tile = [1], outer_tile = [1], thread_tile = [256],
      element_tile = [1], subgroup_strides = [0], thread_strides = [1]>) : tensor<256xf32>
  return %0 : tensor<256xf32>
}

func.func @no_launch(%a: tensor<64xf32>) -> tensor<64xf32> {
  // expected-error @below {{uses layouts but has no translation_info}}
  %0 = iree_vector_ext.to_layout %a to layout(#iree_vector_ext.nested_layout<
      subgroup_tile = [1], batch_tile = [1], outer_tile = [1], thread_tile = [64],
      element_tile = [1], subgroup_strides = [0], thread_strides = [1]>) : tensor<64xf32>
  return %0 : tensor<64xf32>
}
