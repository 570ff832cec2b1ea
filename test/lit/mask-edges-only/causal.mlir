// RUN: %causal --target=gfx942 | %planned --mask-edges-only | FileCheck %s

// One branch serves the diagonal and the end of the keys.
// CHECK: %[[SCORES:.+]] = linalg.generic {{.*}}mma_kind
// CHECK: %[[MARGIN:.+]] = arith.minsi
// CHECK: %[[EDGE:.+]] = arith.cmpi slt, %[[MARGIN]]
// CHECK-NEXT: %[[MASKED:.+]] = scf.if %[[EDGE]]
// CHECK-NEXT: linalg.generic {{.*}}ins(%[[SCORES]],{{.*}}role = "mask"
// CHECK: } else {
// CHECK-NEXT: scf.yield %[[SCORES]]
// CHECK: ins(%[[MASKED]] :{{.*}}role = "scale"
