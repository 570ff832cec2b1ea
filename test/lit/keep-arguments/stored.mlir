// RUN: layout-opt --keep-arguments %s | FileCheck %s

!row = tensor<8xf32>
flow.executable private @kernels { flow.executable.export public @reverse }

// CHECK-LABEL: @overwritten(
// CHECK: %[[NEW:.+]] = flow.dispatch
// CHECK: %[[DONE:.+]] = util.optimization_barrier %[[NEW]]
// CHECK: hal.tensor.alias %[[DONE]]
util.func @overwritten(%buffer: !hal.buffer_view) -> !row {
  %x = hal.tensor.import %buffer : !hal.buffer_view -> !row
  %new = flow.dispatch @kernels::@reverse(%x) : (!row) -> !row
  %stored = hal.tensor.alias %new : !row to %buffer : !hal.buffer_view
  util.return %stored : !row
}

// An update of a cache is not copied.
// CHECK-LABEL: @updated(
// CHECK-NOT: util.optimization_barrier
util.func @updated(%buffer: !hal.buffer_view, %part: tensor<2xf32>, %at: index) -> !row {
  %x = hal.tensor.import %buffer : !hal.buffer_view -> !row
  %new = flow.tensor.update %part, %x[%at] : tensor<2xf32> -> %x as !row
  %stored = hal.tensor.alias %new : !row to %buffer : !hal.buffer_view
  util.return %stored : !row
}
