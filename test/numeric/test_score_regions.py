"""A score region may read its indices, as masks and biases in the style of FlexAttention do."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytest
from devices import DEVICE, obtain, on_targets
from support.arrays import assert_close
from support.attention import Attention

SIZES = Attention(queries=200, keys=200, head_size=32, batch=2, heads=3)
TABLE = np.sin(np.arange(64, dtype=np.float32))


@dataclass(frozen=True)
class Region:
    """`body` computes %x from %score and the indices %b, %h, %m and %s. `meaning` does so in NumPy."""

    name: str
    body: str
    meaning: Callable
    sizes: Attention = SIZES
    skips: bool = False

    def __str__(self):
        return self.name

    def mlir(self):
        indices = (f"%{axis} = iree_linalg_ext.index {'bhmnks'.index(axis)} : index" for axis in "bhms")
        table = f'%table = arith.constant dense<"0x{TABLE.tobytes().hex()}"> : tensor<64xf32>'
        return self.sizes.mlir(before=table, region="\n".join([*indices, self.body]))

    def modify(self, scores):
        b, h, _, m, s = np.indices(scores.shape, sparse=True)
        return self.meaning(scores, b, h, m, s)


CAUSAL = Region(
    "causal",
    """%past = arith.cmpi sle, %s, %m : index
    %hidden = arith.constant 0xFF800000 : f32
    %x = arith.select %past, %score, %hidden : f32""",
    lambda score, b, h, m, s: np.where(s <= m, score, -np.inf),
    replace(SIZES, queries=320, keys=320),
    skips=True,
)
ALIBI = Region(
    "bias_by_head",
    """%distance = arith.subi %s, %m : index
    %scaled = arith.muli %distance, %h : index
    %integer = arith.index_cast %scaled : index to i32
    %number = arith.sitofp %integer : i32 to f32
    %slope = arith.constant 0.0078125 : f32
    %bias = arith.mulf %number, %slope : f32
    %x = arith.addf %score, %bias : f32""",
    lambda score, b, h, m, s: score + (s - m) * h / 128,
)
LOOKED_UP = Region(
    "factor_from_a_table",
    """%size = arith.constant 64 : index
    %sum = arith.addi %m, %s : index
    %shifted = arith.addi %sum, %b : index
    %place = arith.remui %shifted, %size : index
    %factor = tensor.extract %table[%place] : tensor<64xf32>
    %x = arith.mulf %score, %factor : f32""",
    lambda score, b, h, m, s: score * TABLE[(m + s + b) % 64],
)
REGIONS = [
    CAUSAL,
    ALIBI,
    LOOKED_UP,
    replace(CAUSAL, name="causal_dynamic", sizes=replace(CAUSAL.sizes, batch=1, dynamic="ms")),
    replace(ALIBI, name="bias_on_a_split_cache", sizes=replace(SIZES, queries=1, keys=1100, batch=1)),
]


@pytest.mark.filterwarnings("error::layout_passes.diagnostics.CompileWarning")
@pytest.mark.parametrize(("region", "target"), on_targets(REGIONS))
@pytest.mark.search
def test_score_region(region, target):
    sizes, inputs = region.sizes, region.sizes.inputs()
    runnable = obtain(region.mlir(), target)
    (result,) = runnable.run(inputs, DEVICE)
    assert_close(result, sizes.reference(inputs, region.modify))
    if DEVICE == "sim" and region.skips:
        (counts,) = runnable.count(inputs)
        assert 0 < counts.mma_flops < 0.9 * 4 * math.prod(sizes.loops.shape("bhmsk"))
