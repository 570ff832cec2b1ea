// RUN: layout-opt --verify-configs --verify-diagnostics %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#no_size = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  subgroup_size = 64>
#other = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
!lhs = tensor<64x32xf16>
!rhs = tensor<32x128xf16>
!acc = tensor<64x128xf32>

func.func @fits(%a: !lhs, %b: !rhs, %c: !acc) -> !acc {
  %0 = linalg.matmul {compilation_info = #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>,
      translation_info = #launch>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @config(%a: !lhs, %b: !rhs, %c: !acc) -> !acc {
  // expected-error @below {{has no subgroup_basis}}
  %0 = linalg.matmul {compilation_info = #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma}>,
      translation_info = #launch>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @launch(%a: !lhs, %b: !rhs, %c: !acc) -> !acc {
  // expected-error @below {{has no workgroup_size}}
  %0 = linalg.matmul {compilation_info = #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>,
      translation_info = #no_size>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @other_pipeline(%a: !lhs, %b: !rhs, %c: !acc) -> !acc {
  %0 = linalg.matmul {compilation_info = #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup = [2, 2, 0]}>,
      translation_info = #other>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @other_attribute(%a: !lhs, %b: !rhs, %c: !acc) -> !acc {
  // expected-error @below {{write #iree_codegen.compilation_info}}
  %0 = linalg.matmul {compilation_info = #launch}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @convolution_is_tiled_into_a_contraction(%a: tensor<1x34x34x16xf16>, %b: tensor<3x3x16x64xf16>, %c: tensor<1x32x32x64xf32>) -> tensor<1x32x32x64xf32>
    attributes {translation_info = #launch} {
  %0 = linalg.conv_2d_nhwc_hwcf {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[1, 1, 1, 4, 1, 1, 1], [0, 1, 2, 3, 4, 5, 6]]}>}
      ins(%a, %b : tensor<1x34x34x16xf16>, tensor<3x3x16x64xf16>) outs(%c : tensor<1x32x32x64xf32>) -> tensor<1x32x32x64xf32>
  return %0 : tensor<1x32x32x64xf32>
}
