"""The options of a compile, and their command-line flags.

To add one, add a field to CompileOptions and a flag with the same `dest` to `add_compile_arguments`.
"""

from __future__ import annotations

import argparse
import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, cast

from layout_passes.dialect.hardware import HARDWARE
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.iree_flags import IreeFlags, flag_name, is_known_to_iree, separate_iree_flags
from layout_passes.pipelines.target_names import narrowed, with_target

CONFIG_MODES = ("auto", "iree")
KERNELS = ("auto", "mma", "tile")
KERNEL_VARIABLE = "LAYOUT_KERNEL"

SWITCHABLE_PASSES = (
    *("fuse-attention", "warn-unfused-attention"),
    *("share-weights", "merge-dispatches", "split-sums", "tile-rows", "fuse-gathers"),
    *("anchor-layouts", "fuse-masks", "split-cache", "skip-masked-tiles", "mask-edges-only"),
    *("lean-softmax", "lazy-rescale", "cheap-rounding", "wide-loads", "shared-layouts", "overlap"),
    *("cheap-activations", "ping-pong", "hardware-exp2", "interleave", "wave-priorities"),
)
"""The passes that `disabled_passes` may name. The guard rails are not among them."""


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """How to compile. Raises OptionError at once for a value that no program could use."""

    target: str | None = None
    """An architecture, a product or a record's `name`. Without one, `iree_flags` or the program must say."""
    configs: str = "auto"
    """Who chooses the config of a kernel that has none from the user."""
    kernel: str | None = None
    """`mma` forces the matrix cores and `tile` the plain kernel. The default is $LAYOUT_KERNEL, or `auto`."""
    intrinsic: str | None = None
    """Forces one matrix instruction, by IREE's name for it."""
    plan: str | os.PathLike[str] | None = None
    """A plan file to follow, for the kernels that it names."""
    emit_plan: str | os.PathLike[str] | None = None
    """Where to write the plans of the kernels that were planned."""
    iree_flags: Sequence[str] = ()
    """Flags of `iree-compile`, each as one `--name=value` word."""
    disabled_passes: Sequence[str] = ()
    """Passes of this library to leave out, to see what each contributes."""
    timeout: float | None = None
    """Seconds that any one step may take. The default is 600, and 30 more for each kernel in the step."""

    def __post_init__(self) -> None:
        for name in ("iree_flags", "disabled_passes"):
            if isinstance(words := getattr(self, name), str):
                raise OptionError(f"{name} must be a list of strings, not the string '{words}'")
            object.__setattr__(self, name, tuple(words))
        check_choice("configs", self.configs, CONFIG_MODES)
        for name in self.disabled_passes:
            check_choice("a disabled pass", name, SWITCHABLE_PASSES)
        if self.timeout is not None and not self.timeout > 0:
            raise OptionError(f"the timeout is {self.timeout}, but must be a positive number of seconds")
        self._check_planner_options()
        self.parsed_flags()

    @property
    def forced_kernel(self) -> Literal["auto", "mma", "tile"]:
        kernel = self.kernel or os.environ.get(KERNEL_VARIABLE) or "auto"
        check_choice("kernel" if self.kernel else KERNEL_VARIABLE, kernel, KERNELS)
        return cast(Literal["auto", "mma", "tile"], kernel)

    def _check_planner_options(self) -> None:
        named = f"--kernel={self.kernel}" if self.kernel else f"{KERNEL_VARIABLE}={self.forced_kernel}"
        given = [named] * (self.forced_kernel != "auto")
        given += [f"--{name}" for name in ("intrinsic", "plan") if getattr(self, name) is not None]
        if self.configs == "iree" and (given or self.emit_plan is not None):
            raise OptionError(
                f"{(*given, '--emit-plan')[0]} needs the planner, which --configs=iree turns off: drop one"
            )
        if self.intrinsic is not None:
            if self.forced_kernel == "tile":
                raise OptionError(f"{named} uses no matrix instruction, but --intrinsic names one: drop one")
            try:
                Intrinsic.named(self.intrinsic)
            except ValueError as error:
                raise OptionError(str(error)) from None

    @property
    def exact_target(self) -> str | None:
        """`target`, unless `iree_flags` or `configs` hold that GPU to an older architecture."""
        return None if self.target is None else narrowed(self.target, self.iree_flags, self.configs == "iree")

    def parsed_flags(self) -> IreeFlags:
        """`iree_flags`, with those that `target` stands for."""
        target = self.exact_target
        return IreeFlags.parse(self.iree_flags if target is None else with_target(self.iree_flags, target))


def options_with(options: CompileOptions | None, overrides: Mapping[str, Any]) -> CompileOptions:
    """What a call means by its `options` argument and its keywords."""
    if not isinstance(options, CompileOptions | None):
        raise OptionError(
            f"options is {options!r}, but must be a CompileOptions; name a field, as in target='gfx942'"
        )
    return replace(options or CompileOptions(), **overrides)


def check_choice(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OptionError(f"{what} is '{value}', but must be one of {', '.join(choices)}")


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares a flag for each field of CompileOptions. A flag left out leaves the field's default."""
    group = parser.add_argument_group(
        "compile options", "Any other flag goes to IREE, and means what it does to iree-compile."
    )
    group.add_argument(
        "--target", metavar="GPU", help=f"{', '.join(HARDWARE)}, or a product name such as mi300x"
    )
    group.add_argument(
        "--configs",
        choices=CONFIG_MODES,
        help="who chooses a kernel's config when you give none (default: auto)",
    )
    group.add_argument(
        "--kernel",
        choices=KERNELS,
        help=f"force the matrix cores or the plain kernel (also ${KERNEL_VARIABLE})",
    )
    group.add_argument("--intrinsic", metavar="NAME", help="force one, such as MFMA_F32_32x32x8_F16")
    group.add_argument("--plan", metavar="FILE", help="follow the plans in this JSON file")
    group.add_argument("--emit-plan", metavar="FILE", help="write the plans that were used, as JSON")
    group.add_argument(
        "--disable-pass",
        dest="disabled_passes",
        action="append",
        choices=SWITCHABLE_PASSES,
        metavar="PASS",
        help=f"leave out one of {', '.join(SWITCHABLE_PASSES)}; may be repeated",
    )
    group.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="give up on a step that takes longer (default: 600, and 30 more for each kernel)",
    )


def parse_compile_arguments(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, CompileOptions]:
    """Parses a command line for a parser that was given to `add_compile_arguments`."""
    iree_flags, others = separate_iree_flags(argv)
    arguments, unknown = parser.parse_known_args(others)
    _refuse_misspelt_flags(parser, unknown)
    if stray := [word for word in unknown if not word.startswith("-")]:
        parser.error(f"unexpected argument '{stray[0]}': give one input file, and flags as --name=value")
    given = {field.name: getattr(arguments, field.name, None) for field in fields(CompileOptions)}
    given["iree_flags"] = [*iree_flags, *unknown]
    return arguments, CompileOptions(**{name: value for name, value in given.items() if value is not None})


def _refuse_misspelt_flags(parser: argparse.ArgumentParser, unknown: Sequence[str]) -> None:
    """Unknown flags go to IREE, which knows nothing of ours to suggest."""
    ours = [word.strip("[]") for word in parser.format_usage().split() if word.startswith("[--")]
    for flag in (f"--{flag_name(word)}" for word in unknown if word.startswith("--")):
        near = difflib.get_close_matches(flag, ours, n=1, cutoff=0.8)
        if near and not is_known_to_iree(flag):
            raise OptionError(f"unknown flag {flag}; did you mean {near[0]}?")
