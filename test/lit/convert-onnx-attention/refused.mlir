// RUN: layout-opt --convert-onnx-attention --verify-diagnostics %s -o %t

!t = !torch.vtensor<[2,4,8,16],f16>
!joined = !torch.vtensor<[2,8,64],f16>
!none = !torch.none

func.func @standard(%x: !t, %joined: !joined, %three: !torch.vtensor<[2,3,8,16],f16>, %wide: !torch.vtensor<[2,4,8,16],f32>,
                    %rows: !torch.vtensor<[5,8],i1>, %unranked: !torch.vtensor<*,f16>) -> !torch.vtensor<[2,4,8,8],f16> {
  %none = torch.constant.none
  // expected-error @+1 {{this onnx.Attention cannot be compiled, because it has a softcap, and torch's attention has none; export the model with opset 22 or lower}}
  %0 = torch.operator "onnx.Attention"(%x, %x, %x) {torch.onnx.softcap = 30.0 : f32} : (!t, !t, !t) -> !t
  // expected-error @+1 {{its scores are an output}}
  %1:4 = torch.operator "onnx.Attention"(%x, %x, %x) : (!t, !t, !t) -> (!t, !none, !none, !torch.vtensor<[2,4,8,8],f16>)
  // expected-error @+1 {{a hidden size of 64 cannot be split into q_num_heads = 0 heads}}
  %2 = torch.operator "onnx.Attention"(%joined, %joined, %joined) : (!joined, !joined, !joined) -> !joined
  // expected-error @+1 {{4 query heads cannot share 3 key heads}}
  %3 = torch.operator "onnx.Attention"(%x, %three, %three) : (!t, !torch.vtensor<[2,3,8,16],f16>, !torch.vtensor<[2,3,8,16],f16>) -> !t
  // expected-error @+1 {{differ in type}}
  %4 = torch.operator "onnx.Attention"(%x, %x, %wide) : (!t, !t, !torch.vtensor<[2,4,8,16],f32>) -> !t
  // expected-error @+1 {{its mask is f32, and must be boolean or f16}}
  %5 = torch.operator "onnx.Attention"(%x, %x, %x, %wide) : (!t, !t, !t, !torch.vtensor<[2,4,8,16],f32>) -> !t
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
