// RUN: layout-opt --convert-onnx-attention --verify-diagnostics %s -o %t

!t = !torch.vtensor<[2,4,8,16],f16>
!joined = !torch.vtensor<[2,8,64],f16>
!none = !torch.none

func.func @standard(%x: !t, %joined: !joined, %three: !torch.vtensor<[2,3,8,16],f16>, %integers: !torch.vtensor<[8,8],si32>, %wide: !torch.vtensor<[2,4,8,16],f32>,
                    %rows: !torch.vtensor<[5,8],i1>, %unranked: !torch.vtensor<*,f16>) -> !torch.vtensor<[2,4,8,8],f16> {
  %none = torch.constant.none
  // expected-error @+1 {{this onnx.Attention cannot be compiled, because its softcap is -30; give a finite one above 0}}
  %0 = torch.operator "onnx.Attention"(%x, %x, %x) {torch.onnx.softcap = -30.0 : f32} : (!t, !t, !t) -> !t
  // expected-error @+1 {{its scores are an output}}
  %1:4 = torch.operator "onnx.Attention"(%x, %x, %x) : (!t, !t, !t) -> (!t, !none, !none, !torch.vtensor<[2,4,8,8],f16>)
  // expected-error @+1 {{a hidden size of 64 cannot be split into q_num_heads = 0 heads}}
  %2 = torch.operator "onnx.Attention"(%joined, %joined, %joined) : (!joined, !joined, !joined) -> !joined
  // expected-error @+1 {{4 query heads cannot share 3 key heads}}
  %3 = torch.operator "onnx.Attention"(%x, %three, %three) : (!t, !torch.vtensor<[2,3,8,16],f16>, !torch.vtensor<[2,3,8,16],f16>) -> !t
  // expected-error @+1 {{differ in type; export the model with opset 22 or lower}}
  %4 = torch.operator "onnx.Attention"(%x, %x, %wide) : (!t, !t, !torch.vtensor<[2,4,8,16],f32>) -> !t
  // expected-error @+1 {{its mask is si32, and must hold booleans or floats}}
  %5 = torch.operator "onnx.Attention"(%x, %x, %x, %integers) : (!t, !t, !t, !torch.vtensor<[8,8],si32>) -> !t
  // expected-error @+1 {{a mask of type !torch.vtensor<[5,8],i1> does not broadcast}}
  %6 = torch.operator "onnx.Attention"(%x, %x, %x, %rows) : (!t, !t, !t, !torch.vtensor<[5,8],i1>) -> !t
  // expected-error @+1 {{not a tensor of known rank}}
  %7 = torch.operator "onnx.Attention"(%x, %x, %unranked) : (!t, !t, !torch.vtensor<*,f16>) -> !t
  // expected-error @+1 {{its past keys or values have rank 3, not 4}}
  %8 = torch.operator "onnx.Attention"(%x, %x, %x, %none, %joined, %joined) : (!t, !t, !t, !none, !joined, !joined) -> !t
  return %1#3 : !torch.vtensor<[2,4,8,8],f16>
}

func.func @microsoft(%x: !joined, %packed: !torch.vtensor<[2,8,4,3,16],f16>, %eight: !torch.vtensor<[8],si32>) {
  %none = torch.constant.none
  // expected-error @+1 {{its query, key and value are not three tensors of rank 3 or 4}}
  %0 = torch.operator "onnx.MultiHeadAttention"(%packed) : (!torch.vtensor<[2,8,4,3,16],f16>) -> !joined
  // expected-error @+1 {{its bias is not as long as}}
  %1 = torch.operator "onnx.MultiHeadAttention"(%x, %x, %x, %x) : (!joined, !joined, !joined, !joined) -> !joined
  // expected-error @+1 {{neither lengths nor flags}}
  %2 = torch.operator "onnx.MultiHeadAttention"(%x, %x, %x, %none, %eight) {torch.onnx.num_heads = 4 : si64}
      : (!joined, !joined, !joined, !none, !torch.vtensor<[8],si32>) -> !joined
  // expected-error @+1 {{it updates its cache in place}}
  %3 = torch.operator "onnx.MultiHeadAttention"(%x, %x, %x, %none, %none, %none, %none, %none, %eight)
      : (!joined, !joined, !joined, !none, !none, !none, !none, !none, !torch.vtensor<[8],si32>) -> !joined
  return
}

func.func @opset_23(%x: !t, %one: !torch.vtensor<[2,4,1,16],f16>, %short: !torch.vtensor<[8,5],i1>, %lengths: !torch.vtensor<[2],si64>)
    attributes {torch.onnx_meta.opset_version = 23 : si64} {
  %none = torch.constant.none
  // expected-error @+1 {{its attribute left_window_size is unknown at opset 23}}
  %0 = torch.operator "onnx.Attention"(%x, %x, %x) {torch.onnx.left_window_size = 2 : si64} : (!t, !t, !t) -> !t
  // expected-error @+1 {{it has more than the 6 inputs that are known at opset 23}}
  %1 = torch.operator "onnx.Attention"(%x, %x, %x, %none, %none, %none, %lengths)
      : (!t, !t, !t, !none, !none, !none, !torch.vtensor<[2],si64>) -> !t
  // expected-error @+1 {{a mask of type !torch.vtensor<[8,5],i1> does not broadcast}}
  %2 = torch.operator "onnx.Attention"(%x, %x, %x, %short) : (!t, !t, !t, !torch.vtensor<[8,5],i1>) -> !t
  // expected-error @+1 {{its is_causal of 2 has no meaning}}
  %3 = torch.operator "onnx.Attention"(%x, %x, %x) {torch.onnx.is_causal = 2 : si64} : (!t, !t, !t) -> !t
  // expected-error @+1 {{its scale is inf, and must be finite}}
  %4 = torch.operator "onnx.Attention"(%x, %x, %x) {torch.onnx.scale = 0x7F800000 : f32} : (!t, !t, !t) -> !t
  // expected-error @+1 {{it has only one of past keys and past values}}
  %5 = torch.operator "onnx.Attention"(%x, %x, %x, %none, %x) : (!t, !t, !t, !none, !t) -> !t
  // expected-error @+1 {{kv_num_heads is 2, but an input has 4 heads}}
  %6 = torch.operator "onnx.Attention"(%x, %x, %x) {torch.onnx.kv_num_heads = 2 : si64} : (!t, !t, !t) -> !t
  // expected-error @+1 {{ONNX and ONNX Runtime differ on is_causal for one query}}
  %7 = torch.operator "onnx.Attention"(%one, %x, %x, %none, %x, %x) {torch.onnx.is_causal = 1 : si64}
      : (!torch.vtensor<[2,4,1,16],f16>, !t, !t, !none, !t, !t) -> !torch.vtensor<[2,4,1,16],f16>
  // expected-error @+1 {{its axis of 4 has no meaning}}
  %8 = torch.operator "onnx.RMSNormalization"(%x, %x) {torch.onnx.axis = 4 : si64} : (!t, !t) -> !t
  return
}

func.func @later(%x: !t, %few: !torch.vtensor<[2,3,64],f16>, %joined: !joined) attributes {torch.onnx_meta.opset_version = 99 : si64} {
  // expected-error @+1 {{the model has opset 99, and this op is known at 23 to}}
  %0 = torch.operator "onnx.Attention"(%x, %x, %x) : (!t, !t, !t) -> !t
  // expected-error @+1 {{it is unidirectional with more new keys than queries}}
  %1 = torch.operator "onnx.MultiHeadAttention"(%few, %joined, %joined) {torch.onnx.num_heads = 4 : si64, torch.onnx.unidirectional = 1 : si64}
      : (!torch.vtensor<[2,3,64],f16>, !joined, !joined) -> !torch.vtensor<[2,3,64],f16>
  return
}
