// RUN: layout-opt --target=gfx950 --overlap --overlap %s | FileCheck %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [64, 1, 1] subgroup_size = 64>
#rows = #iree_vector_ext.nested_layout<subgroup_tile = [1, 1], batch_tile = [1, 1], outer_tile = [1, 1],
    thread_tile = [16, 4], element_tile = [1, 8], subgroup_strides = [0, 0], thread_strides = [4, 1]>
#plain = {shape = [16, 32], element_bytes = 2, minor = 1, pitch = 32}
!tile = tensor<16x32xf16>
!buffer = memref<16x32xf16, #gpu.address_space<workgroup>>

func.func private @use(!tile)

// A step writes the tile that the step before it loaded, and loads the next before it reads.
// CHECK-LABEL: @fetched
// CHECK: %[[FIRST:.+]] = iree_vector_ext.to_layout
// CHECK: scf.for %[[I:.+]] = {{.*}} iter_args(%[[TILE:.+]] = %[[FIRST]])
// CHECK: "layout_passes.copy"(%[[TILE]], %{{.+}}, %[[I]])
// CHECK: %[[STEP:.+]] = arith.minsi
// CHECK: "layout_passes.load"(%arg0, %[[STEP]],
// CHECK: %[[NEXT:.+]] = iree_vector_ext.to_layout
// CHECK-NEXT: "layout_passes.read"
// CHECK: scf.yield %[[NEXT]]
func.func @fetched(%memory: memref<?xf16>, %n: index)
    attributes {layout_passes.planned, translation_info = #launch,
    layout_passes.plan = {transfers = [{operand = "B1", path = "registers", copies = 1}],
      schedule = {tasks = [{action = "write", subject = "B1"}, {action = "fetch", subject = "B1", ahead = 1}]}}} {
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
    "layout_passes.copy"(%0, %b, %i) {path = "registers"} : (!tile, !buffer, index) -> ()
    %1 = "layout_passes.read"(%b, %i) {instruction = "plain"} : (!buffer, index) -> !tile
    func.call @use(%1) : (!tile) -> ()
  }
  return
}

// The first tile is copied before the loop, if there is one, and each step copies the next step's.
// CHECK-LABEL: @copied
// CHECK: copies = 2
// CHECK: scf.if
// CHECK: "layout_passes.copy"(%{{.+}}, %{{.+}}, %c0)
// CHECK: scf.for %[[J:.+]] = %c0
// CHECK: %[[FOLLOWING:.+]] = arith.addi %[[J]], %c1
// CHECK: "layout_passes.copy"(%{{.+}}, %{{.+}}, %[[FOLLOWING]])
// CHECK-NEXT: "layout_passes.read"(%{{.+}}, %[[J]])
// CHECK-NOT: layout_passes.copy
func.func @copied(%memory: memref<?xf16>, %n: index)
    attributes {layout_passes.planned, translation_info = #launch,
    layout_passes.plan = {transfers = [{operand = "B1", path = "direct-to-lds", copies = 2}],
      schedule = {tasks = [{action = "write", subject = "B1", ahead = 1}]}}} {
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
    "layout_passes.copy"(%0, %b, %i) {path = "direct-to-lds"} : (!tile, !buffer, index) -> ()
    %1 = "layout_passes.read"(%b, %i) {instruction = "plain"} : (!buffer, index) -> !tile
    func.call @use(%1) : (!tile) -> ()
  }
  return
}
