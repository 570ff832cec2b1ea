// RUN: layout-opt --widen-host-integers %s | FileCheck %s

// CHECK-LABEL: @host
// CHECK: arith.addi {{.*}} : i8
// CHECK: arith.shrui
// CHECK: %[[WIDE:.+]] = arith.divui {{.*}} : i32
// CHECK: arith.trunci %[[WIDE]] : i32 to i8
util.func public @host(%a: i8, %b: i8) -> i8 {
  %sum = arith.addi %a, %b : i8
  %r = arith.divui %sum, %b : i8
  util.return %r : i8
}

// CHECK-LABEL: @kernel
// CHECK-NEXT: arith.divui {{.*}} : i8
func.func @kernel(%a: i8, %b: i8) -> i8 {
  %r = arith.divui %a, %b : i8
  return %r : i8
}
