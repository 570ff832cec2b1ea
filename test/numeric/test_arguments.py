"""Arguments that are returned, or empty. test/models has those that are overwritten."""

import numpy as np
import pytest
from devices import DEVICE, chosen_or, obtain
from support.arrays import assert_close, random_arrays
from support.contractions import Matmul

from layout_passes.pipelines import RunError, Runnable

RETURNED = """
!t = tensor<128x128xf32>
func.func @main(%x: !t, %start: !t) -> (!t, !t) {
  %sums = linalg.matmul ins(%x, %x : !t, !t) outs(%start : !t) -> !t
  return %sums, %start : !t, !t
}"""


@chosen_or("gfx942")
def test_an_argument_that_is_summed_into_is_returned_as_it_came(target):
    x, start = random_arrays((128, 128), (128, 128), element="f32")
    sums, same = obtain(RETURNED, target).run([x, start], DEVICE)
    assert_close(sums, x.astype(np.float64) @ x + start, 1e-5)
    np.testing.assert_array_equal(same, start)


def test_an_empty_sum_is_refused_where_its_first_tile_would_be_read():
    problem = Matmul(72, 136, 0, dynamic="k")
    with pytest.raises(RunError, match="the dimension that it sums over is empty"):
        Runnable.from_string(problem.mlir(), target="sm_80").run(problem.inputs())
