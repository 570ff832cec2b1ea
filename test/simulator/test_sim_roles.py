"""Waves in different roles and at different barriers, in kernels of four waves written by hand."""

import numpy as np
import pytest
from handwritten import BARE_BARRIER, BARRIER, RELEASE, SIGNAL, WAIT, per_thread, prepare, run, store

from layout_passes.host.errors import KernelFault
from layout_passes.simulator.counting.profile import estimated_seconds, profile

THREADS, GROUPS = 256, 3
ROLES = """%leader = call i32 @llvm.amdgcn.readfirstlane.i32(i32 %t)
    %late = icmp uge i32 %leader, 128
    %early = icmp ult i32 %leader, 128
    %partner = xor i32 %t, 128
    %mine = getelementptr i32, ptr addrspace(3) @lds, i32 %t
    %theirs = getelementptr i32, ptr addrspace(3) @lds, i32 %partner"""
WRITE = "store i32 %i, ptr addrspace(3) %mine, align 4"
READ = "%r = load i32, ptr addrspace(3) %theirs, align 4"
NOTHING = "%r = add i32 0, 0"
PARTNERS = np.arange(THREADS * GROUPS) ^ 128
X = np.arange(THREADS * 8, dtype=np.int32) ** 2


def when(condition, body, name):
    branch = f"br i1 {condition}, label %{name}, label %{name}.end"
    return f"{branch}\n{name}:\n{body}\nbr label %{name}.end\n{name}.end:"


def results(*lines, target="gfx950", **arrays):
    return per_thread("\n".join([ROLES, *lines]), target, THREADS, GROUPS, **arrays)


def fault_of(*lines, **options):
    with pytest.raises(KernelFault) as caught:
        results(*lines, **options)
    assert None not in (caught.value.workgroup, caught.value.lane, caught.value.instruction)
    return caught.value


def _tile(step, name, place):
    """Defines %NAME as the word `place` of the buffer that holds tile `step`, of four used in turn."""
    return f"""%{name}.copy = and i32 {step}, 3
        %{name}.base = getelementptr [256 x i32], ptr addrspace(3) @lds, i32 %{name}.copy
        %{name} = getelementptr i32, ptr addrspace(3) %{name}.base, i32 {place}"""


def _fetch(step, name):
    return f"""{_tile(step, name, "%leader")}
        %{name}.from = getelementptr [256 x i32], ptr addrspace(1) %x, i32 {step}, i32 %t
        call void @llvm.amdgcn.load.async.to.lds.p1(ptr addrspace(1) %{name}.from, ptr addrspace(3) %{name}, i32 4, i32 0, i32 0)
        call void @llvm.amdgcn.asyncmark()"""  # noqa: E501


def _wait(spared):
    return f"call void @llvm.amdgcn.wait.asyncmark(i16 {spared})"


def ping_pong(first_wait=3, second_wait=1, fall_behind=BARE_BARRIER, catch_up=BARE_BARRIER):
    """Twice over, workgroup g > 0 sums its partner's word of 2g + 1 tiles, each fetched two steps ahead.

    The early half reads a tile just after the barrier that is the late half's second of the step before.
    So the wait that matters is the second.
    """
    rounds = f"""br label %round
        round:
        %pass = phi i32 [ 0, %busy ], [ %next.pass, %catch.end ]
        %before = phi i32 [ 0, %busy ], [ %sum, %catch.end ]
        {_wait(0)}\n{BARRIER}\n{_fetch(0, "zero")}\n{_fetch(1, "one")}\n{_wait(1)}\n{BARRIER}
        {when("%late", fall_behind, "fall")}
        br label %loop
        loop:
        %n = phi i32 [ 0, %fall.end ], [ %next, %rare.end ]
        %so.far = phi i32 [ %before, %fall.end ], [ %sum, %rare.end ]
        {_wait(first_wait)}\n{BARRIER}
        call void @llvm.amdgcn.s.setprio(i16 1)
        %ahead = add i32 %n, 2
        {_fetch("%ahead", "later")}
        {_tile("%n", "now", "%partner")}
        %word = load i32, ptr addrspace(3) %now, align 4
        call void asm sideeffect "", "v,v"(i32 %word, i32 %so.far)
        call void @llvm.amdgcn.sched.barrier(i32 0)
        {_wait(second_wait)}\n{BARRIER}
        %tied = call {{ i32, i32 }} asm sideeffect "", "=v,=v,0,1"(i32 %so.far, i32 %word)
        %pinned = extractvalue {{ i32, i32 }} %tied, 1
        %wave = lshr i32 %leader, 6
        %is.rare = icmp eq i32 %wave, %n
        {when("%is.rare", "%more = add i32 %pinned, 1000", "rare")}
        %term = phi i32 [ %more, %rare ], [ %pinned, %loop ]
        %sum = add i32 %so.far, %term
        %next = add i32 %n, 1
        %last = shl i32 %g, 1
        %again = icmp ult i32 %n, %last
        br i1 %again, label %loop, label %exit
        exit:
        {BARRIER}
        {when("%early", catch_up, "catch")}
        %next.pass = add i32 %pass, 1
        %twice = icmp eq i32 %pass, 0
        br i1 %twice, label %round, label %done
        done:"""
    return f"""%works = icmp ne i32 %g, 0
        {when("%works", rounds, "busy")}
        %r = phi i32 [ %sum, %done ], [ 0, %entry ]"""


def _sums():
    thread = np.arange(THREADS)
    sums = [X.reshape(-1, THREADS)[:n, thread ^ 128].sum(0) + 1000 * (thread // 64 < n) for n in (0, 3, 5)]
    return (2 * np.concatenate(sums)).tolist()


def test_staggered_halves_keep_their_own_values():
    assert results(ping_pong(), x=X).tolist() == _sums()


def test_a_wait_that_serves_in_step_is_too_late_for_staggered_halves():
    waits = {"first_wait": 1, "second_wait": 2}
    assert results(ping_pong(**waits, fall_behind="", catch_up=""), x=X).tolist() == _sums()
    fault = fault_of(ping_pong(**waits), x=X)
    assert (fault.kind, fault.workgroup, fault.lane) == ("race", (1, 0, 0), 0)
    assert "lane 128's wait is missing, or spares too many loads" in fault.cause
    assert "the other access: call void @llvm.amdgcn.load.async.to.lds" in fault.cause


def test_a_wait_that_ends_while_another_wave_reads_is_named():
    steps = [_fetch(0, "zero"), BARRIER, _wait(0)]
    assert "waits for its direct load of it with no barrier" in fault_of(*steps, READ, x=X).cause


def test_each_wave_is_counted_once_in_each_block():
    def counted(**options):
        body = f"{ROLES}\n{ping_pong(**options)}\n{store('%r')}"
        kernel, launch = prepare(body, "gfx950", THREADS, GROUPS, x=X, out=np.zeros(768, np.int32))
        visits = profile(kernel, launch)
        assert not visits.depends_on_data
        waves = {block.label: count for block, count in zip(kernel.blocks, visits.waves, strict=True)}
        return waves, estimated_seconds(kernel, launch)

    waves, seconds = counted()
    assert [waves[name] for name in ("%fall", "%loop", "%exit", "%catch")] == [8, 64, 16, 8]
    assert seconds == pytest.approx(2 * counted(fall_behind="", catch_up="")[1], rel=0.1)


def two_loops(barrier=BARRIER, consumed="%g"):
    """The early waves produce g + 1 tiles in two buffers, and the late ones sum them in another loop."""
    return f"""br i1 %early, label %produce, label %consume
        produce:
        %p = phi i32 [ 0, %entry ], [ %p.next, %produce ]
        %p.copy = and i32 %p, 1
        %to = getelementptr [256 x i32], ptr addrspace(3) %mine, i32 %p.copy
        %p.next = add i32 %p, 1
        %made = mul i32 %i, %p.next
        store i32 %made, ptr addrspace(3) %to, align 4
        {barrier}
        %p.again = icmp ult i32 %p, %g
        br i1 %p.again, label %produce, label %join
        consume:
        %c = phi i32 [ 0, %entry ], [ %c.next, %consume ]
        %so.far = phi i32 [ 0, %entry ], [ %sum, %consume ]
        {barrier}
        %c.copy = and i32 %c, 1
        %from = getelementptr [256 x i32], ptr addrspace(3) %theirs, i32 %c.copy
        %word = load i32, ptr addrspace(3) %from, align 4
        %sum = add i32 %so.far, %word
        %c.next = add i32 %c, 1
        %c.again = icmp ult i32 %c, {consumed}
        br i1 %c.again, label %consume, label %join
        join:
        %r = phi i32 [ -2, %produce ], [ %sum, %consume ]"""


@pytest.mark.parametrize(("target", "barrier"), [("gfx942", BARRIER), ("gfx1201", f"{SIGNAL}\n{WAIT}")])
def test_producers_and_consumers_run_their_own_loops(target, barrier):
    sums = results(two_loops(barrier), target=target).reshape(GROUPS, THREADS)
    assert (sums[:, :128] == -2).all()
    assert (sums[:, 128:] == PARTNERS.reshape(GROUPS, THREADS)[:, 128:] * [[1], [3], [6]]).all()


def test_a_producer_that_laps_its_consumer_races():
    assert fault_of(two_loops().replace("and i32 %p, 1", "and i32 %p, 0")).kind == "race"


def test_loops_of_unequal_length_are_a_fault():
    assert str(fault_of(two_loops(consumed=1))) == (
        "kernel kernel, workgroup (0, 0, 0), lane 0: unequal numbers of barriers: lane 128 waits at this "
        f"one, its number 2, but this lane's wave ends without reaching as many\n  at: {BARE_BARRIER}"
    )


@pytest.mark.parametrize(("missing", "lane"), [("fall_behind", 128), ("catch_up", 0)])
def test_an_extra_barrier_needs_its_counterpart(missing, lane):
    extras = {
        "fall_behind": when("%late", BARRIER, "a"),
        "catch_up": when("%early", BARRIER, "b"),
        missing: "",
    }
    fault = fault_of(extras["fall_behind"], BARRIER, BARRIER, extras["catch_up"], NOTHING)
    assert (fault.kind, fault.lane) == ("divergence", lane)


def _late_waves_leave(*before):
    rest = f"{WRITE}\n{BARRIER}\n%near = xor i32 %t, 64\n{store('%near')}"
    body = "\n".join([ROLES, *before, when("%early", rest, "stay")])
    return run(body, threads=THREADS, out=np.zeros(THREADS, np.int32))


@pytest.mark.parametrize("before", ["", BARRIER])
def test_waves_may_exit_early(before):
    assert _late_waves_leave(before).tolist() == [*np.arange(128) ^ 64, *[0] * 128]


def test_waves_with_roles_may_not_exit_early():
    with pytest.raises(KernelFault, match="lane 128: unequal numbers of barriers"):
        _late_waves_leave(when("%late", BARRIER, "a"), when("%early", BARRIER, "b"))


def test_a_wave_cannot_wait_with_only_some_of_its_lanes():
    fault = fault_of("%few = icmp ult i32 %t, 32", when("%few", BARRIER, "a"), NOTHING)
    assert (fault.kind, fault.lane) == ("divergence", 32)


@pytest.mark.parametrize(
    ("target", "release"),
    [
        ("gfx942", RELEASE),
        ("gfx942", "call void @llvm.amdgcn.s.waitcnt(i32 49279)"),
        ("gfx942", 'call void asm sideeffect "s_waitcnt lgkmcnt(0)", ""()'),
        ("gfx1100", "call void @llvm.amdgcn.s.waitcnt(i32 64519)"),
        ("gfx1201", "call void @llvm.amdgcn.s.wait.dscnt(i16 0)"),
        ("gfx908", ""),
    ],
)
def test_a_bare_barrier_orders_what_has_been_released(target, release):
    assert (results(WRITE, release, BARE_BARRIER, READ, target=target) == PARTNERS).all()


@pytest.mark.parametrize(
    "lines",
    [
        [WRITE, BARE_BARRIER, READ],
        [RELEASE, WRITE, BARE_BARRIER, BARE_BARRIER, READ],
        [WRITE, BARRIER, READ, BARE_BARRIER, WRITE.replace("%i", "0")],
        [WRITE, when("%late", BARE_BARRIER, "a"), BARRIER, READ, when("%early", BARRIER, "b")],
    ],
)
def test_a_bare_barrier_orders_nothing_else(lines):
    assert "only a barrier that no release fence precedes" in fault_of(*lines).cause


def test_a_split_barrier_orders_each_wave_by_its_own_signal():
    def halves(write, early_writes_first):
        early = f"{write}\n{SIGNAL}" if early_writes_first else f"{SIGNAL}\n{write}"
        return when("%early", early, "a"), when("%late", f"{write}\n{SIGNAL}", "b"), WAIT

    own, other = (f"%y.{name} = getelementptr i32, ptr addrspace(1) %y, i32 %{name}" for name in "ij")
    places = f"%j = xor i32 %i, 128\n{own}\n{other}"
    options = {"target": "gfx1201", "y": np.zeros(768, np.int32)}
    for write, read in [
        (WRITE, READ),
        ("store i32 %i, ptr addrspace(1) %y.i", "%r = load i32, ptr addrspace(1) %y.j"),
    ]:
        assert (results(places, *halves(write, True), read, **options) == PARTNERS).all()
        fault = fault_of(places, *halves(write, False), read, **options)
        assert (fault.kind, fault.lane) == ("race", 128)


def test_global_memory_is_ordered_by_the_barrier_that_waves_share():
    def exchange(*between):
        return (
            "%j = xor i32 %i, 128\n%y.i = getelementptr i32, ptr addrspace(1) %y, i32 %i",
            "%y.j = getelementptr i32, ptr addrspace(1) %y, i32 %j",
            when("%late", BARRIER, "a"),
            "store i32 %i, ptr addrspace(1) %y.i",
            *between,
            "%r = load i32, ptr addrspace(1) %y.j",
            when("%early", BARRIER, "b"),
        )

    y = np.zeros(768, np.int32)
    assert (results(*exchange(BARRIER, BARRIER), y=y) == PARTNERS).all()
    assert fault_of(*exchange(BARRIER), y=y).cause.startswith("global-memory race")


def _poll(flag, pollers="%early"):
    """Counts its tries, as a loop with a back-off does."""
    loop = f"""br label %poll
        poll:
        %tries = phi i32 [ 0, %spin ], [ %tried, %poll ]
        %tried = add i32 %tries, 1
        call void @llvm.amdgcn.s.sleep(i32 1)
        %seen = load atomic i32, {flag} monotonic, align 4
        %unset = icmp eq i32 %seen, 0
        br i1 %unset, label %poll, label %polled
        polled:"""
    return f"{when(pollers, loop, 'spin')}\n%r = phi i32 [ %tried, %polled ], [ 0, %entry ]"


@pytest.mark.parametrize("flag", ["ptr addrspace(3) @lds", "ptr addrspace(1) %y"])
@pytest.mark.parametrize(("pollers", "waiter"), [(128, 128), (1, 64)])
def test_polling_a_flag_that_is_set_after_the_barrier_is_a_deadlock(flag, pollers, waiter):
    clear = f"store i32 0, ptr addrspace(3) @lds, align 4\n{BARRIER}\n%polls = icmp ult i32 %t, {pollers}"
    set_flag = f"store atomic i32 1, {flag} monotonic, align 4"
    fault = fault_of(clear, _poll(flag, "%polls"), BARRIER, set_flag, y=np.zeros(1, np.int32))
    assert (fault.kind, fault.lane, fault.instruction) == ("deadlock", waiter, BARE_BARRIER)
    assert "for lane 0, which cannot leave the loop through %poll" in fault.cause


def test_polling_ends_when_another_wave_sets_the_flag():
    flag = "ptr addrspace(1) %y"
    lines = [_poll(flag), when("%late", f"store atomic i32 1, {flag} monotonic, align 4", "set"), BARRIER]
    tries = results(*lines, y=np.zeros(1, np.int32)).reshape(GROUPS, THREADS)
    assert (tries[:, :128] > 1).all()
    arrays = {"y": np.zeros(1, np.int32), "out": np.zeros(768, np.int32)}
    assert estimated_seconds(*prepare("\n".join([ROLES, *lines]), "gfx950", THREADS, GROUPS, **arrays)) > 0


@pytest.mark.parametrize(
    ("signals", "kind", "lane"),
    [
        ([], "deadlock", 0),
        ([when("%early", SIGNAL, "a")], "deadlock", 128),
        ([SIGNAL, when("%early", SIGNAL, "a")], "divergence", 128),
    ],
)
def test_each_wave_signals_once_before_it_waits(signals, kind, lane):
    fault = fault_of(*signals, WAIT, NOTHING, target="gfx1201")
    assert (fault.kind, fault.lane, fault.instruction) == (kind, lane, WAIT)
