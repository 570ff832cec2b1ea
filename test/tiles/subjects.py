"""Small kernels to disturb, and how to tell whether a disturbed one is refused or still right."""

import functools
import hashlib
import json
import tempfile
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from iree.compiler import ir
from iree.compiler.passmanager import PassManager
from support.arrays import assert_close
from support.attention import Attention
from support.contractions import Matmul
from support.paged import PagedAttention

from layout_passes.ir.builder import load_dialects
from layout_passes.pipelines import CompileWarning, LayoutError, PlanKernels, Runnable, compile_string
from layout_passes.registry import PASSES

KINDS = {kind.name: kind for kind in PASSES}
BEFORE_PROMOTION = ["plan-kernels", "anchor-layouts", "anchor-global-reads"]
ON_TILES = [
    *BEFORE_PROMOTION,
    *("skip-masked-tiles", "mask-edges-only", "lean-softmax", "lazy-rescale", "cheap-rounding"),
    *("promote-to-shared", "wide-loads", "shared-layouts", "overlap", "ping-pong", "place-barriers"),
    "expand-softmax",
]
USUAL = [*ON_TILES, "distribute-tiles", "hardware-exp2", "interleave", "wave-priorities"]


@dataclass(frozen=True, eq=False)
class Subject:
    """`plan` overrides fields of the planner's choice, so that a subject keeps what it is here to show."""

    problem: object
    target: str
    plan: dict
    options: dict = field(default_factory=dict)
    verdicts: dict = field(default_factory=dict)  # By the hash of the per-thread code.

    @functools.cached_property
    def sources(self):
        """The program as IREE hands it to the planner."""
        flags = ["--compile-to=executable-sources", "--mlir-print-debuginfo"]
        return compile_string(self.problem.mlir(), target=self.target, iree_flags=flags).decode()

    @functools.cached_property
    def folder(self):
        return tempfile.TemporaryDirectory()

    @functools.cached_property
    def plan_file(self):
        path, flags = Path(self.folder.name, "plan.json"), ["--compile-to=executable-configurations"]
        compile_string(
            self.problem.mlir(), target=self.target, emit_plan=path, iree_flags=flags, **self.options
        )
        document = json.loads(path.read_text())
        (entry,) = document["kernels"]
        entry["plan"] |= self.plan | {"tiles": entry["plan"]["tiles"] | self.plan.get("tiles", {})}
        path.write_text(json.dumps(document))
        return str(path)

    def parsed(self, text=None):
        """It needs a current context."""
        ir.Context.current.allow_unregistered_dialects = True
        load_dialects(ir.Context.current)
        return ir.Module.parse(text or self.sources)

    def run_passes(self, module, names):
        for name in names:
            if name not in KINDS:
                PassManager.parse(f"builtin.module({name})").run(module.operation)
                continue
            with warnings.catch_warnings(action="ignore", category=CompileWarning):
                (PlanKernels(plan=self.plan_file) if name == "plan-kernels" else KINDS[name]()).apply(module)
            module.operation.verify()

    def outcome(self, module, names):
        """The error that refuses the kernel, or else its program. Any other exception is a failure."""
        try:
            self.run_passes(module, names)
        except LayoutError as error:
            return error
        return module.operation.get_asm(enable_debug_info=True)

    def compiled(self, text):
        return Runnable.from_string(
            text, target=self.target, iree_flags=["--compile-from=executable-sources"]
        )

    def verdict(self, outcome):
        """`refused` or `right`. It raises AssertionError, or the simulator's fault, for anything else."""
        if isinstance(outcome, LayoutError):
            errors = outcome.diagnostics
            assert errors and all(each.line and "; " in each.message for each in errors), (
                f"unclear: {outcome}"
            )
            return "refused"
        key = self.fingerprint(outcome)
        if key not in self.verdicts:
            try:
                runnable = self.compiled(outcome)
            except LayoutError as error:
                assert "IREE" not in str(error), error  # Our guards must get there first.
                return self.verdict(error)
            inputs = self.problem.inputs()
            assert_close(runnable.run(inputs)[0], self.problem.reference(inputs))
            self.verdicts[key] = "right"
        return self.verdicts[key]

    def fingerprint(self, text):
        """Most harmless changes leave the same code, which need not be run again."""
        module = self.parsed(text)
        self.run_passes(module, ["canonicalize", "cse"])
        return hashlib.sha256(str(module).encode()).hexdigest()


def _attention(stream, rows=64, subgroups=2, **fields):
    in_sequence = {"pipelined": False, "ping_pong": False}
    return {"tiles": {"rows": rows, "stream": stream}, "row_subgroups": subgroups, **in_sequence, **fields}


def _with_roles(**fields):
    return _attention(32, rows=128, subgroups=8, buffers=2, subgroups_per_simd=3, **fields)


# Scores with a spread of 4 move the maximum often enough to show a wrong rescale.
_CAUSAL = Attention(70, 150, 64, heads=1, mask="causal", causal_offset=60, spread=4.0)
_DYNAMIC = Attention(40, 110, 64, heads=1, dynamic="ms", spread=4.0)
_NARROW = Attention(50, 100, 40, heads=1, mask="causal", causal_offset=50, spread=4.0)
_BF16 = replace(_CAUSAL, queries=40, keys=230, causal_offset=180, element="bf16", dynamic="s")
_BIASED = Attention(150, 136, 32, heads=1, mask="additive", dynamic="m", spread=4.0)
_UNALIGNED = Attention(140, 100, 20, heads=1, mask="boolean", mask_axes="bs", spread=4.0)
_PAGED = PagedAttention(queries=70, lengths=(75, 20), page=8, heads=1, head_size=32)
_WGMMA = {"intrinsic": "NV_WGMMA_F32_64xNx16_F16"}
_PIPELINED = {"pipelined": True, "residence": "direct"}
_MATMUL = {"tiles": {"rows": 32, "stream": 64, "columns": 32}, "row_subgroups": 2, "column_subgroups": 1}

SUBJECTS = {
    "direct-to-lds": Subject(_CAUSAL, "gfx950", _attention(32, buffers=2, residence="direct")),
    "one-async-buffer": Subject(_DYNAMIC, "gfx950", _attention(32, buffers=1, residence="shared")),
    "transposed-in-registers": Subject(
        _NARROW, "gfx942", _attention(32, buffers=1, residence="staged", stage_results=True)
    ),
    "scores-ahead": Subject(_BF16, "gfx942", _attention(32, buffers=2, **_PIPELINED)),
    "staggered": Subject(_BF16, "gfx950", _attention(32, buffers=4, ping_pong=True, **_PIPELINED)),
    "half-waves": Subject(_CAUSAL, "gfx1100", _attention(32, rows=32, buffers=2, residence="direct")),
    "matmul": Subject(
        Matmul(m=40, n=40, k=200),
        "gfx1201",
        _MATMUL | {"buffers": 2, "stage_results": True},
        {"kernel": "mma"},
    ),
    "plain": Subject(Attention(9, 40, 16, heads=1, element="f32"), "gfx1201", {}, {"kernel": "tile"}),
    "cp.async": Subject(_CAUSAL, "sm_80", _attention(32, buffers=2, residence="staged", stage_results=True)),
    "copies-in-flight": Subject(_BF16, "sm_80", _attention(32, buffers=3, **_PIPELINED)),
    "spare-lanes": Subject(
        _NARROW, "sm_80", _attention(32, buffers=1, residence="shared", stage_results=False)
    ),
    "wgmma": Subject(_BIASED, "sm_90a,units=1", _with_roles(pipelined=True, ping_pong=True), _WGMMA),
    "lanes-produce": Subject(
        _UNALIGNED, "sm_90a,units=1", _with_roles(residence="staged", ping_pong=True), _WGMMA
    ),
    "with-pages": Subject(_PAGED, "gfx942", _attention(32, buffers=1, residence="direct")),
    "with-pages-by-tma": Subject(_PAGED, "sm_90a,units=1", _with_roles(), _WGMMA),
}
