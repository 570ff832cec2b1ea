// RUN: layout-opt --legalize-flex-attention --split-input-file --verify-diagnostics %s | FileCheck %s

!index = !torch.vtensor<[],si32>
!half = !torch.vtensor<[],f16>
!heads = !torch.vtensor<[1,2,?,32],f16>
!rows = !torch.vtensor<[1,2,?],f32>

func.func private @cap(%score: !half, %b: !index, %h: !index, %m: !index, %s: !index) -> !half {
  %0 = torch.aten.tanh %score : !half -> !half
  return %0 : !half
}

func.func private @causal(%b: !index, %h: !index, %m: !index, %s: !index) -> !torch.vtensor<[],i1> {
  %0 = torch.aten.ge.Tensor %m, %s : !index, !index -> !torch.vtensor<[],i1>
  return %0 : !torch.vtensor<[],i1>
}

// CHECK-LABEL: @main
// CHECK-NOT: argsort
// CHECK: iree_linalg_ext.attention
// CHECK: %[[CAPPED:.+]] = torch.aten.tanh {{.*}} -> !torch.vtensor<[],f32>
// CHECK: %[[KEEP:.+]] = torch.aten.ge.Tensor
// CHECK: torch.aten.where.ScalarOther %[[KEEP]], %[[CAPPED]],
// CHECK-NOT: hop_flex_attention
func.func @main(%x: !heads) -> !heads {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %unused = torch.operator "torch.aten.argsort.stable"(%x) : (!heads) -> !torch.vtensor<[1,2,?,32],si64>
  %0:3 = torch.hop_flex_attention %x, %x, %x, %none, %false, %false {mask_mod_fn = @causal, score_mod_fn = @cap}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  return %0#0 : !heads
}

// -----

!index = !torch.vtensor<[],si32>
!flag = !torch.vtensor<[],i1>
!heads = !torch.vtensor<[1,2,64,32],f16>
!rows = !torch.vtensor<[1,2,64],f32>

func.func private @everything(%b: !index, %h: !index, %m: !index, %s: !index) -> !flag {
  %0 = torch.vtensor.literal(dense<true> : tensor<i1>) : !flag
  return %0 : !flag
}

func.func @refused(%x: !heads) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @+1 {{its block mask has no mask_mod, and the importer leaves out the blocks}}
  %0:3 = torch.hop_flex_attention %x, %x, %x, %none, %false, %false {mask_mod_fn = @everything}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  // expected-error @+1 {{its score_mod @everything does not take 5 tensors of rank 0 and return one}}
  %1:3 = torch.hop_flex_attention %x, %x, %x, %none, %false, %false {score_mod_fn = @everything}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  // expected-error @+1 {{its mask_mod @missing is not a function with one block}}
  %2:3 = torch.hop_flex_attention %x, %x, %x, %none, %false, %false {mask_mod_fn = @missing}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  return
}
