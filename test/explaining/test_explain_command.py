import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from explain_support import RESULTS, SCHEMA, anchored
from support.paths import ROOT, SAMPLES

from layout_passes.pipelines.commands.explain import main

BIN = Path(sys.executable).parent
MFMA = ["--intrinsic", "MFMA_F32_16x16x16_F16"]
PROGRAM = [str(SAMPLES / "tutorial_matmul.mlir"), "--target=gfx942"]


@pytest.fixture
def explain(capfd, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        return main(list(map(str, arguments))), *capfd.readouterr()

    return run


def test_questions_are_answered_in_json(explain):
    status, out, _ = explain(
        "--layout", f"#acc = {RESULTS}", "--element", "3,17", "--lane", 5, "--format=json"
    )
    document = json.loads(out)
    jsonschema.validate(document, SCHEMA)
    (owner,), (held,) = document["element_answers"], document["lane_answers"]
    assert (status, owner["subgroups"], owner["lanes"], owner["register"]) == (0, [0], [1], 7)
    assert held["indices"] == [[0, 1, 2, 3], [5, 21]]


def test_replicated_lanes_are_all_named(explain):
    _, out, err = explain("--intrinsic=WMMAR3_F32_16x16x16_F16", "--element=3,7", "--target=mi300x")
    assert "A[3, 7]  subgroup 0, lanes 3, 19, register 7" in out
    assert "mi300x has no WMMAR3_F32_16x16x16_F16" in err


def test_a_target_lists_its_own_intrinsics(explain):
    listed = json.loads(explain("--list-intrinsics", "--target=gfx1100", "--format=json")[1])["intrinsics"]
    assert {each["name"][:6] for each in listed} == {"WMMAR3"}
    assert {each["planner_uses"] for each in listed} == {True, False}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to explain"),
        (["--intrinsic", "MFMA_F32_16x16x16_F61"], "did you mean MFMA_F32_16x16x16_F16"),
        (["--list-intrinsics", "--target=gfx924"], "unknown target 'gfx924': the architectures are"),
        (["--list-intrinsic"], "did you mean --list-intrinsics"),
        (["--layout", str(RESULTS).replace("thread_tile", "thred_tile")], "did you mean thread_tile"),
        (["--layout", "nonsense"], "expected #iree_vector_ext.nested_layout"),
        (["--layout", str(RESULTS).replace("[1, 2]", "[1, 99999999999]")], "more than a workgroup can hold"),
        ([*MFMA, "--list-intrinsics"], "cannot be explained together"),
        ([*MFMA, "--element", "3,17"], "no tile has an element 3,17, counting from 0: A is 16x16"),
        ([*MFMA, "--lane", "64"], "lanes are 0 to 63"),
        ([*MFMA, "--subgroup", "1"], "add --lane"),
        ([*MFMA, "--compare=iree"], "--compare needs a program"),
        ([*MFMA, "--picture=D", "--format=svg"], "only 'A', 'B', 'C'"),
        ([*MFMA, "--picture=A"], "--format=svg"),
        ([*PROGRAM, "--compare=ire"], "did you mean iree"),
        ([*PROGRAM, "--compile-to=flow"], "drop --compile-to"),
    ],
)
def test_a_mistake_is_named(explain, arguments, message):
    status, out, err = explain(*arguments)
    assert (status, out) == (2, "") and message in err


def test_no_file_is_lost(explain, tmp_path):
    source, page = tmp_path / "tile.mlir", tmp_path / "page.html"
    source.write_text(anchored(RESULTS))
    assert explain(source, "-o", source)[0] == 2 and source.read_text() == anchored(RESULTS)
    assert explain(source, "-o", page)[0] == 0 and page.read_text().startswith("<!doctype html>")
    assert "anchored already" in explain(source, "--compare=iree", "-o", page)[2]
    source.write_text(anchored(RESULTS)[:-9])
    status, _, err = explain(source, "-o", page)
    assert status == 1 and re.match(rf"{re.escape(str(source))}:\d+:\d+: error", err)
    assert page.read_text().endswith("</html>\n")


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_it_says_no(no_color, coloured):
    ours, theirs = pty.openpty()
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    with subprocess.Popen([BIN / "layout-explain", *MFMA], stdout=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # How a terminal says that it has closed.
            while True:
                shown += os.read(ours, 1 << 16)
    os.close(ours)
    assert process.returncode == 0 and b"63" in shown and (b"\x1b[" in shown) == coloured


def _sessions(page):
    """The commands of each console block, and the lines shown as their output."""
    for block in re.findall(r"```console\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        lines = block.replace("\\\n", "").splitlines()
        commands = [line[2:] for line in lines if line.startswith("$ ")]
        yield "\n".join(commands), [line for line in lines if not line.startswith("$ ") and line != "..."]


@pytest.mark.parametrize(
    ("commands", "shown"), [*_sessions("tutorial.md"), *_sessions("explain.md")], ids=lambda _: ""
)
def test_the_docs_show_what_their_commands_print_and_draw(commands, shown, tmp_path):
    (tmp_path / "samples").symlink_to(SAMPLES)
    (tmp_path / "docs" / "images").mkdir(parents=True)
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    printed = iter(done.stdout.splitlines())
    assert [line for line in shown if line not in printed] == []
    pictures = list(tmp_path.glob("docs/images/*"))
    assert shown or pictures
    for picture in pictures:
        assert picture.read_text() == (ROOT / "docs" / "images" / picture.name).read_text(), commands
