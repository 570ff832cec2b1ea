"""The figures of the hot loop, in each form of a report."""

import re

from explain_support import attention, checked
from support.attention import Attention

from layout_passes.pipelines import Explanation


def test_the_figures_lead_the_text_and_the_page_and_are_marked():
    (kernel,) = checked(attention())["kernels"]
    counts, estimates = kernel["hot_loop"]["counts"], kernel["hot_loop"]["estimates"]
    # A step has 32 MFMAs of 16 cycles.
    assert counts["matrix_cycles"] == 16 * kernel["measured"]["loop"]["matrix"] == 512
    rows = [
        ("vector cycles", f"{counts['vector_cycles']:,.0f} per 1,024 matrix cycles", "count"),
        ("LDS instructions", f"{counts['lds_instructions']:.0f} per 1,024 matrix cycles", "count"),
        ("hidden", f"{counts['hidden']:.0%} of the vector cycles", "count"),
        ("longest bare stretch", f"{counts['longest_bare_stretch']} vector cycles", "count"),
        ("ping-pong", "no", "count"),
        ("LDS stalls", f"{estimates['lds_stalls']:.0f} per 1,024 matrix cycles", "estimate"),
        ("matrix-core use", f"{estimates['matrix_use']:.0%}", "estimate"),
    ]
    text, page = " ".join(attention().to_text(width=200).split()), attention().to_html()
    assert "The hot loop " + " ".join(" ".join(row) for row in rows) in text
    for name, value, kind in rows:
        assert f">{name}</abbr></th><td>{value}</td><td>{kind}</td>" in page
        assert f"{name} ({kind}) {value}" in text.partition("Beside IREE")[2]
        assert name in text.partition("Terms of the hot loop")[2]
    for form in (text, page):
        assert form.index("The hot loop") < form.index("Nothing here was timed") < form.index("Measured, in")


def test_what_is_left_out_is_explained():
    explanation = Explanation.from_string(Attention(queries=4, group=4, keys=65536).mlir(), target="gfx1201")
    parts, merge = (kernel["hot_loop"] for kernel in checked(explanation)["kernels"])
    assert (parts["counts"]["hidden"], parts["estimates"]["matrix_use"]) == (None, None)
    assert merge == {"counts": None, "estimates": None, "left_out": "The kernel has no matrix instruction."}
    text = explanation.to_text(width=400)
    assert parts["left_out"] in text and not re.search(r"(hidden|matrix-core use) +\d", text)


def test_a_plain_kernel_says_why_it_has_no_figures():
    explanation = Explanation.from_string(Attention().mlir(), target="gfx90a", kernel="tile")
    for form in (explanation.to_text(), explanation.to_html()):
        assert "There are no figures for a hot loop. The kernel has no matrix instruction." in form
        assert "longest bare stretch" not in form
