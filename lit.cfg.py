"""Runs the tests in test/lit/: `lit test/lit` with the project installed, or `make test`."""

import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit provides it.
root = Path(__file__).resolve().parent

config.name = "layout-passes"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs", "benchmarks", "build", "samples", ".venv"]
config.test_source_root = str(root)
config.test_exec_root = str(root / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
config.environment["PYTHONPATH"] = str(root)  # This checkout, even if another one is installed.
config.substitutions.append((r"\bFileCheck\b", "filecheck"))

# One kernel with fixed plans, so that the tests of later passes do not depend on the cost model.
inputs = root / "test" / "lit" / "Inputs"
config.substitutions += [
    ("%causal", f"layout-compile --quiet --compile-to=executable-sources '{inputs / 'causal.mlir'}'"),
    ("%planned", f"layout-opt --mlir-print-local-scope '--plan-kernels=plan=\"{inputs / 'plans.json'}\"'"),
    ("%staggered", f"layout-opt '--plan-kernels=plan=\"{inputs / 'staggered.json'}\"'"),
    ("%promoted", "--anchor-layouts --anchor-global-reads --promote-to-shared"),
]
