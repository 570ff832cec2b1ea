// RUN: %causal --target=gfx942 | %planned --anchor-layouts --anchor-global-reads | FileCheck %s

// Eight lanes read one 128-byte row, 16 bytes each. K's tile is indexed (head, key) and V's (key, column).
// Q is not promoted, so it is read in the intrinsic's layout.
// CHECK: %[[K:.+]] = iree_vector_ext.to_layout %padded{{.*}}thread_tile = [8, 8], element_tile = [8, 1]{{.*}}thread_strides = [1, 8]
// CHECK-NEXT: iree_vector_ext.to_layout %[[K]] {{.*}}shared_memory_conversion
// CHECK-NEXT: iree_vector_ext.to_layout %padded{{.*}}thread_tile = [32, 2], element_tile = [1, 8]
// CHECK: %[[V:.+]] = iree_vector_ext.to_layout %padded{{.*}}thread_tile = [8, 8], element_tile = [1, 8]{{.*}}thread_strides = [8, 1]
// CHECK-NEXT: iree_vector_ext.to_layout %[[V]] {{.*}}shared_memory_conversion
