"""Where the numeric suite runs, as the environment asks. docs/running.md describes the variables."""

import hashlib
import os
from pathlib import Path

import pytest

from layout_passes.pipelines import CompileWarning, Runnable, compile_string

AMD_TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")

DEVICE = os.environ.get("LAYOUT_TEST_DEVICE", "sim")
SAVE_TO = os.environ.get("LAYOUT_TEST_SAVE")
LOAD_FROM = os.environ.get("LAYOUT_TEST_LOAD")


def _installed_amd_targets():
    """As the kernel driver lists them: version 90402 is gfx942, and a CPU has version 0."""
    nodes = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties")
    lines = (
        line.split() for node in nodes if os.access(node, os.R_OK) for line in node.read_text().splitlines()
    )
    versions = {int(line[1]) for line in lines if line[0] == "gfx_target_version"} - {0}
    return ",".join(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" for version in versions)


def _chosen_targets():
    named = os.environ.get("LAYOUT_TEST_TARGET", "sm_80" if DEVICE == "cuda" else "")
    if DEVICE == "hip" and not named:
        named = _installed_amd_targets()
    if DEVICE not in ("sim", "hip", "cuda"):
        raise pytest.UsageError(f"LAYOUT_TEST_DEVICE is '{DEVICE}', but must be sim, hip or cuda")
    if DEVICE == "hip" and (named in ("", "all") or "," in named):
        raise pytest.UsageError(f"set LAYOUT_TEST_TARGET to your GPU: one of {', '.join(AMD_TARGETS)}")
    return AMD_TARGETS if named == "all" else tuple(filter(None, named.split(",")))


def on_targets(cases):
    """Parameters (case, target). Unless targets are named, the cases take turns on the four AMD ones."""
    chosen, parameters = _chosen_targets(), []
    for turn, case in enumerate(cases):
        targets = [target for target in chosen or AMD_TARGETS if case.runs_on(target)]
        for target in targets if chosen or not targets else [targets[turn % len(targets)]]:
            parameters.append(pytest.param(case, target, id=f"{case}-{target}"))
    return parameters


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
    return runnable


def warnings_of(text, target, **options):
    """All that a compile warns of, as one text."""
    if LOAD_FROM:
        pytest.skip("warnings need the compiler")
    with pytest.warns(CompileWarning) as caught:
        compile_string(text, target=target, **options)
    return " ".join(str(each.message) for each in caught)


def check(problem, target, seed=0, **options):
    """Runs a problem on the device and asserts that it is right. Returns the program, for its counts."""
    runnable, inputs = obtain(problem.mlir(), target, **options), problem.inputs(seed)
    (result,) = runnable.run(inputs, DEVICE)
    comparison = problem.compare(inputs, result)
    assert comparison.ok, f"{problem} on {target}: {comparison}"
    return runnable
