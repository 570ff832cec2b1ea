"""How far a result is from its reference, and where."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from layout_passes.simulator.errors import RunError
from layout_passes.simulator.llvm.types import Array

# By bits of mantissa. docs/running.md justifies each.
_TOLERANCES = {52: 1e-12, 23: 2e-5, 10: 2e-3, 7: 1.6e-2, 3: 6.25e-2, 2: 1.25e-1}

_OUTLIER_FACTOR = 16
"""One element may be this many times further off than the tolerance allows the whole result."""


@dataclass(frozen=True)
class Comparison:
    """One result against its reference. Integers and booleans must be equal."""

    error: float
    """The relative L2 error; infinite where a NaN or infinity is not the reference's."""
    tolerance: float
    outliers: int
    """Elements that are wrong by themselves, however small their share of the error."""
    worst_index: tuple[int, ...]
    worst_value: float
    worst_expected: float
    outlier_ranges: tuple[tuple[int, int], ...]
    """For each axis, the first and last index that has an outlier."""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance and not self.outliers

    def __str__(self) -> str:
        summary = f"relative L2 error {self.error:.2e} (tolerance {self.tolerance:.2g})"
        if self.ok:
            return summary
        if self.outliers:
            ranges = ", ".join(f"{first}:{last + 1}" for first, last in self.outlier_ranges)
            summary += f"; {self.outliers:,} wrong element{'s' * (self.outliers != 1)}, within [{ranges}]"
        return (
            f"{summary}; the worst is at {list(self.worst_index)}: {self.worst_value:.6g} "
            f"where the reference has {self.worst_expected:.6g}"
        )


def default_tolerance(dtypes: Iterable[np.dtype[Any]]) -> float:
    """The bound for the narrowest float among a program's inputs and result."""
    floats = (dtype for dtype in dtypes if dtype.kind not in "biu")
    return max((_TOLERANCES.get(ml_dtypes.finfo(dtype).nmant, 0.0) for dtype in floats), default=0.0)


def compare(result: Array, reference: Array, tolerance: float) -> Comparison:
    if result.shape != reference.shape:
        raise RunError(f"the result has the shape {result.shape}, but the reference has {reference.shape}")
    if not result.size:
        return Comparison(0.0, tolerance, 0, (), 0.0, 0.0, ())
    wide = np.complex128 if result.dtype.kind == "c" else np.float64
    got, expected = result.astype(wide), reference.astype(wide)
    with np.errstate(all="ignore"):
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        distance = np.where(same, 0, np.nan_to_num(np.abs(got - expected), nan=np.inf, posinf=np.inf))
        size = np.where(np.isfinite(expected), np.abs(expected), 0)
        norm, error = float(np.linalg.norm(size)), float(np.linalg.norm(distance))
    if result.dtype.kind in "biu":
        tolerance, is_outlier = 0.0, np.asarray(result != reference)
    else:
        is_outlier = distance > _OUTLIER_FACTOR * tolerance * (size + norm / np.sqrt(size.size))
    worst = np.unravel_index(np.argmax(distance), distance.shape)
    places = np.nonzero(is_outlier) if result.ndim and is_outlier.any() else ()
    return Comparison(
        error=error / norm if norm else np.inf if error else 0.0,
        tolerance=tolerance,
        outliers=int(np.count_nonzero(is_outlier)),
        worst_index=tuple(map(int, worst)),
        worst_value=float(got[worst].real),
        worst_expected=float(expected[worst].real),
        outlier_ranges=tuple((int(axis.min()), int(axis.max())) for axis in places),
    )
