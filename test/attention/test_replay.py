"""Sessions that replay CUDA graphs, on a mock driver whose launches go to the simulator."""

import gc
import re
import struct

import numpy as np
import pytest

from layout_passes.pipelines import OptionError, RunError, Runnable
from layout_passes.pipelines.running.runnable import program_of
from layout_passes.simulator.device.executor import execute, workgroups_at
from layout_passes.simulator.device.shared_memory import Garbage
from layout_passes.simulator.device.slicing import whole
from layout_passes.simulator.host.commands import Dispatch

PROGRAM = """
!row = tensor<32xf32>
util.global private @weights = #stream.parameter.named<"model"::"weights"> : !row
util.global private mutable @total = dense<1.0> : !row
util.global private mutable @count = 0 : index

func.func @accumulate(%x: !row) -> !row {
  %weights = util.global.load @weights : !row
  %old = util.global.load @total : !row
  %term = arith.mulf %x, %weights : !row
  %new = arith.addf %old, %term : !row
  util.global.store %new, @total : !row
  %both = arith.mulf %new, %old : !row
  return %both : !row
}
func.func @next(%x: !row) -> tensor<1xf32> {
  %one = arith.constant 1 : index
  %place = util.global.load @count : index
  %following = arith.addi %place, %one : index
  util.global.store %following, @count : index
  %part = tensor.extract_slice %x[%place] [1] [1] : !row to tensor<1xf32>
  return %part : tensor<1xf32>
}
func.func @pad(%x: tensor<?xf32>, %more: index) -> (tensor<?xf32>, index) {
  %zero = arith.constant 0 : index
  %fill = arith.constant 1.5 : f32
  %size = tensor.dim %x, %zero : tensor<?xf32>
  %longer = arith.addi %size, %more : index
  %empty = tensor.empty(%longer) : tensor<?xf32>
  %room = linalg.fill ins(%fill : f32) outs(%empty : tensor<?xf32>) -> tensor<?xf32>
  %padded = tensor.insert_slice %x into %room[0] [%size] [1] : tensor<?xf32> into tensor<?xf32>
  return %padded, %longer : tensor<?xf32>, index
}
func.func @first(%x: tensor<?xf32>, %count: tensor<i32>) -> tensor<?xf32> {
  %number = tensor.extract %count[] : tensor<i32>
  %size = arith.index_cast %number : i32 to index
  %part = tensor.extract_slice %x[0] [%size] [1] : tensor<?xf32> to tensor<?xf32>
  return %part : tensor<?xf32>
}
"""
WEIGHTS = np.arange(32, dtype=np.float32)


def row(number, size=32):
    return np.arange(number, number + size, dtype=np.float32)


@pytest.fixture(scope="module")
def program():
    return Runnable.from_string(PROGRAM, target="sm_80")


@pytest.fixture
def session(driver, program):
    def run(name, grid, parameters):
        signature = re.search(rb"\.entry %b\(([^)]*)" % name.encode(), program.vmfb)[1]
        buffers, constants = signature.count(b".u64"), signature.count(b".b32")
        numbers = struct.unpack(f"{buffers}Q{constants}I", parameters)
        launch = Dispatch(name, grid, numbers[buffers:], tuple(map(driver.span_at, numbers[:buffers])))
        workgroups = workgroups_at(np.arange(np.prod(grid)), grid)
        execute(whole(program_of(program).kernel(name)), launch, workgroups, Garbage())
        return 0

    driver.be("NVIDIA A100-SXM4-80GB")
    driver.on_launch = run
    return program.session("cuda", parameters={"model::weights": WEIGHTS}, replay=True)


def test_state_goes_on_from_call_to_call_within_one_graph(driver, session):
    total = np.ones(32)
    for number in range(6):
        (result,) = session.run([row(number)], function="accumulate")
        total, old = total + row(number) * WEIGHTS, total
        np.testing.assert_allclose(result, total * old, rtol=1e-6)
    assert driver.captures.value <= 2  # The first call may move the state.


def test_a_call_that_changes_a_number_on_the_host_is_not_repeated(session):
    assert [session.run([row(10)], function="next")[0].item() for _ in range(4)] == [10, 11, 12, 13]


def test_each_shape_and_scalar_has_a_graph_and_few_are_kept(driver, session):
    cases = [(3, 2), (3, 5), (4, 2), (0, 0), (3, 2), (3, 5), *((size, 1) for size in range(12))]
    for number, (size, more) in enumerate(cases):
        padded, length = session.run([row(number, size), more], function="pad")
        assert (padded.tolist(), length) == ([*row(number, size), *[1.5] * more], size + more)
    gc.collect()
    assert (driver.captures.value, driver.graphs.value) == (len(set(cases)), 8)


def test_a_refusal_leaves_the_session_as_it_was(session):
    with pytest.raises(RunError, match=r"reads values from its tensors.*without replay=True"):
        session.run([row(0), np.array(3, np.int32)], function="first")
    assert session.run([row(0)], function="next")[0].tolist() == [0]


def test_what_cannot_start_is_refused(driver, program):
    with pytest.raises(OptionError, match="replay=True is for the device cuda"):
        program.session("sim", replay=True)
    driver.be("NVIDIA A100-SXM4-80GB")
    with pytest.raises(RunError, match="model::weights"):
        program.session("cuda", replay=True).run([row(0)], function="accumulate")
