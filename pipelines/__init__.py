"""What users call. A name is imported when first used, so this package loads without IREE's compiler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layout_passes.anchor_layouts import AnchorLayouts as AnchorLayouts
    from layout_passes.diagnostics import Diagnostic as Diagnostic
    from layout_passes.diagnostics import LayoutError as LayoutError
    from layout_passes.pipelines.compile import compile_file as compile_file
    from layout_passes.pipelines.compile import compile_module as compile_module
    from layout_passes.pipelines.compile import compile_string as compile_string
    from layout_passes.pipelines.errors import CompileWarning as CompileWarning
    from layout_passes.pipelines.errors import OptionError as OptionError
    from layout_passes.pipelines.options import CompileOptions as CompileOptions
    from layout_passes.pipelines.running.comparison import Comparison as Comparison
    from layout_passes.pipelines.running.runnable import Runnable as Runnable
    from layout_passes.simulator.counting.counts import KernelCounts as KernelCounts
    from layout_passes.simulator.errors import KernelFault as KernelFault
    from layout_passes.simulator.errors import RunError as RunError
    from layout_passes.verify_configs import VerifyConfigs as VerifyConfigs
    from layout_passes.verify_layouts import VerifyLayouts as VerifyLayouts

# Each exported name, and its module under layout_passes. docs/api.md describes them all.
_HOMES = {
    "AnchorLayouts": "anchor_layouts",
    "Comparison": "pipelines.running.comparison",
    "CompileOptions": "pipelines.options",
    "CompileWarning": "pipelines.errors",
    "Diagnostic": "diagnostics",
    "KernelCounts": "simulator.counting.counts",
    "KernelFault": "simulator.errors",
    "LayoutError": "diagnostics",
    "OptionError": "pipelines.errors",
    "RunError": "simulator.errors",
    "Runnable": "pipelines.running.runnable",
    "VerifyConfigs": "verify_configs",
    "VerifyLayouts": "verify_layouts",
    "compile_file": "pipelines.compile",
    "compile_module": "pipelines.compile",
    "compile_string": "pipelines.compile",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"layout_passes.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
