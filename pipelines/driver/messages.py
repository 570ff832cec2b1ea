"""What the caller's process and the worker say to each other. Importing this does not load IREE."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from layout_passes.diagnostics import Diagnostic
from layout_passes.pipelines.iree_flags import SPEC_FLAGS, TUNING_SPEC, IreeFlags, flag_value
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.result import KernelRecord
from layout_passes.planning.plan_file import PlanFile

if TYPE_CHECKING:
    from layout_passes.pipelines.driver.stages import Stage

READING_FLAGS = "reading its flags"
"""The step in which IREE ends the process if a flag is wrong."""

_KERNELS_NAMED = 3

StageEditor: TypeAlias = Callable[[list["Stage"]], list["Stage"]]


@dataclass(frozen=True)
class Lessons:
    """What earlier tries at a compile showed. Kernels go by name."""

    taken_over: Mapping[str, str] = field(default_factory=dict)
    """Kernels to plan that would be left to IREE, each with the reason."""
    spare_registers: Mapping[str, int] = field(default_factory=dict)
    """How far below the limit the estimate for a kernel's plan must stay."""
    fusion_limit: FusionLimit | None = None
    """Why attention that is spelt out has to stay so."""
    merge_limit: MergeLimit | None = None
    """Why dispatches have to stay as IREE formed them."""


@dataclass(frozen=True)
class Request:
    """One compile. Its input, output and dumps are files in `scratch`, as they can be large."""

    source_name: str
    options: CompileOptions
    flags: IreeFlags
    scratch: Path
    observe: frozenset[str] = frozenset()
    edit_stages: StageEditor | None = None
    readers: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    plan_file: PlanFile = field(default_factory=PlanFile)
    lessons: Lessons = Lessons()
    one_by_one: bool = False
    """Work on one kernel at a time, to find the one that IREE dies on."""

    @property
    def may_reform(self) -> bool:
        """Whether kernels may differ from IREE's. A tuning spec or an old plan file is written for those."""
        has_spec = any(self.flags.value(flag) is not None for flag in SPEC_FLAGS)
        return self.options.configs == "auto" and not (has_spec or self.plan_file.has_old_kernels)

    def user_file(self, name: str | None) -> str:
        """What the user calls a file that a diagnostic names. No name at all means the input."""
        if name == str(self.tuning_spec):
            return flag_value(self.options.iree_flags, TUNING_SPEC) or name
        return self.source_name if name is None or Path(name).parent == self.inputs else name

    @property
    def inputs(self) -> Path:
        """Holds the programs, as files `0`, `1` and so on. Text ends in the NUL that MLIR's lexer needs."""
        return self.scratch / "inputs"

    @property
    def tuning_spec(self) -> Path:
        return self.scratch / "tuning_spec"

    @property
    def output(self) -> Path:
        return self.scratch / "output"

    @property
    def phase_dumps(self) -> Path:
        """Holds a folder for each leg, named `FROM..TO`."""
        return self.scratch / "phases"


@dataclass(frozen=True)
class Activity:
    """The worker starts on something. If it dies or hangs before the next step, this is where."""

    activity: str
    """Completes the sentence "IREE died while ..."."""
    kernels: tuple[Diagnostic, ...] = ()
    """The kernels being worked on: a note at each one's location, whose message is its name."""

    def __str__(self) -> str:
        if len(self.kernels) > _KERNELS_NAMED:
            return f"{self.activity} {len(self.kernels)} kernels"
        if not self.kernels:
            return self.activity
        names = ", ".join(f"'{kernel.message}'" for kernel in self.kernels)
        return f"{self.activity} kernel{'s' * (len(self.kernels) > 1)} {names}"

    @property
    def suspects(self) -> tuple[str, ...]:
        """The kernels' names, if they are few enough to blame for a failure."""
        return tuple(kernel.message for kernel in self.kernels) if len(self.kernels) <= _KERNELS_NAMED else ()

    def error(self, message: str) -> Diagnostic:
        """An error at the kernel, if there is just one."""
        if len(self.kernels) == 1:
            return replace(self.kernels[0], severity="error", message=message)
        return Diagnostic("error", None, 0, 0, message)


@dataclass(frozen=True)
class PlannerLimit(Diagnostic):
    """The error for a kernel that no plan fits. Unlike other errors, it means that nothing went wrong."""

    reason: str = ""


@dataclass(frozen=True)
class FusionLimit(Diagnostic):
    """The error for an attention that `fuse-attention` made, and that the planner then cannot take."""


@dataclass(frozen=True)
class MergeLimit(Diagnostic):
    """The error for a kernel that `merge-dispatches` or `split-sums` made, and that we cannot write."""


@dataclass(frozen=True)
class Reported:
    diagnostic: Diagnostic
    from_iree: bool = False
    kernels: tuple[str, ...] = ()
    """For an error that is IREE's doing, the names of the kernels that it is about."""


@dataclass(frozen=True)
class Offered:
    """The kernels left to IREE so far that the planner could take over."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Advised:
    """By kernel name, a note for IREE's errors that says whose config it has and what to try."""

    advice: Mapping[str, str]


@dataclass(frozen=True)
class Doubted:
    """What IREE sometimes fails on, found in a kernel. The last ones sent become the errors if it does."""

    kernel: str
    causes: tuple[Diagnostic, ...]


@dataclass(frozen=True)
class Finished:
    """The worker's last message. The output is there unless an error was reported."""

    kernels: tuple[KernelRecord, ...] = ()
    snapshots: dict[str, Any] = field(default_factory=dict)
    exception: BaseException | None = None
    offered: tuple[str, ...] = ()


Message: TypeAlias = Activity | Reported | Offered | Advised | Doubted | Finished
