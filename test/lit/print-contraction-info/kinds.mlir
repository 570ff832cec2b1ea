// RUN: layout-opt --print-contraction-info %s -o %t | FileCheck %s

#maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>]
#loops = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>]
#undistributed = #iree_gpu.mma_semantics<distributed = false, opaque = true>
!lhs = tensor<64x32xf16>
!rhs = tensor<32x128xf16>
!acc = tensor<64x128xf32>

// CHECK: kinds.mlir:{{[0-9]+}}:8: remark: linalg.matmul: batch = [], m = [0], n = [1], k = [2]
func.func @named(%a: !lhs, %b: !rhs, %c: !acc) -> !acc {
  %0 = linalg.matmul
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}

// CHECK-NEXT: linalg.batch_matvec: batch = [0], m = [1], n = [], k = [2]
func.func @no_n(%a: tensor<2x4x8xf32>, %b: tensor<2x8xf32>, %c: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %0 = linalg.batch_matvec
      ins(%a, %b : tensor<2x4x8xf32>, tensor<2x8xf32>) outs(%c : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %0 : tensor<2x4xf32>
}

// CHECK-NEXT: linalg.generic: batch = [2, 7], m = [3, 6], n = [1, 4], k = [0, 5]
!t = tensor<2x2x2x2x2x2xf32>
func.func @several_of_each(%a: !t, %b: !t, %c: !t) -> !t {
  %0 = linalg.generic {
      indexing_maps = [affine_map<(k0, n0, b0, m0, n1, k1, m1, b1) -> (m1, k0, b0, b1, m0, k1)>,
                       affine_map<(k0, n0, b0, m0, n1, k1, m1, b1) -> (b1, k1, n1, n0, k0, b0)>,
                       affine_map<(k0, n0, b0, m0, n1, k1, m1, b1) -> (n0, m0, b0, m1, b1, n1)>],
      iterator_types = ["reduction", "parallel", "parallel", "parallel", "parallel", "reduction", "parallel", "parallel"]}
      ins(%a, %b : !t, !t) outs(%c : !t) {
  ^bb0(%x: f32, %y: f32, %sum: f32):
    %product = arith.mulf %x, %y : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> !t
  return %0 : !t
}

// CHECK-NEXT: vector.contract: batch = [], m = [0], n = [1], k = [2]
func.func @vectors(%a: vector<4x4xf32>) -> vector<4x4xf32> {
  %0 = vector.contract {indexing_maps = #maps, iterator_types = ["parallel", "parallel", "reduction"]}
      %a, %a, %a : vector<4x4xf32>, vector<4x4xf32> into vector<4x4xf32>
  return %0 : vector<4x4xf32>
}

// CHECK-NEXT: iree_codegen.inner_tiled: batch = [], m = [0], n = [1], k = [2]
func.func @tiles(%a: tensor<1x1x16x16xf16>, %c: tensor<1x1x16x16xf32>) -> tensor<1x1x16x16xf32> {
  %0 = iree_codegen.inner_tiled ins(%a, %a) outs(%c) <indexing_maps = #maps, iterator_types = #loops,
      kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, semantics = #undistributed>
      : tensor<1x1x16x16xf16>, tensor<1x1x16x16xf16> into tensor<1x1x16x16xf32>
  return %0 : tensor<1x1x16x16xf32>
}

// CHECK-NOT: remark
func.func @no_contraction(%a: tensor<8xf32>, %b: tensor<3xf32>, %c: tensor<6xf32>) -> tensor<6xf32> {
  %0 = linalg.conv_1d
      ins(%a, %b : tensor<8xf32>, tensor<3xf32>) outs(%c : tensor<6xf32>) -> tensor<6xf32>
  return %0 : tensor<6xf32>
}
