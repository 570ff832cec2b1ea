"""The figures of loops that are short enough to work out by hand.

On gfx942 a vector instruction takes 4 cycles and an exp 16. `MFMA` takes 32, of which the last 28 are open.
"""

import pytest
from support.targets import AMD_TARGETS

from layout_passes.dialect.hardware import HARDWARE, bits_of
from layout_passes.simulator.hot_loop.figures import Latencies, LoopCounts, loop_figures

MFMA, WMMA = "v_mfma_f32_32x32x8_f16 a, b", "v_wmma_f32_16x16x16_f16 a, b"
ADD, EXP, PACKED = "v_add_f32_e32 v0, v1", "v_exp_f32_e32 v0, v1", "v_pk_mul_f32 v[0:1], v[2:3]"
READ, LOAD, BARRIER = "ds_read_b64 v0, v1", "buffer_load_dword v0, v1", "s_barrier"


def loop(*body, label=".LBB0_1"):
    return [f"{label}:", *body, f"s_cbranch_scc1 {label}"]


def skippable(*body, label):
    return [f"s_cbranch_vccz {label}", *body, f"{label}:"]


def files_of(kernels, target="gfx942", waves=4, registers=512, wave_size=None):
    """A code object's assembly. By default each SIMD has room for one wave."""
    wave_size = wave_size or HARDWARE[target].subgroup_size
    fields = {
        "max_flat_workgroup_size": waves * wave_size,
        "wavefront_size": wave_size,
        "vgpr_count": registers,
    }
    unused = (
        "sgpr_count vgpr_spill_count sgpr_spill_count group_segment_fixed_size private_segment_fixed_size"
    )
    fields |= dict.fromkeys(unused.split(), 0)
    lines = [f'\t.amdgcn_target "amdgcn-amd-amdhsa--{target}"']
    for number, (name, code) in enumerate(kernels.items()):
        indented = (line if line.endswith(":") else f"\t{line}" for line in code)
        lines += [f"{name}:", *indented, "\ts_endpgm", f".Lfunc_end{number}:"]
    lines += ["\t.amdgpu_metadata", "amdhsa.kernels:"]
    for name in kernels:
        lines += [f"  - .name: {name}", *(f"    .{key}: {value}" for key, value in fields.items())]
    return {"module.rocmasm": "\n".join(lines).encode()}


def figures(code, latencies=None, **options):
    return loop_figures(files_of({"k": code}, **options), latencies or Latencies())["k"]


def test_counts_are_scaled_to_1024_matrix_cycles():
    counts = figures(loop(MFMA, EXP, EXP, MFMA, READ, ADD)).counts
    assert counts == LoopCounts(64, 36 * 16, 16, (28 + 4) / 36, longest_bare_stretch=32, ping_pong=False)


def test_a_stretch_runs_on_into_the_next_trip():
    counts = figures(loop(EXP, ADD, MFMA, MFMA, EXP)).counts
    assert (counts.longest_bare_stretch, counts.hidden) == (36, 28 / 36)


def test_packed_f32_is_not_hidden_and_nor_is_what_follows_it():
    assert figures(loop(MFMA, ADD, PACKED, ADD, ADD)).counts.hidden == 1 / 4


@pytest.mark.parametrize(
    ("target", "instruction", "cycles", "open_cycles"),
    [  # From AMD's calculator, but for gfx950.
        ("gfx908", "v_mfma_f32_16x16x8bf16", 32, 24),
        ("gfx908", "v_mfma_i32_32x32x8i8", 64, 56),
        ("gfx90a", "v_mfma_f32_32x32x8bf16_1k", 64, 60),
        ("gfx90a", "v_mfma_f32_16x16x4f32", 32, 28),
        ("gfx90a", "v_mfma_f64_16x16x4f64", 32, 0),
        ("gfx942", "v_mfma_f32_16x16x4_f32", 32, 0),
        ("gfx942", "v_mfma_f32_16x16x8_xf32", 16, 12),
        ("gfx942", "v_mfma_f32_32x32x4_2b_f16", 64, 60),
        ("gfx942", "v_mfma_f32_4x4x4_16b_f16", 8, 4),
        ("gfx942", "v_mfma_f32_32x32x16_fp8_fp8", 32, 28),
        ("gfx942", "v_smfmac_f32_16x16x32_f16", 16, 8),
        ("gfx950", "v_mfma_f32_16x16x16_f16", 16, 8),
        ("gfx950", "v_mfma_f32_32x32x64_f8f6f4 a, b cbsz:1 blgp:1", 64, 56),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4 a, b op_sel_hi:[0,0,0] cbsz:4 blgp:4", 16, 8),
    ],
)
def test_the_cycles_of_a_matrix_instruction(target, instruction, cycles, open_cycles):
    counts = figures(loop(instruction, *[ADD] * 16), target=target).counts
    assert (counts.matrix_cycles, counts.hidden * 64) == (cycles, open_cycles)


def mnemonic_of(intrinsic, hardware):
    kind = intrinsic.lhs_type
    if kind.startswith("f8"):
        kind = "f8f6f4" if intrinsic.m * intrinsic.k > 512 else "fp8_fp8"
    elif kind == "i8" and hardware.matrix_op == "wmma":
        kind = "iu8"
    return f"v_{hardware.matrix_op}_f32_{intrinsic.m}x{intrinsic.n}x{intrinsic.k}_{kind}"


@pytest.mark.parametrize("target", AMD_TARGETS)
def test_the_fastest_instruction_of_each_width_runs_at_the_planners_peak_rate(target):
    hardware, fastest = HARDWARE[target], {}
    for each in hardware.intrinsics:
        cycles = figures(loop(mnemonic_of(each, hardware)), target=target, registers=64).counts.matrix_cycles
        bits = bits_of(each.lhs_type)
        fastest[bits] = max(fastest.get(bits, 0), 2 * each.m * each.n * each.k / cycles)
    rates = {bits: rate for bits, rate in hardware.flops_per_cycle if bits >= 8}  # fp4 has scaled ones only.
    # gfx908 has no i8 instruction that reaches its record's rate.
    assert fastest == rates | ({8: 256} if target == "gfx908" else {})


def test_the_hot_path_skips_a_mask_and_a_rescale_but_no_matrix_instruction():
    body = [MFMA, *skippable(ADD, ADD, label=".LBB0_2"), "s_cbranch_vccnz .LBB0_9", ".LBB0_3:", EXP]
    body += skippable(MFMA, ADD, label=".LBB0_4")
    out_of_line = ["s_endpgm", ".LBB0_9:", PACKED, "s_branch .LBB0_3"]
    prologue, last_step = [MFMA, MFMA, MFMA, READ], [EXP, MFMA, MFMA, MFMA]
    counts = figures([*prologue, *loop(*body), *last_step, *out_of_line]).counts
    assert (counts.matrix_cycles, counts.vector_cycles, counts.lds_instructions) == (64, 20 * 16, 0)


def test_two_hundred_branches_in_a_row():
    branches = [line for n in range(200) for line in skippable(EXP, label=f".LBB0_{n + 2}")]
    assert figures(loop(MFMA, ADD, *branches)).counts.longest_bare_stretch == 4


def test_the_innermost_loop_with_the_most_matrix_instructions_is_taken():
    masked, plain = loop(MFMA, MFMA, EXP, ADD, label=".LBB0_2"), loop(MFMA, MFMA, EXP, label=".LBB0_3")
    counts = figures(loop(MFMA, *masked, *plain, *loop(MFMA, label=".LBB0_4"))).counts
    assert (counts.matrix_cycles, counts.longest_bare_stretch) == (64, 16)


def test_a_loop_with_a_second_entry_and_one_with_a_long_branch():
    entered_twice = ["s_cbranch_scc0 .LBB0_2", *loop(ADD, ".LBB0_2:", MFMA)]
    far = [".LBB0_1:", MFMA, ADD, "s_cbranch_scc0 .LBB0_2", "s_getpc_b64 s[0:1]", ".Lpost_getpc0:"]
    far += ["s_add_u32 s0, s0, (.LBB0_1-.Lpost_getpc0)&4294967295", "s_setpc_b64 s[0:1]", ".LBB0_2:"]
    assert [figures(code).counts.vector_cycles for code in (entered_twice, far)] == [128, 128]


def test_each_kernel_has_figures_or_a_reason():
    kernels = {"plain": loop(ADD), "unrolled": [MFMA, *loop(ADD)], "attention": loop(MFMA, EXP)}
    found = loop_figures(files_of(kernels | {"matmul": loop(MFMA), "new": loop("v_mfma_f32_64x64x8_f16")}))
    assert found["attention"].estimates.matrix_use and found["attention"].left_out is None
    assert found["matmul"].counts and found["matmul"].estimates.matrix_use is None
    assert "no guide for a loop without a softmax" in found["matmul"].left_out
    assert {name: each.left_out for name, each in found.items() if not each.counts} == {
        "plain": "The kernel has no matrix instruction.",
        "unrolled": "The kernel's matrix instructions are in no loop.",
        "new": "The loop cannot be counted, as the rate of v_mfma_f32_64x64x8_f16 is not known.",
    }


@pytest.mark.parametrize(("wave_size", "vector_cycles"), [(32, 5), (64, 10)])
def test_rdna_hides_nothing_and_has_no_estimate_of_use(wave_size, vector_cycles):
    found = figures(loop(WMMA, EXP, ADD), target="gfx1100", registers=64, wave_size=wave_size)
    assert (found.counts.longest_bare_stretch, found.counts.hidden) == (vector_cycles, None)
    assert found.estimates.matrix_use is None and "do not overlap" in found.left_out


def test_a_read_stalls_unless_it_is_made_far_enough_ahead():
    # The read takes 16 cycles and arrives 64 later. Four MFMAs put the wait over 100 cycles after it.
    def stalls_in_a_trip(between, **latencies):
        body = [READ, *[MFMA] * between, "s_waitcnt lgkmcnt(0)", *[MFMA] * (8 - between)]
        return figures(loop(*body), Latencies(**latencies)).estimates.lds_stalls / 4

    assert [stalls_in_a_trip(0), stalls_in_a_trip(4), stalls_in_a_trip(4, lds=128)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("wait", "stalls"),
    [
        ("s_wait_dscnt 0x0", 1),
        ("s_wait_dscnt 0x1", 0),
        ("s_wait_loadcnt_dscnt 0x100", 1),
        ("s_wait_alu 0xfffd", 0),
    ],
)
def test_the_waits_of_rdna4(wait, stalls):
    found = figures(loop("ds_load_b64 v0, v1", wait, *[WMMA] * 8), target="gfx1201", registers=64)
    assert found.estimates.lds_stalls == stalls * 1024 / (8 * 16)


def test_a_lone_wave_uses_the_matrix_core_for_its_share_of_the_trip():
    # 4 cycles to issue the MFMA and 4 x 16 for the exps. The branch goes beside the last exp.
    assert figures(loop(MFMA, *[EXP] * 4)).estimates.matrix_use == pytest.approx(32 / 68)
    assert figures(loop(MFMA, EXP)).estimates.matrix_use == 1


def test_a_partial_wait_leaves_the_latest_loads_in_flight():
    def use(left, **latencies):
        body = [LOAD, f"s_waitcnt vmcnt({left})", *[MFMA, EXP] * 16]
        return figures(loop(*body), Latencies(**latencies)).estimates.matrix_use

    # Waited for at once, a load adds 16 + 500 cycles to the trip's 512, less the last MFMA's spare 20.
    assert use(0) == pytest.approx(512 / (512 + 516 - 20))
    assert use(1) > 0.97 and use(1, global_memory=2000) < 0.6


# Each half takes 256 cycles, and only one of them needs the matrix core.
HALVES = loop("s_setprio 1", *[MFMA] * 8, "s_setprio 0", BARRIER, *[EXP] * 14, BARRIER)


@pytest.mark.parametrize(
    "before",
    [
        skippable(BARRIER, label=".LBB0_5"),
        [READ, BARRIER, *skippable("s_waitcnt lgkmcnt(0)", BARRIER, label=".LBB0_5"), MFMA],
        ["s_cbranch_scc1 .LBB0_6", "s_branch .LBB0_5", ".LBB0_6:", BARRIER, "s_branch .LBB0_5", ".LBB0_5:"],
    ],
)
def test_ping_pong_lets_the_halves_take_turns(before):
    in_step = figures(HALVES, waves=8, registers=256)
    staggered = figures([*before, *HALVES, *skippable(BARRIER, label=".LBB0_7")], waves=8, registers=256)
    assert (in_step.counts.ping_pong, staggered.counts.ping_pong) == (False, True)
    # In step, two waves multiply for 512 cycles and then take 448 for their exps.
    assert in_step.estimates.matrix_use == pytest.approx(512 / (512 + 448), abs=0.02)
    assert staggered.estimates.matrix_use > 0.85


@pytest.mark.parametrize(
    ("code", "waves"),
    [
        ([BARRIER, *HALVES], 8),
        ([*skippable(LOAD, BARRIER, READ, label=".LBB0_5"), *HALVES], 8),
        ([*HALVES, *skippable(BARRIER, label=".LBB0_5")], 8),
        ([*skippable(BARRIER, label=".LBB0_5"), *loop(MFMA, EXP)], 8),
        ([*skippable(BARRIER, label=".LBB0_5"), *HALVES], 4),
    ],
    ids=["all pass it", "a prologue", "after the loop", "none in the loop", "one wave on a SIMD"],
)
def test_what_is_not_ping_pong(code, waves):
    assert not figures(code, waves=waves, registers=256).counts.ping_pong


def test_a_wave_of_higher_priority_gets_its_matrix_instruction_in_first():
    def use(priority):
        multiply = [f"s_setprio {priority}", *[MFMA] * 8, "s_setprio 1", BARRIER]
        code = [*skippable(BARRIER, label=".LBB0_5"), *loop(*multiply, EXP, *[ADD] * 56, BARRIER)]
        return figures(code, waves=8, registers=256).estimates.matrix_use

    assert use(priority=2) > 0.85 and use(priority=0) < 0.6
