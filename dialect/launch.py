"""A kernel's `translation_info`: its pipeline and how many threads run it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["PLANNED", "VECTOR_DISTRIBUTE", "Launch"]

VECTOR_DISTRIBUTE = "#iree_gpu.pipeline<VectorDistribute>"
_TILE_AND_FUSE = "#iree_gpu.pipeline<TileAndFuse>"

# The unit attribute on a function that our planner generated and our own pass distributes to threads.
PLANNED = "layout_passes.planned"


@dataclass(frozen=True)
class Launch:
    """The value of `#iree_codegen.translation_info`. Attributes inside it are kept as text."""

    workgroup_size: tuple[int, ...] | None = None
    subgroup_size: int | None = None
    pipeline: str = VECTOR_DISTRIBUTE
    configuration: str | None = None
    codegen_spec: str | None = None

    @property
    def is_vector_distribute(self) -> bool:
        return self.pipeline == VECTOR_DISTRIBUTE

    @property
    def is_tile_and_fuse(self) -> bool:
        return self.pipeline == _TILE_AND_FUSE

    @property
    def pipeline_name(self) -> str:
        """Such as `VectorDistribute`, for one of IREE's GPU pipelines."""
        return self.pipeline.removeprefix("#iree_gpu.pipeline<").removesuffix(">")

    def option(self, name: str) -> bool:
        """A flag of its `gpu_pipeline_options`. It needs a current context."""
        from iree.compiler import ir
        from iree.compiler.dialects import iree_gpu

        configuration = ir.DictAttr(ir.Attribute.parse(self.configuration or "{}"))
        options = configuration["gpu_pipeline_options"] if "gpu_pipeline_options" in configuration else None
        if options is None or not iree_gpu.PipelineOptionsAttr.isinstance(options):
            return False
        return bool(getattr(iree_gpu.PipelineOptionsAttr(options), name))

    def with_llvm_attribute(self, name: str, value: str) -> Launch:
        """With one more attribute for IREE to hand on to the LLVM function. It needs a current context."""
        from iree.compiler import ir

        def entries(attr: ir.Attribute | None) -> dict[str, ir.Attribute]:
            return {entry.name: entry.attr for entry in attr} if isinstance(attr, ir.DictAttr) else {}

        configuration = entries(ir.Attribute.parse(self.configuration or "{}"))
        attributes = entries(configuration.get("llvm_func_attrs")) | {name: ir.StringAttr.get(value)}
        configuration["llvm_func_attrs"] = ir.DictAttr.get(attributes)
        return replace(self, configuration=str(ir.DictAttr.get(configuration)))

    def with_one_subgroup(self) -> Launch:
        return replace(self, workgroup_size=(self.subgroup_size or 1, 1, 1))

    @property
    def thread_count(self) -> int | None:
        return math.prod(self.workgroup_size) if self.workgroup_size else None

    @property
    def subgroup_count(self) -> int | None:
        if not self.thread_count or not self.subgroup_size:
            return None
        return -(-self.thread_count // self.subgroup_size)

    def __str__(self) -> str:
        text = f"#iree_codegen.translation_info<pipeline = {self.pipeline}"
        if self.codegen_spec:
            text += f" codegen_spec = {self.codegen_spec}"
        if self.workgroup_size:
            text += f" workgroup_size = {list(self.workgroup_size)}"
        if self.subgroup_size:
            text += f" subgroup_size = {self.subgroup_size}"
        if self.configuration:
            text += f", {self.configuration}"
        return text + ">"

    def to_attr(self, context: ir.Context | None = None) -> ir.Attribute:
        from iree.compiler import ir

        return ir.Attribute.parse(str(self), context)

    @classmethod
    def from_attr(cls, attr: ir.Attribute) -> Launch:
        """Raises ValueError for an attribute of another kind."""
        from iree.compiler.dialects import iree_codegen

        if not iree_codegen.TranslationInfoAttr.isinstance(attr):
            raise ValueError(f"expected #iree_codegen.translation_info<...>, but got {attr}")
        info = iree_codegen.TranslationInfoAttr(attr)
        return cls(
            workgroup_size=tuple(info.workgroup_size) or None,
            subgroup_size=info.subgroup_size or None,
            pipeline=str(info.pass_pipeline),
            configuration=None if info.configuration is None else str(info.configuration),
            codegen_spec=None if info.codegen_spec is None else str(info.codegen_spec),
        )

    @classmethod
    def of(cls, function: ir.Operation) -> Launch | None:
        """The launch of a function, or None if it has no `translation_info`."""
        if "translation_info" not in function.attributes:
            return None
        return cls.from_attr(function.attributes["translation_info"])
