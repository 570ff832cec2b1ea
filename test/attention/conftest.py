"""One plan cache for all the attention tests of a run, so that a variant is compiled once, and a mock GPU."""

import os
import shutil

import pytest
from mock_gpu import Driver, build_library

from layout_passes.pipelines.attention import requests
from layout_passes.pipelines.runtime import drivers


@pytest.fixture(autouse=True)
def attention_cache(tmp_path_factory, monkeypatch):
    run = tmp_path_factory.getbasetemp()
    folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "attention-cache"
    monkeypatch.setenv("LAYOUT_CACHE_DIR", str(folder))
    for name in ("LAYOUT_CACHE_MB", "LAYOUT_KERNEL"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def use_library(monkeypatch):
    def use(path):
        for kind in drivers.GPU_KINDS.values():
            monkeypatch.setattr(kind, "_library_names", lambda _: [str(path)])

    def forget():
        drivers.open_gpu.cache_clear()
        requests._shared_request.cache_clear()

    forget()
    yield use
    forget()


@pytest.fixture
def mock_library(tmp_path):
    if shutil.which("cc") is None:
        pytest.skip("the mock driver needs a C compiler")
    return build_library(tmp_path / "mock.so")


@pytest.fixture
def driver(mock_library, use_library, monkeypatch):
    use_library(mock_library)
    driver, allocate = Driver(mock_library), drivers.Gpu.allocate

    def recorded(device, size):
        allocation = allocate(device, size)
        driver.allocated.append((allocation.pointer, max(size, 1)))
        return allocation

    monkeypatch.setattr(drivers.Gpu, "allocate", recorded)
    return driver
