// RUN: layout-compile --quiet --target=gfx942 --compile-to=dispatch-creation %S/../Inputs/causal.mlir > %t
// RUN: FileCheck %s --check-prefix=BEFORE < %t
// RUN: layout-opt --fuse-masks %t | FileCheck %s

// BEFORE-COUNT-2: flow.dispatch.workgroups

// CHECK: flow.dispatch.workgroups
// CHECK-NOT: flow.dispatch.workgroups
// CHECK: %[[MASK:.+]] = linalg.generic
// CHECK: arith.cmpi sle
// CHECK: iree_linalg_ext.attention {{.*}}%[[MASK]] :
// CHECK-NOT: flow.dispatch.workgroups
