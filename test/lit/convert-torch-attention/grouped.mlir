// RUN: layout-opt --convert-torch-attention --mlir-print-local-scope %s | FileCheck %s
// RUN: layout-compile --target=gfx942 --configs=iree --compile-to=input %s -o %t 2>&1 | FileCheck %s --check-prefix=IREE

!query = !torch.vtensor<[2,6,40,16],bf16>
!shared = !torch.vtensor<[2,2,50,16],bf16>

// The keys and values lack d2, the head within a group, and the mask has only the row and the key.
// CHECK: %[[SCALE:.+]] = arith.constant 0.699999988 : f32
// CHECK: iree_linalg_ext.attention
// CHECK-SAME: -> (d0, d1, d2, d3, d5)>
// CHECK-SAME: -> (d0, d1, d6, d5)>
// CHECK-SAME: -> (d0, d1, d6, d4)>
// CHECK-SAME: -> (d3, d6)>
// CHECK-SAME: %[[SCALE]], {{.*}} tensor<2x2x3x40x16xbf16>, tensor<2x2x50x16xbf16>, tensor<2x2x50x16xbf16>, f32, tensor<40x50xi1>
func.func @main(%q: !query, %k: !shared) -> !query {
  %none = torch.constant.none
  %zero = torch.constant.float 0.0
  %scale = torch.constant.float 0.7
  %true = torch.constant.bool true
  // IREE: .mlir:{{[0-9]+}}:8: warning: the result can be wrong: IREE alone rounds this attention's scale of 0.7 to 0.699219; leave out --configs=iree
  %0 = torch.aten.scaled_dot_product_attention %q, %k, %k, %none, %zero, %true, %scale, %true
      : !query, !shared, !shared, !torch.none, !torch.float, !torch.bool, !torch.float, !torch.bool -> !query
  return %0 : !query
}
