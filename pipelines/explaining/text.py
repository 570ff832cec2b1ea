"""A report for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from layout_passes.pipelines.explaining import loop_words, outline, plan_words, terms
from layout_passes.pipelines.explaining.folding import (
    Group,
    groups,
    plain_table,
    repeats_table,
    unpaired_table,
)
from layout_passes.pipelines.explaining.model import Report, TileReport
from layout_passes.pipelines.explaining.outline import Table
from layout_passes.pipelines.explaining.pictures.grid import grids
from layout_passes.pipelines.explaining.questions import operand_tiles
from layout_passes.pipelines.explaining.sheet import Mode

_MOST_ROWS = 8
_MOST_GROUPS_IN_FULL = 3
_RUNNERS_UP = 4
_NARROWEST_COLUMN = 24


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot give the terminal orders."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclass(frozen=True)
class Text:
    report: Report
    color: bool = False
    width: int = 110
    mode: Mode = "lane"

    def render(self) -> str:
        return "\n\n".join("\n".join(lines) for block in self._blocks() if (lines := list(block))) + "\n"

    def _blocks(self) -> Iterator[Iterable[str]]:
        report, found = self.report, groups(self.report)
        is_program = not report.tiles and not report.intrinsics
        yield [self._bold(report.subject + f": {outline.tally(report.kernels)}" * is_program)]
        yield self._table(outline.intrinsics(report.intrinsics))
        yield self._table(outline.anchors(report.tiles, ""))
        yield self._grids(report.tiles)
        yield from map(self._table, outline.answers(report, None))
        in_full = len(found) <= _MOST_GROUPS_IN_FULL
        for group in found:
            yield from self._group(group, in_full)
        plain = plain_table(report)
        yield self._table(plain, _MOST_ROWS)
        yield self._paragraphs(plan_words.merge_words(report.kernels)[:_MOST_ROWS])
        if comparison := report.comparison:
            yield self._table(unpaired_table(report, comparison.label), _MOST_ROWS)
            if comparison.error:
                yield [self._bold(f"{comparison.label} cannot compile this program")]
                yield self._paragraphs(comparison.error.splitlines()[:_MOST_ROWS])
        if in_full:
            yield from map(self._table, (terms.loop_terms(report), terms.plan_terms(report)))
        else:
            yield ["--only=NAME adds a kernel's anchors, grids and runners-up; --format=html has them all."]

    def _group(self, group: Group, in_full: bool) -> Iterator[Iterable[str]]:
        kernel = group.kernel
        yield [self._bold(f"== {kernel.name}"), printable(outline.headline(kernel))]
        yield self._table(outline.contractions(kernel))
        yield [*self._table(outline.hot_loop(kernel)), *self._paragraphs(loop_words.caveats(kernel))]
        if in_full:
            yield self._table(plan_words.division(kernel))
        yield self._paragraphs(plan_words.work_words(kernel))
        if in_full:
            yield self._table(outline.anchors(kernel.anchors))
            yield self._grids(operand_tiles(kernel))
        yield from map(self._table, outline.answers(self.report, kernel.name))
        yield self._table(outline.changes(kernel))
        if in_full:
            yield from map(self._table, (plan_words.transfers(kernel), plan_words.schedule(kernel)))
        yield self._table(outline.buffers(kernel))
        yield [self._bold("Why"), *self._paragraphs([*outline.why(kernel), *plan_words.plan_words(kernel)])]
        if in_full:
            yield self._table(plan_words.ranking(kernel), 1 + _RUNNERS_UP)
        yield self._table(outline.measured(kernel))
        yield self._table(outline.estimated(kernel))
        yield self._paragraphs(kernel.notes)
        if group.other and self.report.comparison:
            yield self._table(outline.side_by_side(kernel, group.other, self.report.comparison.label))
        yield self._table(repeats_table(group), _MOST_ROWS)

    def _bold(self, text: str) -> str:
        return f"\x1b[1m{printable(text)}\x1b[0m" if self.color else printable(text)

    def _paragraphs(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            yield from (f"  {line}" for line in self._wrapped(printable(text), self.width - 2))

    @staticmethod
    def _wrapped(text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]

    def _grids(self, tiles: Sequence[TileReport]) -> Iterator[str]:
        if tiles:
            yield self._bold(f"The {self.mode} that holds each element")
            named = [replace(tile, name=printable(tile.name)) for tile in tiles]
            yield from (f"  {line}".rstrip() for line in grids(named, self.mode, self.color, self.width - 2))

    def _table(self, table: Table, most: int | None = None) -> Iterator[str]:
        if not table.rows:
            return
        table = table.without_blank_columns()
        rows = [tuple(map(printable, row)) for row in (table.header, *table.rows[:most]) if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        words = [
            max(len(word) for cell in column for word in cell.split(" "))
            for column in zip(*rows, strict=True)
        ]
        while sum(widths) + 2 * len(widths) > self.width:
            roomy = [i for i, width in enumerate(widths) if width > max(words[i], _NARROWEST_COLUMN)]
            if not roomy:
                break
            widths[max(roomy, key=widths.__getitem__)] -= 1
        if table.title:
            yield self._bold(table.title)
        for row in rows:
            cells = [self._wrapped(cell, max(width, 1)) for cell, width in zip(row, widths, strict=True)]
            for line in range(max(map(len, cells))):
                parts = (
                    "".join(cell[line : line + 1]).ljust(w) for cell, w in zip(cells, widths, strict=True)
                )
                yield ("  " + "  ".join(parts)).rstrip()
        if hidden := len(table.rows[most:]) if most else 0:
            yield f"  ... and {hidden} more, which --format=html and --format=json list"
