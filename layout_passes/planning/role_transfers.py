"""Decides how each operand travels in a plan with producers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa import BULK_COPY, COPY_PATHS, IN_PLACE, copy_paths_of, reads_of
from layout_passes.isa.hopper import CONTROL_BYTES, WARPGROUP
from layout_passes.isa.panels import panelled, with_rows_of
from layout_passes.isa.tma import store_obstacle
from layout_passes.planning.copy_layouts import TileCopy
from layout_passes.planning.plan import (
    TWIN,
    Plan,
    Transfer,
    anchor_of,
    roles_and_transfers,
    round_up,
)
from layout_passes.planning.problem import ONE, Problem, Role

_REGISTERS_FOR_BULK, _REGISTERS_FOR_ROWS, _REGISTERS_PER_TILE, _REGISTERS_PER_LOAD = 32, 24, 8, 2
_REGISTERS_FOR_PAIRS = 40
_PRODUCER_LANES = 128
# Columns of a result whose columns are contiguous. Fewer are as quickly stored by lanes.
_FEWEST_TRANSPOSED = 32

__all__ = [
    "can_take_twin",
    "has_direct_mask",
    "lane_accesses",
    "producer_registers",
    "role_transfer",
    "shared_bytes_with_roles",
    "with_spare_room_used",
]


def role_transfer(problem: Problem, plan: Plan, role: Role, copy: TileCopy, hardware: Hardware) -> Transfer:
    """For an operand or a result that is to be staged, with as little room as will do."""
    tile, anchor = role.tile, anchor_of(problem, plan, role)
    block, may_go_in_bulk = copy.best_block(tile.run), tile.is_plane and plan.persistent
    if role.kind == "result":
        for shared in _parts_of_result(plan, copy):
            columns = problem.extent(tile.dims[1]).size
            if may_go_in_bulk and not store_obstacle(anchor, plan.subgroups, shared, tile.run, columns):
                return Transfer(role.name, BULK_COPY.name, copy.minor, *block, shared=shared)
        return Transfer(role.name)
    if role.side == 1 and can_take_twin(problem, plan, role) and not plan.pipelined:
        return Transfer(role.name, TWIN)
    shared, writer = panelled(copy.shape, copy.element_bytes, copy.minor, plan.padded), copy.layout(*block)
    if ONE in tile.dims:
        shared = copy.plain_buffer()
    paths = [BULK_COPY] * may_go_in_bulk + [
        each for each in copy_paths_of(hardware).values() if not each.is_bulk
    ]
    paths = [each for each in paths if not each.page_obstacle(tile.page_in(copy.shape), shared)]
    usable = (each for each in paths if tile.is_copy or not each.is_async)
    path = next(each for each in usable if each.obstacle(writer, shared, tile.run, hardware) is None)
    if role.side == 2 and not path.is_async and ONE not in tile.dims:
        return Transfer(role.name)  # The producers' few lanes would be slower than the consumers' own loads.
    reread = role.kind == "stays" and plan.residence == "shared"
    read = next(each for each in reads_of(hardware).values() if each.obstacle(anchor, shared) is None)
    if reread or (role.kind == "streams" and role.side < 2 and not tile.packing):
        read = IN_PLACE
    page = tile.lookup(copy.shape)
    return Transfer(
        role.name, path.name, copy.minor, *block, read.name, reread=reread, shared=shared, page=page
    )


def _parts_of_result(plan: Plan, copy: TileCopy) -> Iterator[SharedLayout]:
    """Buffers for as few of its columns as the copy engine takes well, the best first."""
    rows, columns = copy.shape
    if copy.minor == 1:
        for padded in (plan.padded, False):
            shared = panelled(copy.shape, copy.element_bytes, copy.minor, padded)
            yield replace(shared, shape=(rows, min(shared.pitch, columns)))
    elif columns >= _FEWEST_TRANSPOSED:
        part = max(each for each in range(8, 65, 8) if columns % each == 0)
        yield with_rows_of(rows // plan.subgroups * copy.element_bytes, (rows, part), copy.element_bytes, 0)


def can_take_twin(problem: Problem, plan: Plan, role: Role) -> bool:
    """Whether an earlier product's B is this one, transposed, in tiles of the same size."""
    twin = problem.products[role.product].twin
    return twin is not None and plan.tile(problem.products[twin].reduced) == plan.tile(role.tile.dims[1])


def has_direct_mask(problem: Problem, plan: Plan) -> bool:
    """Whether the consumers load a mask or a bias themselves."""
    pairs = roles_and_transfers(problem, plan)
    direct = (role.kind == "streams" and role.side == 2 and not each.is_staged for role, each in pairs)
    return any(direct) or (bool(problem.mask_bytes) and not plan.stage_inputs)


def lane_accesses(role: Role, transfer: Transfer, plan: Plan) -> int:
    """How many loads a lane of the producers makes for a tile, unless it is a single row."""
    if not transfer.is_staged or transfer.is_bulk or ONE in role.tile.dims:
        return 0
    return -(-math.prod(map(plan.tile, role.tile.dims)) // (transfer.width * _PRODUCER_LANES))


def producer_registers(problem: Problem, plan: Plan) -> int:
    """What a lane needs. The addresses of all its loads are kept, and one tile's data at a time."""
    addresses, data = 0, 0
    for role, transfer in roles_and_transfers(problem, plan):
        if not transfer.is_staged or transfer.is_bulk:
            continue
        loads = lane_accesses(role, transfer, plan)
        addresses += loads * _REGISTERS_PER_LOAD + _REGISTERS_PER_TILE * bool(loads)
        if not COPY_PATHS[transfer.path].is_async:
            words = -(-transfer.width * role.tile.element_bytes // 4)
            data = max(data, loads * words, _REGISTERS_FOR_ROWS)
    needed = _REGISTERS_FOR_BULK + addresses + data
    # Under a band, pairing long tiles with short ones takes a few more. One warpgroup can spare them.
    is_paired = problem.density < 1 and plan.subgroups == WARPGROUP
    return max(needed, _REGISTERS_FOR_PAIRS) if is_paired else needed


def shared_bytes_with_roles(plan: Plan) -> int:
    """Results are staged beside the operands, as the next tile's are on their way by then."""
    layouts = ((each.shared, each.copies) for each in plan.transfers if each.is_staged and each.shared)
    rooms = (
        round_up(shared.size * shared.element_bytes * copies, shared.alignment) for shared, copies in layouts
    )
    return CONTROL_BYTES + sum(rooms)


def with_spare_room_used(problem: Problem, plan: Plan, hardware: Hardware) -> Plan:
    """Stages whole results if they fit, or none if no part does, and then fetches the next rows ahead."""
    room = plan.shared_room(hardware)

    def changed(kind: str, change: Callable[[Role, Transfer], Transfer]) -> Plan:
        pairs = roles_and_transfers(problem, plan)
        transfers = (
            change(role, each) if role.kind == kind and each.is_staged else each for role, each in pairs
        )
        return replace(plan, transfers=tuple(transfers))

    def whole(role: Role, transfer: Transfer) -> Transfer:
        assert transfer.shared is not None
        return replace(transfer, shared=replace(transfer.shared, shape=tuple(map(plan.tile, role.tile.dims))))

    if shared_bytes_with_roles(plan) > room:
        return changed("result", lambda role, _: Transfer(role.name))
    for kind, change in (("result", whole), ("stays", lambda _, transfer: replace(transfer, copies=2))):
        if shared_bytes_with_roles(roomier := changed(kind, change)) <= room:
            plan = roomier
    return plan
