"""The page, in Chromium. It opens only files that these tests write."""

import re
import shutil
from pathlib import Path

import pytest
from explain_support import HOSTILE, LARGE, RESULTS, anchored, attention, drawn_cells, quoted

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
    assert "by register" in figure.locator("svg").get_attribute("aria-label")
    assert lit_cells(figure) == set(RESULTS.elements(1, 20))


def test_any_element_of_a_large_tile_can_be_reached(show):
    page = show(Explanation.from_layout(LARGE).to_html())
    figure = page.locator("figure")
    point_at(figure, 200, 300, click=True)
    page.keyboard.press("ArrowDown")
    row, column, *owner = map(int, re.findall(r"\d+", figure.locator("output").inner_text()))
    assert abs(row - 201) <= 2 and abs(column - 300) <= 2  # A cell is smaller than a pixel.
    assert (tuple(owner),) == LARGE.owners((row, column))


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
    saved = []
    for figure in figures.all():
        with page.expect_download() as download:
            figure.get_by_role("button", name="Save SVG").click()
        assert download.value.suggested_filename.endswith(".svg")
        saved.append(Path(download.value.path()).read_text())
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
