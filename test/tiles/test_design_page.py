"""The IR that docs/design.md shows is what the passes give."""

import re

from iree.compiler import ir
from subjects import KINDS, USUAL
from support.paths import ROOT

from layout_passes.ir.builder import load_dialects
from layout_passes.pipelines import PlanKernels, compile_file

PAGE = ROOT / "docs" / "design.md"


def pattern_of(line):
    """`...` stands for anything, and values have other names."""
    pieces = (re.sub(r"%\w+", r"%[\\w#]+", re.escape(piece.strip())) for piece in line.split("..."))
    return ".*".join(pieces)


def test_each_level_is_shown_as_it_is(samples):
    excerpts = dict(re.findall(r"<!-- after: (\S+) -->\n```mlir\n(.*?)```", PAGE.read_text(), re.DOTALL))
    flags, plan = ["--compile-to=executable-sources"], str(samples / "small_attention_plan.json")
    with ir.Context() as context:
        load_dialects(context)
        module = ir.Module.parse(
            compile_file(samples / "small_attention.mlir", target="gfx942", iree_flags=flags)
        )
        for name in ("nothing", *USUAL):
            if name != "nothing":
                (PlanKernels(plan=plan) if name == "plan-kernels" else KINDS[name]()).apply(module)
            lines = iter(module.operation.get_asm(use_local_scope=True).splitlines())
            for shown in excerpts.pop(name, "").splitlines():
                assert any(re.search(pattern_of(shown), line) for line in lines), f"after {name}: {shown}"
    assert not excerpts
