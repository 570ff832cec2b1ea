"""What the passes need to know about the function around an op."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.dialect.launch import PLANNED, Launch
from layout_passes.dialect.target import Target

__all__ = ["Kernel"]


@dataclass(frozen=True)
class Kernel:
    """A function's launch and target, where it has them, and whether our planner generated it."""

    launch: Launch | None
    target: Target | None
    planned: bool

    @classmethod
    def of(cls, function: ir.Operation) -> Kernel:
        try:
            launch = Launch.of(function)
        except ValueError as problem:
            message = f"translation_info is malformed: {problem}"
            raise LayoutError([Diagnostic.at(function.location, message)]) from None
        return cls(launch, Target.of(function), PLANNED in function.attributes)

    @property
    def has_other_pipeline(self) -> bool:
        """Whether it is compiled by a pipeline that has no use for layouts."""
        return self.launch is not None and not self.launch.is_vector_distribute
