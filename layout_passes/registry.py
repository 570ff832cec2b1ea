"""The passes that `layout-opt` knows by name."""

from layout_passes.anchor_layouts import AnchorLayouts
from layout_passes.base import Pass
from layout_passes.graph.dissolve_regions import DissolveRegions
from layout_passes.graph.flex_attention import LegalizeFlexAttention
from layout_passes.graph.fuse_masks import FuseMasks
from layout_passes.graph.narrow_arithmetic import WidenNarrowArithmetic
from layout_passes.graph.onnx_attention import ConvertOnnxAttention
from layout_passes.graph.reductions import LegalizeReductions
from layout_passes.graph.score_indices import PinScoreIndices
from layout_passes.graph.size_checks import KeepSizeChecks, RestoreSizeChecks
from layout_passes.graph.split_cache import SplitCache
from layout_passes.graph.stored_masks import WarnStoredMasks
from layout_passes.graph.torch_attention import ConvertTorchAttention
from layout_passes.graph.torch_masks import LegalizeTorchMasks
from layout_passes.graph.unfused_attention import WarnUnfusedAttention
from layout_passes.graph.unsigned_operands import WidenUnsignedOperands
from layout_passes.planned_flow import ON_THREADS, ON_TILES
from layout_passes.print_contraction_info import PrintContractionInfo
from layout_passes.repairs.broadcasts import KeepBroadcasts
from layout_passes.repairs.integers import KeepProductsWrapped, MendRemainders, WidenHostIntegers
from layout_passes.repairs.slices import MendReversals, MendSlices
from layout_passes.tiling.plan_kernels import PlanKernels
from layout_passes.verify_configs import VerifyConfigs
from layout_passes.verify_layouts import VerifyLayouts

__all__ = ["PASSES"]

PASSES: tuple[type[Pass], ...] = (
    PrintContractionInfo,
    VerifyConfigs,
    AnchorLayouts,
    VerifyLayouts,
    WarnUnfusedAttention,
    ConvertOnnxAttention,
    LegalizeTorchMasks,
    ConvertTorchAttention,
    LegalizeFlexAttention,
    WidenUnsignedOperands,
    LegalizeReductions,
    WidenNarrowArithmetic,
    KeepSizeChecks,
    RestoreSizeChecks,
    DissolveRegions,
    PinScoreIndices,
    KeepBroadcasts,
    FuseMasks,
    WarnStoredMasks,
    SplitCache,
    PlanKernels,
    MendSlices,
    MendReversals,
    MendRemainders,
    KeepProductsWrapped,
    WidenHostIntegers,
    *(type(each) for each in (*ON_TILES, *ON_THREADS)),
)
