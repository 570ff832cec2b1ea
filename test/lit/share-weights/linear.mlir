// RUN: layout-opt --share-weights --mlir-print-local-scope %s | FileCheck %s

!x = tensor<2x8x16xf32>
!y = tensor<2x8x32xf32>

// CHECK-LABEL: @shared(
// CHECK-SAME: %[[X:[a-z0-9]+]]: tensor<2x8x16xf32>, %[[WEIGHTS:[a-z0-9]+]]:
// CHECK: linalg.contract {{.*}}-> (d0, d1, d3)>, {{.*}}-> (d2, d3)>, {{.*}} ins(%[[X]], %[[WEIGHTS]] :
func.func @shared(%x: !x, %weights: tensor<32x16xf32>, %start: !y) -> !y {
  %room = tensor.empty() : tensor<16x32xf32>
  %turned = linalg.transpose ins(%weights : tensor<32x16xf32>) outs(%room : tensor<16x32xf32>) permutation = [1, 0]
  %more = tensor.empty() : tensor<2x16x32xf32>
  %each = linalg.broadcast ins(%turned : tensor<16x32xf32>) outs(%more : tensor<2x16x32xf32>) dimensions = [0]
  %y = linalg.batch_matmul ins(%x, %each : !x, tensor<2x16x32xf32>) outs(%start : !y) -> !y
  return %y : !y
}

// A broadcast along the sum stays, as the op would lose a loop.
// CHECK-LABEL: @along_the_sum(
// CHECK: linalg.batch_matmul
func.func @along_the_sum(%x: !x, %rows: tensor<2x32xf32>, %start: !y) -> !y {
  %more = tensor.empty() : tensor<2x16x32xf32>
  %each = linalg.broadcast ins(%rows : tensor<2x32xf32>) outs(%more : tensor<2x16x32xf32>) dimensions = [1]
  %y = linalg.batch_matmul ins(%x, %each : !x, tensor<2x16x32xf32>) outs(%start : !y) -> !y
  return %y : !y
}
