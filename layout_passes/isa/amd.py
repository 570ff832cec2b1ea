"""What CDNA and RDNA have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.isa.family import Family

if TYPE_CHECKING:
    from iree.compiler import ir

    from layout_passes.ir.builder import Builder
    from layout_passes.threads.registers import Thread

__all__ = ["SPACER", "Amd", "fence"]

# To MLIR this intrinsic has effects, and LLVM deletes it.
SPACER = "llvm.donothing"


def fence(builder: Builder) -> None:
    """LLVM's scheduler moves no instruction across it."""
    from iree.compiler.dialects import rocdl

    builder.make(rocdl.SchedBarrier, builder.attribute("#rocdl.sched_group_mask<none>"))


class Amd(Family):
    packs_weights_first = True
    has_max3 = True
    spares_vector_unit = True
    read_ahead_registers = 24

    def multiply(self, thread: Thread, intrinsic: Intrinsic, operands: list[ir.Value]) -> ir.Value:
        from iree.compiler.dialects import amdgpu

        kind = amdgpu.MFMAOp if thread.hardware.matrix_op == "mfma" else amdgpu.WMMAOp
        lhs, rhs = (thread.extract(each, 0) if each.type.shape == [1] else each for each in operands[:2])
        return thread.builder.make(kind, intrinsic.m, intrinsic.n, intrinsic.k, lhs, rhs, operands[2]).result

    def in_any_lane(self, thread: Thread, condition: ir.Value) -> ir.Value:
        from iree.compiler.dialects import rocdl

        bits = f"i{thread.hardware.subgroup_size}"
        lanes = thread.builder.make(rocdl.BallotOp, thread.builder.type(bits), condition).result
        return thread.builder.integer(lanes, bits).compare("ne", 0)

    def exp2(self, builder: Builder, exponent: ir.Value) -> ir.Value:
        from iree.compiler.dialects import rocdl

        return builder.make(rocdl.ROCDLExp2, exponent.type, exponent).result

    def barrier(self, builder: Builder) -> None:
        from iree.compiler.dialects import amdgpu

        builder.make(amdgpu.LDSBarrierOp)

    def wait_for_copies(self, builder: Builder, spared: int) -> None:
        from iree.compiler.dialects import rocdl

        builder.make(rocdl.WaitAsyncmarkOp, spared)

    def keep_loads_below(self, builder: Builder) -> None:
        fence(builder)

    def pair(self, thread: Thread, first: tuple[ir.Value, int], second: tuple[ir.Value, int]) -> ir.Value:
        """On RDNA, LLVM would move the halves one by one, and then the word."""
        from iree.compiler.dialects import llvm

        builder, ((low, low_half), (high, high_half)) = thread.builder, (first, second)
        # Each byte of the selector names a byte: 0 to 3 of the second operand, and 4 to 7 of the first.
        selector = builder.constant(0x05040100 + low_half * 0x0202 + high_half * 0x02020000, "i32")
        operands = [high, low, selector]
        return builder.make(llvm.CallIntrinsicOp, low.type, "llvm.amdgcn.perm", operands, [], []).result

    def ask_for_occupancy(
        self, function: ir.Operation, subgroups_per_simd: int, workgroups: int
    ) -> str | None:
        return f'{{llvm_func_attrs = {{"amdgpu-waves-per-eu" = "{subgroups_per_simd}"}}}}'
