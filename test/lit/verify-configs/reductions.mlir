// RUN: layout-opt --verify-configs --verify-diagnostics %s

#target = #hal.executable.target<"rocm", "rocm-hsaco-fb", {iree_codegen.target_info = #iree_gpu.target<
  arch = "gfx942", features = "", wgp = <compute = fp32|fp16, storage = b32|b16, subgroup = shuffle,
    mma = [<MFMA_F32_16x16x16_F16>, <MFMA_I32_16x16x32_I8>], subgroup_size_choices = [64],
    max_workgroup_sizes = [1024, 1024, 1024], max_thread_count_per_workgroup = 1024,
    max_workgroup_memory_bytes = 65536, max_workgroup_counts = [65535, 65535, 65535]>>}>
#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
!lhs = tensor<128x64xf16>
!rhs = tensor<64x128xf16>
!acc = tensor<128x128xf32>

func.func @as_many_lanes_as_subgroups_fit(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[1, 1, 4], [0, 1, 2]], lane_basis = [[16, 1, 4], [0, 1, 2]], partial_reduction = [0, 0, 32]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @too_few_lanes(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{put at least 4 lanes along it}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[1, 1, 3], [0, 1, 2]], lane_basis = [[32, 1, 2], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @odd_lanes(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{over 48 lanes that are 1 apart}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[1, 1, 1], [0, 1, 2]], lane_basis = [[1, 1, 48], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @partial_sums_of_an_intrinsic(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{write reduction in place of partial_reduction}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], partial_reduction = [0, 0, 32]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @partial_sums_of_a_parallel_loop(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{that loop is no reduction}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[1, 1, 1], [0, 1, 2]], lane_basis = [[1, 1, 8], [0, 1, 2]], partial_reduction = [2, 0, 32]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @runs_that_do_not_divide(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{no multiple of its thread tile of 3}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[1, 1, 1], [0, 1, 2]], lane_basis = [[1, 1, 8], [0, 1, 2]], partial_reduction = [0, 0, 32], thread = [0, 0, 3]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @unmasked_last_tile(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{does not divide the 64 elements of loop 2}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[1, 1, 1], [0, 1, 2]], lane_basis = [[1, 1, 8], [0, 1, 2]], partial_reduction = [0, 0, 48]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @ragged_promoted_result(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {hal.executable.target = #target, translation_info = #launch} {
  // expected-error @below {{a promoted result needs whole tiles}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], workgroup = [96, 64, 0], promote_operands = [2]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}
