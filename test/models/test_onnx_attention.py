"""ONNX's fused attention ops, through IREE's importer to the simulator."""

import numpy as np
import pytest
from model_support import attention_kernels, compiled, matrix_instructions, relative_error

pytestmark = pytest.mark.torch

BATCH, HEADS, ROWS, KEYS, PAST, SIZE = 2, 4, 20, 36, 13, 16
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float16)


def flags(*shape):
    return RANDOM.random(shape) < 0.7


def split(heads=HEADS, keys=KEYS, value_size=SIZE):
    return [
        floats(BATCH, HEADS, ROWS, SIZE),
        floats(BATCH, heads, keys, SIZE),
        floats(BATCH, heads, keys, value_size),
    ]


def joined(heads=HEADS, keys=KEYS):
    return [
        floats(BATCH, ROWS, HEADS * SIZE),
        floats(BATCH, keys, heads * SIZE),
        floats(BATCH, keys, heads * SIZE),
    ]


def past(heads=HEADS):
    return [floats(BATCH, heads, PAST, SIZE), floats(BATCH, heads, PAST, SIZE)]


def widened(arrays):
    return [
        each.astype(np.float32) if each is not None and each.dtype == np.float16 else each for each in arrays
    ]


def model_of(op, inputs, attributes, outputs, dynamic=()):
    """One node. An input of None is left out, and the sizes in `dynamic` are left open."""
    from onnx import helper

    def described(name, array):
        shape = [f"size{size}" if size in dynamic else size for size in array.shape]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    names = ["" if each is None else f"in{i}" for i, each in enumerate(inputs)]
    results = [described(f"out{i}", each) for i, each in enumerate(outputs)]
    domain = "" if op == "Attention" else "com.microsoft"
    node = helper.make_node(op, names, [each.name for each in results], domain=domain, **attributes)
    arguments = [described(name, each) for name, each in zip(names, inputs, strict=True) if name]
    opset = 25 if "left_window_size" in attributes else 24 if len(inputs) > 6 else 23
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph([node], "main", arguments, results), opset_imports=opsets)


def standard_reference(inputs, attributes, count=1):
    """By ONNX's own evaluator, in f32."""
    from onnx.reference import ReferenceEvaluator

    model = model_of("Attention", widened(inputs), attributes, [np.float32(0)] * count)
    feeds = {f"in{i}": each for i, each in enumerate(widened(inputs)) if each is not None}
    return ReferenceEvaluator(model).run(None, feeds)


def check(tmp_path, command, op, inputs, attributes, expected, dynamic=()):
    import onnx

    narrow = [each.astype(np.float16) for each in expected]
    onnx.save(model_of(op, inputs, attributes, narrow, dynamic), tmp_path / "model.onnx")
    done = command("iree-import-onnx", tmp_path / "model.onnx", "-o", tmp_path / "model.mlir")
    assert done.returncode == 0, done.stderr
    program, result = compiled(tmp_path / "model.mlir")
    (kernel,) = attention_kernels(result)
    assert matrix_instructions(result, kernel) > 0
    results = program.run([each for each in inputs if each is not None])
    for got, wanted in zip(results, expected, strict=True):
        assert relative_error(got, wanted) < 2e-3


STANDARD = {
    "scaled, narrower values": (split(value_size=32), {"scale": 0.4}),
    "causal": (split(), {"is_causal": 1}),
    "joined heads, grouped": (joined(2), {"q_num_heads": HEADS, "kv_num_heads": 2}),
    "boolean mask with an empty row": ([*split(), flags(ROWS, KEYS) & (np.arange(ROWS) != 3)[:, None]], {}),
    "additive mask per head, causal": ([*split(), floats(HEADS, ROWS, KEYS)], {"is_causal": 1}),
    "short boolean mask": ([*split(), flags(BATCH, 1, ROWS, KEYS - 5)], {}),
    "short additive mask": ([*split(), floats(ROWS, KEYS - 5)], {}),
    "past, causal": ([*split(1, ROWS), None, *past(1)], {"is_causal": 1}),
    "lengths, causal": ([*split(), None, None, None, np.array([30, 15])], {"is_causal": 1}),
    "window": (split(), {"left_window_size": 4, "right_window_size": 2}),
}


@pytest.mark.parametrize("case", STANDARD)
def test_the_standard_op(tmp_path, command, case):
    inputs, attributes = STANDARD[case]
    expected = standard_reference(inputs, attributes, 3 if "past" in case else 1)
    check(tmp_path, command, "Attention", inputs, attributes, expected)


def test_the_standard_op_with_dynamic_lengths(tmp_path, command):
    inputs = [*joined(keys=ROWS), flags(BATCH, 1, ROWS, PAST + ROWS), *past()]
    attributes = {"is_causal": 1, "q_num_heads": HEADS, "kv_num_heads": HEADS}
    expected = standard_reference(inputs, attributes, 3)
    check(tmp_path, command, "Attention", inputs, attributes, expected, (ROWS, PAST, PAST + ROWS))


MICROSOFT = {
    "plain": (joined(), {"scale": 0.3}),
    "bias, lengths": ([*joined(), floats(3 * HEADS * SIZE), np.array([30, 9], np.int32)], {}),
    "flags, scores' bias": (
        [*joined(), None, flags(BATCH, KEYS).astype(np.int32), floats(1, HEADS, ROWS, KEYS)],
        {},
    ),
    "past, unidirectional": ([*joined(keys=ROWS), None, None, None, *past()], {"unidirectional": 1}),
}


def microsoft_reference(inputs, attributes):
    """MultiHeadAttention in terms of the standard op."""
    query, key, value, bias, padding, scores, *cache = widened([*inputs, *[None] * (8 - len(inputs))])
    if bias is not None:
        query, key, value = (
            each + part for each, part in zip((query, key, value), np.split(bias, 3), strict=True)
        )
    if padding is not None:
        real = np.arange(KEYS) < padding[:, None] if padding.ndim == 1 else padding > 0
        hidden = np.where(real, 0, -1e4).astype(np.float32)[:, None, None].repeat(ROWS, 2)
        scores = hidden if scores is None else scores + hidden
    standard = {"q_num_heads": HEADS, "kv_num_heads": HEADS, "is_causal": attributes.get("unidirectional", 0)}
    standard |= {"scale": attributes.get("scale", SIZE**-0.5)}
    return standard_reference([query, key, value, scores, *cache], standard, 1 if cache[0] is None else 3)


@pytest.mark.parametrize("case", MICROSOFT)
def test_multi_head_attention(tmp_path, command, case):
    inputs, attributes = MICROSOFT[case]
    expected = microsoft_reference(inputs, attributes)
    check(tmp_path, command, "MultiHeadAttention", inputs, {"num_heads": HEADS, **attributes}, expected)
