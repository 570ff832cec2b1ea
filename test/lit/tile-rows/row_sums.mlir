// RUN: layout-opt --target=sm_80 --tile-rows --mlir-print-local-scope %s | FileCheck %s

#bindings = #hal.pipeline.layout<bindings = [#hal.pipeline.binding<storage_buffer>, #hal.pipeline.binding<storage_buffer>]>
!rows = tensor<200x384xf32>
!sums = tensor<200xf32>
!in = !iree_tensor_ext.dispatch.tensor<readonly:!rows>
!out = !iree_tensor_ext.dispatch.tensor<writeonly:!sums>

// A row is 96 runs of 16 bytes, so each lane of a subgroup takes three.
// CHECK: layout_passes.planned
// CHECK: "layout_passes.load"
// CHECK: iree_vector_ext.to_layout {{.*}}batch_tile = [1, 3], {{.*}}thread_tile = [1, 32], element_tile = [1, 4]
// CHECK: "layout_passes.store"
func.func @row_sums() {
  %zero = arith.constant 0.0 : f32
  %in = hal.interface.binding.subspan layout(#bindings) binding(0) : !in
  %out = hal.interface.binding.subspan layout(#bindings) binding(1) : !out
  %rows = iree_tensor_ext.dispatch.tensor.load %in, offsets = [0, 0], sizes = [200, 384], strides = [1, 1] : !in -> !rows
  %empty = tensor.empty() : !sums
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !sums) -> !sums
  %sums = linalg.reduce { arith.addf } ins(%rows : !rows) outs(%zeros : !sums) dimensions = [1]
  iree_tensor_ext.dispatch.tensor.store %sums, %out, offsets = [0], sizes = [200], strides = [1] : !sums -> !out
  return
}
