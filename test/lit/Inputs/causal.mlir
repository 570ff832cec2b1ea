// Causal attention over 1000 tokens, which is no multiple of any tile.
!t = tensor<2x1000x64xf16>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {
  %blank = tensor.empty() : tensor<1000x1000xi1>
  %mask = linalg.generic {indexing_maps = [affine_map<(m, s) -> (m, s)>], iterator_types = ["parallel", "parallel"]}
      outs(%blank : tensor<1000x1000xi1>) {
  ^bb0(%old: i1):
    %m = linalg.index 0 : index
    %s = linalg.index 1 : index
    %seen = arith.cmpi sle, %s, %m : index
    linalg.yield %seen : i1
  } -> tensor<1000x1000xi1>
  %scale = arith.constant 0.125 : f16
  %empty = tensor.empty() : !t
  %result = iree_linalg_ext.attention <{indexing_maps = [
      affine_map<(b, m, n, k, s) -> (b, m, k)>, affine_map<(b, m, n, k, s) -> (b, s, k)>,
      affine_map<(b, m, n, k, s) -> (b, s, n)>, affine_map<(b, m, n, k, s) -> ()>,
      affine_map<(b, m, n, k, s) -> (m, s)>, affine_map<(b, m, n, k, s) -> (b, m, n)>]}>
      ins(%q, %k, %v, %scale, %mask : !t, !t, !t, f16, tensor<1000x1000xi1>) outs(%empty : !t) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !t
  return %result : !t
}
