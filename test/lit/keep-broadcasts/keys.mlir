// RUN: layout-opt --keep-broadcasts %s | FileCheck %s

// The values repeat along one of two axes of the keys. The queries repeat along their rows, which is harmless.
// CHECK-LABEL: @pages
// CHECK: %[[QUERIES:.+]] = linalg.broadcast
// CHECK: util.optimization_barrier
// CHECK: %[[VALUES:.+]] = flow.tensor.tie_shape
// CHECK: ins(%[[QUERIES]], %{{.+}}, %[[VALUES]],
!rows = tensor<4x8xf16>
!pages = tensor<2x4x8xf16>
func.func @pages(%row: tensor<8xf16>, %k: !pages, %page: !rows, %scale: f16, %out: !rows) -> !rows {
  %q = linalg.broadcast ins(%row : tensor<8xf16>) outs(%out : !rows) dimensions = [0]
  %v = linalg.broadcast ins(%page : !rows) outs(%k : !pages) dimensions = [0]
  %o = iree_linalg_ext.attention <{indexing_maps = [
      affine_map<(m, n, h, p, s) -> (m, h)>, affine_map<(m, n, h, p, s) -> (p, s, h)>,
      affine_map<(m, n, h, p, s) -> (p, s, n)>, affine_map<(m, n, h, p, s) -> ()>,
      affine_map<(m, n, h, p, s) -> (m, n)>]}>
      ins(%q, %k, %v, %scale : !rows, !pages, !pages, f16) outs(%out : !rows) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !rows
  return %o : !rows
}
