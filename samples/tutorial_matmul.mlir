// The contraction of docs/tutorial.md, for gfx942: one workgroup of two subgroups computes all of it.
#config = #iree_gpu.lowering_config<{
  workgroup = [32, 32, 0],
  reduction = [0, 0, 32],
  mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>,
  subgroup_basis = [[2, 1, 1], [0, 1, 2]],
  promote_operands = [0, 1]}>
#launch = #iree_codegen.translation_info<
  pipeline = #iree_gpu.pipeline<VectorDistribute> workgroup_size = [128, 1, 1] subgroup_size = 64>
#compilation = #iree_codegen.compilation_info<lowering_config = #config, translation_info = #launch>

func.func @main(%a: tensor<32x64xf16>, %b: tensor<32x64xf16>) -> tensor<32x32xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<32x32xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<32x32xf32>) -> tensor<32x32xf32>
  %c = linalg.matmul
      indexing_maps = [affine_map<(i, j, k) -> (i, k)>,
                       affine_map<(i, j, k) -> (j, k)>,
                       affine_map<(i, j, k) -> (i, j)>]
      {compilation_info = #compilation}
      ins(%a, %b : tensor<32x64xf16>, tensor<32x64xf16>)
      outs(%zeros : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %c : tensor<32x32xf32>
}
