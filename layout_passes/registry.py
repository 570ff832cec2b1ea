"""The passes that `layout-opt` knows by name."""

from layout_passes.anchoring.anchor_layouts import AnchorLayouts
from layout_passes.anchoring.print_contraction_info import PrintContractionInfo
from layout_passes.base import Pass
from layout_passes.graph.dissolve_regions import DissolveRegions
from layout_passes.graph.fuse_gathers import FuseGathers
from layout_passes.graph.fuse_masks import FuseMasks
from layout_passes.graph.merge_dispatches import MergeDispatches
from layout_passes.graph.score_indices import PinScoreIndices
from layout_passes.graph.split_cache import SplitCache
from layout_passes.graph.split_sums import SplitSums
from layout_passes.graph.stored_masks import WarnStoredMasks
from layout_passes.guards.synchronisation import VerifyBarriers
from layout_passes.guards.verify_configs import VerifyConfigs
from layout_passes.guards.verify_layouts import VerifyLayouts
from layout_passes.importing.flex_attention import LegalizeFlexAttention
from layout_passes.importing.fuse_attention import FuseAttention
from layout_passes.importing.narrow_arithmetic import WidenNarrowArithmetic
from layout_passes.importing.onnx_attention import ConvertOnnxAttention
from layout_passes.importing.reductions import LegalizeReductions
from layout_passes.importing.shared_weights import ShareWeights
from layout_passes.importing.size_checks import KeepSizeChecks, RestoreSizeChecks
from layout_passes.importing.torch_attention import ConvertTorchAttention
from layout_passes.importing.torch_masks import LegalizeTorchMasks
from layout_passes.importing.unfused_attention import WarnUnfusedAttention
from layout_passes.importing.unsigned_operands import WidenUnsignedOperands
from layout_passes.importing.views import LegalizeViews
from layout_passes.repairs.arguments import KeepArguments
from layout_passes.repairs.broadcasts import KeepBroadcasts
from layout_passes.repairs.integers import KeepProductsWrapped, MendRemainders, WidenHostIntegers
from layout_passes.repairs.slices import MendReversals, MendSlices
from layout_passes.threads.distribute import DistributeTiles
from layout_passes.threads.hardware_exp2 import HardwareExp2
from layout_passes.threads.interleave import Interleave, WavePriorities
from layout_passes.tiling.activations import CheapActivations
from layout_passes.tiling.barriers import PlaceBarriers
from layout_passes.tiling.masked_tiles import MaskEdgesOnly, SkipMaskedTiles
from layout_passes.tiling.overlap import Overlap
from layout_passes.tiling.ping_pong import PingPong
from layout_passes.tiling.plan_kernels import PlanKernels
from layout_passes.tiling.row_kernel import TileRows
from layout_passes.tiling.softmax_steps import CheapRounding, ExpandSoftmax, LazyRescale, LeanSoftmax
from layout_passes.tiling.transfers import AnchorGlobalReads, PromoteToShared, SharedLayouts, WideLoads

__all__ = ["ON_THREADS", "ON_TILES", "PASSES"]

# The order in which a planned kernel goes from anchored tiles to per-thread code.
ON_TILES: tuple[Pass, ...] = (
    AnchorGlobalReads(),
    SkipMaskedTiles(),
    MaskEdgesOnly(),
    LeanSoftmax(),
    LazyRescale(),
    CheapRounding(),
    CheapActivations(),
    PromoteToShared(),
    WideLoads(),
    SharedLayouts(),
    Overlap(),
    PingPong(),
    PlaceBarriers(),
    ExpandSoftmax(),
)
ON_THREADS: tuple[Pass, ...] = (DistributeTiles(), HardwareExp2(), Interleave(), WavePriorities())

PASSES: tuple[type[Pass], ...] = (
    PrintContractionInfo,
    VerifyConfigs,
    AnchorLayouts,
    VerifyLayouts,
    VerifyBarriers,
    WarnUnfusedAttention,
    ConvertOnnxAttention,
    LegalizeTorchMasks,
    ConvertTorchAttention,
    LegalizeFlexAttention,
    WidenUnsignedOperands,
    LegalizeReductions,
    LegalizeViews,
    WidenNarrowArithmetic,
    KeepSizeChecks,
    RestoreSizeChecks,
    FuseAttention,
    ShareWeights,
    DissolveRegions,
    PinScoreIndices,
    KeepBroadcasts,
    FuseGathers,
    FuseMasks,
    WarnStoredMasks,
    SplitCache,
    MergeDispatches,
    SplitSums,
    PlanKernels,
    TileRows,
    KeepArguments,
    MendSlices,
    MendReversals,
    MendRemainders,
    KeepProductsWrapped,
    WidenHostIntegers,
    *(type(each) for each in (*ON_TILES, *ON_THREADS)),
)
