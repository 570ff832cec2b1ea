"""What the guards say of a wrong kernel with producers, and what `--plan` says of a wrong plan for one."""

import functools
from dataclasses import replace

import pytest
from iree.compiler import ir
from subjects import ON_TILES, SUBJECTS, USUAL, Subject

from layout_passes.base import walk
from layout_passes.dialect.global_ops import ScratchOp
from layout_passes.dialect.memory_ops import BufferOp, CopyOp, ReadOp
from layout_passes.dialect.role_ops import AwaitOp, ReleaseOp, TurnOp, WaitForProductsOp
from layout_passes.guards.synchronisation import VerifyBarriers
from layout_passes.pipelines import KernelFault, LayoutError

SUBJECT = SUBJECTS["wgmma"]

pytestmark = pytest.mark.usefixtures("context")


@functools.cache
def on_tiles():
    return SUBJECT.outcome(SUBJECT.parsed(), ON_TILES)


def after(change):
    module = SUBJECT.parsed(on_tiles())
    change(walk(module))
    return SUBJECT.outcome(module, USUAL[len(ON_TILES) :])


def in_loop(kind, ops, operand=None):
    """The first such op in the loop over the keys."""
    block = next(op for op in ops if op.name == "layout_passes.step").block
    found = (each for each in kind.among(ops) if each.op.block == block)
    return next(each for each in found if operand is None or each.buffer.operand == operand)


def unswizzled_keys(ops):
    keys = next(each for each in BufferOp.among(ops) if each.operand == "B1")
    keys.layout = replace(keys.layout, swizzle=())
    for copy in (each for each in CopyOp.among(ops) if each.memref == keys.result):
        copy.path = "registers"


def early_release(ops):
    in_loop(ReleaseOp, ops, "B2").op.move_before(in_loop(WaitForProductsOp, ops).op)


def lax_wait(ops):
    in_loop(WaitForProductsOp, ops).spared += 1


def no_await(ops):
    in_loop(AwaitOp, ops, "B2").op.erase()


def keys_through_registers(ops):
    in_loop(ReadOp, ops, "B1").instruction = "ldmatrix"


def bias_in_place(ops):
    in_loop(ReadOp, ops, "M1").instruction = "descriptor"


def barrier(ops):
    turn = in_loop(TurnOp, ops).op
    ir.Operation.create("gpu.barrier", loc=turn.location, ip=ir.InsertionPoint(turn))


def long_turn(ops):
    _, give = (each.op for each in TurnOp.among(ops))
    give.move_after(in_loop(ReleaseOp, ops, "B1").op)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            unswizzled_keys,
            "descriptor cannot read B1 as it is anchored: panels of 64 bytes must have the swizzle",
        ),
        (early_release, "releases the buffer of B2 while a product may still read it"),
        (lax_wait, "releases the buffer of B2 while a product may still read it"),
        (no_await, "read of the buffer of B2 is not between an await and a release"),
        (lambda ops: in_loop(ReleaseOp, ops, "B1").op.erase(), "tile of B1 is not released in its own block"),
        (lambda ops: in_loop(TurnOp, ops).op.erase(), "a turn must be taken and then passed on"),
        (long_turn, "releases B2 within a turn, which can deadlock"),
        (keys_through_registers, "takes its rhs from shared memory"),
        (bias_in_place, "only a wgmma can take a tile by descriptor"),
        (lambda ops: ScratchOp.among(ops)[0].op.erase(), "tensor maps need one layout_passes.scratch"),
        (barrier, "cannot meet at a gpu.barrier"),
    ],
)
def test_a_wrong_kernel_is_refused(change, message):
    outcome = after(change)
    assert SUBJECT.verdict(outcome) == "refused" and message in str(outcome)


def test_without_its_guard_a_wrong_swizzle_gives_wrong_numbers(monkeypatch):
    monkeypatch.setattr("layout_passes.guards.verify_layouts.movement_errors", lambda _: ())
    with pytest.raises(AssertionError):
        SUBJECT.verdict(after(unswizzled_keys))


@pytest.mark.parametrize("change", [early_release, no_await])
def test_without_its_guard_a_wrong_order_is_a_fault(change, monkeypatch):
    monkeypatch.setattr(VerifyBarriers, "apply", lambda *_: None)
    with pytest.raises(KernelFault):
        SUBJECT.verdict(after(change))


@pytest.mark.search
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"producers": 0, "stage_inputs": False}, "wgmma and producers go together"),
        ({"producers": 2}, "producers is 2; use 4"),
        ({"row_subgroups": 2}, "row_subgroups is 2; use a multiple of 4"),
        ({"row_subgroups": 4}, "each subgroup must have 16 rows"),
        (
            {"tiles": {"rows": 192, "stream": 256}, "row_subgroups": 12, "subgroups_per_simd": 4},
            "too few registers for the result of one wgmma",
        ),
        ({"promote": False}, "takes its whole rhs from shared memory"),
        ({"subgroups_per_simd": 8}, "leaves too few registers"),
    ],
)
def test_a_wrong_plan_is_refused(fields, message):
    subject = Subject(SUBJECT.problem, SUBJECT.target, SUBJECT.plan | fields, SUBJECT.options)
    outcome = subject.outcome(subject.parsed(), USUAL)
    assert isinstance(outcome, LayoutError) and message in str(outcome)
