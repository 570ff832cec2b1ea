"""The ways to compute a variant, in the order they are tried. A new one is a class listed in `ENGINES`."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from layout_passes.diagnostics import LayoutError
from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.pipelines.attention.asking import planner_problem
from layout_passes.pipelines.attention.compiled import Compiled
from layout_passes.pipelines.attention.variant import Variant
from layout_passes.pipelines.driver.messages import PlannerLimit
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.iree_flags import iree_compile_path
from layout_passes.pipelines.options import CompileOptions
from layout_passes.planning.limits import LARGEST_HEAD
from layout_passes.planning.planner import NoPlan, Preferences, choose_plan
from layout_passes.planning.suitability import mma_obstacle


@dataclass(frozen=True)
class Obstacle:
    """With `is_advice` the engine works, but a later one is expected to be as fast."""

    reason: str
    is_advice: bool = False


class Engine(Protocol):
    name: str

    def obstacle(self, variant: Variant, hardware: Hardware) -> Obstacle | None:
        """Why not to use this engine. It must be quick, and so must not compile."""

    def build(self, variant: Variant, options: CompileOptions) -> Compiled:
        """Compiles for `options.target`. Raises LayoutError, which holds a PlannerLimit if no plan fits."""


class PlannedEngine:
    """One of the planner's two kinds of kernel: `mma` for the matrix cores, `tile` for the plain one."""

    def __init__(self, kernel: Literal["mma", "tile"]) -> None:
        self.name: str = kernel
        self._kernel = kernel

    def obstacle(self, variant: Variant, hardware: Hardware) -> Obstacle | None:
        if (size := max(variant.depth, variant.columns)) > LARGEST_HEAD:
            return Obstacle(f"the head size is {size}, and the planner takes at most {LARGEST_HEAD}")
        return _planners_answer(variant, hardware, self._kernel)

    def build(self, variant: Variant, options: CompileOptions) -> Compiled:
        with NO_FORK:
            from layout_passes.pipelines.attention.building import compile_variant

        return compile_variant(variant, self.name, replace(options, kernel=self.name))


ENGINES: list[Engine] = [PlannedEngine("mma"), PlannedEngine("tile")]


@functools.lru_cache(maxsize=256)
def _planners_answer(variant: Variant, hardware: Hardware, kernel: Literal["mma", "tile"]) -> Obstacle | None:
    problem = planner_problem(variant)
    try:
        choose_plan(problem, hardware, Preferences(kernel))
    except NoPlan as reason:
        return Obstacle(str(reason))
    if kernel == "mma" and variant.one_row and choose_plan(problem, hardware).chosen.plan.lanes:
        return Obstacle("with so few query rows, a matrix instruction is mostly padding", is_advice=True)
    return None


@dataclass(frozen=True)
class Choice:
    """The engines that apply, best first, and why those before the first do not."""

    engines: tuple[Engine, ...]
    passed_over: tuple[tuple[str, Obstacle], ...]

    @property
    def reason(self) -> str:
        return "; ".join(f"not the {name} engine, as {why.reason}" for name, why in self.passed_over)


def choose(variant: Variant, hardware: Hardware, forced: str | None, intrinsic: str | None) -> Choice:
    """Raises AttentionError if no engine applies."""
    if forced is not None and forced not in (names := [engine.name for engine in ENGINES]):
        raise AttentionError(f"engine is '{forced}', but must be one of {', '.join(names)}")
    engines: list[Engine] = []
    passed_over = []
    for engine in (engine for engine in ENGINES if forced in (None, engine.name)):
        obstacle = engine.obstacle(variant, hardware)
        if obstacle is None or (obstacle.is_advice and forced):
            engines.append(engine)
        elif not engines:
            passed_over.append((engine.name, obstacle))
    choice = Choice(tuple(engines), tuple(passed_over))
    if not engines:
        raise AttentionError(f"no engine can compute this attention on {hardware.arch}: {choice.reason}")
    if intrinsic and (why := mma_obstacle(planner_problem(variant), hardware, Intrinsic.named(intrinsic))):
        raise AttentionError(f"options.intrinsic cannot be used: {why}")
    return choice


def build(variant: Variant, choice: Choice, options: CompileOptions) -> Compiled:
    """Compiles with the first engine that the planner has a tiling for, and warns of each one before it.

    Any other failure is raised. Falling back would hide a bug, and cache a slow kernel for a passing fault.
    """
    iree_compile_path()  # Fails in plain words on a machine without the compiler.
    if sys.stderr is not None and sys.stderr.isatty():
        what = f"{variant.job.removesuffix('+lse')} pass, {variant.type}, heads of {variant.depth}"
        print(
            f"layout-passes: compiling attention for {options.target} ({what})", file=sys.stderr, flush=True
        )
    causes = [why.reason for _, why in choice.passed_over if not why.is_advice]
    for engine in choice.engines[:-1]:
        try:
            return _explained(engine.build(variant, options), causes)
        except LayoutError as error:
            errors = [each for each in error.diagnostics if each.severity == "error"]
            limits = [each.reason for each in errors if isinstance(each, PlannerLimit)]
            if not limits or len(limits) < len(errors):
                raise
            causes.append(f"the planner has no plan for the {engine.name} engine: {limits[0]}")
    return _explained(choice.engines[-1].build(variant, options), causes)


def _explained(compiled: Compiled, causes: list[str]) -> Compiled:
    notes = [f"attention uses the slower {compiled.engine} engine, because {cause}" for cause in causes]
    return replace(compiled, warnings=[*notes, *compiled.warnings])
