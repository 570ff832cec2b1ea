"""Converts ONNX Runtime's GroupQueryAttention, in place of IREE, which repeats its heads and stores its mask.

One kernel finds where each sequence's new tokens start. Two write the present keys and values, and one turns
the queries if there is a rotary embedding. The attention reads the present cache, under the mask

    key < length[b]    and    key <= start[b] + row    and    key > start[b] + row - local_window_size
"""

from __future__ import annotations

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.onnx_cache import Cache
from layout_passes.importing.onnx_node import Node, Remediable
from layout_passes.importing.onnx_rotary import Rotary
from layout_passes.importing.onnx_scores import Scores, replace_node, split_heads
from layout_passes.importing.onnx_step import Input, Step
from layout_passes.importing.size_checks import require_size
from layout_passes.importing.torch_ops import Tensor

_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size", "smooth_softmax"),
    *("do_rotary", "rotary_interleaved", "qk_output", "sliding_window_cache"),
    *("k_quant_type", "v_quant_type", "kv_cache_bit_width"),
    *("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
)


def convert_group_query_attention(node: Node) -> None:
    node.expect(_ATTRIBUTES, inputs=len(Input), outputs=4)
    _refuse_variants(node)
    torch, step = node.torch, Step(node)
    cache = Cache(step)
    if node.number("do_rotary", 0, (0, 1)):
        rotary = Rotary(step, cache)
        query, new_key = (
            step.by_head(step.query, step.rows, rotary.reader(step.query)),
            rotary.reader(step.key),
        )
    else:
        columns = torch.slice(step.source, 2, 0, step.query.heads * step.query.head_size)
        query, new_key = split_heads(node, columns, "num_heads"), step.key.reader(torch)
    key, value = (
        cache.present(step.past_key, new_key),
        cache.present(step.past_value, step.value.reader(torch)),
    )
    scores = Scores(node, query, key, value)
    if step.bias:
        scores.add_short_mask(step.bias, "attention_bias")  # It ends at total_sequence_length.
    _hide_keys(scores, cache)
    replace_node(node, scores.attend(node.number("scale", 0.0) or None, _sinks(step)), key, value)


def _refuse_variants(node: Node) -> None:
    is_quantised = any(node.text(f"{each}_quant_type", "NONE") != "NONE" for each in "kv")
    has_scales = node.input(Input.K_SCALE) or node.input(Input.V_SCALE)
    if is_quantised or has_scales or node.number("kv_cache_bit_width", 0):
        raise Remediable("its cache is quantised", "export the model with a cache in the type of its queries")
    if node.number("sliding_window_cache", 0):
        raise Remediable(
            "its cache holds only a window", "export the model with sliding_window_cache=0 and a whole cache"
        )
    if node.input(Input.Q_NORM_WEIGHT) or node.input(Input.K_NORM_WEIGHT):
        raise Remediable(
            "it normalises its queries and keys",
            "compile the model as it was before ONNX Runtime optimised it for a GPU, with the norms as nodes",
        )


def _sinks(step: Step) -> Tensor | None:
    """A smooth softmax has sinks of 0, unless it is given others."""
    is_smooth = step.node.number("smooth_softmax", 0, (-1, 0, 1)) == 1  # ONNX Runtime's default is -1.
    if (given := step.node.input(Input.HEAD_SINK)) is None:
        return (
            step.torch.tabulate([1], "f32", lambda _: step.torch.builder.constant(0, "f32"))
            if is_smooth
            else None
        )
    if given.rank != 1 or not given.is_float:
        raise Unsupported(f"its head_sink is a {given.value.type}, and not a list of floats")
    require_size(step.torch, given, 0, step.query.heads, "its head_sink and its query heads differ in number")
    return step.torch.with_shape(given, (step.query.heads,))


def _hide_keys(scores: Scores, cache: Cache) -> None:
    torch, node = scores.torch, scores.node
    scores.masks.append(scores.within(scores.per_sequence(cache.lengths)))
    window = node.number("local_window_size", -1, range(-1, 2**63))  # It counts the query's own key.
    is_causal = node.number("causal", 1, (0, 1))
    if window == 0 or (window > 0 and not is_causal):
        raise Remediable(
            f"its local_window_size is {window}", "give one above 0 with causal=1, or -1 for none"
        )
    if is_causal:
        starts = scores.per_sequence(torch.converted(cache.starts, "si64"))
        distances = torch.elementwise("sub.Tensor", scores.distances(), starts, 1)
        scores.limit_distances(distances, window - 1, 0)
