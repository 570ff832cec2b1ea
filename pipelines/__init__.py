"""What users call. A name is imported when first used, so this package loads without IREE's compiler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layout_passes.pipelines.forks import NO_FORK

if TYPE_CHECKING:
    from layout_passes.anchoring.anchor_layouts import AnchorLayouts as AnchorLayouts
    from layout_passes.diagnostics import CompileWarning as CompileWarning
    from layout_passes.diagnostics import Diagnostic as Diagnostic
    from layout_passes.diagnostics import LayoutError as LayoutError
    from layout_passes.graph.dissolve_regions import DissolveRegions as DissolveRegions
    from layout_passes.graph.fuse_gathers import FuseGathers as FuseGathers
    from layout_passes.graph.fuse_masks import FuseMasks as FuseMasks
    from layout_passes.graph.score_indices import PinScoreIndices as PinScoreIndices
    from layout_passes.graph.split_cache import SplitCache as SplitCache
    from layout_passes.graph.stored_masks import WarnStoredMasks as WarnStoredMasks
    from layout_passes.guards.synchronisation import VerifyBarriers as VerifyBarriers
    from layout_passes.guards.verify_configs import VerifyConfigs as VerifyConfigs
    from layout_passes.guards.verify_layouts import VerifyLayouts as VerifyLayouts
    from layout_passes.host.errors import KernelFault as KernelFault
    from layout_passes.host.errors import RunError as RunError
    from layout_passes.pipelines.attention.backend.entry_points import fill_cache as fill_cache
    from layout_passes.pipelines.attention.backend.entry_points import (
        register_torch_operators as register_torch_operators,
    )
    from layout_passes.pipelines.attention.backend.entry_points import (
        register_transformers as register_transformers,
    )
    from layout_passes.pipelines.attention.backend.entry_points import use_in_torch as use_in_torch
    from layout_passes.pipelines.attention.calls import attention_support as attention_support
    from layout_passes.pipelines.attention.calls import plan_attention as plan_attention
    from layout_passes.pipelines.attention.calls import (
        scaled_dot_product_attention as scaled_dot_product_attention,
    )
    from layout_passes.pipelines.attention.inputs import ArraySpec as ArraySpec
    from layout_passes.pipelines.attention.merge import merge_attention as merge_attention
    from layout_passes.pipelines.attention.plan import AttentionPlan as AttentionPlan
    from layout_passes.pipelines.attention.plan import VarlenPlan as VarlenPlan
    from layout_passes.pipelines.attention.requests import AttentionSupport as AttentionSupport
    from layout_passes.pipelines.attention.varlen import AuxRequest as AuxRequest
    from layout_passes.pipelines.attention.varlen import plan_varlen as plan_varlen
    from layout_passes.pipelines.attention.varlen import varlen_attn as varlen_attn
    from layout_passes.pipelines.attention.varlen import varlen_support as varlen_support
    from layout_passes.pipelines.compile import compile_file as compile_file
    from layout_passes.pipelines.compile import compile_module as compile_module
    from layout_passes.pipelines.compile import compile_string as compile_string
    from layout_passes.pipelines.compile import compile_torch as compile_torch
    from layout_passes.pipelines.errors import AttentionError as AttentionError
    from layout_passes.pipelines.errors import CacheWarning as CacheWarning
    from layout_passes.pipelines.errors import FallbackWarning as FallbackWarning
    from layout_passes.pipelines.errors import OptionError as OptionError
    from layout_passes.pipelines.explaining.explanation import Explanation as Explanation
    from layout_passes.pipelines.options import CompileOptions as CompileOptions
    from layout_passes.pipelines.running.comparison import Comparison as Comparison
    from layout_passes.pipelines.running.runnable import Runnable as Runnable
    from layout_passes.simulator.counting.counts import KernelCounts as KernelCounts
    from layout_passes.threads.distribute import DistributeTiles as DistributeTiles
    from layout_passes.threads.hardware_exp2 import HardwareExp2 as HardwareExp2
    from layout_passes.threads.interleave import Interleave as Interleave
    from layout_passes.threads.interleave import WavePriorities as WavePriorities
    from layout_passes.tiling.activations import CheapActivations as CheapActivations
    from layout_passes.tiling.barriers import PlaceBarriers as PlaceBarriers
    from layout_passes.tiling.masked_tiles import MaskEdgesOnly as MaskEdgesOnly
    from layout_passes.tiling.masked_tiles import SkipMaskedTiles as SkipMaskedTiles
    from layout_passes.tiling.overlap import Overlap as Overlap
    from layout_passes.tiling.ping_pong import PingPong as PingPong
    from layout_passes.tiling.plan_kernels import PlanKernels as PlanKernels
    from layout_passes.tiling.softmax_steps import CheapRounding as CheapRounding
    from layout_passes.tiling.softmax_steps import ExpandSoftmax as ExpandSoftmax
    from layout_passes.tiling.softmax_steps import LazyRescale as LazyRescale
    from layout_passes.tiling.softmax_steps import LeanSoftmax as LeanSoftmax
    from layout_passes.tiling.transfers import AnchorGlobalReads as AnchorGlobalReads
    from layout_passes.tiling.transfers import PromoteToShared as PromoteToShared
    from layout_passes.tiling.transfers import SharedLayouts as SharedLayouts
    from layout_passes.tiling.transfers import WideLoads as WideLoads

# Each exported name, and its module under layout_passes. docs/api.md describes them all.
_HOMES = {
    "AnchorGlobalReads": "tiling.transfers",
    "AnchorLayouts": "anchoring.anchor_layouts",
    "ArraySpec": "pipelines.attention.inputs",
    "AttentionError": "pipelines.errors",
    "AttentionPlan": "pipelines.attention.plan",
    "AttentionSupport": "pipelines.attention.requests",
    "AuxRequest": "pipelines.attention.varlen",
    "CacheWarning": "pipelines.errors",
    "CheapActivations": "tiling.activations",
    "CheapRounding": "tiling.softmax_steps",
    "Comparison": "pipelines.running.comparison",
    "CompileOptions": "pipelines.options",
    "CompileWarning": "diagnostics",
    "Diagnostic": "diagnostics",
    "DissolveRegions": "graph.dissolve_regions",
    "DistributeTiles": "threads.distribute",
    "ExpandSoftmax": "tiling.softmax_steps",
    "Explanation": "pipelines.explaining.explanation",
    "FallbackWarning": "pipelines.errors",
    "FuseGathers": "graph.fuse_gathers",
    "FuseMasks": "graph.fuse_masks",
    "HardwareExp2": "threads.hardware_exp2",
    "Interleave": "threads.interleave",
    "KernelCounts": "simulator.counting.counts",
    "KernelFault": "host.errors",
    "LayoutError": "diagnostics",
    "LazyRescale": "tiling.softmax_steps",
    "LeanSoftmax": "tiling.softmax_steps",
    "MaskEdgesOnly": "tiling.masked_tiles",
    "OptionError": "pipelines.errors",
    "Overlap": "tiling.overlap",
    "PinScoreIndices": "graph.score_indices",
    "PingPong": "tiling.ping_pong",
    "PlaceBarriers": "tiling.barriers",
    "PlanKernels": "tiling.plan_kernels",
    "PromoteToShared": "tiling.transfers",
    "RunError": "host.errors",
    "Runnable": "pipelines.running.runnable",
    "SharedLayouts": "tiling.transfers",
    "SkipMaskedTiles": "tiling.masked_tiles",
    "SplitCache": "graph.split_cache",
    "VarlenPlan": "pipelines.attention.plan",
    "VerifyBarriers": "guards.synchronisation",
    "VerifyConfigs": "guards.verify_configs",
    "VerifyLayouts": "guards.verify_layouts",
    "WarnStoredMasks": "graph.stored_masks",
    "WavePriorities": "threads.interleave",
    "WideLoads": "tiling.transfers",
    "attention_support": "pipelines.attention.calls",
    "compile_file": "pipelines.compile",
    "compile_module": "pipelines.compile",
    "compile_string": "pipelines.compile",
    "compile_torch": "pipelines.compile",
    "fill_cache": "pipelines.attention.backend.entry_points",
    "merge_attention": "pipelines.attention.merge",
    "plan_attention": "pipelines.attention.calls",
    "plan_varlen": "pipelines.attention.varlen",
    "register_torch_operators": "pipelines.attention.backend.entry_points",
    "register_transformers": "pipelines.attention.backend.entry_points",
    "scaled_dot_product_attention": "pipelines.attention.calls",
    "use_in_torch": "pipelines.attention.backend.entry_points",
    "varlen_attn": "pipelines.attention.varlen",
    "varlen_support": "pipelines.attention.varlen",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with NO_FORK:
        return getattr(import_module(f"layout_passes.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
