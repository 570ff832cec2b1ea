"""What every instruction family provides, and the plain copy and read that every GPU has."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa.traffic import VECTOR_BYTES, Access, Traffic, groups_of, inside

if TYPE_CHECKING:
    from iree.compiler import ir

    from layout_passes.ir.builder import Builder, Int
    from layout_passes.threads.global_memory import GlobalTile
    from layout_passes.threads.registers import Thread
    from layout_passes.threads.shared_memory import SharedBuffer

__all__ = ["CopyPath", "Family", "ReadInstruction"]


class CopyPath:
    """A way from global to shared memory. This one goes through registers, and takes any tile.

    Every other path is asynchronous, and takes only a tile that is an unchanged load. `start` emits it.
    """

    name: ClassVar[str] = "registers"
    address_registers: ClassVar[float] = 0.5  # Of a lane, for each of its loads.
    # Whether one thread has the copy engine move the whole tile. Its load must then have `starts`.
    is_bulk: ClassVar[bool] = False

    @property
    def is_async(self) -> bool:
        """Whatever does not pass through registers lands later, and needs `Family.wait_for_copies`."""
        return type(self) is not CopyPath

    def rows_without_padding(self, writer: NestedLayout, minor: int) -> int:
        """How many rows it must put back to back."""
        return 1

    def obstacle(
        self, writer: NestedLayout, shared: SharedLayout, run: int, hardware: Hardware
    ) -> str | None:
        """Why it cannot copy a tile that is anchored as `writer`.

        In global memory, `run` aligned elements are adjacent along the rows of `shared`.
        """
        return None

    def page_obstacle(self, page: tuple[int, ...] | None, shared: SharedLayout) -> str | None:
        """Why it cannot copy a tile that is strided only within pages of this shape."""
        return None

    def start(self, source: GlobalTile, writer: NestedLayout, buffer: SharedBuffer) -> None:
        raise NotImplementedError


class ReadInstruction:
    """A way from shared memory to registers. This one is a vector load, and fills any layout."""

    name: ClassVar[str] = "plain"
    is_in_place: ClassVar[bool] = False  # Whether the matrix cores read the buffer, and no register does.

    def obstacle(self, reader: NestedLayout, shared: SharedLayout) -> str | None:
        """Why it cannot fill `reader`. The answer must not depend on the number of subgroups or batches."""
        return None

    def accesses(self, traffic: Traffic, shared: SharedLayout) -> list[Access]:
        columns = sorted(traffic.layout.register_offsets(shared.minor), key=shared.gathered)
        return traffic.runs_along(shared.minor, groups_of(columns, _widest(traffic, shared, columns)))

    def position(
        self, layout: NestedLayout, access: Access, shared: SharedLayout, subgroup: Any, lane: Any
    ) -> tuple[Any, ...]:
        return inside(layout, access.elements, shared.shape, subgroup, lane)

    def bytes_per_address(self, access: Access, shared: SharedLayout) -> int:
        """What the banks serve for each lane that gives an address."""
        return len(access.elements) * shared.element_bytes

    def emit(self, buffer: SharedBuffer, layout: NestedLayout, access: Access, index: ir.Value) -> ir.Value:
        """The vector of `access.elements`."""
        from iree.compiler.dialects import vector

        size, result = self.bytes_per_address(access, buffer.layout), buffer.vector_type(access)
        return buffer.thread.builder.make(
            vector.LoadOp, result, buffer.memref, [index], alignment=size
        ).result


def _widest(traffic: Traffic, shared: SharedLayout, columns: list[int]) -> int:
    """The most of a lane's `columns` that are adjacent and aligned, in every lane."""
    layout, places = traffic.layout, np.array([shared.gathered(column) for column in columns])
    starts = np.atleast_1d(shared.gathered(layout.origin(*traffic.threads())[shared.minor]))
    width = VECTOR_BYTES // shared.element_bytes
    if layout.shape[shared.minor] > shared.shape[shared.minor]:
        # Past the tile a lane repeats one run (see `inside`), so an access must not span several.
        width = min(width, layout.element_tile[shared.minor])
    while width > 1:
        aligned = [len(places), shared.pitch, shared.shape[shared.minor], *shared.swizzle, *starts]
        if not any(number % width for number in aligned):
            groups = places.reshape(-1, width)
            if (groups == groups[:, :1] // width * width + np.arange(width)).all():
                break
        width //= 2
    return width


class Family(abc.ABC):
    """The instructions of a line of GPUs, other than its copies and reads."""

    # Whether the register allocator holds all the weights, packed, before it frees the scores.
    packs_weights_first: ClassVar[bool]
    has_max3: ClassVar[bool] = False  # Whether one instruction gives the largest of three floats.
    # Whether a step's bookkeeping takes the forms that leave LLVM the least for the vector unit: the limit of
    # a lazy softmax, a mask's edges and the last tile's size. On an H100 they cost up to 15%.
    spares_vector_unit: ClassVar[bool] = False
    # Whether it is up to us to put vector instructions behind matrix ones. On NVIDIA, ptxas does.
    hides_vector_work: ClassVar[bool] = False
    read_ahead_registers: ClassVar[int] = 0  # What `interleave` may fill with reads of shared memory.
    can_stagger: ClassVar[bool] = False  # Whether it has a `half_barrier`.
    has_roles: ClassVar[bool] = False  # Whether its subgroups can be producers and consumers.

    @abc.abstractmethod
    def multiply(self, thread: Thread, intrinsic: Intrinsic, operands: list[ir.Value]) -> ir.Value:
        """One matrix instruction, on a lane's part of the lhs, the rhs and the accumulator.

        For a scaled one, the lhs and the rhs are each words and an exponent.
        """

    def swap(self, thread: Thread, word: ir.Value, mask: int) -> ir.Value:
        """The i32 `word` of the lane whose number differs in the bits `mask`."""
        from iree.compiler.dialects import gpu

        operands = [thread.builder.constant(n, "i32") for n in (mask, thread.hardware.subgroup_size)]
        return thread.builder.make(gpu.ShuffleOp, word, *operands, gpu.ShuffleMode.XOR).results[0]

    def pair(
        self, thread: Thread, first: tuple[ir.Value, int], second: tuple[ir.Value, int]
    ) -> ir.Value | None:
        """An i32 of two halves, each given as an i32 and 0 or 1. None leaves that to the back end."""
        return None

    def two_bytes(self, low: tuple[Int, Int | int], high: tuple[Int, Int | int]) -> Int:
        """An i32 whose halves start with these bytes, each given as an i32 and 0 to 3. The rest is open."""
        from iree.compiler.dialects import arith

        first, second = (word.apply(arith.ShRUIOp, byte * 8) for word, byte in (low, high))
        return (first & 0xFFFF).apply(arith.OrIOp, second.apply(arith.ShLIOp, 16))

    def masked_and_flipped(self, word: Int, mask: int, flip: int) -> Int:
        return (word & mask) ^ flip

    def widened_fp8(self, thread: Thread, values: ir.Value) -> ir.Value | None:
        """A vector of fp8 as f16. None leaves that to the back end."""
        return None

    @abc.abstractmethod
    def in_any_lane(self, thread: Thread, condition: ir.Value) -> ir.Value: ...

    @abc.abstractmethod
    def exp2(self, builder: Builder, exponent: ir.Value) -> ir.Value:
        """Of an f32. Results below 2**-126 may become zero."""

    @abc.abstractmethod
    def barrier(self, builder: Builder) -> None:
        """Orders shared memory only: loads from global memory into registers stay in flight across it."""

    @abc.abstractmethod
    def wait_for_copies(self, builder: Builder, spared: int) -> None:
        """For all but the `spared` copies that the thread started last."""

    def counted_barrier(self, builder: Builder) -> None:
        """One that is never merged with its neighbour, as staggered halves may need two in a row."""
        raise NotImplementedError

    def half_barrier(self, thread: Thread, half: int) -> None:
        raise NotImplementedError

    def keep_loads_below(self, builder: Builder) -> None:  # noqa: B027
        """Stops the back end from starting later loads above this point, if it is prone to."""

    @abc.abstractmethod
    def ask_for_occupancy(
        self, function: ir.Operation, subgroups_per_simd: int, workgroups: int
    ) -> str | None:
        """Tells the register allocator what to leave room for. Returns a configuration for the launch."""
