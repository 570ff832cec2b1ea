"""Expands inline PTX into ordinary instructions, so that each has one meaning however it is written.

A statement becomes a call named as LLVM would name its intrinsic, with its operands in that order:

    setp.eq.u32 p, $1, 0;                        %p = icmp eq i32 %lane, 0
    @p mbarrier.arrive.shared.b64 _, [$0];       call @llvm.nvvm.mbarrier.arrive.shared.b64(%at), if %p

The outputs are gathered by a call of `ptx.outputs`. The only branches allowed are those of a loop that
repeats an mbarrier's wait, and they are dropped, since the wait itself blocks here.
"""

from __future__ import annotations

import re
from itertools import count

import numpy as np

from layout_passes.simulator.instructions.registry import unknown
from layout_passes.simulator.llvm.ir import Function, Instruction, LlvmOperand
from layout_passes.simulator.llvm.types import SHARED, VOID, Type, pointer
from layout_passes.simulator.ptx.statements import Statement, members, statements_of

OUTPUTS = "ptx.outputs"

_BOOL, _WORD, _ADDRESS = Type("int", 1), Type("int", 32), Type("int", 64)
_TRUE = LlvmOperand(_BOOL, constant=np.ones((1, 1, 1), bool))
_FLOATS = {"f32": Type("float", 32), "f64": Type("double", 64)}
_BINARY = {"add": "add", "sub": "sub", "and": "and", "or": "or", "xor": "xor", "shl": "shl"}
_WITH_A_RESULT = ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "tanh", "sin", "cos", "cvt", "mbarrier.arrive")
_LONGEST_QUOTE = 240


def expand_inline_ptx(function: Function) -> None:
    names = count()
    for block in function.blocks.values():
        expanded = []
        for instruction in block:
            if instruction.opcode == "asm":
                expanded += _Expansion(instruction, f"%ptx {next(names)}").instructions
            elif instruction.detail.startswith("llvm.nvvm.mbarrier.try.wait") and instruction.result:
                # It blocks, so it succeeds. As a constant, that lets counting leave the wait out.
                expanded.append(Instruction("freeze", instruction.text, instruction.result, _BOOL, [_TRUE]))
                expanded.append(instruction)
                instruction.result, instruction.type = None, VOID
            else:
                expanded.append(instruction)
        block[:] = expanded


def _quoted(assembly: Instruction, statement: Statement | None) -> str:
    """For messages. A wgmma's line runs to thousands of characters."""
    if len(assembly.text) <= _LONGEST_QUOTE:
        return assembly.text
    target = f"{assembly.result} = " if assembly.result else ""
    operands = ", ".join(str(each.name) for each in assembly.operands[:4] if each.name)
    return f'{target}asm "{statement.opcode if statement else ""} ..."({operands} ...)'


class _Expansion:
    def __init__(self, assembly: Instruction, prefix: str) -> None:
        self.instructions: list[Instruction] = []
        self._assembly = assembly
        self._prefix = prefix
        self._text = _quoted(assembly, None)
        self._guard: LlvmOperand | None = None
        constraints = [each for each in assembly.constraints.split(",") if each and each[0] != "~"]
        outputs = sum(each.startswith("=") for each in constraints)
        self._registers: dict[str, LlvmOperand] = {}
        inputs = zip(constraints[outputs:], assembly.operands, strict=False)
        for number, (constraint, operand) in enumerate(inputs, outputs):
            self._registers[f"${number}"] = operand
            if constraint.isdigit():
                self._registers[f"${constraint}"] = operand
        statements = statements_of(assembly.detail)
        is_wait_loop = any(re.match(r"mbarrier\.(try|test)_wait", each.opcode) for each in statements)
        for statement in statements:
            if not (is_wait_loop and statement.opcode.startswith(("bra", "nanosleep"))):
                self._text = _quoted(assembly, statement)
                self._expand(statement, repeats=any(each.label for each in statements))
        self._guard = None
        if assembly.result is not None:
            self._gather_outputs()

    def _emit(self, opcode: str, type: Type, *operands: LlvmOperand, detail: str = "") -> LlvmOperand:
        name = f"{self._prefix}.{len(self.instructions)}"
        result = None if type is VOID else name
        self.instructions.append(Instruction(opcode, self._text, result, type, list(operands), detail=detail))
        return LlvmOperand(type, name)

    def _call(self, opcode: str, type: Type, *operands: LlvmOperand) -> LlvmOperand:
        result = self._emit("call", type, *operands, detail="llvm.nvvm." + re.sub("_|::", ".", opcode))
        self.instructions[-1].predicate = self._guard
        return result

    def _gather_outputs(self) -> None:
        whole = self._assembly.type
        types = whole.members if whole.is_aggregate else (whole,)
        values = [self._as(self._value(f"${number}"), type) for number, type in enumerate(types)]
        self._emit("call", whole, *values, detail=OUTPUTS)
        self.instructions[-1].result = self._assembly.result

    def _as(self, value: LlvmOperand, type: Type) -> LlvmOperand:
        """A register has no type, so its bits are read as `type`."""
        if value.type == type:
            return value
        is_resized = {value.type.kind, type.kind} <= {"int", "ptr"} and value.type.count == type.count == 1
        return self._emit("zext" if is_resized else "bitcast", type, value)

    def _value(self, text: str, type: Type | None = None) -> LlvmOperand:
        if text.startswith("!"):
            return self._emit("xor", _BOOL, self._value(text[1:], _BOOL), _TRUE)
        if text in self._registers:
            return self._registers[text] if type is None else self._as(self._registers[text], type)
        type = type or _WORD
        try:
            number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
        except ValueError:
            raise unknown(self._assembly, f"the operand `{text}` of inline PTX") from None
        bits = np.full((1, 1, 1), number % (1 << type.bits), Type("int", type.bits).dtype)
        return LlvmOperand(type, constant=bits.view(type.dtype))

    def _address(self, text: str, type: Type) -> LlvmOperand:
        base, _, offset = members(text)[0].partition("+")
        value = self._value(base, type)
        return (
            self._emit("add", type, value, self._value(offset, Type("int", type.bits))) if offset else value
        )

    def _values(self, operands: tuple[str, ...], type: Type | None = None) -> list[LlvmOperand]:
        """An address is taken to be in shared memory."""
        return [
            self._address(item, pointer(SHARED)) if operand[0] == "[" else self._value(item, type)
            for operand in operands
            for item in members(operand)
        ]

    def _set(self, register: str, value: LlvmOperand) -> None:
        if self._guard is not None and register in self._registers:
            value = self._emit("select", value.type, self._guard, value, self._value(register, value.type))
        self._registers[register] = value

    def _set_each(self, registers: list[str], aggregate: LlvmOperand) -> None:
        for index, register in enumerate(registers):
            member = self._emit("extractvalue", aggregate.type.members[index], aggregate)
            self.instructions[-1].indices = (index,)
            self._set(register, member)

    def _expand(self, statement: Statement, repeats: bool) -> None:
        opcode, operands = statement.opcode, statement.operands
        self._guard = self._value(statement.guard, _BOOL) if statement.guard else None
        if opcode.startswith("wgmma.mma_async"):
            self._multiply(statement)
        elif opcode.startswith(
            ("cp.async.bulk.tensor", "cp.async.c", "tensormap.cp", "fence.proxy.tensormap")
        ):
            self._call(opcode, VOID, *self._copy_operands(statement))
        elif opcode.startswith("mbarrier.try_wait") or (repeats and opcode.startswith("mbarrier.test_wait")):
            self._call(opcode.replace("test_wait", "try_wait"), VOID, *self._values(operands[1:]))
            self._set(operands[0], _TRUE)
        elif opcode == "elect.sync":
            both = self._call(opcode, Type("struct", members=(_WORD, _BOOL)), self._value(operands[-1]))
            self._set_each("".join(operands[:-1]).split("|"), both)
        elif opcode.startswith("prefetch"):
            pass
        elif opcode.startswith(_WITH_A_RESULT):
            self._compute(statement)
        elif not self._expand_scalar(statement):
            self._call(opcode, VOID, *self._values(operands))

    def _expand_scalar(self, statement: Statement) -> bool:
        """The integer and predicate statements that go with the others. Returns whether it is one."""
        name, *qualifiers = statement.opcode.split(".")
        suffix = re.fullmatch(r"[bsu](16|32|64)|pred", qualifiers[-1]) if qualifiers else None
        if suffix is None or name not in ("setp", "selp", "mov", "not", "lop3", *_BINARY):
            return False
        type = Type("int", int(suffix[1])) if suffix[1] else _BOOL
        target, *sources = statement.operands
        if name == "setp" and len(qualifiers) == 2:
            sign = "" if qualifiers[0] in ("eq", "ne") else "s" if suffix[0][0] == "s" else "u"
            value = self._emit("icmp", _BOOL, *self._values((*sources,), type), detail=sign + qualifiers[0])
        elif len(qualifiers) > 1 or any(each[0] == "{" for each in statement.operands):
            return False
        elif name == "selp":
            chooser = self._value(sources[2], _BOOL)
            value = self._emit("select", type, chooser, *self._values((*sources[:2],), type))
        elif name == "mov":
            value = self._value(sources[0], type)
        elif name == "lop3":
            value = self._by_table(self._values((*sources[:3],), type), int(sources[3], 0))
        elif name == "not":
            value = self._emit("xor", type, self._value(sources[0], type), self._value("-1", type))
        else:
            value = self._emit(_BINARY[name], type, *self._values((*sources,), type))
        self._set(target, value)
        return True

    def _by_table(self, words: list[LlvmOperand], table: int) -> LlvmOperand:
        """Each bit is the table's at the place that the words' bits spell, the first being the highest."""
        if not words:
            return self._value("-1" if table & 1 else "0")
        first, *others = words
        clear, given = (self._by_table(others, table >> shift) for shift in (0, 1 << len(others)))
        differing = self._emit("xor", _WORD, clear, given)
        return self._emit("xor", _WORD, clear, self._emit("and", _WORD, first, differing))

    def _compute(self, statement: Statement) -> None:
        target, *sources = statement.operands
        if statement.opcode.startswith("mbarrier"):
            self._set(target, self._call(statement.opcode, _ADDRESS, *self._values((*sources,))))
            return
        source = _FLOATS.get(statement.opcode.rpartition(".")[2])
        if source is None:
            raise unknown(self._assembly, f"the inline PTX `{statement.opcode}`")
        result = _WORD if statement.opcode.startswith("cvt") else source
        value = self._call(statement.opcode, result, *self._values((*sources,), source))
        self.instructions[-1].predicate = None  # It has no effect, and `_set` chooses.
        self._set(target, value)

    def _multiply(self, statement: Statement) -> None:
        """The operands are the accumulators, A, B's descriptor, and the scales and transposes."""
        sums, *others = statement.operands
        type = _FLOATS["f32"]
        registers = members(sums)
        before = [self._value(each if each in self._registers else "0", type) for each in registers]
        fragments = self._values((others[0],), _WORD if others[0][0] == "{" else _ADDRESS)
        result = Type("struct", members=(type,) * len(registers))
        operands = [*before, *fragments, *self._values((*others[1:],))]
        self._set_each(registers, self._call(statement.opcode, result, *operands))

    def _copy_operands(self, statement: Statement) -> list[LlvmOperand]:
        opcode, operands, shared = statement.opcode, statement.operands, pointer(SHARED)
        if opcode.startswith("cp.async.c"):
            target, source, *sizes = operands
            return [
                self._address(target, shared),
                self._address(source, pointer(1)),
                *self._values((*sizes,)),
            ]
        if not opcode.startswith("cp."):
            return [self._address(operands[0], pointer(0)), *self._values(operands[1:])]
        is_load = "mbarrier" in opcode
        tile, tensor = operands[:2] if is_load else operands[1::-1]
        mbarrier = [self._address(operands[2], shared)] if is_load else []
        coordinates = self._values((*members(tensor)[1:],), _WORD)
        return [self._address(tile, shared), *mbarrier, self._address(tensor, pointer(0)), *coordinates]
