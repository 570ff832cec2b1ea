// RUN: layout-opt --target=gfx1201 --mask-edges-only --mask-edges-only %s | FileCheck %s --check-prefixes=CHECK,AMD
// RUN: layout-opt --target=sm_80 --mask-edges-only --mask-edges-only %s | FileCheck %s --check-prefixes=CHECK,NVIDIA

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [32, 1, 1] subgroup_size = 32>
#config = #iree_gpu.lowering_config<{}>
!tile = tensor<16x16xf32>

// The narrowest margin is that of the first row's last key. On AMD, the step at which it turns negative is
// worked out before the loop.
// AMD: arith.addi %{{.+}}, %c-15
// AMD: %[[TURN:.+]] = arith.index_cast %{{.+}} : index to i32
// CHECK: %[[SCORES:.+]] = linalg.matmul
// AMD: %[[EDGE:.+]] = arith.cmpi sge, %{{.+}}, %[[TURN]] : i32
// NVIDIA: %[[MARGIN:.+]] = arith.addi %{{.+}}, %c-15
// NVIDIA: %[[EDGE:.+]] = arith.cmpi slt, %[[MARGIN]]
// CHECK-NEXT: %[[MASKED:.+]] = scf.if %[[EDGE]]
// CHECK-NEXT: "layout_passes.band_mask"(%[[SCORES]],
// CHECK: } else {
// CHECK-NEXT: scf.yield %[[SCORES]]
// CHECK: ins(%[[MASKED]],
func.func @causal(%x: !tile, %row: index)
    attributes {layout_passes.planned, translation_info = #launch} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c16 = arith.constant 16 : index
  %c64 = arith.constant 64 : index
  %c-1 = arith.constant -1 : index
  %zero = arith.constant 0.0 : f32
  %sums = scf.for %i = %c0 to %c64 step %c1 iter_args(%sum = %x) -> !tile {
    "layout_passes.step"(%i) : (index) -> ()
    %key = arith.muli %i, %c16 : index
    %corner = arith.subi %row, %key : index
    %scores = linalg.matmul {lowering_config = #config} ins(%x, %x : !tile, !tile) outs(%x : !tile) -> !tile
    %masked = "layout_passes.band_mask"(%scores, %zero, %corner, %c1, %c-1) {skippable = [true]}
        : (!tile, f32, index, index, index) -> !tile
    %next = linalg.matmul {lowering_config = #config} ins(%masked, %x : !tile, !tile) outs(%sum : !tile) -> !tile
    scf.yield %next : !tile
  }
  return
}
