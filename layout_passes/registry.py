"""The passes that `layout-opt` knows by name."""

from layout_passes.anchor_layouts import AnchorLayouts
from layout_passes.base import Pass
from layout_passes.print_contraction_info import PrintContractionInfo
from layout_passes.verify_configs import VerifyConfigs
from layout_passes.verify_layouts import VerifyLayouts

__all__ = ["PASSES"]

PASSES: tuple[type[Pass], ...] = (
    PrintContractionInfo,
    VerifyConfigs,
    AnchorLayouts,
    VerifyLayouts,
)
