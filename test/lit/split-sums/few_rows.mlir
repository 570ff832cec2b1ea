// RUN: cat %S/../Inputs/device.mlir %s | layout-opt --split-sums | FileCheck %s
// RUN: cat %S/../Inputs/device.mlir %s | layout-opt --split-sums=units=1 | FileCheck %s --check-prefix=WHOLE

!x = tensor<16x8192xf16>
!weights = tensor<8192x64xf16>
!y = tensor<16x64xf32>
!x_in = !iree_tensor_ext.dispatch.tensor<readonly:!x>
!weights_in = !iree_tensor_ext.dispatch.tensor<readonly:!weights>
!out = !iree_tensor_ext.dispatch.tensor<writeonly:!y>

// One tile cannot fill a GPU, so each of 32 parts sums 256 terms.
// CHECK: flow.dispatch.workgroups{{.*}} -> tensor<32x16x64xf32>
// CHECK: flow.dispatch.workgroups{{.*}} -> tensor<16x64xf32>
// CHECK-COUNT-32: tensor.extract

// WHOLE: flow.dispatch.workgroups{{.*}} -> tensor<16x64xf32>
// WHOLE-NOT: flow.dispatch.workgroups
func.func @main(%x: !x, %weights: !weights) -> !y {
  %result = flow.dispatch.workgroups(%x, %weights) : (!x, !weights) -> !y = (%x_in: !x_in, %weights_in: !weights_in, %out: !out) {
    %a = iree_tensor_ext.dispatch.tensor.load %x_in, offsets = [0, 0], sizes = [16, 8192], strides = [1, 1] : !x_in -> !x
    %b = iree_tensor_ext.dispatch.tensor.load %weights_in, offsets = [0, 0], sizes = [8192, 64], strides = [1, 1] : !weights_in -> !weights
    %zero = arith.constant 0.0 : f32
    %empty = tensor.empty() : !y
    %zeros = linalg.fill ins(%zero : f32) outs(%empty : !y) -> !y
    %y = linalg.matmul ins(%a, %b : !x, !weights) outs(%zeros : !y) -> !y
    iree_tensor_ext.dispatch.tensor.store %y, %out, offsets = [0, 0], sizes = [16, 64], strides = [1, 1] : !y -> !out
    flow.return
  }
  return %result : !y
}
