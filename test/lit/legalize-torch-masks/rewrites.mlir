// RUN: layout-opt --legalize-torch-masks %s | FileCheck %s
// RUN: layout-compile --target=gfx942 --configs=iree --compile-to=input %s | FileCheck %s --check-prefix=LOWERED

!heads = !torch.vtensor<[2,4,?,16],f16>

// CHECK-LABEL: @low_rank_mask
// CHECK: %[[THREE:.+]] = torch.aten.unsqueeze {{.*}} -> !torch.vtensor<[1,?,?],i1>
// CHECK: %[[FOUR:.+]] = torch.aten.unsqueeze %[[THREE]], {{.*}} -> !torch.vtensor<[1,1,?,?],i1>
// CHECK: torch.aten.scaled_dot_product_attention %{{.+}}, %{{.+}}, %{{.+}}, %[[FOUR]],
// LOWERED: iree_linalg_ext.attention
func.func @low_rank_mask(%x: !heads, %mask: !torch.vtensor<[?,?],i1>) -> !heads {
  %zero = torch.constant.float 0.0
  %false = torch.constant.bool false
  %none = torch.constant.none
  %0 = torch.aten.scaled_dot_product_attention %x, %x, %x, %mask, %zero, %false, %none, %false
      : !heads, !heads, !heads, !torch.vtensor<[?,?],i1>, !torch.float, !torch.bool, !torch.none, !torch.bool -> !heads
  return %0 : !heads
}

// CHECK-LABEL: @and
// CHECK-NEXT: torch.aten.bitwise_and.Tensor
// LOWERED: arith.andi
func.func @and(%a: !torch.vtensor<[4,1],i1>, %b: !torch.vtensor<[4],i1>) -> !torch.vtensor<[4,4],i1> {
  %0 = torch.aten.__and__.Tensor %a, %b : !torch.vtensor<[4,1],i1>, !torch.vtensor<[4],i1> -> !torch.vtensor<[4,4],i1>
  return %0 : !torch.vtensor<[4,4],i1>
}

// CHECK-LABEL: @diff
// CHECK: %[[ALL:.+]] = torch.aten.cat {{.*}} -> !torch.vtensor<[2,9],si64>
// CHECK: %[[LATER:.+]] = torch.aten.slice.Tensor %[[ALL]], %{{[^,]+}}, %int1
// CHECK: %[[EARLIER:.+]] = torch.aten.slice.Tensor %[[ALL]], %{{[^,]+}}, %int0
// CHECK: torch.aten.sub.Tensor %[[LATER]], %[[EARLIER]]
// LOWERED: arith.subi
func.func @diff(%x: !torch.vtensor<[2,8],si64>, %first: !torch.vtensor<[2,1],si64>) -> !torch.vtensor<[2,8],si64> {
  %one = torch.constant.int 1
  %last = torch.constant.int -1
  %none = torch.constant.none
  %0 = torch.operator "torch.aten.diff"(%x, %one, %last, %first, %none)
      : (!torch.vtensor<[2,8],si64>, !torch.int, !torch.int, !torch.vtensor<[2,1],si64>, !torch.none) -> !torch.vtensor<[2,8],si64>
  return %0 : !torch.vtensor<[2,8],si64>
}
