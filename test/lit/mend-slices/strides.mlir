// RUN: layout-opt --mend-slices %s | FileCheck %s

!in = !iree_tensor_ext.dispatch.tensor<readonly:tensor<16xf32>>
!out = !iree_tensor_ext.dispatch.tensor<readwrite:tensor<24xf32>>

// CHECK-LABEL: @every_other_to_every_third
// CHECK: %[[WHOLE:.+]] = iree_tensor_ext.dispatch.tensor.load {{.*}} sizes = [16], strides = [1]
// CHECK: %[[READ:.+]] = linalg.generic
// CHECK: tensor.extract %[[WHOLE]]
// CHECK: %[[WRITTEN:.+]] = iree_linalg_ext.map_store %[[READ]]
// CHECK: iree_tensor_ext.dispatch.tensor.store %[[WRITTEN]], {{.*}} sizes = [24], strides = [1]
func.func @every_other_to_every_third(%in: !in, %out: !out) {
  %x = iree_tensor_ext.dispatch.tensor.load %in, offsets = [1], sizes = [8], strides = [2] : !in -> tensor<8xf32>
  iree_tensor_ext.dispatch.tensor.store %x, %out, offsets = [0], sizes = [8], strides = [3] : tensor<8xf32> -> !out
  return
}
