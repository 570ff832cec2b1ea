// RUN: %causal --target=gfx950 | %staggered %promoted --overlap --ping-pong --place-barriers --distribute-tiles --wave-priorities --wave-priorities | FileCheck %s
// RUN: %causal --target=gfx950 | %staggered %promoted --overlap --place-barriers --distribute-tiles --wave-priorities | FileCheck %s --check-prefix=IN-STEP

// CHECK: rocdl.s.setprio 1
// CHECK-NEXT: amdgpu.lds_barrier
// CHECK-COUNT-5: amdgpu.mfma
// CHECK-NEXT: rocdl.s.setprio 0
// CHECK: rocdl.s.setprio 1
// CHECK-NEXT: amdgpu.lds_barrier
// CHECK: rocdl.s.setprio 0
// CHECK-NOT: rocdl.s.setprio

// IN-STEP-NOT: rocdl.s.setprio
// IN-STEP: return
