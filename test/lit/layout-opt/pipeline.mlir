// The guard follows the anchors through IREE's packing.
// RUN: layout-opt %s --pass-pipeline='builtin.module(func.func(anchor-layouts, iree-codegen-gpu-pack-to-intrinsics), \
// RUN:   canonicalize{max-iterations=4}, verify-layouts)' | FileCheck %s

// Bytecode goes out, and comes in on standard input.
// RUN: layout-opt --anchor-layouts --emit-bytecode %s -o %t.mlirbc
// RUN: layout-opt --pass-pipeline='func.func(iree-codegen-gpu-pack-to-intrinsics)' < %t.mlirbc | FileCheck %s

// CHECK-LABEL: @matmul
// CHECK: iree_vector_ext.to_layout
// CHECK: linalg.pack
// CHECK: iree_codegen.inner_tiled
// CHECK: linalg.unpack
// CHECK: iree_vector_ext.to_layout

#launch = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
  workgroup_size = [256, 1, 1] subgroup_size = 64>
#mfma = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>
!lhs = tensor<64x32xf16>
!rhs = tensor<32x128xf16>
!acc = tensor<64x128xf32>

func.func @matmul(%a: !lhs, %b: !rhs, %c: !acc) -> !acc
    attributes {translation_info = #launch} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #mfma, subgroup_basis = [[2, 2, 1], [0, 1, 2]]}>}
      ins(%a, %b : !lhs, !rhs) outs(%c : !acc) -> !acc
  return %0 : !acc
}
