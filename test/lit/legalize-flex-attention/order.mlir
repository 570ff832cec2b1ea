// RUN: layout-opt --legalize-flex-attention --split-input-file --verify-diagnostics %s | FileCheck %s

!index = !torch.vtensor<[],si32>
!half = !torch.vtensor<[],f16>
!heads = !torch.vtensor<[1,2,64,32],f16>
!rows = !torch.vtensor<[1,2,64],f32>

// CHECK: func.func private @[[BOTH:cap_[0-9]+]](%[[SCORE:.+]]: !torch.vtensor<[],f32>,
// CHECK: %[[CAPPED:.+]] = torch.aten.tanh %[[SCORE]] {{.*}} -> !torch.vtensor<[],f32>
// CHECK: %[[KEEP:.+]] = torch.aten.ge.Tensor
// CHECK: torch.aten.where.ScalarOther %[[KEEP]], %[[CAPPED]],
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
// CHECK: torch.hop_flex_attention {{.*}} {score_mod_fn = @[[BOTH]]}
func.func @main(%x: !heads) -> !heads {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %unused = torch.operator "torch.aten.argsort.stable"(%x) : (!heads) -> !torch.vtensor<[1,2,64,32],si64>
  %0:3 = torch.hop_flex_attention %x, %x, %x, %none, %false, %false {mask_mod_fn = @causal, score_mod_fn = @cap}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  return %0#0 : !heads
}

// -----

!heads = !torch.vtensor<[1,2,?,32],f16>
!rows = !torch.vtensor<[1,2,?],f32>

func.func @dynamic(%x: !heads) -> !heads {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @+1 {{flex_attention cannot be converted: a size is dynamic; call scaled_dot_product_attention}}
  %0:3 = torch.hop_flex_attention %x, %x, %x, %none, %false, %false
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  return %0#0 : !heads
}
