// RUN: layout-opt --target=gfx942 --overlap --verify-diagnostics %s -o /dev/null

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [64, 1, 1] subgroup_size = 64>
#rows = #iree_vector_ext.nested_layout<subgroup_tile = [1, 1], batch_tile = [1, 1], outer_tile = [1, 1],
    thread_tile = [16, 4], element_tile = [1, 8], subgroup_strides = [0, 0], thread_strides = [4, 1]>
#plain = {shape = [16, 32], element_bytes = 2, minor = 1, pitch = 32}
!tile = tensor<16x32xf16>
!buffer = memref<16x32xf16, #gpu.address_space<workgroup>>

func.func @fetched_too_early(%memory: memref<?xf16>, %n: index)
    attributes {layout_passes.planned, translation_info = #launch,
    layout_passes.plan = {transfers = [{operand = "B1", path = "registers", copies = 1}],
      schedule = {tasks = [{action = "write", subject = "B1"}, {action = "fetch", subject = "B1", ahead = 2}]}}} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c16 = arith.constant 16 : index
  %c32 = arith.constant 32 : index
  %b = "layout_passes.buffer"() {operand = "B1", layout = #plain, copies = 1, phase = "loop"} : () -> !buffer
  scf.for %i = %c0 to %n step %c1 {
    "layout_passes.step"(%i) : (index) -> ()
    %k = "layout_passes.load"(%memory, %i, %c16, %c32, %c32, %c1) {minor = 1, run = 1, backward = []}
        : (memref<?xf16>, index, index, index, index, index) -> !tile
    %0 = iree_vector_ext.to_layout %k to layout(#rows) : !tile
    // expected-error @+1 {{the schedule must write B1 once, at most 5 steps ahead, and may fetch it one step before that}}
    "layout_passes.copy"(%0, %b, %i) {path = "registers"} : (!tile, !buffer, index) -> ()
    %1 = "layout_passes.read"(%b, %i) {instruction = "plain"} : (!buffer, index) -> !tile
  }
  return
}

func.func @not_promoted(%loaded: !tile)
    attributes {layout_passes.planned, translation_info = #launch} {
  // expected-error @+1 {{overlap needs a buffer for each promoted tile; run promote-to-shared first}}
  %0 = "layout_passes.transfer"(%loaded) {operand = "B1"} : (!tile) -> !tile
  return
}
