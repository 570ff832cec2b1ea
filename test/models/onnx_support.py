"""ONNX models of single nodes, and what ONNX Runtime makes of them. It imports extras only when called."""

import numpy as np
from model_support import compiled, import_onnx

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float16)


def widened(arrays):
    return [
        each.astype(np.float32) if each is not None and each.dtype == np.float16 else each for each in arrays
    ]


def model_of(op, inputs, attributes, opset, outputs, dynamic=()):
    """One node. An input of None is left out, and the sizes in `dynamic` are left open."""
    from onnx import helper

    def described(name, array):
        shape = [f"{name}_{dim}" if size in dynamic else size for dim, size in enumerate(array.shape)]
        return helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            shape if array.ndim or name.startswith("in") else None,
        )

    names = ["" if each is None else f"in{i}" for i, each in enumerate(inputs)]
    results = [described(f"out{i}", each) for i, each in enumerate(outputs)]
    domain = "com.microsoft" if op in ("MultiHeadAttention", "GroupQueryAttention") else ""
    node = helper.make_node(op, names, [each.name for each in results], domain=domain, **attributes)
    arguments = [described(name, each) for name, each in zip(names, inputs, strict=True) if name]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "main", arguments, results)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def by_onnx_runtime(op, inputs, attributes, opset, count=1):
    """In f32."""
    import onnxruntime

    model = model_of(op, widened(inputs), attributes, opset, [np.float32(0)] * count)
    feeds = {f"in{i}": each for i, each in enumerate(widened(inputs)) if each is not None}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def compiled_together(models, folder, **options):
    """One program that takes all the models' inputs in turn, and gives all their outputs. It starts once."""
    import onnx

    graphs = [onnx.compose.add_prefix_graph(each.graph, f"model{i}_") for i, each in enumerate(models)]
    nodes, inputs, outputs, types = (
        [each for graph in graphs for each in getattr(graph, part)]
        for part in ("node", "input", "output", "value_info")
    )
    graph = onnx.helper.make_graph(nodes, "main", inputs, outputs, value_info=types)
    whole = onnx.helper.make_model(
        graph, opset_imports=models[0].opset_import, ir_version=models[0].ir_version
    )
    onnx.save(whole, folder / "model.onnx")
    return compiled(import_onnx(folder / "model.onnx", folder / "model.mlir"), **options)
