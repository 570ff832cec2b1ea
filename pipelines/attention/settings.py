"""The arguments of a call that are no arrays, checked."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any, NamedTuple

from layout_passes.pipelines.attention.variant import LONGEST
from layout_passes.pipelines.errors import AttentionError

__all__ = ["LARGEST_SCALE", "NO_WINDOW", "Longest", "Settings", "is_array", "longest_of", "settings_of"]

NO_WINDOW = (-1, -1)
LARGEST_SCALE = 1e38
_SOFTCAPS = (1e-6, 1e30)


class Settings(NamedTuple):
    """`k_scale` and `v_scale` are 1 where they are given as arrays."""

    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    window: tuple[int, int] = NO_WINDOW
    softcap: float = 0.0
    k_scale: float = 1.0
    v_scale: float = 1.0
    dropout: float = 0.0

    @property
    def output_scale(self) -> float:
        """Dropout makes up for the weights that it takes by the same factor that scales the values."""
        return self.v_scale / (1 - self.dropout) if self.dropout < 1 else 0.0


class Longest(NamedTuple):
    """What the caller says of a packed batch's sequences, and into how many parts to split their keys."""

    queries: int
    keys: int
    splits: int | None


def is_array(argument: Any) -> bool:
    return argument is not None and not isinstance(argument, numbers.Real)


def settings_of(
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
    window_size: Any,
    softcap: Any,
    k_scale: Any,
    v_scale: Any,
    dropout_p: Any = 0.0,
) -> Settings:
    """Raises AttentionError."""
    cap = 0.0 if softcap is None else _finite("softcap", softcap)
    if cap and not _SOFTCAPS[0] <= cap <= _SOFTCAPS[1]:
        raise AttentionError(
            f"softcap is {softcap!r}, but must be from {_SOFTCAPS[0]} to {_SOFTCAPS[1]}, or None"
        )
    dropout = _finite("dropout_p", dropout_p)
    if not 0 <= dropout <= 1:
        raise AttentionError(f"dropout_p is {dropout_p!r}, but must be from 0 to 1")
    return Settings(
        bool(is_causal),
        None if scale is None else _finite("scale", scale),
        bool(enable_gqa),
        NO_WINDOW if window_size is None or window_size is NO_WINDOW else _window(window_size),
        cap,
        1.0 if k_scale is None or is_array(k_scale) else _finite("k_scale", k_scale),
        1.0 if v_scale is None or is_array(v_scale) else _finite("v_scale", v_scale),
        dropout,
    )


def longest_of(max_q: Any, max_k: Any, num_splits: Any) -> Longest:
    """Raises AttentionError. As in FlashAttention, no splits at all leaves the choice open."""
    splits = None if num_splits is None else _count("num_splits", num_splits)
    return Longest(_count("max_q", max_q), _count("max_k", max_k), splits or None)


def _count(name: str, number: Any) -> Any:
    if type(number).__name__ == "SymInt":  # Torch is tracing. The real call checks its value.
        return number
    if not isinstance(number, numbers.Integral) or number < 0:
        given = f"a {type(number).__name__}" if hasattr(number, "shape") else repr(number)
        raise AttentionError(f"{name} is {given}, but must be an int that is not negative")
    return min(int(number), LONGEST)


def _window(sizes: Any) -> tuple[int, int]:
    try:
        left, right = (max(-1, min(operator.index(size), LONGEST)) for size in sizes)
    except (TypeError, ValueError):
        raise AttentionError(
            f"window_size is {sizes!r}, but must be two ints, (left, right), with -1 for no limit"
        ) from None
    return left, right


def _finite(name: str, number: Any) -> float:
    try:
        if math.fabs(number) < LARGEST_SCALE:
            return float(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise AttentionError(f"{name} is {number!r}, but must be a finite number in float32's range, or None")
