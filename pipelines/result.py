"""What a compile returns. Plain data: it crosses from the worker process and needs no compiler to read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from layout_passes.diagnostics import Diagnostic

if TYPE_CHECKING:
    from layout_passes.dialect.hardware import Hardware
    from layout_passes.planning.planner import Decision
    from layout_passes.planning.problem import Problem

ConfigOrigin = Literal["iree", "user", "planner"]


@dataclass(frozen=True)
class Planning:
    """How the planner saw a kernel, and what it decided."""

    hardware: Hardware
    problem: Problem
    decision: Decision
    why: str
    """Why the kernel was not left to IREE."""
    is_given: bool
    """Whether the plan came from a plan file."""
    has_scratch: bool = False
    """Whether the plan added a last binding, for tensor maps."""


@dataclass(frozen=True)
class KernelRecord:
    """One kernel, as it was configured."""

    name: str
    executable: str
    pipeline: str | None
    """IREE's lowering pipeline, such as "VectorDistribute" or "TileAndFuse"."""
    config_origin: ConfigOrigin
    workgroup_size: tuple[int, ...]
    subgroup_size: int | None
    anchors: int = 0
    """How many `to_layout` ops our passes placed."""
    planning: Planning | None = None
    why_irees: str | None = None
    """What is worse about the planner's best, for a matmul that it left to IREE."""


@dataclass(frozen=True)
class CompileResult:
    output: bytes = field(repr=False)
    """The vmfb, or what `--compile-to`, `--compile-mode` or `--output-format` asked for instead."""
    kernels: tuple[KernelRecord, ...]
    warnings: tuple[Diagnostic, ...]
    """Warnings and remarks, ours and IREE's."""
    snapshots: Mapping[str, Any] = field(repr=False)
    """After each stage or phase in `observe`, the module's text with locations, or what its reader gave."""
    intermediates: Mapping[str, bytes] = field(repr=False)
    """The back end's files by name (`*.optimized.ll`, `*.rocmasm`, `*.hsaco`, `*.ptx`), if asked for."""

    @property
    def anchored(self) -> tuple[KernelRecord, ...]:
        """The kernels whose layouts we placed."""
        return tuple(kernel for kernel in self.kernels if kernel.anchors)
