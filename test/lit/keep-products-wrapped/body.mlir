// RUN: layout-opt --keep-products-wrapped %s | FileCheck %s

#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]}
!bytes = tensor<8x8xi8>
!sums = tensor<8x8xi32>

// CHECK-LABEL: @wraps
// CHECK: %[[LOW:.+]] = arith.shrsi
// CHECK: arith.addi %{{.+}}, %[[LOW]]
func.func @wraps(%a: !bytes, %b: !bytes, %c: !sums) -> !sums {
  %r = linalg.generic #matmul ins(%a, %b : !bytes, !bytes) outs(%c : !sums) {
  ^bb0(%x: i8, %y: i8, %sum: i32):
    %product = arith.muli %x, %y : i8
    %wide = arith.extsi %product : i8 to i32
    %more = arith.addi %sum, %wide : i32
    linalg.yield %more : i32
  } -> !sums
  return %r : !sums
}

// CHECK-LABEL: @fits
// CHECK-NOT: arith.shrsi
func.func @fits(%a: !bytes, %b: !bytes, %c: !sums) -> !sums {
  %r = linalg.generic #matmul ins(%a, %b : !bytes, !bytes) outs(%c : !sums) {
  ^bb0(%x: i8, %y: i8, %sum: i32):
    %left = arith.extsi %x : i8 to i16
    %right = arith.extsi %y : i8 to i16
    %product = arith.muli %left, %right : i16
    %wide = arith.extsi %product : i16 to i32
    %more = arith.addi %sum, %wide : i32
    linalg.yield %more : i32
  } -> !sums
  return %r : !sums
}
