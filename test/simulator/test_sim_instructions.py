"""Single instructions and control flow, against values worked out without the simulator."""

import ml_dtypes
import numpy as np
import pytest
from handwritten import load, per_thread, run, store
from hypothesis import given, settings
from hypothesis import strategies as st

from layout_passes.host.errors import KernelFault, UnsupportedError
from layout_passes.simulator.device import scheduler

LANE = np.arange(64)


def _signed(value, bits):
    return value - (1 << bits) if value >> (bits - 1) else value


def _towards_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_OPS = {
    "add": lambda a, b, n: a + b,
    "sub": lambda a, b, n: a - b,
    "mul": lambda a, b, n: a * b,
    "udiv": lambda a, b, n: a // b,
    "urem": lambda a, b, n: a % b,
    "sdiv": lambda a, b, n: _towards_zero(_signed(a, n), _signed(b, n)),
    "srem": lambda a, b, n: _signed(a, n) - _signed(b, n) * _towards_zero(_signed(a, n), _signed(b, n)),
    "xor": lambda a, b, n: a ^ b,
    "shl": lambda a, b, n: a << b,
    "lshr": lambda a, b, n: a >> b,
    "ashr": lambda a, b, n: _signed(a, n) >> b,
}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(INTEGER_OPS)), st.sampled_from([4, 8, 16, 24, 32, 48, 64, 128]), st.data())
def test_integers_wrap_at_their_width(op, bits, data):
    a = data.draw(st.integers(0, 2**bits - 1))
    b = data.draw(st.integers(0, bits - 1) if "sh" in op else st.integers(1, 2**bits - 1))
    body = f"""%r = {op} i{bits} {a}, {b}
        store i{bits} %r, ptr addrspace(1) %out"""
    result = run(body, threads=1, out=np.zeros(16, np.uint8))
    assert int.from_bytes(result.tobytes(), "little") == INTEGER_OPS[op](a, b, bits) % 2**bits


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("llvm.smax.i32(i32 -5, i32 3)", 3),
        ("llvm.umax.i32(i32 -5, i32 3)", -5),
        ("llvm.abs.i32(i32 -5, i1 false)", 5),
        ("llvm.ctlz.i32(i32 256, i1 false)", 23),
        ("llvm.cttz.i32(i32 0, i1 false)", 32),
        ("llvm.bswap.i32(i32 16909060)", 0x04030201),
        ("llvm.fshl.i32(i32 1, i32 -2147483648, i32 1)", 3),
        ("llvm.usub.sat.i32(i32 2, i32 5)", 0),
        ("llvm.smulh.i32(i32 -2147483648, i32 6)", -3),
        ("llvm.umulh.i32(i32 -2147483648, i32 6)", 3),
        ("llvm.sshl.sat.i32(i32 -3, i32 31)", -(2**31)),
        ("llvm.ushl.sat.i32(i32 3, i32 31)", -1),
        ("llvm.vector.reduce.smin.v2i32(<2 x i32> <i32 4, i32 -4>)", -4),
        # Bytes 0x07..0x04 and 0x03..0x00, picked by 0x0c 0x07 0x00 0x05.
        ("llvm.amdgcn.perm(i32 117835012, i32 50462976, i32 201785349)", 0x00070005),
        ("llvm.amdgcn.sdot4(i32 -1, i32 16909060, i32 1, i1 false)", -9),
        ("llvm.amdgcn.udot4(i32 -1, i32 16909060, i32 1, i1 false)", 2551),
        ("llvm.amdgcn.sudot4(i1 true, i32 -1, i1 false, i32 255, i32 0, i1 false)", -255),
    ],
)
def test_integer_intrinsics(call, expected):
    assert per_thread(f"%r = call i32 @{call}", threads=1) == [expected]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("call float @llvm.maxnum.f32(float +qnan, float -inf)", -np.inf),
        ("call float @llvm.maximum.f32(float +qnan, float 1.0)", np.nan),
        ("call float @llvm.amdgcn.exp2.f32(float -1.300000e+02)", 0.0),
        ("call float @llvm.exp2.f32(float -1.300000e+02)", 2.0**-130),
        ("call float @llvm.amdgcn.log.f32(float 8.0)", 3.0),
        ("call float @llvm.fma.f32(float f0x3F800001, float f0x3F800001, float f0xBF800002)", 2.0**-46),
        ("call float @llvm.ldexp.f32.i32(float 3.0, i32 -1)", 1.5),
        ("fpext half 0xH3C00 to float", 1.0),
        ("fpext bfloat f0xC000 to float", -2.0),
        ("fadd float 0x3FF8000000000000, -0.0", 1.5),
        ("sitofp i1 true to float", -1.0),
    ],
)
def test_floats(instruction, expected):
    result = run(f"%r = {instruction}\n{store('%r', 'float')}", threads=1, out=np.zeros(1, np.float32))
    np.testing.assert_array_equal(result, np.float32(expected))


def test_pkrtz_rounds_towards_zero_and_never_to_infinity():
    body = "%r = call <2 x half> @llvm.amdgcn.cvt.pkrtz(float -1.0009, float 1.0e6)\n"
    body += store("%r", "<2 x half>")
    assert run(body, threads=1, out=np.zeros(2, np.float16)).tolist() == [-1.0, 65504.0]


@pytest.mark.parametrize(
    ("target", "dtype"), [("gfx942", ml_dtypes.float8_e4m3fnuz), ("gfx1201", ml_dtypes.float8_e4m3fn)]
)
def test_fp8_conversions_use_the_targets_format(target, dtype):
    packed = "%p = call i32 @llvm.amdgcn.cvt.pk.fp8.f32(float 1.3, float -20.0, i32 0, i1 true)"
    narrow = run(f"{packed}\n{store('%p')}", target, threads=1, out=np.zeros(4, dtype))
    assert narrow.astype(float).tolist() == [0, 0, 1.25, -20]
    body = f"{packed}\n%r = call float @llvm.amdgcn.cvt.f32.fp8(i32 %p, i32 3)\n{store('%r', 'float')}"
    assert run(body, target, threads=1, out=np.zeros(1, np.float32)) == [-20]


def test_scaled_fp8_conversions_divide_then_multiply():
    body = f"""
        %p = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.f32(<2 x i16> undef, float 8.0, float 1200.0, float 4.0, i1 false)
        %w = bitcast <2 x i16> %p to i32
        %r = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp8(i32 %w, float 2.0, i1 false)
        {store("%r", "<2 x float>")}"""  # noqa: E501
    assert run(body, "gfx950", threads=1, out=np.zeros(2, np.float32)).tolist() == [4, 576]


def _dpp(control, rows=15, zero="false"):
    return (
        f"call i32 @llvm.amdgcn.update.dpp.i32(i32 -7, i32 %t, i32 {control}, i32 {rows}, i32 15, i1 {zero})"
    )


@pytest.mark.parametrize(
    ("target", "instruction", "expected"),
    [
        ("gfx942", "call i32 @llvm.amdgcn.ds.swizzle(i32 %t, i32 16415)", LANE ^ 16),
        ("gfx942", "call i32 @llvm.amdgcn.ds.swizzle(i32 %t, i32 32795)", LANE ^ 3),
        ("gfx942", "call i32 @llvm.amdgcn.ds.bpermute(i32 20, i32 %t)", LANE * 0 + 5),
        ("gfx942", "call i32 @llvm.amdgcn.readlane.i32(i32 %t, i32 63)", LANE * 0 + 63),
        ("gfx942", "call i32 @llvm.amdgcn.mbcnt.lo(i32 -1, i32 0)", np.minimum(LANE, 32)),
        ("gfx942", _dpp(0xB1), LANE ^ 1),
        ("gfx942", _dpp(0x111), np.where(LANE % 16, LANE - 1, -7)),
        ("gfx942", _dpp(0x101, zero="true"), np.where(LANE % 16 < 15, LANE + 1, 0)),
        ("gfx942", _dpp(0x142, rows=10), np.repeat([-7, 15, -7, 47], 16)),
        (
            "gfx1100",
            "call i32 @llvm.amdgcn.permlanex16.i32(i32 0, i32 %t, i32 1985229328, i32 -19088744, i1 true, i1 false)",  # noqa: E501
            LANE[:32] ^ 16,
        ),
    ],
)
def test_cross_lane(target, instruction, expected):
    assert per_thread(f"%r = {instruction}", target).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("row", "member", "starts"),
    [
        (16, 0, [0, 100, 32, 132]),
        (16, 1, [16, 116, 48, 148]),
        (32, 0, [0, 16, 100, 116]),
        (32, 1, [32, 48, 132, 148]),
    ],
)
def test_row_swaps(row, member, starts):
    body = f"""%other = add i32 %t, 100
        %pair = call {{ i32, i32 }} @llvm.amdgcn.permlane{row}.swap(i32 %t, i32 %other, i1 false, i1 false)
        %r = extractvalue {{ i32, i32 }} %pair, {member}"""
    assert per_thread(body, "gfx950").tolist() == (np.repeat(starts, 16) + LANE % 16).tolist()


def test_votes_see_only_the_active_lanes_of_their_own_wave():
    body = """%lane = and i32 %t, 31
        %late = icmp ugt i32 %lane, 27
        br i1 %late, label %vote, label %end
        vote:
        %bits = call i32 @llvm.amdgcn.ballot.i32(i1 true)
        %top = lshr i32 %bits, 24
        %leader = call i32 @llvm.amdgcn.readfirstlane.i32(i32 %t)
        %sum = add i32 %top, %leader
        br label %end
        end:
        %r = phi i32 [ %sum, %vote ], [ 0, %entry ]"""
    expected = [0] * 28 + [0xF0 + 28] * 4 + [0] * 28 + [0xF0 + 60] * 4
    assert per_thread(body, "gfx1100", threads=64).tolist() == expected


def test_divergent_nested_loops_with_a_continue():
    body = """br label %outer
        outer:
        %a = phi i32 [ 0, %entry ], [ %a1, %skip ], [ %a1, %latch ]
        %sum = phi i32 [ 0, %entry ], [ %sum, %skip ], [ %r, %latch ]
        %a1 = add i32 %a, 1
        %mix = add i32 %a, %i
        %kind = urem i32 %mix, 3
        switch i32 %kind, label %inner [
          i32 0, label %skip
        ]
        skip:
        br label %outer
        inner:
        %b = phi i32 [ 0, %outer ], [ %b1, %inner ]
        %part = phi i32 [ %sum, %outer ], [ %r, %inner ]
        %r = add i32 %part, %a1
        %b1 = add i32 %b, 1
        %more = icmp ult i32 %b1, %kind
        br i1 %more, label %inner, label %latch
        latch:
        %again = icmp ult i32 %a1, %i
        br i1 %again, label %outer, label %end
        end:"""

    def expected(thread):
        step = total = 0
        while True:
            kind, step = (step + thread) % 3, step + 1
            total += kind * step
            if kind and step >= thread:
                return total

    assert per_thread(body, threads=40, groups=3).tolist() == [expected(thread) for thread in range(120)]


def test_private_memory_is_separate_for_each_thread():
    body = """%array = alloca [4 x i32], align 4, addrspace(5)
        call void @llvm.memset.p5.i64(ptr addrspace(5) %array, i8 0, i64 16, i1 false)
        %index = and i32 %i, 3
        %at = getelementptr [4 x i32], ptr addrspace(5) %array, i32 0, i32 %index
        store i32 %i, ptr addrspace(5) %at
        %third = getelementptr i8, ptr addrspace(5) %array, i32 8
        %r = load i32, ptr addrspace(5) %third"""
    assert per_thread(body, groups=2).tolist() == [i if i % 4 == 2 else 0 for i in range(128)]


DESCRIBE = "call ptr addrspace(7) @llvm.amdgcn.make.buffer.rsrc.p7.p1"


def test_a_buffer_load_zeroes_each_dword_that_is_not_wholly_in_range():
    body = f"""%b = {DESCRIBE}(ptr addrspace(1) %x, i16 0, i64 14, i32 0)
        %shifted = sub i32 %t, 1
        %at = getelementptr <4 x i16>, ptr addrspace(7) %b, i32 %shifted
        %r = load <4 x i16>, ptr addrspace(7) %at
        {store("%r", "<4 x i16>")}"""
    result = run(body, threads=4, x=np.arange(1, 8, dtype=np.int16), out=np.ones((4, 4), np.int16))
    assert result.tolist() == [[0, 0, 0, 0], [1, 2, 3, 4], [5, 6, 0, 0], [0, 0, 0, 0]]


def test_a_buffer_store_out_of_range_is_dropped():
    body = """%b = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1(ptr addrspace(1) %out, i16 0, i64 8, i32 0)
        %offset = mul i32 %t, 4
        call void @llvm.amdgcn.raw.ptr.buffer.store.i32(i32 9, ptr addrspace(8) %b, i32 %offset, i32 0, i32 0)"""  # noqa: E501
    assert run(body, out=np.zeros(4, np.int32)).tolist() == [9, 9, 0, 0]


def test_masked_accesses_leave_the_memory_beyond_alone():
    body = """%mask = icmp ult <4 x i32> <i32 0, i32 1, i32 2, i32 3>, splat (i32 3)
        %v = call <4 x i32> @llvm.masked.load.v4i32.p1(ptr addrspace(1) align 4 %x, <4 x i1> %mask, <4 x i32> splat (i32 8))
        %w = shufflevector <4 x i32> %v, <4 x i32> poison, <4 x i32> <i32 3, i32 2, i32 1, i32 0>
        call void @llvm.masked.store.v4i32.p1(<4 x i32> %w, ptr addrspace(1) align 4 %out, <4 x i1> %mask)"""  # noqa: E501
    assert run(body, x=np.array([1, 2, 3], np.int32), out=np.zeros(3, np.int32)).tolist() == [8, 3, 2]


def test_atomics_take_every_lane_into_account():
    body = """%bin = and i32 %i, 1
        %at = getelementptr i32, ptr addrspace(1) %out, i32 %bin
        %old = atomicrmw add ptr addrspace(1) %at, i32 %i syncscope("agent") monotonic, align 4"""
    assert run(body, groups=2, out=np.zeros(2, np.int32)).tolist() == [
        sum(range(0, 128, 2)),
        sum(range(1, 128, 2)),
    ]


def test_a_transposing_read_gives_each_lane_a_column():
    body = f"""{load("x", "<4 x i16>")}
        %at = getelementptr <4 x i16>, ptr addrspace(3) @lds, i32 %t
        store <4 x i16> %x.value, ptr addrspace(3) %at, align 8
        %r = call <4 x i16> @llvm.amdgcn.ds.read.tr16.b64.v4i16(ptr addrspace(3) %at)
        {store("%r", "<4 x i16>")}"""
    tiles = np.arange(256, dtype=np.int16).reshape(4, 4, 16)
    result = run(body, "gfx950", x=tiles, out=np.zeros((4, 16, 4), np.int16))
    assert (result == tiles.swapaxes(1, 2)).all()


def test_empty_inline_assembly_and_hints_change_nothing():
    body = """%r = call i32 asm sideeffect "", "=v,0,~{memory}"(i32 %t)
        call void @llvm.amdgcn.s.setprio(i16 1)
        call void @llvm.amdgcn.sched.group.barrier(i32 8, i32 1, i32 0)
        call void @llvm.amdgcn.iglp.opt(i32 0)"""
    assert per_thread(body).tolist() == LANE.tolist()


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("%r = call i32 @llvm.amdgcn.s.getreg(i32 0)", "llvm.amdgcn.s.getreg"),
        ("%r = va_arg ptr %t, i32", "va_arg"),
        ('%r = call i32 asm "v_mov_b32 $0, 1", "=v"()', "v_mov_b32"),
    ],
)
def test_an_unknown_instruction_is_named(line, name):
    with pytest.raises(UnsupportedError, match=f"does not know .*`{name}`"):
        per_thread(line)


def test_an_endless_loop_is_a_fault(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_BLOCK_VISITS", 100)
    with pytest.raises(KernelFault, match="the loop through %again is still running after 100 blocks"):
        run(f"br label %again\nagain:\n{store(1)}\nbr label %again\nend:", out=np.zeros(64, np.int32))


def test_an_endless_loop_that_changes_nothing_is_found_at_once():
    with pytest.raises(
        KernelFault, match=r"the loop through %again .* nothing changes what it tests"
    ) as raised:
        run("br label %again\nagain:\nbr label %again\nend:", out=np.zeros(1))
    assert raised.value.kind == "hang"
