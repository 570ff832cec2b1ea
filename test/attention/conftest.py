"""One plan cache for all the attention tests of a run, so that a variant is compiled once."""

import os

import pytest


@pytest.fixture(autouse=True)
def attention_cache(tmp_path_factory, monkeypatch):
    run = tmp_path_factory.getbasetemp()
    folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "attention-cache"
    monkeypatch.setenv("LAYOUT_CACHE_DIR", str(folder))
    for name in ("LAYOUT_CACHE_MB", "LAYOUT_KERNEL"):
        monkeypatch.delenv(name, raising=False)
    return folder
