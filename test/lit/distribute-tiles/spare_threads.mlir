// RUN: layout-compile --quiet --compile-to=executable-sources %s --target=sm_80 | layout-opt '--plan-kernels=plan="%S/../Inputs/head_40.json"' %promoted -o %t
// RUN: layout-opt %t --wide-loads --place-barriers --distribute-tiles | FileCheck %s --check-prefixes=CHECK,ASYNC
// RUN: layout-opt %t --place-barriers --distribute-tiles | FileCheck %s --check-prefixes=CHECK,PLAIN

// A row has five or six runs, and eight lanes. The spare lanes must not write the last run again.
// CHECK: scf.for
// CHECK: scf.if
// ASYNC-NEXT: nvgpu.device_async_copy
// PLAIN-NEXT: vector.store {{.*}}workgroup

!heads = tensor<2x256x40xf16>

func.func @main(%query: !heads, %key: !heads, %value: !heads) -> !heads {
  %scale = arith.constant 0.125 : f16
  %empty = tensor.empty() : !heads
  %result = iree_linalg_ext.attention <{indexing_maps = [
        affine_map<(head, row, col, depth, token) -> (head, row, depth)>,
        affine_map<(head, row, col, depth, token) -> (head, token, depth)>,
        affine_map<(head, row, col, depth, token) -> (head, token, col)>,
        affine_map<(head, row, col, depth, token) -> ()>,
        affine_map<(head, row, col, depth, token) -> (head, row, col)>]}>
      ins(%query, %key, %value, %scale : !heads, !heads, !heads, f16) outs(%empty : !heads) {
  ^bb0(%logit: f32):
    iree_linalg_ext.yield %logit : f32
  } -> !heads
  return %result : !heads
}
