import doctest
from pathlib import Path


def test_the_examples_on_the_layouts_page_print_what_it_shows():
    page = Path(__file__).parents[2] / "docs" / "layouts.md"
    results = doctest.testfile(str(page), module_relative=False)
    assert results.attempted > 0 and results.failed == 0
