"""What the model tests share. It imports no extra, so that `make test` can collect them without any."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.running.runnable import compile_runnable
from layout_passes.pipelines.source import read_source

sys.path.append(str(Path(__file__).resolve().parents[2] / "samples" / "models"))

AMD_TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")


def compiled(path, target="gfx942", **fields):
    """The Runnable and the CompileResult."""
    return compile_runnable(read_source(path), replace(CompileOptions(target=target), **fields))


def attention_kernels(result):
    return [kernel for kernel in result.kernels if kernel.planning and kernel.planning.problem.is_chain]


def matrix_instructions(result, kernel):
    """How many MFMA or WMMA instructions the kernel's assembly has."""
    texts = [data.decode() for name, data in result.intermediates.items() if name.endswith(".rocmasm")]
    labels = (f"\n{kernel.name}:", f'\n"{kernel.name}":')
    (body,) = [text.split(label)[1] for text in texts for label in labels if label in text]
    body = body.partition(".Lfunc_end")[0]
    return body.count("v_mfma") + body.count("v_wmma")


def relative_error(got, expected):
    got, expected = (np.asarray(each, np.float64) for each in (got, expected))
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
