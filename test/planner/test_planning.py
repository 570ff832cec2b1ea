"""The planner and its layouts, as pure functions."""

import functools
import itertools
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layout_passes.diagnostics import LayoutError
from layout_passes.dialect.hardware import HARDWARE
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa import PLAIN_READ, READS
from layout_passes.isa.traffic import Traffic
from layout_passes.planning.bank_conflicts import Cycles, choose_shared_layout
from layout_passes.planning.copy_layouts import TileCopy
from layout_passes.planning.cost import estimate
from layout_passes.planning.legality import plan_mistakes
from layout_passes.planning.plan import Lanes, Schedule, Task, layouts_of
from layout_passes.planning.plan_file import format_plans, read_plans
from layout_passes.planning.planner import NoPlan, Preferences, choose_plan, wasted_work
from layout_passes.planning.problem import Extent, Problem, Product, Tile
from layout_passes.planning.transfers import completed, copy_of

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
targets = st.sampled_from(sorted(HARDWARE))


def attention(rows=4096, keys=4096, head=64, element="f16", batch=20):
    def tile(dims, minor=1):
        return Tile(dims, element, minor, min(head & -head, 8 if element == "f16" else 4), is_plane=True)

    extents = (("rows", rows), ("stream", keys), ("head", head), ("columns", head))
    products = (
        Product("head", "stream", tile(("rows", "head")), tile(("head", "stream"), 0)),
        Product("stream", "columns", None, tile(("stream", "columns"))),
    )
    results = (tile(("rows", "columns")),)
    return Problem(
        tuple((name, Extent(size)) for name, size in extents), products, results, batch, softmax=True
    )


def test_planning_needs_no_compiler():
    code = "import sys, layout_passes.planning.planner; assert 'iree.compiler' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@seeded
@given(targets, st.integers(65, 5000), st.integers(65, 5000), st.integers(16, 256), st.integers(1, 64))
def test_every_plan_is_legal_and_wastes_little(target, rows, keys, head, batch):
    problem, hardware = attention(rows, keys, head, batch=batch), HARDWARE[target]
    decision = choose_plan(problem, hardware)
    # A warpgroup cannot have fewer than 64 rows, so its plans go by time alone.
    assert decision.chosen.plan.producers or wasted_work(problem, decision.chosen.plan) <= 1.25
    for candidate in (decision.chosen, *decision.runners_up):
        assert candidate.plan.kernel == "mma"
        assert plan_mistakes(problem, candidate.plan, hardware) == []
        assert candidate.estimate.registers <= hardware.max_registers
        assert bool(candidate.reason) == (candidate is not decision.chosen)


@pytest.mark.parametrize("target", sorted(HARDWARE))
@pytest.mark.parametrize("head", [16, 48, 80, 112, 256])
def test_aligned_problems_waste_at_most_a_tenth(target, head):
    problem = attention(1152, 640, head)
    assert wasted_work(problem, choose_plan(problem, HARDWARE[target]).chosen.plan) <= 1.1


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1201", "sm_80"])
def test_scores_feed_the_second_product_in_place(target):
    problem, hardware = attention(), HARDWARE[target]
    plan = choose_plan(problem, hardware).chosen.plan
    scores, weights = layouts_of(problem, plan, 0)[2], layouts_of(problem, plan, 1)[0]
    for place in itertools.product(range(plan.subgroups), range(hardware.subgroup_size)):
        assert scores.elements(*place) == weights.elements(*place)


@pytest.mark.parametrize(("rows", "keys", "head"), [(4096, 32, 256), (64, 4096, 208), (2048, 2048, 100)])
def test_hopper_plans_fit_the_launch_and_their_producers(rows, keys, head):
    problem, hardware = attention(rows, keys, head, batch=64), HARDWARE["sm_90a"]
    decision = choose_plan(problem, hardware)
    assert decision.chosen.plan.producers
    for plan in (each.plan for each in (decision.chosen, *decision.runners_up) if each.plan.producers):
        threads = 32 * plan.all_subgroups * plan.resident(hardware)
        assert plan.tile("columns") // 2 + 30 <= 65536 // threads
        assert plan.schedule.producer_registers <= 65536 // threads


@pytest.mark.parametrize("head", [250, 512])
def test_mma_sync_on_hopper_has_the_tiles_of_sm_80(head):
    problem, forced = attention(head=head, batch=32), Preferences(intrinsic=HARDWARE["sm_80"].intrinsics[0])
    older, newer = (choose_plan(problem, HARDWARE[name], forced).chosen.plan for name in ("sm_80", "sm_90a"))
    assert (newer.tiles, newer.buffers) == (older.tiles, older.buffers)


def test_a_small_grid_gets_smaller_tiles():
    few, many = (
        choose_plan(attention(256, batch=batch), HARDWARE["gfx942"]).chosen.plan for batch in (1, 2000)
    )
    assert few.tile("rows") < many.tile("rows")


def test_a_type_without_an_intrinsic_is_explained_or_refused():
    problem, hardware = attention(element="f32"), HARDWARE["gfx1100"]
    decision = choose_plan(problem, hardware)
    assert decision.chosen.plan.kernel == "tile"
    assert "no matrix instruction for f32 operands, only for f16, bf16, i8" in decision.obstacle
    with pytest.raises(NoPlan, match="no matrix instruction for f32"):
        choose_plan(problem, hardware, Preferences("mma"))


def test_spare_registers_rule_a_plan_out():
    problem, hardware = attention(head=128), HARDWARE["gfx1201"]
    first = choose_plan(problem, hardware)
    second = choose_plan(problem, hardware, Preferences(spare_registers=first.headroom + 16))
    assert second.chosen.plan != first.chosen.plan


@seeded
@given(st.integers(1, 16), st.integers(1, 40), st.integers(0, 1), st.integers(1, 8), st.sampled_from([1, 4]))
def test_a_global_read_covers_its_tile_in_wide_runs(rows, runs, minor, subgroups, depth):
    shape = (8 * rows, 8 * runs)[:: 1 if minor else -1]
    copy = TileCopy(shape, minor, 2, subgroups, 32)
    layout = copy.layout(*copy.best_block(8, depth))
    held = {
        each for place in itertools.product(range(subgroups), range(32)) for each in layout.elements(*place)
    }
    assert held >= set(itertools.product(*map(range, shape)))
    assert layout.element_tile[minor] >= (4 if depth == 1 else 2)
    assert layout.thread_tile[minor] == 1 or layout.thread_strides[minor] == 1


@pytest.mark.parametrize("target", sorted(HARDWARE))
@pytest.mark.parametrize(("head", "may_pad"), [(64, True), (128, False), (80, True)])
def test_shared_layouts_keep_every_element_and_remove_conflicts(target, head, may_pad):
    problem, hardware = attention(head=head), HARDWARE[target]
    plan = choose_plan(problem, hardware).chosen.plan
    threads = plan.subgroups, hardware.subgroup_size
    for index, product in enumerate(problem.products):
        layout, minor = layouts_of(problem, plan, index)[1], product.other.minor
        transfer, plain = plan.transfer(f"B{index + 1}"), SharedLayout.plain(layout.shape, 2, minor)
        written = copy_of(product.other, plan, hardware).layout(transfer.width, transfer.depth)
        writer, reader = (
            Traffic(written, PLAIN_READ, *threads),
            Traffic(layout, READS[transfer.read], *threads),
        )
        chosen = choose_shared_layout(plain, writer, reader, hardware, may_pad, transfer.read == "plain")
        addresses = chosen.address(tuple(np.indices(layout.shape)))
        assert len(np.unique(addresses)) == addresses.size
        assert addresses.max() < chosen.size
        reads = Cycles(reader, chosen, hardware, write=False)
        assert reads(chosen) <= Cycles(reader, plain, hardware, write=False)(plain)
        assert head == 80 or reads(chosen) == reads.ideal


def plan_file(tmp_path, plan, edit=lambda text: text):
    path = tmp_path / "plan.json"
    path.write_text(edit(format_plans([("kernel", HARDWARE["gfx942"], plan)])))
    return path


@pytest.fixture
def plan():
    preferences = Preferences(intrinsic=Intrinsic("MFMA_F32_32x32x8_F16"))
    return choose_plan(attention(), HARDWARE["gfx942"], preferences).chosen.plan


@pytest.mark.parametrize("kernel", ["mma", "tile"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plans_survive_their_file(tmp_path, kernel, encoding):
    plan = choose_plan(attention(), HARDWARE["gfx942"], Preferences(kernel)).chosen.plan
    path = plan_file(tmp_path, plan)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_plans(path).plans == {("kernel", "gfx942"): plan}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 5', '"version": 6', "has version 6, but this release reads versions 1 to 5"),
        ('"version": 5', '"version": "1"', 'has version "1", but this release reads versions 1 to 5'),
        (
            '"action": "fetch"',
            '"action": "get"',
            r"tasks\[1\].action is 'get', but must be one of fetch, write",
        ),
        ('"minor": 0', '"minor": 2', "minor is 2, but must be from 0 to 1"),
        ('"format"', '"shape"', "this is no plan file"),
        ('"buffers"', '"bufers"', "unknown key 'bufers'; did you mean 'buffers'"),
        ('"head": 64', '"head": "64"', 'tiles.head is "64", but must be an integer'),
        ('"head": 64', '"head": 0', "tiles.head is 0, but must be from 1 to"),
        ('"head": 64', '"head": 64, "head": 32', "'head' is given twice"),
        ('"head": 64,', '"head": 64,,', r"plan.json:\d+:\d+: error: a plan file is JSON"),
        ('"residence": "direct"', '"residence": "near"', "must be one of direct, staged, shared"),
        ("32x32x8_F16", "32x32x8_F61", "did you mean MFMA_F32_32x32x8_F16"),
    ],
)
def test_a_malformed_plan_file_is_explained(tmp_path, plan, old, new, message):
    with pytest.raises(LayoutError, match=message):
        read_plans(
            plan_file(tmp_path, replace(plan, residence="direct"), lambda text: text.replace(old, new))
        )


@seeded
@given(
    st.recursive(
        st.none() | st.integers() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    )
)
def test_any_json_in_a_plan_is_refused_cleanly(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("plans") / "plan.json"
    plan = {"tiles": value, "row_subgroups": 1, "steps": [value], "lanes": value}
    kernels = [value, {"name": "a", "target": "b", "plan": plan}]
    path.write_text(json.dumps({"format": "layout-passes-plan", "version": 1, "kernels": kernels}))
    with pytest.raises(LayoutError):
        read_plans(path)


def with_tiles(plan, **sizes):
    return replace(plan, tiles=tuple((dict(plan.tiles) | sizes).items()))


def with_second_step(plan, **changes):
    return replace(plan, steps=(plan.steps[0], replace(plan.steps[1], **changes)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: with_tiles(plan, depth=4), "the kernel's dimensions are rows, stream, head, columns"),
        (
            lambda plan: with_tiles(plan, rows=100),
            "the rows tile is 100, which the subgroups and lanes do not",
        ),
        (lambda plan: with_tiles(plan, head=32), "must cover the whole head of 64"),
        (lambda plan: with_tiles(plan, stream=1024), "bytes of shared memory, but gfx942 has 65536"),
        (
            lambda plan: replace(with_tiles(plan, rows=8192), residence="direct"),
            "registers, but a lane has 512",
        ),
        (lambda plan: replace(plan, row_subgroups=32), "exceed a workgroup's 1024 threads"),
        (lambda plan: replace(plan, column_subgroups=2), "a row of scores must stay in one subgroup"),
        (lambda plan: replace(plan, steps=(), lanes=Lanes(8, 1, 8, 3)), "run is 3; use a power of two"),
        (lambda plan: replace(plan, steps=(), lanes=Lanes(8, 1, 8, 4), row_subgroups=1), "are unrolled"),
        (lambda plan: replace(plan, buffers=3, pipelined=False), "use 0, 1 or 2, or up to 4 with pipelined"),
        (lambda plan: replace(plan, steps=plan.steps[:1]), "1 steps, but the kernel has 2 contractions"),
        (lambda plan: replace(plan, lanes=Lanes(8, 1, 8, 4)), "either steps"),
        (lambda plan: replace(plan, steps=(), lanes=Lanes(4, 1, 8, 4)), "multiply to 32, but a subgroup"),
        (lambda plan: with_second_step(plan, k_run=8), "the scores come in runs of 4"),
        (lambda plan: with_second_step(plan, k_run=3), "choose a divisor or a multiple of 4"),
        (lambda plan: with_second_step(plan, transposed=False), "only if transposed is true"),
        (lambda plan: with_second_step(plan, intrinsic=Intrinsic("MFMA_F32_16x16x16_F16")), "of one shape"),
        (
            lambda plan: with_second_step(plan, intrinsic=Intrinsic("MFMA_F32_32x32x16_F16")),
            "on target gfx942",
        ),
    ],
)
def test_a_wrong_plan_is_explained(plan, edit, message):
    assert message in "\n".join(plan_mistakes(attention(), edit(tiling_of(plan)), HARDWARE["gfx942"]))


def tiling_of(plan):
    return replace(plan, transfers=(), schedule=None)


def with_transfer(plan, operand, **changes):
    return replace(
        plan, transfers=tuple(replace(t, **changes) if t.operand == operand else t for t in plan.transfers)
    )


def with_shared(plan, operand, **changes):
    return with_transfer(plan, operand, shared=replace(plan.transfer(operand).shared, **changes))


def with_schedule(plan, text):
    tasks = (task.split() for task in text.split(", "))
    return replace(plan, schedule=Schedule(tuple(Task(a, b, *map(int, ahead)) for a, b, *ahead in tasks)))


def planned_for(target, **fields):
    tiling = tiling_of(choose_plan(attention(), HARDWARE[target]).chosen.plan)
    fields = {"pipelined": False, "ping_pong": False} | fields
    return completed(attention(), replace(tiling, **fields), HARDWARE[target])


@pytest.mark.parametrize(
    ("target", "buffers", "paths", "schedule"),
    [
        ("gfx942", 0, "registers plain, registers plain", "write B1, write B2, multiply 1, multiply 2"),
        (
            "gfx1201",
            2,
            "registers plain, registers plain",
            "write B1, write B2, fetch B1 +1, fetch B2 +1, multiply 1, multiply 2",
        ),
        (
            "gfx950",
            2,
            "direct-to-lds plain, direct-to-lds transpose",
            "write B1 +1, multiply 1, write B2 +1, multiply 2",
        ),
        ("sm_80", 1, "cp.async ldmatrix, cp.async ldmatrix", "write B2, multiply 1, write B1 +1, multiply 2"),
    ],
)
def test_a_plan_says_how_and_when_each_operand_travels(target, buffers, paths, schedule):
    plan = planned_for(target, buffers=buffers)
    keys, values = plan.transfer("B1"), plan.transfer("B2")
    assert [transfer.operand for transfer in plan.transfers] == ["A1", "B1", "B2", "out1"]
    assert ", ".join(f"{each.path} {each.read}" for each in (keys, values)) == paths
    assert str(plan.schedule) == schedule
    assert (keys.copies, keys.depth, values.depth > 1) == (max(1, buffers), 1, values.read == "plain")
    assert keys.shared.flaw is None


@pytest.mark.parametrize(
    ("target", "fields", "schedule"),
    [
        ("gfx942", {}, "write B1 +2, fetch B1 +3, multiply 1 +1, write B2 +1, fetch B2 +2, multiply 2"),
        ("sm_80", {}, "write B1 +2, write B2 +1, multiply 1 +1, multiply 2"),
        (
            "gfx950",
            {"buffers": 4, "ping_pong": True},
            "write B1 +4, multiply 1 +1, write B2 +3, multiply 2; staggered",
        ),
    ],
)
def test_a_pipelined_plan_multiplies_its_scores_a_step_ahead(target, fields, schedule):
    plan = planned_for(target, **{"pipelined": True, "buffers": 2} | fields)
    assert str(plan.schedule) == schedule
    assert plan.transfer("B1").copies == plan.transfer("B2").copies == plan.buffers


@pytest.mark.parametrize("target", ["gfx1201", "sm_80"])
def test_only_cdna_is_staggered(target):
    plan = planned_for(target, ping_pong=True)
    assert "of CDNA can be staggered" in "\n".join(plan_mistakes(attention(), plan, HARDWARE[target]))


def test_the_planner_staggers_long_loops_and_pipelines_all_but_the_shortest():
    problems = (attention(keys=keys, head=128, batch=64) for keys in (48, 384, 4096))
    plans = [choose_plan(problem, HARDWARE["gfx950"]).chosen.plan for problem in problems]
    assert [each.pipelined for each in plans] == [False, True, True]
    assert [each.ping_pong for each in plans] == [False, False, True]


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_a_dynamic_grid_is_taken_to_fill_cdna(target):
    def rows_of(problem):
        return choose_plan(problem, HARDWARE[target]).chosen.plan.tile("rows")

    small = attention(2048, 2048, 128, batch=4)
    assert rows_of(small) < 128 <= rows_of(replace(small, batch_is_dynamic=True))
    assert rows_of(attention(None, 2048, 128, batch=4)) >= 128


def test_the_cost_model_reads_the_transfers_and_the_schedule():
    plan = planned_for("gfx950", buffers=2)
    through_registers = with_transfer(with_transfer(plan, "B1", path="registers"), "B2", path="registers")
    fetched = with_schedule(
        through_registers, "write B1, write B2, fetch B1 1, fetch B2 1, multiply 1, multiply 2"
    )
    late = with_schedule(plan, "write B1, write B2, multiply 1, multiply 2")
    chosen, with_fetches, waiting, single = (
        estimate(attention(), each, HARDWARE["gfx950"])
        for each in (plan, fetched, late, with_transfer(plan, "B1", copies=1))
    )
    assert with_fetches.registers > chosen.registers
    assert waiting.microseconds > chosen.microseconds
    assert single.shared_bytes < chosen.shared_bytes


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: replace(plan, transfers=plan.transfers[1:]), "must be for A1, B1, B2, out1"),
        (
            lambda plan: with_transfer(plan, "B1", path="cp.async"),
            "gfx950 has direct, direct-to-lds, registers",
        ),
        (lambda plan: with_transfer(plan, "B1", read="ldmatrix"), "gfx950 has transpose, plain"),
        (lambda plan: with_transfer(plan, "B1", read="transpose"), "transpose cannot be used"),
        (lambda plan: with_transfer(plan, "B1", minor=1), "contiguous along dimension 0"),
        (lambda plan: with_transfer(plan, "B1", width=3), "must be powers of two up to 8"),
        (lambda plan: with_transfer(plan, "B1", width=4), "each lane must take 16 aligned bytes"),
        (lambda plan: with_transfer(plan, "B1", copies=5), "more copies than one, up to 4"),
        (lambda plan: with_transfer(plan, "B1", copies=1), "writes B1 when its buffer has no room"),
        (lambda plan: with_shared(plan, "B1", pitch=72, fold=1), "cannot be padded"),
        (lambda plan: with_shared(plan, "B1", pitch=56), "past the end of the buffer"),
        (lambda plan: with_shared(plan, "B1", shape=(8, 8)), "must have the shape"),
        (lambda plan: with_schedule(plan, "write B1, write B2, multiply 2, multiply 1"), "in that order"),
        (lambda plan: with_schedule(plan, "write B1, multiply 1, multiply 2"), "once (B1, B2)"),
        (
            lambda plan: with_schedule(plan, "write B1, write B2 1, multiply 1, multiply 2 1"),
            "only a product of scores whose B is staged can run ahead",
        ),
        (lambda plan: with_schedule(plan, "write B1, write B2, multiply 1 1, multiply 2"), "or too late"),
        (lambda plan: with_schedule(plan, "write B2, multiply 1, write B1, multiply 2"), "or too late"),
        (
            lambda plan: with_schedule(plan, "write B1, write B2, fetch B1 1, multiply 1, multiply 2"),
            "only on the path registers",
        ),
    ],
)
def test_wrong_transfers_and_schedules_are_explained(edit, message):
    plan = planned_for("gfx950", buffers=2)
    assert plan_mistakes(attention(), plan, HARDWARE["gfx950"]) == []
    assert message in "\n".join(plan_mistakes(attention(), edit(plan), HARDWARE["gfx950"]))


def test_editing_only_the_tiling_has_the_rest_derived_again(tmp_path, plan):
    def read(*edits):
        path = plan_file(
            tmp_path, plan, lambda text: functools.reduce(lambda t, e: t.replace(*e), edits, text)
        )
        return read_plans(path).plans["kernel", "gfx942"]

    tiling, movement = ('"padded": ', '"padded": \n'), ('"width": 8', '"width": 4')
    assert read(tiling) == plan  # Spacing is no edit.
    tiling = (f'"buffers": {plan.buffers}', '"buffers": 0')
    assert plan.pipelined  # Which gives way to the older key.
    assert read(tiling) == replace(tiling_of(plan), buffers=0, pipelined=False, ping_pong=False)
    assert read(movement).transfer("B1").width == read(tiling, movement).transfer("B1").width == 4


def test_a_plan_of_version_1_stands_for_the_same_transfers_and_schedule(tmp_path, plan):
    path = plan_file(tmp_path, tiling_of(plan))
    document = json.loads(path.read_text()) | {"version": 1}
    del document["kernels"][0]["checksums"], document["kernels"][0]["plan"]["transfers"]
    path.write_text(json.dumps(document))
    assert completed(attention(), read_plans(path).plans["kernel", "gfx942"], HARDWARE["gfx942"]) == plan


def test_the_checksums_of_version_2_still_tell_which_half_was_edited(tmp_path):
    written = Path(__file__).with_name("version_2_plan.json").read_text()

    def read(text):
        (tmp_path / "plan.json").write_text(text)
        (plan,) = read_plans(tmp_path / "plan.json").plans.values()
        return plan

    assert str(read(written).schedule) == "write B1 +1, multiply 1, write B2 +1, multiply 2"
    assert read(written.replace('"buffers": 2', '"buffers": 1')).schedule is None
