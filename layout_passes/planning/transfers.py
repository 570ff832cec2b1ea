"""Decides how each operand travels, once. The cost model, the passes and `layout-explain` read the result."""

from __future__ import annotations

import functools
from dataclasses import replace

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.shared_layout import SharedLayout
from layout_passes.isa import COPY_PATHS, PLAIN_COPY, PLAIN_READ, READS, copy_paths_of, reads_of
from layout_passes.isa.traffic import VECTOR_BYTES, Traffic, run_dim
from layout_passes.planning.bank_conflicts import choose_shared_layout
from layout_passes.planning.copy_layouts import TileCopy, copiers
from layout_passes.planning.plan import Plan, Transfer, anchor_of, fragment_of, roles_and_transfers, roles_of
from layout_passes.planning.problem import Problem, Role, Tile
from layout_passes.planning.role_transfers import role_transfer, with_spare_room_used
from layout_passes.planning.schedule import schedule_for

__all__ = ["buffered", "completed", "copy_of", "spelt_out", "transfers_for", "with_plain_loads"]


def copy_of(tile: Tile, plan: Plan, hardware: Hardware) -> TileCopy:
    shape = tuple(map(plan.tile, tile.dims))
    subgroups = copiers(shape, plan.subgroups, plan.producers)
    return TileCopy(shape, tile.minor, tile.element_bytes, subgroups, hardware.subgroup_size)


def transfers_for(problem: Problem, plan: Plan, hardware: Hardware) -> tuple[Transfer, ...]:
    """What `promote`, `residence` and `stage_results` stand for, with one plain buffer each."""
    is_staged = {"stays": plan.residence != "direct", "streams": plan.promote, "result": plan.stage_results}
    transfers = []
    for role in roles_of(problem, plan):
        if not is_staged[role.kind]:
            transfers.append(Transfer(role.name))
            continue
        copy = copy_of(role.tile, plan, hardware)
        if plan.producers:
            transfers.append(role_transfer(problem, plan, role, copy, hardware))
        elif role.kind == "result":
            transfers.append(
                Transfer(role.name, PLAIN_COPY.name, copy.minor, *copy.best_block(role.tile.run))
            )
        else:
            reread = role.kind == "stays" and plan.residence == "shared"
            transfers.append(_inbound(role, copy, fragment_of(problem, plan, role), reread, hardware))
    return tuple(transfers)


@functools.lru_cache(maxsize=4096)
def _inbound(role: Role, copy: TileCopy, reader: NestedLayout, reread: bool, hardware: Hardware) -> Transfer:
    rows = copy.plain_buffer()
    read = next(each for each in reads_of(hardware).values() if each.obstacle(reader, rows) is None)
    # If a lane wants runs across the rows and no instruction transposes, the copy does so in registers.
    along, depth = run_dim(reader, copy.minor), 1
    if along != copy.minor and read is PLAIN_READ:
        depth = min(reader.element_tile[along], VECTOR_BYTES // copy.element_bytes)
    block, path = copy.best_block(role.tile.run, depth), PLAIN_COPY
    if depth == 1 and role.tile.is_copy:
        writer, paths = copy.layout(*block), copy_paths_of(hardware).values()
        usable = (each for each in paths if not each.page_obstacle(role.tile.page_in(copy.shape), rows))
        path = next(each for each in usable if each.obstacle(writer, rows, block[0], hardware) is None)
    page = role.tile.lookup(copy.shape)
    return Transfer(role.name, path.name, copy.minor, *block, read.name, reread=reread, page=page)


def buffered(problem: Problem, plan: Plan, buffers: int) -> Plan:
    """A plan that has transfers, with the copies and the schedule that `buffers` stands for."""
    transfers = tuple(
        replace(transfer, copies=buffers)
        if buffers > 1 and role.kind == "streams" and transfer.is_staged
        else transfer
        for role, transfer in roles_and_transfers(problem, plan)
    )
    return replace(plan, buffers=buffers, transfers=transfers, schedule=schedule_for(problem, plan, buffers))


def spelt_out(problem: Problem, plan: Plan, hardware: Hardware) -> Plan:
    """`plan` with the transfers and the schedule that its other fields stand for, where it gives none."""
    given = plan.schedule
    if not plan.transfers:
        plan = buffered(
            problem, replace(plan, transfers=transfers_for(problem, plan, hardware)), plan.buffers
        )
        plan = with_spare_room_used(problem, plan, hardware) if plan.producers else plan
    return replace(plan, schedule=given or schedule_for(problem, plan, plan.buffers))


def completed(problem: Problem, plan: Plan, hardware: Hardware) -> Plan:
    """`plan` with nothing left open. Laying out buffers is slow, so only a plan that is used gets this."""
    plan = spelt_out(problem, plan, hardware)
    transfers = []
    for role, transfer in roles_and_transfers(problem, plan):
        if transfer.is_staged and transfer.shared is None:
            transfer = replace(transfer, shared=_shared_layout(problem, plan, role, transfer, hardware))
        transfers.append(transfer)
    return replace(plan, transfers=tuple(transfers))


def with_plain_loads(problem: Problem, plan: Plan, hardware: Hardware) -> Plan:
    """The plan to follow without `wide-loads`: its buffers and schedule must suit other accesses."""
    transfers = []
    for role, transfer in roles_and_transfers(problem, plan):
        if plan.producers:
            # Its buffers are as the matrix cores need them. Results can only be staged by the copy engine.
            read = transfer.read if READS[transfer.read].is_in_place else PLAIN_READ.name
            is_staged = transfer.is_staged and role.kind != "result"
            transfers.append(
                replace(transfer, path=PLAIN_COPY.name, read=read) if is_staged else Transfer(role.name)
            )
            continue
        width, _ = copy_of(role.tile, plan, hardware).best_block(role.tile.run)
        plain = Transfer(
            role.name, PLAIN_COPY.name, transfer.minor, width, copies=transfer.copies, reread=transfer.reread
        )
        transfers.append(plain if transfer.is_staged else transfer)
    return completed(problem, replace(plan, transfers=tuple(transfers), schedule=None), hardware)


def _shared_layout(
    problem: Problem, plan: Plan, role: Role, transfer: Transfer, hardware: Hardware
) -> SharedLayout:
    copy = replace(copy_of(role.tile, plan, hardware), minor=transfer.minor)
    sides, minor = [copy.layout(transfer.width, transfer.depth), anchor_of(problem, plan, role)], copy.minor
    if role.kind == "result":
        sides, minor = sides[::-1], 1
    path, read = COPY_PATHS[transfer.path], READS[transfer.read]
    return choose_shared_layout(
        SharedLayout.plain(copy.shape, copy.element_bytes, minor),
        Traffic(sides[0], PLAIN_READ, copy.subgroups, copy.lanes),
        Traffic(sides[1], read, copy.subgroups, copy.lanes),
        hardware,
        may_pad=plan.padded,
        may_reorder=read is PLAIN_READ and not path.is_async,
        fold=path.rows_without_padding(sides[0], minor),
    )
