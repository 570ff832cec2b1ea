"""What the formulas of IREE's attention ops, and the passes that write such ops, agree on."""

from __future__ import annotations

import math

import numpy as np
from iree.compiler import ir

from layout_passes.formula.expr import (
    Expr,
    Unsupported,
    as_flag,
    constant,
    select,
)

# The running maximum starts here and not at -inf, so that no difference is ever inf - inf.
LOWEST = float(np.finfo(np.float32).min)
LOG2_E = math.log2(math.e)


def masked(scores: Expr, mask: Expr, rounding: str) -> Expr:
    if mask.is_integer:
        return select(as_flag(mask), scores, constant(-math.inf, "f32"))
    if rounding not in ("f32", "f16", "bf16"):
        raise Unsupported(f"it rounds its masked scores to {rounding}")
    return (scores + mask.to("f32")).to(rounding).to("f32")


def max_unit(op: ir.Operation) -> float:
    """IREE keeps the running maximum in units of log2 unless `use_exp2` is false."""
    config = op.attributes.get("decomposition_config", {})
    return 1.0 if "use_exp2" in config and not config["use_exp2"].value else LOG2_E
