"""The time that a run has left, and the lines that show how it is spent."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from layout_passes.pipelines.running.processes import StepResult, in_a_process


class OutOfTime(Exception):
    """The budget ended before a piece of work did. Its argument, if any, is the step that it cut short."""


@dataclass(frozen=True)
class Budget:
    seconds: float
    is_quiet: bool
    start: float = field(default_factory=time.monotonic)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.start

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def half(self) -> Budget:
        """Of what is left, for work that must leave time for more."""
        return replace(self, seconds=self.seconds - self.left / 2)

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    def announce(self, activity: str) -> None:
        """Raises OutOfTime if it is too late to start."""
        self.check()
        if not self.is_quiet:
            print(f"[{self.spent:.0f} s] {activity}", file=sys.stderr, flush=True)

    def run(
        self, activity: str, step: Callable[..., None], arguments: Sequence[Any], time_limit: float
    ) -> StepResult:
        """In a process of its own. A step that the budget cuts short has not failed, and raises OutOfTime."""
        self.announce(activity)
        left = self.left
        result = in_a_process(step, arguments, min(time_limit, left))
        if result.timed_out and left < time_limit:
            raise OutOfTime(activity)
        return result
