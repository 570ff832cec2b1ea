"""Planned kernels are right, and do not spill, over random shapes, orders, masks and types.

LAYOUT_TEST_SEEDS=FIRST:LAST runs other programs than the few below, each at more sizes.
"""

import os

import pytest
from devices import DEVICE, judge, obtain, on_targets
from random_problems import random_program

from layout_passes.pipelines.driver.second_tries import spilled_registers

WANTED = os.environ.get("LAYOUT_TEST_SEEDS")
USUAL_SEEDS = range(16)
SEEDS = range(*map(int, WANTED.split(":"))) if WANTED else USUAL_SEEDS
RUNS = 30 if WANTED else 3


@pytest.mark.filterwarnings("ignore:.*does not use the matrix cores. \\w+ has no matrix instruction for")
@pytest.mark.filterwarnings("error::layout_passes.diagnostics.CompileWarning")
@pytest.mark.parametrize(("seed", "target"), on_targets(SEEDS))
@pytest.mark.search
def test_random_program(seed, target, record_property):
    problems, options = random_program(seed, target, RUNS)
    runnable = obtain(problems[0].mlir(), target, **options)
    for number, problem in enumerate(problems):
        inputs = problem.inputs(number)
        comparison = judge(problem, inputs, runnable.run(inputs, DEVICE)[0])
        assert comparison.ok, f"{problem} with {options}: {comparison}"
    assert not spilled_registers(runnable.vmfb), f"{problems[0]} with {options}"
    record_property("cases", len(problems))
