// RUN: %causal --target=gfx942 | %planned %promoted --wide-loads | FileCheck %s --check-prefix=CDNA3
// RUN: %causal --target=gfx950 | %planned %promoted --wide-loads | FileCheck %s --check-prefix=CDNA4
// RUN: %causal --target=sm_80 | %planned %promoted --wide-loads | FileCheck %s --check-prefix=NVIDIA

// With no transposing read, a lane loads four rows of V, to write them out side by side.
// CDNA3: scf.for
// CDNA3: to_layout %padded{{.*}}element_tile = [8, 1]
// CDNA3: to_layout %padded{{.*}}element_tile = [4, 4]
// CDNA3-COUNT-2: layout_passes.read = "plain"

// CDNA4-COUNT-2: layout_passes.copy = "direct-to-lds"
// CDNA4: layout_passes.read = "plain"
// CDNA4: layout_passes.read = "transpose"

// NVIDIA: scf.for
// NVIDIA-COUNT-2: layout_passes.copy = "cp.async"
// NVIDIA-COUNT-2: layout_passes.read = "ldmatrix"
