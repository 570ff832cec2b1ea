// RUN: layout-opt --verify-layouts --verify-diagnostics %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
#maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>]
#loops = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>]
#undistributed = #iree_gpu.mma_semantics<distributed = false, opaque = true>
#lhs = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 1], batch_tile = [2, 2], outer_tile = [1, 1], thread_tile = [16, 4], element_tile = [1, 4],
  subgroup_strides = [2, 0], thread_strides = [1, 16]>
#rhs = #iree_vector_ext.nested_layout<
  subgroup_tile = [1, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1],
  subgroup_strides = [0, 1], thread_strides = [16, 1]>
#acc = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [4, 16], element_tile = [4, 1],
  subgroup_strides = [2, 1], thread_strides = [16, 1]>
#other_subgroups = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 1], batch_tile = [2, 2], outer_tile = [1, 1], thread_tile = [16, 4], element_tile = [1, 4],
  subgroup_strides = [1, 0], thread_strides = [1, 16]>
#transposed = #iree_vector_ext.nested_layout<
  subgroup_tile = [2, 2], batch_tile = [2, 4], outer_tile = [1, 1], thread_tile = [16, 4], element_tile = [1, 4],
  subgroup_strides = [2, 1], thread_strides = [1, 16]>

func.func @fits(%a: vector<64x32xf16>, %b: vector<32x128xf16>, %c: vector<64x128xf32>) -> vector<64x128xf32>
    attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : vector<64x32xf16>
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : vector<32x128xf16>
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : vector<64x128xf32>
  %0 = vector.shape_cast %lhs : vector<64x32xf16> to vector<4x16x2x16xf16>
  %1 = vector.transpose %0, [0, 2, 1, 3] : vector<4x16x2x16xf16> to vector<4x2x16x16xf16>
  %2 = vector.shape_cast %rhs : vector<32x128xf16> to vector<2x16x8x16xf16>
  %3 = vector.transpose %2, [0, 2, 3, 1] : vector<2x16x8x16xf16> to vector<2x8x16x16xf16>
  %4 = vector.shape_cast %acc : vector<64x128xf32> to vector<4x16x8x16xf32>
  %5 = vector.transpose %4, [0, 2, 1, 3] : vector<4x16x8x16xf32> to vector<4x8x16x16xf32>
  %6 = iree_codegen.inner_tiled ins(%1, %3) outs(%5) <indexing_maps = #maps, iterator_types = #loops,
      kind = #mfma, semantics = #undistributed>
      : vector<4x2x16x16xf16>, vector<2x8x16x16xf16> into vector<4x8x16x16xf32>
  %7 = vector.transpose %6, [0, 2, 1, 3] : vector<4x8x16x16xf32> to vector<4x16x8x16xf32>
  %8 = vector.shape_cast %7 : vector<4x16x8x16xf32> to vector<64x128xf32>
  %result = iree_vector_ext.to_layout %8 to layout(#acc) : vector<64x128xf32>
  return %result : vector<64x128xf32>
}

func.func @inner_dimensions_in_the_other_order(%a: vector<64x32xf16>, %b: vector<32x128xf16>, %c: vector<64x128xf32>) -> vector<64x128xf32>
    attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : vector<64x32xf16>
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : vector<32x128xf16>
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : vector<64x128xf32>
  %0 = vector.shape_cast %lhs : vector<64x32xf16> to vector<4x16x2x16xf16>
  %1 = vector.transpose %0, [0, 2, 1, 3] : vector<4x16x2x16xf16> to vector<4x2x16x16xf16>
  %2 = vector.shape_cast %rhs : vector<32x128xf16> to vector<2x16x8x16xf16>
  %3 = vector.transpose %2, [0, 2, 1, 3] : vector<2x16x8x16xf16> to vector<2x8x16x16xf16>
  %4 = vector.shape_cast %acc : vector<64x128xf32> to vector<4x16x8x16xf32>
  %5 = vector.transpose %4, [0, 2, 1, 3] : vector<4x16x8x16xf32> to vector<4x8x16x16xf32>
  %6 = iree_codegen.inner_tiled ins(%1, %3) outs(%5) <indexing_maps = #maps, iterator_types = #loops,
      kind = #mfma, semantics = #undistributed>
      : vector<4x2x16x16xf16>, vector<2x8x16x16xf16> into vector<4x8x16x16xf32>
  %7 = vector.transpose %6, [0, 2, 1, 3] : vector<4x8x16x16xf32> to vector<4x16x8x16xf32>
  %8 = vector.shape_cast %7 : vector<4x16x8x16xf32> to vector<64x128xf32>
  %result = iree_vector_ext.to_layout %8 to layout(#acc) : vector<64x128xf32>
  return %result : vector<64x128xf32>
}

func.func @bypassed(%a: vector<64x32xf16>, %b: vector<32x128xf16>, %c: vector<64x128xf32>) -> vector<64x128xf32>
    attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : vector<64x32xf16>
  // expected-note @below {{the op bypasses it}}
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : vector<32x128xf16>
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : vector<64x128xf32>
  %0 = vector.shape_cast %lhs : vector<64x32xf16> to vector<4x16x2x16xf16>
  %1 = vector.transpose %0, [0, 2, 1, 3] : vector<4x16x2x16xf16> to vector<4x2x16x16xf16>
  %2 = vector.shape_cast %b : vector<32x128xf16> to vector<2x16x8x16xf16>
  %3 = vector.transpose %2, [0, 2, 3, 1] : vector<2x16x8x16xf16> to vector<2x8x16x16xf16>
  %4 = vector.shape_cast %acc : vector<64x128xf32> to vector<4x16x8x16xf32>
  %5 = vector.transpose %4, [0, 2, 1, 3] : vector<4x16x8x16xf32> to vector<4x8x16x16xf32>
  // expected-error @below {{the rhs of this iree_codegen.inner_tiled is not connected}}
  %6 = iree_codegen.inner_tiled ins(%1, %3) outs(%5) <indexing_maps = #maps, iterator_types = #loops,
      kind = #mfma, semantics = #undistributed>
      : vector<4x2x16x16xf16>, vector<2x8x16x16xf16> into vector<4x8x16x16xf32>
  %7 = vector.transpose %6, [0, 2, 1, 3] : vector<4x8x16x16xf32> to vector<4x16x8x16xf32>
  %8 = vector.shape_cast %7 : vector<4x16x8x16xf32> to vector<64x128xf32>
  %result = iree_vector_ext.to_layout %8 to layout(#acc) : vector<64x128xf32>
  return %result : vector<64x128xf32>
}

func.func @transposed_accumulator(%a: vector<64x32xf16>, %b: vector<32x128xf16>, %c: vector<64x128xf32>) -> vector<64x128xf32>
    attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : vector<64x32xf16>
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : vector<32x128xf16>
  // expected-note @below {{the accumulator is anchored as}}
  %acc = iree_vector_ext.to_layout %c to layout(#transposed) : vector<64x128xf32>
  %0 = vector.shape_cast %lhs : vector<64x32xf16> to vector<4x16x2x16xf16>
  %1 = vector.transpose %0, [0, 2, 1, 3] : vector<4x16x2x16xf16> to vector<4x2x16x16xf16>
  %2 = vector.shape_cast %rhs : vector<32x128xf16> to vector<2x16x8x16xf16>
  %3 = vector.transpose %2, [0, 2, 3, 1] : vector<2x16x8x16xf16> to vector<2x8x16x16xf16>
  %4 = vector.shape_cast %acc : vector<64x128xf32> to vector<4x16x8x16xf32>
  %5 = vector.transpose %4, [0, 2, 1, 3] : vector<4x16x8x16xf32> to vector<4x8x16x16xf32>
  // expected-error @below {{the layout of the accumulator is not that of the intrinsic}}
  %6 = iree_codegen.inner_tiled ins(%1, %3) outs(%5) <indexing_maps = #maps, iterator_types = #loops,
      kind = #mfma, semantics = #undistributed>
      : vector<4x2x16x16xf16>, vector<2x8x16x16xf16> into vector<4x8x16x16xf32>
  %7 = vector.transpose %6, [0, 2, 1, 3] : vector<4x8x16x16xf32> to vector<4x16x8x16xf32>
  %8 = vector.shape_cast %7 : vector<4x16x8x16xf32> to vector<64x128xf32>
  %result = iree_vector_ext.to_layout %8 to layout(#acc) : vector<64x128xf32>
  return %result : vector<64x128xf32>
}

func.func @disagree(%a: vector<64x32xf16>, %b: vector<32x128xf16>, %c: vector<64x128xf32>) -> vector<64x128xf32>
    attributes {translation_info = #launch} {
  // expected-note @below {{the lhs is anchored as}}
  %lhs = iree_vector_ext.to_layout %a to layout(#other_subgroups) : vector<64x32xf16>
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : vector<32x128xf16>
  // expected-note @below {{the accumulator is anchored as}}
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : vector<64x128xf32>
  %0 = vector.shape_cast %lhs : vector<64x32xf16> to vector<4x16x2x16xf16>
  %1 = vector.transpose %0, [0, 2, 1, 3] : vector<4x16x2x16xf16> to vector<4x2x16x16xf16>
  %2 = vector.shape_cast %rhs : vector<32x128xf16> to vector<2x16x8x16xf16>
  %3 = vector.transpose %2, [0, 2, 3, 1] : vector<2x16x8x16xf16> to vector<2x8x16x16xf16>
  %4 = vector.shape_cast %acc : vector<64x128xf32> to vector<4x16x8x16xf32>
  %5 = vector.transpose %4, [0, 2, 1, 3] : vector<4x16x8x16xf32> to vector<4x8x16x16xf32>
  // expected-error @below {{the layouts disagree along M: the lhs has 2 subgroups (stride 1)}}
  %6 = iree_codegen.inner_tiled ins(%1, %3) outs(%5) <indexing_maps = #maps, iterator_types = #loops,
      kind = #mfma, semantics = #undistributed>
      : vector<4x2x16x16xf16>, vector<2x8x16x16xf16> into vector<4x8x16x16xf32>
  %7 = vector.transpose %6, [0, 2, 1, 3] : vector<4x8x16x16xf32> to vector<4x16x8x16xf32>
  %8 = vector.shape_cast %7 : vector<4x16x8x16xf32> to vector<64x128xf32>
  %result = iree_vector_ext.to_layout %8 to layout(#acc) : vector<64x128xf32>
  return %result : vector<64x128xf32>
}

func.func @other_subgroup_size(%a: vector<64x32xf16>, %b: vector<32x128xf16>, %c: vector<64x128xf32>) -> vector<64x128xf32>
    attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : vector<64x32xf16>
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : vector<32x128xf16>
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : vector<64x128xf32>
  %0 = vector.shape_cast %lhs : vector<64x32xf16> to vector<4x16x2x16xf16>
  %1 = vector.transpose %0, [0, 2, 1, 3] : vector<4x16x2x16xf16> to vector<4x2x16x16xf16>
  %2 = vector.shape_cast %rhs : vector<32x128xf16> to vector<2x16x8x16xf16>
  %3 = vector.transpose %2, [0, 2, 3, 1] : vector<2x16x8x16xf16> to vector<2x8x16x16xf16>
  %4 = vector.shape_cast %acc : vector<64x128xf32> to vector<4x16x8x16xf32>
  %5 = vector.transpose %4, [0, 2, 1, 3] : vector<4x16x8x16xf32> to vector<4x8x16x16xf32>
  // expected-error @below {{the intrinsic WMMAR4_F32_16x16x16_F16 needs 32 lanes}}
  %6 = iree_codegen.inner_tiled ins(%1, %3) outs(%5) <indexing_maps = #maps, iterator_types = #loops,
      kind = #iree_gpu.mma_layout<WMMAR4_F32_16x16x16_F16>, semantics = #undistributed>
      : vector<4x2x16x16xf16>, vector<2x8x16x16xf16> into vector<4x8x16x16xf32>
  %7 = vector.transpose %6, [0, 2, 1, 3] : vector<4x8x16x16xf32> to vector<4x16x8x16xf32>
  %8 = vector.shape_cast %7 : vector<4x16x8x16xf32> to vector<64x128xf32>
  %result = iree_vector_ext.to_layout %8 to layout(#acc) : vector<64x128xf32>
  return %result : vector<64x128xf32>
}

func.func @opaque_intrinsic(%a: vector<64x32xf16>, %b: vector<32x128xf16>, %c: vector<64x128xf32>) -> vector<64x128xf32>
    attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#lhs) : vector<64x32xf16>
  %rhs = iree_vector_ext.to_layout %b to layout(#rhs) : vector<32x128xf16>
  %acc = iree_vector_ext.to_layout %c to layout(#acc) : vector<64x128xf32>
  %0 = vector.shape_cast %lhs : vector<64x32xf16> to vector<4x16x2x16xf16>
  %1 = vector.transpose %0, [0, 2, 1, 3] : vector<4x16x2x16xf16> to vector<4x2x16x16xf16>
  %2 = vector.shape_cast %rhs : vector<32x128xf16> to vector<2x16x8x16xf16>
  %3 = vector.transpose %2, [0, 2, 3, 1] : vector<2x16x8x16xf16> to vector<2x8x16x16xf16>
  %4 = vector.shape_cast %acc : vector<64x128xf32> to vector<4x16x8x16xf32>
  %5 = vector.transpose %4, [0, 2, 1, 3] : vector<4x16x8x16xf32> to vector<4x8x16x16xf32>
  // expected-error @below {{the intrinsic of this op has no layout}}
  %6 = iree_codegen.inner_tiled ins(%1, %3) outs(%5) <indexing_maps = #maps, iterator_types = #loops,
      kind = #iree_gpu.mma_layout<NV_WMMA_F32_16x16x16_F16>, semantics = #undistributed>
      : vector<4x2x16x16xf16>, vector<2x8x16x16xf16> into vector<4x8x16x16xf32>
  %7 = vector.transpose %6, [0, 2, 1, 3] : vector<4x8x16x16xf32> to vector<4x16x8x16xf32>
  %8 = vector.shape_cast %7 : vector<4x16x8x16xf32> to vector<64x128xf32>
  %result = iree_vector_ext.to_layout %8 to layout(#acc) : vector<64x128xf32>
  return %result : vector<64x128xf32>
}
