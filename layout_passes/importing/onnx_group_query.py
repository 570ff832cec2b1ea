"""Converts ONNX Runtime's GroupQueryAttention, in place of IREE, which repeats its heads and stores its mask.

It becomes a kernel each that writes the present keys and the present values, one that turns the queries if
there is a rotary embedding, and one attention over the present cache. Its mask compares positions:

    key < length[b]    and    key <= start[b] + row    and    key > start[b] + row - local_window_size
"""

from __future__ import annotations

from enum import IntEnum
from functools import reduce

from layout_passes.formula.expr import Unsupported
from layout_passes.importing.onnx_cache import Sequences, Tokens, entry_reader, present
from layout_passes.importing.onnx_node import Node, Remediable
from layout_passes.importing.onnx_rotary import Rotary
from layout_passes.importing.onnx_scores import BATCH, HEADS, LENGTH, WIDTH, Scores, replace_node, split_heads
from layout_passes.importing.size_checks import require, require_same_size
from layout_passes.importing.torch_ops import NARROW, Tensor, parse_tensor_type
from layout_passes.ir.builder import Int
from layout_passes.ir.walking import users

_TOKENS = 1  # The dimension, before heads are split.
_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size", "smooth_softmax"),
    *("do_rotary", "rotary_interleaved", "qk_output", "sliding_window_cache"),
    *("k_quant_type", "v_quant_type", "kv_cache_bit_width"),
    *("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
)


class _Input(IntEnum):
    QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE, SEQLENS_K, TOTAL_SEQUENCE_LENGTH, COS_CACHE, SIN_CACHE = range(9)
    POSITION_IDS, ATTENTION_BIAS, HEAD_SINK, K_SCALE, V_SCALE, Q_NORM_WEIGHT, K_NORM_WEIGHT = range(9, 16)
    QUERY_SEQLENS = 16


def convert_group_query_attention(node: Node) -> None:
    node.expect(_ATTRIBUTES, inputs=len(_Input), outputs=4)
    _refuse_variants(node)
    torch, step = node.torch, _Step(node)
    sequences = step.sequences()
    rotary = step.rotary(sequences)
    key, value = (
        tokens.tabulate(torch, step.room, present(torch, past, new, tokens.source.dtype, sequences))
        for tokens, past, new in (
            (step.key, step.past_key, rotary.reader(torch, step.key) if rotary else step.key.reader(torch)),
            (step.value, step.past_value, step.value.reader(torch)),
        )
    )
    scores = Scores(node, step.queries(rotary), key, value)
    if step.bias:
        _add_bias(scores, step.bias)
    _hide_keys(scores, sequences)
    replace_node(node, scores.attend(node.number("scale", 0.0) or None), key, value)


def _refuse_variants(node: Node) -> None:
    is_quantised = any(node.text(f"{each}_quant_type", "NONE") != "NONE" for each in "kv")
    has_scales = node.input(_Input.K_SCALE) or node.input(_Input.V_SCALE)
    if is_quantised or has_scales or node.number("kv_cache_bit_width", 0):
        raise Remediable("its cache is quantised", "export the model with a cache in the type of its queries")
    if node.number("sliding_window_cache", 0):
        raise Remediable(
            "its cache holds only a window", "export the model with sliding_window_cache=0 and a whole cache"
        )
    if node.input(_Input.Q_NORM_WEIGHT) or node.input(_Input.K_NORM_WEIGHT):
        raise Remediable(
            "it normalises its queries and keys",
            "compile the model as it was before ONNX Runtime optimised it for a GPU, with the norms as nodes",
        )


class _Step:
    """A node's inputs, checked against each other: some new tokens, and the cache that they are to join."""

    def __init__(self, node: Node) -> None:
        self.node, self.torch = node, node.torch
        self.query, self.key, self.value = _new_tokens(node)
        self.source = self.query.source
        self.past_key, self.past_value = node.input_pair(_Input.PAST_KEY, "past keys and past values")
        if self.past_key and self.past_value:
            self._check_past(self.past_key, self.past_value)
        self.bias = node.input(_Input.ATTENTION_BIAS)
        if self.bias and (self.bias.rank != 4 or not self.bias.is_float):
            raise Unsupported(f"its attention_bias is a {self.bias.value.type}, and not floats of rank 4")
        self.total = self._integers(_Input.TOTAL_SEQUENCE_LENGTH)
        self._require_size(self.total, 0, 1, "its total_sequence_length is not one number")
        self.total = self.torch.with_shape(self.total, (1,))
        self.room = self._room()

    def _check_past(self, key: Tensor, value: Tensor) -> None:
        wanted = self.key.heads, self.key.head_size
        for past in (key, value):
            sizes = (past.shape[HEADS], past.shape[WIDTH]) if past.rank == 4 else (0, 0)
            if past.dtype != self.source.dtype or any(
                size not in (None, full) for size, full in zip(sizes, wanted, strict=True)
            ):
                raise Unsupported(
                    f"its past is a {past.value.type}, and not batch x {wanted[0]} x length x {wanted[1]} "
                    f"in {self.source.dtype}"
                )
            for dim, full in zip((HEADS, WIDTH), wanted, strict=True):
                self._require_size(
                    past, dim, full, f"its past and new keys or values differ in dimension {dim}"
                )
            self._require_batch(past, "past")
        require_same_size(
            self.torch, (key, LENGTH), (value, LENGTH), "its past keys and values differ in length"
        )

    def _require_size(self, tensor: Tensor, dim: int, size: int, message: str) -> None:
        if tensor.shape[dim] is None:
            require(
                self.torch.builder,
                self.torch.extent(tensor, dim).compare("eq", size),
                f"attention: {message}",
            )
        elif tensor.shape[dim] != size:
            raise Unsupported(f"{message} ({tensor.shape[dim]} and {size})")

    def _require_batch(self, tensor: Tensor, name: str) -> None:
        message = f"its {name} and its queries differ in batch size"
        require_same_size(self.torch, (tensor, BATCH), (self.source, BATCH), message)

    def _integers(self, which: _Input) -> Tensor:
        """As a vector of si64. Exporters also write a column, and one number as a scalar."""
        given = self.node.input(which)
        if given is None or given.dtype != "si32" or given.shape[1:] not in ((), (1,)):
            raise Unsupported(
                f"its {which.name.lower()} is {given.value.type if given else 'missing'}, and not a list of int32"
            )
        vector = self.torch.with_rank(self.torch.squeeze(given, range(1, given.rank)), 1)
        return self.torch.converted(vector, "si64")

    def _per_sequence(self, which: _Input) -> Tensor:
        vector = self._integers(which)
        self._require_batch(vector, which.name.lower())
        return self.torch.with_shape(vector, self.source.shape[:1])

    def _room(self) -> Int | int:
        """The length of the present cache: that of the past one, or total_sequence_length if that is more.

        Only where the types do not say which does the host have to read total_sequence_length.
        """
        torch, presents = self.torch, list(self.node.op.results)[1:3]
        for shape, _ in (parse_tensor_type(each.type) for each in presents):
            if shape and len(shape) == 4 and (declared := shape[LENGTH]):
                return declared
        if self.past_key is None:
            return self.source.shape[_TOKENS] or torch.extent(self.source, _TOKENS)
        past, new = self.past_key.shape[LENGTH], self.source.shape[_TOKENS]
        if not users(*presents):  # Then any length will do that is enough.
            if past is not None and new is not None:
                return past + new
            return torch.extent(self.past_key, LENGTH) + torch.extent(self.source, _TOKENS)
        total = entry_reader(torch, self.total)(torch.builder.integer(0))
        return total.at_least(torch.extent(self.past_key, LENGTH))

    def _is_first_prompt(self) -> Tensor | None:
        """None with query_seqlens, for which total_sequence_length is only a bound."""
        if self.node.input(_Input.QUERY_SEQLENS):
            return None
        return self.torch.elementwise(
            "eq.Scalar", self.total, self.torch.size(self.source, _TOKENS), dtype="i1"
        )

    def sequences(self) -> Sequences:
        torch, rows = self.torch, self.torch.size(self.source, _TOKENS)
        lengths = torch.elementwise("add.Scalar", self._per_sequence(_Input.SEQLENS_K), 1, 1)
        if is_first := self._is_first_prompt():
            # A prompt is padded on the right, and its padding goes into the cache too.
            counts = torch.elementwise("add.Scalar", torch.elementwise("mul.Scalar", lengths, 0), rows, 1)
            earlier = torch.elementwise("clamp_min", torch.elementwise("sub.Tensor", lengths, counts, 1), 0)
            starts = torch.elementwise("where.ScalarSelf", is_first, 0, earlier, dtype="si64")
        else:
            counts = self._per_sequence(_Input.QUERY_SEQLENS)
            starts = torch.elementwise("sub.Tensor", lengths, counts, 1)
        limits = [
            (lengths, torch.from_index(self.room)),
            (starts, torch.size(self.past_key, LENGTH) if self.past_key else torch.value(0)),
            (counts, rows),
            *([(lengths, torch.size(self.bias, 3))] if self.bias else ()),
        ]
        checks = [
            torch.elementwise(relation, numbers, limit, dtype="i1")
            for numbers, most in limits
            for relation, limit in (("ge.Scalar", 0), ("le.Scalar", most))
        ]
        fits = reduce(lambda left, right: torch.elementwise("logical_and", left, right), checks)
        return Sequences(
            lengths,
            torch.elementwise("where.ScalarOther", fits, starts, 0, dtype="si64"),
            torch.elementwise("where.ScalarOther", fits, counts, -1, dtype="si64"),
        )

    def rotary(self, sequences: Sequences) -> Rotary | None:
        node, torch = self.node, self.torch
        if not node.number("do_rotary", 0, (0, 1)):
            return None
        cos, sin = node.input_pair(_Input.COS_CACHE, "cos_cache and sin_cache")
        if cos is None or sin is None:
            raise Remediable("it has do_rotary and no tables", "give it a cos_cache and a sin_cache")
        rows = torch.positions(self.source, _TOKENS)
        if given := node.input(_Input.POSITION_IDS):
            positions = self._given_positions(given, rows)
        else:
            positions = torch.elementwise("add.Tensor", torch.unsqueeze(sequences.starts, 1), rows, 1)
        return Rotary(cos, sin, positions, bool(node.number("rotary_interleaved", 0, (0, 1))))

    def _given_positions(self, given: Tensor, rows: Tensor) -> Tensor:
        """In a first prompt, ONNX Runtime counts on from the very first entry, for every sequence."""
        torch = self.torch
        if given.rank != 2 or given.dtype != "si64":
            raise Unsupported(f"its position_ids are a {given.value.type}, and not int64 of rank 2")
        self._require_batch(given, "position_ids")
        message = "its position_ids and its queries differ in length"
        require_same_size(torch, (given, _TOKENS), (self.source, _TOKENS), message)
        given = torch.with_shape(given, self.source.shape[:2])
        if not (is_first := self._is_first_prompt()):
            return given
        corner = torch.with_shape(torch.slice(torch.slice(given, 0, 0, 1), 1, 0, 1), (1, 1))
        counted = torch.elementwise("add.Tensor", corner, rows, 1)
        return torch.elementwise("where.self", is_first, counted, given, dtype="si64")

    def queries(self, rotary: Rotary | None) -> Tensor:
        torch, query = self.torch, self.query
        if rotary:
            rows = self.source.shape[_TOKENS] or torch.extent(self.source, _TOKENS)
            return query.tabulate(torch, rows, rotary.reader(torch, query))
        columns = torch.slice(self.source, 2, 0, query.heads * query.head_size)
        return split_heads(self.node, columns, "num_heads")


def _new_tokens(node: Node) -> tuple[Tokens, Tokens, Tokens]:
    """Without keys and values, the first input holds all the query heads, the key heads and the value heads."""
    query, (key, value) = node.input(_Input.QUERY), node.input_pair(_Input.KEY, "keys and values")
    if query is None or any(each.rank != 3 for each in (query, key, value) if each):
        raise Unsupported("its query, key and value are not tensors of rank 3")
    if query.dtype not in (*NARROW, "f32") or any(each.dtype != query.dtype for each in (key, value) if each):
        raise Unsupported("its query, key and value are not all f16, all bf16 or all f32")
    if 0 in query.shape:
        raise Unsupported("its query is empty")
    heads, key_heads, width = node.number("num_heads", 0), node.number("kv_num_heads", 0), query.shape[-1]
    if min(heads, key_heads) <= 0:
        raise Unsupported(f"{heads} query heads cannot share {key_heads} key heads")
    count = heads if key else heads + 2 * key_heads
    if width is None or width % count:
        raise Unsupported(f"a hidden size of {width or '?'} cannot be split into {count} heads")
    size = width // count
    if key is None or value is None:
        firsts = heads * size, (heads + key_heads) * size
        return (
            Tokens(query, 0, heads, size),
            Tokens(query, firsts[0], key_heads, size),
            Tokens(query, firsts[1], key_heads, size),
        )
    if key.shape[_TOKENS] == 0:
        raise Remediable(
            "it has no new keys, and only reads another layer's cache", "give each layer its own keys"
        )
    for each in (key, value):
        if each.shape[-1] != key_heads * size:
            raise Unsupported(
                f"its keys or values are {each.shape[-1] or '?'} wide, and not {key_heads} heads of {size}"
            )
        for dim, name in ((BATCH, "batch size"), (_TOKENS, "length")):
            require_same_size(
                node.torch, (query, dim), (each, dim), f"its queries and new keys or values differ in {name}"
            )
    return Tokens(query, 0, heads, size), Tokens(key, 0, key_heads, size), Tokens(value, 0, key_heads, size)


def _add_bias(scores: Scores, bias: Tensor) -> None:
    """It ends at total_sequence_length. To pad it would copy it, so the keys are cut to its length."""
    torch, covered, room = scores.torch, bias.shape[-1], scores.key.shape[LENGTH]
    if covered is None or room is None:
        fits = torch.extent(bias, -1).compare("le", torch.extent(scores.key, LENGTH))
        require(torch.builder, fits, "attention: its attention_bias is longer than its cache")
    elif covered > room:
        raise Unsupported(f"its attention_bias is longer than its cache ({covered} and {room})")
    scores.key, scores.value = (
        torch.aten("slice.Tensor", each.resized(LENGTH, covered), each, LENGTH, 0, torch.size(bias, 3), 1)
        for each in (scores.key, scores.value)
    )
    scores.add_mask(bias)


def _hide_keys(scores: Scores, sequences: Sequences) -> None:
    torch, node = scores.torch, scores.node
    scores.masks.append(scores.within(scores.per_sequence(sequences.lengths)))
    window = node.number("local_window_size", -1, range(-1, 2**63))  # It counts the query's own key.
    is_causal = node.number("causal", 1, (0, 1))
    if window == 0 or (window > 0 and not is_causal):
        raise Remediable(
            f"its local_window_size is {window}", "give one above 0 with causal=1, or -1 for none"
        )
    if is_causal:
        starts = scores.per_sequence(sequences.starts)
        distances = torch.elementwise("sub.Tensor", scores.distances(), starts, 1)
        scores.limit_distances(distances, window - 1, 0)
