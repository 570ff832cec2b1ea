// RUN: layout-opt --convert-onnx-attention --verify-diagnostics %s -o %t

!q = !torch.vtensor<[2,8,64],f16>
!k = !torch.vtensor<[2,8,32],f16>
!past = !torch.vtensor<[2,2,20,16],f16>
!last = !torch.vtensor<[2],si32>
!total = !torch.vtensor<[],si32>
!table = !torch.vtensor<[50,8],f16>
!wide = !torch.vtensor<[2,8,32],f32>
!empty = !torch.vtensor<[2,0,32],f16>
!short = !torch.vtensor<[2,5,32],f16>
!three = !torch.vtensor<[3],si32>
!broad = !torch.vtensor<[50,16],f16>
!bias = !torch.vtensor<[1,1,8,21],f16>
!sinks = !torch.vtensor<[3],f16>
!none = !torch.none

func.func @refused(%q: !q, %k: !k, %past: !past, %last: !last, %total: !total, %table: !table, %wide: !wide,
                   %empty: !empty, %short: !short, %three: !three, %broad: !broad, %bias: !bias, %sinks: !sinks) -> !none {
  %none = torch.constant.none
  %untyped = torch.operator "onnx.Unknown"(%q) : (!q) -> !none
  // expected-error @+1 {{this onnx.GroupQueryAttention cannot be compiled, because its cache is quantised; export the model with a cache in}}
  %0:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64, torch.onnx.k_quant_type = "PER_TENSOR"}
      : (!q, !k, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{its cache holds only a window}}
  %1:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64, torch.onnx.sliding_window_cache = 1 : si64}
      : (!q, !k, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{it normalises its queries and keys}}
  %2:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total, %none, %none, %none, %none, %none, %none, %none, %sinks, %sinks)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last, !total, !none, !none, !none, !none, !none, !none, !none, !sinks, !sinks) -> (!q, !past, !past)
  // expected-error @+1 {{its attribute later is unknown}}
  %3:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64, torch.onnx.later = 1 : si64}
      : (!q, !k, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{are not tensors of rank 3}}
  %4:3 = torch.operator "onnx.GroupQueryAttention"(%past, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!past, !k, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{are not all f16, all bf16 or all f32}}
  %5:3 = torch.operator "onnx.GroupQueryAttention"(%q, %wide, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !wide, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{it has only one of keys and values}}
  %6:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %none, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !none, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{4 query heads cannot share 0 key heads}}
  %7:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 0 : si64}
      : (!q, !k, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{a hidden size of 64 cannot be split into 6 heads}}
  %8:3 = torch.operator "onnx.GroupQueryAttention"(%q, %none, %none, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 1 : si64}
      : (!q, !none, !none, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{are 64 wide, and not 2 heads of 16}}
  %9:3 = torch.operator "onnx.GroupQueryAttention"(%q, %q, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !q, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{it has no new keys}}
  %10:3 = torch.operator "onnx.GroupQueryAttention"(%q, %empty, %empty, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !empty, !empty, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{differ in length (8 and 5)}}
  %11:3 = torch.operator "onnx.GroupQueryAttention"(%q, %short, %short, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !short, !short, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{and not f16 of rank 4}}
  %12:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %k, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !k, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{its past and new keys or values differ in heads (2 and 4)}}
  %13:3 = torch.operator "onnx.GroupQueryAttention"(%q, %q, %q, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 4 : si64}
      : (!q, !q, !q, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{its seqlens_k and its queries differ in batch size (3 and 2)}}
  %14:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %three, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !three, !total) -> (!q, !past, !past)
  // expected-error @+1 {{its total_sequence_length is missing}}
  %15:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last) -> (!q, !past, !past)
  // expected-error @+1 {{its total_sequence_length is not one number}}
  %16:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %last)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last, !last) -> (!q, !past, !past)
  // expected-error @+1 {{it has do_rotary and no tables}}
  %17:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64, torch.onnx.do_rotary = 1 : si64}
      : (!q, !k, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{and not rows of 1 to 8 f16}}
  %18:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total, %broad, %broad)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64, torch.onnx.do_rotary = 1 : si64}
      : (!q, !k, !k, !past, !past, !last, !total, !broad, !broad) -> (!q, !past, !past)
  // expected-error @+1 {{and not int64 of rank 2}}
  %19:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total, %table, %table, %last)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64, torch.onnx.do_rotary = 1 : si64}
      : (!q, !k, !k, !past, !past, !last, !total, !table, !table, !last) -> (!q, !past, !past)
  // expected-error @+1 {{and not floats of rank 4}}
  %20:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total, %none, %none, %none, %table)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last, !total, !none, !none, !none, !table) -> (!q, !past, !past)
  // expected-error @+1 {{its attention_bias is longer than its keys (21 and 20)}}
  %21:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total, %none, %none, %none, %bias)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last, !total, !none, !none, !none, !bias) -> (!q, !past, !past)
  // expected-error @+1 {{and not a list of floats}}
  %22:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total, %none, %none, %none, %none, %last)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last, !total, !none, !none, !none, !none, !last) -> (!q, !past, !past)
  // expected-error @+1 {{its head_sink and its query heads differ in number (3 and 4)}}
  %23:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total, %none, %none, %none, %none, %sinks)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last, !total, !none, !none, !none, !none, !sinks) -> (!q, !past, !past)
  // expected-error @+1 {{its local_window_size is 4; give one above 0 with causal=1}}
  %24:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64, torch.onnx.local_window_size = 4 : si64, torch.onnx.causal = 0 : si64}
      : (!q, !k, !k, !past, !past, !last, !total) -> (!q, !past, !past)
  // expected-error @+1 {{the model does not give the type of its input 10; add it to the graph's value_info}}
  %25:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total, %none, %none, %none, %untyped)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last, !total, !none, !none, !none, !none) -> (!q, !past, !past)
  // expected-error @+1 {{the model does not give the type of its output 0}}
  %26:3 = torch.operator "onnx.GroupQueryAttention"(%q, %k, %k, %past, %past, %last, %total)
      {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64}
      : (!q, !k, !k, !past, !past, !last, !total) -> (!none, !past, !past)
  return %26#0 : !none
}
