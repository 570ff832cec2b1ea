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
