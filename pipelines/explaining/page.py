"""A report as one HTML file that needs no network. All text from the program goes through `escape`."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import resources

from layout_passes.pipelines.explaining import loop_words, outline, plan_words
from layout_passes.pipelines.explaining.figures import Figures
from layout_passes.pipelines.explaining.folding import (
    Group,
    groups,
    plain_table,
    repeats_table,
    unpaired_table,
)
from layout_passes.pipelines.explaining.model import PRICES, KernelReport, Report
from layout_passes.pipelines.explaining.outline import Table
from layout_passes.pipelines.explaining.pictures.flow import has_flow
from layout_passes.pipelines.explaining.pictures.svg import escape
from layout_passes.pipelines.explaining.pictures.tile import Framing
from layout_passes.pipelines.explaining.sheet import Mode
from layout_passes.pipelines.explaining.terms import all_terms

_MOST_OPEN = 2
_PRICE_STYLES = {words: price for price, words in PRICES.items()}


class Page:
    def __init__(self, report: Report, mode: Mode = "lane") -> None:
        self._report, self._figures, self._terms = report, Figures(report, mode), all_terms(report)

    def render(self) -> str:
        body = "\n".join(self._body())
        files = resources.files(__package__)
        style, script = (files.joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
            f"<title>{escape(self._report.subject)}: layouts</title><style>{style}</style></head>\n"
            f"<body><main>{body}</main>\n{self._figures.templates()}<script>{script}</script></body></html>\n"
        )

    def _body(self) -> Iterator[str]:
        report, found = self._report, groups(self._report)
        is_program = not report.tiles and not report.intrinsics
        yield f"<header><h1>{escape(report.subject)}</h1>"
        yield (
            f'<p class="soft">{escape(outline.tally(report.kernels))}</p></header>'
            if is_program
            else "</header>"
        )
        terms = (
            f"<dt>{escape(term)}</dt><dd>{escape(meaning)}</dd>" for term, meaning in self._terms.items()
        )
        yield '<details class="card terms"><summary>What the terms mean</summary>'
        yield f"<dl>{''.join(terms)}</dl></details>"
        yield "<noscript><p>The pictures need JavaScript. The tables do not.</p></noscript>"
        yield from (f'<pre class="note">{escape(warning)}</pre>' for warning in report.warnings)
        if (comparison := report.comparison) and comparison.error:
            yield f"<h2>{escape(comparison.label)} cannot compile this program</h2>"
            yield f'<pre class="note">{escape(comparison.error)}</pre>'
        if not is_program:
            yield f'<section class="card">{self._table(outline.intrinsics(report.intrinsics))}'
            yield from map(self._table, outline.answers(report, None))
            yield self._table(outline.anchors(report.tiles, "Layouts"))
            figures = "".join(
                self._figures.tile(None, tile, Framing.of([tile], whole=True)) for tile in report.tiles
            )
            yield f'<div class="gallery">{figures}</div>'
            yield "</section>"
        for group in found:
            yield from self._group(group, is_open=len(found) <= _MOST_OPEN)
        plain = plain_table(report)
        yield self._folded(plain, "card", _paragraphs(plan_words.merge_words(report.kernels)))
        if comparison:
            yield self._folded(unpaired_table(report, comparison.label), "card")

    def _group(self, group: Group, is_open: bool) -> Iterator[str]:
        kernel, comparison = group.kernel, self._report.comparison
        spills = kernel.measured and kernel.measured.vector_spills
        badges = [("bad", "off the matrix cores")] * bool(kernel.obstacle) + [("bad", "spills")] * bool(
            spills
        )
        badges += [("", f"keys split into {kernel.split.parts} parts")] if kernel.split else []
        badges += [("", f"and {len(group.repeats)} alike")] * bool(group.repeats)
        yield f'<details class="card kernel"{" open" * is_open}><summary><h2>{escape(kernel.name)}</h2>'
        yield "".join(f'<span class="badge {style}">{words}</span>' for style, words in badges)
        yield f'<span class="soft headline">{escape(outline.headline(kernel))}</span></summary>'
        if group.other and comparison:
            yield self._table(outline.side_by_side(kernel, group.other, comparison.label), "versus")
        yield from self._kernel(kernel, group.other)
        yield self._folded(repeats_table(group))
        if group.other and comparison:
            yield f'<details class="other"><summary>{escape(comparison.label)}, in full</summary>'
            yield from self._kernel(group.other, None)
            yield "</details>"
        yield "</details>"

    def _kernel(self, kernel: KernelReport, other: KernelReport | None) -> Iterator[str]:
        """`other` is its counterpart, if this is the first compile's kernel and has one."""
        yield from (f'<p class="note">{escape(note)}</p>' for note in kernel.notes)
        yield self._table(outline.contractions(kernel))
        yield self._table(outline.hot_loop(kernel)) + _paragraphs(loop_words.caveats(kernel))
        yield self._table(plan_words.division(kernel))
        yield _paragraphs(plan_words.work_words(kernel))
        if has_flow(kernel):
            yield self._figures.flow(kernel)
        if not self._figures.is_compared(kernel):
            yield from map(self._table, outline.answers(self._report, kernel.name))
        if tabs := self._figures.tile_tabs(kernel, other):
            yield f"<h3>Which lane holds what</h3>{tabs}"
        yield from map(self._table, (outline.anchors(kernel.anchors), outline.changes(kernel)))
        yield from map(self._table, (plan_words.transfers(kernel), plan_words.schedule(kernel)))
        yield self._table(outline.buffers(kernel))
        yield self._figures.buffer_tabs(kernel, other)
        halves = (self._table(table) for table in (outline.measured(kernel), outline.estimated(kernel)))
        yield '<div class="pair">' + "".join(f"<div>{half}</div>" for half in halves) + "</div>"
        yield "<h3>Why</h3>" + _paragraphs([*outline.why(kernel), *plan_words.plan_words(kernel)])
        yield self._table(plan_words.ranking(kernel))

    def _defined(self, words: str) -> str:
        """A term shows its meaning under the pointer."""
        if words not in self._terms:
            return escape(words)
        return f'<abbr title="{escape(self._terms[words])}">{escape(words)}</abbr>'

    def _table(self, table: Table, style: str = "") -> str:
        if not table.rows:
            return ""
        table = table.without_blank_columns()
        head = "".join(f'<th scope="col">{self._defined(words)}</th>' for words in table.header)
        rows = ""
        for first, *rest in table.rows:
            rows += '<tr class="differs">' if style == "versus" and len(set(rest)) > 1 else "<tr>"
            cells = "".join(f"<td>{_cell(words)}</td>" for words in rest)
            rows += f'<th scope="row">{self._defined(first)}</th>{cells}</tr>'
        title = f"<h3>{escape(table.title)}</h3>" if table.title else ""
        table_html = f'<table class="{style}"><thead><tr>{head}</tr></thead>{rows}</table>'
        return f'{title}<div class="scroll">{table_html}</div>'

    def _folded(self, table: Table, style: str = "more", below: str = "") -> str:
        if not table.rows:
            return ""
        inner = self._table(replace(table, title="")) + below
        is_open = " open" * bool(below and len(table.rows) <= _MOST_OPEN)
        return f'<details class="{style}"{is_open}><summary>{escape(table.title)}</summary>{inner}</details>'


def _paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def _cell(words: str) -> str:
    return (
        f'<span class="badge {_PRICE_STYLES[words]}">{words}</span>'
        if words in _PRICE_STYLES
        else escape(words)
    )
