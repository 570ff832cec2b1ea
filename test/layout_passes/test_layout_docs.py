import doctest

from support.paths import ROOT


def test_the_examples_on_the_layouts_page_print_what_it_shows():
    page = ROOT / "docs" / "layouts.md"
    results = doctest.testfile(str(page), module_relative=False)
    assert results.attempted > 0 and results.failed == 0
