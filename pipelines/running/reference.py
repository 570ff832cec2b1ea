"""Compiles the reference of `--check`: the same program for IREE's CPU back end, computed in f32."""

from __future__ import annotations

import io
from collections.abc import Sequence

from iree.compiler import ir, tools
from iree.compiler.passmanager import PassManager

from layout_passes.base import walk
from layout_passes.pipelines.driver.importing import BEFORE_CONVERSION
from layout_passes.pipelines.running.plain_attention import spell_out_attention
from layout_passes.pipelines.source import Source
from layout_passes.simulator.errors import RunError

_GPU_ATTRIBUTES = (
    *("compilation_info", "lowering_config", "translation_info", "decomposition_config"),
    *("hal.device.targets", "stream.affinity.default"),
)
_CPU_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-type=none",
    "--iree-input-demote-f64-to-f32=false",
)
_WIDENED = ("linalg.generic", "linalg.softmax", "iree_linalg_ext.attention")
_BOUND_TO_THEIR_TYPES = ("arith.constant", "arith.bitcast", "arith.extf", "arith.truncf")


def compile_reference(source: Source, input_flags: Sequence[str]) -> bytes:
    imported = _iree_compile(
        _importable(source), [*input_flags, "--compile-to=input", "--emit-mlir-bytecode"]
    )
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(imported).operation
        for op in walk(module):
            if op.name == "hal.executable":
                raise RunError("the reference needs the program's source, and this one is partly compiled")
            for name in _GPU_ATTRIBUTES:
                if name in op.attributes:
                    del op.attributes[name]
        PassManager.parse("builtin.module(linalg-generalize-named-ops)").run(module)
        for op in [op for op in walk(module) if op.name in _WIDENED]:
            _widen(op)
            if op.name == "iree_linalg_ext.attention":
                spell_out_attention(op)
        bytecode = io.BytesIO()
        module.write_bytecode(bytecode)
    return _iree_compile(bytecode.getvalue(), _CPU_FLAGS)


def _importable(source: Source) -> bytes:
    if b"torch" not in source.data:
        return source.data
    with ir.Context():
        module = ir.Module.parse(source.data).operation
        for a_pass in BEFORE_CONVERSION:
            a_pass.apply(module)
        bytecode = io.BytesIO()
        module.write_bytecode(bytecode)
    return bytecode.getvalue()


def _iree_compile(program: bytes, flags: Sequence[str]) -> bytes:
    try:
        output: bytes = tools.binaries.invoke_immediate(
            [tools.binaries.find_tool("iree-compile"), "-", *flags], immediate_input=program
        )
    except tools.CompilerToolError as error:
        cause = next((line for line in str(error).splitlines() if "error:" in line), "it crashed")
        raise RunError(f"IREE's CPU back end cannot compile the reference: {cause[:400]}") from None
    return output


def _wide(type: ir.Type) -> ir.Type:
    """`type` with f32 in place of a narrower float."""
    if isinstance(type, ir.RankedTensorType):
        return ir.RankedTensorType.get(type.shape, _wide(type.element_type))
    return ir.F32Type.get() if isinstance(type, ir.FloatType) and type.width < 32 else type


def _converted(value: ir.Value, type: ir.Type) -> ir.Value:
    name = "arith.extf" if type == _wide(type) else "arith.truncf"
    return value if value.type == type else ir.Operation.create(name, [type], [value]).result


def _widen(op: ir.Operation) -> None:
    """Makes one op compute in f32. Users that are not widened get its results in their old types."""
    for region in op.regions:
        for block in region.blocks:
            body = [each.operation for each in block.operations]
            for argument in block.arguments:
                _retype(argument, _wide(argument.type), ir.InsertionPoint.at_block_begin(block))
            for each in body:
                if each.name.startswith(("arith.", "math.")) and each.name not in _BOUND_TO_THEIR_TYPES:
                    _widen(each)
                elif each.name.endswith(".yield"):
                    _widen_operands(each)
    _widen_operands(op)
    for result in op.results:
        _retype(result, _wide(result.type), ir.InsertionPoint.after(op))


def _widen_operands(op: ir.Operation) -> None:
    with ir.InsertionPoint(op):
        for number, operand in enumerate(list(op.operands)):
            # A value that was computed in f32 is used as it is, not rounded and widened again.
            producer = operand.owner
            if isinstance(operand, ir.OpResult) and producer.location == _rounding_location():
                op.operands[number] = producer.operands[0]
            else:
                op.operands[number] = _converted(operand, _wide(operand.type))


def _retype(value: ir.Value, type: ir.Type, where: ir.InsertionPoint) -> None:
    """Changes a value's type, and gives its users a copy of the old type."""
    if (old := value.type) != type:
        value.set_type(type)
        with where, _rounding_location():
            narrow = _converted(value, old)
        value.replace_all_uses_except(narrow, narrow.owner.operation)


def _rounding_location() -> ir.Location:
    return ir.Location.name("rounding for the reference")
