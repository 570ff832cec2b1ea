"""The passes that `layout-opt` knows by name."""

from layout_passes.anchor_layouts import AnchorLayouts
from layout_passes.base import Pass
from layout_passes.graph.fuse_masks import FuseMasks
from layout_passes.graph.split_cache import SplitCache
from layout_passes.planned_flow import ON_THREADS, ON_TILES
from layout_passes.print_contraction_info import PrintContractionInfo
from layout_passes.tiling.plan_kernels import PlanKernels
from layout_passes.verify_configs import VerifyConfigs
from layout_passes.verify_layouts import VerifyLayouts

__all__ = ["PASSES"]

PASSES: tuple[type[Pass], ...] = (
    PrintContractionInfo,
    VerifyConfigs,
    AnchorLayouts,
    VerifyLayouts,
    FuseMasks,
    SplitCache,
    PlanKernels,
    *(type(each) for each in (*ON_TILES, *ON_THREADS)),
)
