// RUN: layout-opt --anchor-layouts --verify-diagnostics %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
!lhs = tensor<64x32xf16>
!rhs = tensor<32x128xf16>
!acc = tensor<64x128xf32>

func.func @flat_basis(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{subgroup_basis is [2, 2, 1]; write two lists of integers}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [2, 2, 1]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @zero_count(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{has a count of 0 in [2, 0, 1], but counts must be positive}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 0, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @mapping_out_of_range(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{maps loop 2 to entry 5, which is out of range for 3 counts}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 5]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @mapping_repeats(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{maps both loop 0 and loop 1 to entry 0}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[4, 1], [0, 0, 1]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @mapping_may_repeat_a_count_of_one(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[4, 1], [0, 1, 1]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @mapping_too_short(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{the mapping of subgroup_basis has 1 entries, but the op has 3 loops}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[4], [0]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @no_basis_and_no_intrinsic(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{has no subgroup_basis}}
  // expected-error @below {{has neither mma_kind nor lane_basis}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      workgroup = [64, 128, 0]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @intrinsic_as_string(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{mma_kind is not an intrinsic with a layout: expected #iree_gpu.mma_layout}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = "mfma", subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @opaque_intrinsic(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{has no documented lane layout}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.mma_layout<NV_WMMA_F32_16x16x16_F16>, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @block_without_batch(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{has no batch dimension}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x4x4B_F16>, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @no_n_dimension(%a: !lhs, %b: tensor<32xf16>, %c: tensor<64xf32>) -> tensor<64xf32>
    attributes {translation_info = #launch} {
  // expected-error @below {{has no N dimension}}
  %0 = linalg.matvec {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[4, 1], [0, 1]]}>}
      ins(%a, %b : !lhs, tensor<32xf16>) outs(%c : tensor<64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}

func.func @not_a_contraction(%a: !lhs, %b: !lhs) -> !lhs
    attributes {translation_info = #launch} {
  // expected-error @below {{the op is not a contraction}}
  %0 = linalg.copy {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[4, 1], [0, 1]]}>}
      ins(%a : !lhs) outs(%b : !lhs) -> !lhs
  return %0 : !lhs
}

func.func @tile_sizes(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{workgroup tile sizes are [[64]]; write a flat list}}
  // expected-error @below {{none may be negative}}
  // expected-error @below {{serial has 4 tile sizes, but the op has 3 loops}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]],
      workgroup = [[64]], reduction = [0, 0, -1], serial = [0, 0, 0, 1]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @promote_by_name(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{write a list of operand numbers}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], promote_operands = ["lhs"]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @promote_out_of_range(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{names operand -1, which is out of range}}
  // expected-error @below {{names operand 3, which is out of range}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], promote_operands = [-1, 3]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @other_attribute(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{lowering_config must be #iree_gpu.lowering_config}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.use_global_load_dma}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @unbounded(%a: tensor<64x?xf16>, %b: tensor<?x128xf16>, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{K is dynamic and has no upper bound}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : tensor<64x?xf16>, tensor<?x128xf16>) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @empty(%a: tensor<64x0xf16>, %b: tensor<0x128xf16>, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{a tile of [64, 128, 0] is empty}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : tensor<64x0xf16>, tensor<0x128xf16>) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @k_run_unplanned(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{k_run = 8 is only for kernels that the planner generates}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], k_run = 8}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @k_run_uneven(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {layout_passes.planned, translation_info = #launch} {
  // expected-error @below {{choose a divisor or a multiple of 4}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], k_run = 6}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @k_run_zero(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {layout_passes.planned, translation_info = #launch} {
  // expected-error @below {{write a positive integer}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]], k_run = 0}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @k_run_without_intrinsic(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {layout_passes.planned, translation_info = #launch} {
  // expected-error @below {{lowering_config has no mma_kind; remove k_run}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      subgroup_basis = [[2, 2, 1], [0, 1, 2]], lane_basis = [[8, 8, 1], [0, 1, 2]], k_run = 4}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @derived_uneven(%a: tensor<64x96xf16>, %b: tensor<64x96xf16>) -> tensor<64x96xf16>
    attributes {translation_info = #launch} {
  // expected-error @below {{do not divide evenly among the 256 threads left}}
  %0 = linalg.copy {lowering_config = #iree_gpu.derived_thread_config}
      ins(%a : tensor<64x96xf16>) outs(%b : tensor<64x96xf16>) -> tensor<64x96xf16>
  return %0 : tensor<64x96xf16>
}

func.func @derived_without_launch(%a: !lhs, %b: !lhs) -> !lhs {
  // expected-error @below {{the function has no workgroup_size}}
  %0 = linalg.copy {lowering_config = #iree_gpu.derived_thread_config}
      ins(%a : !lhs) outs(%b : !lhs) -> !lhs
  return %0 : !lhs
}

func.func @derived_reduction(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  // expected-error @below {{it needs loops that are all parallel}}
  %0 = linalg.matmul {lowering_config = #iree_gpu.derived_thread_config}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

// expected-error @below {{translation_info is malformed}}
func.func @launch_of_another_kind(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = "fast"} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

func.func @buffers(%a: memref<64x64xf16>, %b: memref<64x64xf16>) attributes {translation_info = #launch} {
  // expected-error @below {{layouts are anchored on tensors}}
  linalg.copy {lowering_config = #iree_gpu.derived_thread_config}
      ins(%a : memref<64x64xf16>) outs(%b : memref<64x64xf16>)
  return
}
