// Both guards make these checks: one before tiling, the other after anchoring.
// RUN: layout-opt --verify-configs --verify-diagnostics %s
// RUN: layout-opt --anchor-layouts --verify-layouts --verify-diagnostics %s

#target = #hal.executable.target<"rocm", "rocm-hsaco-fb", {iree_codegen.target_info = #iree_gpu.target<
  arch = "gfx942", features = "", wgp = <compute = fp32|fp16, storage = b32|b16, subgroup = shuffle,
    mma = [<MFMA_F32_16x16x16_F16>, <MFMA_F32_16x16x16_BF16>, <MFMA_I32_16x16x32_I8>],
    subgroup_size_choices = [64], max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,
    max_workgroup_memory_bytes = 65536, max_workgroup_counts = [65535, 65535, 65535]>>}>
#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#no_size = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  subgroup_size = 64>
#huge = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [1024, 2, 1] subgroup_size = 64>
#deep = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [1, 1, 256] subgroup_size = 64>
#no_lanes = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1]>
#narrow = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 32>
#ragged = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [250, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
!lhs = tensor<64x32xf16>
!rhs = tensor<32x128xf16>
!acc = tensor<64x128xf32>

func.func @fits(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], workgroup = [64, 128, 0], promote_operands = [0, 1]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @virtual_intrinsic_fits(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.virtual_mma_layout<VMFMA_F32_16x16x32_F16>, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @idle_lanes_and_spare_counts_fit(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[1, 1, 1, 4], [0, 3, 1]], lane_basis = [[1, 1, 1], [1, 0, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @no_workgroup_size(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #no_size} {
  // expected-error @below {{has no workgroup_size}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @too_many_threads(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #huge} {
  // expected-error @below {{makes 2048 threads, but gfx942 allows at most 1024}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @too_deep(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #deep} {
  // expected-error @below {{allows at most [1024, 1024, 64]}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @no_subgroup_size(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #no_lanes} {
  // expected-error @below {{has no subgroup_size; add subgroup_size = 64}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @subgroup_size(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #narrow} {
  // expected-error @below {{subgroup_size is 32, but gfx942 runs subgroups of 64 lanes}}
  // expected-error @below {{the intrinsic MFMA_F32_16x16x16_F16 needs 64 lanes}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @partial_subgroup(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #ragged} {
  // expected-error @below {{250 threads leaves a subgroup partly empty}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @unknown_keys(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{unknown key 'promote', which IREE would ignore; did you mean promote_operands?}}
  // expected-error @below {{has subgroup_m_count, which IREE no longer reads; use subgroup_basis}}
  // expected-error @below {{unknown key 'zzz', which IREE would ignore; remove it}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], promote = [0], subgroup_m_count = 2, zzz}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @workgroups_share_k(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{workgroup tiles loop 2 by 16, but that loop is a reduction}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], workgroup = [64, 128, 16]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @subgroups_share_k(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{splits the reduction K (loop 2) over 2 subgroups}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[1, 2, 2], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @too_many_subgroups(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{needs 8 subgroups, but a workgroup of 256 threads has 4}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[4, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @too_many_lanes(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{needs 128 lanes, but subgroup_size is 64}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[2, 2, 1], [0, 1, 2]], lane_basis = [[4, 1, 32], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @not_on_target(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{gfx942 does not have the intrinsic MFMA_F32_16x16x32_F16; use MFMA_F32_16x16x16_F16}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x32_F16>, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @input_type(%a: tensor<64x32xbf16>, %b: tensor<32x128xbf16>, %c: tensor<64x128xf32>) -> tensor<64x128xf32>
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{takes f16 and f16 there; use MFMA_F32_16x16x16_BF16}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : tensor<64x32xbf16>, tensor<32x128xbf16>) outs(%c : tensor<64x128xf32>) -> tensor<64x128xf32>
  return %0 : tensor<64x128xf32>
}

func.func @accumulator_type(%a: tensor<64x32xf16>, %b: tensor<32x128xf16>, %c: tensor<64x128xf16>) -> tensor<64x128xf16>
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{takes f32 there; gfx942 has no intrinsic for these types}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : tensor<64x32xf16>, tensor<32x128xf16>) outs(%c : tensor<64x128xf16>) -> tensor<64x128xf16>
  return %0 : tensor<64x128xf16>
}

func.func @col_major_block(%a: tensor<4x32x4xf16>, %b: tensor<4x4x32xf16>, %c: tensor<4x32x32xf32>) -> tensor<4x32x32xf32>
    attributes {translation_info = #launch} {
  // expected-error @below {{swap the accumulator's block and M dimensions}}
  %0 = linalg.batch_matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[1, 2, 2, 1], [0, 1, 2, 3]],
      mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x4x4B_F16, col_major = true>}>}
      ins(%a, %b : tensor<4x32x4xf16>, tensor<4x4x32xf16>) outs(%c : tensor<4x32x32xf32>) -> tensor<4x32x32xf32>
  return %0 : tensor<4x32x32xf32>
}

func.func @col_major_oblong(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{col_major needs a square intrinsic, but VDMFMA_F32_8x16x64x2_F16 has M = 8 and N = 16}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.virtual_mma_layout<VDMFMA_F32_8x16x64x2_F16, col_major = true>,
      subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @type_without_a_target(%a: tensor<64x32xf32>, %b: tensor<32x128xf32>, %c: tensor<64x128xf32>) -> tensor<64x128xf32>
    attributes {translation_info = #launch} {
  // expected-error @below {{choose an intrinsic for these types}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : tensor<64x32xf32>, tensor<32x128xf32>) outs(%c : tensor<64x128xf32>) -> tensor<64x128xf32>
  return %0 : tensor<64x128xf32>
}

func.func @unsigned_inputs(%a: tensor<64x32xi8>, %b: tensor<32x128xi8>, %c: tensor<64x128xi32>) -> tensor<64x128xi32>
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{the body has arith.extui}}
  %0 = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>, lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.mma_layout<MFMA_I32_16x16x32_I8>, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : tensor<64x32xi8>, tensor<32x128xi8>) outs(%c : tensor<64x128xi32>) -> tensor<64x128xi32>
  return %0 : tensor<64x128xi32>
}

func.func @malformed_and_misfit(%a: tensor<64x32xbf16>, %b: tensor<32x128xbf16>, %c: tensor<64x128xf32>) -> tensor<64x128xf32>
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{subgroup_basis is 4}}
  // expected-error @below {{the lhs has element type bf16}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = 4}>}
      ins(%a, %b : tensor<64x32xbf16>, tensor<32x128xbf16>) outs(%c : tensor<64x128xf32>) -> tensor<64x128xf32>
  return %0 : tensor<64x128xf32>
}
