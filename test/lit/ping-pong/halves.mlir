// RUN: %causal --target=gfx950 | %staggered %promoted --wide-loads --overlap --ping-pong --ping-pong --place-barriers --verify-barriers | FileCheck %s
// RUN: %causal --target=gfx950 | %planned %promoted --overlap --ping-pong | FileCheck %s --check-prefix=IN-STEP

// The second half falls behind before the loop, and the first lets it catch up after. Each product has its
// turn, and the wait before a turn leaves the four copies that started last in flight.
// CHECK: "layout_passes.half_barrier"() {half = 1
// CHECK: "layout_passes.step"
// CHECK-NEXT: "layout_passes.wait"() {spared = 4
// CHECK-NEXT: gpu.barrier
// CHECK: {instruction = "plain"}
// CHECK: "layout_passes.wait"() {spared = 4
// CHECK-NEXT: gpu.barrier
// CHECK: {instruction = "transpose"}
// CHECK-NOT: gpu.barrier
// CHECK: "layout_passes.half_barrier"() {half = 0
// CHECK-NOT: layout_passes.half_barrier

// IN-STEP-NOT: layout_passes.half_barrier
// IN-STEP: "layout_passes.step"
// IN-STEP-NOT: layout_passes.half_barrier
