// RUN: cat %S/../Inputs/device.mlir %s | layout-opt --fuse-gathers | FileCheck %s

!x = tensor<64x64xf16>
!pool = tensor<9x16x64xf16>
!table = tensor<4xi32>
!pages = tensor<4x16x64xf16>
!x_in = !iree_tensor_ext.dispatch.tensor<readonly:tensor<64x64xf16>>
!x_out = !iree_tensor_ext.dispatch.tensor<writeonly:tensor<64x64xf16>>
!pool_in = !iree_tensor_ext.dispatch.tensor<readonly:tensor<9x16x64xf16>>
!table_in = !iree_tensor_ext.dispatch.tensor<readonly:tensor<4xi32>>
!pages_out = !iree_tensor_ext.dispatch.tensor<writeonly:tensor<4x16x64xf16>>

// Of the two dispatches, one is left. It finds a key's page and its place there by dividing.
// CHECK: flow.dispatch.workgroups
// CHECK-NOT: flow.dispatch.workgroups
// CHECK: %[[KEYS:.+]] = linalg.generic
// CHECK: arith.divui
// CHECK: tensor.extract {{.*}} : tensor<4xi32>
// CHECK: tensor.extract {{.*}} : tensor<9x16x64xf16>
// CHECK: iree_linalg_ext.attention {{.*}}%[[KEYS]],
// CHECK-NOT: flow.dispatch.workgroups
func.func @main(%query: !x, %pool: !pool, %table: !table) -> !x {
  %pages = flow.dispatch.workgroups(%pool, %table) : (!pool, !table) -> !pages =
      (%pool_in: !pool_in, %table_in: !table_in, %out: !pages_out) {
    %p = iree_tensor_ext.dispatch.tensor.load %pool_in, offsets = [0, 0, 0], sizes = [9, 16, 64], strides = [1, 1, 1] : !pool_in -> !pool
    %t = iree_tensor_ext.dispatch.tensor.load %table_in, offsets = [0], sizes = [4], strides = [1] : !table_in -> !table
    %empty = tensor.empty() : !pages
    %g = iree_linalg_ext.gather dimension_map = [0] ins(%p, %t : !pool, !table) outs(%empty : !pages) -> !pages
    iree_tensor_ext.dispatch.tensor.store %g, %out, offsets = [0, 0, 0], sizes = [4, 16, 64], strides = [1, 1, 1] : !pages -> !pages_out
    flow.return
  }
  %cache = flow.tensor.reshape %pages : !pages -> !x
  %result = flow.dispatch.workgroups(%query, %cache) : (!x, !x) -> !x = (%q_in: !x_in, %k_in: !x_in, %out: !x_out) {
    %q = iree_tensor_ext.dispatch.tensor.load %q_in, offsets = [0, 0], sizes = [64, 64], strides = [1, 1] : !x_in -> !x
    %k = iree_tensor_ext.dispatch.tensor.load %k_in, offsets = [0, 0], sizes = [64, 64], strides = [1, 1] : !x_in -> !x
    %scale = arith.constant 0.125 : f16
    %empty = tensor.empty() : !x
    %o = iree_linalg_ext.attention <{indexing_maps = [
        affine_map<(m, n, h, s) -> (m, h)>, affine_map<(m, n, h, s) -> (s, h)>, affine_map<(m, n, h, s) -> (s, n)>,
        affine_map<(m, n, h, s) -> ()>, affine_map<(m, n, h, s) -> (m, n)>]}>
        ins(%q, %k, %k, %scale : !x, !x, !x, f16) outs(%empty : !x) {
    ^bb0(%score: f32):
      iree_linalg_ext.yield %score : f32
    } -> !x
    iree_tensor_ext.dispatch.tensor.store %o, %out, offsets = [0, 0], sizes = [64, 64], strides = [1, 1] : !x -> !x_out
    flow.return
  }
  return %result : !x
}
