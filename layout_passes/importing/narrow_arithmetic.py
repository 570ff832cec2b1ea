"""Computes in f32 the ops on f16 and bf16 that PyTorch and ONNX Runtime compute in f32.

Both compute an op in f32 and round its result once. IREE spells an op out in the type of its operands, so a
layer norm of 300, -300 squares them to infinity, and a long sum stops growing at 2048.

No list says which ops those are. A copy of the program goes through IREE's conversion with a number in each
op's location, and an op is widened if what became of it rounds more than once.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from layout_passes.anchoring.loop_nest import LoopNest
from layout_passes.base import functions, walk
from layout_passes.importing.correction import Correction, Misreading
from layout_passes.importing.onnx_node import OPSET
from layout_passes.importing.torch_ops import (
    DTYPE_NUMBERS,
    NARROW,
    Tensor,
    TorchBuilder,
    constant_of,
    family_of,
    flat_operands,
    is_narrow,
    is_tensor,
    operator_name,
)
from layout_passes.ir.names import SCAN
from layout_passes.ir.tensors import opaque
from layout_passes.ir.walking import defining_op

# IREE's input conversion. It keeps these ops whole on the way from ONNX to torch.
_KEPT_WHOLE = (
    "aten.flatten.using_ints,aten.unflatten.int,aten.adaptive_avg_pool1d,aten.adaptive_avg_pool2d,"
    "aten.adaptive_max_pool1d,aten.fft_rfft,aten.convolution_backward,aten.scaled_dot_product_attention,"
    "aten.argmax,aten.argmin"
)
_FROM_ONNX = f"torch-onnx-to-torch-backend-pipeline{{backend-legal-ops={_KEPT_WHOLE}}}"

_LONGEST_SHARED_ROW = 2**14  # Elements of f32 in 64 KiB.
_ROUNDING = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.")
_EXACT = {f"math.{name}" for name in ("absf", "ceil", "copysign", "floor", "round", "roundeven", "trunc")}
# The aten ops whose last operand is the type to compute in, by the first part of their names.
_END_IN_DTYPE = frozenset(
    {"sum", "nansum", "mean", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "_safe_softmax"}
    | {"linalg_vector_norm", "linalg_norm"}
)


@dataclass(frozen=True)
class WidenNarrowArithmetic(Correction):
    """Compute in f32 each torch or ONNX op on f16 or bf16 that IREE would round more than once.

    Needs torch or ONNX ops that IREE's input conversion can lower, so it follows the other import passes.
    """

    name = "widen-narrow-arithmetic"
    refine_shapes: bool = False
    """Whether IREE will convert the program with --iree-torch-enable-shape-refinement."""

    def apply(self, op: ir.Operation | ir.OpView | ir.Module) -> None:
        ops = _to_widen(op.operation, self.refine_shapes)
        unrounded = {step for each in ops for step in _norm_ending_in(each)[1:]}
        # Looked up beforehand, as an op's hash changes with its operands.
        for each, is_unrounded in [(each, each in unrounded) for each in ops]:
            with each.context, each.location:
                if is_unrounded:  # Takes what the step before it had before it was cast back.
                    each.operands[0] = each.operands[0].owner.operands[0]
                _widen(each)

    def mistakes_of_iree(self, module: ir.Operation) -> Iterator[Misreading]:
        ops = _to_widen(module, self.refine_shapes)
        names = sorted({operator_name(op).removeprefix("torch.") for op in ops})
        for op in ops:
            yield op, f"computes {', '.join(names)} step by step in 16 bits, where PyTorch uses f32"


def _candidates(root: ir.Operation) -> list[ir.Operation]:
    return [
        op
        for op in walk(root)
        if family_of(op)
        and not any(len(region.blocks) for region in op.regions)
        and any(map(is_narrow, (*op.results, *flat_operands(op))))
        and any(map(is_tensor, flat_operands(op)))
    ]


def _kind(op: ir.Operation) -> Hashable:
    """Equal for any two ops that IREE could merge, after which only one of them has a trace."""
    operands = [(item.type, constant_of(item)) for item in flat_operands(op)]
    attributes = [op.attributes[name] for name in op.attributes]
    return op.name, *operands, *attributes, *(result.type for result in op.results)


def _to_widen(root: ir.Operation, refine_shapes: bool) -> list[ir.Operation]:
    ops = _candidates(root)
    if not ops:
        return []
    with root.context, root.location, _lowered_copy(root, refine_shapes) as lowered:
        kinds = {
            _kind(ops[number])
            for number, steps in _arithmetic_by_origin(lowered).items()
            if _loses_precision(ops[number], steps)
        }
    norms = {step for op in ops for step in _norm_ending_in(op)}
    return [op for op in ops if _kind(op) in kinds or op in norms]


def _norm_ending_in(op: ir.Operation) -> list[ir.Operation]:
    """The power, sum and root that torch.onnx.export makes of a p-norm. ONNX Runtime rounds only the root."""
    steps: list[ir.Operation] = []
    step: ir.Operation | None = op
    for name in ("onnx.Pow", "onnx.ReduceSum", "onnx.Pow"):
        if step is None or operator_name(step) != name or not is_narrow(step.result):
            return []
        steps.insert(0, step)
        step = defining_op(step.operands[0])
    return steps


@contextmanager
def _lowered_copy(root: ir.Operation, refine_shapes: bool) -> Iterator[ir.Operation]:
    """What IREE makes of the module around `root`. The location of each candidate is its number."""
    module = root if root.name == "builtin.module" else root.parent
    copy = module.clone(False).operation
    twin = walk(copy)[walk(module).index(root)]
    for number, op in enumerate(_candidates(twin)):
        op.location = ir.Location.name(str(number), ir.Location.name(WidenNarrowArithmetic.name))
    is_onnx = any(OPSET in function.attributes for function in functions(copy))
    from_torch = f"torch-to-iree{{enable-shape-refinement={int(refine_shapes)}}}"
    pipeline = ",".join([*[_FROM_ONNX] * is_onnx, from_torch, "linalg-generalize-named-ops"])
    try:
        # If it fails, so will the real conversion, which then says why.
        with root.context.attach_diagnostic_handler(lambda _: True), suppress(ir.MLIRError):
            PassManager.parse(f"builtin.module({pipeline})").run(copy)
        yield copy
    finally:
        copy.erase()


def _arithmetic_by_origin(lowered: ir.Operation) -> dict[int, list[ir.Operation]]:
    steps: dict[int, list[ir.Operation]] = {}
    for op in walk(lowered):
        if op.name.startswith(_ROUNDING) and op.name not in _EXACT:
            # The body of a named linalg op has no location of its own.
            for number in _numbers(op.location) or _numbers(op.parent.location):
                steps.setdefault(number, []).append(op)
    return steps


def _numbers(location: ir.Location) -> list[int]:
    if isinstance(location, ir.CallSiteLoc):
        return _numbers(location.callee)
    if isinstance(location, ir.FusedLoc):
        return [number for each in location.locations for number in _numbers(each)]
    is_ours = isinstance(location, ir.NameLoc) and location.child_loc == ir.Location.name(
        WidenNarrowArithmetic.name
    )
    return [int(location.name_str)] if is_ours else []


def _loses_precision(op: ir.Operation, steps: Sequence[ir.Operation]) -> bool:
    """`steps` are the arithmetic ops that `op` became, in order."""
    narrow = [step for step in steps if str(step.result.type) in NARROW]
    if not narrow:
        return False
    if any(map(_is_repeated, narrow)):
        return True
    products = [step for step in steps if step.name == "arith.mulf" and _is_repeated(step)]
    if products:
        # A matmul that sums in f32 keeps its narrow operands for the matrix cores. Only a factor that is
        # applied to its rounded result, and so comes too late to avoid an overflow, is worth their loss.
        return any(
            step.name == "arith.mulf" and step in narrow for step in steps[steps.index(products[-1]) :]
        )
    if len(narrow) > 1 or any(map(_is_repeated, steps)):
        return True
    return _has_extreme_scalar(op, narrow[0].result.type) or _has_unknown_factor(op)


def _is_repeated(step: ir.Operation) -> bool:
    """Whether it is a step of a reduction or a scan."""
    parent = step.parent
    if parent.name == "linalg.generic":
        return bool((nest := LoopNest.of(parent)) and nest.reductions)
    return parent.name in (SCAN, "scf.for")


def _has_extreme_scalar(op: ir.Operation, type: ir.Type) -> bool:
    """PyTorch keeps the -1e9 of `mask * -1e9` in f32. In f16 it is infinite, and a zero gives NaN."""
    numbers = [abs(number) for number in map(constant_of, op.operands) if number]
    return any(abs(ir.FloatAttr.get(type, number).value - number) > number * 2**-8 for number in numbers)


def _has_unknown_factor(op: ir.Operation) -> bool:
    """PyTorch also keeps in f32 a second factor or a divisor that is a size, or a tensor of one element."""
    if family_of(op) not in ("mul", "div", "true_divide", "floor_divide"):
        return False
    factor = op.operands[1]
    if not is_tensor(factor):
        return constant_of(factor) is None
    return set(Tensor.of(factor).shape) <= {1} and Tensor.of(factor).dtype != Tensor.of(op.result).dtype


def _widen(op: ir.Operation) -> None:
    """Gives the op f32 operands, and its users results that are rounded once."""
    torch = TorchBuilder(op)

    def wide(value: ir.Value) -> ir.Value:
        return _in_f32(torch, Tensor.of(value)) if is_narrow(value) else value

    if family_of(op) in _END_IN_DTYPE:
        last = len(op.operands) - 1
        for dtype in NARROW:
            if constant_of(op.operands[last]) == DTYPE_NUMBERS[dtype]:  # The input is rounded to it first.
                op.operands[0] = torch.converted(Tensor.of(op.operands[0]), dtype).value
                op.operands[last] = torch.value(DTYPE_NUMBERS["f32"])
    torch.rebuild(op, wide, dict.fromkeys(NARROW, "f32"))


def _in_f32(torch: TorchBuilder, tensor: Tensor) -> ir.Value:
    wide = torch.converted(tensor, "f32")
    sizes = [size for size in tensor.shape if size != 1]
    if len(sizes) != 1 or (sizes[0] or 0) < _LONGEST_SHARED_ROW:
        return wide.value
    # IREE would widen a lone row, such as one token's logits, into shared memory, where this does not fit.
    return torch.from_builtin(opaque(torch.builder, torch.to_builtin(wide)), "f32").value
