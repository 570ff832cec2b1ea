"""A guard's message, with its cause kept apart from its remedy."""

from __future__ import annotations

__all__ = ["Miscompile", "Mistake", "within"]


class Mistake(str):
    """The text "cause; remedy". The remedy edits a config, so it is left out where the user wrote none."""

    cause: str
    remedy: str

    def __new__(cls, cause: str, remedy: str) -> Mistake:
        mistake = super().__new__(cls, f"{cause}; {remedy}")
        mistake.cause, mistake.remedy = cause, remedy
        return mistake

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Callers in other processes get plain text."""
        return str, (str(self),)


class Miscompile(Mistake):
    """A mistake that IREE makes in configs of its own too, and then compiles to wrong numbers."""


def within(part: str, problem: str) -> str:
    """The same problem, said of one part of a config."""
    if isinstance(problem, Mistake):
        return type(problem)(f"in {part}: {problem.cause}", problem.remedy)
    return f"in {part}: {problem}"
