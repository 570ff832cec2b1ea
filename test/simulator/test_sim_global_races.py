"""Races in global memory, and the ways of sharing it that are not races."""

import numpy as np
import pytest
from handwritten import BARRIER, SIGNAL, WAIT, run

from layout_passes.host.errors import KernelFault
from layout_passes.simulator.device import dispatch


@pytest.fixture(autouse=True, params=["one batch", "a batch for each workgroup"])
def batches(request, monkeypatch):
    monkeypatch.setattr(dispatch, "BATCH_LANES", 8192 if request.param == "one batch" else 1)


def at(index, name):
    return f"%{name} = getelementptr i32, ptr addrspace(1) %out, i32 {index}"


def write(index, value, name="w", type="i32"):
    return f"{at(index, name)}\nstore {type} {value}, ptr addrspace(1) %{name}"


def read(index, name="x"):
    return f"{at(index, name + '.at')}\n%{name} = load i32, ptr addrspace(1) %{name}.at"


def only_if(condition, body, label="then"):
    return f"""%{label}.taken = icmp {condition}
        br i1 %{label}.taken, label %{label}, label %{label}.end
        {label}:\n{body}\nbr label %{label}.end\n{label}.end:"""


def launch(*lines):
    """Two workgroups of two waves. %wave, %group and %lane are the thread across the way in each."""
    neighbours = "%lane = xor i32 %i, 1\n%wave = xor i32 %i, 64\n%group = xor i32 %i, 128"
    return run("\n".join([neighbours, *lines]), threads=128, groups=2, out=np.zeros(257, np.int32))


ADD = f'{at(256, "total")}\n%old = atomicrmw add ptr addrspace(1) %total, i32 1 syncscope("agent") monotonic'
RELEASE, ACQUIRE = (f'fence syncscope("agent") {half}' for half in ("release", "acquire"))
# The workgroup that arrives last reads what the other has written.
LAST_READS = only_if("uge i32 %old, 128", f"{read('%group')}\n{write('%i', '%x', 'again')}")

RACES = {
    "workgroups write two values": ([write("%t", "%g")], r"workgroup \(., 0, 0\) writes another value"),
    "lanes write two values": ([write("%g", "%t")], "lane 1 .* writes another value in the same store"),
    "waves write two values": ([write("%i", 1), write("%wave", 2, "v")], "another wave .* no barrier"),
    "a byte of a word": ([write("%i", 1), BARRIER, write("%group", 2, "v", "i8")], "writes another value"),
    "one of two writers writes again": (
        [write("%t", 0), only_if("eq i32 %g, 1", write("%t", 5, "v"))],
        "another workgroup writes another value",
    ),
    "a wave reads another's write": ([write("%i", 1), read("%wave")], "reads .* another wave .* writes it"),
    "a wave overwrites another's read": (
        [read("%wave"), write("%i", 1)],
        "writes .* another wave .* reads it",
    ),
    "one of two readers writes": ([read("%i"), read("%wave", "y"), write("%wave", 1)], "reads it"),
    "a barrier does not order workgroups": ([write("%i", 1), BARRIER, read("%group")], "workgroup .* it in"),
    "a write between the halves of a barrier": ([SIGNAL, write("%i", 1), WAIT, read("%wave")], "no barrier"),
    "adding without atomics": ([read("%t"), "%y = add i32 %x, 1", write("%t", "%y")], "workgroup .* it in"),
    "clearing what others add to": ([only_if("eq i32 %i, 0", write(256, 0)), ADD], "writes it"),
    "no release": ([write("%i", "%i"), ADD, ACQUIRE, LAST_READS], "writes it in the same launch"),
    "no acquire": ([write("%i", "%i"), RELEASE, ADD, LAST_READS], "writes it in the same launch"),
    "fences for one workgroup": (
        [
            write("%i", "%i"),
            *(each.replace("agent", "workgroup") for each in (RELEASE, ADD, ACQUIRE)),
            LAST_READS,
        ],
        "writes it in the same launch",
    ),
}


@pytest.mark.parametrize("name", RACES)
def test_a_race(name):
    lines, message = RACES[name]
    with pytest.raises(KernelFault, match=f"global-memory race: .*{message}") as raised:
        launch(*lines)
    assert raised.value.kind == "race"
    assert "addrspace(1)" in raised.value.instruction


THREAD = np.arange(256)
SWAP_IN_SEVEN = f"{at(256, 'slot')}\n%pair = cmpxchg ptr addrspace(1) %slot, i32 0, i32 7 monotonic monotonic"
LEGAL = {
    "all write one value": ([write("%t", "%t"), write("%t", "%t", "v")], [*range(128), *[0] * 129]),
    "in place": ([read("%i"), "%y = add i32 %x, 3", write("%i", "%y")], [*[3] * 256, 0]),
    "within a wave": ([write("%i", "%i"), read("%lane"), write("%i", "%x", "v")], [*THREAD ^ 1, 0]),
    "across barriers": (
        [write("%i", "%i"), BARRIER, read("%wave"), SIGNAL, WAIT, write("%i", "%x", "v")],
        [*THREAD ^ 64, 0],
    ),
    "atomics": ([ADD], [*[0] * 256, 256]),
    "one exchange succeeds": (
        [
            SWAP_IN_SEVEN,
            "%won = extractvalue { i32, i1 } %pair, 1",
            "%x = zext i1 %won to i32",
            write("%i", "%x"),
        ],
        [1, *[0] * 255, 7],
    ),
    "handing over": ([write("%i", "%i"), RELEASE, ADD, ACQUIRE, LAST_READS], [*THREAD % 128, 256]),
}


@pytest.mark.parametrize("name", LEGAL)
def test_no_race(name):
    lines, expected = LEGAL[name]
    assert launch(*lines).tolist() == expected
