// RUN: layout-opt --target=gfx950 --ping-pong %s | FileCheck %s

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
    workgroup_size = [512, 1, 1] subgroup_size = 64>
#config = #iree_gpu.lowering_config<{mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>,
    subgroup_basis = [[8, 1, 1], [0, 1, 2]]}>
!keys = tensor<16x16xf16>
!scores = tensor<128x16xf32>

func.func private @use(!scores)

// One turn starts with the step, and the other after the scores.
// CHECK: "layout_passes.half_barrier"() {half = 1
// CHECK-NEXT: scf.for
// CHECK-NEXT: "layout_passes.step"
// CHECK-NEXT: gpu.barrier
// CHECK: linalg.yield
// CHECK: gpu.barrier
// CHECK-NEXT: call @use
// CHECK: "layout_passes.half_barrier"() {half = 0
func.func @scores(%query: tensor<128x16xf16>, %zeros: !scores, %n: index)
    attributes {layout_passes.planned, translation_info = #launch,
    layout_passes.plan = {transfers = [{operand = "B1", path = "direct-to-lds", copies = 2}],
      schedule = {staggered = true, tasks = [{action = "write", subject = "B1", ahead = 1}]}}} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %b = "layout_passes.buffer"() {operand = "B1", copies = 2, phase = "loop",
      layout = {shape = [16, 16], element_bytes = 2, minor = 1, pitch = 16}}
      : () -> memref<16x16xf16, #gpu.address_space<workgroup>>
  scf.for %i = %c0 to %n step %c1 {
    "layout_passes.step"(%i) : (index) -> ()
    %keys = "layout_passes.read"(%b, %i) {instruction = "plain"}
        : (memref<16x16xf16, #gpu.address_space<workgroup>>, index) -> !keys
    %scores = linalg.generic {iterator_types = ["parallel", "parallel", "reduction"], indexing_maps = [
        affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]}
        ins(%query, %keys : tensor<128x16xf16>, !keys) outs(%zeros : !scores) attrs = {lowering_config = #config} {
    ^bb0(%q: f16, %k: f16, %sum: f32):
      %0 = arith.extf %q : f16 to f32
      %1 = arith.extf %k : f16 to f32
      %2 = arith.mulf %0, %1 : f32
      %3 = arith.addf %sum, %2 : f32
      linalg.yield %3 : f32
    } -> !scores
    func.call @use(%scores) : (!scores) -> ()
  }
  return
}
