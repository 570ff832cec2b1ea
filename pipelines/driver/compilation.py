"""One program on its way through the flow: what a stage can see and do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from iree.compiler import ir

from layout_passes.anchoring.anchor_layouts import AnchorLayouts
from layout_passes.base import Pass, functions
from layout_passes.diagnostics import Diagnostic, LayoutError, Miscompile, Mistake
from layout_passes.pipelines.driver.compiler import Compiler
from layout_passes.pipelines.driver.kernel_names import is_version_of
from layout_passes.pipelines.driver.kernels import (
    Kernel,
    by_executable,
    find_kernels,
    on_every_kernel,
    set_apart,
)
from layout_passes.pipelines.driver.messages import Request
from layout_passes.pipelines.driver.reporter import Reporter
from layout_passes.pipelines.iree_flags import PHASES, TUNING_SPEC
from layout_passes.pipelines.result import ConfigOrigin, KernelRecord


class Compilation:
    """Stages run with its context and an unknown location current."""

    def __init__(
        self, module: ir.Operation, request: Request, compiler: Compiler, reporter: Reporter
    ) -> None:
        self.module = module
        self.options = request.options
        self.flags = request.flags
        self.compiler = compiler
        self.records: dict[tuple[str, str, str], KernelRecord] = {}
        self.user_configured: set[tuple[str, str, str]] = set()
        """Keys of the kernels that have a config from the user. The kernels stage fills it."""
        self.unplannable: dict[tuple[str, str, str], str] = {}
        """Why the planner could not take a kernel that it looked at."""
        self.left_to_iree: dict[tuple[str, str, str], str] = {}
        """Why the planner found IREE's config for a kernel better than its own plans."""
        self.plans_row_sums = False
        """Whether a batch of dot products gets a kernel of ours, whatever kind the options force."""
        self.typical_length: int | None = None
        """What the planner is to take a dynamic size for, in place of its own guess."""
        self.lessons = request.lessons
        self.plan_file = request.plan_file
        self.may_reform = request.may_reform
        self._one_by_one = request.one_by_one
        self._reporter = reporter
        self._refused: set[tuple[str, str, str]] = set()

    def kernels(self, pipeline: str | None = None) -> list[Kernel]:
        """The kernels, or those of one pipeline, less any in which a mistake was already found."""
        return [
            kernel
            for kernel in find_kernels(self.module)
            if kernel.key not in self._refused and pipeline in (None, kernel.pipeline)
        ]

    def apply(self, a_pass: Pass, kernels: Iterable[Kernel]) -> list[Kernel]:
        """Runs one of our passes on each kernel, unless it is switched off. Returns those it accepted.

        A refusal is reported, and fails the compile at the next cut. Other kernels go on until then, so that
        one run finds every mistake.
        """
        if a_pass.name in self.options.disabled_passes:
            return list(kernels)
        accepted = []
        for kernel in kernels:
            with self.working_on(kernel, f"running {a_pass.name} on"):
                a_pass.apply(kernel.function)
                accepted.append(kernel)
        return accepted

    def apply_to_module(self, a_pass: Pass) -> None:
        """Runs one of our passes on the whole program, unless it is switched off."""
        if a_pass.name not in self.options.disabled_passes:
            self.step(f"running {a_pass.name}")
            a_pass.apply(self.module)

    def run_iree_passes(self, activity: str, pipeline: str, kernels: Sequence[Kernel]) -> None:
        """Runs a textual pipeline of IREE's and MLIR's function passes on the kernels, in parallel."""
        whole, partial = [], []
        for group in by_executable(kernels):
            is_whole = len(group) == len(list(functions(group[0].executable)))
            if is_whole and not self._one_by_one:
                whole.append(group)
            else:
                partial += group
        if whole:
            self.step(activity, [kernel for group in whole for kernel in group])
            with set_apart([group[0].executable for group in whole]) as module:
                self.compiler.run_pipeline(module, on_every_kernel(pipeline))
        for kernel in partial:
            self.step(activity, [kernel])
            self.compiler.run_pipeline(kernel.function, pipeline)
        self._reporter.stop_if_iree_failed()

    def batches(self, kernels: Sequence[Kernel], size: int = 32) -> Iterator[list[Kernel]]:
        """The kernels a few executables at a time, for work on copies that should not all exist at once."""
        groups = by_executable(kernels)
        size = 1 if self._one_by_one else size
        for start in range(0, len(groups), size):
            yield [kernel for group in groups[start : start + size] for kernel in group]

    @contextmanager
    def working_on(self, kernel: Kernel, activity: str) -> Iterator[None]:
        """Attributes a crash to `kernel`, and turns a LayoutError into a refusal of that kernel alone."""
        self.step(activity, [kernel])
        try:
            yield
        except LayoutError as error:
            self.refuse(kernel, error.diagnostics)

    def refuse(self, kernel: Kernel, errors: Iterable[Diagnostic]) -> None:
        """Reports a kernel's mistakes. Where its config is IREE's, the planner may then take it over."""
        for error in errors:
            if not self.has_irees_config(kernel):
                self.report(error)
            elif self.options.configs == "iree" and isinstance(error.message, Miscompile):
                # That flag promises IREE's bytes wherever IREE gives any.
                message = f"{self._as_irees(kernel, error).message}; leave out --configs=iree"
                self.report(replace(error, severity="warning", message=message))
                continue
            else:
                self._reporter.report(self._as_irees(kernel, error), kernels=[kernel.name])
            self._refused.add(kernel.key)

    def has_irees_config(self, kernel: Kernel) -> bool:
        """False before a kernel is configured, and where the input had every config in it already."""
        starts_configured = PHASES.index(self.flags.compile_from) >= PHASES.index("executable-configurations")
        if kernel.translation_info is None or kernel.is_planned or starts_configured:
            return False
        return not self._has_users_config(kernel)

    def _has_users_config(self, kernel: Kernel) -> bool:
        originals = (key[2] for key in self.user_configured if key[:2] == kernel.key[:2])
        return any(is_version_of(kernel.name, name) for name in originals)

    def _as_irees(self, kernel: Kernel, diagnostic: Diagnostic) -> Diagnostic:
        """The user wrote no config, so the remedy of editing it is left out."""
        if AnchorLayouts.name in self.options.disabled_passes:
            return diagnostic
        problem = diagnostic.message
        cause = problem.cause if isinstance(problem, Mistake) else problem
        return replace(
            diagnostic, message=f"IREE's own config for kernel '{kernel.name}' cannot work: {cause}"
        )

    def step(self, activity: str, kernels: Sequence[Kernel] = ()) -> None:
        """Says what starts now. `activity` is followed by the kernels' names, as in "tiling"."""
        self._reporter.step(activity, kernels)

    def report(self, diagnostic: Diagnostic) -> None:
        """Gives the user a warning, a remark, or an error that fails the compile."""
        self._reporter.report(diagnostic)

    def offer(self, kernels: Sequence[Kernel]) -> None:
        """Says that the planner could take these kernels over, should IREE fail on them or spill."""
        self._reporter.offer([kernel.name for kernel in kernels])

    def advise(self, advice: Mapping[str, str]) -> None:
        """Gives, by kernel name, a note to follow IREE's error should it fail on that kernel."""
        self._reporter.advise(advice)

    def doubt(self, kernel: Kernel, causes: Iterable[Diagnostic]) -> None:
        """Gives the errors to show in place of IREE's, should it fail on `kernel`."""
        if self.has_irees_config(kernel):
            causes = (self._as_irees(kernel, cause) for cause in causes)
        if found := tuple(dict.fromkeys(causes)):
            self._reporter.doubt(kernel.name, found)

    def spec_mentions(self, word: str) -> bool:
        """Whether the user's tuning spec contains `word`, as it must to match an op of that name."""
        paths = (self.flags.value(flag) for flag in (TUNING_SPEC, "iree-codegen-transform-dialect-library"))
        files = [Path(path.partition("@")[0]) for path in paths if path]
        return any(file.is_file() and word.encode() in file.read_bytes() for file in files)

    def describe(self, kernel: Kernel) -> None:
        """Starts the record of a configured kernel, unless it has one."""
        executable, _, name = kernel.key
        origin: ConfigOrigin = "user" if self._has_users_config(kernel) else "iree"
        info = kernel.translation_info
        reasons = (why for key, why in self.left_to_iree.items() if is_version_of(name, key[2]))
        record = KernelRecord(
            why_irees=next(reasons, None),
            name=name,
            executable=executable,
            pipeline=kernel.pipeline,
            config_origin="planner" if kernel.is_planned else origin,
            workgroup_size=tuple(info.workgroup_size) if info is not None else (),
            subgroup_size=(info.subgroup_size or None) if info is not None else None,
        )
        self.records[kernel.key] = self.records.pop(kernel.key, record)  # Keeps them in the program's order.

    def record(self, kernel: Kernel, **changes: Any) -> None:
        """Sets fields of the kernel's record. `describe` must have started it."""
        self.records[kernel.key] = replace(self.records[kernel.key], **changes)
