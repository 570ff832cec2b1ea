// RUN: layout-opt --verify-layouts --verify-diagnostics %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#matvec = {
  indexing_maps = [affine_map<(m, k) -> (m, k)>, affine_map<(m, k) -> (k)>, affine_map<(m, k) -> (m)>],
  iterator_types = ["parallel", "reduction"]}
#matrix = #iree_vector_ext.nested_layout<
  subgroup_tile = [4, 1], batch_tile = [1, 1], outer_tile = [1, 1], thread_tile = [1, 32], element_tile = [1, 3],
  subgroup_strides = [1, 0], thread_strides = [0, 1]>
#vector = #iree_vector_ext.nested_layout<
  subgroup_tile = [1], batch_tile = [1], outer_tile = [1], thread_tile = [32], element_tile = [3],
  subgroup_strides = [0], thread_strides = [1]>
#strided = #iree_vector_ext.nested_layout<
  subgroup_tile = [1], batch_tile = [3], outer_tile = [1], thread_tile = [32], element_tile = [1],
  subgroup_strides = [0], thread_strides = [1]>
#rows = #iree_vector_ext.nested_layout<
  subgroup_tile = [4], batch_tile = [1], outer_tile = [1], thread_tile = [1], element_tile = [1],
  subgroup_strides = [1], thread_strides = [0]>
#flat = #iree_vector_ext.nested_layout<
  subgroup_tile = [1], batch_tile = [1], outer_tile = [1], thread_tile = [6], element_tile = [64],
  subgroup_strides = [0], thread_strides = [1]>

func.func @fits(%a: vector<4x96xf32>, %b: vector<96xf32>, %c: vector<4xf32>) -> vector<4xf32>
    attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#matrix) : vector<4x96xf32>
  %rhs = iree_vector_ext.to_layout %b to layout(#vector) : vector<96xf32>
  %acc = iree_vector_ext.to_layout %c to layout(#rows) : vector<4xf32>
  %0 = vector.contract #matvec %lhs, %rhs, %acc : vector<4x96xf32>, vector<96xf32> into vector<4xf32>
  %result = iree_vector_ext.to_layout %0 to layout(#rows) : vector<4xf32>
  return %result : vector<4xf32>
}

func.func @fused_arithmetic(%a: vector<4x96xf32>, %b: vector<96xf32>, %c: vector<4xf32>) -> vector<4xf32>
    attributes {translation_info = #launch} {
  %lhs = iree_vector_ext.to_layout %a to layout(#matrix) : vector<4x96xf32>
  %rhs = iree_vector_ext.to_layout %b to layout(#vector) : vector<96xf32>
  %acc = iree_vector_ext.to_layout %c to layout(#rows) : vector<4xf32>
  %exp = math.exp %lhs : vector<4x96xf32>
  %0 = vector.contract #matvec %exp, %rhs, %acc : vector<4x96xf32>, vector<96xf32> into vector<4xf32>
  %result = iree_vector_ext.to_layout %0 to layout(#rows) : vector<4xf32>
  return %result : vector<4xf32>
}

func.func @bypassed(%a: vector<4x96xf32>, %b: vector<96xf32>, %c: vector<4xf32>) -> vector<4xf32>
    attributes {translation_info = #launch} {
  // expected-note @below {{the op bypasses it}}
  %lhs = iree_vector_ext.to_layout %a to layout(#matrix) : vector<4x96xf32>
  %rhs = iree_vector_ext.to_layout %b to layout(#vector) : vector<96xf32>
  %acc = iree_vector_ext.to_layout %c to layout(#rows) : vector<4xf32>
  // expected-error @below {{the lhs of this vector.contract is not connected}}
  %0 = vector.contract #matvec %a, %rhs, %acc : vector<4x96xf32>, vector<96xf32> into vector<4xf32>
  %result = iree_vector_ext.to_layout %0 to layout(#rows) : vector<4xf32>
  return %result : vector<4xf32>
}

func.func @disagree(%a: vector<4x96xf32>, %b: vector<96xf32>, %c: vector<4xf32>) -> vector<4xf32>
    attributes {translation_info = #launch} {
  // expected-note @below {{the lhs is anchored as}}
  %lhs = iree_vector_ext.to_layout %a to layout(#matrix) : vector<4x96xf32>
  // expected-note @below {{the rhs is anchored as}}
  %rhs = iree_vector_ext.to_layout %b to layout(#strided) : vector<96xf32>
  %acc = iree_vector_ext.to_layout %c to layout(#rows) : vector<4xf32>
  // expected-error @below {{along K: the lhs has 32 lanes (thread stride 1) x 3 elements in a lane, but the rhs has 3 elements in a lane x 32 lanes}}
  %0 = vector.contract #matvec %lhs, %rhs, %acc : vector<4x96xf32>, vector<96xf32> into vector<4xf32>
  %result = iree_vector_ext.to_layout %0 to layout(#rows) : vector<4xf32>
  return %result : vector<4xf32>
}

func.func @reshape_cuts_the_layout(%a: vector<384xf32>, %b: vector<96xf32>, %c: vector<4xf32>) -> vector<4xf32>
    attributes {translation_info = #launch} {
  // expected-note @below {{the lhs is anchored as}}
  %lhs = iree_vector_ext.to_layout %a to layout(#flat) : vector<384xf32>
  %rhs = iree_vector_ext.to_layout %b to layout(#vector) : vector<96xf32>
  %acc = iree_vector_ext.to_layout %c to layout(#rows) : vector<4xf32>
  %rows = vector.shape_cast %lhs : vector<384xf32> to vector<4x96xf32>
  // expected-error @below {{the layout of the lhs does not survive the reshape}}
  %0 = vector.contract #matvec %rows, %rhs, %acc : vector<4x96xf32>, vector<96xf32> into vector<4xf32>
  %result = iree_vector_ext.to_layout %0 to layout(#rows) : vector<4xf32>
  return %result : vector<4xf32>
}

func.func @no_anchor(%b: vector<96xf32>, %c: vector<4xf32>) -> vector<4xf32> attributes {translation_info = #launch} {
  %a = arith.constant dense<1.0> : vector<4x96xf32>
  // expected-error @below {{this vector.contract has no layout}}
  %0 = vector.contract #matvec %a, %b, %c : vector<4x96xf32>, vector<96xf32> into vector<4xf32>
  return %0 : vector<4xf32>
}

// IREE ends a partial reduction with a weighted sum that never had a config.
func.func @merge_of_partial_results(%a: vector<4x96xf32>, %weights: vector<96xf32>, %n: index) -> vector<4xf32>
    attributes {translation_info = #launch} {
  %c1 = arith.constant 1 : index
  %zeros = arith.constant dense<0.0> : vector<4xf32>
  %partial = scf.for %i = %c1 to %n step %c1 iter_args(%sum = %a) -> vector<4x96xf32> {
    %next = iree_vector_ext.to_layout %sum to layout(#matrix) : vector<4x96xf32>
    scf.yield %next : vector<4x96xf32>
  }
  %0 = vector.contract #matvec %partial, %weights, %zeros : vector<4x96xf32>, vector<96xf32> into vector<4xf32>
  return %0 : vector<4xf32>
}
