"""The figures of real compiles, against a script that was written apart from the library."""

import re
import subprocess
import sys

import pytest
from support.attention import Attention
from support.contractions import Matmul
from support.targets import MAIN_TARGETS

from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.source import make_source
from layout_passes.simulator.hot_loop.figures import Latencies, loop_figures

pytestmark = pytest.mark.shared

FLUX = Attention(4608, 4608, 128, heads=24)
CAUSAL = Attention(2048, 2048, 128, heads=32, element="bf16", mask="causal", dynamic="ms")
POINTS = 5


def assembly_of(problem, target, **options):
    options = CompileOptions(target=target, **options)
    files = compile_source(make_source(problem.mlir()), options, keep_intermediates=True).intermediates
    (assembly,) = (data for name, data in files.items() if name.endswith(".rocmasm"))
    return assembly.decode()


@pytest.fixture
def check(shared, tmp_path):
    def agreed_figures(assembly, latencies=None):
        latencies = latencies or Latencies()
        (file := tmp_path / "kernel.rocmasm").write_text(assembly)
        flags = [f"--lds-latency={latencies.lds}", f"--global-latency={latencies.global_memory}", "--table"]
        command = [sys.executable, shared / "amd_loop.py", file, *flags]
        names, values = subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stdout.splitlines()
        theirs = dict(zip(names.split(), values.split()[1:], strict=True))

        found = next(iter(loop_figures({file.name: assembly.encode()}, latencies).values()))
        counts, estimates = found.counts, found.estimates
        ours = {
            "cycles": counts.matrix_cycles,
            "veccyc": round(counts.vector_cycles),
            "lds": round(counts.lds_instructions),
            "hidden%": round(100 * (counts.hidden or 0)),
            "bare": counts.longest_bare_stretch,
            "pingpong": "yes" if counts.ping_pong else "no",
        }
        assert {name: str(value) for name, value in ours.items()} == {name: theirs[name] for name in ours}
        # The script's stalls include those of the first trip.
        assert estimates.lds_stalls == pytest.approx(int(theirs["ldsstall"]), abs=1)
        if estimates.matrix_use is not None:
            assert 100 * estimates.matrix_use == pytest.approx(int(theirs["est%"]), abs=POINTS)
        return found

    return agreed_figures


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    ("problem", "options"),
    [(FLUX, {}), (CAUSAL, {}), (FLUX, {"configs": "iree"}), (Matmul(4096, 4096, 4096), {"kernel": "mma"})],
    ids=["flux", "causal", "IREE's flux", "matmul"],
)
def test_a_compile(check, problem, options, target):
    found = check(assembly_of(problem, target, **options))
    has_use = isinstance(problem, Attention) and target in ("gfx942", "gfx950")
    assert (found.estimates.matrix_use is not None) == has_use


def test_other_latencies(check):
    assembly = assembly_of(FLUX, "gfx950")
    slow, usual = check(assembly, Latencies(256, 2000)), check(assembly)
    assert slow.estimates.matrix_use < usual.estimates.matrix_use


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_irees_loop_with_eight_waves_and_a_barrier_for_half_of_them(check, target):
    assembly = assembly_of(FLUX, target, configs="iree")
    extra = r"\g<0>\ts_cbranch_scc1 .LBB0_999\n\ts_barrier\n.LBB0_999:\n"
    assembly = re.sub(r"^\.LBB0_0:\n", extra, assembly, flags=re.MULTILINE)
    assert check(re.sub(r"(max_flat_workgroup_size:) +\d+", r"\1 512", assembly)).counts.ping_pong
