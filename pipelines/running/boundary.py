"""Refuses a program whose inputs or results IREE would read as another type than they have.

IREE's demotions change the types inside a function. Where a `hal.tensor.import` or `export` already fixes the
type outside, as it does for every torch and ONNX model, nothing converts between the two.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from layout_passes.pipelines.source import Source
from layout_passes.simulator.errors import UnsupportedError

_REINTERPRETED = re.compile(
    r"hal\.tensor\.(?:import|export) [^\n]*?tensor<(?:[\d?]+x)*(\w+)> as tensor<(?:[\d?]+x)*(\w+)>"
)
_CHANGES = {
    ("f64", "f32"): "demote",
    ("f32", "f16"): "demote",
    ("i64", "i32"): "demote",
    ("f16", "f32"): "promote",
    ("bf16", "f32"): "promote",
}


def may_change_types(source: Source, input_flags: Sequence[str]) -> bool:
    """Only f64 is demoted by default."""
    return b"f64" in source.data or any("mote-" in flag for flag in input_flags)


def check_boundary(module: str) -> None:
    """Takes the text of a module after IREE's input conversion."""
    for outside, inside in _REINTERPRETED.findall(module):
        outside = outside.lstrip("su")
        if change := _CHANGES.get((outside, inside)):
            raise UnsupportedError(
                f"the program takes or gives a tensor of {outside}, and IREE {change}s it to {inside} "
                "without converting its bytes, which gives wrong numbers; compile with "
                f"--iree-input-{change}-{outside}-to-{inside}=false, or export the model in {inside}"
            )
