"""Plans a kernel and tiles it: the step from IREE's untiled dispatch to a planned kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from iree.compiler import ir

from layout_passes.base import FunctionPass, functions, walk
from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.launch import PLANNED
from layout_passes.dialect.merged import has_merged
from layout_passes.dialect.products import architectures_run_by
from layout_passes.dialect.target import target_of
from layout_passes.formula.expr import Unsupported
from layout_passes.formula.kernel_trace import Shapes, trace_kernel
from layout_passes.formula.main_op import main_op
from layout_passes.formula.merging import split_dims
from layout_passes.formula.structure import Structure, structure_of, swapped_structure
from layout_passes.guards.planned_kernel import is_product
from layout_passes.ir.kernel import KernelContext
from layout_passes.ir.names import SUBSPAN
from layout_passes.ir.walking import ops_named, symbol_name
from layout_passes.planning.legality import plan_mistakes
from layout_passes.planning.plan import Plan
from layout_passes.planning.plan_file import PlanFile, read_plans
from layout_passes.planning.planner import (
    Decision,
    KernelKind,
    NoPlan,
    Preferences,
    choose_orientation,
    estimate_of,
)
from layout_passes.planning.runners_up import Candidate
from layout_passes.planning.suitability import may_gain_by_swap
from layout_passes.planning.transfers import completed
from layout_passes.tiling.launch_limits import Limit, check_launches_of, limits_of
from layout_passes.tiling.scratch import provide_scratch
from layout_passes.tiling.tile_kernel import tile_kernel
from layout_passes.tiling.workloads import has_lost_ordinals

__all__ = ["PlanKernels", "Tileable", "unused_plans"]


@dataclass(frozen=True)
class Tileable:
    """A kernel that the planner can describe."""

    function: ir.Operation
    location: ir.Location
    hardware: Hardware
    structure: Structure
    shapes: Shapes

    @classmethod
    def of(cls, function: ir.Operation, with_dots: bool = False) -> Tileable:
        """`with_dots` takes a batch of dot products too. Raises Unsupported."""
        hardware, op = KernelContext.of(function).hardware, main_op(function, with_dots)
        if hardware is None:
            raise Unsupported(
                f"the planner knows {', '.join(HARDWARE)} through ROCm and CUDA, and no other target"
            )
        if op is None:
            raise Unsupported("it has no contraction")
        if not ops_named(function, SUBSPAN):
            raise Unsupported(
                "it is no dispatch; use the output of layout-compile --compile-to=executable-sources"
            )
        if has_lost_ordinals(function):
            raise Unsupported("IREE has numbered its sizes anew; compile from the flow phase or before")
        try:
            stores, shapes = trace_kernel(function)
            stores = split_dims(stores) if has_merged(walk(function)) else stores
            return cls(function, op.location, hardware, structure_of(stores, hardware), shapes)
        except RecursionError:
            raise Unsupported("its fused ops form too long a chain") from None

    def structure_for(self, plan: Plan) -> Structure:
        structure = self._swapped if plan.swapped and self._swapped else self.structure
        return structure.widened() if plan.lanes else structure

    @cached_property
    def _swapped(self) -> Structure | None:
        return swapped_structure(self.structure, self.hardware)

    def decide(self, preferences: Preferences) -> Decision:
        """Raises NoPlan."""
        problem = self.structure.problem
        swapped = (
            self._swapped.problem if may_gain_by_swap(problem, self.hardware) and self._swapped else None
        )
        return choose_orientation(problem, swapped, self.hardware, preferences)

    def accept(self, plan: Plan, origin: str) -> Decision:
        """A decision for a plan from the file `origin`. Raises LayoutError if the plan cannot work."""
        problem = self.structure_for(plan).problem
        if mistakes := plan_mistakes(problem, plan, self.hardware):
            note = Diagnostic("note", origin, 0, 0, "the plan is from this file")
            name = symbol_name(self.function)
            raise LayoutError(
                Diagnostic.at(self.location, f"in the plan for '{name}', {each}", [note]) for each in mistakes
            )
        plan = completed(problem, plan, self.hardware)
        return Decision(Candidate(plan, estimate_of(problem, plan, self.hardware)))

    def limits(self, plan: Plan) -> list[Limit]:
        """What the host must check, for `check_at_launch`. Raises Unsupported."""
        with self.function.context:
            return limits_of(self.structure_for(plan), self.shapes, plan, self.hardware)

    def tile(self, plan: Plan) -> list[Limit]:
        """Returns its `limits`. Raises Unsupported."""
        limits = self.limits(plan)
        with self.function.context:
            tile_kernel(self.function, self.structure_for(plan), plan, self.hardware, self.location)
            provide_scratch(self.function)
        return limits


def unused_plans(names: Iterable[tuple[str, str]], program: ir.Operation, file: str) -> Iterator[Diagnostic]:
    """An error for each name and architecture in a plan file that no kernel has."""
    present = {
        (symbol_name(function), target.arch)
        for function in functions(program)
        if (target := target_of(function)) and target.arch in HARDWARE
        if (PLANNED in function.attributes and any(map(is_product, walk(function))))
        or main_op(function) is not None
    }
    listed = ", ".join(f"'{name}' on {arch}" for name, arch in sorted(present)[:8]) or "none"
    served = {(name, each) for name, arch in present for each in architectures_run_by(arch)}
    for name, arch in (each for each in names if each not in served):
        message = (
            f"there is a plan for kernel '{name}' on {arch}, but the program's kernels with a contraction "
            f"are: {listed}; write the file again with --emit-plan"
        )
        yield Diagnostic.in_file(file, message)


@dataclass(frozen=True)
class PlanKernels(FunctionPass):
    """Plan each dispatch function that has a contraction and no config, and write its tiles."""

    name = "plan-kernels"

    kernel: str = "auto"
    intrinsic: str = ""
    plan: str = ""  # A plan file, for the kernels that it names.

    def apply(self, op: ir.Operation | ir.OpView | ir.Module) -> None:
        if self.plan:
            self._check_plans_are_used(op.operation)
        super().apply(op)

    def _check_plans_are_used(self, program: ir.Operation) -> None:
        while program.parent is not None:
            program = program.parent
        names = list(read_plans(self.plan).plans)
        # One file may serve several GPUs, if this is one of them.
        targets = filter(None, map(target_of, functions(program)))
        archs = {arch for target in targets for arch in architectures_run_by(target.arch)}
        names = [(name, arch) for name, arch in names if arch in archs] or names
        if errors := list(unused_plans(names, program, self.plan)):
            raise LayoutError(errors)

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        op = main_op(function)
        if op is None or "translation_info" in function.attributes:
            return
        try:
            tileable = Tileable.of(function)
            check_launches_of(function, tileable.tile(self._decide(tileable).chosen.plan))
        except (Unsupported, NoPlan) as reason:
            yield Diagnostic.at(op.location, f"this kernel cannot be planned: {reason}")

    def _decide(self, tileable: Tileable) -> Decision:
        plans = read_plans(self.plan) if self.plan else PlanFile()
        if given := plans.plan_for(symbol_name(tileable.function), tileable.hardware.arch):
            return tileable.accept(given, self.plan)
        if self.kernel not in ("auto", "mma", "tile"):
            raise NoPlan(f"kernel is '{self.kernel}', but must be auto, mma or tile")
        try:
            forced = Intrinsic.named(self.intrinsic) if self.intrinsic else None
        except ValueError as reason:
            raise NoPlan(reason) from None
        return tileable.decide(Preferences(cast(KernelKind, self.kernel), forced))
