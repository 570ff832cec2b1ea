"""Says whose config a failed kernel had, and why it failed where our guard can tell better than IREE."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.pipelines.driver.kernel_names import is_version_of
from layout_passes.pipelines.driver.messages import Reported


class KernelFailure(LayoutError):
    """IREE failed on kernels, or chose them configs that our guard refuses. The planner could take them."""

    kernels: tuple[str, ...] = ()


def failure_of(
    reports: Sequence[Reported],
    offered: Sequence[str],
    advice: Mapping[str, str],
    doubts: Mapping[str, Sequence[Diagnostic]],
) -> LayoutError:
    """The error for a compile that failed. `advice` and `doubts` are by kernel name."""
    diagnostics = list(_explained(reports, advice, doubts))
    failed = {name for report in reports for name in report.kernels}
    plannable = tuple(name for name in offered if any(is_version_of(each, name) for each in failed))
    if not plannable:
        return LayoutError(diagnostics)
    failure = KernelFailure(diagnostics)
    failure.kernels = plannable
    return failure


def _explained(
    reports: Sequence[Reported], advice: Mapping[str, str], doubts: Mapping[str, Sequence[Diagnostic]]
) -> Iterator[Diagnostic]:
    explained: set[tuple[str, ...]] = set()
    for report in reports:
        error, kernels = report.diagnostic, report.kernels
        causes = [cause for name in kernels for cause in doubts.get(name, ()) if report.from_iree]
        if kernels in explained:
            # IREE's later errors follow from its first.
            yield from () if causes else (error,)
            continue
        explained.add(kernels)
        notes = [_note(text) for name, text in advice.items() if any(is_version_of(k, name) for k in kernels)]
        if causes:
            notes = [_note(f"IREE's own error was: {error.message}"), *error.notes, *notes]
        *others, last = causes or (error,)
        yield from others
        yield replace(last, notes=(*last.notes, *notes))


def _note(text: str) -> Diagnostic:
    return Diagnostic("note", None, 0, 0, text)
