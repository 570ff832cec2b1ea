// Self-attention in SDXL's UNet at 1024x1024: 2 images x 10 heads, 4096 tokens, 64 channels a head.
!heads = tensor<20x4096x64xf16>

func.func @main(%query: !heads, %key: !heads, %value: !heads) -> !heads {
  %scale = arith.constant 0.125 : f16
  %empty = tensor.empty() : !heads
  %result = iree_linalg_ext.attention <{indexing_maps = [
        affine_map<(head, row, col, depth, token) -> (head, row, depth)>,
        affine_map<(head, row, col, depth, token) -> (head, token, depth)>,
        affine_map<(head, row, col, depth, token) -> (head, token, col)>,
        affine_map<(head, row, col, depth, token) -> ()>,
        affine_map<(head, row, col, depth, token) -> (head, row, col)>]}>
      ins(%query, %key, %value, %scale : !heads, !heads, !heads, f16) outs(%empty : !heads) {
  ^bb0(%logit: f32):
    iree_linalg_ext.yield %logit : f32
  } -> !heads
  return %result : !heads
}
