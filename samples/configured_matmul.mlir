// A matmul with a config of its own, for gfx942: each workgroup of 2x2 subgroups computes a 64x64 tile.
#config = #iree_gpu.lowering_config<{
  workgroup = [64, 64, 0],
  reduction = [0, 0, 32],
  mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>,
  subgroup_basis = [[2, 2, 1], [0, 1, 2]],
  promote_operands = [0, 1]}>
#launch = #iree_codegen.translation_info<
  pipeline = #iree_gpu.pipeline<VectorDistribute> workgroup_size = [256, 1, 1] subgroup_size = 64>
#compilation = #iree_codegen.compilation_info<lowering_config = #config, translation_info = #launch>

func.func @main(%a: tensor<256x128xf16>, %b: tensor<128x512xf16>) -> tensor<256x512xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<256x512xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<256x512xf32>) -> tensor<256x512xf32>
  %product = linalg.matmul {compilation_info = #compilation}
      ins(%a, %b : tensor<256x128xf16>, tensor<128x512xf16>)
      outs(%zeros : tensor<256x512xf32>) -> tensor<256x512xf32>
  return %product : tensor<256x512xf32>
}
