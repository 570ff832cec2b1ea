"""The page, in Chromium. It opens only files that these tests write."""

import re
import shutil
from pathlib import Path

import pytest
from explain_support import (
    HOSTILE,
    LARGE,
    RESULTS,
    anchored,
    attention,
    drawn_cells,
    layout_in,
    quoted,
    words_of,
)
from support.paths import SAMPLES

from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.pipelines import Explanation

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "these tests need Chromium, which `make test-browser` installs"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML offline. The test fails if the page logs an error or asks for anything else."""
    problems, pages = [], []

    def open_page(text, **options):
        path = tmp_path / f"page{len(pages)}.html"
        path.write_text(text)
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def point_at(figure, row, column, click=False):
    """Moves the mouse to the middle of an element, in the figure's view of the whole tile."""
    surface = figure.locator(".surface").first
    surface.scroll_into_view_if_needed()
    x, y = surface.evaluate(
        """(rect, [row, column]) => {
          const box = rect.getBBox(), {rows, columns} = rect.dataset;
          const x = box.x + (column + .5) * box.width / columns, y = box.y + (row + .5) * box.height / rows;
          const at = new DOMPoint(x, y).matrixTransform(rect.getScreenCTM());
          return [at.x, at.y];
        }""",
        [row, column],
    )
    (figure.page.mouse.click if click else figure.page.mouse.move)(x, y)


def lit_cells(figure):
    """The cells of the first view whose middles the veil leaves uncovered."""
    cells = figure.evaluate(
        """figure => {
          const rect = figure.querySelector(".surface"), veil = figure.querySelector(".veil"), found = [];
          const box = rect.getBBox(), {rows, columns} = rect.dataset;
          for (let row = 0; veil && row < rows; row++) for (let column = 0; column < columns; column++) {
            const middle = new DOMPoint(box.x + (column + .5) * box.width / columns,
                                        box.y + (row + .5) * box.height / rows);
            if (!veil.isPointInFill(middle)) found.push([row, column]);
          }
          return found;
        }"""
    )
    return set(map(tuple, cells))


def type_in(figure, row, column):
    figure.get_by_label(re.compile("^row")).fill(str(row))
    figure.get_by_label(re.compile("^column")).fill(str(column))


def save(figure):
    """The name and the text of the file."""
    with figure.page.expect_download() as download:
        figure.get_by_role("button", name="Save SVG").click()
    return download.value.suggested_filename, Path(download.value.path()).read_text()


def open_tab(page, name):
    """The tile's figures: this compile's, and IREE's."""
    page.locator(".tabs").first.get_by_role("button", name=name, exact=True).click()
    return page.locator(f"figure[data-name='{name}']:visible").all()


def test_pointing_names_the_owner_and_lights_its_lane(show):
    page = show(Explanation.from_layout(RESULTS).to_html())
    figure = page.locator("figure")
    for element in [(21, 19), (0, 0), (31, 31), (3, 17)]:
        point_at(figure, *element)
        ((subgroup, lane, register),) = RESULTS.owners(element)
        want = f"tile{list(element)}: subgroup {subgroup} · lane {lane} · register {register}"
        assert figure.locator("output").inner_text() == want
        assert lit_cells(figure) == set(RESULTS.elements(subgroup, lane))
    page.mouse.move(0, 0)
    assert lit_cells(figure) == set()


def test_a_click_keeps_a_lane_lit_and_keys_move_it(show):
    page = show(Explanation.from_layout(RESULTS).to_html())
    figure = page.locator("figure")
    point_at(figure, 21, 19, click=True)
    page.mouse.move(0, 0)
    page.keyboard.press("ArrowRight")
    figure.get_by_role("button", name="register").click()
    assert "by register" in figure.locator(".picture").get_attribute("aria-label")
    assert lit_cells(figure) == set(RESULTS.elements(1, 20))


def test_any_element_of_a_large_tile_can_be_reached(show):
    page = show(Explanation.from_layout(LARGE).to_html())
    figure = page.locator("figure")
    point_at(figure, 200, 300, click=True)
    page.keyboard.press("ArrowDown")
    row, column, *owner = map(int, re.findall(r"\d+", figure.locator("output").inner_text()))
    assert abs(row - 201) <= 2 and abs(column - 300) <= 2  # A cell is smaller than a pixel.
    assert (tuple(owner),) == LARGE.owners((row, column))


@pytest.mark.parametrize("by", ["lane", "subgroup", "register"])
def test_a_typed_element_is_marked_and_the_window_follows_it(show, by):
    figure = show(Explanation.from_layout(LARGE).to_html(by=by)).locator("figure")
    for element in [(200, 300), (255, 511)]:
        type_in(figure, *element)
        ((subgroup, lane, register),) = LARGE.owners(element)
        want = f"tile{list(element)}: subgroup {subgroup} · lane {lane} · register {register}"
        assert figure.locator("output").inner_text() == want
        _, picture = save(figure)
        cells = drawn_cells(picture)
        assert element in cells and f"Marked: {want}" in words_of(picture)
        assert cells == {cell: str(getattr(LARGE.owners(cell)[0], by)) for cell in cells}
    assert figure.locator(".window svg").get_attribute("viewBox") == "496 240 16 16"
    ticks = [figure.locator(f".window .{name} text").all_text_contents() for name in ("down", "across")]
    step = 1 if by == "register" else 2  # Three digits need a wide cell.
    assert ticks == [list(map(str, range(240, 256))), list(map(str, range(496, 512, step)))]
    figure.locator(".window .surface").click(position={"x": 8, "y": 25})
    assert [each.input_value() for each in figure.locator("input").all()] == ["241", "496"]
    type_in(figure, 256, 0)
    assert figure.locator("output").inner_text() == "tile has rows 0 to 255 and columns 0 to 511"
    assert figure.locator(".pointed").count() == 0


def test_the_page_opens_on_the_element_that_was_asked_about(show):
    figure = show(Explanation.from_layout(LARGE).with_element([200, 300]).to_html()).locator("figure")
    assert figure.locator("output").inner_text().startswith("tile[200, 300]")
    assert figure.locator(".window .heading").text_content() == "rows 192-207, columns 288-303"


def test_the_readout_and_the_mark_stay_in_view_on_a_small_screen(show):
    from playwright.sync_api import expect

    page = show(Explanation.from_layout(LARGE).to_html(), viewport={"width": 420, "height": 500})
    figure = page.locator("figure")
    figure.evaluate("each => scrollBy(0, each.querySelector('.surface').getBoundingClientRect().top - 400)")
    expect(figure.locator("output")).not_to_be_in_viewport()
    surface = figure.locator(".surface").first.bounding_box()
    page.mouse.move(surface["x"] + 20, surface["y"] + 20)
    assert figure.locator("output").inner_text().startswith("tile[")
    expect(figure.locator("output")).to_be_in_viewport(ratio=0.9)
    type_in(figure, 200, 300)
    for each in (figure.locator(".pointed").last, figure.locator("output")):
        expect(each).to_be_in_viewport(ratio=0.9)
    assert figure.locator("output").inner_text().startswith("tile[200, 300]")


@pytest.mark.parametrize("scale", [1, 2])
def test_a_click_marks_the_element_under_the_pointer(show, scale):
    page = show(Explanation.from_layout(LARGE).to_html(), device_scale_factor=scale)
    figure = page.locator("figure")
    for element in [(200, 300), (201, 301), (3, 510), (77, 45)]:  # An element is half a CSS pixel wide.
        point_at(figure, *element, click=True)
        page.mouse.move(0, 0)
        assert figure.locator("output").inner_text().startswith(f"tile{list(element)}")


def test_the_colouring_carries_over_between_tiles(show):
    page = show(attention().to_html())
    open_tab(page, "Q")[0].get_by_role("button", name="subgroup").click()
    for name in ("V", "Q"):
        ours, irees = open_tab(page, name)
        for figure in (ours, irees):
            assert figure.locator(".picture").get_attribute("aria-label").endswith("by subgroup")
            assert figure.locator("[aria-pressed=true]").inner_text() == "subgroup"


def test_compared_pictures_share_their_axes_and_their_mark_and_say_whose_they_are(show):
    document = attention().to_json()
    kernels = (*document["kernels"], *document["comparison"]["kernels"])
    tiles = [next(tile for tile in kernel["anchors"] if tile["name"] == "K") for kernel in kernels]
    assert [tile["axes"][-2:] for tile in tiles] == [["K", "N"], ["N", "K"]]
    figures = open_tab(show(attention().to_html()), "K")
    type_in(figures[0], 41, 7)
    ends = ["from a plan file", "IREE's config · compared: IREE"]
    cells = set()
    for figure, kernel, tile, end in zip(figures, kernels, tiles, ends, strict=True):
        element = tuple({"K": 41, "N": 7}.get(axis, 0) for axis in tile["axes"])
        (_, lane, register), *_ = layout_in(tile).owners(element)
        _, picture = save(figure)
        *_, name, whose, marked = words_of(picture)
        assert (name, whose) == (kernel["name"], f"{SAMPLES / 'small_attention.mlir'} · gfx942 · {end}")
        assert marked.startswith(f"Marked: K{list(element)}") and marked.endswith(f"register {register}")
        assert "K ↓, N →" in words_of(picture) and drawn_cells(picture)[41, 7] == str(lane)
        assert "1×1 subgroups · 4×16 lanes · runs of 8×1" in words_of(picture)
        cells.add(figure.locator(".surface").first.evaluate("r => r.getBBox().width / r.dataset.columns"))
    assert len(cells) == 1


def test_the_page_defines_the_words_of_its_plan_and_its_tables(show):
    page = show(attention().to_html())
    page.get_by_text("What the terms mean").click()
    terms = page.locator(".terms dt").all_inner_texts()
    plan = page.get_by_text("The plan: ").inner_text().removeprefix("The plan: ")
    choices = {choice.split()[0] for choice in plan.split(", ")}
    assert len(choices) > 10 and choices | {"anchor", "run", "step", "busy cycles", "SIMD"} <= set(terms)
    meaning = page.locator(".terms dd").nth(terms.index("stream")).inner_text()
    assert page.locator("abbr", has_text="stream").get_attribute("title") == meaning


def test_copies_blocks_and_the_asked_lane(show):
    figure = show(Explanation.from_intrinsic("WMMAR3_F32_16x16x16_F16").with_lane(5).to_html()).locator(
        "figure"
    )
    assert lit_cells(figure.last) == set(Intrinsic.named("WMMAR3_F32_16x16x16_F16").layout(2).elements(0, 5))
    point_at(figure.first, 3, 7)
    assert figure.first.locator("output").inner_text() == "A[3, 7]: subgroup 0 · lanes 3, 19 · register 7"
    figure = show(Explanation.from_intrinsic("MFMA_F32_16x16x4x4B_F16").to_html()).locator("figure").first
    point_at(figure, 21, 2)
    assert figure.locator("output").inner_text() == "A[1, 5, 2]: subgroup 0 · lane 21 · register 2"


def test_a_kernels_pictures_open_beside_irees_and_can_be_saved(show):
    page = show(attention().to_html())
    page.locator(".tabs").first.get_by_role("button", name="scores").click()
    figures = page.locator("figure:visible")
    names = figures.evaluate_all("all => all.map(figure => figure.dataset.name)")
    assert names[1:] == ["scores", "scores", "K banks", "K banks"]
    files, saved = zip(*map(save, figures.all()), strict=True)
    assert len(set(files)) == 5 and all(name.endswith(".svg") for name in files)
    assert "from scores: free" in saved[0] and "by bank" in saved[3]
    assert drawn_cells(saved[1]) == drawn_cells(attention().to_svg("scores"))


@pytest.mark.parametrize(("scheme", "is_light"), [("light", True), ("dark", False)])
def test_both_schemes_are_legible_on_a_narrow_screen(show, scheme, is_light):
    page = show(attention().to_html(), color_scheme=scheme, viewport={"width": 420, "height": 800})

    def is_bright(selector, name):
        colour = page.locator(selector).first.evaluate(f"each => getComputedStyle(each).{name}")
        return min(map(int, re.findall(r"\d+", colour)[:3])) > 200

    assert is_bright(".card", "backgroundColor") == is_bright("figure .paper", "fill") == is_light
    assert is_bright("h1", "color") == is_bright("figure .title", "fill") != is_light
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_names_paths_and_locations_stay_text(show, tmp_path):
    source = tmp_path / "<img src=x onerror='window.ran=1'>\"<script>.mlir"
    source.write_text(anchored(RESULTS, name=HOSTILE, location=f"loc({quoted(HOSTILE)}:1:2)"))
    page = show(Explanation.from_file(source).to_html())
    assert (page.inner_text("h1"), page.inner_text("h2")) == (str(source), HOSTILE)
    assert page.title() == f"{source}: layouts" and f"{HOSTILE}:1:2" in page.inner_text(".headline")
    assert page.evaluate("[window.ran ?? null, document.scripts.length, document.images.length]") == [
        None,
        1,
        0,
    ]


def test_closed_kernels_draw_nothing_until_they_open(show):
    text = "".join(anchored(RESULTS.project([*[None] * n, 0, 1]), name=f"k{n}") for n in range(4))
    page = show(Explanation.from_string(text).to_html())
    assert page.locator("figure svg").count() == 0
    page.get_by_text("k2", exact=True).click()
    page.wait_for_selector("figure svg")
    point_at(figure := page.locator("figure:visible"), 21, 19)
    assert figure.locator("output").inner_text().startswith("tile 1[0, 0, 21, 19]: subgroup 1 · lane 19")


def test_the_notebooks_frame_works(show):
    page = show(Explanation.from_layout(RESULTS)._repr_mimebundle_()["text/html"])
    figure = page.frame_locator("iframe").locator("figure")
    figure.locator(".surface").hover(position={"x": 25, "y": 8})
    assert figure.locator("output").inner_text().startswith("tile[0, 1]: subgroup 0")
