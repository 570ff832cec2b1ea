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
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
