"""The Attention cases that ship with the onnx package, with their own expected results and tolerances."""

import importlib

import numpy as np
import pytest
from model_support import attention_kernels
from onnx_support import compiled_together

from layout_passes.diagnostics import LayoutError

pytestmark = pytest.mark.torch

SCORES = 3  # The output qk_matmul_output.


@pytest.fixture(scope="module")
def cases():
    """Importing an op's module registers its cases. `collect_testcases` would compute those of every op."""
    importlib.import_module("onnx.backend.test.case.node.attention")
    registered = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [each for each in registered if [node.op_type for node in each.model.graph.node] == ["Attention"]]


def opset_of(case):
    return case.model.opset_import[0].version


def asks_for_scores(case):
    return any(case.model.graph.node[0].output[SCORES:])


def check(case, results):
    """ONNX's runner allows bf16 two units in the last place, and f16 gets the same here.

    The expected values were rounded to f16 after every step, so their own error nearly uses up 1e-3.
    """
    from onnx.backend.test.runner import Runner

    ((_, expected),) = case.data_sets
    tolerance = 2**-9 if expected[0].dtype == np.float16 else case.rtol
    try:
        Runner.assert_similar_outputs(expected, [next(results) for _ in expected], tolerance, case.atol)
    except AssertionError as error:
        error.add_note(f"in {case.name}")
        raise


# Most are in f32, which only CDNA has matrix instructions for. The counts are those of onnx 1.24.
@pytest.mark.parametrize(
    ("opset", "count", "target"), [(23, 54, "gfx942"), (24, 11, "sm_80"), (25, 10, "gfx1201")]
)
def test_all_pass_that_do_not_ask_for_the_scores(cases, tmp_path, opset, count, target):
    chosen = [each for each in cases if opset_of(each) == opset and not asks_for_scores(each)]
    assert len(chosen) >= count
    program, result = compiled_together([each.model for each in chosen], tmp_path, target=target)
    assert len(attention_kernels(result)) >= count - 1  # Two cases can share a kernel.
    results = iter(program.run([array for each in chosen for array in each.data_sets[0][0]]))
    for each in chosen:
        check(each, results)
    assert next(results, None) is None


@pytest.mark.filterwarnings("ignore:Found a node without a valid type")  # For the outputs that are left out.
@pytest.mark.parametrize(("opset", "count"), [(23, 15), (24, 2), (25, 1)])
def test_the_others_are_refused(cases, tmp_path, opset, count):
    chosen = [each for each in cases if opset_of(each) == opset and asks_for_scores(each)]
    assert len(chosen) >= count
    with pytest.raises(LayoutError) as caught:
        compiled_together([each.model for each in chosen], tmp_path)
    assert str(caught.value).count("its scores are an output") == len(chosen)


def test_no_opset_is_left_out(cases):
    assert set(map(opset_of, cases)) == {23, 24, 25}
