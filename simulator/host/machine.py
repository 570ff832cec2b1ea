"""Runs a host program, handing its launches, fills and copies to a device.

Work is handed over in program order, which satisfies every fence, so fences need no state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from layout_passes.host.code import HostProgram, Op
from layout_passes.host.elements import to_storage
from layout_passes.host.errors import InputError, RunError, UnsupportedError
from layout_passes.host.signature import Input, ValueType, checked_inputs, parameter_bytes
from layout_passes.simulator.buffers import Buffer, Span
from layout_passes.simulator.host import scalars
from layout_passes.simulator.host.commands import Command, Copy, Dispatch, Fill
from layout_passes.simulator.llvm.types import Array

_MOST_BLOCK_VISITS = 1_000_000


class CommandQueue(Protocol):
    def submit(self, command: Command) -> None: ...

    def read_back(self, span: Span) -> bytes:
        """The contents of device memory, on which the host's next step depends."""


@dataclass(frozen=True)
class HostTensor:
    type: ValueType
    span: Span


Recorded = Callable[[Sequence[Span]], Command] | None
"""A command in a command buffer, waiting for the table of bindings it is executed with. None is a barrier."""

Handler = Callable[..., Any]
"""Takes the machine, the op and its operands, and returns its result, or a tuple of them."""

_HANDLERS: dict[str, Handler] = {}


class Machine:
    """`parameters` holds the external ones by `scope::key`, or `key` if unscoped. None makes them zero."""

    def __init__(
        self, program: HostProgram, device: CommandQueue, parameters: Mapping[str, Array] | None
    ) -> None:
        self.program = program
        self.device = device
        self.parameters = parameters
        self.globals = dict(program.globals)
        for initializer in program.initializers:
            self.invoke(initializer, [])
        for value in self.globals.values():
            if isinstance(value, Span):
                value.buffer.outlives_call = True

    def call(self, function: str, inputs: Sequence[Any]) -> list[Any]:
        """Returns a `Tensor` or a number for each result."""
        expected = self.program.signatures[function]
        return self.invoke(function, arguments_of(checked_inputs(function, expected, inputs), expected))

    def invoke(self, function: str, arguments: list[Any]) -> list[Any]:
        if function not in self.program.functions:
            raise UnsupportedError(f"the program calls @{function}, which it does not define")
        blocks = self.program.functions[function]
        block = blocks[0]
        values: dict[int, Any] = {}
        for _ in range(_MOST_BLOCK_VISITS):
            values.update(zip(block.arguments, arguments, strict=True))
            *body, last = block.ops
            for op in body:
                result = self._evaluate(op, [values[operand] for operand in op.operands])
                values.update(
                    zip(op.results, result if isinstance(result, tuple) else (result,), strict=False)
                )
            arguments = [values[operand] for operand in last.operands]
            if last.name in ("util.return", "func.return"):
                return arguments
            successor, arguments = _branch(last, arguments)
            block = blocks[successor]
        raise RunError(f"@{function} is still looping after {_MOST_BLOCK_VISITS:,} blocks")

    def _evaluate(self, op: Op, operands: list[Any]) -> Any:
        if op.name in _HANDLERS:
            return _HANDLERS[op.name](self, op, *operands)
        try:
            result = scalars.evaluate(op, operands)
        except ZeroDivisionError:
            raise InputError(f"with these inputs the host program divides by zero, in `{op.name}`") from None
        if result is NotImplemented:
            raise UnsupportedError(f"the simulator does not know the host op `{op.name}`")
        return result

    def parameter(self, scope: list[bytes], key: bytes, offset: int, length: int) -> Span:
        name = b"::".join([*scope, key]).decode()
        if self.parameters is None:
            return Span(Buffer(offset + length, f"parameter {name}", zeroed=True), offset, length)
        data = parameter_bytes(self.parameters, name, offset + length)
        return Span(Buffer(data.size, f"parameter {name}", data), offset, length)


def arguments_of(inputs: Sequence[Input], types: Sequence[ValueType]) -> list[Any]:
    """What `Machine.invoke` takes, with a new buffer for each tensor."""
    return [_argument(number, *pair) for number, pair in enumerate(zip(inputs, types, strict=True))]


def _argument(number: int, value: Input, expected: ValueType) -> Any:
    if not expected.is_tensor:
        return scalars.normalised(0 if isinstance(value, ValueType) else value.item(), expected.element)
    type = ValueType(expected.element, value.shape)
    contents = None if isinstance(value, ValueType) else to_storage(value)
    return HostTensor(
        type, Span(Buffer(type.nbytes, f"input {number}", contents, zeroed=True), 0, type.nbytes)
    )


def _segments(op: Op, operands: Sequence[Any]) -> list[list[Any]]:
    bounds = accumulate(op.attributes["operandSegmentSizes"], initial=0)
    return [list(operands[start:end]) for start, end in pairwise(bounds)]


def _branch(op: Op, operands: list[Any]) -> tuple[int, list[Any]]:
    if op.name == "cf.br":
        return op.successors[0], operands
    if op.name == "cf.cond_br":
        (condition,), *arguments = _segments(op, operands)
        return op.successors[not condition], arguments[not condition]
    if op.name == "cf.switch":
        (flag,), default, rest = _segments(op, operands)
        if flag not in op.attributes["case_values"]:
            return op.successors[0], default
        case, sizes = op.attributes["case_values"].index(flag), op.attributes["case_operand_segments"]
        return op.successors[1 + case], rest[sum(sizes[:case]) :][: sizes[case]]
    raise UnsupportedError(f"the simulator does not know the host op `{op.name}`")


def _part(buffer: Span | int, offset: int, length: int, table: Sequence[Span] = ()) -> Span:
    """A range of a buffer, or of the binding in a slot of `table`. A length of -1 takes the rest."""
    whole = table[buffer] if isinstance(buffer, int) else buffer
    length = whole.length - offset if length == -1 else length
    if min(offset, length) < 0 or offset + length > whole.length:
        raise InputError(
            f"the program uses bytes {offset} to {offset + length} of {whole.buffer.name}, which holds "
            f"{whole.length}; check that the sizes of the inputs agree with one another"
        )
    return Span(whole.buffer, whole.offset + offset, length)


def _constant(data: bytes, offset: int, length: int) -> Span:
    return Span(Buffer(length, "a constant", np.frombuffer(data, np.uint8, length, offset)), 0, length)


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _returning(value: Any, *names: str) -> None:
    _handles(*names)(lambda *_: value)


_returning("handle", "hal.devices.get", "hal.device.allocator", "hal.executable.create")
_returning("handle", "hal.fence.create", "hal.fence.join")
_returning(1, "hal.devices.count")
_returning(
    0, "hal.fence.await", "hal.fence.query", "hal.memory_type", "hal.buffer_usage", "hal.encoding_type"
)
_returning(
    0, "hal.buffer_view.encoding_type", "hal.buffer.allocation.is_terminal", "hal.buffer.allocation.discard"
)
_returning(None, "util.null", "hal.fence.signal", "hal.buffer.allocation.preserve", "hal.buffer_view.trace")
_returning(None, *(f"hal.device.queue.{name}" for name in ("dealloca", "barrier", "flush")))
_returning(None, "hal.command_buffer.finalize")
_returning(None, *(f"hal.command_buffer.{name}_debug_group" for name in ("begin", "end")))

_HANDLERS |= {
    "arith.select": lambda m, op, condition, chosen, other: chosen if condition else other,
    "util.switch": lambda m, op, index, default, *values: (
        values[index] if 0 <= index < len(values) else default
    ),
    "util.cmp.eq": lambda m, op, left, right: int(left is right),
    "util.cmp.ne": lambda m, op, left, right: int(left is not right),
    "util.optimization_barrier": lambda m, op, *values: values,
    "util.assume.int": lambda m, op, *values: values,
    "util.call": lambda m, op, *arguments: tuple(m.invoke(op.attributes["callee"], list(arguments))),
    "func.call": lambda m, op, *arguments: tuple(m.invoke(op.attributes["callee"], list(arguments))),
    "util.global.load": lambda m, op: m.globals[op.attributes["global"]],
    "util.global.store": lambda m, op, value: m.globals.update({op.attributes["global"]: value}),
    "util.buffer.constant": lambda m, op: m.program.constants[op.attributes["constant"]],
    "util.buffer.size": lambda m, op, data: len(data),
    "hal.element_type": lambda m, op: op.attributes["type"],
    "hal.executable.lookup.function": lambda m, op, executable: op.attributes["entry_point"],
    "hal.ex.file.from_memory": lambda m, op, device, queue, data, start, length, _: data[
        start : start + length
    ],
    "hal.allocator.import": lambda m, op, *operands: (1, _constant(*operands[-3:])),
    "hal.buffer.subspan": lambda m, op, buffer, offset, length: _part(buffer, offset, length),
    "hal.buffer.length": lambda m, op, buffer: buffer.length,
    "hal.buffer.assert": lambda m, op, buffer, allocator, length: _part(buffer, 0, length),
    "hal.buffer_view.buffer": lambda m, op, tensor: tensor.span,
    "hal.buffer_view.dim": lambda m, op, tensor: tensor.type.shape[op.attributes["index"]],
    "hal.buffer_view.rank": lambda m, op, tensor: len(tensor.type.shape),
    "hal.buffer_view.element_type": lambda m, op, tensor: tensor.type.element,
    "hal.command_buffer.create": lambda m, op, *_: [],
    "hal.command_buffer.execution_barrier": lambda m, op, commands: commands.append(None),
}


@_handles("hal.device.query")
def _query(machine: Machine, op: Op, device: Any) -> tuple[int, Any]:
    if op.attributes["category"] in ("hal.device.id", "hal.executable.format"):
        return 1, 1
    return 0, op.attributes.get("default_value") or 0


@_handles("util.status.check_ok", "cf.assert")
def _check(machine: Machine, op: Op, value: int) -> None:
    if bool(value) != (op.name == "cf.assert"):
        raise InputError(
            f"the program stops with: {op.attributes.get('message') or op.attributes.get('msg')}"
        )


@_handles("hal.buffer_view.assert")
def _check_shape(
    machine: Machine, op: Op, tensor: HostTensor, element: str, encoding: int, *shape: int
) -> None:
    if tensor.type.shape != shape:
        expected = ValueType(element, shape)
        raise InputError(
            f"{tensor.span.buffer.name} must be {expected} to agree with the others, but is {tensor.type}"
        )


@_handles("hal.buffer_view.create")
def _view(
    machine: Machine, op: Op, buffer: Span, offset: int, length: int, element: str, _: int, *shape: int
) -> HostTensor:
    return HostTensor(ValueType(element, shape), _part(buffer, offset, length))


@_handles("hal.allocator.allocate", "hal.device.queue.alloca")
def _allocate(machine: Machine, op: Op, *operands: Any) -> Span:
    return Span(Buffer(operands[-1], "a result or temporary"), 0, operands[-1])


@_handles("hal.buffer.load")
def _load(machine: Machine, op: Op, buffer: Span, offset: int) -> Any:
    type = op.result_types[0]
    data = machine.device.read_back(_part(buffer, offset, ValueType(type).nbytes))
    return scalars.normalised(scalars.from_bytes(data, type), type)


@_handles("hal.buffer.store")
def _store(machine: Machine, op: Op, value: Any, buffer: Span, offset: int) -> None:
    data = scalars.to_bytes(value, op.operand_types[0])
    machine.device.submit(Fill(_part(buffer, offset, len(data)), data))


def _transfer(op: Op, operands: Sequence[Any], table: Sequence[Span] = ()) -> Command:
    """A fill, update, read or copy, whose last operands are the same on a queue and in a command buffer."""
    if "fill" in op.name:
        target, offset, length, pattern = operands
        return Fill(_part(target, offset, length, table), scalars.to_bytes(pattern, op.operand_types[-1]))
    source, offset, length = operands[0], operands[-4], operands[-1]
    origin = (
        _constant(source, offset, length)
        if isinstance(source, bytes)
        else _part(source, offset, length, table)
    )
    return Copy(origin, _part(operands[-3], operands[-2], length, table))


@_handles(*(f"hal.device.queue.{name}" for name in ("fill", "update", "read", "copy")))
def _transfer_now(machine: Machine, op: Op, *operands: Any) -> None:
    machine.device.submit(_transfer(op, operands[4:]))


@_handles(*(f"hal.command_buffer.{name}_buffer" for name in ("fill", "update", "copy")))
def _record_transfer(machine: Machine, op: Op, commands: list[Recorded], *operands: Any) -> None:
    commands.append(lambda table: _transfer(op, operands, table))


@_handles("hal.command_buffer.dispatch")
def _record_launch(machine: Machine, op: Op, *operands: Any) -> None:
    (commands,), _, (kernel,), (x,), (y,), (z,), constants, *bindings = _segments(op, operands)

    def launch(table: Sequence[Span]) -> Dispatch:
        spans = tuple(
            _part(buffer, offset, length, table) for buffer, offset, length in zip(*bindings, strict=True)
        )
        return Dispatch(kernel, (x, y, z), tuple(constant & 0xFFFFFFFF for constant in constants), spans)

    commands.append(launch)


@_handles("hal.device.queue.execute", "hal.device.queue.execute.indirect")
def _execute(machine: Machine, op: Op, *operands: Any) -> None:
    commands, bindings = operands[4], operands[5:]
    slots = len(bindings) // 3
    table = [_part(*bindings[slot::slots]) for slot in range(slots)]
    stage = object()
    for recorded in commands:
        if recorded is None:
            stage = object()
            continue
        command = recorded(table)
        machine.device.submit(replace(command, stage=stage) if isinstance(command, Dispatch) else command)


@_handles("io_parameters.load")
def _load_parameters(machine: Machine, op: Op, *operands: Any) -> tuple[Span, ...]:
    *_, scope, keys, offsets, _, _, lengths = _segments(op, operands)
    return tuple(machine.parameter(scope, *each) for each in zip(keys, offsets, lengths, strict=True))


@_handles("io_parameters.gather")
def _gather_parameters(machine: Machine, op: Op, *operands: Any) -> None:
    *_, scope, keys, offsets, (target,), places, lengths = _segments(op, operands)
    for key, offset, place, length in zip(keys, offsets, places, lengths, strict=True):
        machine.device.submit(
            Copy(machine.parameter(scope, key, offset, length), _part(target, place, length))
        )
