// RUN: layout-opt --target=gfx950 --verify-barriers --verify-diagnostics %s -o /dev/null

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [128, 1, 1] subgroup_size = 64>
#plain = {shape = [16, 32], element_bytes = 2, minor = 1, pitch = 32}
!tile = tensor<16x32xf16>
!buffer = memref<16x32xf16, #gpu.address_space<workgroup>>

func.func @two_barriers_apart(%tile: !tile) attributes {layout_passes.planned, translation_info = #launch} {
  %b = "layout_passes.buffer"() {operand = "B1", layout = #plain, copies = 1, phase = "loop"} : () -> !buffer
  "layout_passes.half_barrier"() {half = 1} : () -> ()
  "layout_passes.copy"(%tile, %b) {path = "registers"} : (!tile, !buffer) -> ()
  gpu.barrier
  gpu.barrier
  %0 = "layout_passes.read"(%b) {instruction = "plain"} : (!buffer) -> !tile
  "layout_passes.half_barrier"() {half = 0} : () -> ()
  return
}

func.func @one_barrier_apart(%tile: !tile) attributes {layout_passes.planned, translation_info = #launch} {
  %b = "layout_passes.buffer"() {operand = "B1", layout = #plain, copies = 1, phase = "loop"} : () -> !buffer
  "layout_passes.half_barrier"() {half = 1} : () -> ()
  // expected-note @+1 {{this is the copy}}
  "layout_passes.copy"(%tile, %b) {path = "registers"} : (!tile, !buffer) -> ()
  gpu.barrier
  // expected-error @+1 {{the halves of the workgroup are staggered, and too few barriers lie between them}}
  %0 = "layout_passes.read"(%b) {instruction = "plain"} : (!buffer) -> !tile
  "layout_passes.half_barrier"() {half = 0} : () -> ()
  return
}

// expected-error @+1 {{in the kernel, the halves of the workgroup go to different numbers of barriers}}
func.func @never_catches_up() attributes {layout_passes.planned, translation_info = #launch} {
  %b = "layout_passes.buffer"() {operand = "B1", layout = #plain, copies = 1, phase = "loop"} : () -> !buffer
  "layout_passes.half_barrier"() {half = 1} : () -> ()
  return
}

func.func @spared_too_many(%tile: !tile) attributes {layout_passes.planned, translation_info = #launch} {
  %b = "layout_passes.buffer"() {operand = "B1", layout = #plain, copies = 1, phase = "loop"} : () -> !buffer
  // expected-note @+1 {{this is the copy}}
  "layout_passes.copy"(%tile, %b) {path = "direct-to-lds"} : (!tile, !buffer) -> ()
  "layout_passes.wait"() {spared = 1} : () -> ()
  gpu.barrier
  // expected-error @+1 {{as no wait and barrier lies between them}}
  %0 = "layout_passes.read"(%b) {instruction = "plain"} : (!buffer) -> !tile
  return
}
