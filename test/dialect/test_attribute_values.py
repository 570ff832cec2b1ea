import subprocess
import sys

import pytest
from iree.compiler import ir

from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.launch import Launch
from layout_passes.dialect.lowering_config import DERIVED_THREAD_CONFIG, Basis, LoweringConfig
from layout_passes.dialect.to_layout import Anchor, to_layout

MFMA = Intrinsic.named("MFMA_F32_32x32x8_F16")

pytestmark = pytest.mark.usefixtures("context")


def test_lowering_config_round_trip():
    config = LoweringConfig(
        workgroup=(64, 64, 0),
        mma_kind=MFMA,
        subgroup_basis=Basis((2, 4, 1), (1, 0, 2)),
        promote_operands=(1,),
        promotion_types=(DERIVED_THREAD_CONFIG,),
        k_run=8,
        other=(("convert_acc_gemm", "unit"), ('odd "key"', "[1, 2]")),
    )
    assert LoweringConfig.from_attr(config.to_attr()) == config
    assert (config.subgroup_basis.tile, config.subgroup_basis.strides) == ((4, 2, 1), (1, 4, 1))


@pytest.mark.parametrize(
    "launch",
    [
        Launch(),
        Launch((128, 2, 1), 64, configuration='{llvm_func_attrs = {"amdgpu-waves-per-eu" = "2"}}'),
        Launch((64, 1, 1), pipeline="#iree_gpu.pipeline<TileAndFuse>"),
    ],
)
def test_launch_round_trip(launch):
    assert Launch.from_attr(launch.to_attr()) == launch


def test_anchor_round_trip():
    module = ir.Module.parse("%0 = tensor.empty() : tensor<32x8xf16>")
    anchor = Anchor(MFMA.layout(0), DERIVED_THREAD_CONFIG)
    with ir.InsertionPoint(module.body):
        value = to_layout(module.body.operations[0].result, anchor.layout, anchor.shared_memory_conversion)
    assert module.operation.verify()
    assert Anchor.from_op(value.owner) == anchor


def test_values_and_derivation_load_without_the_compiler():
    script = (
        "import sys, layout_passes.derive_layouts, layout_passes.base, layout_passes.guards.config_fit, "
        "layout_passes.dialect.to_layout; print('iree.compiler' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
