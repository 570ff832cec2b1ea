"""Groups kernels that repeat one another, and pairs them with those of a comparison."""

from __future__ import annotations

from dataclasses import dataclass, replace

from layout_passes.pipelines.explaining.model import KernelReport, Report
from layout_passes.pipelines.explaining.outline import Table, count, one_line_each
from layout_passes.pipelines.explaining.plan_words import work_words


@dataclass(frozen=True)
class Group:
    """A kernel, its counterpart in the comparison, and the other kernels with the same tiles and layouts."""

    kernel: KernelReport
    other: KernelReport | None
    repeats: tuple[KernelReport, ...]


def pair_kernels(report: Report) -> list[tuple[KernelReport, KernelReport | None]]:
    """By name, or else by the place of the contraction: fusing a mask renumbers the dispatches."""
    free = list(report.comparison.kernels if report.comparison else ())
    partners: dict[int, KernelReport] = {}
    for key in (lambda k: (k.name, k.target), lambda k: k.contractions and k.contractions[0].location):
        for number, kernel in enumerate(report.kernels):
            matches = (each for each in free if key(each) == key(kernel))
            if number not in partners and key(kernel) and (other := next(matches, None)):
                partners[number] = other
                free.remove(other)
    return [(kernel, partners.get(number)) for number, kernel in enumerate(report.kernels)]


def unpaired(report: Report) -> list[KernelReport]:
    """The kernels that only the comparison has."""
    paired = {id(other) for _, other in pair_kernels(report)}
    return [k for k in (report.comparison.kernels if report.comparison else ()) if id(k) not in paired]


def is_plain(kernel: KernelReport) -> bool:
    """Whether it has neither a contraction nor a layout, so that one line says all."""
    return not kernel.contractions and not kernel.anchors


def groups(report: Report) -> list[Group]:
    found: dict[object, list[tuple[KernelReport, KernelReport | None]]] = {}
    for kernel, other in pair_kernels(report):
        if not is_plain(kernel):
            found.setdefault((_likeness(kernel), other and _likeness(other)), []).append((kernel, other))
    return [Group(*first, tuple(kernel for kernel, _ in rest)) for first, *rest in found.values()]


def plain_table(report: Report) -> Table:
    return one_line_each("Kernels with no contraction", list(filter(is_plain, report.kernels)))


def unpaired_table(report: Report, label: str) -> Table:
    return one_line_each(f"Only with {label}", unpaired(report))


def repeats_table(group: Group) -> Table:
    title = f"{count(len(group.repeats), 'more kernel')} with the same tiles and layouts"
    return one_line_each(title, group.repeats)


def _likeness(kernel: KernelReport) -> object:
    return (
        (kernel.target, kernel.pipeline, kernel.subgroups, kernel.chosen_by, kernel.why, kernel.obstacle),
        tuple(replace(each, location=None, sizes=None) for each in kernel.contractions),
        tuple(replace(tile, location=None) for tile in kernel.anchors),
        (kernel.changes, kernel.buffers, kernel.notes),
        tuple(work_words(kernel)) if not kernel.split else kernel.split.has_own_mask,
        bool(kernel.measured and kernel.measured.vector_spills),
    )
