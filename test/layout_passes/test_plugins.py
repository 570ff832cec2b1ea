"""What layout-opt offers to someone with passes of their own."""

import os
import re

import pytest
from support.paths import ROOT

import layout_passes.pipelines
from layout_passes.registry import ON_THREADS, ON_TILES, PASSES

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "passes.md").read_text(), re.DOTALL)[1]
EMPTY = "func.func @f() {\n  return\n}\n"


def test_a_pass_from_a_file_gets_a_flag_and_a_name(command, tmp_path):
    (plugin := tmp_path / "limits.py").write_bytes(EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"))
    load = f"--load-pass-plugin={plugin}"
    assert command("layout-opt", load, "--limit-anchors", stdin=EMPTY).returncode == 0
    result = command("layout-opt", "--pass-pipeline=cse,limit-anchors{most=-1}", load, stdin=EMPTY)
    assert (result.returncode, result.stderr) == (
        1,
        "<stdin>:1:1: error: it has 0 anchors, over the limit of -1\n",
    )


def test_installed_passes_are_found_and_a_broken_package_only_warns(command, tmp_path):
    (tmp_path / "limits.py").write_text(EXAMPLE)
    (tmp_path / "limits-1.dist-info").mkdir()
    (tmp_path / "limits-1.dist-info" / "METADATA").write_text("Name: limits\nVersion: 1\n")
    entries = "[layout_passes.passes]\nlimits = limits:LimitAnchors\ngone = no_such_module\n"
    (tmp_path / "limits-1.dist-info" / "entry_points.txt").write_text(entries)
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    result = command("layout-opt", "--help", env=os.environ | {"PYTHONPATH": path})
    assert result.returncode == 0 and "Refuse a function with too many anchors" in " ".join(
        result.stdout.split()
    )
    assert "warning: the installed passes 'gone' are left out" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "limits.py: error: this code cannot be loaded: FileNotFoundError"),
        ("x = 1\ndef (", "limits.py:2:1: error: this code cannot be loaded: SyntaxError"),
        ("x = 1", "there is no pass here"),
        (EXAMPLE.replace("limit-anchors", "overlap"), "there is already a pass called overlap"),
        (
            EXAMPLE.replace("count > self.most", "count > 1 / 0"),
            "limits.py:16:1: error: this code failed in limit-anchors",
        ),
        (
            EXAMPLE.replace("        count =", "        yield 'words'\n        count ="),
            "limit-anchors must yield Diagnostics",
        ),
    ],
    ids=["missing", "syntax", "empty", "clash", "raises", "yields-text"],
)
def test_a_broken_plugin_is_a_located_error(command, tmp_path, text, message):
    if text is not None:
        (tmp_path / "limits.py").write_text(text)
    result = command(
        "layout-opt", "--load-pass-plugin=limits.py", "--limit-anchors", stdin=EMPTY, cwd=tmp_path
    )
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_the_target_must_be_known_and_agree_with_the_input(command):
    for_gfx942 = command("layout-opt", "--target=mi308x", stdin=EMPTY).stdout
    assert "wgp_count = 80" in for_gfx942
    assert command("layout-opt", "--target=gfx942", stdin=for_gfx942).stdout == for_gfx942
    assert "is for mi308x, not gfx950" in command("layout-opt", "--target=gfx950", stdin=for_gfx942).stderr
    assert command("layout-opt", "--target=gfx1030", stdin=EMPTY).returncode == 2


def test_a_pass_that_reaches_no_function_says_so(command):
    nested = f"module {{\nmodule {{\n{EMPTY}}}\n}}"
    result = command("layout-opt", "--cse", "--pass-pipeline=func.func(verify-barriers)", stdin=nested)
    assert result.returncode == 0 and "3:1: warning: verify-barriers ran on nothing" in result.stderr
    assert command("layout-opt", "--canonicalize", "--verify-barriers", stdin=nested).stderr == ""


def test_tile_ops_do_not_let_other_unknown_ops_in(command):
    result = command("layout-opt", stdin='"layout_passes.wait"() : () -> ()\n"other.op"() : () -> ()')
    assert result.returncode == 1 and "2:1: error: other.op is of an unknown dialect" in result.stderr


def test_the_planners_passes_are_public_and_every_pass_has_a_lit_test():
    public = {getattr(layout_passes.pipelines, name) for name in layout_passes.pipelines.__all__}
    assert {type(each) for each in (*ON_TILES, *ON_THREADS)} <= public
    commands = [
        line
        for test in (ROOT / "test" / "lit").glob("*/*.mlir")
        for line in re.findall(r"RUN: .*layout-opt.*", test.read_text())
        if "%s" in line and "layout-compile" not in line  # On the hand-written IR, as it is.
    ]
    assert [kind.name for kind in PASSES if not any(kind.name in line for line in commands)] == []
