// RUN: %causal --target=gfx942 | %planned %promoted --wide-loads --shared-layouts | FileCheck %s --check-prefix=CDNA3
// RUN: %causal --target=gfx950 | %planned %promoted --wide-loads --shared-layouts | FileCheck %s --check-prefix=CDNA4

// K's rows are padded. V is stored key by key, with the two runs that a lane reads made adjacent.
// CDNA3: memref.alloc() {{.*}}minor = 0 : i64, layout_passes.pitch = 72 : i64}
// CDNA3: memref.alloc() {{.*}}interleave = [4, 2, 2], layout_passes.minor = 0

// A load straight to LDS leaves no room for padding.
// CDNA4: memref.alloc() {{.*}}minor = 0 : i64, layout_passes.pitch = 64 : i64, layout_passes.swizzle =
// CDNA4: memref.alloc() {{.*}}minor = 1 : i64, layout_passes.pitch = 64 : i64, layout_passes.swizzle =
