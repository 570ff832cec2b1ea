"""Finds the kernels that have a config from the user. Once IREE has configured the rest, nothing tells."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.passmanager import PassManager

from layout_passes.base import walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.target import target_of
from layout_passes.guards.verify_configs import VerifyConfigs
from layout_passes.pipelines.driver.compilation import Compilation
from layout_passes.pipelines.driver.iree_passes import BEFORE_USER_CONFIGS
from layout_passes.pipelines.driver.kernels import Kernel, copied, find_kernels
from layout_passes.pipelines.iree_flags import SPEC_FLAGS, TUNING_SPEC, IreeFlags

_WITH_PIPELINE = ("translation_info", "compilation_info")
_CONFIG_ATTRIBUTES = (*_WITH_PIPELINE, "lowering_config")


def find_user_configured(compilation: Compilation, kernels: Sequence[Kernel]) -> set[tuple[str, str, str]]:
    """The keys of those `kernels`, at executable-sources, with a config in the program or a tuning spec."""
    found = {kernel.key for kernel in kernels if _has_config(kernel)}
    if all(compilation.flags.value(flag) is None for flag in SPEC_FLAGS):
        return found
    # Only running a spec says what it matches, so run it on copies.
    manager = PassManager.parse(_applying_specs(compilation.flags))
    on_gpus = [kernel for kernel in kernels if kernel.key not in found and target_of(kernel.function)]
    for batch in compilation.batches(on_gpus):
        compilation.step("matching the tuning spec against", batch)
        with copied(batch) as module:
            manager.run(module)
            found |= {kernel.key for kernel in find_kernels(module) if _has_config(kernel)}
    return found


def check_stray_configs(compilation: Compilation) -> None:
    """IREE overwrites a `lowering_config` that comes without a pipeline, so no later check would see it."""
    for kernel in compilation.kernels():
        ops = walk(kernel.function)
        stray = next((op for op in ops if "lowering_config" in op.attributes), None)
        if stray is None or any(name in op.attributes for op in ops for name in _WITH_PIPELINE):
            continue
        if target_of(kernel.function) and compilation.apply(VerifyConfigs(), [kernel]):
            message = (
                "this lowering_config names no pipeline, so IREE will choose a config of its own; put it in "
                "a compilation_info with a translation_info, or remove it to let the planner choose"
            )
            compilation.report(Diagnostic.at(stray.location, message, severity="warning"))


def _has_config(kernel: Kernel) -> bool:
    return any(name in op.attributes for op in walk(kernel.function) for name in _CONFIG_ATTRIBUTES)


def _applying_specs(flags: IreeFlags) -> str:
    path = flags.value(TUNING_SPEC) or ""
    quote = "'" if '"' in path else '"'
    passes = [
        f"func.func({BEFORE_USER_CONFIGS})",
        f"iree-codegen-materialize-tuning-specs{{tuning-spec-path={quote}{path}{quote}}}",
        "iree-codegen-materialize-user-configs",
    ]
    return f"builtin.module(hal.executable(hal.executable.variant(builtin.module({','.join(passes)}))))"
