// RUN: %causal --target=gfx942 | %planned %promoted --wide-loads --overlap | FileCheck %s --check-prefix=REGISTERS
// RUN: %causal --target=gfx950 | %planned %promoted --wide-loads --overlap | FileCheck %s --check-prefix=ASYNC

// A step stores the tiles that the step before it loaded, and loads the next before it multiplies.
// REGISTERS: scf.for {{.*}}, %[[K:\w+]] = %{{\w+}}, %[[V:\w+]] = %{{\w+}}) -> (
// REGISTERS: store_to_buffer %[[K]],
// REGISTERS: store_to_buffer %[[V]],
// REGISTERS: %[[NEXT_K:.+]] = iree_vector_ext.to_layout %padded
// REGISTERS: %[[NEXT_V:.+]] = iree_vector_ext.to_layout %padded
// REGISTERS-COUNT-2: mma_kind
// REGISTERS: scf.yield {{.*}}%[[NEXT_K]], %[[NEXT_V]]

// ASYNC-COUNT-2: memref.alloc(){{.*}}memref<2x64x64xf16
// ASYNC-COUNT-2: store_to_buffer {{.*}}ahead = 0
// ASYNC: scf.for
// ASYNC: store_to_buffer {{.*}}ahead = 1
// ASYNC: mma_kind
// ASYNC: store_to_buffer {{.*}}ahead = 1
// ASYNC: mma_kind
