// RUN: layout-opt --widen-narrow-arithmetic %s | FileCheck %s
// RUN: layout-compile --target=gfx942 --configs=iree --compile-to=input %s -o %t 2>&1 | FileCheck %s --check-prefix=IREE

!square = !torch.vtensor<[8,8],f16>
!total = !torch.vtensor<[],f16>

// IREE merges the two sums, and both must be widened all the same.
// CHECK-LABEL: @sums
// CHECK-COUNT-2: torch.aten.sum {{.*}} : !torch.vtensor<[8,8],f32>, !torch.none -> !torch.vtensor<[],f32>
func.func @sums(%x: !square) -> (!total, !total) {
  %none = torch.constant.none
  // IREE: .mlir:{{[0-9]+}}:8: warning: the result can be wrong: IREE alone computes aten.sum step by step in 16 bits, where PyTorch uses f32 (in 2 places, first here); leave out --configs=iree
  %0 = torch.aten.sum %x, %none : !square, !torch.none -> !total
  %1 = torch.aten.sum %x, %none : !square, !torch.none -> !total
  return %0, %1 : !total, !total
}

// IREE sums a matmul in f32 by itself, and a product of two elements is rounded once.
// CHECK-LABEL: @rounded_once
// CHECK-NOT: f32
func.func @rounded_once(%x: !square) -> !square {
  %0 = torch.aten.mm %x, %x : !square, !square -> !square
  %1 = torch.aten.mul.Tensor %0, %x : !square, !square -> !square
  return %1 : !square
}

// CHECK-LABEL: @as_written
// CHECK-NOT: f32
func.func @as_written(%x: tensor<8xf16>, %start: tensor<f16>) -> tensor<f16> {
  %0 = linalg.reduce { arith.addf } ins(%x : tensor<8xf16>) outs(%start : tensor<f16>) dimensions = [0]
  return %0 : tensor<f16>
}
