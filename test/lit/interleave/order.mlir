// RUN: %causal --target=gfx950 | %staggered %promoted --wide-loads --overlap --place-barriers --distribute-tiles --hardware-exp2 --interleave | FileCheck %s
// RUN: %causal --target=gfx950 | not %planned --interleave 2>&1 | FileCheck %s --check-prefix=EARLY

// Reads of keys run ahead of the products, with exponentials between those, and fences hold them there.
// CHECK: scf.for
// CHECK: amdgpu.lds_barrier
// CHECK-COUNT-4: vector.load {{.*}}workgroup
// CHECK: rocdl.sched.barrier
// CHECK-NEXT: amdgpu.mfma
// CHECK-NEXT: rocdl.sched.barrier
// CHECK-NOT: amdgpu.mfma
// CHECK: rocdl.exp2
// CHECK: amdgpu.mfma
// CHECK-NOT: amdgpu.mfma
// CHECK: rocdl.exp2

// EARLY: error: interleave needs per-thread code; run distribute-tiles first
