// RUN: layout-opt --verify-configs --verify-diagnostics %s

#target = #hal.executable.target<"rocm", "rocm-hsaco-fb", {iree_codegen.target_info = #iree_gpu.target<
  arch = "gfx950", features = "", wgp = <compute = fp32|fp16, storage = b32|b16, subgroup = shuffle,
    mma = [<MFMA_F32_16x16x16_F16>, <MFMA_I32_16x16x32_I8>], subgroup_size_choices = [64],
    max_workgroup_sizes = [1024, 1024, 1024], max_thread_count_per_workgroup = 1024,
    max_workgroup_memory_bytes = 65536, max_workgroup_counts = [65535, 65535, 65535]>>}>
#fused = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
  workgroup_size = [128, 1, 1] subgroup_size = 64>
#igemm = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
  workgroup_size = [128, 1, 1] subgroup_size = 64, {gpu_pipeline_options = #iree_gpu.pipeline_options<use_igemm_convolution = true>}>
#unpadded = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
  workgroup_size = [128, 1, 1] subgroup_size = 64,
  {gpu_pipeline_options = #iree_gpu.pipeline_options<no_reduce_shared_memory_bank_conflicts = true>}>
#partial_wave = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
  workgroup_size = [96, 1, 1] subgroup_size = 64>
#no_sizes = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>>
#huge = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<Distribute>
  workgroup_size = [64, 32, 1]>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
!lhs = tensor<128x64xf16>
!rhs = tensor<64x128xf16>
!acc = tensor<128x128xf32>
!image = tensor<2x18x18x32xf16>
!filter = tensor<3x3x32x64xf16>
!planes = tensor<2x16x16x64xf32>

func.func @more_tiles_than_subgroups_fit(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, workgroup = [64, 64, 0], reduction = [0, 0, 2], subgroup = [1, 1, 0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @a_tile_as_long_as_the_reduction_fits(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      reduction = [0, 0, 4], thread = [2, 4, 4], promote_operands = [0, 1]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @form(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{write a flat list}}
  // expected-error @below {{reduction has 4 tile sizes}}
  // expected-error @below {{names operand 3}}
  // expected-error @below {{did you mean thread?}}
  // expected-error @below {{has k_run}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      workgroup = [[64]], reduction = [0, 0, 0, 2], promote_operands = [3], threads = [1, 1, 0], k_run = 4}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @older_pipeline(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #huge} {
  // expected-error @below {{makes 2048 threads}}
  // expected-error @below {{did you mean workgroup?}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      workgroups = [64, 64, 0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @no_pipeline(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target} {
  // expected-error @below {{did you mean workgroup?}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      workgroups = [64, 64, 0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @no_sizes(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #no_sizes} {
  // expected-error @below {{has no subgroup_size}}
  // expected-error @below {{has no workgroup_size}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup = [2, 2, 0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @partial_wave(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #partial_wave} {
  // expected-error @below {{leaves a subgroup partly empty}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup = [2, 2, 0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @other_gpu(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{does not have the intrinsic}}
  // expected-error @below {{needs 32 lanes; use MFMA_F32_16x16x16_F16}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.mma_layout<WMMAR4_F32_16x16x16_F16>, subgroup = [2, 2, 0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @unsigned(%a: tensor<64x64xi8>, %b: tensor<64x64xi8>, %c: tensor<64x64xi32>) -> tensor<64x64xi32>
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{the operands are unsigned}}
  %0 = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>, lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.mma_layout<MFMA_I32_16x16x32_I8>, subgroup = [2, 2, 0]}>}
      ins(%a, %b : tensor<64x64xi8>, tensor<64x64xi8>) outs(%c : tensor<64x64xi32>) -> tensor<64x64xi32>
  return %0 : tensor<64x64xi32>
}

func.func @keys_of_vector_distribute(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{does not read subgroup_basis}}
  // expected-error @below {{an intrinsic needs a whole subgroup}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 1, 1], [0, 1, 2]], thread = [1, 1, 0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @subgroups_along_k(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{so subgroups would overwrite each other's sums}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, reduction = [0, 0, 2], subgroup = [2, 2, 1]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @threads_along_k(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{so threads would overwrite each other's sums}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      thread = [2, 2, 16]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @promoted_without_thread_tile(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{neither mma_kind nor a thread tile}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      workgroup = [16, 32, 0], promote_operands = [0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @short_padding(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{for each of the op's 3 loops}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      thread = [1, 1, 0], padding = [64, 64]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @direct_load_fits(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #unpadded} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      thread = [1, 1, 0], promote_operands = [0], promotion_types = [#iree_gpu.use_global_load_dma]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @direct_load_into_padded_rows(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #fused} {
  // expected-error @below {{writes shared memory without gaps}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      thread = [1, 1, 0], promote_operands = [0], promotion_types = [#iree_gpu.use_global_load_dma]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @implicit_gemm_fits(%a: !image, %b: !filter, %c: !planes) -> !planes
    attributes {hal.executable.target = #target, translation_info = #igemm} {
  %0 = linalg.conv_2d_nhwc_hwcf {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup = [1, 2, 1, 2, 0], reduction = [0, 0, 0, 0, 2], padding = [1, 4, 16, 64, 32]}>}
      ins(%a, %b : !image, !filter) outs(%c : !planes) -> !planes
  return %0 : !planes
}

func.func @implicit_gemm_subgroups_along_k(%a: !image, %b: !filter, %c: !planes) -> !planes
    attributes {hal.executable.target = #target, translation_info = #igemm} {
  // expected-error @below {{subgroup tiles loop 4 by 1}}
  %0 = linalg.conv_2d_nhwc_hwcf {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup = [1, 2, 1, 2, 1]}>}
      ins(%a, %b : !image, !filter) outs(%c : !planes) -> !planes
  return %0 : !planes
}
