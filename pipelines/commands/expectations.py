"""`--verify-diagnostics`: compares diagnostics with the `expected-error {{...}}` comments of a file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from layout_passes.diagnostics import Diagnostic
from layout_passes.pipelines.source import Source

_COMMENT = re.compile(
    r"expected-(?P<severity>error|warning|note|remark)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class _Expectation:
    comment: Diagnostic
    severity: str
    line: int
    is_regex: bool

    def matches(self, found: Diagnostic) -> bool:
        if (found.severity, found.line) != (self.severity, self.line):
            return False
        # In an `-re` comment, only what stands in inner double braces is a regular expression.
        text = self.comment.message
        pieces = re.split(r"\{\{(.*?)\}\}", text) if self.is_regex else [text]
        pattern = "".join(f"(?:{piece})" if at % 2 else re.escape(piece) for at, piece in enumerate(pieces))
        try:
            return re.search(pattern, found.message) is not None
        except re.error:
            return False


def mismatches(source: Source, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that no comment expects, and for each comment that none meets."""
    expected, met, errors = list(_expectations(source)), set(), []
    for found in (part for diagnostic in diagnostics for part in (diagnostic, *diagnostic.notes)):
        matching = [expectation for expectation in expected if expectation.matches(found)]
        met.update([expectation for expectation in matching if expectation not in met][:1])
        if not matching:
            message = f"unexpected {found.severity}: {found.message}"
            errors.append(replace(found, severity="error", message=message, notes=()))
    for expectation in expected:
        if expectation not in met:
            message = f'expected {expectation.severity} "{expectation.comment.message}" was not produced'
            errors.append(replace(expectation.comment, message=message))
    return errors


def _expectations(source: Source) -> Iterator[_Expectation]:
    lines = [] if source.is_bytecode else source.data.decode(errors="replace").split("\n")
    comments = {number: match for number, text in enumerate(lines, 1) if (match := _COMMENT.search(text))}
    for number, match in comments.items():
        where, line = match["where"] or "0", number
        if where in ("above", "below"):
            while line in comments:
                line += 1 if where == "below" else -1
        else:
            line = 0 if where == "unknown" else number + int(where)
        comment = Diagnostic("error", source.name, number, match.start() + 1, match["text"])
        yield _Expectation(comment, match["severity"], line, match["regex"] is not None)
