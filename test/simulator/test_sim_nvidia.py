"""The instructions of sm_80, against the PTX ISA's own formulas and pseudo-code, one lane at a time."""

import math
from fractions import Fraction

import handwritten_ptx as ptx
import ml_dtypes
import numpy as np
import pytest
from handwritten_ptx import BARRIER, fault_of, get, members, operands, per_thread, put, run, struct

from layout_passes.host.errors import UnsupportedError

LANES = range(32)


def a_place(lane, i, bits, depth):
    """The row and column of a lane's element `i`, from "Matrix Fragments for mma.m16n8k..."."""
    group, thread = lane >> 2, lane % 4
    if bits == 32:
        return group + 8 * (i in (1, 3)), thread + 4 * (i in (2, 3))
    if bits == 8:
        return group + 8 * (not (0 <= i < 4 or 8 <= i < 12)), thread * 4 + (i & 3) + 16 * (i >= 8)
    return group + 8 * (not (0 <= i < 2 or 4 <= i < 6)), thread * 2 + (i & 1) + 8 * (i >= 4)


def b_place(lane, i, bits):
    group, thread = lane >> 2, lane % 4
    rows = {
        32: thread + 4 * i,
        16: thread * 2 + (i & 1) + 8 * (i >= 2),
        8: thread * 4 + (i & 3) + 16 * (i >= 4),
    }
    return rows[bits], group


def c_place(lane, i):
    return (lane >> 2) + 8 * (i >= 2), lane % 4 * 2 + (i & 1)


@pytest.mark.parametrize(
    ("name", "element", "register", "sums"),
    [
        ("m16n8k16.row.col.f32.f32", np.float16, "<2 x half>", "float"),
        ("m16n8k16.row.col.f16.f16", np.float16, "<2 x half>", "<2 x half>"),
        ("m16n8k8.row.col.f32.f32", np.float16, "<2 x half>", "float"),
        ("m16n8k16.row.col.bf16", ml_dtypes.bfloat16, "i32", "float"),
        ("m16n8k8.row.col.tf32", np.float32, "i32", "float"),
        ("m16n8k32.row.col.s8", np.int8, "i32", "i32"),
    ],
)
def test_mma(name, element, register, sums):
    depth, bits = int(name[6:].partition(".")[0]), 8 * np.dtype(element).itemsize
    generator = np.random.default_rng(0)
    a, b, c = (generator.integers(-5, 6, shape) for shape in ((16, depth), (depth, 8), (16, 8)))
    sum_type = {"float": np.float32, "i32": np.int32, "<2 x half>": np.float16}[sums]
    held = {
        "a": np.array([[a[a_place(n, i, bits, depth)] for i in range(depth // 2)] for n in LANES], element),
        "b": np.array([[b[b_place(n, i, bits)] for i in range(depth // 4)] for n in LANES], element),
        "c": np.array([[c[c_place(n, i)] for i in range(4)] for n in LANES], sum_type),
    }
    given = [
        (key, held[key][0].nbytes // 4, type)
        for key, type in zip("abc", (register, register, sums), strict=True)
    ]
    count = given[2][1]
    taken_apart, results = members("d", count, sums)
    call = f"%d = call {struct(count, sums)} @llvm.nvvm.mma.{name}({', '.join(operands(*x) for x in given)})"
    body = "\n".join([*(get(*each) for each in given), call, taken_apart, put("out", results, sums)])
    result = run(body, **held, out=np.zeros((32, 4), sum_type))
    assert result.tolist() == [[(a @ b + c)[c_place(n, i)] for i in range(4)] for n in LANES]


# Each lane points to a row of its own, and not in order.
ROW_OF_LANE = """%scaled = mul i32 %lane, 5
    %row = and i32 %scaled, 31
    %pointer = getelementptr [16 x i8], ptr addrspace(3) @lds, i32 %row"""


def fragments(memory, count, is_transposed):
    """By (lane, matrix, half): four lanes hold a row of each matrix, or of its transpose."""
    matrices = memory[[5 * lane % 32 for lane in range(8 * count)]].reshape(count, 8, 8)
    matrices = matrices.swapaxes(1, 2) if is_transposed else matrices
    return np.array([[each[n // 4, n % 4 * 2 :][:2] for each in matrices] for n in LANES])


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("form", ["", ".trans"])
def test_ldmatrix_and_stmatrix(count, form):
    memory = np.arange(1, 257, dtype=np.uint16).reshape(32, 8)
    held, name = fragments(memory, count, bool(form)), f"matrix.sync.aligned.m8n8.x{count}{form}.b16.p3"
    taken_apart, results = members("m", count, "i32") if count > 1 else ("", ["%m"])
    type = struct(count, "i32") if count > 1 else "i32"
    load = f"%m = call {type} @llvm.nvvm.ld{name}(ptr addrspace(3) %pointer)"
    filling = [ptx.moving("x", 512, 32, to_shared=True), ROW_OF_LANE]
    loaded = run("\n".join([*filling, load, taken_apart, put("out", results)]), x=memory, out=0 * held)
    assert (loaded == held).all()

    store = f"call void @llvm.nvvm.st{name}(ptr addrspace(3) %pointer, {operands('held', count)})"
    body = "\n".join([*filling, get("held", count), store, ptx.moving("out", 512, 32, to_shared=False)])
    stored = run(body, x=0 * memory, held=held, out=0 * memory)
    is_pointed_to = np.isin(np.arange(32), [5 * lane % 32 for lane in range(8 * count)])
    assert (stored == memory * is_pointed_to[:, None]).all()


def shuffle_source(mode, lane, b, c):
    clamp, segment = c & 31, c >> 8 & 31
    lowest, highest = lane & segment, (lane & segment) | (clamp & ~segment)
    j = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lowest | (b & ~segment)}[mode]
    return j if (j >= highest if mode == "up" else j <= highest) else lane


@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
@pytest.mark.parametrize(("b", "width"), [(1, 32), (5, 32), (3, 8), (11, 8)])
def test_shuffle(mode, b, width):
    c = (32 - width) << 8 | (0 if mode == "up" else 31)
    result = per_thread(
        f"%r = call i32 @llvm.nvvm.shfl.sync.{mode}.i32(i32 -1, i32 %t, i32 {b}, i32 {c})", 64
    )
    assert result.tolist() == [start + shuffle_source(mode, n, b, c) for start in (0, 32) for n in LANES]


@pytest.mark.parametrize(
    ("mode", "by_warp"),
    [("any", [1, 1, 0]), ("all", [1, 0, 0]), ("uni", [1, 0, 1]), ("ballot", [-1, 255, 0])],
)
def test_vote(mode, by_warp):
    type = "i32" if mode == "ballot" else "i1"
    body = f"""%low = icmp ult i32 %t, 40
        %vote = call {type} @llvm.nvvm.vote.{mode}.sync(i32 -1, i1 %low)
        %r = {"freeze i32 %vote" if mode == "ballot" else "zext i1 %vote to i32"}"""
    assert (per_thread(body, 96) == np.repeat(by_warp, 32)).all()


@pytest.mark.parametrize(
    "election",
    [
        "@llvm.nvvm.elect.sync(i32 -1)",
        'asm sideeffect "elect.sync $0|$1, 0xFFFFFFFF;", "=r,=b"()',
    ],
)
def test_one_lane_of_each_warp_is_elected(election):
    body = (
        f"%e = call {{ i32, i1 }} {election}\n%p = extractvalue {{ i32, i1 }} %e, 1\n%r = zext i1 %p to i32"
    )
    assert per_thread(body, 96).reshape(3, 32).sum(axis=1).tolist() == [1, 1, 1]


COMMIT = "call void @llvm.nvvm.cp.async.commit.group()"
PLACES = """%from = getelementptr [16 x i8], ptr addrspace(1) %x, i32 %t
    %to = getelementptr [16 x i8], ptr addrspace(3) @lds, i32 %t
    %later = getelementptr i8, ptr addrspace(3) %to, i32 4096
    %other = xor i32 %t, 32
    %theirs = getelementptr [16 x i8], ptr addrspace(3) @lds, i32 %other"""
WORDS = np.arange(1, 257, dtype=np.int32)


def copy(target):
    pointers = f"ptr addrspace(3) {target}, ptr addrspace(1) %from"
    return f"call void @llvm.nvvm.cp.async.cg.shared.global.16({pointers})"


def wait(spared):
    return f"call void @llvm.nvvm.cp.async.wait.group(i32 {spared})"


@pytest.mark.parametrize(
    "call",
    [
        "@llvm.nvvm.cp.async.cg.shared.global.16.s",
        'asm sideeffect "cp.async.cg.shared.global [$0], [$1], 16, $2;", "r,l,r"',
    ],
)
def test_cp_async_reads_only_its_source_size_and_fills_with_zeros(call):
    """The last lanes point past the buffer, and read nothing."""
    body = f"""{PLACES}
        %size = call i32 @llvm.usub.sat.i32(i32 16, i32 %t)
        call void {call}(ptr addrspace(3) %to, ptr addrspace(1) %from, i32 %size)
        call void @llvm.nvvm.cp.async.wait.all()
        {ptx.moving("out", 512, 32, to_shared=False)}"""
    source = np.random.default_rng(0).integers(1, 256, (16, 16), np.uint8)
    result = run(body, x=source, out=np.ones((32, 16), np.uint8))
    assert result.tolist() == [[source[t, n] if n < 16 - t else 0 for n in range(16)] for t in LANES]


# A named barrier anywhere makes the simulator order a kernel by clocks, which must give the same verdicts.
@pytest.mark.parametrize("extra", ["", "call void @llvm.nvvm.barrier.cta.sync.aligned.count(i32 1, i32 64)"])
@pytest.mark.parametrize(
    ("steps", "read", "is_right"),
    [
        ([COMMIT, wait(0)], "%to", True),
        ([COMMIT, wait(0), BARRIER], "%theirs", True),
        ([COMMIT, copy("%later"), COMMIT, wait(1), BARRIER], "%theirs", True),
        ([COMMIT, COMMIT, wait(1)], "%to", True),
        ([COMMIT], "%to", False),
        ([wait(0)], "%to", False),
        ([COMMIT, wait(1), BARRIER], "%theirs", False),
        ([copy("%later"), COMMIT, wait(1)], "%to", False),
        ([COMMIT, wait(0)], "%theirs", False),
        ([COMMIT, BARRIER, wait(0)], "%theirs", False),
        ([COMMIT, ptx.only("ne i32 %lane, 7", wait(0)), BARRIER], "%theirs", False),
    ],
)
def test_a_copy_is_a_write_until_it_is_waited_for(extra, steps, read, is_right):
    body = "\n".join([extra, PLACES, copy("%to"), *steps, f"%r = load i32, ptr addrspace(3) {read}, align 4"])
    if is_right:
        assert (per_thread(body, 64, x=WORDS) == np.roll(WORDS[::4], 0 if read == "%to" else 32)).all()
    else:
        assert fault_of(body, 64, x=WORDS).kind == "race"


@pytest.mark.parametrize(
    "access",
    [
        "%v = load <4 x i32>, ptr addrspace(1) %from, align 16",
        "store <4 x i32> zeroinitializer, ptr addrspace(1) %from, align 16",
        copy("@lds"),
    ],
)
def test_a_misaligned_global_access(access):
    fault = fault_of(f"%from = getelementptr i32, ptr addrspace(1) %x, i32 %t\n{access}", x=WORDS)
    assert (fault.kind, fault.lane) == ("misaligned", 1) and "offset 4 of binding 0" in fault.cause


def test_generic_pointers_reach_private_and_shared_memory():
    body = """%stack = alloca [2 x i32], align 4
        %odd = and i32 %t, 1
        %slot = getelementptr i32, ptr %stack, i32 %odd
        store i32 %t, ptr %slot, align 4
        %mine = load i32, ptr %slot, align 4
        %word = getelementptr i32, ptr addrspacecast (ptr addrspace(3) @lds to ptr), i32 %t
        store i32 %mine, ptr %word, align 4
        %other = xor i32 %t, 1
        %next = getelementptr i32, ptr addrspace(3) @lds, i32 %other
        %r = load i32, ptr addrspace(3) %next, align 4"""
    assert (per_thread(body) == np.arange(32) ^ 1).all()


def test_dynamic_shared_memory_has_the_size_of_its_launch():
    fault = fault_of(f"store i32 0, {ptx.shared(ptx.SHARED_BYTES)}, align 4")
    assert fault.kind == "out-of-bounds" and f"holds {ptx.SHARED_BYTES} bytes" in fault.cause


@pytest.mark.parametrize(("code", "rounding"), [*enumerate(["zero", "nearest", "up", "down"])])
@pytest.mark.parametrize("name", ["fadd", "fmul", "fma"])
def test_directed_rounding(name, code, rounding):
    generator = np.random.default_rng(0)
    x = (generator.standard_normal((32, 3)) * 10.0 ** generator.integers(-12, 12, (32, 3))).astype(np.float32)
    call = f"%y = call float @llvm.nvvm.{name}.f32({operands('x', 2 + (name == 'fma'), 'float')}, i32 {code})"
    result = run(
        "\n".join([get("x", 3, "float"), call, put("out", ["%y"], "float")]), x=x, out=x[:, 0].copy()
    )
    for got, (a, b, c) in zip(result.tolist(), ([*map(Fraction, row)] for row in x.tolist()), strict=True):
        exact = {"fadd": a + b, "fmul": a * b, "fma": a * b + c}[name]
        ulp = Fraction(2) ** (math.frexp(math.nextafter(exact, 0))[1] - 24)
        to_whole = {"zero": math.trunc, "nearest": round, "up": math.ceil, "down": math.floor}[rounding]
        assert got == to_whole(exact / ulp) * ulp


@pytest.mark.parametrize(("name", "format"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_cvt_puts_its_first_operand_in_the_upper_half(name, format):
    x = np.random.default_rng(0).standard_normal((32, 2)).astype(np.float32)
    call = f'%r = call i32 asm "cvt.rn.{name}x2.f32 $0, $1, $2;", "=r,f,f"({operands("x", 2, "float")})'
    assert (
        per_thread(f"{get('x', 2, 'float')}\n{call}", x=x).view(format) == x[:, ::-1].astype(format).ravel()
    ).all()


@pytest.mark.parametrize(
    "function", [lambda a, b, c: a & b ^ c, lambda a, b, c: a & ~b | c, lambda a, b, c: ~(b | c) ^ a]
)
def test_lop3_computes_the_function_that_its_table_was_made_with(function):
    x = np.random.default_rng(0).integers(0, 1 << 32, (32, 3), np.uint32)
    table = function(0xF0, 0xCC, 0xAA) & 0xFF
    call = f'%r = call i32 asm "lop3.b32 $0, $1, $2, $3, {table};", "=r,r,r,r"({operands("x", 3, "i32")})'
    assert (per_thread(f"{get('x', 3, 'i32')}\n{call}", x=x).view(np.uint32) == function(*x.T)).all()


def test_prmt_picks_bytes_and_their_signs():
    low, high, selector = 0x33221100, 0x776655C4, 0xC471
    result = per_thread(f"%r = call i32 @llvm.nvvm.prmt(i32 {low}, i32 {high}, i32 {selector})")
    assert (result.view(np.uint32) == 0xFFC47711).all()


def test_ftz_flushes_a_subnormal_result():
    body = """%y = call float asm "ex2.approx{}.f32 $0, $1;", "=f,f"(float -130.0)
        %r = bitcast float %y to i32"""
    assert [per_thread(body.format(each)).view(np.float32)[0] for each in ("", ".ftz")] == [2.0**-130, 0]


def test_inline_ptx_with_registers_and_predicates_of_its_own():
    text = (
        "{ .reg .pred p, q; .reg .b32 x; setp.lt.s32 p, $1, 8; add.u32 x, $1, 100; selp.b32 $0, x, 7, p; "
        "setp.ne.u32 q, $1, 20; @!q mov.b32 $0, 0x2A; }"
    )
    result = per_thread(f'%r = call i32 asm "{text}", "=r,r"(i32 %t)')
    assert result.tolist() == [t + 100 if t < 8 else 42 if t == 20 else 7 for t in LANES]


@pytest.mark.parametrize(
    "call",
    [
        'asm sideeffect "barrier.cluster.arrive;", ""()',
        'asm sideeffect "AGAIN: bra AGAIN;", ""()',
        'asm sideeffect "mbarrier.arrive.relaxed.cta.shared.b64 _, [$0];", "r"(i32 0)',
        "@llvm.nvvm.griddepcontrol.wait()",
    ],
)
def test_what_is_not_modelled_is_refused(call):
    with pytest.raises(UnsupportedError, match="the simulator does not know"):
        run(f"call void {call}")
