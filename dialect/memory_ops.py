"""The tile ops that move tiles through shared memory. `global_ops` has the loads and stores.

An op's operands say what it computes, and its fields say how. The guards check every field, so a wrong one
is refused and never changes a result. K's way to the matrix cores, in step %i of the loop, is

    %k = load(%binding, %offset, sizes..., strides...)       {minor = 0, run = 8}
    copy(to_layout(%k), %buffer, %i)                         {path = "cp.async"}
    wait() {spared = 0}; gpu.barrier
    to_layout(read(%buffer, %i))                             {instruction = "ldmatrix"}
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, Literal

from iree.compiler import ir

from layout_passes.dialect.declared_op import DeclaredOp, Field, Operand
from layout_passes.dialect.records import Natural
from layout_passes.dialect.shared_layout import SharedLayout

__all__ = [
    "BufferOp",
    "CopyOp",
    "HalfBarrierOp",
    "Phase",
    "ReadOp",
    "SharedOp",
    "StepOp",
    "TransferOp",
    "TransposedReadOp",
    "TransposedTransferOp",
    "WaitOp",
    "is_buffer",
    "workgroup_memory",
]

Phase = Literal["loop", "results"]


def workgroup_memory() -> ir.Attribute:
    return ir.Attribute.parse("#gpu.address_space<workgroup>")


class StepOp(DeclaredOp):
    """Says that its block is one step along the stream, and gives the step's number."""

    name = "layout_passes.step"
    signature = "(index) -> ()"
    number = Operand(0)

    @classmethod
    def create(cls, ip: ir.InsertionPoint, number: ir.Value) -> StepOp:
        return cls._create(ip, [], [number])

    @property
    def loop(self) -> ir.Operation | None:
        """None once `canonicalize` has unrolled a loop of one step."""
        parent = self.op.parent
        return parent if parent.name == "scf.for" and self.number == self.op.block.arguments[0] else None


class _Delivery(DeclaredOp):
    """It gives a tile as it lies in a buffer."""

    transposes: ClassVar[bool] = False

    @classmethod
    def _result_type(cls, stored: ir.ShapedType, as_vector: bool) -> ir.Type:
        shape = stored.shape[::-1] if cls.transposes else stored.shape[1:] if as_vector else stored.shape
        return ir.RankedTensorType.get(shape, stored.element_type)

    @classmethod
    def _gives(cls, stored: ir.ShapedType, given: ir.Type) -> bool:
        as_vector = stored.shape[0] == 1 and given.rank == 1
        return bool(stored.rank == 2 and given == cls._result_type(stored, as_vector))


class TransferOp(_Delivery):
    """Its tile, unchanged, which is to pass through shared memory as the plan's transfer `operand` says.

    A tile of one row may come out as a vector.
    """

    name = "layout_passes.transfer"
    signature = "(tile) -> (tile)"
    tile = Operand(0)
    operand = Field[str](str)

    @classmethod
    def create(
        cls, ip: ir.InsertionPoint, tile: ir.Value, operand: str, as_vector: bool = False
    ) -> TransferOp:
        return cls._create(ip, [cls._result_type(tile.type, as_vector)], [tile], operand=operand)

    def _verify(self) -> Iterator[str]:
        if not self._gives(self.tile.type, self.result.type):
            yield "its operand and result must be of one type, with two dimensions"


class TransposedTransferOp(TransferOp):
    """The transpose of a tile that another transfer has brought to shared memory. It takes no second copy."""

    name = "layout_passes.transposed_transfer"
    transposes = True


class BufferOp(DeclaredOp):
    """Room in shared memory for `copies` tiles. Step `i` has copy `i % copies`.

    Buffers of different phases share their memory: results are staged where the loop's tiles were.
    """

    name = "layout_passes.buffer"
    signature = "() -> (memref)"
    operand = Field[str](str)
    layout = Field[SharedLayout](SharedLayout)
    copies = Field[int](Literal[1, 2, 3, 4, 5, 6, 7, 8])
    phase = Field[Phase](Phase)

    @classmethod
    def create(
        cls, ip: ir.InsertionPoint, element: ir.Type, operand: str, layout: SharedLayout, phase: Phase
    ) -> BufferOp:
        memref = ir.MemRefType.get(list(layout.shape), element, None, workgroup_memory())
        return cls._create(ip, [memref], [], operand=operand, layout=layout, copies=1, phase=phase)

    def _verify(self) -> Iterator[str]:
        layout, memref = self.layout, self.result.type
        bits = getattr(memref.element_type, "width", 0)
        if (list(layout.shape), layout.element_bytes * 8) != (memref.shape, bits):
            yield f"the shape and element_bytes of its layout must be those of {memref}"
        elif layout.flaw:
            yield f"its layout cannot hold the tile: {layout.flaw}"


def is_buffer(memref: ir.Value) -> bool:
    return isinstance(memref, ir.OpResult) and BufferOp.of(memref.owner.operation) is not None


class SharedOp(DeclaredOp):
    """`step` says whose tile it is. It is None for a tile that all steps share."""

    memref: ir.Value
    step: ir.Value | None
    tile: ir.Value

    @property
    def buffer(self) -> BufferOp:
        return BufferOp(self.memref.owner.operation)

    def for_step(self, step: ir.Value) -> None:
        """Replaces an access that has no step with one that has."""
        fields = {name: self.op.attributes[name] for name in self.op.attributes}
        results, here = [result.type for result in self.op.results], ir.InsertionPoint(self.op)
        new = ir.Operation.create(
            self.name, results, [*self.op.operands, step], fields, loc=self.op.location, ip=here
        )
        for result, replacement in zip(self.op.results, new.results, strict=True):
            result.replace_all_uses_with(replacement)
        self.op.erase()
        self.op = new

    def _verify(self) -> Iterator[str]:
        tile, memref = self.tile.type, self.memref.type
        if not is_buffer(self.memref):
            yield f"its memref must be the result of a {BufferOp.name}"
        elif not self._fits(tile, memref):
            yield f"its tile is a {tile}, but its buffer a {memref}"

    def _fits(self, tile: ir.Type, memref: ir.Type) -> bool:
        return (tile.shape, tile.element_type) == (memref.shape, memref.element_type)


class CopyOp(SharedOp):
    """Puts a tile in a buffer. On an asynchronous `path` it is there only after a `wait`."""

    name = "layout_passes.copy"
    signature = "(tile, memref, index?) -> ()"
    tile = Operand(0)
    memref = Operand(1)
    step = Operand(2)
    path = Field[str](str)

    @classmethod
    def create(
        cls, ip: ir.InsertionPoint, tile: ir.Value, buffer: BufferOp, step: ir.Value | None, path: str
    ) -> CopyOp:
        return cls._create(ip, [], [tile, buffer.result, *([] if step is None else [step])], path=path)


class ReadOp(SharedOp, _Delivery):
    """The tile that was copied to a buffer."""

    name = "layout_passes.read"
    signature = "(memref, index?) -> (tile)"
    memref = Operand(0)
    step = Operand(1)
    instruction = Field[str](str)

    @classmethod
    def create(
        cls,
        ip: ir.InsertionPoint,
        buffer: BufferOp,
        step: ir.Value | None,
        instruction: str,
        as_vector: bool = False,
    ) -> ReadOp:
        tile = cls._result_type(buffer.result.type, as_vector)
        operands = [buffer.result, *([] if step is None else [step])]
        return cls._create(ip, [tile], operands, instruction=instruction)

    @property
    def tile(self) -> ir.Value:
        return self.result

    @property
    def layout(self) -> SharedLayout:
        """The buffer's, over the dimensions of this tile."""
        stored = self.buffer.layout
        return stored.transposed if self.transposes else stored

    def _fits(self, tile: ir.Type, memref: ir.Type) -> bool:
        return self._gives(memref, tile)


class TransposedReadOp(ReadOp):
    name = "layout_passes.transposed_read"
    transposes = True


class WaitOp(DeclaredOp):
    """Waits for the thread's asynchronous copies, but for the `spared` ones that it started last.

    Other threads see them only after a barrier as well.
    """

    name = "layout_passes.wait"
    signature = "() -> ()"
    spared = Field[int](Natural)

    @classmethod
    def create(cls, ip: ir.InsertionPoint, spared: int) -> WaitOp:
        return cls._create(ip, [], [], spared=spared)


class HalfBarrierOp(DeclaredOp):
    """A barrier that only the first or the second `half` of the subgroups goes to. It orders no memory.

    The other half answers it with its next barrier. So this half is one barrier behind from here on, until
    the other has gone to one of these too.
    """

    name = "layout_passes.half_barrier"
    signature = "() -> ()"
    half = Field[int](Literal[0, 1])

    @classmethod
    def create(cls, ip: ir.InsertionPoint, half: int) -> HalfBarrierOp:
        return cls._create(ip, [], [], half=half)
