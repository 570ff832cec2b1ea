"""The order of the passes that take a planned kernel from anchored tiles to per-thread code."""

from layout_passes.base import Pass
from layout_passes.threads.distribute import DistributeTiles
from layout_passes.threads.hardware_exp2 import HardwareExp2
from layout_passes.tiling.barriers import PlaceBarriers
from layout_passes.tiling.lazy_rescale import LazyRescale
from layout_passes.tiling.lean_softmax import LeanSoftmax
from layout_passes.tiling.masked_tiles import MaskEdgesOnly, SkipMaskedTiles
from layout_passes.tiling.overlap import Overlap
from layout_passes.tiling.shared_layouts import SharedLayouts
from layout_passes.tiling.shared_tiles import AnchorGlobalReads, PromoteToShared
from layout_passes.tiling.wide_loads import WideLoads

__all__ = ["ON_THREADS", "ON_TILES"]

ON_TILES: tuple[Pass, ...] = (
    AnchorGlobalReads(),
    SkipMaskedTiles(),
    MaskEdgesOnly(),
    LeanSoftmax(),
    LazyRescale(),
    PromoteToShared(),
    WideLoads(),
    SharedLayouts(),
    Overlap(),
    PlaceBarriers(),
)
ON_THREADS: tuple[Pass, ...] = (DistributeTiles(), HardwareExp2())
