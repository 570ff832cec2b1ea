"""What IREE's target attribute says about a GPU."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from layout_passes.dialect.hardware import NATIVE_TARGETS
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.intrinsic_table import FACTS

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["Target"]


@dataclass(frozen=True)
class Target:
    """The GPU of a `#hal.executable.target`. `intrinsics` includes the virtual ones that it can run.

    A target that was read from an attribute keeps its text in `source`, with the fields that layouts do not
    depend on, so that `to_attr` loses nothing.
    """

    arch: str
    intrinsics: tuple[Intrinsic, ...]
    subgroup_sizes: tuple[int, ...]
    max_workgroup_sizes: tuple[int, ...] = (1024, 1024, 1024)
    max_threads: int = 1024
    shared_memory_bytes: int = 65536
    source: str | None = field(default=None, repr=False, compare=False)

    @property
    def is_native(self) -> bool:
        """Whether it is reached through ROCm or CUDA. Vulkan has the same GPUs, but other pipelines."""
        return self.source is None or self.source.startswith(NATIVE_TARGETS)

    @property
    def loads_directly(self) -> bool:
        """Whether IREE honours `use_global_load_dma`, which it does on CDNA4."""
        return self.arch.startswith("gfx95")

    def supports(self, intrinsic: Intrinsic) -> bool:
        return any(intrinsic.name == available.name for available in self.intrinsics)

    def to_attr(self, context: ir.Context | None = None) -> ir.Attribute:
        from iree.compiler import ir

        if self.source is not None:
            original = ir.Attribute.parse(self.source, context)
            if Target.from_attr(original) == self:
                return original
        backend = '"cuda", "cuda-nvptx-fb"' if self.arch.startswith("sm_") else '"rocm", "rocm-hsaco-fb"'
        mma = ", ".join(f"<{intrinsic.name}>" for intrinsic in self.intrinsics if not intrinsic.is_virtual)
        return ir.Attribute.parse(
            f"#hal.executable.target<{backend}, {{iree_codegen.target_info = #iree_gpu.target<"
            f'arch = "{self.arch}", features = "", wgp = <compute = fp32|fp16|int32|int16|int8, '
            f"storage = b32|b16|b8, subgroup = shuffle|arithmetic, mma = [{mma}], "
            f"subgroup_size_choices = {list(self.subgroup_sizes)}, "
            f"max_workgroup_sizes = {list(self.max_workgroup_sizes)}, "
            f"max_thread_count_per_workgroup = {self.max_threads}, "
            f"max_workgroup_memory_bytes = {self.shared_memory_bytes}, "
            f"max_workgroup_counts = {[2**31 - 1] * 3}>>}}>",
            context,
        )

    @classmethod
    def from_attr(cls, attr: ir.Attribute) -> Target:
        """Reads a `#hal.executable.target`. Raises ValueError if it describes no GPU."""
        from iree.compiler.dialects import iree_gpu

        text = str(attr)
        # The binding crashes on anything else.
        if not (
            text.startswith("#hal.executable.target<")
            and "iree_codegen.target_info = #iree_gpu.target<" in text
        ):
            raise ValueError("expected a #hal.executable.target whose iree_codegen.target_info is a GPU")
        info = iree_gpu.TargetInfo.get_gpu_target_info(attr)
        return cls(
            arch=info.arch,
            intrinsics=tuple(Intrinsic(str(mma)) for mma in info.mma_intrinsics if str(mma) in FACTS),
            subgroup_sizes=tuple(info.subgroup_size_choices),
            max_workgroup_sizes=tuple(info.max_workgroup_sizes),
            max_threads=info.max_thread_count_per_workgroup,
            shared_memory_bytes=info.max_workgroup_memory_bytes,
            source=text,
        )

    @classmethod
    def of(cls, op: ir.Operation) -> Target | None:
        """The GPU that an op is compiled for, from the nearest op around it that names a target."""
        scope: ir.Operation | None = op.operation
        while scope is not None:
            key = "target" if scope.name == "hal.executable.variant" else "hal.executable.target"
            if key in scope.attributes:
                try:
                    return cls.from_attr(scope.attributes[key])
                except ValueError:
                    return None
            scope = scope.parent
        return None
