"""Small writers of MLIR for the tests of the simulator and of the reference."""

import numpy as np

from layout_passes.pipelines.reference import evaluate
from layout_passes.pipelines.source import make_source


def maps(loops, *results):
    return "indexing_maps = [" + ", ".join(f"affine_map<({loops}) -> ({each})>" for each in results) + "]"


def elementwise(name, inputs, result, body):
    """Defines %NAME. `inputs` gives each tensor's type by its name, and `body` makes %r of %a and %b."""
    loops = ", ".join(f"d{axis}" for axis in range(result.count("x")))
    kinds = ", ".join(['"parallel"'] * result.count("x"))
    elements = [type.rpartition("x")[2] for type in (*inputs.values(), result)]
    arguments = ", ".join(f"%{letter}: {element}" for letter, element in zip("abc", elements, strict=False))
    return f"""%{name}_empty = tensor.empty() : tensor<{result}>
      %{name} = linalg.generic {{{maps(loops, *[loops] * len(elements))}, iterator_types = [{kinds}]}}
          ins({", ".join(f"%{each}" for each in inputs)} : {_types(inputs)})
          outs(%{name}_empty : tensor<{result}>) {{
      ^bb0({arguments}):
        {body}
        linalg.yield %r : {elements[-1]}
      }} -> tensor<{result}>"""


def function(inputs, results, *lines):
    """@main, with tensors given as in `{"x": "4x8xf32"}`."""
    arguments = ", ".join(f"%{name}: tensor<{type}>" for name, type in inputs.items())
    ending = f"return {', '.join(f'%{name}' for name in results)} : {_types(results)}"
    return "\n".join([f"func.func @main({arguments}) -> ({_types(results)}) {{", *lines, ending, "}"])


def _types(tensors):
    return ", ".join(f"tensor<{type}>" for type in tensors.values())


def reference(text, *inputs):
    """The results of a reference that needed no help and has no doubts."""
    expected = evaluate(make_source(text), "main", [np.asarray(each) for each in inputs])
    assert expected.caveats == ()
    return expected.results


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)
