import codecs
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from compile_support import BEFORE_LLVM, MATMUL, PLAIN_MATMUL, renamed

from layout_passes import __version__
from layout_passes.pipelines.commands import progress

TARGET = ("--target=gfx942", "--configs=iree")


@pytest.fixture
def layout_compile(command, tmp_path):
    return lambda *arguments, **options: command("layout-compile", *arguments, cwd=tmp_path, **options)


def test_summary_and_a_file_as_windows_saves_it(layout_compile, tmp_path):
    text = MATMUL + renamed(PLAIN_MATMUL, "plain").replace("256x", "128x")
    saved = codecs.BOM_UTF8 + f"// Größe\n{text}".replace("\n", "\r\n").encode()
    (tmp_path / "my model.mlir").write_bytes(saved)
    from_file = layout_compile("my model.mlir", *TARGET, BEFORE_LLVM, "-o", "my output.mlir")
    assert from_file.stderr == "layout-compile: anchored 1 of 2 kernels; 1 passed through to IREE\n"
    (tmp_path / "flags").write_text(" ".join([*TARGET, BEFORE_LLVM, "--quiet"]))
    piped = layout_compile("-", "@flags", stdin=text)
    assert (piped.returncode, piped.stderr) == (0, "")
    assert piped.stdout == (tmp_path / "my output.mlir").read_text()


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "message"),
    [
        (["gone.mlir", *TARGET], "", 1, "gone.mlir:1:1: error: cannot read the input: No such file"),
        (["-", *TARGET], "", 1, "<stdin>:1:1: error: the input is empty"),
        (["-", *TARGET], "\nfunc.func @f( {", 1, "<stdin>:2:14: error: expected"),
        (["-", *TARGET], MATMUL.replace("[[2, 2, 1]", "[[4, 2, 1]"), 1, "<stdin>:16:14: error:"),
        (["-"], MATMUL, 1, "--target=gfx942"),
        (["-", "--target=gfx999"], MATMUL, 2, "unknown target 'gfx999'"),
        (["a.mlir", "b.mlir", *TARGET], "", 2, "unexpected argument 'b.mlir'"),
    ],
    ids=["missing", "empty", "syntax", "config", "no-target", "unknown-target", "two-inputs"],
)
def test_a_failure_leaves_the_earlier_output(layout_compile, tmp_path, arguments, stdin, status, message):
    (tmp_path / "out.vmfb").write_text("earlier")
    run = layout_compile(*arguments, "-o", "out.vmfb", stdin=stdin)
    assert run.returncode == status
    assert message in run.stderr and "Traceback" not in run.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.vmfb": "earlier"}


def test_an_output_folder_that_is_not_there(layout_compile):
    run = layout_compile("-", *TARGET, "-o", "nowhere/out.vmfb", stdin=MATMUL)
    assert run.returncode == 1
    assert "there is no folder 'nowhere'" in run.stderr


def test_help_version_and_questions_for_iree(layout_compile):
    assert "examples:\n  layout-compile " in layout_compile("--help").stdout
    assert layout_compile("--version").stdout.startswith(
        f"layout-compile {__version__} (iree-base-compiler 3."
    )
    assert "rocm" in layout_compile("--iree-hal-list-target-backends").stdout


def test_binary_output_is_kept_off_a_terminal():
    controller, terminal = pty.openpty()
    argv = [Path(sys.executable).with_name("layout-compile"), "-", *TARGET]
    run = subprocess.run(argv, input=MATMUL, stdout=terminal, stderr=subprocess.PIPE, text=True)
    os.close(controller)
    os.close(terminal)
    assert run.returncode == 2
    assert "give -o FILE" in run.stderr


@pytest.mark.parametrize(
    ("is_terminal", "quiet", "shown"), [(True, False, True), (True, True, False), (False, False, False)]
)
def test_progress_shows_only_on_a_terminal(monkeypatch, capsys, is_terminal, quiet, shown):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_SHOWING", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress.compile_progress(quiet) as listener:
        listener.progress("tiling 200 kernels")
    assert ("tiling 200 kernels" in capsys.readouterr().err) == shown
