"""What each instruction asks of a SIMD: which units must be free, and how long it then keeps them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from layout_passes.host.errors import UnsupportedError
from layout_passes.simulator.hot_loop.rates import GLOBAL_BYTES_PER_CYCLE, SIMDS, Rates
from layout_passes.simulator.listing import BARRIERS, MATRIX, TRANSCENDENTAL, Instruction, bytes_per_lane

Memory = Literal["lds", "global"]
Kind = Literal["matrix", "vector", "wait", "barrier", "other", Memory]
Unit = Literal["matrix", "vector", "transcendental", "scalar", "memory port", "lds queue"]

_PACKED_F32 = ("v_pk_fma_f32", "v_pk_mul_f32", "v_pk_add_f32")
_GLOBAL_ACCESS = re.compile(r"(buffer|global|flat|scratch)_(load|store|atomic)")
# These only steer the wave itself, and need no unit.
_STEERING = ("s_delay_alu", "s_clause", "s_barrier_signal")


@dataclass(frozen=True, slots=True)
class Demand:
    kind: Kind
    cycles: int
    """Of its own work. For an access, the time that memory takes to move it for all four SIMDs."""
    pause: int
    """Until the wave's next instruction."""
    needs: tuple[Unit, ...] = ()
    keeps: tuple[tuple[Unit, int], ...] = ()
    open_cycles: int = 0
    """Of a matrix instruction: those in which vector work can run beside it."""
    in_flight: dict[Memory, int] = field(default_factory=dict)
    """Of a wait: how many of the wave's latest accesses it does not wait for."""
    priority: int | None = None


def demand_of(instruction: Instruction, rates: Rates) -> Demand:
    """Raises UnsupportedError for a matrix instruction whose rate is not known."""
    (mnemonic, operands), issue = instruction, rates.issue_cycles
    if mnemonic.startswith(MATRIX):
        return _matrix(instruction, rates)
    if mnemonic.startswith("v_"):
        return _vector(mnemonic, rates)
    if mnemonic.startswith("ds_") or _GLOBAL_ACCESS.match(mnemonic):
        return _access(mnemonic, rates)
    if mnemonic.startswith("s_wait"):
        return Demand("wait", 0, issue, in_flight=_left_in_flight(instruction))
    if mnemonic in BARRIERS:
        return Demand("barrier", 0, issue)
    if mnemonic == "s_nop":
        return Demand("other", 0, (int(operands, 0) + 1) * issue)
    if mnemonic == "s_setprio":
        return Demand("other", 0, issue, priority=int(operands, 0))
    if mnemonic.startswith("s_") and mnemonic not in _STEERING:
        return Demand("other", 0, issue, ("scalar",), (("scalar", issue),))
    return Demand("other", 0, issue)


def _matrix(instruction: Instruction, rates: Rates) -> Demand:
    if (rate := rates.of_matrix(instruction)) is None:
        raise UnsupportedError(f"the rate of {instruction.mnemonic} is not known")
    keeps: dict[Unit, int] = {"matrix": rate.cycles, "vector": rate.cycles - rate.open_cycles}
    return Demand(
        "matrix", rate.cycles, rates.issue_cycles, tuple(keeps), tuple(keeps.items()), rate.open_cycles
    )


def _vector(mnemonic: str, rates: Rates) -> Demand:
    issue, is_slow = rates.issue_cycles, mnemonic.startswith(TRANSCENDENTAL)
    cycles = rates.transcendental_cycles if is_slow else issue
    keeps: dict[Unit, int] = {"vector": cycles}
    if is_slow and rates.is_rdna:  # It has a unit for these, so other vector work can follow at once.
        keeps = {"vector": issue, "transcendental": cycles}
    # Packed f32 arithmetic cannot start while a matrix instruction runs.
    needs: tuple[Unit, ...] = ("vector", "matrix") if mnemonic.startswith(_PACKED_F32) else tuple(keeps)
    return Demand("vector", cycles, issue, needs, tuple(keeps.items()))


def _access(mnemonic: str, rates: Rates) -> Demand:
    issue, moved = rates.issue_cycles, max(bytes_per_lane(mnemonic), 4) * rates.lanes * SIMDS
    port: tuple[tuple[Unit, int]] = (("memory port", issue),)
    if mnemonic.startswith("ds_"):
        return Demand("lds", moved // rates.lds_bytes_per_cycle, issue, ("memory port", "lds queue"), port)
    return Demand("global", moved // GLOBAL_BYTES_PER_CYCLE, issue, ("memory port",), port)


def _left_in_flight(wait: Instruction) -> dict[Memory, int]:
    """From `s_waitcnt vmcnt(2) lgkmcnt(0)`, or RDNA4's `s_wait_loadcnt_dscnt 0x200`, which means the same."""
    if wait.mnemonic == "s_waitcnt":
        counters = {name: int(number) for name, number in re.findall(r"(\w+)\((\d+)\)", wait.operands)}
    elif names := re.fullmatch(r"s_wait_(\w+?cnt)(?:_(dscnt))?", wait.mnemonic):
        number = int(wait.operands, 0)
        counters = {names[1]: number >> 8, names[2]: number & 0xFF} if names[2] else {names[1]: number}
    else:
        counters = {}
    memories: dict[str, Memory] = {"lgkmcnt": "lds", "dscnt": "lds", "vmcnt": "global", "loadcnt": "global"}
    return {memories[name]: number for name, number in counters.items() if name in memories}
