"""NVIDIA's sm_90a: all of sm_80, and what lets subgroups take roles. `wgmma` and `tma` have the rest."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from layout_passes.dialect.hardware import Hardware
from layout_passes.isa.ampere import Ampere
from layout_passes.isa.ptx import inline, pointer
from layout_passes.isa.wgmma import MOST_COLUMNS

if TYPE_CHECKING:
    from iree.compiler import ir

    from layout_passes.ir.builder import Builder, Int
    from layout_passes.threads.registers import Thread

__all__ = [
    "CONTROL_BYTES",
    "MBARRIER_BYTES",
    "MOST_CONSUMERS",
    "MOST_RING_COPIES",
    "WARPGROUP",
    "Hopper",
    "RegisterSplit",
]

WARPGROUP = 4  # Subgroups.
MOST_CONSUMERS = 16  # Subgroups. More would have under 96 registers.
MBARRIER_BYTES = 8
CONTROL_BYTES = 1024  # Of shared memory, behind the buffers: half for mbarriers, and half to build maps in.
MOST_RING_COPIES = CONTROL_BYTES // 2 // (2 * MBARRIER_BYTES)  # Of all buffers together.
_FEWEST_REGISTERS = 24  # That a warpgroup can keep.
_BESIDE_RESULT = 30  # The registers that ptxas wants for a wgmma, besides those of its result.


class RegisterSplit(NamedTuple):
    """A lane's registers at the launch, and once the producers have handed theirs to the consumers."""

    at_launch: int
    producer: int
    consumer: int

    @classmethod
    def of(cls, consumers: int, resident: int, asked: int, hardware: Hardware) -> RegisterSplit:
        """With `resident` workgroups on a unit. The producers keep at least what they `asked` for."""
        groups, granule = consumers // WARPGROUP, hardware.register_granule
        most = hardware.max_registers // granule * granule
        at_launch = min(most, hardware.register_file // ((groups + 1) * resident) // granule * granule)
        pool = at_launch * (groups + 1)
        needed = min(at_launch, max(asked, _FEWEST_REGISTERS))
        consumer = min(most, (pool - needed) // groups // granule * granule)
        return cls(at_launch, (pool - consumer * groups) // granule * granule, consumer)

    def takes_product(self, columns: int) -> bool:
        """ptxas refuses a wgmma whose operands do not fit the registers at the launch."""
        return min(columns, MOST_COLUMNS) // 2 + _BESIDE_RESULT <= self.at_launch


class Hopper(Ampere):
    """An mbarrier is named by its address. Its phase flips when all the arrivals that it expects are in."""

    has_roles = True

    def widened_fp8(self, thread: Thread, values: ir.Value) -> ir.Value | None:
        from iree.compiler import ir
        from iree.compiler.dialects import nvvm, vector

        builder, (count,), element = thread.builder, values.type.shape, values.type.element_type
        if str(element) not in ("f8E4M3FN", "f8E5M2"):
            return None
        raw, two, halves = (
            builder.value(vector.BitCastOp, thread.vector_type(count, "i8"), values),
            thread.vector_type(2, "f16"),
            [],
        )
        for first in range(0, count, 2):
            pair = builder.value(vector.ShuffleOp, raw, raw, [first, min(first + 1, count - 1)])
            wide = builder.make(nvvm.ConvertF8x2ToF16x2Op, two, pair, ir.TypeAttr.get(element)).result
            halves += [thread.extract(wide, place) for place in (0, 1)]
        return thread.vector_of(halves[:count])

    @staticmethod
    def uniform(value: Int) -> Int:
        """What all lanes have alike. After a shuffle ptxas knows that, and keeps it in one register."""
        from iree.compiler.dialects import nvvm

        builder = value.builder
        everyone, first, last = (builder.constant(number, "i32") for number in (-1, 0, 31))
        shuffle = builder.make(nvvm.ShflOp, everyone, value.value, first, last, nvvm.ShflKind.idx)
        return builder.integer(shuffle.result, "i32")

    @staticmethod
    def is_elected(builder: Builder) -> ir.Value:
        """True in one lane, and always the same."""
        from iree.compiler.dialects import nvvm

        return builder.make(nvvm.ElectSyncOp).result

    @staticmethod
    def sync_lanes(builder: Builder) -> None:
        from iree.compiler.dialects import nvvm

        builder.make(nvvm.SyncWarpOp, builder.constant(-1, "i32"))

    @staticmethod
    def show_writes(builder: Builder) -> None:
        """Orders ordinary writes to shared memory before what the matrix cores and the copy engine read."""
        from iree.compiler.dialects import nvvm

        builder.make(nvvm.FenceProxyOp, nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)

    @staticmethod
    def keep_registers(builder: Builder, count: int, at_launch: int) -> None:
        from iree.compiler.dialects import nvvm

        if count != at_launch:
            action = nvvm.SetMaxRegisterAction["increase" if count > at_launch else "decrease"]
            builder.make(nvvm.SetMaxRegisterOp, count, action)

    @staticmethod
    def expect(mbarrier: Int, arrivals: int) -> None:
        from iree.compiler.dialects import nvvm

        builder = mbarrier.builder
        builder.make(nvvm.MBarrierInitOp, pointer(mbarrier, "shared"), builder.constant(arrivals, "i32"))

    @staticmethod
    def arrive(mbarrier: Int, unless: Int) -> None:
        """In the lanes where `unless` is zero. A predicate, unlike a branch, keeps a step in one block."""
        text = "{ .reg .pred p; setp.eq.u32 p, $1, 0; @p mbarrier.arrive.shared.b64 _, [$0]; }"
        inline(mbarrier.builder, text, [mbarrier.value, unless.value])

    @staticmethod
    def arrive_after_copies(mbarrier: Int) -> None:
        """Once the thread's `cp.async`s so far have landed."""
        from iree.compiler.dialects import nvvm

        mbarrier.builder.make(nvvm.CpAsyncMBarrierArriveOp, pointer(mbarrier, "shared"), noinc=True)

    @staticmethod
    def wait_out(mbarrier: Int, parity: Int) -> None:
        """Until the phase of that parity is over. At the start, the odd one counts as over."""
        # MLIR's op for this gives a time limit, with which ptxas puts the thread to sleep between tries.
        text = "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [$0], $1; @!p bra AGAIN; }"
        inline(mbarrier.builder, text, [mbarrier.value, parity.value])

    @staticmethod
    def meet(number: Int, threads: int, waits: bool) -> None:
        """At the barrier of that number, which opens when so many threads have come."""
        from iree.compiler.dialects import nvvm

        builder, kind = number.builder, nvvm.BarrierOp if waits else nvvm.BarrierArriveOp
        builder.make(kind, barrierId=number.value, numberOfThreads=builder.constant(threads, "i32"))
