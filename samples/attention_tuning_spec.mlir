// A tuning spec for gfx942 that gives every attention two subgroups of 32 query rows each.
// It suits f16 attention with the loops (head, row, col, depth, token) and 64 channels a head.
#intrinsic = #iree_gpu.mma_layout<MFMA_F32_32x32x8_F16, col_major = true>
#qk = #iree_gpu.lowering_config<{
  mma_kind = #intrinsic, subgroup_basis = [[1, 2, 1, 1, 1], [0, 1, 3, 4]], promote_operands = [0, 1]}>
#pv = #iree_gpu.lowering_config<{
  mma_kind = #intrinsic, subgroup_basis = [[1, 2, 1, 1, 1], [0, 1, 2, 4]], promote_operands = [1]}>
#tiles = #iree_gpu.lowering_config<{
  workgroup = [1, 64, 64, 0, 0], reduction = [0, 0, 0, 0, 32], promote_operands = [0, 1, 2]}>
#launch = #iree_codegen.translation_info<
  pipeline = #iree_gpu.pipeline<VectorDistribute> workgroup_size = [128, 1, 1] subgroup_size = 64>

module @spec attributes {transform.with_named_sequence} {
  transform.named_sequence @configure(%kernel: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %attention = transform.structured.match ops{["iree_linalg_ext.online_attention"]} in %kernel
        : (!transform.any_op) -> !transform.any_op
    %compilation = transform.param.constant
        #iree_codegen.compilation_info<lowering_config = #tiles, translation_info = #launch> -> !transform.any_param
    %contractions = transform.param.constant
        {qk_attrs = {lowering_config = #qk}, pv_attrs = {lowering_config = #pv}} -> !transform.any_param
    transform.annotate %attention "compilation_info" = %compilation : !transform.any_op, !transform.any_param
    transform.annotate %attention "decomposition_config" = %contractions : !transform.any_op, !transform.any_param
    transform.yield %kernel : !transform.any_op
  }
}
