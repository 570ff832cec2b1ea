"""Reads one step of an AMD kernel's per-thread code as instructions: their kinds, costs and dependences.

The guards have shown that no write races with a read between two barriers. So a read of shared memory may go
anywhere between its two. All other effects keep their order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.memory_ops import workgroup_memory
from layout_passes.ir.walking import (
    body_of,
    children,
    defining_op,
    inputs_of,
    terminator,
    users,
)
from layout_passes.isa.amd import SPACER
from layout_passes.threads.instruction_order import Instruction, Kind

__all__ = ["LDS_BARRIER", "MATRIX_OPS", "StepGraph", "length_of"]

MATRIX_OPS = ("amdgpu.mfma", "amdgpu.scaled_mfma", "amdgpu.wmma")
LDS_BARRIER = "amdgpu.lds_barrier"

_LOADS = ("vector.load", "memref.load", "amdgpu.transpose_load")
_BARRIERS = (LDS_BARRIER, "rocdl.wait.asyncmark", "rocdl.s.barrier", "rocdl.s.setprio")
_REGROUPINGS = ("vector.shuffle", "vector.from_elements", "vector.to_elements", "vector.extract")
_FREE = (*_REGROUPINGS, "vector.broadcast", "vector.bitcast", "arith.bitcast", "arith.constant", "math.absf")
_SLOW = ("rocdl.exp2", "math.exp2", "math.exp", "math.log", "math.tanh", "arith.divf")
_NARROWING = ("arith.truncf", "llvm.fptrunc")
# Integers are mostly addresses, which are the same in every step or in every lane. Not so for these.
_ON_LANES = ("rocdl.ballot", "gpu.shuffle", "rocdl.permlanex16", "llvm.call_intrinsic")
# Instructions for each element, where it is not one: two maxima make one, and a shift joins its cast.
_SHARED = {"arith.maxnumf": 0.5, "arith.shrui": 0}


def length_of(value: ir.Value) -> int:
    return math.prod(value.type.shape) if isinstance(value.type, ir.VectorType) else 1


def _reads_shared(op: ir.Operation) -> bool:
    return op.name in _LOADS and str(op.operands[0].type.memory_space) == str(workgroup_memory())


def _is_spacer(op: ir.Operation) -> bool:
    return bool(op.name == "llvm.call_intrinsic" and op.attributes["intrin"].value == SPACER)


class StepGraph:
    """An op that costs nothing, such as a shuffle, is no instruction. It goes where it is first needed."""

    def __init__(self, block: ir.Block, hardware: Hardware) -> None:
        self.block, self.hardware, self.ops = block, hardware, children(block)[:-1]
        self.inputs = {op: self._inputs(op) for op in self.ops}
        for op, following in pairwise(self.ops):
            if _is_spacer(op):  # It must stay before its barrier.
                self.inputs[following].append(op)
        self.instructions: dict[ir.Operation, Instruction] = {}
        # The nearest instructions that each op's operands come from.
        self.sources: dict[ir.Operation, list[ir.Operation]] = {}
        for op in self.ops:
            nearest = (
                [each] if each in self.instructions else self.sources[each] for each in self.inputs[op]
            )
            self.sources[op] = list(dict.fromkeys(source for found in nearest for source in found))
            if (kind := self._kind(op)) is not None:
                before = [self.instructions[source] for source in self.sources[op]]
                self.instructions[op] = Instruction(kind, self._cycles(op) if kind == "vector" else 0, before)
        self._order_memory()
        self._reuse_registers()

    def of_kind(self, kind: Kind) -> list[ir.Operation]:
        return [op for op, each in self.instructions.items() if each.kind == kind]

    def _inputs(self, op: ir.Operation) -> list[ir.Operation]:
        makers = map(defining_op, inputs_of(op) if len(op.regions) else op.operands)
        return list(dict.fromkeys(each for each in makers if each is not None and each.block == self.block))

    def _kind(self, op: ir.Operation) -> Kind | None:
        name = op.name
        if _is_spacer(op):
            return None
        if name in MATRIX_OPS:
            return "matrix"
        if name in _LOADS:
            return "read" if _reads_shared(op) else "load"
        inside = walk(op) if len(op.regions) else [op]
        if any(each.name in _BARRIERS or _reads_shared(each) for each in inside):
            return "barrier"
        if any(not len(each.results) and each.name != "scf.yield" for each in inside):
            return "transfer"
        return "vector" if self._cycles(op) else None

    def _cycles(self, op: ir.Operation) -> float:
        """An estimate of how long it holds the vector unit."""
        name, result, one = op.name, op.results[0], self.hardware.alu_cycles
        if len(op.regions) or name in _ON_LANES:  # A branch is taken to be passed by.
            return one
        if name in _FREE or not isinstance(result.type, ir.VectorType | ir.FloatType):
            return 0
        if name == "arith.mulf" and all(each.name in ("arith.addf", "arith.subf") for each in users(result)):
            return 0  # It is part of an FMA.
        if name in _SLOW:
            return length_of(result) * self.hardware.exp_cycles
        each = self.hardware.narrowing_instructions if name in _NARROWING else _SHARED.get(name, 1)
        return length_of(result) * each * one

    def _order_memory(self) -> None:
        used = {source for op in self.instructions for source in self.sources[op]}
        barrier: list[Instruction] = []
        effect: list[Instruction] = []
        reads: list[Instruction] = []
        for op, each in self.instructions.items():
            if each.kind == "load" and op not in used:
                each.kind = "transfer"  # A fetch, which must follow the write that frees its registers.
            if each.kind == "read":
                each.after += barrier
                reads.append(each)
            elif each.kind == "barrier":
                each.after += [*effect, *reads]
                barrier, effect, reads = [each], [each], []
            elif each.kind == "transfer":
                each.after += effect
                effect = [each]

    def _reuse_registers(self) -> None:
        """Starts the next step's scores only once this step's are used up, or they would need copying."""
        place = {op: number for number, op in enumerate(self.ops)}
        for old, new in zip(list(self.block.arguments)[1:], terminator(self.block).operands, strict=True):
            if (first := self._first_matrix_op(new)) is not None:
                earlier = (op for op in self._readers(old) if place[op] < place[first])
                self.instructions[first].after += [self.instructions[op] for op in earlier]

    def _first_matrix_op(self, value: ir.Value) -> ir.Operation | None:
        """The one with which the registers of `value` start to be filled."""
        first = None
        while (op := defining_op(value)) is not None and op.block == self.block:
            if op.name in MATRIX_OPS:
                first, value = op, op.operands[2]
            elif op.name == "scf.if":
                value = terminator(body_of(op, 1)).operands[value.result_number]
            elif op.name in _REGROUPINGS:
                value = op.operands[0]
            else:
                break
        return first

    def _readers(self, value: ir.Value) -> Iterator[ir.Operation]:
        """The instructions that read it, or what a branch has put in its place."""
        for use in value.uses:
            op = use.owner.operation
            if op.name == "scf.yield" and op.parent.block == self.block:
                yield from self._readers(op.parent.results[use.operand_number])
            elif op in self.instructions:
                yield op
            elif op in self.inputs:
                for result in op.results:
                    yield from self._readers(result)
