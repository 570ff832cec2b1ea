"""Barriers, waits, assumptions, inline assembly and the hints that change no value."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal

from layout_passes.simulator.device.batch import Batch
from layout_passes.simulator.device.masks import Mask, any_along, both, first, simplified
from layout_passes.simulator.errors import LaneFault
from layout_passes.simulator.instructions.registry import Context, Cost, Operation, lowers, unknown
from layout_passes.simulator.llvm.ir import Instruction
from layout_passes.simulator.llvm.types import Array

Action = Callable[[Batch], None]


def _effect(action: Action, barriers: int = 0) -> Operation:
    return Operation(lambda batch, *_: action(batch), True, has_effect=True, cost=Cost(barriers=barriers))


def _arriving_groups(batch: Batch) -> Mask:
    """The workgroups at a barrier, all of whose unfinished waves must be there."""
    if batch.active is None:
        return None
    groups = any_along(batch.active, 1, keepdims=True)
    for lanes in batch.waiting:
        if (absent := both(lanes, groups & ~batch.active_waves())).any():
            cause = "other waves of the workgroup reach this barrier, but this lane's wave branches around it"
            raise LaneFault("divergence", cause, *first(absent))
    return simplified(groups)


def _signal(batch: Batch) -> None:
    batch.shared.signal()
    if batch.memory.races is not None:
        batch.memory.races.signal(batch.active, batch.groups)


def _wait(batch: Batch) -> None:
    batch.shared.wait(_arriving_groups(batch))
    if batch.memory.races is not None:
        batch.memory.races.wait(batch.active, batch.groups)


def _barrier(batch: Batch) -> None:
    _signal(batch)
    _wait(batch)


def _land(counting: Literal["loads", "marks", "fence"], spared: int = 0) -> Action:
    return lambda batch: batch.shared.land(batch.active_waves(), counting, spared)


@lowers("llvm.amdgcn.s.barrier")
def _whole_barrier(instruction: Instruction, context: Context) -> Operation:
    return _effect(_barrier, barriers=1)


@lowers("llvm.amdgcn.s.barrier.signal", "llvm.amdgcn.s.barrier.wait")
def _split_barrier(instruction: Instruction, context: Context) -> Operation:
    if instruction.operands[0].immediate() not in (0xFFFF, 0xFFFFFFFF):
        raise unknown(instruction, "named barriers")
    if instruction.detail.endswith("signal"):
        return _effect(_signal)
    return _effect(_wait, barriers=1)


@lowers("fence")
def _fence(instruction: Instruction, context: Context) -> Operation | None:
    """LLVM waits for direct-to-LDS loads at a release fence, except for the asynchronous forms."""
    lands = instruction.ordering != "acquire" and instruction.scope not in ("wavefront", "singlethread")

    def fence(batch: Batch) -> None:
        if lands:
            _land("fence")(batch)
        if batch.memory.races is not None:
            batch.memory.races.fence(instruction, batch.active, batch.groups)

    return _effect(fence) if lands or instruction.orders_workgroups("acquire") else None


@lowers("llvm.amdgcn.s.waitcnt")
def _wait_for_counters(instruction: Instruction, context: Context) -> Operation | None:
    if context.target.matrix_unit != "cdna":
        return None
    bits = instruction.operands[0].immediate()
    return _effect(_land("loads", bits & 15 | (bits >> 14 & 3) << 4))


@lowers("llvm.amdgcn.asyncmark")
def _mark(instruction: Instruction, context: Context) -> Operation:
    if any(operand.immediate() for operand in instruction.operands):
        raise unknown(instruction, "marks with a mask")
    return _effect(lambda batch: batch.shared.enqueue(None, batch.active_waves(), asynchronous=True))


@lowers("llvm.amdgcn.wait.asyncmark")
def _wait_for_mark(instruction: Instruction, context: Context) -> Operation:
    if any(operand.immediate() for operand in instruction.operands[1:]):
        raise unknown(instruction, "marks with a mask")
    return _effect(_land("marks", instruction.operands[0].immediate()))


@lowers("llvm.assume")
def _assume(instruction: Instruction, context: Context) -> Operation | None:
    if instruction.operands[0].constant is not None:
        return None

    def check(batch: Batch, holds: Array) -> None:
        if (broken := both(batch.active, ~holds[..., 0])).any():
            cause = (
                "the kernel was compiled under an assumption that is false; check the bounds of dynamic sizes"
            )
            raise LaneFault("assumption", cause, *first(broken))

    return Operation(check, takes_batch=True, has_effect=True)


@lowers("unreachable", "llvm.trap")
def _trap(instruction: Instruction, context: Context) -> Operation:
    def trap(batch: Batch) -> None:
        where = (0, 0) if batch.active is None else first(batch.active)
        raise LaneFault("assumption", "the kernel reaches code that it must never reach", *where)

    return _effect(trap)


@lowers(
    *(f"llvm.amdgcn.{name}" for name in ("sched.barrier", "sched.group.barrier", "iglp.opt", "wave.barrier")),
    *(f"llvm.amdgcn.s.{name}" for name in ("setprio", "nop", "sleep")),
    *(f"llvm.amdgcn.s.wait.{counter}cnt" for counter in ("ds", "load", "store", "km", "exp", "sample")),
    *(f"llvm.{name}" for name in ("lifetime.start", "lifetime.end", "donothing", "sideeffect", "prefetch")),
    "llvm.experimental.noalias.scope.decl",
)
def _hint(instruction: Instruction, context: Context) -> None:
    return None


@lowers("asm")
def _inline_assembly(instruction: Instruction, context: Context) -> Operation:
    """Waits, barriers and hints are understood. Each output must be tied to an input, which it copies."""
    actions: list[Action] = []
    for line in instruction.detail.splitlines():
        mnemonic, *_ = line.partition(";")[0].split() or [""]
        if mnemonic == "s_barrier":
            actions.append(_barrier)
        elif mnemonic == "s_waitcnt":
            actions += [_land("loads", int(count)) for count in re.findall(r"vmcnt\((\d+)\)", line)]
        elif mnemonic not in ("", "s_nop", "s_setprio", "s_wait_dscnt", "s_wait_loadcnt"):
            raise unknown(instruction, f"the inline assembly `{mnemonic}`")
    constraints = instruction.constraints.split(",")
    inputs = [each for each in constraints if not each.startswith(("=", "~"))]
    outputs = [str(number) for number in range(sum(each.startswith("=") for each in constraints))]
    if any(output not in inputs for output in outputs):
        raise unknown(instruction, "inline assembly with an output that is not tied to an input")
    sources = [inputs.index(output) for output in outputs]

    def run(batch: Batch, *values: Array) -> Any:
        for action in actions:
            action(batch)
        return values[sources[0]] if len(sources) == 1 else tuple(values[source] for source in sources)

    return Operation(run, True, has_effect=bool(actions), cost=Cost(barriers=actions.count(_barrier)))
