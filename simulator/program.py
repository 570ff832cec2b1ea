"""A compiled program, as the simulator needs it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from layout_passes.host.code import HostProgram, name_in_ptx
from layout_passes.host.errors import RunError, UnsupportedError
from layout_passes.simulator.assembly import PtxResources, Resources, read_resources, target_name
from layout_passes.simulator.device.kernel import LoweredKernel
from layout_passes.simulator.llvm.parser import Module
from layout_passes.simulator.ptx.preparation import prepared
from layout_passes.simulator.targets import SimulatedGpu, target_named


@dataclass(frozen=True)
class DeviceModule:
    """The text of one code object, before and after LLVM's back end."""

    llvm_ir: str
    assembly: str
    shared_bytes: Mapping[str, int] = field(default_factory=dict)
    """The dynamic shared memory that each NVIDIA kernel is launched with."""

    @cached_property
    def parsed(self) -> Module:
        return Module(self.llvm_ir)

    @cached_property
    def target(self) -> SimulatedGpu:
        return target_named(target_name(self.assembly))

    @cached_property
    def resources(self) -> dict[str, Resources]:
        """Of AMD's kernels."""
        return read_resources(self.assembly, self.target)

    def defines(self, kernel: str) -> bool:
        return (
            name_in_ptx(kernel) in self.parsed.kernels if self.target.is_nvidia else kernel in self.resources
        )

    def resources_of(self, kernel: LoweredKernel) -> Resources | PtxResources:
        if self.target.is_nvidia:
            return PtxResources(kernel.threads, kernel.wave_size, self.shared_bytes.get(kernel.name, 0))
        return self.resources[kernel.name]

    def lowered(self, name: str) -> LoweredKernel:
        variables = self.parsed.variables
        if not self.target.is_nvidia:
            wave_size = self.resources[name].wave_size
            return LoweredKernel(self.parsed.function(name), variables, self.target, wave_size)
        function = replace(prepared(self.parsed.function(name_in_ptx(name))), name=name)
        return LoweredKernel(function, variables, self.target, 32, self.shared_bytes.get(name, 0))


class Program:
    """Holds no state of a run, and prepares each kernel once however often it is run."""

    def __init__(self, host: HostProgram, modules: Iterable[DeviceModule]) -> None:
        self.host = host
        self.modules = tuple(modules)
        self._kernels: dict[str, LoweredKernel] = {}

    def module_of(self, kernel: str) -> DeviceModule:
        homes = [module for module in self.modules if module.defines(kernel)]
        if not homes:
            raise UnsupportedError(
                f"there is no LLVM IR for kernel {kernel}: the simulator runs what IREE compiled for an AMD "
                "or NVIDIA GPU; compile a saved program again"
            )
        if len(homes) > 1:
            raise RunError(f"{len(homes)} code objects define kernel {kernel}: compile for one target")
        return homes[0]

    def kernel(self, name: str) -> LoweredKernel:
        if name not in self._kernels:
            module = self.module_of(name)
            try:
                self._kernels[name] = module.lowered(name)
            except UnsupportedError as error:
                raise UnsupportedError(f"kernel {name}: {error}") from None
        return self._kernels[name]
