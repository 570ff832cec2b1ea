"""What a report says of a kernel's work, against the program and against the simulator's counts."""

import functools
import math
import re
from dataclasses import replace

import pytest
from explain_support import checked
from support.attention import Attention
from support.contractions import Convolution, Matmul

from layout_passes.pipelines import Explanation, Runnable
from layout_passes.planning.plan import Lanes, Plan, Schedule, Task, Transfer
from layout_passes.planning.runners_up import Difference, differences

DECODE = Attention(queries=1, group=4, keys=1024, heads=3)
CAUSAL = Attention(queries=500, keys=500, head_size=40, mask="causal")


@functools.cache
def explained(text, target="gfx942", **options):
    explanation = Explanation.from_string(text, target=target, **options)
    return checked(explanation)["kernels"], " ".join(explanation.to_text(width=400).split()), explanation


def sizes_of(kernel):
    return [tuple(contraction["sizes"].values()) for contraction in kernel["contractions"]]


def work_of(kernel):
    return {each.pop("name"): each for each in map(dict, kernel["work"]["sizes"])}


def test_split_keys_are_neither_a_mask_nor_a_larger_batch():
    (attention, merge), text, explanation = explained(DECODE.mlir())
    assert sizes_of(attention) == [(3, 4, 1024, 64), (3, 4, 64, 1024)]
    split = attention["split"]
    assert (split["parts"], split["part_keys"], split["subgroups_unsplit"]) == (8, 128, 3)
    assert (split["merged_by"], merge["merge"]) == (merge["name"], {"parts": 8, "of": attention["name"]})
    assert attention["work"]["band_keeps"] is None and "merges the parts" in merge["why"]
    page = explanation.to_html().partition("<template")[0]
    for form in (text, page):
        assert "The 1,024 keys are split into 8 parts of 128. Unsplit, there is work for about 3 " in form
        assert f"{merge['name']} merges the 8 parts of the keys of {attention['name']}" in form
        assert "mask" not in form


def test_the_grid_and_the_busy_cycles_are_those_of_the_launch():
    (attention, _), _, _ = explained(DECODE.mlir())
    launch, _ = Runnable.from_string(DECODE.mlir(), target="gfx942").count()
    chosen = attention["estimated"]["chosen"]
    assert chosen["workgroups"] == launch.workgroups == 3 * 8
    # An MI300X has 304 units of 4 SIMDs, and each does 512 FLOPs of f16 in a cycle.
    assert chosen["busy_cycles"]["matrix"] == pytest.approx(launch.mma_flops / 512 / (304 * 4), abs=0.05)


def test_a_window_and_a_split_together_with_parts_that_are_left_empty():
    problem = Attention(queries=4, keys=641, mask="boolean")
    window = "%first = arith.constant 300 : index\n%x = arith.cmpi sge, %s, %first : index"
    (attention, _), text, _ = explained(problem.mlir(before=problem.computed_mask(window)))
    assert sizes_of(attention)[0] == (2, 4, 641, 64) and attention["split"]["has_own_mask"]
    assert "into 5 parts of 256. Part 3 has only 129. No keys are left for the last 2 parts." in text
    assert "own mask applies within each part" in text and "expects it to keep" not in text


def test_a_single_querys_mask_and_the_product_are_named():
    (kernel,), text, _ = explained(Attention(queries=1, keys=300, mask="boolean").mlir(), "mi308x")
    assert (kernel["work"]["mask_bytes"], kernel["work"]["key_mask_bytes"]) == (0, 1)
    assert (kernel["target"], kernel["product"], kernel["units"]) == ("gfx942", "mi308x", 80)
    assert "read from memory, 1 byte for each key" in text and "mi308x (gfx942, 80 units)" in text


def test_a_pass_that_is_switched_off_is_named():
    _, text, _ = explained(CAUSAL.mlir(), disabled_passes=("overlap",))
    assert "compiled without overlap. Its transfers, schedule and estimates are shown as planned" in text


def test_dynamic_sizes_stay_unknown_and_what_is_assumed_is_said():
    (attention, _), text, _ = explained(Attention(queries=4, keys=1024, dynamic="bs").mlir(), "gfx1201")
    assert sizes_of(attention) == [(None, 4, None, 64), (None, 4, 64, None)]
    assert attention["split"]["part_keys"] is None and "worked out at run time" in text
    assert "stream ?, taken as 2,048" in text and "as is assumed for the dynamic sizes" in text


def test_a_causal_mask_and_padding_are_as_the_simulator_finds_them():
    program = CAUSAL.mlir()
    (kernel,), text, _ = explained(program)
    assert sizes_of(kernel) == [(2, 500, 500, 40), (2, 500, 40, 500)] and kernel["split"] is None
    assert kernel["work"]["band_keeps"] == pytest.approx(0.5, abs=0.01) and "wholly are skipped" in text
    work = work_of(kernel)
    padded = {name: math.ceil(each["size"] / each["tile"]) * each["tile"] for name, each in work.items()}
    assert (
        padded["columns"] > 40 and f"columns 40 {work['columns']['tile']} {padded['columns']} whole" in text
    )
    rows, keys = work["rows"]["tile"], work["stream"]["tile"]
    tiles = sum(first < top + rows for top in range(0, 500, rows) for first in range(0, 500, keys))
    (counts,) = Runnable.from_string(program, target="gfx942").count()
    assert counts.mma_flops == 2 * 2 * tiles * rows * keys * (padded["head"] + padded["columns"])


def test_transfers_and_the_schedule_are_shown_and_are_what_the_kernel_does():
    (kernel,), text, explanation = explained(CAUSAL.mlir())
    plan, roles = kernel["estimated"]["chosen"]["plan"], kernel["work"]["roles"]
    anchors = {role["name"]: role["anchor"] for role in roles}
    assert anchors == {"A1": "Q", "B1": "K", "B2": "V", "out1": "output"}
    # The buffers are read from the kernel's ops, and the transfers from its plan.
    staged = {anchors[each["operand"]]: each for each in plan["transfers"] if each["path"] != "direct"}
    assert {"K", "V"} <= staged.keys() == {buffer["name"] for buffer in kernel["buffers"]}
    for buffer in kernel["buffers"]:
        transfer = staged[buffer["name"]]
        assert (transfer["shared"]["pitch"], transfer["copies"]) == (
            buffer["layout"]["pitch"],
            buffer["copies"],
        )
    assert f"K (B1) each step registers {2 * staged['K']['width']} B along head" in text
    assert f"of {staged['V']['depth']} rows that it transposes" in text
    for form in (text, explanation.to_html()):
        assert all(words in form for words in ("fills the buffer of V", "computes scores = Q·K"))


def test_a_staggered_kernel_shows_its_schedule_and_its_folded_buffers():
    (kernel,), text, _ = explained(Attention(4608, 4608, 128, heads=24).mlir(), "gfx950")
    assert kernel["estimated"]["chosen"]["plan"]["schedule"]["staggered"]
    for buffer in kernel["buffers"]:
        layout = buffer["layout"]
        assert layout["fold"] > 1 and f"after every {layout['fold']}, {buffer['copies']} copies" in text
    assert len(kernel["buffers"]) == 2 and "ping-pong yes count" in text


def test_a_runner_up_names_a_transfer_or_schedule_that_differs():
    tasks = Task("write", "B1"), Task("multiply", "1")
    staged = Transfer("A1"), Transfer("B1", "cp.async", width=8)
    chosen = Plan((("rows", 64),), 1, lanes=Lanes(1, 8, 8, 8), transfers=staged, schedule=Schedule(tasks))
    other = replace(chosen, transfers=(staged[0], replace(staged[1], path="registers")))
    assert differences(other, chosen) == (Difference("B1 path", "registers", "cp.async"),)
    ahead = replace(chosen, schedule=Schedule((replace(tasks[0], ahead=1), tasks[1])))
    wanted = Difference("schedule", "[write B1 +1, multiply 1]", "[write B1, multiply 1]")
    assert differences(ahead, chosen) == (wanted,)


def test_a_convolutions_window_is_part_of_k():
    (kernel,), _, _ = explained(Convolution(size=8, channels=32, filters=48).mlir(), kernel="mma")
    ((batch, m, n, k),) = sizes_of(kernel)
    assert (batch * m, n, k) == (2 * 8 * 8, 48, 3 * 3 * 32)


def test_a_runner_up_says_how_it_differs_in_units_that_compare():
    (attention, _), text, _ = explained(DECODE.mlir())
    best, others = attention["estimated"]["chosen"], attention["estimated"]["runners_up"]
    assert best["differences"] == [] and all(each["differences"] for each in others)
    shorter = [each for each in others if each["plan"]["tiles"]["stream"] < best["plan"]["tiles"]["stream"]]
    # Per step these look cheaper than the winner, and over a launch they are not.
    misleading = [each for each in shorter if each["alu_cycles"] < best["alu_cycles"]]
    assert misleading
    for each in misleading:
        its, winners = (str(plan["plan"]["tiles"]["stream"]) for plan in (each, best))
        assert {"choice": "stream", "this": its, "chosen": winners} in each["differences"]
        more = each["alu_cycles"] * int(winners) / (best["alu_cycles"] * int(its))
        assert each["busy_cycles"]["vector"] / best["busy_cycles"]["vector"] == pytest.approx(more, rel=0.02)
        said = re.search(r"(\d+)% more cycles of vector arithmetic", each["lost_because"])
        assert 1 + int(said[1]) / 100 == pytest.approx(more, rel=0.02)
    assert re.search(r"stream \d+, not \d+", text) and "stream What the loop walks along" in text


@pytest.mark.parametrize(
    ("problem", "options", "obstacle"),
    [
        (Matmul(element="f32"), {}, "gfx1201 has no matrix instruction for f32 operands"),
        (Matmul(m=1), {}, "with M = 1 a matrix instruction would be mostly padding"),
        (Matmul(dynamic="m"), {"configs": "iree"}, "no matrix instruction; the planner would"),
    ],
)
def test_the_planner_says_what_keeps_irees_kernel_off_the_matrix_cores(problem, options, obstacle):
    (kernel,), _, _ = explained(problem.mlir(), "gfx1201", **options)
    assert kernel["chosen_by"] == "iree" and obstacle in kernel["obstacle"]


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "batch", "rows"), [("attn_decode_m1", 128, 1), ("attn_decode_gqa_m8", 32, 8)]
)
def test_decode_workloads(shared, name, batch, rows):
    (attention, merge), text, _ = explained((shared / "workloads" / f"{name}.mlir").read_text())
    assert sizes_of(attention)[0] == (batch, rows, 4096, 128) and merge["merge"]["parts"] == 32
    assert "mask" not in text
