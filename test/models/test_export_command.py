"""The errors of the sample's command. Its neighbours are replaced, so these need no extra."""

import runpy
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def export(samples, monkeypatch):
    def offline(*_):
        raise OSError("no route")

    sample = SimpleNamespace(checkpoint="some/model", longest=512, load=offline)
    monkeypatch.setitem(sys.modules, "catalogue", SimpleNamespace(SAMPLES={"encoder": sample}))
    monkeypatch.setitem(sys.modules, "exporters", SimpleNamespace(EXPORTERS={"turbine": None}))

    def run(output):
        monkeypatch.setattr(sys, "argv", ["export.py", "encoder", "-o", str(output)])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(samples / "models" / "export.py"), run_name="__main__")
        return stopped.value.code

    return run


def test_a_failed_download_names_the_checkpoint(export, tmp_path):
    assert "cannot load some/model; its first use needs a connection" in export(tmp_path / "out.mlirbc")


def test_a_folder_is_refused_as_the_output_before_any_download(export, tmp_path, capsys):
    assert export(tmp_path) == 2
    assert "it is a folder" in capsys.readouterr().err


def test_a_missing_extra_says_how_to_install_it(export, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "exporters", None)
    assert "pip install '.[models]'" in export(tmp_path / "out.mlirbc")
