"""What earlier releases stored opens whole, and still means what it did."""

import json

import jsonschema
import numpy as np
import pytest
from support.arrays import assert_close
from support.paths import ROOT
from support.reference import attend

from layout_passes.pipelines import AttentionPlan, Explanation, RunError, Runnable, compile_file

pytestmark = pytest.mark.shared

SCHEMA = ROOT / "docs" / "explain.schema.json"
FILES = {"attention.plan", "kernel_plan.json", "report.json", "runnable.zip", "small_attention.mlir"}
TOLERANCE = 3e-3


@pytest.fixture
def released(shared):
    return shared / "released" / "da3c2a4"


def assert_attends(program):
    inputs = program.random_inputs()
    results = program.run(inputs)
    assert_close(results[0], attend(*inputs).output, TOLERANCE)
    return inputs, results


def differences(old, new, path=""):
    """Each path at which `new` has changed `old`, with both values. It may have more keys, but no fewer."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from differences(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from differences(*pair, path)
    elif old != new:
        yield path, old, new


def types_by_path(value, path=""):
    if isinstance(value, dict):
        return {each for key in value for each in types_by_path(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, list), *(each for item in value for each in types_by_path(item, path + "[]"))}
    return {(path, float if type(value) is int else type(value))}


def test_nothing_is_stored_that_this_file_does_not_open(released):
    assert {each.name for each in released.iterdir()} == FILES


def test_a_plan_file_compiles_to_its_plan(released, tmp_path):
    given, used = released / "kernel_plan.json", tmp_path / "used.json"
    program = Runnable.from_file(
        released / "small_attention.mlir", target="gfx942", plan=given, emit_plan=used
    )
    assert not list(differences(*(json.loads(path.read_text())["kernels"] for path in (given, used))))
    assert_attends(program)


def test_a_saved_program_runs_counts_and_is_checked(released, tmp_path):
    program = Runnable.load(released / "runnable.zip")
    (comparison,) = program.check(*assert_attends(program))
    assert comparison.ok
    assert sum(each.mma_flops for each in program.count()) == 2 * 2 * (2 * 256 * 256 * 64)
    program.save(tmp_path / "again.zip")
    assert Runnable.load(tmp_path / "again.zip").vmfb == program.vmfb


def test_an_attention_plan_runs_forward_and_backward(released):
    plan = AttentionPlan.load(released / "attention.plan")
    assert (plan.target, plan.engine) == ("gfx942", "mma")
    rng = np.random.default_rng(0)
    *inputs, given = (rng.standard_normal((2, 2, n, 64)).astype(np.float16) for n in (150, 90, 90, 150))
    output, lse = plan.execute(*inputs, return_lse=True, device="sim")
    wanted = attend(*inputs, is_causal=True)
    assert_close(output, wanted.output, TOLERANCE)

    gradients = plan.backward(*inputs, output=output, lse=lse, grad_output=given, device="sim")
    for got, exact in zip(gradients, wanted.gradients(given), strict=True):
        assert_close(got, exact, TOLERANCE)


def test_an_attention_plan_without_checks_of_its_own_is_refused_too_large_a_grid(released):
    many = np.broadcast_to(np.zeros(64, np.float16), (1 << 26, 2, 2, 64))
    with pytest.raises(RunError, match=r"needs 134,217,728 workgroups .*: split the batch"):
        AttentionPlan.load(released / "attention.plan").execute(many, many, many, device="sim")


def test_a_reports_keys_keep_their_meaning(released, tmp_path, monkeypatch):
    old = json.loads((released / "report.json").read_text())
    jsonschema.validate(old, json.loads(SCHEMA.read_text()))
    monkeypatch.chdir(released)

    def report(**options):
        return json.loads(
            json.dumps(Explanation.from_file(old["subject"], target="gfx950", **options).to_json())
        )

    today, (kernel,) = report(), old["kernels"]
    assert types_by_path(old) <= types_by_path(today)
    assert today["kernels"][0]["chosen_by"] == kernel["chosen_by"]

    # The planner may choose otherwise. Held to the old plan and buffers, the layouts must be the same.
    entry = {"name": kernel["name"], "target": "gfx950", "plan": kernel["estimated"]["chosen"]["plan"]}
    plans = {"format": "layout-passes-plan", "version": 1, "kernels": [entry]}
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(plans))
    compile_file(old["subject"], target="gfx950", plan=path, emit_plan=path)
    plans = json.loads(path.read_text())
    transfers = {each["operand"]: each for each in plans["kernels"][0]["plan"]["transfers"]}
    for buffer in kernel["buffers"]:
        transfers[{"Q": "A1", "K": "B1", "V": "B2"}[buffer["name"]]]["shared"] = buffer["layout"]
    path.write_text(json.dumps(plans))
    held = report(plan=path)

    del kernel["why"], kernel["chosen_by"], kernel["estimated"]["runners_up"]
    for each in (kernel, held["kernels"][0]):
        # LLVM may unroll the loop, which multiplies all its counts.
        loop = each["measured"]["loop"]
        each["measured"]["loop"] = {key: loop[key] / loop["matrix"] for key in loop if key != "is_loop"}
    for key, was, now in differences(old, held):
        # Code and cost model may improve, but a figure does not change its unit.
        assert key.startswith((".kernels.measured.", ".kernels.estimated.")), (key, was, now)
        assert was / 1.9 < now < was * 1.9, key
