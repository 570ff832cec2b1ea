"""Counts, against figures worked out by hand and against the code object."""

import math
import re
from collections import Counter

import numpy as np
import pytest
from handwritten import prepare

from layout_passes.pipelines import CompileOptions
from layout_passes.pipelines.running.runnable import compile_runnable
from layout_passes.pipelines.source import read_source
from layout_passes.simulator.assembly import occupancy, shared_instructions
from layout_passes.simulator.counting.banks import BankRequest, as_issued, cycles, phases_of
from layout_passes.simulator.counting.profile import profile
from layout_passes.simulator.targets import TARGETS

LANES = np.arange(64)[None]
EVERY_LANE = np.ones((1, 64), bool)


@pytest.mark.parametrize(
    ("target", "width", "addresses", "expected"),
    [
        ("gfx942", 4, 4 * LANES, (2, 2)),
        ("gfx942", 4, 0 * LANES, (2, 2)),  # Equal addresses are broadcast.
        ("gfx942", 2, 2 * LANES, (2, 2)),  # So are the halves of a word.
        ("gfx942", 4, 128 * LANES, (64, 2)),
        ("gfx950", 4, 128 * LANES, (32, 1)),
        ("gfx942", 8, 16 * LANES, (8, 4)),
        ("gfx942", 16, 16 * LANES, (8, 8)),
        # Lanes 0-3 and 20-23 share a phase, so this conflicts though every run of eight lanes would not.
        ("gfx942", 16, 16 * (LANES ^ (LANES >> 2 & 4)), (16, 8)),
        ("gfx1201", 16, 16 * (LANES ^ (LANES >> 2 & 4))[:, :32], (4, 4)),
    ],
)
def test_bank_conflicts(target, width, addresses, expected):
    phases = phases_of(TARGETS[target], "read", width, addresses.size)
    assert cycles(addresses, EVERY_LANE[:, : addresses.size], width, phases) == expected


def test_phases_cover_each_lane_once():
    for name, target in TARGETS.items():
        for phases in target.phases.values():
            assert sorted(sum(phases.lanes, ())) == list(range(64 if name.startswith("gfx9") else 32))


def test_accesses_are_joined_and_split_as_the_assembly_has_them():
    halves = [BankRequest(16 * LANES + 8, 8, 8), BankRequest(16 * LANES, 8, 16)]
    (joined,) = as_issued(halves, Counter({16: 1}), EVERY_LANE)
    assert (joined.size, joined.addresses[0, 1]) == (16, 16)
    pieces = as_issued([BankRequest(16 * LANES, 16, 8)], Counter({8: 2}), EVERY_LANE)
    assert [(piece.size, piece.addresses[0, 1]) for piece in pieces] == [(8, 16), (8, 24)]


@pytest.mark.parametrize(
    ("target", "waves", "registers", "shared_bytes", "expected"),
    [
        ("gfx942", 4, 128, 0, 4),
        ("gfx942", 4, 169, 0, 2),
        ("gfx942", 4, 64, 40000, 1),
        ("gfx950", 4, 64, 40000, 4),
        ("gfx942", 1, 64, 30000, 0.5),
        ("gfx1100", 4, 144, 0, 10),
        ("gfx1102", 4, 144, 0, 7),
        ("gfx908", 4, 84, 0, 3),
        ("gfx1201", 4, 96, 42496, 3),
    ],
)
def test_occupancy(target, waves, registers, shared_bytes, expected):
    wave_size = 64 if target.startswith("gfx9") else 32
    assert occupancy(TARGETS[target], wave_size, waves, registers, shared_bytes) == expected


def test_the_assembly_gives_widths_and_loops():
    lines = ["k:", "ds_write2_b64 v0", ".LBB0_1:", "ds_read_b64_tr_b16 v0", "ds_bpermute_b32 v0"]
    lines += ["s_cbranch_scc1 .LBB0_1", "ds_load_u16_d16_hi v0", "s_endpgm", ".Lfunc_end0:", "ds_read_b32 v0"]
    found = shared_instructions("\n".join(lines), "k")
    expected = [("write", 16, 0), ("transposing read", 8, 1), ("read", 2, 0)]
    assert [(each.kind, each.size, each.loop_depth) for each in found] == expected


@pytest.mark.parametrize("tile", ["urem i32 %g, 64", "udiv i32 %g, {heads}"])
@pytest.mark.parametrize(("heads", "most"), [(20, 4096), (1000, 4096), (20, 32)])
def test_sampling_a_causal_grid(tile, heads, most):
    body = f"""%last = {tile.format(heads=heads)}
        br label %loop
        loop:
        %n = phi i32 [ 0, %entry ], [ %next, %loop ]
        %next = add i32 %n, 1
        %more = icmp ult i32 %n, %last
        br i1 %more, label %loop, label %end
        end:"""
    visits = profile(*prepare(body, threads=256, groups=heads * 64), most)
    assert visits.sampled == min(heads * 64, most)
    assert visits.waves[1] == pytest.approx(4 * heads * sum(range(1, 65)))


@pytest.mark.parametrize(
    ("inside", "limit", "matters"),
    [
        ("%y = add i32 %x.value, 1", "4", False),
        ("%y = call i32 @llvm.amdgcn.ds.swizzle(i32 %t, i32 31)", "4", True),
        ("%y = add i32 0, 9", "%merged", True),
    ],
)
def test_a_branch_on_data_matters_only_if_it_changes_a_count(inside, limit, matters):
    body = f"""br label %loop
        loop:
        %n = phi i32 [ 0, %entry ], [ %next, %join ]
        %x.value = load i32, ptr addrspace(1) %x
        %grew = icmp ne i32 %x.value, 0
        br i1 %grew, label %rescale, label %join
        rescale:
        {inside}
        br label %join
        join:
        %merged = phi i32 [ %y, %rescale ], [ 4, %loop ]
        %next = add i32 %n, 1
        %more = icmp ult i32 %next, {limit}
        br i1 %more, label %loop, label %end
        end:"""
    visits = profile(*prepare(body, groups=100, x=np.ones(1, np.int32)))
    assert (visits.depends_on_data, visits.sampled) == (matters, 32 if matters else 100)
    assert visits.waves[1] == pytest.approx(400 if limit == "4" else 900)


@pytest.mark.parametrize("target", ["gfx908", "gfx942", "gfx950", "gfx1100", "gfx1201"])
@pytest.mark.search
def test_full_size_attention(samples, target):
    options = CompileOptions(target=target, configs="iree")
    runnable, result = compile_runnable(read_source(samples / "sdxl_attention.mlir"), options)
    (counts,) = runnable.count()
    assert counts.mma_flops == 4 * 20 * 4096 * 4096 * 64
    assert counts.global_write_bytes == 20 * 4096 * 64 * 2

    # The kernel has one loop, over 64 tiles of keys, so the assembly alone gives every total.
    (assembly,) = (data.decode() for name, data in result.intermediates.items() if name.endswith(".rocmasm"))
    loop = re.search(r"^(\.LBB\w+):$.*?s_cbranch\w+ \1$", assembly, re.DOTALL | re.MULTILINE)[0]
    waves = math.prod(counts.grid) * counts.resources.workgroup_threads // counts.resources.wave_size

    def executed(pattern):
        return waves * (len(re.findall(pattern, assembly)) + 63 * len(re.findall(pattern, loop)))

    assert counts.shared_reads.total == executed(r"\tds_(read|load)")
    assert counts.shared_writes.total == executed(r"\tds_(write|store)")
    assert counts.mma_instructions == executed(r"\tv_(mfma|wmma)")
    assert counts.barriers == executed(r"\ts_barrier(_wait)?\s")
    assert (counts.bpermutes, counts.swizzles) == (executed(r"\tds_bpermute"), executed(r"\tds_swizzle"))
    for moved in (counts.shared_reads, counts.shared_writes):
        assert moved.bytes == pytest.approx(moved.bytes_in_ir, rel=0.1)
        assert moved.cycles >= moved.conflict_free_cycles > 0

    # The code object's metadata is MessagePack: a key, then a number of one or two bytes.
    (code_object,) = (data for name, data in result.intermediates.items() if name.endswith(".hsaco"))
    packed = code_object.partition(b".vgpr_count")[2]
    stated = {0xCC: packed[1], 0xCD: int.from_bytes(packed[1:3])}.get(packed[0], packed[0])
    assert counts.resources.vector_registers == stated
