"""Unsigned tensors with their highest bit set, against PyTorch and ONNX Runtime."""

import numpy as np
import pytest
from model_support import compiled, exported, import_onnx, run_torch

pytestmark = pytest.mark.torch

BYTES = np.random.default_rng(0).integers(1, 256, (1, 2, 4, 6), np.uint8)


def torch_calls():
    import torch

    pixels = torch.from_numpy(BYTES)
    floats = pixels.flip(-1) * 0.99
    functions = {
        "quotient": lambda x, y: x / 255,
        "product": lambda x, y: x * y,
        "sum": lambda x, y: x.sum(-1),
        "mean": lambda x, y: x.mean(-1, dtype=torch.float32),
        "where": lambda x, y: torch.where(y > 99, x, y),
        "cat": lambda x, y: torch.cat([x, y]),
        "pool": lambda x, y: torch.nn.functional.max_pool2d(x, 2),
        "above a number": lambda x, y: x > 200,
        "above a number that wraps": lambda x, y: x > -56,
        "below a fraction": lambda x, y: x < 100.5,
        "below floats": lambda x, y: x < y,
        "floor": lambda x, y: x // 3,
        "abs": lambda x, y: x.abs(),
        "sort": lambda x, y: x.sort()[0],
        "sort of booleans": lambda x, y: (y > 99).sort()[0],
        "sum of booleans": lambda x, y: (y > 99).sum(-1),
        "from floats": lambda x, y: y.to(torch.uint8),
        "bits": lambda x, y: x.view(torch.int8).float(),
    }
    return {name: (function, [pixels, floats]) for name, function in functions.items()}


def test_torch_ops(tmp_path):
    for name, (got, expected) in run_torch(torch_calls(), tmp_path / "model.mlir").items():
        unsigned = got.view(np.uint8) if got.dtype == np.int8 else got  # The program's bytes have no sign.
        np.testing.assert_allclose(unsigned, expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "name", "calls"),
    [
        (
            np.uint8,
            "uint8",
            [
                *("Div(x, y)", "Mod(x, y)", "Abs(x)", "Clip(x, low, high)", "Max(x, y)"),
                *(
                    "MaxPool<kernel_shape = [1, 3], pads = [0, 1, 0, 1]>(x)",
                    "QuantizeLinear(real, step, low)",
                ),
            ],
        ),
        (np.uint32, "uint32", ["Div(x, y)", "Mod(x, y)"]),
    ],
)
def test_onnx_ops(tmp_path, dtype, name, calls):
    import onnx
    import onnxruntime

    type = f"{name}{list(BYTES.shape)}"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        main ({type} x, {type} y) => ({", ".join(f"{type} out{i}" for i in range(len(calls)))})
        <{name} low = {{9}}, {name} high = {{200}}, float step = {{2}}> {{
            real = {"DequantizeLinear(x, step, high)" if dtype == np.uint8 else "Cast<to = 1>(x)"}
            {" ".join(f"out{i} = {call}" for i, call in enumerate(calls))}
        }}""")
    onnx.save(model, tmp_path / "model.onnx")
    x, y = BYTES * dtype(np.iinfo(dtype).max // 255), BYTES[..., ::-1].astype(dtype)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x, "y": y})
    program, _ = compiled(import_onnx(tmp_path / "model.onnx", tmp_path / "model.mlir"))
    for call, got, wanted in zip(calls, program.run([x, y]), expected, strict=True):
        np.testing.assert_array_equal(got.view(dtype), wanted, err_msg=call)


@pytest.mark.parametrize("batch", [[], [2]])
def test_onnx_matmul_without_zero_points(tmp_path, batch):
    import onnx

    shape = [*batch, 32, 32]
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        main (uint8{shape} x, uint8{shape} y) => (int32{shape} out) {{ out = MatMulInteger(x, y) }}""")
    onnx.save(model, tmp_path / "model.onnx")
    x, y = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    program, _ = compiled(import_onnx(tmp_path / "model.onnx", tmp_path / "model.mlir"))
    np.testing.assert_array_equal(program.run([x, y])[0], x.astype(np.int32) @ y)


def test_with_irees_configs_it_warns(tmp_path):
    import torch

    path = exported(lambda x: x / 255, [torch.from_numpy(BYTES)], tmp_path / "model.mlir")
    (warning,) = compiled(path, configs="iree")[1].warnings
    assert "reads unsigned integers" in warning.message
