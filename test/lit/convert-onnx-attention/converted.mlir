// RUN: layout-opt --convert-onnx-attention %s | FileCheck %s

!query = !torch.vtensor<[2,?,64],f16>
!shared = !torch.vtensor<[2,?,32],f16>

// CHECK-LABEL: @grouped_and_causal
// CHECK: torch.aten.unflatten.int {{.*}} -> !torch.vtensor<[2,?,4,16],f16>
// CHECK: torch.aten.unflatten.int {{.*}} -> !torch.vtensor<[2,?,2,16],f16>
// CHECK: torch.aten.le.Scalar {{.*}} -> !torch.vtensor<[?,?],i1>
// CHECK: torch.aten.scaled_dot_product_attention {{.*}}, %false, %none, %true : {{.*}} -> !torch.vtensor<[2,4,?,16],f16>
// CHECK: %[[JOINED:.+]] = torch.aten.flatten.using_ints
// CHECK-NEXT: return %[[JOINED]]
func.func @grouped_and_causal(%q: !query, %k: !shared, %v: !shared) -> !query {
  %0 = torch.operator "onnx.Attention"(%q, %k, %v)
      {torch.onnx.is_causal = 1 : si64, torch.onnx.q_num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!query, !shared, !shared) -> !query
  return %0 : !query
}

// CHECK-LABEL: @padded
// CHECK: torch.constant.float -1.000000e+04
// CHECK: %[[MASK:.+]] = torch.aten.where.Scalar {{.*}} -> !torch.vtensor<[2,1,1,?],f32>
// CHECK: torch.aten.scaled_dot_product_attention %{{.+}}, %{{.+}}, %{{.+}}, %[[MASK]],
func.func @padded(%x: !query, %flags: !torch.vtensor<[2,?],si32>) -> !query {
  %none = torch.constant.none
  %0 = torch.operator "onnx.MultiHeadAttention"(%x, %x, %x, %none, %flags) {torch.onnx.num_heads = 4 : si64}
      : (!query, !query, !query, !torch.none, !torch.vtensor<[2,?],si32>) -> !query
  return %0 : !query
}

// The cap is in the score region, so the mask comes after it.
// CHECK-LABEL: @capped
// CHECK: iree_linalg_ext.attention {{.*}} tensor<?x?xi1>) outs
// CHECK: math.tanh
// CHECK: iree_linalg_ext.yield
func.func @capped(%x: !query) -> !query {
  %0 = torch.operator "onnx.Attention"(%x, %x, %x)
      {torch.onnx.is_causal = 1 : si64, torch.onnx.softcap = 30.0 : f32, torch.onnx.q_num_heads = 4 : si64, torch.onnx.kv_num_heads = 4 : si64}
      : (!query, !query, !query) -> !query
  return %0 : !query
}

// The keys are not repeated for the two heads of a group. Nothing reads the cache, so it needs no exact length.
// CHECK-LABEL: @group_query
// CHECK: torch.aten.scaled_dot_product_attention {{.*}} : !torch.vtensor<[2,4,?,16],f16>, !torch.vtensor<[2,2,?,16],f16>,
func.func @group_query(%q: !query, %k: !shared, %past: !torch.vtensor<[2,2,?,16],f16>, %last: !torch.vtensor<[2],si32>,
                       %total: !torch.vtensor<[],si32>) -> !query {
  %0 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!query, !shared, !shared, !torch.vtensor<[2,2,?,16],f16>, !torch.vtensor<[2,2,?,16],f16>, !torch.vtensor<[2],si32>,
         !torch.vtensor<[],si32>) -> !query
  return %0 : !query
}
