"""Counts what one subgroup holds and does in one step of a plan. Registers and cycles are estimates."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.shared_layout import BUFFER_ALIGNMENT
from layout_passes.isa import COPY_PATHS, family_of
from layout_passes.planning.bank_conflicts import MOST_PADDING
from layout_passes.planning.copy_layouts import TileCopy
from layout_passes.planning.plan import TWIN, Plan, Transfer, roles_and_transfers, round_up
from layout_passes.planning.problem import ONE, ROWS, STREAM, Problem, Product, Role, Tile
from layout_passes.planning.role_transfers import has_direct_mask, shared_bytes_with_roles
from layout_passes.planning.transfers import copy_of

__all__ = ["Needs", "needs_of"]

_ALU_PER_SCORE = 3.5  # Maximum, scale, sum and half a conversion.
_ALU_PER_STEP = 40.0  # The loop, its waits and the checks on the maximum.
_BASE_REGISTERS = 18  # Counters, row statistics and pointers.
_SCORES_AHEAD = 0.5  # Of a tile of scores: the one before is partly packed into weights by then.
_CONSUMER_REGISTERS = 6  # Beyond those: the rounds, and the places in the rings.
_SOFTMAX_AHEAD, _GRADIENTS_AHEAD = 4, 12  # What ptxas takes beyond the tiles, where those run ahead.
_DIRECT_MASK_REGISTERS = 1.5  # For each score, as ptxas starts all of a step's loads at once.
_BAND_REGISTERS = 10  # Indices for the tiles on a band's edge.
_SCORE_FUNCTION_REGISTERS = 12  # The values in between, of the several scores that are under way.
_UNPACKING_REGISTERS = 16  # Words, scales and masks.
_FITTED_DEPTH = 4  # The costs of a transposing copy were fitted to blocks this deep, and are taken for all.
_SWIZZLED_ADDRESSES = 5  # XOR keeps a tile's accesses from sharing one address register.


@dataclass
class Needs:
    """Registers are a lane's; `mma` is in cycles, `alu` in instructions, and the rest in bytes."""

    held: float = _BASE_REGISTERS  # Across the loop.
    passing: float = 0  # Scores and operand fragments, within a step.
    scores_ahead: float = 0  # What more is held if the first product runs ahead.
    mma: float = 0
    alu: float = _ALU_PER_STEP
    softmax_cycles: float = 0  # The part of that which is done for each score.
    shared_read: float = 0
    streamed: int = 0  # By the whole workgroup, as are the rooms.
    result_room: int = 0
    rooms: dict[str, int] = field(default_factory=dict)  # For one copy of each staged operand.
    in_transit: dict[str, float] = field(default_factory=dict)  # The registers that a tile passes through.

    def registers(self, plan: Plan) -> int:
        fetches = plan.schedule.subjects("fetch") if plan.schedule else []
        fetched = sum(self.in_transit[name] for name in fetches)
        # A tile that is not fetched ahead goes through by itself, while no scores are held.
        others = (registers for name, registers in self.in_transit.items() if name not in fetches)
        ahead = self.scores_ahead * bool(plan.schedule and plan.schedule.multiplies_ahead)
        return math.ceil(self.held + ahead + max([self.passing, *others]) + fetched)

    def shared_bytes(self, plan: Plan) -> int:
        if plan.producers:
            return shared_bytes_with_roles(plan)
        in_loop = sum(self.rooms.get(transfer.operand, 0) * transfer.copies for transfer in plan.transfers)
        return max(self.result_room, in_loop)


def needs_of(problem: Problem, plan: Plan, hardware: Hardware) -> Needs:
    """Of a plan with transfers. They hold for any number of copies, and any schedule."""
    needs, tiles = Needs(), dict(plan.tiles)
    fragments = [
        _add_product(needs, problem, index, plan, hardware) for index in range(len(problem.products))
    ]
    for role, transfer in roles_and_transfers(problem, plan):
        _add_transfer(needs, role, transfer, plan, hardware)
    needs.passing += max(fragments)
    if plan.producers:
        vectors = sum(ONE in tile.dims for tile in problem.score_inputs)
        needs.held += (
            _CONSUMER_REGISTERS + (_SOFTMAX_AHEAD if problem.softmax else _GRADIENTS_AHEAD) * plan.pipelined
        )
        needs.passing += vectors * tiles[STREAM] / 8  # A lane has a quarter, and holds half of that at once.
        needs.alu += vectors * tiles[STREAM] / 4
        needs.passing += _SCORE_FUNCTION_REGISTERS * problem.has_score_function
    else:
        needs.held += _BAND_REGISTERS * (problem.density < 1)
    if problem.mask_bytes:
        scores = tiles[ROWS] * tiles[STREAM] / plan.row_subgroups / hardware.subgroup_size
        needs.alu += scores * 3
        needs.passing += scores * max(0.5, problem.mask_bytes / 4) + 8
        needs.passing += (
            scores * _DIRECT_MASK_REGISTERS * bool(plan.producers and has_direct_mask(problem, plan))
        )
        needs.streamed += tiles[ROWS] * tiles[STREAM] * problem.mask_bytes
    return needs


@functools.cache
def _facts(intrinsic: Intrinsic, hardware: Hardware) -> tuple[int, float, int]:
    """An instruction's volume, the cycles it occupies a matrix core, and how many lanes hold each input."""
    shape = intrinsic.m, intrinsic.n, intrinsic.k
    cycles = hardware.matrix_cycles(*shape, intrinsic.operand_bits)
    return math.prod(shape), cycles, hardware.subgroup_size // intrinsic.layout(0).lane_count


def _add_transfer(needs: Needs, role: Role, transfer: Transfer, plan: Plan, hardware: Hardware) -> None:
    copy = copy_of(role.tile, plan, hardware)
    size = math.prod(copy.shape) * copy.element_bytes
    needs.streamed += size * (role.kind == "streams" and role.side < 2 and transfer.path != TWIN)
    if not transfer.is_staged or plan.producers:
        return
    room = round_up(size + max(copy.shape) * MOST_PADDING * plan.padded, BUFFER_ALIGNMENT)
    if role.kind == "result":
        needs.result_room += room
        return
    needs.rooms[role.name] = room
    transposes = transfer.depth > 1
    if role.kind == "streams" or transfer.reread:
        needs.held += _SWIZZLED_ADDRESSES * (transposes or not plan.padded)
    if role.kind == "streams":
        instructions, addresses, data = _copy(copy, transfer, role.tile)
        needs.alu += instructions
        needs.held += addresses
        needs.in_transit[role.name] = data


@functools.lru_cache(maxsize=4096)
def _copy(copy: TileCopy, transfer: Transfer, tile: Tile) -> tuple[float, float, float]:
    """To copy a tile to shared memory: a lane's instructions, address registers and data registers."""
    width, depth = (transfer.width, 1) if transfer.depth == 1 else copy.best_block(tile.run, _FITTED_DEPTH)
    writer, path = copy.layout(width, depth), COPY_PATHS[transfer.path]
    loads, words = writer.register_count / width, max(1, width * copy.element_bytes / 4)
    addresses = 3 + (0 if writer.shape == copy.shape else min(loads, 6)) + loads * path.address_registers
    data = 0 if path.is_async else loads * words * (1 if tile.is_copy else 2)
    return loads * (3 + words * (transfer.depth > 1)), addresses, data


def _multiply(
    needs: Needs, product: Product, index: int, sizes: tuple[int, int, int], plan: Plan, hardware: Hardware
) -> tuple[float, float, float, float]:
    """Adds a product's arithmetic. Returns the registers of its operands, its result and fragments in use."""
    (rows, produced, depth), lanes, size = sizes, hardware.subgroup_size, product.other.wide.element_bytes
    is_staged = plan.transfer(f"B{index + 1}").is_staged
    if grid := plan.lanes:
        along, across = (grid.inner, grid.stream) if product.gives_scores else (grid.stream, grid.inner)
        own, other = rows / grid.rows * depth / along, depth / along * produced / across
        results = rows / grid.rows * produced / across
        needs.alu += results * (depth / along + 3 * math.log2(along)) + (own + other) * (size < 4)
        other *= size / 4
        if product.accumulator.startswith("i"):
            # LLVM regroups a sum of integers, and so loads all of a step's operands before it adds any.
            return own, other, results, 20 + own + other * 4 / size
        return own, other, results, 20 + (min(other, 48) if is_staged else other * len(plan.tiles) / 2)
    volume, cycles, copies = _facts(plan.steps[index].intrinsic, hardware)
    count = rows * produced * depth / volume
    if plan.steps[index].intrinsic.is_async:
        needs.mma += 2 * rows * produced * depth / hardware.async_flops_per_cycle
        # The four subgroups of a warpgroup share one read of the rhs.
        shares = plan.steps[index].intrinsic.subgroups
        needs.shared_read += produced * depth * size / shares
        return rows * depth * size / 4 / lanes, 0, rows * produced / lanes, 0
    words = plan.steps[index].intrinsic.operand_bits / 32
    own, other = (extent * depth * words * copies / lanes for extent in (rows, produced))
    needs.mma += count * cycles
    needs.alu += count * hardware.mma_issue_cycles / hardware.alu_cycles + (
        own * 1.5 if product.own is None and copies > 1 else 0
    )
    in_use = max(16 * copies, family_of(hardware).read_ahead_registers)
    return own, other, rows * produced / lanes, in_use + (0 if is_staged else other)


def _add_product(needs: Needs, problem: Problem, index: int, plan: Plan, hardware: Hardware) -> float:
    product, tiles, word = problem.products[index], dict(plan.tiles), 4 * hardware.subgroup_size
    depth, width = tiles[product.reduced], tiles[product.produced]
    sizes = tiles[ROWS] // plan.row_subgroups, width // plan.column_subgroups, depth
    own, other, results, fragments = _multiply(needs, product, index, sizes, plan, hardware)
    own_transfer = plan.transfer(f"A{index + 1}")
    from_shared = other * plan.transfer(f"B{index + 1}").is_staged
    if product.own is None:
        needs.held += results
        needs.scores_ahead += own * bool(plan.producers)  # The weights, while the next scores come in.
        fragments += own / 2 if family_of(hardware).packs_weights_first and plan.steps else 0
    elif product.gives_scores:
        needs.passing += results
        needs.scores_ahead += results * _SCORES_AHEAD * (index == 0 and not plan.producers)
        # Consumers are the one case that was fitted to backward passes, whose second scores take no exp2.
        has_exp = index == 0 or not plan.producers
        instructions = results * (_ALU_PER_SCORE + has_exp * hardware.exp_cycles / hardware.alu_cycles)
        needs.alu += instructions
        needs.softmax_cycles += instructions * hardware.alu_cycles
        needs.held += 0 if own_transfer.reread else own
        from_shared += own * own_transfer.reread
    else:
        needs.held += results
        fragments += min(own, 32) if own_transfer.is_staged else own
        from_shared += own * own_transfer.is_staged
        for tile, registers in ((product.own, own), (product.other, other)):
            if tile.packing is not None and not product.is_scaled:
                elements = registers * 4 / tile.wide.element_bytes
                needs.alu += elements * tile.packing.work
                stored = elements / math.prod(tile.packing.factors) * tile.element_bytes / 4
                from_shared -= (registers - stored) * plan.promote
                # A wgmma starts with all of its lhs in registers.
                fragments += _UNPACKING_REGISTERS + (max(0, registers - 32) if plan.producers else 0)
    needs.shared_read += from_shared * word
    needs.alu += max(other, from_shared) / 4 * (not plan.producers)
    return fragments
