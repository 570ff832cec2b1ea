"""The kernels of a program whose executables exist, and ways to work on many at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

from layout_passes.base import functions, walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.launch import PLANNED
from layout_passes.dialect.to_layout import TO_LAYOUT
from layout_passes.ir.executables import entry_point
from layout_passes.ir.walking import symbol_name


@dataclass(frozen=True)
class Kernel:
    """A function in an executable. It is valid until IREE's flow next runs."""

    executable: ir.Operation
    variant: ir.Operation
    function: ir.Operation

    @property
    def name(self) -> str:
        return symbol_name(self.function)

    @property
    def key(self) -> tuple[str, str, str]:
        """Tells kernels apart, and stays the same across a cut."""
        return entry_point(self.variant, self.function)

    @property
    def is_planned(self) -> bool:
        return PLANNED in self.function.attributes

    @property
    def translation_info(self) -> iree_codegen.TranslationInfoAttr | None:
        if "translation_info" not in self.function.attributes:
            return None
        info = self.function.attributes["translation_info"]
        return (
            iree_codegen.TranslationInfoAttr(info)
            if iree_codegen.TranslationInfoAttr.isinstance(info)
            else None
        )

    @property
    def pipeline(self) -> str | None:
        """The name of its GPU lowering pipeline; None before configuration, and on other back ends."""
        info = self.translation_info
        if info is None or not iree_gpu.PipelineAttr.isinstance(info.pass_pipeline):
            return None
        return str(iree_gpu.PipelineAttr(info.pass_pipeline).value.name)

    def count_anchors(self) -> int:
        return sum(op.name == TO_LAYOUT for op in walk(self.function))

    def as_note(self) -> Diagnostic:
        return Diagnostic.note(self.function.location, self.name)


def find_kernels(op: ir.Operation) -> list[Kernel]:
    """The kernels of a module, in order."""
    found = []
    for child in _children(op):
        if child.name == "builtin.module":
            found += find_kernels(child)
        elif child.name == "hal.executable":
            found += [
                Kernel(child, variant, function)
                for variant in _children(child)
                for function in functions(variant)
            ]
    return found


def by_executable(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    groups: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        groups.setdefault(kernel.key[0], []).append(kernel)
    return list(groups.values())


def on_every_kernel(pipeline: str) -> str:
    """A pipeline for functions, as one for a module of executables. MLIR spreads that over all cores."""
    return f"hal.executable(hal.executable.variant(builtin.module(func.func({pipeline}))))"


@contextmanager
def set_apart(executables: Sequence[ir.Operation]) -> Iterator[ir.Operation]:
    """Moves executables into a module of their own, so that a pipeline touches no other, and back again."""
    with _scratch_module() as (module, end):
        places = []
        for executable in executables:
            places.append(ir.Operation.create("builtin.module", ip=ir.InsertionPoint(executable)))
            executable.move_before(end)
        try:
            yield module
        finally:
            for executable, place in zip(executables, places, strict=True):
                executable.move_before(place)
                place.erase()


@contextmanager
def copied(kernels: Sequence[Kernel], public: bool = False) -> Iterator[ir.Operation]:
    """A throwaway module with copies of the kernels' executables, whole.

    Nothing calls them there, and IREE's flow drops what is private and unused unless they are made `public`.
    """
    with _scratch_module() as (module, end):
        for group in by_executable(kernels):
            copy = group[0].executable.clone(ir.InsertionPoint(end))
            if public:
                copy.attributes["sym_visibility"] = ir.StringAttr.get("public")
        yield module


@contextmanager
def _scratch_module() -> Iterator[tuple[ir.Operation, ir.Operation]]:
    """An empty module, and an op at its end: the bindings can only move an op next to another."""
    module = ir.Operation.parse("module { module {} }")
    yield module, _children(module)[0]


def _children(op: ir.Operation) -> list[ir.Operation]:
    return [child.operation for region in op.regions for block in region.blocks for child in block.operations]
