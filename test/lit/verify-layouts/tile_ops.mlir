// RUN: layout-opt --target=gfx942 --verify-layouts --verify-diagnostics %s -o /dev/null

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [64, 1, 1] subgroup_size = 64>
#plain = {shape = [16, 32], element_bytes = 2, minor = 1, pitch = 32}
#folded = {shape = [16, 32], element_bytes = 2, minor = 1, pitch = 32, swizzle = [32]}
!tile = tensor<16x32xf16>
!buffer = memref<16x32xf16, #gpu.address_space<workgroup>>
!rows = tensor<16xf32>

func.func @malformed(%tile: !tile, %other: !buffer, %i: index, %fill: f16)
    attributes {layout_passes.planned, translation_info = #launch} {
  // expected-error @+1 {{in this layout_passes.fetch, there is no such op}}
  "layout_passes.fetch"() : () -> ()
  // expected-error @+1 {{it must have the form (index) -> ()}}
  "layout_passes.step"() : () -> ()
  // expected-error @+1 {{it has no field 'count'; remove it}}
  "layout_passes.wait"() {count = 1, spared = 0} : () -> ()
  // expected-error @+1 {{it has no 'operand'; add it}}
  %0 = "layout_passes.transfer"(%tile) : (!tile) -> !tile
  // expected-error @+1 {{copies is 9, but must be one of 1, 2, 3, 4, 5, 6, 7, 8}}
  %1 = "layout_passes.buffer"() {operand = "B1", layout = #plain, copies = 9, phase = "loop"} : () -> !buffer
  // expected-error @+1 {{its layout cannot hold the tile: it puts some elements past the end}}
  %2 = "layout_passes.buffer"() {operand = "B1", layout = #folded, copies = 1, phase = "loop"} : () -> !buffer
  // expected-error @+1 {{its memref must be the result of a layout_passes.buffer}}
  "layout_passes.copy"(%tile, %other) {path = "registers"} : (!tile, !buffer) -> ()
  // expected-error @+1 {{its slopes must be constants}}
  %3 = "layout_passes.band_mask"(%tile, %fill, %i, %i, %i) {skippable = [false]} : (!tile, f16, index, index, index) -> !tile
  return
}

func.func @shares_of_another_kind(%scores: tensor<16x32xf32>, %start: !rows)
    attributes {layout_passes.planned, translation_info = #launch} {
  %0 = "layout_passes.reduce_within_lanes"(%scores, %start) {kind = "max"} : (tensor<16x32xf32>, !rows) -> !rows
  // expected-error @+1 {{this sum takes the shares of a max}}
  %1 = "layout_passes.reduce_across_lanes"(%0) {kind = "sum"} : (!rows) -> !rows
  return
}

func.func @shares_not_joined(%scores: tensor<16x32xf32>, %start: !rows) -> !rows
    attributes {layout_passes.planned, translation_info = #launch} {
  %0 = "layout_passes.reduce_within_lanes"(%scores, %start) {kind = "sum"} : (tensor<16x32xf32>, !rows) -> !rows
  // expected-error @+1 {{takes only one lane's share of each row}}
  return %0 : !rows
}
