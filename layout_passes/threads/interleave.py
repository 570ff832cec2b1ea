"""Two passes on the order in which an AMD GPU issues a step's instructions.

A subgroup issues its instructions in order, and LLVM's scheduler aims at few registers. Left to it, each read
of shared memory stands right before its use, and the softmax between the products. So `interleave` finds the
order itself, and puts fences around each matrix instruction, across which LLVM's scheduler moves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, rocdl, vector

from layout_passes.base import walk
from layout_passes.dialect.hardware import Hardware
from layout_passes.guards.planned_kernel import PlannedKernel
from layout_passes.ir.builder import Builder
from layout_passes.ir.dag import fold
from layout_passes.ir.walking import body_of, children, element_bits, element_type, terminator
from layout_passes.isa import family_of
from layout_passes.isa.amd import fence
from layout_passes.threads.instruction_order import Instruction, Pace, in_order
from layout_passes.threads.step_graph import LDS_BARRIER, MATRIX_OPS, StepGraph, length_of
from layout_passes.tiling.planned_pass import THREADS, PlannedPass

__all__ = ["Interleave", "WavePriorities"]

# In cycles.
_READ_LATENCY = 128  # About 64 on an idle unit, and more behind other subgroups' reads.
_LOAD_LATENCY = 600
_MATRIX_LATENCY = 16  # After the instruction's own cycles.

_ANNOTATION = "llvm.loop_annotation"
# IREE makes most other math ops calls of AMD's device library; see MLIR's `MathToROCDL.cpp`.
_WITHOUT_LIBRARY = ("math.absf", "math.copysign", "math.fma", "math.sqrt")
_WITHOUT_LIBRARY_IN_F32 = ("math.exp", "math.log")


def _steps(kernel: PlannedKernel) -> Iterator[ir.Operation]:
    """The innermost loops, where they have AMD's matrix instructions."""
    for loop in kernel.ops("scf.for"):
        names = {op.name for op in children(body_of(loop))}
        if "scf.for" not in names and not names.isdisjoint(MATRIX_OPS):
            yield loop


def _is_staggered(kernel: PlannedKernel) -> bool:
    """Only a half barrier becomes a barrier without a fence."""
    return bool(kernel.ops("rocdl.s.barrier"))


def _may_call_library(op: ir.Operation) -> bool:
    if op.name in _WITHOUT_LIBRARY_IN_F32:
        return element_type(op.result) != "f32"
    return op.name.startswith(("math.", "arith.remf")) and op.name not in _WITHOUT_LIBRARY


@dataclass(frozen=True)
class Interleave(PlannedPass):
    """On AMD, read shared memory ahead of its use, and spread other work behind the matrix instructions."""

    name = "interleave"
    needs = (THREADS,)

    def rewrite(self, kernel: PlannedKernel) -> None:
        for loop in (loop for loop in _steps(kernel) if _ANNOTATION not in loop.attributes):
            graph = StepGraph(body_of(loop), kernel.hardware)
            pace, instructions = _pace(graph, kernel.hardware, _is_staggered(kernel)), graph.instructions
            with loop.location:
                _put_in_order(graph, in_order(list(instructions.values()), pace))
                _keep_branches_apart(graph)
            # Unrolled, arithmetic would sink past the next step's branches, and hold its registers that long.
            loop.attributes[_ANNOTATION] = ir.Attribute.parse(f"#{_ANNOTATION}<unroll = <disable = true>>")
            # A packed instruction does the work of two, but cannot run beside a matrix instruction. It pays
            # only where some vector work is left over anyway. LLVM then unpacks those that stand behind one.
            vector_cycles = sum(each.cycles for each in instructions.values())
            is_all_hidden = 0 < vector_cycles <= pace.room * len(graph.of_kind("matrix"))
            # LLVM inlines no function that has a feature which its caller lacks.
            if is_all_hidden and not any(map(_may_call_library, walk(kernel.function))):
                launch = kernel.launch.with_llvm_attribute("target-features", "-packed-fp32-ops")
                kernel.function.attributes["translation_info"] = launch.to_attr()


def _pace(graph: StepGraph, hardware: Hardware, staggered: bool) -> Pace:
    matrix = graph.of_kind("matrix")
    m, n, k = (matrix[0].attributes[name].value for name in "mnk")
    cycles = hardware.matrix_cycles(m, n, k, element_bits(matrix[0].operands[0]))
    read = sum(max(1, length_of(op.result) * element_bits(op.result) // 32) for op in graph.of_kind("read"))
    affordable = family_of(hardware).read_ahead_registers * len(matrix) // max(1, read)
    return Pace(
        room=hardware.room_behind(cycles),
        matrix_distance=1 + math.ceil(_MATRIX_LATENCY / cycles),
        read_distance=min(math.ceil(_READ_LATENCY / cycles), affordable),
        load_distance=math.ceil(_LOAD_LATENCY / cycles),
        staggered=staggered,
    )


def _put_in_order(graph: StepGraph, gaps: Sequence[Sequence[Instruction]]) -> None:
    end, op_of = terminator(graph.block), {each: op for op, each in graph.instructions.items()}
    builder, moved = Builder.before(end), dict[ir.Operation, None]()

    def move(op: ir.Operation) -> None:
        fold(op, graph.inputs.__getitem__, lambda each, _: each.move_before(end), done=moved)

    for gap in gaps:
        follows_read = False
        for each in gap:
            if each.kind == "matrix":
                for source in graph.inputs[op_of[each]]:
                    move(source)
            if each.kind == "matrix" or (follows_read and each.kind != "read"):
                fence(builder)
            move(op_of[each])
            follows_read = each.kind == "read"
        fence(builder)
    for op in graph.ops:
        move(op)


def _keep_branches_apart(graph: StepGraph) -> None:
    """Fences hold only LLVM's scheduler. Its other passes move arithmetic out of branches, and past them."""
    unused: dict[ir.Operation, None] = {}
    for op in (op for op in children(graph.block) if op in graph.instructions):
        for source in graph.sources[op]:
            unused.pop(source, None)
        if op.name == "scf.if":
            # A value that is first used after the branch would be computed there. This uses it before.
            builder = Builder.before(op)
            if words := [word for each in unused for word in _words(builder, each.results[0])]:
                builder.make(
                    llvm.InlineAsmOp, None, words, "", ",".join("v" * len(words)), has_side_effects=True
                )
            unused = {}
            # A branch without effects would become selects, which cost as much when it is not taken.
            fence(Builder.before(terminator(body_of(op))))
        elif graph.instructions[op].kind == "vector":
            unused[op] = None


def _words(builder: Builder, value: ir.Value) -> list[ir.Value]:
    """The registers that hold a value, if it fills whole ones."""
    count, rest = divmod(length_of(value) * element_bits(value), 32)
    if rest or element_bits(value) not in (16, 32):
        return []
    if not isinstance(value.type, ir.VectorType):
        return [value]
    # IREE rewrites a `vector.bitcast` of narrowed integers into shifts.
    words = builder.value(llvm.BitcastOp, ir.VectorType.get([count], builder.type("f32")), value)
    return list(builder.make(vector.ToElementsOp, words).results)


@dataclass(frozen=True)
class WavePriorities(PlannedPass):
    """In a staggered loop, let the subgroup that is further from its next barrier issue first.

    Each has the higher priority from a barrier until half way to the next. So the one that is behind catches
    up, where a SIMD would otherwise favour its oldest subgroup, which would then idle at the barrier.
    """

    name = "wave-priorities"
    needs = (THREADS,)

    def rewrite(self, kernel: PlannedKernel) -> None:
        if not _is_staggered(kernel) or kernel.ops("rocdl.s.setprio"):
            return
        for loop in _steps(kernel):
            turns: list[list[ir.Operation]] = [[]]
            for op in children(body_of(loop)):
                if op.name == LDS_BARRIER:
                    turns.append([op])
                elif op.name in MATRIX_OPS:
                    turns[-1].append(op)
            for barrier, *matrix in (turn for turn in turns[1:] if len(turn) > 2):
                with loop.location:
                    Builder.before(barrier).make(rocdl.SetPrioOp, 1)
                    Builder.after(matrix[len(matrix) // 2]).make(rocdl.SetPrioOp, 0)
