"""Fixtures for every test package, and the rules for tests that read the outside data in ../shared."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import SAMPLES, SHARED

pytest.register_assert_rewrite("support.arrays")


def pytest_collection_modifyitems(items):
    for item in items:
        is_marked = item.get_closest_marker("shared") is not None
        if "shared" in item.fixturenames and not is_marked:
            raise pytest.UsageError(f"{item.nodeid} reads ../shared: mark it with @pytest.mark.shared")
        if is_marked and not SHARED.is_dir():
            item.add_marker(pytest.mark.skip(reason="../shared is not there"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """An oracle that can skip proves nothing: with the data present, a skip is a failure."""
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.get_closest_marker("shared") and SHARED.is_dir():
        report.outcome = "failed"
        report.longrepr = f"../shared is there, so this test must run, but it was skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data."""
    return SHARED


@pytest.fixture(scope="session")
def samples():
    """The project's samples/ folder."""
    return SAMPLES


@pytest.fixture(scope="session")
def command():
    """Runs an installed command, as in `command("layout-opt", path, stdin="...")`, and captures its text."""

    def run(name, *arguments, stdin="", **options):
        argv = [str(Path(sys.executable).with_name(name)), *map(str, arguments)]
        return subprocess.run(argv, input=stdin, capture_output=True, text=True, errors="replace", **options)

    return run


@pytest.fixture
def context():
    """A current MLIR context and location."""
    from iree.compiler import ir  # The numeric suite also runs where there is no compiler.

    with ir.Context(), ir.Location.unknown():
        yield
