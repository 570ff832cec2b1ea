// RUN: %causal --target=gfx942 | %planned %promoted --distribute-tiles --hardware-exp2 | FileCheck %s --check-prefix=AMD
// RUN: %causal --target=sm_80 | %planned %promoted --distribute-tiles --hardware-exp2 | FileCheck %s --check-prefix=NVIDIA

// A lane has 32 scores and one row, or 64 scores and four rows.
// AMD-COUNT-33: rocdl.exp2
// AMD-NOT: exp2 %
// NVIDIA-COUNT-68: nvvm.ex2
// NVIDIA-NOT: math.exp2
