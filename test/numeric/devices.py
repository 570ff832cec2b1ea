"""Where the numeric suite runs, as the environment asks. docs/running.md describes the variables."""

import hashlib
import os
from collections import Counter
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from recorded import Expected, Folder, Run
from support.arrays import DTYPES
from support.targets import AMD_TARGETS, SIMULATED_TARGETS, named_targets, target_for

from layout_passes.pipelines import CompileWarning, Runnable, compile_string
from layout_passes.pipelines.running.comparison import compare, default_tolerance
from layout_passes.pipelines.running.runnable import host_of, reference_results

DEVICE = os.environ.get("LAYOUT_TEST_DEVICE", "sim")
SAVE_TO = os.environ.get("LAYOUT_TEST_SAVE")
LOAD_FROM = os.environ.get("LAYOUT_TEST_LOAD")
EXPORT_TO = os.environ.get("LAYOUT_TEST_EXPORT")

SMALL_HOPPER = "sm_90a,units=3"  # On it, even a small kernel takes several rounds.

_exported = Counter()


class _Exporting(Runnable):
    """Stores each run, with the reference of `layout-run --check`, for `against_gpu.py compare`."""

    def run(self, inputs, device="sim"):
        results = super().run(inputs, device)
        references, _ = reference_results(self, host_of(self).entry_point(None), inputs, None, None)
        test = os.environ["PYTEST_CURRENT_TEST"].partition("::")[2].removesuffix(" (call)")
        expected = [Expected(*each) for each in references]
        Folder(EXPORT_TO).add(Run(f"{test} {_exported[test]}", self, inputs, results, expected))
        _exported[test] += 1
        return results


def _installed_amd_targets():
    """As the kernel driver lists them: version 90402 is gfx942, and a CPU has version 0."""
    nodes = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties")
    lines = (
        line.split() for node in nodes if os.access(node, os.R_OK) for line in node.read_text().splitlines()
    )
    versions = {int(line[1]) for line in lines if line[0] == "gfx_target_version"} - {0}
    return tuple(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" for version in versions)


def _chosen_targets():
    """Empty if the choice is left to each case."""
    if DEVICE not in ("sim", "hip", "cuda"):
        raise pytest.UsageError(f"LAYOUT_TEST_DEVICE is '{DEVICE}', but must be sim, hip or cuda")
    if DEVICE == "hip":
        chosen = named_targets() or _installed_amd_targets()
        if len(chosen) != 1:
            raise pytest.UsageError(f"set LAYOUT_TEST_TARGET to your GPU: one of {', '.join(AMD_TARGETS)}")
        return chosen
    return named_targets(SIMULATED_TARGETS) or (("sm_80",) if DEVICE == "cuda" else ())


def _drawn(case, able):
    """One of AMD's, and for some cases one of NVIDIA's as well, so that the twelve lose no case to them."""
    amd = [target for target in able if target in AMD_TARGETS]
    return dict.fromkeys(target_for(case, targets) for targets in (amd, able) if targets)


def on_targets(cases):
    """Parameters (case, target): each chosen target, or else those that the case's name draws.

    A case that needs a feature of its target has a method `runs_on(target)`.
    """
    chosen, parameters = _chosen_targets(), []
    for case in cases:
        runs_on = getattr(case, "runs_on", lambda target: True)
        able = list(filter(runs_on, chosen or SIMULATED_TARGETS))
        for target in able if chosen else _drawn(case, able):
            parameters.append(pytest.param(case, target, id=f"{case}-{target}"))
    return parameters


def chosen_or(*targets):
    """Gives a test the parameter `target`: each chosen one, or else those that it was written for."""
    return pytest.mark.parametrize("target", _chosen_targets() or targets)


def slow(*values):
    """A test's parameters that only `make test-search` runs."""
    return pytest.param(*values, marks=pytest.mark.search)


def obtain(text, target, **options):
    """Compiles a program, or loads what an earlier run with LAYOUT_TEST_SAVE compiled."""
    name = hashlib.sha256(repr((text, target, sorted(options.items()))).encode()).hexdigest()[:24] + ".zip"
    if LOAD_FROM:
        return Runnable.load(Path(LOAD_FROM, name))
    runnable = Runnable.from_string(text, target=target, **options)
    if SAVE_TO:
        Path(SAVE_TO).mkdir(parents=True, exist_ok=True)
        runnable.save(Path(SAVE_TO, name))
        pytest.skip("compiled and saved, to run with LAYOUT_TEST_LOAD")
    if EXPORT_TO:
        return _Exporting(*(getattr(runnable, field.name) for field in fields(runnable)))
    return runnable


def warnings_of(text, target, **options):
    """All that a compile warns of, as one text."""
    if LOAD_FROM:
        pytest.skip("warnings need the compiler")
    with pytest.warns(CompileWarning) as caught:
        compile_string(text, target=target, **options)
    return " ".join(str(each.message) for each in caught)


def judge(problem, inputs, result):
    """The comparison with the problem's reference, at the tolerance of `layout-run --check`."""
    assert result.dtype == DTYPES[problem.result_element]
    expected = problem.reference(inputs)
    tolerance = default_tolerance(np.dtype(DTYPES[element]) for element in problem.rounded_to)
    return compare(result, expected, tolerance * problem.slack(expected))


def check(problem, target, seed=0, **options):
    """Runs a problem on the device and asserts that it is right. Returns the program, for its counts."""
    return check_each([problem], target, seed, **options)


def check_each(problems, target, seed=0, **options):
    """As `check`, for problems that differ only in dynamic sizes, and so share the first one's program."""
    runnable = obtain(problems[0].mlir(), target, **options)
    for problem in problems:
        inputs = problem.inputs(seed)
        (result,) = runnable.run(inputs, DEVICE)
        comparison = judge(problem, inputs, result)
        assert comparison.ok, f"{problem} on {target}: {comparison}"
    return runnable
