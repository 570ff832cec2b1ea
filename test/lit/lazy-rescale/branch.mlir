// RUN: %causal --target=gfx942 | %planned --lazy-rescale | FileCheck %s

// CHECK: role = "peak", layout_passes.within_lanes = true
// CHECK: %[[ANY:.+]] = linalg.generic {{.*}}role = "any"
// CHECK: %[[GREW:.+]] = tensor.extract %[[ANY]]
// CHECK: %[[NEW:.+]]:3 = scf.if %[[GREW]]
// CHECK: combiner = "arith.maxnumf"
// CHECK: role = "shrink"
// CHECK-COUNT-2: role = "rescale"
// CHECK: } else {
// CHECK: %[[NEW]]#0 : {{.*}}role = "weights"
// CHECK: outs(%[[NEW]]#1 {{.*}}role = "total"
// CHECK: outs(%[[NEW]]#2 {{.*}}mma_kind
