// RUN: %causal --target=gfx942 | %planned --lean-softmax | FileCheck %s

// CHECK: %[[SCORES:.+]] = linalg.generic {{.*}}role = "mask"
// CHECK: %[[PEAK:.+]] = linalg.generic {{.*}}ins(%[[SCORES]] :{{.*}}role = "peak"
// CHECK: linalg.generic {{.*}}ins(%[[PEAK]] : tensor<128xf32>)
// CHECK: arith.mulf
// CHECK: ins(%[[SCORES]] :{{.*}}role = "scale"
// CHECK: role = "weights"
// CHECK: role = "total", layout_passes.within_lanes = true
// CHECK: role = "stream"
// CHECK: layout_passes.combiner = "arith.addf"
