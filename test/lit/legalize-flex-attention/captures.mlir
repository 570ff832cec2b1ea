// RUN: layout-opt --legalize-flex-attention --split-input-file --verify-diagnostics %s | FileCheck %s

!index = !torch.vtensor<[],si32>
!score = !torch.vtensor<[],f32>
!table = !torch.vtensor<[?],f32>
!heads = !torch.vtensor<[1,2,64,32],f16>
!rows = !torch.vtensor<[1,2,64],f32>

// CHECK-NOT: @by_key
func.func private @by_key(%score: !score, %b: !index, %h: !index, %m: !index, %s: !index, %table: !table) -> !score {
  %powers = torch.aten.exp %table : !table -> !table
  %place = torch.prim.ListConstruct %s : (!index) -> !torch.list<optional<vtensor>>
  %factor = torch.aten.index.Tensor %powers, %place : !table, !torch.list<optional<vtensor>> -> !score
  %0 = torch.aten.mul.Tensor %score, %factor : !score, !score -> !score
  return %0 : !score
}

// CHECK-LABEL: @main
// CHECK-NOT: flex_capture
// CHECK: %[[POWERS:.+]] = torch.aten.exp
// CHECK: %[[TABLE:.+]] = torch_c.to_builtin_tensor %[[POWERS]]
// CHECK: cf.assert {{.*}} too short for the key index
// CHECK: flow.dispatch.region
// CHECK: iree_linalg_ext.online_attention
// CHECK: %[[KEY:.+]] = iree_linalg_ext.index 5
// CHECK: tensor.extract %[[TABLE]][%[[KEY]]]
// CHECK: math.log
func.func @main(%x: !heads, %table: !table) -> !rows {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %ln2 = torch.constant.float 0.69314718055994529
  %query = torch.operator "torch.layout_passes.flex_capture"(%x, %table) : (!heads, !table) -> !heads
  %0:3 = torch.hop_flex_attention %query, %x, %x, %none, %true, %true {score_mod_fn = @by_key}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  %lse = torch.aten.mul.Scalar %0#1, %ln2 : !rows, !torch.float -> !rows
  return %lse : !rows
}

// -----

!index = !torch.vtensor<[],si32>
!score = !torch.vtensor<[],f32>
!table = !torch.vtensor<[8],f32>
!heads = !torch.vtensor<[1,2,64,32],f16>
!rows = !torch.vtensor<[1,2,64],f32>

func.func private @by_key(%score: !score, %b: !index, %h: !index, %m: !index, %s: !index, %table: !table) -> !score {
  %place = torch.prim.ListConstruct %s : (!index) -> !torch.list<optional<vtensor>>
  %0 = torch.aten.index.Tensor %table, %place : !table, !torch.list<optional<vtensor>> -> !score
  return %0 : !score
}

func.func private @summed(%score: !score, %b: !index, %h: !index, %m: !index, %s: !index, %table: !table) -> !score {
  %none = torch.constant.none
  %terms = torch.aten.mul.Tensor %table, %score : !table, !score -> !table
  %0 = torch.aten.sum %terms, %none : !table, !torch.none -> !score
  return %0 : !score
}

func.func @refused(%x: !heads, %table: !table) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %query = torch.operator "torch.layout_passes.flex_capture"(%x, %table) : (!heads, !table) -> !heads
  // expected-error @+1 {{its score_mod reads a tensor whose dimension 0 is too short for the key index (8, where 64 are needed)}}
  %0:3 = torch.hop_flex_attention %query, %x, %x, %none, %false, %false {score_mod_fn = @by_key}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  // expected-error @+1 {{its score_mod applies aten.mul.Tensor to more than one number for each score}}
  %1:3 = torch.hop_flex_attention %query, %x, %x, %none, %false, %false {score_mod_fn = @summed}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  // expected-error @+1 {{its score_mod reads tensors or sizes, which the importer leaves out; use compile_torch}}
  %2:3 = torch.hop_flex_attention %x, %x, %x, %none, %false, %false {score_mod_fn = @by_key}
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  // expected-error @+1 {{its functions take other tensors than were kept for them}}
  %3:3 = torch.hop_flex_attention %query, %x, %x, %none, %false, %false
      : !heads, !heads, !heads, !torch.none, !torch.bool, !torch.bool -> !heads, !rows, !rows
  return
}
