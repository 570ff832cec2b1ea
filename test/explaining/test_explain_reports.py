import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from explain_support import (
    HOSTILE,
    PLAN,
    RESULTS,
    anchored,
    attention,
    checked,
    layout_in,
    prices,
    quoted,
    with_class,
)
from support.attention import Attention
from support.paths import SAMPLES

from layout_passes.dialect.launch import Launch
from layout_passes.pipelines import CompileOptions, Explanation, LayoutError, OptionError, Runnable
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.explaining.code_object import main_loop
from layout_passes.pipelines.source import read_source

ATTENTION = SAMPLES / "small_attention.mlir"
MFMA = "MFMA_F32_16x16x16_F16"


def test_a_planned_kernel_has_its_contractions_and_prices():
    (kernel,) = checked(attention())["kernels"]
    assert (kernel["chosen_by"], kernel["subgroups"], kernel["obstacle"]) == ("plan file", 4, None)
    assert kernel["location"] == f"{ATTENTION}:7:13"
    scores, output = kernel["contractions"]
    assert scores["sizes"] == {"batch": 2, "m": 256, "n": 256, "k": 64}
    assert output["sizes"] == {"batch": 2, "m": 256, "n": 64, "k": 256}
    assert scores["operands"] + output["operands"] == ["Q", "K", "scores", "P", "V", "output"]
    assert (scores["intrinsic"], scores["transposed"], scores["tile"]["m"]) == (MFMA, True, 64)
    found = prices(kernel)
    assert (found[None, "Q"], found["K as loaded", "K"], found["scores", "P"]) == ("free", "shared", "free")


def test_irees_kernel_stands_beside_it():
    document = checked(attention())
    (ours,), (theirs,) = document["kernels"], document["comparison"]["kernels"]
    assert [c["sizes"] for c in theirs["contractions"]] == [c["sizes"] for c in ours["contractions"]]
    assert (theirs["chosen_by"], prices(theirs)[None, "Q"]) == ("iree", "shared")
    assert theirs["estimated"]["chosen"] is None and theirs["estimated"]["bottleneck"]
    assert re.search(r"Q: arrives +free +through shared memory", attention().to_text())


def test_counts_agree_with_the_simulator():
    (kernel,) = attention().to_json()["kernels"]
    (counts,) = Runnable.from_file(ATTENTION, target="gfx942", plan=PLAN).count()
    measured, used = kernel["measured"], counts.resources
    assert (measured["vector_registers"], measured["shared_bytes"]) == (
        used.vector_registers,
        used.shared_bytes,
    )
    steps = counts.workgroups * 4 * (256 // 64)
    assert measured["loop"]["is_loop"] and measured["loop"]["matrix"] * steps == counts.mma_instructions
    reads = [t for buffer in kernel["buffers"] for t in buffer["transfers"] if t["direction"] == "read"]
    assert sum(read["cycles"] for read in reads) * steps == counts.shared_reads.cycles


@pytest.mark.parametrize(("padded", "pitch", "slowdown"), [(True, 36, 1), (False, 32, 8)])
def test_irees_buffers_are_as_assumed_and_conflicts_are_marked(padded, pitch, slowdown):
    option = (
        "gpu_pipeline_options = #iree_gpu.pipeline_options<no_reduce_shared_memory_bank_conflicts = true>"
    )
    text = (SAMPLES / "tutorial_matmul.mlir").read_text()
    text = text if padded else text.replace("subgroup_size = 64", f"subgroup_size = 64, {{{option}}}")
    explanation = Explanation.from_string(text, target="gfx942")
    (kernel,) = checked(explanation)["kernels"]
    assert [buffer["layout"]["pitch"] for buffer in kernel["buffers"]] == [pitch, pitch]
    assert kernel["measured"]["shared_bytes"] == 2 * 32 * pitch * 2
    (read,) = kernel["buffers"][0]["transfers"]
    assert read["cycles"] == slowdown * read["conflict_free_cycles"]
    marks = [len(with_class(explanation.to_svg("A reads"), kind)) for kind in ("access", "conflict")]
    assert marks == ([32, 0] if padded else [0, 32])


def test_the_planners_ranking_is_reported_and_rdna3_exchanges_between_lanes():
    (kernel,) = checked(Explanation.from_file(ATTENTION, target="gfx1100"))["kernels"]
    estimated = kernel["estimated"]
    assert estimated["chosen"]["relative_cost"] == 1 and estimated["chosen"]["mma_cycles"] > 0
    assert estimated["runners_up"] and all(each["lost_because"] for each in estimated["runners_up"])
    assert prices(kernel)["scores", "P"] == "lanes"
    assert kernel["measured"]["loop"]["cross_lane"] > 0


def test_nvidia_has_estimates_only_and_says_what_keeps_f32_off_the_matrix_cores():
    text = Attention(queries=256, keys=256, batch=None, element="f32", dynamic="h").mlir()
    explanation = Explanation.from_string(text, target="sm_80")
    (kernel,) = checked(explanation)["kernels"]
    assert kernel["contractions"][0]["sizes"] == {"batch": None, "m": 256, "n": 256, "k": 64}
    assert kernel["measured"] is None and kernel["estimated"]["chosen"]["registers"] > 0
    assert "no matrix instruction for f32" in kernel["obstacle"]
    assert "Nothing is measured for sm_80" in str(explanation) and "Measured," not in str(explanation)


def test_another_plan_file_is_compared(tmp_path):
    plans = json.loads(PLAN.read_text())
    plans["kernels"][0]["plan"]["tiles"]["stream"] = 32
    (other := tmp_path / "other.json").write_text(json.dumps(plans))
    text = Explanation.from_file(ATTENTION, target="gfx942", plan=PLAN, compare=other).to_text(width=200)
    assert re.search(r"scores = Q·K: tile +1×64×64×64 +1×64×32×64", text)


def test_kernels_without_anchors_are_reported():
    program = """func.func @main(%a: tensor<16x512xf16>, %b: tensor<512x128xf16>, %c: tensor<16x128xf32>,
        %x: tensor<99xf32>) -> (tensor<16x128xf32>, tensor<99xf32>) {
      %y = math.exp %x : tensor<99xf32>
      %d = linalg.matmul ins(%a, %b : tensor<16x512xf16>, tensor<512x128xf16>)
          outs(%c : tensor<16x128xf32>) -> tensor<16x128xf32>
      return %d, %y : tensor<16x128xf32>, tensor<99xf32>
    }  // A comment may say to_layout."""
    explanation = Explanation.from_string(program, target="gfx942")
    assert "Kernels with no contraction" in str(explanation)
    (kernel,) = checked(explanation.only("matmul"))["kernels"]
    assert kernel["contractions"][0]["sizes"] == {"batch": 1, "m": 16, "n": 128, "k": 512}
    assert "The planner left it alone, as its best plan " in kernel["why"]
    assert kernel["contractions"][0]["intrinsic"] and "places no anchors" in kernel["notes"][0]
    with pytest.raises(OptionError, match=f"did you mean {kernel['name']}"):
        explanation.only(kernel["name"].replace("matmul", "matmull"))


def test_anchored_ir_gives_the_layouts_of_the_compile(command):
    options = CompileOptions(target="gfx942", plan=PLAN)
    snapshot = compile_source(read_source(ATTENTION), options, observe=["planned-tiles"]).snapshots
    dump = "--mlir-print-ir-after=iree-llvmgpu-configure-tensor-layouts"
    flags = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942", dump, "-o", "/dev/null"]
    irees = command("iree-compile", ATTENTION, *flags).stderr
    document = attention().to_json()
    for text, (want,) in (
        (snapshot["planned-tiles"], document["kernels"]),
        (irees, document["comparison"]["kernels"]),
    ):
        (got,) = checked(Explanation.from_string(text, target="gfx942"))["kernels"]
        assert (got["chosen_by"], got["measured"], got["notes"]) == ("input", None, [])
        assert list(map(layout_in, got["anchors"])) == list(map(layout_in, want["anchors"]))
        assert (got["changes"], got["buffers"]) == (want["changes"], want["buffers"])


def test_each_change_has_its_price():
    changes = {
        "regrouped": replace(RESULTS, batch_tile=(1, 1), outer_tile=(1, 2)),
        "other_lanes": replace(RESULTS, thread_strides=(1, 4)),
        "other_subgroups": replace(RESULTS, subgroup_tile=(1, 2), batch_tile=(2, 1), subgroup_strides=(0, 1)),
    }
    text = "".join(
        anchored(RESULTS, layout, name=f"{name} {number}", attributes=mark)
        for number, mark in enumerate(["layout_passes.planned", ""])
        for name, layout in changes.items()
    )
    found = [
        prices(kernel)["tile 1", "tile 2"] for kernel in checked(Explanation.from_string(text))["kernels"]
    ]
    assert found == ["free", "lanes", "shared", "free", "shared", "shared"]


def test_repeats_are_folded():
    launch = f"translation_info = {Launch((128, 1, 1), 64)}"
    kernels = (anchored(RESULTS, name=f"k{n}", attributes=launch) for n in range(200))
    explanation = Explanation.from_string("".join(kernels))
    assert len(explanation.to_json()["kernels"]) == 200
    assert "199 more kernels with the same tiles and layouts" in str(explanation)
    assert len(str(explanation).splitlines()) < 50
    page = explanation.to_html()
    assert page.count("<template") == 1 and ">k199<" in page


class _Markup(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_the_page_the_notebook_and_the_terminal():
    text = anchored(RESULTS, name=HOSTILE + "\x1b[2J", location=f"loc({quoted(HOSTILE)}:1:2)")
    explanation = Explanation.from_string(text)
    shown = explanation._repr_mimebundle_()
    ((tag, frame),) = _Markup(shown["text/html"]).tags
    assert (tag, frame["srcdoc"], shown["text/plain"]) == ("iframe", explanation.to_html(), str(explanation))
    page = _Markup(explanation.to_html())
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "link")] == ["script"]
    assert f"{HOSTILE}:1:2" in page.text
    assert "\x1b" not in str(explanation) and f"{HOSTILE}\\x1b[2J" in str(explanation)


def test_a_layout_with_no_meaning_is_a_located_error():
    text = anchored(RESULTS).replace("thread_strides = [16, 1]", "thread_strides = [0, 1]")
    with pytest.raises(LayoutError, match=r"<string>:2:\d+: error: .*thread_strides must not be 0"):
        Explanation.from_string(text)


def test_the_main_loop_includes_a_block_that_was_moved_out_of_line():
    loop = main_loop(
        """
        v_mfma_f32_16x16x16_f16 a, b
        .LBB0_1:
        ds_read2_b64 a
        s_cbranch_vccnz .LBB0_3
        .LBB0_2:
        v_mfma_f32_16x16x16_f16 a, b
        s_cbranch_scc1 .LBB0_1
        v_exp_f32 a
        s_endpgm
        .LBB0_3:
        buffer_load_dwordx4 a
        s_branch .LBB0_2
        """
    )
    assert (loop.matrix, loop.vector, loop.shared_bytes_per_lane, loop.global_bytes_per_lane) == (
        1,
        0,
        16,
        16,
    )


@pytest.mark.shared
def test_a_wrong_layout_is_drawn_with_the_guards_finding(shared):
    explanation = Explanation.from_file(shared / "guard" / "wrong_thread_strides.mlir")
    (kernel,) = checked(explanation)["kernels"]
    assert kernel["contractions"][0]["tile"] == {"batch": 1, "m": 64, "n": 128, "k": 64}
    assert "is not that of the intrinsic" in kernel["notes"][0] and "<svg" in explanation.to_svg("A")


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "target", "sizes"),
    [
        ("attn_llama_prefill_causal", "gfx950", {"batch": 32, "m": 2048, "n": 2048, "k": 128}),
        ("attn_dynamic_d64", "sm_80", {"batch": 20, "m": None, "n": None, "k": 64}),
        ("conv_nhwc_3x3", "gfx1201", {"batch": 1, "m": 8192, "n": 640, "k": 5760}),
    ],
)
def test_workloads(shared, name, target, sizes):
    explanation = Explanation.from_file(shared / "workloads" / f"{name}.mlir", target=target)
    (kernel,) = checked(explanation)["kernels"]
    assert kernel["contractions"][0]["sizes"] == sizes
    assert len(kernel["contractions"]) == 1 + name.startswith("attn")
    assert len(explanation.to_html().encode()) < 2_000_000
