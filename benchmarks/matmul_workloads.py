"""The matmuls and convolutions that are timed on NVIDIA and counted on AMD."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

# The programs come from the tests' writer. Without the checkout, test/layout_passes could hide the package.
sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("test", ""))

from support.contractions import Convolution, Linear, Quantised

__all__ = ["HEADLINE", "SUITES", "Convolution", "Linear", "Quantised", "name_of"]

HEADLINE = [
    Linear(8192, 8192, 8192),
    Linear(4096, 6144, 4096),
    Linear(4096, 4096, 14336),
    Linear(8192, 5120, 640),
    Linear(1500, 5120, 1280),
    Linear(2056, 384, 1536),
    Linear(4096, 1536, 384, bias=True, gelu=True),
    Linear(1024, 50257, 768),
    Linear(777, 4096, 4096, dynamic="m"),
    *(Linear(rows, 14336, 4096) for rows in (1, 8, 64)),
]

SUITES: dict[str, list[Any]] = {
    "f16": HEADLINE,
    "bf16": [replace(each, element="bf16") for each in HEADLINE],
    # The cost model was fitted to none of these.
    "unseen": [
        Linear(512, 11008, 4096),
        Linear(2048, 1280, 5120),
        Linear(12608, 768, 3072, bias=True),
        Linear(3000, 3000, 3000),
        Linear(1154, 1024, 1024),
        Linear(256, 256, 32768),
        Linear(128, 1024, 8192),
        Linear(32, 6144, 4096),
        Linear(16, 4096, 4096),
        Linear(4, 1024, 8192),
    ],
    # What is known to be slow: rows that are not aligned, and a dynamic size that turns out small.
    "awkward": [
        Linear(2000, 1000, 1001),
        Linear(300, 2048, 2048, dynamic="m"),
        Linear(4, 4096, 4096, dynamic="m"),
    ],
    "quantised": [
        Quantised(8, 14336, 4096),
        Quantised(8, 14336, 4096, zeros="f16"),
        Quantised(8, 14336, 4096, element="bf16"),
        Quantised(8, 14336, 4096, stored="i8", signed=True),
        Quantised(1, 4096, 14336),
        Quantised(64, 14336, 4096),
        Quantised(2048, 4096, 4096),
    ],
    "convolutions": [
        Convolution(64, 3, 320, 320, 2),
        Convolution(56, 3, 64, 64, 32),
        Convolution(14, 3, 256, 256, 32),
        Convolution(7, 3, 512, 512, 32),
        Convolution(28, 1, 512, 128, 32),
    ],
}


def name_of(problem: Any) -> str:
    if isinstance(problem, Convolution):
        image = f"{problem.batch}x{problem.size}x{problem.size}"
        return f"{image}, {problem.channels} to {problem.filters}, {problem.window}x{problem.window}"
    if isinstance(problem, Quantised):
        traits = [f"{problem.stored} with {problem.element}", *["zero points"] * bool(problem.zeros)]
    else:
        traits = [name for name in ("dynamic", "bias", "gelu") if getattr(problem, name)]
    return ", ".join([f"{problem.m}x{problem.n}x{problem.k}", *traits])
