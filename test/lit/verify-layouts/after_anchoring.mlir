// One run reports the mistakes of both passes, each once.
// RUN: layout-opt --anchor-layouts --verify-layouts --verify-diagnostics %s

#target = #hal.executable.target<"rocm", "rocm-hsaco-fb", {iree_codegen.target_info = #iree_gpu.target<
  arch = "gfx942", features = "", wgp = <compute = fp32|fp16, storage = b32|b16, subgroup = shuffle,
    mma = [<MFMA_F32_16x16x16_F16>, <MFMA_F32_16x16x16_BF16>, <MFMA_I32_16x16x32_I8>],
    subgroup_size_choices = [64], max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,
    max_workgroup_memory_bytes = 65536, max_workgroup_counts = [65535, 65535, 65535]>>}>
#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
!lhs = tensor<64x32xf16>
!rhs = tensor<32x128xf16>
!acc = tensor<64x128xf32>

func.func @malformed(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{has no subgroup_basis}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @shared_memory(%a: tensor<64x256xf16>, %b: tensor<256x128xf16>, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{take 98304 bytes of shared memory (32768 for the lhs, 65536 for the rhs), but gfx942 has 65536}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], promote_operands = [0, 1]}>}
      ins(%a, %b : tensor<64x256xf16>, tensor<256x128xf16>) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @shared_memory_exactly_full(%a: tensor<64x256xf16>, %b: tensor<256x128xf16>, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], promote_operands = [1]}>}
      ins(%a, %b : tensor<64x256xf16>, tensor<256x128xf16>) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @planned_kernels_count_their_own(%a: tensor<64x256xf16>, %b: tensor<256x128xf16>, %c: !acc) -> !acc
    attributes {layout_passes.planned, hal.executable.target = #target, translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], promote_operands = [0, 1], k_run = 8}>}
      ins(%a, %b : tensor<64x256xf16>, tensor<256x128xf16>) outs(%c : !acc) -> !acc
  return %0 : !acc
}
