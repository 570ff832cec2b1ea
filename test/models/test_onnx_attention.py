"""ONNX's fused ops, through IREE's importer to the simulator, against ONNX Runtime."""

import numpy as np
import pytest
from model_support import attention_kernels, compiled, import_onnx, matrix_instructions, run_torch
from onnx_support import RANDOM, by_onnx_runtime, floats, model_of
from support.arrays import relative_error

from layout_passes.pipelines import RunError

pytestmark = pytest.mark.torch

BATCH, HEADS, ROWS, KEYS, PAST, SIZE = 2, 4, 20, 36, 13, 16


def flags(*shape):
    return RANDOM.random(shape) < 0.7


def split(heads=HEADS, keys=KEYS, value_size=SIZE):
    return [
        floats(BATCH, HEADS, ROWS, SIZE),
        floats(BATCH, heads, keys, SIZE),
        floats(BATCH, heads, keys, value_size),
    ]


def joined(heads=HEADS, keys=KEYS, rows=ROWS):
    return [
        floats(BATCH, rows, HEADS * SIZE),
        floats(BATCH, keys, heads * SIZE),
        floats(BATCH, keys, heads * SIZE),
    ]


def past(heads=HEADS):
    return [floats(BATCH, heads, PAST, SIZE), floats(BATCH, heads, PAST, SIZE)]


def program_for(tmp_path, op, inputs, attributes, opset, expected, dynamic=(), **options):
    import onnx

    narrow = [each.astype(np.float16) for each in expected]
    onnx.save(model_of(op, inputs, attributes, opset, narrow, dynamic), tmp_path / "model.onnx")
    program, result = compiled(import_onnx(tmp_path / "model.onnx", tmp_path / "model.mlir"), **options)
    if "Attention" in op:
        (kernel,) = attention_kernels(result)
        assert not [each for each in result.warnings if "mask is computed into memory" in each.message]
        assert matrix_instructions(result, kernel) > 0 or inputs[0].shape[-2] == 1
    return program


def check(program, inputs, expected):
    results = program.run([each for each in inputs if each is not None])
    for got, wanted in zip(results, expected, strict=True):
        assert relative_error(got, wanted) < 2e-3


def compare(tmp_path, op, inputs, attributes, opset, count=1, dynamic=(), **options):
    expected = by_onnx_runtime(op, inputs, attributes, opset, count)
    program = program_for(tmp_path, op, inputs, attributes, opset, expected, dynamic, **options)
    check(program, inputs, expected)
    return program


# ONNX Runtime takes short masks from opset 25 only.
STANDARD = {
    "scaled, narrower values": (split(value_size=32), {"scale": 0.4, "softmax_precision": 1}, 23),
    "causal": (split(), {"is_causal": 1}, 23),
    "joined heads, grouped": (joined(2), {"q_num_heads": HEADS, "kv_num_heads": 2}, 23),
    "boolean mask, empty row": ([*split(), flags(ROWS, KEYS) & (np.arange(ROWS) != 3)[:, None]], {}, 23),
    "additive mask per head, causal": ([*split(), floats(HEADS, ROWS, KEYS)], {"is_causal": 1}, 24),
    "short boolean mask": ([*split(), flags(BATCH, 1, ROWS, KEYS - 5)], {}, 25),
    "short mask of one column": ([*split(), floats(ROWS, 1)], {}, 25),
    "past, causal": ([*split(1, ROWS), None, *past(1)], {"is_causal": 1}, 23),
    "lengths, causal": ([*split(), None, None, None, np.array([30, 15])], {"is_causal": 1}, 24),
    "softcap, then an additive mask": (
        [*split(2), floats(ROWS, KEYS) * 3],
        {"softcap": 1.0, "is_causal": 1},
        23,
    ),
    "window": (split(), {"left_window_size": 4, "right_window_size": 2}, 25),
}


@pytest.mark.parametrize("case", STANDARD)
def test_the_standard_op(tmp_path, case):
    compare(tmp_path, "Attention", *STANDARD[case], count=3 if "past" in case else 1)


def test_a_mask_of_one_column_broadcasts_at_opset_23(tmp_path):
    """So the specification says. ONNX Runtime refuses it, and is given the broadcast."""
    tensors, column = split(), flags(BATCH, 1, ROWS, 1)
    expected = by_onnx_runtime("Attention", [*tensors, column.repeat(KEYS, -1)], {}, 23)
    check(
        program_for(tmp_path, "Attention", [*tensors, column], {}, 23, expected), [*tensors, column], expected
    )


def test_a_negative_scale_and_a_wider_mask_from_pytorch(tmp_path):
    import torch

    def attend(query, key, value, mask):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=-0.3)

    mask = floats(ROWS, KEYS).astype(np.float32) + 3000  # f16 would round it to even numbers.
    inputs = [torch.from_numpy(each) for each in (*split(), mask)]
    (outcome,) = run_torch({"attend": (attend, inputs)}, tmp_path / "model.mlir", "onnx").values()
    assert relative_error(*outcome) < 2e-3


def test_dynamic_lengths_are_checked_at_any_optimisation_level(tmp_path):
    inputs = [*joined(keys=ROWS), flags(BATCH, 1, ROWS, PAST + ROWS), *past()]
    attributes = {"is_causal": 1, "q_num_heads": HEADS, "kv_num_heads": HEADS}
    dynamic, options = (ROWS, PAST, PAST + ROWS), {"iree_flags": ("--iree-opt-level=O2",)}
    program = compare(tmp_path, "Attention", inputs, attributes, 24, 3, dynamic, **options)
    inputs[3] = inputs[3][..., :1].copy()
    with pytest.raises(RunError, match=r"its mask and .* differ in"):
        program.run(inputs)


def test_an_additive_mask_of_dynamic_size_joins_the_band_in_the_kernel(tmp_path):
    inputs = [*split(keys=ROWS), floats(BATCH, 1, ROWS, PAST + ROWS), *past()]
    compare(tmp_path, "Attention", inputs, {"is_causal": 1}, 24, 3, (ROWS, PAST, PAST + ROWS))


def test_a_short_mask_of_dynamic_length_over_a_static_cache(tmp_path):
    inputs = [*split(), floats(ROWS, 31), None, None, np.array([30, 15])]
    compare(tmp_path, "Attention", inputs, {}, 25, dynamic=(31,))


LEFT_PADDING = (np.arange(ROWS) >= np.array([[0], [7]])).astype(np.int32)
MICROSOFT = {
    "keys already split": ([joined()[0], *split()[1:]], {"scale": 0.3}),
    "bias, lengths": ([*joined(), floats(3 * HEADS * SIZE), np.array([30, 0], np.int32)], {}),
    "flags, scores' bias": (
        [*joined(keys=ROWS), None, LEFT_PADDING, floats(1, HEADS, ROWS, ROWS)],
        {"unidirectional": 1},
    ),
    "a filter value beyond f16": (
        [*joined(), None, np.array([3, 0], np.int32)],
        {"mask_filter_value": -1e30},
    ),
    "past, unidirectional": ([*joined(keys=ROWS), None, None, None, *past()], {"unidirectional": 1}),
    "one query, unidirectional": (joined(rows=1), {"unidirectional": 1}),
}


@pytest.mark.parametrize("case", MICROSOFT)
def test_multi_head_attention(tmp_path, case):
    inputs, attributes = MICROSOFT[case]
    count = 3 if "past" in case else 1
    compare(tmp_path, "MultiHeadAttention", inputs, {"num_heads": HEADS, **attributes}, 23, count)


def test_unidirectional_with_dynamic_lengths(tmp_path):
    op, attributes = "MultiHeadAttention", {"num_heads": HEADS, "unidirectional": 1}
    program = compare(tmp_path, op, joined(keys=ROWS), attributes, 23, dynamic=(ROWS,))
    for inputs in (joined(rows=1), joined(keys=5)):
        check(program, inputs, by_onnx_runtime(op, inputs, attributes, 23))
    with pytest.raises(RunError, match="more new keys than queries"):
        program.run(joined())


def test_rms_normalization(tmp_path):
    inputs = [floats(BATCH, 3, SIZE) * 300, floats(3, SIZE)]
    compare(tmp_path, "RMSNormalization", inputs, {"axis": -2, "epsilon": 2e4, "stash_type": 1}, 23)
