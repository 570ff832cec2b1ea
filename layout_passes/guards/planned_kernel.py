"""A function that the planner tiled. It can be opened only if its tile ops verify."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.dialect import compute_ops, global_ops, memory_ops, records, role_ops  # noqa: F401  (They declare the ops.)
from layout_passes.dialect.declared_op import PREFIX, DeclaredOp
from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.launch import Launch
from layout_passes.dialect.lowering_config import LoweringConfig, MalformedConfig
from layout_passes.dialect.nested_layout import NestedLayout
from layout_passes.dialect.to_layout import TO_LAYOUT, Anchor
from layout_passes.ir.kernel import KernelContext
from layout_passes.ir.walking import body_of, defined_by, defining_op, ops_named, terminator, users
from layout_passes.isa import family_of
from layout_passes.planning.plan import Schedule, Transfer

__all__ = [
    "MOVEMENT",
    "Movement",
    "PlannedKernel",
    "anchors_of",
    "anchors_on",
    "coarsened_layout",
    "intrinsic_of",
    "is_async_product",
    "is_product",
    "layout_of",
    "refusal",
    "source_of",
]

MOVEMENT = "layout_passes.plan"
_SEE = "; see the table of tile ops in docs/kernels.md"

_Op = TypeVar("_Op", bound=DeclaredOp)


@dataclass(frozen=True)
class Movement:
    """The part of a plan that no `lowering_config` can hold. It is the function's attribute `MOVEMENT`."""

    transfers: tuple[Transfer, ...] = ()
    schedule: Schedule | None = None


def refusal(op: ir.Operation, message: str) -> LayoutError:
    return LayoutError([Diagnostic.at(op.location, message)])


@dataclass(frozen=True)
class PlannedKernel:
    function: ir.Operation
    hardware: Hardware
    launch: Launch

    @classmethod
    def of(cls, function: ir.Operation, user: str) -> PlannedKernel:
        """Raises LayoutError. `user` is the pass that asks."""
        context = KernelContext.of(function)
        hardware, launch = context.hardware, context.launch
        if hardware is None or launch is None or not launch.subgroup_count:
            raise refusal(
                function,
                f"{user} needs a planned kernel to have a workgroup_size, a subgroup_size and one of the "
                f"targets {', '.join(HARDWARE)}; tile it with plan-kernels",
            )
        size, threads = hardware.subgroup_size, launch.subgroup_count * hardware.subgroup_size
        if launch.subgroup_size != size or launch.workgroup_size not in [
            (threads, *[1] * n) for n in range(3)
        ]:
            raise refusal(
                function,
                f"a planned kernel on {hardware.arch} runs whole subgroups of {size}, all along x; write "
                f"workgroup_size = [{threads}, 1, 1] subgroup_size = {size}",
            )
        if errors := [error for op in walk(function) if op.name.startswith(PREFIX) for error in _errors(op)]:
            raise LayoutError(errors)
        return cls(function, hardware, launch)

    @property
    def producers(self) -> int:
        """The subgroups that only copy. They come after the others."""
        schedule = self.movement.schedule
        return schedule.producers if schedule else 0

    @property
    def subgroups(self) -> int:
        """Those that compute."""
        return (self.launch.subgroup_count or 0) - self.producers

    @property
    def spares_vector_unit(self) -> bool:
        """See `Family.spares_vector_unit`. Consumers do so too, as those forms also hold fewer registers."""
        return family_of(self.hardware).spares_vector_unit or bool(self.producers)

    def ops(self, name: str) -> list[ir.Operation]:
        return ops_named(self.function, name)

    def all(self, kind: type[_Op]) -> list[_Op]:
        return kind.among(walk(self.function))

    @cached_property
    def movement(self) -> Movement:
        try:
            given = self.function.attributes.get(MOVEMENT)
            return Movement() if given is None else records.from_attr(Movement, given, MOVEMENT)
        except records.MalformedRecord as error:
            raise LayoutError(
                Diagnostic.at(self.function.location, f"{each}; correct it, or plan the kernel again")
                for each in error.args
            ) from None

    def transfer(self, of: memory_ops.TransferOp | memory_ops.BufferOp) -> Transfer:
        transfers = {transfer.operand: transfer for transfer in self.movement.transfers}
        if of.operand not in transfers:
            raise refusal(
                of.op,
                f"the function's {MOVEMENT} has no transfer for '{of.operand}', only for "
                f"{', '.join(transfers) or 'nothing'}; add one, or tile the kernel with plan-kernels",
            )
        return transfers[of.operand]


def _errors(op: ir.Operation) -> list[Diagnostic]:
    view = DeclaredOp.of(op)
    problems = (
        view.problems() if view else [f"there is no such op; use one of {', '.join(DeclaredOp.by_name)}"]
    )
    return [
        Diagnostic.at(op.location, f"in this {op.name}, {problem}" + _SEE * ("; " not in problem))
        for problem in problems
    ]


def is_product(op: ir.Operation) -> bool:
    return "lowering_config" in op.attributes


def intrinsic_of(op: ir.Operation) -> Intrinsic | None:
    """None too for a malformed config, which `verify-layouts` reports."""
    try:
        return LoweringConfig.from_attr(op.attributes["lowering_config"]).mma_kind if is_product(op) else None
    except MalformedConfig:
        return None


def is_async_product(op: ir.Operation) -> bool:
    intrinsic = intrinsic_of(op)
    return intrinsic is not None and intrinsic.is_async


def layout_of(anchor: ir.Operation) -> NestedLayout:
    """Raises LayoutError."""
    try:
        return Anchor.from_op(anchor).layout
    except ValueError as problem:
        raise refusal(anchor, f"this layout has no meaning: {problem}; correct it") from None


def coarsened_layout(op: ir.Operation, layout: NestedLayout, factors: Sequence[int]) -> NestedLayout:
    """Raises LayoutError, at `op`."""
    try:
        return layout.coarsened(factors)
    except ValueError as problem:
        raise refusal(op, f"a tile cannot be spread into {layout}, as {problem}; change the anchor") from None


def anchors_of(tile: ir.Value) -> list[ir.Operation]:
    """The anchor that gives a tile. One that a loop carries has two. Empty unless all are anchored."""
    sources = [tile]
    if isinstance(tile, ir.BlockArgument) and (loop := tile.owner.owner.operation).name == "scf.for":
        position = tile.arg_number - 1
        sources = [loop.operands[3 + position], terminator(body_of(loop)).operands[position]]
    anchors = [op for op in map(defining_op, sources) if op is not None and op.name == TO_LAYOUT]
    return anchors if len(anchors) == len(sources) else []


def source_of(copy: memory_ops.CopyOp) -> global_ops.LoadOp | None:
    """The load whose tile is anchored and copied, with nothing in between."""
    anchor = defined_by(copy.tile, TO_LAYOUT)
    return global_ops.LoadOp.of(defining_op(anchor.operands[0])) if anchor else None


def anchors_on(tile: ir.Value) -> list[ir.Operation]:
    """The anchors that take a tile. Empty unless all its users are anchors."""
    found = users(tile)
    return found if all(op.name == TO_LAYOUT for op in found) else []
