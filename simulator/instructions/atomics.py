"""Atomic updates of global memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from layout_passes.simulator.device.batch import Batch
from layout_passes.simulator.device.masks import both, spread
from layout_passes.simulator.instructions.memory import port_of
from layout_passes.simulator.instructions.registry import Context, Operation, lowers, unknown
from layout_passes.simulator.llvm.ir import Instruction
from layout_passes.simulator.llvm.types import SHARED, Array, from_bytes, signed, to_bytes, wrap

_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "xchg": lambda old, new: new,
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("sub", "fsub"), np.subtract),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    **dict.fromkeys(("umax", "fmaximum"), np.maximum),
    **dict.fromkeys(("umin", "fminimum"), np.minimum),
    "fmax": np.fmax,
    "fmin": np.fmin,
    "uinc_wrap": lambda old, limit: np.where(old >= limit, 0, old + 1),
}


def _in_turns(instruction: Instruction, update: Callable[..., Array]) -> Operation:
    """Replaces each lane's old value with `update(old, *operands)`, and gives the old value."""
    type = instruction.operands[1].type
    port = port_of(instruction, 0, type)
    if port.space == SHARED:
        raise unknown(instruction, "atomics in shared memory")

    def run(batch: Batch, pointers: Array, *operands: Array) -> Array:
        addresses = spread(pointers[..., 0], batch.groups, batch.lanes)
        waiting = both(batch.active, np.ones(addresses.shape, bool))
        result = np.zeros((*addresses.shape, type.count), type.dtype)
        while (lanes := np.flatnonzero(waiting)).size:
            # One lane for each address takes its turn.
            turn = np.zeros(addresses.shape, bool)
            turn.flat[lanes[np.unique(addresses.flat[lanes], return_index=True)[1]]] = True
            old = from_bytes(port.read(batch, addresses, turn), type)
            port.write(batch, addresses, to_bytes(update(old, *operands), type), turn)
            np.copyto(result, old, where=turn[..., None])
            waiting &= ~turn
        return result

    return replace(port.operation(run, "write"), reads="global")


@lowers("atomicrmw")
def _read_modify_write(instruction: Instruction, context: Context) -> Operation:
    type, name = instruction.type, instruction.detail
    if name in _UPDATES:
        return _in_turns(instruction, _UPDATES[name])
    if name not in ("max", "min"):
        raise unknown(instruction, f"the atomic `{name}`")
    choose = _UPDATES[f"u{name}"]
    return _in_turns(
        instruction, lambda old, new: wrap(choose(signed(old, type.bits), signed(new, type.bits)), type)
    )


@lowers("cmpxchg")
def _compare_and_exchange(instruction: Instruction, context: Context) -> Operation:
    def exchanged(old: Array, expected: Array, new: Array) -> Array:
        return np.where(old == expected, new, old)

    swap = _in_turns(instruction, exchanged)

    def run(batch: Batch, pointers: Array, expected: Array, new: Array) -> Any:
        old = swap.function(batch, pointers, expected, new)
        return old, old == expected

    return replace(swap, function=run)
