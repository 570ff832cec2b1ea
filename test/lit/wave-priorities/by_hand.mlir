// RUN: layout-opt --target=gfx942 --wave-priorities %s | FileCheck %s
// RUN: layout-opt --target=gfx942 --interleave %s | FileCheck %s --check-prefix=ORDER

#launch = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
    workgroup_size = [512, 1, 1] subgroup_size = 64>
!operand = vector<4xf16>
!sums = vector<4xf32>

// The priority drops half way through the turn.
// CHECK: rocdl.s.setprio 1
// CHECK-NEXT: amdgpu.lds_barrier
// CHECK-COUNT-2: amdgpu.mfma
// CHECK-NEXT: rocdl.s.setprio 0
// CHECK: amdgpu.mfma

// The last product's read moves up, before the first.
// ORDER: amdgpu.lds_barrier
// ORDER-NOT: amdgpu.mfma
// ORDER: vector.load
// ORDER-COUNT-3: amdgpu.mfma
func.func @one_turn(%a: !operand, %start: !sums, %n: index, %shared: memref<64xf16, #gpu.address_space<workgroup>>)
    -> !sums attributes {layout_passes.planned, translation_info = #launch} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  rocdl.s.barrier
  %result = scf.for %i = %c0 to %n step %c1 iter_args(%sums = %start) -> (!sums) {
    amdgpu.lds_barrier
    %0 = amdgpu.mfma 16x16x16 %a * %a + %sums : !operand, !operand, !sums
    %1 = amdgpu.mfma 16x16x16 %a * %a + %0 : !operand, !operand, !sums
    %b = vector.load %shared[%i] : memref<64xf16, #gpu.address_space<workgroup>>, !operand
    %2 = amdgpu.mfma 16x16x16 %a * %b + %1 : !operand, !operand, !sums
    scf.yield %2 : !sums
  }
  return %result : !sums
}
