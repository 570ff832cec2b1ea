"""A seeded slice of sweep.py. Whatever is done to a kernel, it is refused or still right."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from disturbances import mutants, random_pipeline
from subjects import ON_TILES, SUBJECTS, USUAL, Subject
from support.contractions import Matmul

from layout_passes.base import walk
from layout_passes.dialect.memory_ops import CopyOp
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.guards.synchronisation import VerifyBarriers
from layout_passes.pipelines import KernelFault

pytestmark = pytest.mark.usefixtures("context")


@pytest.mark.search
@pytest.mark.parametrize("name", SUBJECTS)
def test_random_pipelines(name):
    subject, first = SUBJECTS[name], 100 * sorted(SUBJECTS).index(name)
    pipelines = [random_pipeline(seed) for seed in range(first, first + 12)]
    verdicts = Counter(subject.verdict(subject.outcome(subject.parsed(), names)) for names in pipelines)
    assert verdicts["right"] and verdicts["refused"]


@pytest.mark.search
@pytest.mark.parametrize("name", SUBJECTS)
def test_cleanups_between_all_passes_and_repeats_are_accepted(name):
    subject = SUBJECTS[name]
    cleaned = [each for a_pass in USUAL for each in (a_pass, "canonicalize", "cse")]
    assert subject.verdict(subject.outcome(subject.parsed(), cleaned)) == "right"
    twice, once = (
        subject.outcome(subject.parsed(), names) for names in (sorted(USUAL * 2, key=USUAL.index), USUAL)
    )
    assert subject.fingerprint(twice) == subject.fingerprint(once)


@pytest.mark.search
@pytest.mark.parametrize("name", SUBJECTS)
def test_mutants(name):
    subject = SUBJECTS[name]
    sample = random.Random(name).sample(list(mutants(subject)), 32)
    verdicts = Counter(subject.verdict(mutant.outcome(subject, text)) for mutant, text in sample)
    assert verdicts["right"] and verdicts["refused"]


def with_swapped_lanes(subject):
    module = subject.parsed()
    subject.run_passes(module, ON_TILES)
    for copy in CopyOp.among(walk(module)):
        layout = NestedLayout.from_attr(copy.tile.owner.attributes["layout"])
        strides = (1, layout.thread_tile[0]) if layout.thread_strides[1] == 1 else (layout.thread_tile[1], 1)
        copy.tile.owner.attributes["layout"] = replace(layout, thread_strides=strides).to_attr()
    return subject.outcome(module, ["distribute-tiles"])


def test_swapped_lanes_are_refused_and_would_be_wrong(monkeypatch):
    subject = SUBJECTS["direct-to-lds"]
    assert "lanes land back to back" in str(with_swapped_lanes(subject))
    monkeypatch.setattr("layout_passes.guards.verify_layouts.movement_errors", lambda _: ())
    with pytest.raises(AssertionError):
        subject.verdict(with_swapped_lanes(subject))


def test_a_kernel_without_barriers_is_refused_and_would_race(monkeypatch):
    subject, names = SUBJECTS["direct-to-lds"], [name for name in USUAL if name != "place-barriers"]
    assert "run place-barriers" in str(subject.outcome(subject.parsed(), names))
    monkeypatch.setattr(VerifyBarriers, "apply", lambda *_: None)
    with pytest.raises(KernelFault):
        subject.verdict(subject.outcome(subject.parsed(), names))


@pytest.mark.search
@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("half-waves", "fetch B1 2, multiply 1, write B1 1, write B2 0, fetch B2 1, multiply 2"),
        ("half-waves", "write B2 1, write B1 0, multiply 1, multiply 2"),
        ("half-waves", "write B1 1, write B2 0, multiply 1 1, multiply 2"),
        ("staggered", "write B1 3, write B2 1, multiply 1 1, multiply 2"),
        ("one-async-buffer", "write B1 0, multiply 1, write B2 0, multiply 2"),
        ("one-async-buffer", "multiply 1, multiply 2, write B2 1, write B1 1"),
    ],
)
def test_a_plan_files_own_schedule_is_followed(name, schedule):
    usual, tasks = SUBJECTS[name], []
    for action, operand, *ahead in map(str.split, schedule.split(", ")):
        tasks.append({"action": action, "subject": operand, "ahead": int(*ahead)})
    subject = Subject(
        usual.problem, usual.target, usual.plan | {"transfers": [], "schedule": {"tasks": tasks}}
    )
    edited, unedited = (each.outcome(each.parsed(), USUAL) for each in (subject, usual))
    assert subject.verdict(edited) == "right"
    assert subject.fingerprint(edited) != usual.fingerprint(unedited)


def test_lanes_that_share_a_sum_agree_to_the_last_bit():
    """They all write it to the same place, and the simulator takes differing writes for a race."""
    plan = {
        "tiles": {"rows": 16, "stream": 2, "columns": 32},
        "row_subgroups": 2,
        "lanes": {"rows": 8, "stream": 2, "inner": 2, "run": 1},
        "promote": False,
        "stage_results": True,
    }
    subject = Subject(Matmul(m=20, n=24, k=100, element="f32"), "gfx1103", plan, {"kernel": "tile"})
    assert subject.verdict(subject.outcome(subject.parsed(), USUAL)) == "right"
