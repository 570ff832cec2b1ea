// RUN: layout-opt --convert-torch-attention --verify-diagnostics %s -o %t

!t = !torch.vtensor<[4,8,16],f16>
!three = !torch.vtensor<[3,8,16],f16>
!empty = !torch.vtensor<[4,0,16],f16>
!numbers = !torch.vtensor<[8,8],si64>
!narrow = !torch.vtensor<[8,5],i1>
!n = !torch.none
!f = !torch.float
!b = !torch.bool

func.func @refused(%x: !t, %three: !three, %empty: !empty, %numbers: !numbers, %narrow: !narrow, %flag: !b) {
  %none = torch.constant.none
  %zero = torch.constant.float 0.0
  %half = torch.constant.float 0.5
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  // expected-error @+1 {{it has dropout; export the model in eval mode}}
  %0 = torch.aten.scaled_dot_product_attention %x, %x, %x, %none, %half, %false, %none, %false
      : !t, !t, !t, !n, !f, !b, !n, !b -> !t
  // expected-error @+1 {{its is_causal is not a constant}}
  %1 = torch.aten.scaled_dot_product_attention %x, %x, %x, %none, %zero, %flag, %none, %false
      : !t, !t, !t, !n, !f, !b, !n, !b -> !t
  // expected-error @+1 {{its mask is si64, and must be boolean or a float}}
  %2 = torch.aten.scaled_dot_product_attention %x, %x, %x, %numbers, %zero, %false, %none, %false
      : !t, !t, !t, !numbers, !f, !b, !n, !b -> !t
  // expected-error @+1 {{its mask and keys differ in length (5 and 8)}}
  %3 = torch.aten.scaled_dot_product_attention %x, %x, %x, %narrow, %zero, %false, %none, %false
      : !t, !t, !t, !narrow, !f, !b, !n, !b -> !t
  // expected-error @+1 {{its operands differ in dimension 0 (4 and 3)}}
  %4 = torch.aten.scaled_dot_product_attention %x, %three, %three, %none, %zero, %false, %none, %false
      : !t, !three, !three, !n, !f, !b, !n, !b -> !t
  // expected-error @+1 {{4 query heads cannot share 3 key heads}}
  %5 = torch.aten.scaled_dot_product_attention %x, %three, %three, %none, %zero, %false, %none, %true
      : !t, !three, !three, !n, !f, !b, !n, !b -> !t
  // expected-error @+1 {{its query, key and value are not all floats of rank 2 or more}}
  %6 = torch.aten.scaled_dot_product_attention %x, %x, %numbers, %none, %zero, %false, %none, %false
      : !t, !t, !numbers, !n, !f, !b, !n, !b -> !t
  // expected-error @+1 {{its query, key or value is empty}}
  %7 = torch.aten.scaled_dot_product_attention %x, %empty, %empty, %none, %zero, %false, %none, %false
      : !t, !empty, !empty, !n, !f, !b, !n, !b -> !t
  // expected-error @+1 {{it is one of PyTorch's internal kernels; call scaled_dot_product_attention}}
  %internal = torch.operator "torch.aten._scaled_dot_product_efficient_attention"(%x, %x, %x) : (!t, !t, !t) -> !t
  return
}
