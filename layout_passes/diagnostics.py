"""Located messages, and the exception that carries them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["CompileWarning", "Diagnostic", "LayoutError", "Miscompile", "Mistake", "Severity", "within"]

Severity = Literal["error", "warning", "note", "remark"]


@dataclass(frozen=True)
class Diagnostic:
    """A message about a place in the user's file. `file` is None, or `line` 0, where that is unknown."""

    severity: Severity
    file: str | None
    line: int
    column: int
    message: str
    notes: tuple[Diagnostic, ...] = ()

    @classmethod
    def at(
        cls,
        location: ir.Location,
        message: str,
        notes: Iterable[Diagnostic] = (),
        severity: Severity = "error",
    ) -> Diagnostic:
        """A diagnostic at the first file position inside `location`, however that is wrapped."""
        return cls(severity, *_file_position(location), message, tuple(notes))

    @classmethod
    def note(cls, location: ir.Location, message: str) -> Diagnostic:
        return cls.at(location, message, severity="note")

    @classmethod
    def in_file(cls, file: str, message: str) -> Diagnostic:
        """An error about a file as a whole."""
        return cls("error", file, 0, 0, message)

    @classmethod
    def from_mlir(cls, diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> Diagnostic:
        """Copies one of MLIR's diagnostics, so that it outlives its handler and context."""
        severities: dict[str, Severity] = {"WARNING": "warning", "NOTE": "note", "REMARK": "remark"}
        return cls.at(
            diagnostic.location,
            str(diagnostic.message),
            map(cls.from_mlir, diagnostic.notes),
            severities.get(diagnostic.severity.name, "error"),
        )

    def __str__(self) -> str:
        place = ""
        if self.file is not None:
            place = f"{self.file}:{self.line}:{self.column}: " if self.line else f"{self.file}: "
        return "\n".join([f"{place}{self.severity}: {self.message}", *map(str, self.notes)])


class LayoutError(Exception):
    """The input was refused. `diagnostics` has every mistake found, each once."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(dict.fromkeys(diagnostics))
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def _file_position(location: ir.Location) -> tuple[str | None, int, int]:
    from iree.compiler import ir

    pending = [location]
    while pending:
        current = pending.pop()
        if isinstance(current, ir.FileLineColLoc):
            return current.filename, current.start_line, current.start_col
        if isinstance(current, ir.CallSiteLoc):
            pending += [current.caller, current.callee]
        elif isinstance(current, ir.FusedLoc):
            pending += reversed(current.locations)
        elif isinstance(current, ir.NameLoc):
            pending.append(current.child_loc)
    return None, 0, 0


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


class CompileWarning(UserWarning):
    """A warning or remark from a compile that succeeded."""
