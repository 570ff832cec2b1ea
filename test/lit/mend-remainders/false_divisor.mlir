// RUN: layout-opt --mend-remainders %s | FileCheck %s

// CHECK-LABEL: @negative_factor
// CHECK: %[[X:.+]] = arith.muli
// CHECK: %[[QUOTIENT:.+]] = arith.divui %[[X]], %[[N:.+]] :
// CHECK: %[[WHOLE:.+]] = arith.muli %[[QUOTIENT]], %[[N]]
// CHECK: arith.subi %[[X]], %[[WHOLE]]
func.func @negative_factor(%i: i64) -> i64 {
  %minus_one = arith.constant -1 : i64
  %three = arith.constant 3 : i64
  %x = arith.muli %i, %minus_one : i64
  %r = arith.remui %x, %three : i64
  return %r : i64
}

// CHECK-LABEL: @power_of_two
// CHECK: arith.remui
func.func @power_of_two(%i: i64) -> i64 {
  %eight = arith.constant 8 : i64
  %three = arith.constant 3 : i64
  %x = arith.muli %i, %eight : i64
  %r = arith.remui %x, %three : i64
  return %r : i64
}
