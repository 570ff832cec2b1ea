"""What scheduling is for: the counts and estimates of the hot loops that the planner's own choices give."""

import functools
import itertools
from dataclasses import replace

import pytest
from support.attention import Attention

from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.source import make_source
from layout_passes.simulator.assembly import read_kernels
from layout_passes.simulator.hot_loop.figures import Latencies, figures_of

FLUX = Attention(4608, 4608, 128, heads=24)
SDXL = Attention(4096, 4096, 64, heads=20)


@functools.cache
def compiled(problem, target, *disabled_passes):
    options = CompileOptions(target=target, disabled_passes=disabled_passes)
    files = compile_source(make_source(problem.mlir()), options, keep_intermediates=True).intermediates
    (kernel,) = read_kernels(files)
    assert kernel.resources.vector_spills == 0
    return kernel


def head_128():
    """The first and last of each target are in the quick tests."""
    for target in ("gfx942", "gfx950"):
        forms = list(itertools.product(("f16", "bf16"), (None, "causal"), ("", "ms")))
        for element, mask, dynamic in forms:
            marks = () if (element, mask, dynamic) in (forms[0], forms[-1]) else pytest.mark.search
            problem = replace(FLUX, element=element, mask=mask, dynamic=dynamic)
            yield pytest.param(problem, target, marks=marks, id=f"{element}-{mask}-{dynamic}-{target}")


@pytest.mark.parametrize(("problem", "target"), list(head_128()))
def test_head_size_128_on_cdna(problem, target):
    kernel = compiled(problem, target)
    found = figures_of(kernel)
    assert found.counts.hidden >= 0.75 and found.counts.longest_bare_stretch <= 140
    assert found.counts.vector_cycles <= (600 if target == "gfx942" else 700)
    assert found.estimates.lds_stalls <= 3 and found.estimates.matrix_use >= 0.85
    for slow in (Latencies(lds=128), Latencies(global_memory=1200)):
        assert figures_of(kernel, slow).estimates.matrix_use >= 0.78
    # A buffer resource in vector registers takes a loop around each load, which these figures would miss.
    assert "v_cmp_eq_u64_e32 vcc, s[" not in kernel.code


@pytest.mark.search
@pytest.mark.parametrize(("target", "use"), [("gfx942", 0.73), ("gfx950", 0.65)])
def test_head_size_64_on_cdna(target, use):
    found = figures_of(compiled(SDXL, target))
    assert found.counts.vector_cycles <= 1250 and found.estimates.matrix_use >= use


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_rdna_reads_ahead(target):
    assert figures_of(compiled(FLUX, target)).estimates.lds_stalls <= 8


@pytest.mark.search
def test_each_pass_can_be_switched_off_and_is_missed():
    problem = replace(FLUX, element="bf16")
    assert "s_setprio" in compiled(problem, "gfx950").code
    assert "s_setprio" not in compiled(problem, "gfx950", "wave-priorities").code
    ours, in_step, unordered = (
        figures_of(compiled(problem, "gfx950", *off)).counts for off in ([], ["ping-pong"], ["interleave"])
    )
    assert ours.ping_pong and not in_step.ping_pong
    assert unordered.hidden < 0.75 <= ours.hidden
    assert figures_of(compiled(problem, "gfx942", "cheap-rounding")).counts.vector_cycles > 600
