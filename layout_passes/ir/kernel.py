"""What the passes need to know about the function around an op."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.dialect.hardware import Hardware, Limits
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.launch import PLANNED, Launch
from layout_passes.dialect.target import target_of

__all__ = ["KernelContext"]


@dataclass(frozen=True)
class KernelContext:
    """A function's launch and target, where it has them, and whether our planner generated it."""

    launch: Launch | None
    target: Limits | None
    planned: bool

    @classmethod
    def of(cls, function: ir.Operation) -> KernelContext:
        try:
            launch = Launch.of(function)
        except ValueError as problem:
            message = f"translation_info is malformed: {problem}"
            raise LayoutError([Diagnostic.at(function.location, message)]) from None
        return cls(launch, target_of(function), PLANNED in function.attributes)

    @property
    def hardware(self) -> Hardware | None:
        """The record of its GPU, if the planner knows it."""
        return self.target if isinstance(self.target, Hardware) else None

    @property
    def intrinsics(self) -> tuple[Intrinsic, ...]:
        """What it may use. We emit a planned kernel's instructions, and know some that IREE does not list."""
        listed = self.target.iree_intrinsics if self.target else ()
        ours = (
            self.hardware.intrinsics + self.hardware.scaled_intrinsics
            if self.planned and self.hardware
            else ()
        )
        return tuple(dict.fromkeys((*listed, *ours)))

    @property
    def has_other_pipeline(self) -> bool:
        """Whether it is compiled by a pipeline that has no use for layouts."""
        return self.launch is not None and not self.launch.is_vector_distribute
