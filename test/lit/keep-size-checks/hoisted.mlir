// RUN: layout-opt --keep-size-checks %s | FileCheck %s
// RUN: layout-opt --pass-pipeline='keep-size-checks,iree-util-strip-debug-ops,restore-size-checks' %s | FileCheck %s --check-prefix=BACK

// BACK: cf.assert %{{.+}}, "open"

// One check folds away, and the other moves above the work.
// CHECK-LABEL: @main
// CHECK-NOT: "proved"
// CHECK: util.status.check_ok %{{.+}}, "open"
// CHECK-NOT: "proved"
// CHECK: linalg.copy
// CHECK-NOT: "proved"
func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>, %c: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %copy = linalg.copy ins(%a : tensor<?xf32>) outs(%c : tensor<?xf32>) -> tensor<?xf32>
  %made = tensor.dim %copy, %zero : tensor<?xf32>
  %again = tensor.dim %copy, %zero : tensor<?xf32>
  %other = tensor.dim %b, %zero : tensor<?xf32>
  %proved = arith.cmpi eq, %made, %again : index
  cf.assert %proved, "proved" {layout_passes.size_check = true}
  %open = arith.cmpi eq, %made, %other : index
  cf.assert %open, "open" {layout_passes.size_check = true}
  return %copy : tensor<?xf32>
}
