// RUN: %causal --target=sm_80 | %planned %promoted | FileCheck %s

// Q passes through its buffer once, before the loop. A step stores both tiles before it reads either.
// CHECK: %[[Q:.+]] = memref.alloc(){{.*}}memref<128x64xf16, #gpu.address_space<workgroup>>
// CHECK: %[[K:.+]] = memref.alloc(){{.*}}memref<64x64xf16
// CHECK: %[[V:.+]] = memref.alloc(){{.*}}memref<64x64xf16
// CHECK: %[[RESULT:.+]] = memref.alloc() {layout_passes.after_loop = true
// CHECK: store_to_buffer %{{.+}}, %[[Q]] :
// CHECK: load_from_buffer %[[Q]] :
// CHECK: scf.for
// CHECK: store_to_buffer %{{.+}}, %[[K]] :
// CHECK-NEXT: store_to_buffer %{{.+}}, %[[V]] :
// CHECK: load_from_buffer %[[K]] :
// CHECK: load_from_buffer %[[V]] :
// CHECK: layout_passes.role = "stream"
// CHECK: store_to_buffer %{{.+}}, %[[RESULT]] :
