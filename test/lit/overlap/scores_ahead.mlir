// RUN: %causal --target=gfx950 | %staggered %promoted --overlap | FileCheck %s

// The first scores are multiplied before the loop, which ends a step early.
// CHECK: "layout_passes.read"(%[[KEYS:.+]], %c0)
// CHECK: scf.for %[[I:.+]] = %c0 to %c15

// A step takes the softmax of the scores that it was handed, and then multiplies the next step's.
// CHECK: math.exp2
// CHECK: "layout_passes.read"(%[[KEYS]], %{{[0-9]+}})
// CHECK: "layout_passes.read"(%[[VALUES:.+]], %[[I]])

// The last step has no scores to multiply.
// CHECK: math.exp2
// CHECK: "layout_passes.read"(%[[VALUES]], %c15)
