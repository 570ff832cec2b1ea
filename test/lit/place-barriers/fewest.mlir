// RUN: %causal --target=gfx942 | %planned %promoted --overlap --place-barriers | FileCheck %s --check-prefix=ONE
// RUN: %causal --target=gfx1100 | %planned %promoted --overlap --place-barriers | FileCheck %s --check-prefix=TWO

// With one buffer a store must wait for the last step's reads.
// ONE-NOT: gpu.barrier
// ONE: scf.for
// ONE: gpu.barrier
// ONE-NEXT: store_to_buffer
// ONE-NEXT: store_to_buffer
// ONE: gpu.barrier
// ONE-NEXT: load_from_buffer
// ONE-NOT: gpu.barrier

// With two it goes to the copy that nobody reads.
// TWO-NOT: gpu.barrier
// TWO: store_to_buffer
// TWO-NOT: gpu.barrier
// TWO: store_to_buffer
// TWO: gpu.barrier
// TWO-NEXT: load_from_buffer
// TWO-NOT: gpu.barrier
