// RUN: cat %S/../Inputs/device.mlir %s | layout-opt --merge-dispatches | FileCheck %s

#same = affine_map<(m, n) -> (m, n)>
!x = tensor<512x512xf16>
!y = tensor<512x512xf32>
!x_in = !iree_tensor_ext.dispatch.tensor<readonly:!x>
!y_in = !iree_tensor_ext.dispatch.tensor<readonly:!y>
!out = !iree_tensor_ext.dispatch.tensor<writeonly:!y>

// CHECK: flow.dispatch.workgroups
// CHECK: linalg.matmul
// CHECK-NOT: flow.dispatch.workgroups
// CHECK: math.absf
// CHECK-NOT: flow.dispatch.workgroups
func.func @main(%x: !x) -> !y {
  %product = flow.dispatch.workgroups(%x) : (!x) -> !y = (%in: !x_in, %out: !out) {
    %a = iree_tensor_ext.dispatch.tensor.load %in, offsets = [0, 0], sizes = [512, 512], strides = [1, 1] : !x_in -> !x
    %zero = arith.constant 0.0 : f32
    %empty = tensor.empty() : !y
    %zeros = linalg.fill ins(%zero : f32) outs(%empty : !y) -> !y
    %y = linalg.matmul ins(%a, %a : !x, !x) outs(%zeros : !y) -> !y
    iree_tensor_ext.dispatch.tensor.store %y, %out, offsets = [0, 0], sizes = [512, 512], strides = [1, 1] : !y -> !out
    flow.return
  }
  %sizes = flow.dispatch.workgroups(%product) : (!y) -> !y = (%in: !y_in, %out: !out) {
    %a = iree_tensor_ext.dispatch.tensor.load %in, offsets = [0, 0], sizes = [512, 512], strides = [1, 1] : !y_in -> !y
    %empty = tensor.empty() : !y
    %y = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]} ins(%a : !y) outs(%empty : !y) {
    ^bb0(%sum: f32, %old: f32):
      %size = math.absf %sum : f32
      linalg.yield %size : f32
    } -> !y
    iree_tensor_ext.dispatch.tensor.store %y, %out, offsets = [0, 0], sizes = [512, 512], strides = [1, 1] : !y -> !out
    flow.return
  }
  return %sizes : !y
}
