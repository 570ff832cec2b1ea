"""TMA: building tensor maps, and the copies that go through them."""

from __future__ import annotations

import re

import numpy as np

from layout_passes.simulator.device.batch import Batch
from layout_passes.simulator.device.clocked.clocks import WARP, Work
from layout_passes.simulator.device.clocked.tensor_maps import FIELDS, MAP_BYTES, TensorMap
from layout_passes.simulator.device.shared_memory import CHUNK
from layout_passes.simulator.errors import LaneFault, blaming
from layout_passes.simulator.instructions.nvidia.barriers import effect
from layout_passes.simulator.instructions.registry import Context, Cost, Operation, lowers, unknown
from layout_passes.simulator.llvm.ir import Instruction
from layout_passes.simulator.llvm.types import SHARED, Array, signed

_TILE_ALIGNMENT = 128


def _require_aligned(lane: int, pointer: int, what: str) -> None:
    if pointer % _TILE_ALIGNMENT:
        cause = f"{what} is {pointer % _TILE_ALIGNMENT} bytes past a multiple of {_TILE_ALIGNMENT}"
        raise LaneFault("misaligned", cause, 0, lane)


def _read_map(batch: Batch, lane: int, pointer: int, instruction: Instruction) -> Array:
    _require_aligned(lane, pointer, "the tensor map in shared memory")
    stamps = {lane // WARP: batch.workgroup.clocks.now(Work.ACCESSES, lane // WARP)}
    chunks = pointer + np.arange(0, MAP_BYTES, CHUNK)
    return batch.workgroup.shared.read_chunks(chunks, lane, stamps, instruction.text).reshape(-1)


@lowers("llvm.nvvm.tensormap.replace.*")
def _replace_field(instruction: Instruction, context: Context) -> Operation:
    field = next((name for name in FIELDS.names or () if f".{name}." in instruction.detail), None)
    is_global = instruction.operands[0].type.space != SHARED or ".global.b1024" in instruction.detail
    if field is None or is_global:
        raise unknown(instruction, "`tensormap.replace` of this field, or outside shared memory")

    def replace_field(batch: Batch, *operands: Array) -> None:
        workgroup = batch.workgroup
        for lane, _, (pointer, *ordinal, value) in workgroup.alike(batch.active, *operands):
            data = _read_map(batch, lane, pointer, instruction)
            data.view(FIELDS)[field][0, *ordinal] = value
            stamp, chunks = workgroup.clocks.now(Work.ACCESSES, lane // WARP), np.arange(0, MAP_BYTES, CHUNK)
            workgroup.shared.write_chunks(pointer + chunks, data, lane, stamp, instruction.text)

    return effect(replace_field)


@lowers("llvm.nvvm.tensormap.cp.fenceproxy.*")
def _publish(instruction: Instruction, context: Context) -> Operation:
    def publish(batch: Batch, targets: Array, sources: Array, *_: Array) -> None:
        workgroup = batch.workgroup
        workgroup.require_whole_warps(batch.active, "tensormap.cp_fenceproxy")
        for lane, _lanes, (target, source) in workgroup.alike(batch.active, targets, sources):
            workgroup.maps.publish(instruction, lane, target, _read_map(batch, lane, source, instruction))

    return effect(publish)


@lowers(*(f"llvm.nvvm.fence.proxy.tensormap{joint}generic.acquire.*" for joint in "_."))
def _acquire(instruction: Instruction, context: Context) -> Operation:
    def acquire(batch: Batch, addresses: Array, _: Array) -> None:
        for lane, _lanes, (address,) in batch.workgroup.alike(batch.active, addresses):
            batch.workgroup.maps.acquire(lane // WARP, address)

    return effect(acquire)


@lowers(*(f"llvm.nvvm.fence.proxy.tensormap{joint}generic.release.*" for joint in "_."))
def _release(instruction: Instruction, context: Context) -> None:
    """Only a map from `tensormap.cp_fenceproxy` is taken, and that has released it."""
    return None


def _check_box(lane: int, tensor: TensorMap, tile: int, corner: list[int], is_load: bool) -> None:
    _require_aligned(lane, tile, "the tile in shared memory")
    if len(corner) != len(tensor.box):
        cause = (
            f"this copy has {len(corner)} coordinates, but its tensor map has {len(tensor.box)} dimensions"
        )
        raise LaneFault("descriptor", cause, 0, lane)
    if (start := corner[0] * tensor.element_bytes) % CHUNK:
        raise LaneFault(
            "misaligned", f"the box starts at byte {start} of a row, no multiple of {CHUNK}", 0, lane
        )
    if not is_load and min(corner) < 0:
        raise LaneFault("out-of-bounds", f"a TMA store may not start at {corner}, before the tensor", 0, lane)


def _check_address(batch: Batch, lane: int, tensor: TensorMap) -> None:
    """An H100 faults on a map whose own address is not mapped, also if the box lies elsewhere."""
    with blaming(lane):
        batch.memory.span_at(tensor.address, 1, "has a tensor map that starts at")


def _load(batch: Batch, by: Instruction, lane: int, operands: list[int], corner: list[int]) -> None:
    workgroup, (tile, pointer, address) = batch.workgroup, operands
    tensor, published = workgroup.maps.use(lane, address)
    _check_box(lane, tensor, tile, corner, is_load=True)
    box, data = tensor.inside(corner), np.zeros((tensor.rows, tensor.row_bytes), np.uint8)
    if len(box.rows):
        _check_address(batch, lane, tensor)
        size = box.columns.stop - box.columns.start
        data[box.rows, box.columns] = batch.memory.read_rows(by, lane, box.addresses, size)
    mbarrier = workgroup.mbarrier(lane, pointer, by.text)
    stamp = mbarrier.next_phase
    workgroup.shared.write_chunks(tensor.chunks(tile), data, lane, stamp, by.text)
    mbarrier.deliver(lane, data.size)
    published.uses[stamp.agent] = stamp.time
    workgroup.last_copies[stamp.agent] = stamp, lane, by.text


def _store(batch: Batch, by: Instruction, lane: int, operands: list[int], corner: list[int]) -> None:
    workgroup, (tile, address) = batch.workgroup, operands
    tensor, published = workgroup.maps.use(lane, address)
    _check_box(lane, tensor, tile, corner, is_load=False)
    box, stamp = tensor.inside(corner), workgroup.tensor_stores.latest(lane // WARP)
    # What is clipped reaches no result, so it may be uninitialised; the reruns with other garbage show that.
    data = workgroup.shared.read_chunks(tensor.chunks(tile), lane, {lane // WARP: stamp}, by.text)
    if len(box.rows):
        _check_address(batch, lane, tensor)
        batch.memory.write_rows(by, lane, box.addresses, data.reshape(tensor.rows, -1)[box.rows, box.columns])
    published.uses[stamp.agent] = stamp.time
    workgroup.last_copies[stamp.agent] = stamp, lane, by.text


@lowers("llvm.nvvm.cp.async.bulk.tensor.*")
def _copy(instruction: Instruction, context: Context) -> Operation:
    """The operands are the tile, a load's mbarrier, the map, the coordinates, and hints."""
    if "prefetch" in instruction.detail:
        return Operation(lambda *_: None)
    rank = re.search(r"\.(\d)d\b", instruction.detail)
    is_load = bool(re.search("g2s|mbarrier", instruction.detail))
    first_coordinate = 3 if is_load else 2
    end = first_coordinate + int(rank[1]) if rank else 0
    # After the coordinates, a cluster's intrinsic has a mask, a cache policy, and a flag for each.
    rest = instruction.operands[end:]
    is_multicast = "multicast" in instruction.detail or (len(rest) > 3 and rest[2].immediate())
    if rank is None or is_multicast or re.search("im2col|gather|scatter|reduce", instruction.detail):
        raise unknown(instruction)

    def copy(batch: Batch, *operands: Array) -> None:
        coordinates = (signed(each, 32) for each in operands[first_coordinate:end])
        if not is_load:
            batch.workgroup.tensor_stores.issue(batch.active)
        for lane, lanes, values in batch.workgroup.alike(
            batch.active, *operands[:first_coordinate], *coordinates
        ):
            for _ in range(lanes):  # Each lane makes a copy of its own, and counts its bytes.
                move = _load if is_load else _store
                move(batch, instruction, lane, values[:first_coordinate], values[first_coordinate:])

    return Operation(copy, takes_batch=True, has_effect=True, writes=True, cost=Cost(tensor_copies=1))


@lowers("llvm.nvvm.cp.async.bulk.commit.group")
def _commit(instruction: Instruction, context: Context) -> Operation:
    return effect(lambda batch: batch.workgroup.tensor_stores.commit(batch.active))


@lowers("llvm.nvvm.cp.async.bulk.wait.group", "llvm.nvvm.cp.async.bulk.wait.group.read")
def _wait(instruction: Instruction, context: Context) -> Operation:
    spared = instruction.operands[0].immediate()
    return effect(lambda batch, _: batch.workgroup.tensor_stores.wait(batch.active, spared))
