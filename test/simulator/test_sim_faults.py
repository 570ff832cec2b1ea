"""Each kind of fault, beside the nearest kernel that is correct."""

import numpy as np
import pytest
from handwritten import BARRIER, RELEASE, SIGNAL, WAIT, load, per_thread, run, store

from layout_passes.host.errors import KernelFault

WRITE = """%mine = getelementptr i32, ptr addrspace(3) @lds, i32 %t
    store i32 %i, ptr addrspace(3) %mine, align 4"""
READ = """%partner = xor i32 %t, {}
    %theirs = getelementptr i32, ptr addrspace(3) @lds, i32 %partner
    %r = load i32, ptr addrspace(3) %theirs, align 4"""
OVERWRITE = "store i32 0, ptr addrspace(3) %mine, align 4"
OTHER_WAVE = READ.format(64)


def exchange(*lines, target="gfx942", groups=2, **arrays):
    return per_thread("\n".join(lines), target, threads=128, groups=groups, **arrays)


def fault_of(*lines, **options):
    with pytest.raises(KernelFault) as caught:
        exchange(*lines, **options)
    return caught.value


def test_a_barrier_orders_an_exchange():
    assert exchange(WRITE, BARRIER, OTHER_WAVE).tolist() == (np.arange(256) ^ 64).tolist()


def test_lanes_of_one_wave_need_no_barrier():
    assert exchange(WRITE, READ.format(1)).tolist() == (np.arange(256) ^ 1).tolist()


def test_a_race_names_the_kernel_workgroup_lanes_and_instructions():
    assert str(fault_of(WRITE, OTHER_WAVE)) == (
        "kernel kernel, workgroup (0, 0, 0), lane 0: shared-memory race: this lane reads byte 256 of @lds, "
        "and lane 64, of another wave, writes it with no barrier between them\n"
        "  the other access: store i32 %i, ptr addrspace(3) %mine, align 4\n"
        "  at: %r = load i32, ptr addrspace(3) %theirs, align 4"
    )


def test_overwriting_what_another_wave_may_still_read_is_a_race():
    assert fault_of(WRITE, BARRIER, OTHER_WAVE, OVERWRITE).kind == "race"
    exchange(WRITE, BARRIER, OTHER_WAVE, BARRIER, OVERWRITE)


def test_waves_may_write_one_address_only_with_one_value():
    read = "%r = load i32, ptr addrspace(3) @lds, align 4"
    assert exchange("store i32 %g, ptr addrspace(3) @lds, align 4", read).tolist() == [0] * 128 + [1] * 128
    by_wave = """%second = icmp uge i32 %t, 64
        br i1 %second, label %one, label %other
        one:
        store i32 %g, ptr addrspace(3) @lds, align 4
        br label %on
        other:
        store i32 0, ptr addrspace(3) @lds, align 4
        br label %on
        on:"""
    fault = fault_of(by_wave, BARRIER, read)
    assert (fault.kind, fault.workgroup) == ("race", (1, 0, 0))
    assert "of another wave, writes another value" in fault.cause


def _store_to(slot, value, type="i32"):
    """The first 32 lanes store to the word that `slot` computes, and the others do nothing."""
    return f"""%slot = {slot}
        %v = {value}
        %to = getelementptr i32, ptr addrspace(3) @lds, i32 %slot
        %c = icmp ult i32 %t, 32
        br i1 %c, label %write, label %on
        write:
        store {type} %v, ptr addrspace(3) %to, align 4
        br label %on
        on:
        {BARRIER}
        %r = load i32, ptr addrspace(3) @lds, align 4"""


def test_lanes_of_one_store_may_share_an_address_only_with_one_value():
    pairs = "lshr i32 %t, 1"
    assert exchange(_store_to(pairs, "add i32 %slot, %g")).tolist() == [0] * 128 + [1] * 128
    fault = fault_of(_store_to(pairs, "mul i32 %t, %g"))
    assert (fault.kind, fault.workgroup, fault.lane) == ("race", (1, 0, 0), 0)
    assert "this lane and lane 1 write different values to byte 0 of @lds in one store" in fault.cause
    assert fault.instruction.startswith("store i32 %v")


def test_lanes_that_do_not_store_share_no_address():
    assert exchange(_store_to("and i32 %t, 31", "add i32 %t, 5")).tolist() == [5] * 256


def test_wide_stores_that_overlap_in_part_must_agree_there():
    fault = fault_of(_store_to("add i32 %t, 0", "zext i32 %t to i64", "i64"))
    assert "this lane and lane 1 write different values to byte 4 of @lds" in fault.cause


def test_a_split_barrier_orders_only_what_is_outside_it():
    exchange(WRITE, SIGNAL, WAIT, OTHER_WAVE, target="gfx1201")
    assert fault_of(SIGNAL, WRITE, WAIT, OTHER_WAVE, target="gfx1201").kind == "race"
    assert fault_of(WRITE, SIGNAL, OTHER_WAVE, WAIT, target="gfx1201").kind == "race"


def _barrier_if(condition):
    return f"%c = {condition}\nbr i1 %c, label %sync, label %on\nsync:\n{BARRIER}\nbr label %on\non:"


def test_a_barrier_protects_only_the_workgroups_that_pass_it():
    fault = fault_of(WRITE, _barrier_if("icmp ne i32 %g, 2"), OTHER_WAVE, groups=4)
    assert (fault.kind, fault.workgroup) == ("race", (2, 0, 0))


def test_a_barrier_that_one_wave_skips_is_a_fault():
    fault = fault_of(_barrier_if("icmp ult i32 %t, 64"), "%r = add i32 0, 0")
    assert (fault.kind, fault.lane) == ("divergence", 64)


def test_workgroups_may_loop_over_barriers_for_different_lengths():
    loop = f"""br label %loop
        loop:
        %n = phi i32 [ 0, %entry ], [ %next, %loop ]
        {WRITE}\n{BARRIER}\n{OTHER_WAVE}\n{BARRIER}
        %next = add i32 %n, 1
        %more = icmp ult i32 %n, %g
        br i1 %more, label %loop, label %end
        end:"""
    assert exchange(loop, groups=4).tolist() == (np.arange(512) ^ 64).tolist()


def test_shared_accesses_stay_inside_their_variable():
    fault = fault_of(READ.format(1024))
    assert fault.kind == "out-of-bounds"
    assert "offset 4096 of @lds, which holds 4096 bytes" in fault.cause


def test_a_false_promise_of_alignment_is_a_fault():
    fault = fault_of(WRITE.replace("align 4", "align 8"), "%r = add i32 0, 0")
    assert (fault.kind, fault.lane) == ("misaligned", 1)


def test_a_load_past_an_input_is_a_fault_even_if_it_is_unused():
    fault = fault_of(load("x", "i32"), "%r = add i32 0, 0", x=np.zeros(255, np.int32))
    assert (fault.kind, fault.workgroup, fault.lane) == ("out-of-bounds", (1, 0, 0), 127)
    assert "reads 4 bytes at offset 1020 of binding 0 (x), which holds 1020 bytes" in fault.cause


def test_a_buffer_descriptor_larger_than_its_binding_does_not_hide_an_overrun():
    body = """%b = call ptr addrspace(7) @llvm.amdgcn.make.buffer.rsrc.p7.p1(ptr addrspace(1) %x, i16 0, i64 64, i32 0)
        %at = getelementptr i32, ptr addrspace(7) %b, i32 %t
        %r = load i32, ptr addrspace(7) %at"""  # noqa: E501
    assert fault_of(body, x=np.zeros(10, np.int32)).lane == 10


UNSET = """%spare = getelementptr i32, ptr addrspace(3) @lds, i32 {1}
    %{0} = load float, ptr addrspace(3) %spare, align 4"""


@pytest.mark.parametrize(
    "use", ["fmul float %junk, 0.0", "call float @llvm.maxnum.f32(float %junk, float 1.0)"]
)
def test_uninitialised_memory_that_reaches_a_result_is_blamed_on_its_read(use):
    harmless = UNSET.format("unused", 200).replace("%spare", "%aside")
    fault = fault_of(harmless, UNSET.format("junk", 300), f"%v = {use}", "%r = bitcast float %v to i32")
    assert fault.kind == "uninitialised"
    assert "byte 1200 of @lds" in fault.cause
    assert fault.instruction.startswith("%junk = load")


def test_uninitialised_memory_that_is_selected_away_is_harmless():
    select = (
        "%c = icmp ult i32 %t, 999\n%v = select i1 %c, float 0.0, float %junk\n%r = bitcast float %v to i32"
    )
    assert not exchange(UNSET.format("junk", 300), select).any()


def test_a_false_assumption_is_a_fault():
    fault = fault_of("%c = icmp ult i32 %i, 200", "call void @llvm.assume(i1 %c)", "%r = add i32 0, 0")
    assert (fault.kind, fault.workgroup, fault.lane) == ("assumption", (1, 0, 0), 72)


def _direct(name, form="load.async.to.lds.p1", place=0):
    return f"""%{name}.wave = and i32 %t, 64
        %{name}.slot = add i32 %{name}.wave, {place}
        %{name}.to = getelementptr i32, ptr addrspace(3) @lds, i32 %{name}.slot
        %{name}.from = getelementptr i32, ptr addrspace(1) %x, i32 %i
        call void @llvm.amdgcn.{form}(ptr addrspace(1) %{name}.from, ptr addrspace(3) %{name}.to, i32 4, i32 0, i32 0)"""  # noqa: E501


MARK = "call void @llvm.amdgcn.asyncmark()"
X = {"x": np.arange(256, dtype=np.int32), "target": "gfx950"}


def _wait_for_mark(spared):
    return f"call void @llvm.amdgcn.wait.asyncmark(i16 {spared})"


def _vmcnt(spared):
    return f"call void @llvm.amdgcn.s.waitcnt(i32 {0xF70 + spared})"


@pytest.mark.parametrize(
    ("steps", "partner"),
    [
        ([_direct("a"), MARK, _wait_for_mark(0)], 1),
        ([_direct("a"), MARK, _wait_for_mark(0), BARRIER], 64),
        ([_direct("a"), MARK, _direct("b", place=128), MARK, _wait_for_mark(1), BARRIER], 64),
        ([_direct("a"), _direct("b", place=128), _vmcnt(1), BARRIER], 64),
        ([_direct("a", "global.load.lds"), RELEASE, BARRIER], 64),
    ],
)
def test_a_direct_load_is_visible_after_its_wait(steps, partner):
    assert exchange(*steps, READ.format(partner), **X).tolist() == (np.arange(256) ^ partner).tolist()


@pytest.mark.parametrize(
    ("steps", "partner"),
    [
        ([_direct("a")], 1),
        ([_direct("a"), RELEASE, BARRIER], 64),
        ([_direct("a"), _wait_for_mark(0), BARRIER], 64),
        ([_direct("a"), MARK, _wait_for_mark(0)], 64),
        ([_direct("a"), MARK, BARRIER, _wait_for_mark(0)], 64),
        ([_direct("a"), MARK, _direct("b", place=128), MARK, _wait_for_mark(2), BARRIER], 64),
        ([_direct("b", place=128), _direct("a"), _vmcnt(1), BARRIER], 64),
    ],
)
def test_reading_a_direct_load_early_is_a_race(steps, partner):
    assert fault_of(*steps, READ.format(partner), **X).kind == "race"


def test_a_wide_direct_load_from_a_buffer_writes_lanes_back_to_back():
    body = f"""%b = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1(ptr addrspace(1) %x, i16 0, i64 1008, i32 0)
        %reversed = xor i32 %t, 63
        %offset = mul i32 %reversed, 16
        call void @llvm.amdgcn.raw.ptr.buffer.load.lds(ptr addrspace(8) %b, ptr addrspace(3) @lds, i32 16, i32 %offset, i32 0, i32 0, i32 0)
        {_vmcnt(0)}
        %at = getelementptr <4 x i32>, ptr addrspace(3) @lds, i32 %t
        %r = load <4 x i32>, ptr addrspace(3) %at, align 16
        {store("%r", "<4 x i32>")}"""  # noqa: E501
    rows = np.arange(1, 257, dtype=np.int32).reshape(64, 4)
    result = run(body, "gfx950", x=rows, out=np.ones_like(rows))
    assert not result[0].any()
    assert (result[1:] == rows[-2::-1]).all()
