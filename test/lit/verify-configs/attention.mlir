// RUN: layout-opt --verify-configs --verify-diagnostics %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
#maps = [
  affine_map<(b, m, d, n, e) -> (b, m, d)>, affine_map<(b, m, d, n, e) -> (b, n, d)>,
  affine_map<(b, m, d, n, e) -> (b, n, e)>, affine_map<(b, m, d, n, e) -> ()>,
  affine_map<(b, m, d, n, e) -> (b, m, e)>]
!heads = tensor<2x128x64xf16>

func.func @fits(%q: !heads, %k: !heads, %v: !heads, %scale: f16, %out: !heads) -> !heads
    attributes {translation_info = #launch} {
  %0 = iree_linalg_ext.attention <{indexing_maps = #maps, decomposition_config = {
      qk_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 4, 1, 1, 1], [0, 1, 2, 3]]}>},
      pv_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 4, 1, 1, 1], [0, 1, 3, 4]]}>}}}>
      {lowering_config = #iree_gpu.lowering_config<{workgroup = [1, 64, 0, 0, 64], reduction = [0, 0, 0, 64, 0]}>}
      ins(%q, %k, %v, %scale : !heads, !heads, !heads, f16) outs(%out : !heads) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !heads
  return %0 : !heads
}

func.func @no_second_config(%q: !heads, %k: !heads, %v: !heads, %scale: f16, %out: !heads) -> !heads
    attributes {translation_info = #launch} {
  // expected-error @below {{this attention has no lowering_config in pv_attrs}}
  %0 = iree_linalg_ext.attention <{indexing_maps = #maps, decomposition_config = {
      qk_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 4, 1, 1, 1], [0, 1, 2, 3]]}>}}}>
      {lowering_config = #iree_gpu.lowering_config<{workgroup = [1, 64, 0, 0, 64], reduction = [0, 0, 0, 64, 0]}>}
      ins(%q, %k, %v, %scale : !heads, !heads, !heads, f16) outs(%out : !heads) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !heads
  return %0 : !heads
}

func.func @mapping_for_all_five_loops(%q: !heads, %k: !heads, %v: !heads, %scale: f16, %out: !heads) -> !heads
    attributes {translation_info = #launch} {
  // expected-error @below {{in qk_attrs: the mapping of subgroup_basis has 5 entries, but the op has 4 loops}}
  %0 = iree_linalg_ext.attention <{indexing_maps = #maps, decomposition_config = {
      qk_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 4, 1, 1, 1], [0, 1, 2, 3, 4]]}>},
      pv_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 4, 1, 1, 1], [0, 1, 3, 4]]}>}}}>
      {lowering_config = #iree_gpu.lowering_config<{workgroup = [1, 64, 0, 0, 64], reduction = [0, 0, 0, 64, 0]}>}
      ins(%q, %k, %v, %scale : !heads, !heads, !heads, f16) outs(%out : !heads) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !heads
  return %0 : !heads
}

func.func @subgroups_share_the_keys(%q: !heads, %k: !heads, %v: !heads, %scale: f16, %out: !heads) -> !heads
    attributes {translation_info = #launch} {
  // expected-error @below {{in pv_attrs: subgroup_basis splits the reduction K (loop 2) over 4 subgroups}}
  %0 = iree_linalg_ext.attention <{indexing_maps = #maps, decomposition_config = {
      qk_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 1, 1, 4, 1], [0, 1, 2, 3]]}>},
      pv_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 1, 1, 4, 1], [0, 1, 3, 4]]}>}}}>
      {lowering_config = #iree_gpu.lowering_config<{workgroup = [1, 64, 0, 0, 64], reduction = [0, 0, 0, 64, 0]}>}
      ins(%q, %k, %v, %scale : !heads, !heads, !heads, f16) outs(%out : !heads) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !heads
  return %0 : !heads
}

func.func @outer_config(%q: !heads, %k: !heads, %v: !heads, %scale: f16, %out: !heads) -> !heads
    attributes {translation_info = #launch} {
  // expected-error @below {{workgroup tiles loop 3 by 64}}
  // expected-error @below {{unknown key 'reductions'}}
  // expected-error @below {{names operand 9}}
  %0 = iree_linalg_ext.attention <{indexing_maps = #maps, decomposition_config = {
      qk_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 4, 1, 1, 1], [0, 1, 2, 3]]}>},
      pv_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 4, 1, 1, 1], [0, 1, 3, 4]]}>}}}>
      {lowering_config = #iree_gpu.lowering_config<{workgroup = [1, 64, 0, 64, 64], reductions = [0], promote_operands = [9]}>}
      ins(%q, %k, %v, %scale : !heads, !heads, !heads, f16) outs(%out : !heads) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !heads
  return %0 : !heads
}

func.func @sums_that_go_wrong(%q: !heads, %k: !heads, %v: !heads, %scale: f16, %out: !heads) -> !heads
    attributes {translation_info = #launch} {
  // expected-error @below {{reduction tiles the head (loop 2) by 32}}
  // expected-error @below {{names operand 4, a result of the attention}}
  // expected-error @below {{in qk_attrs: subgroup_basis spreads a reduction over 4 subgroups but only 2}}
  %0 = iree_linalg_ext.attention <{indexing_maps = #maps, decomposition_config = {
      qk_attrs = {lowering_config = #iree_gpu.lowering_config<{
        mma_kind = #iree_gpu.mma_layout<MFMA_F32_32x32x8_F16, col_major = true>, subgroup_basis = [[1, 1, 1, 4], [0, 1, 2, 3]]}>},
      pv_attrs = {lowering_config = #iree_gpu.lowering_config<{mma_kind = #mfma, subgroup_basis = [[1, 4, 1, 1], [0, 1, 2, 3]]}>}}}>
      {lowering_config = #iree_gpu.lowering_config<{reduction = [0, 0, 32, 128, 0], promote_operands = [4]}>}
      ins(%q, %k, %v, %scale : !heads, !heads, !heads, f16) outs(%out : !heads) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !heads
  return %0 : !heads
}
