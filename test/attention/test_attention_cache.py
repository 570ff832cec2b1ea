"""The plan cache under threads, processes, damage and folders that cannot be written."""

import errno
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from attention_cases import CASES, assert_close
from support.reference import attend

from layout_passes.pipelines import AttentionError, CacheWarning, CompileOptions, plan_attention
from layout_passes.pipelines import scaled_dot_product_attention as attention
from layout_passes.pipelines.attention import compiled, engines
from layout_passes.pipelines.attention.compiled import PlanCache, key_of, pack

INPUTS = CASES["plain"].arrays()
ROOMY = 1 << 30


@pytest.fixture
def plan():
    return plan_attention(*INPUTS)


@pytest.fixture
def build(plan):
    """Stands in for the compiler, and counts its calls."""

    def build(*_):
        build.calls += 1
        return plan._programs[0]

    build.calls = 0
    return build


def test_an_entry_is_built_once_and_then_read(build, tmp_path):
    first = PlanCache(tmp_path, ROOMY)
    assert first.get("a", build) is first.get("a", build)
    assert PlanCache(tmp_path, ROOMY).get("a", build).files == build().files
    assert build.calls == 2


def test_the_key_has_the_problem_target_options_and_versions(plan, monkeypatch):
    variant, options = plan._programs[0].variant, CompileOptions(target="gfx942")
    changes = [
        {"target": "gfx950"},
        {"disabled_passes": ["overlap"]},
        {"iree_flags": ["--iree-opt-level=O1"]},
    ]
    keys = [key_of(variant, None, replace(options, **change)) for change in [{}, *changes]]
    keys += [key_of(replace(variant, is_causal=True), None, options), key_of(variant, "tile", options)]
    for name, value in [("__version__", "99"), ("iree_release", lambda: "99")]:
        monkeypatch.setattr(compiled, name, value)
        keys.append(key_of(variant, None, options))
    assert len(set(keys)) == 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[: len(x) // 2],
        lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:],
        lambda x: x * 2,
    ],
    ids=["empty", "cut", "one bit", "doubled"],
)
def test_a_damaged_entry_is_rebuilt(build, tmp_path, damage):
    PlanCache(tmp_path, ROOMY).get("a", build)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        PlanCache(tmp_path, ROOMY).get("a", build)
    assert build.calls == 2


def test_an_entry_under_the_wrong_name_is_not_used(build, tmp_path):
    PlanCache(tmp_path, ROOMY).get("a", build)
    (tmp_path / "a.attention").rename(tmp_path / "b.attention")
    PlanCache(tmp_path, ROOMY).get("b", build)
    assert build.calls == 2


def test_the_least_recently_used_go_first_and_other_files_stay(build, tmp_path):
    bounded = PlanCache(tmp_path, int(2.5 * len(pack({"key": "a"}, [build()]))), most_in_memory=1)
    for name in ("notes.txt", "old.attention-partial", "new.attention-partial"):
        (tmp_path / name).write_text("text")
    for key in "ab":
        bounded.get(key, build)
    for age, name in enumerate(["notes.txt", "old.attention-partial", "a.attention", "b.attention"]):
        os.utime(tmp_path / name, (age, age))
    for key in "ac":
        bounded.get(key, build)
    assert sorted(os.listdir(tmp_path)) == [
        "a.attention",
        "c.attention",
        "new.attention-partial",
        "notes.txt",
    ]
    assert list(bounded._memory) == ["c"]


def test_the_size_can_be_zero_but_not_nonsense(build, tmp_path, monkeypatch):
    PlanCache(tmp_path / "cache", 0).get("a", build)
    assert not os.listdir(tmp_path)
    monkeypatch.setenv("LAYOUT_CACHE_MB", "1G")
    with pytest.raises(AttentionError, match="LAYOUT_CACHE_MB is '1G', but must be a whole number"):
        attention(*INPUTS)


def test_threads_share_one_build_and_other_keys_do_not_wait(build, tmp_path):
    shared, started, other_is_done = PlanCache(tmp_path, ROOMY), threading.Event(), threading.Event()

    def slow_build():
        started.set()
        assert other_is_done.wait(60)
        return build()

    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(shared.get, "slow", slow_build) for _ in range(8)]
        assert started.wait(60)
        shared.get("quick", build)
        other_is_done.set()
        assert all(each.result() for each in waiting)
    assert build.calls == 2


def test_threads_get_their_own_results():
    batches = [CASES["plain"].arrays(seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, output in zip(batches, pool.map(lambda each: attention(*each), batches), strict=True):
            assert_close(output, attend(*inputs).output)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC, None], ids=["read-only", "full", "not a folder"])
def test_a_folder_that_cannot_be_written_costs_a_warning(build, tmp_path, monkeypatch, code):
    def refuse(path, data):  # Permissions would not stop a test that runs as root.
        if code == errno.ENOSPC:
            path.write_text("the start")
        raise OSError(code, os.strerror(code))

    if code:
        monkeypatch.setattr(Path, "write_bytes", refuse)
    else:
        (tmp_path / "cache").touch()
    monkeypatch.setattr(engines, "build", build)
    monkeypatch.setenv("LAYOUT_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.warns(
        CacheWarning, match=f"cannot write to the plan cache .*{os.strerror(code or errno.EEXIST)}"
    ):
        assert_close(attention(*INPUTS), attend(*INPUTS).output)
    assert not list(tmp_path.glob("cache/*"))


# Takes its program from a plan in place of the compiler. Every process is half way through writing the same
# entry when it says so, and goes on when its input closes.
WORKER = """if True:
    import pathlib, sys
    import numpy as np
    from layout_passes.pipelines import AttentionPlan, scaled_dot_product_attention
    from layout_passes.pipelines.attention import engines

    def write_in_halves(path, data):
        with open(path, "wb", buffering=0) as file:
            file.write(data[: len(data) // 2])
            print("writing", flush=True)
            sys.stdin.read()
            file.write(data[len(data) // 2 :])

    engines.build = lambda *_: AttentionPlan.load("plan")._programs[0]
    pathlib.Path.write_bytes = write_in_halves
    np.save(sys.argv[1], scaled_dot_product_attention(*np.load("inputs.npz").values()))
"""


@pytest.mark.search
def test_eight_processes_share_a_cache_while_some_are_killed(plan, tmp_path, monkeypatch):
    plan.save(tmp_path / "plan")
    np.savez(tmp_path / "inputs", *INPUTS)
    monkeypatch.setenv("LAYOUT_CACHE_DIR", str(tmp_path / "cache"))

    def start(number):
        command = [sys.executable, "-W", "error", "-c", WORKER, f"output{number}"]
        return subprocess.Popen(
            command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    workers = [start(number) for number in range(8)]
    assert [worker.stdout.readline() for worker in workers] == ["writing\n"] * 8
    for worker in workers[:3]:
        worker.kill()
    for worker in workers:
        worker.communicate()
    assert [worker.returncode for worker in workers] == [-signal.SIGKILL] * 3 + [0] * 5
    assert [worker.communicate()[0] for worker in [start(number) for number in range(3)]] == [""] * 3
    for number in range(8):
        assert_close(np.load(tmp_path / f"output{number}.npy"), attend(*INPUTS).output)
