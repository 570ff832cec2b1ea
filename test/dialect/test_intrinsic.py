import json
import math

import pytest
from iree.compiler import ir
from iree.compiler.dialects import iree_gpu
from support.paths import SHARED

from layout_passes.dialect.intrinsic import Intrinsic

AMD_TABLES = SHARED / "amd_layouts"


def iree_intrinsics():
    for member in iree_gpu.MMAIntrinsic:
        yield str(member), iree_gpu.MMAIntrinsicAttr.get(member, None), iree_gpu.MMAAttr
    for member in iree_gpu.VirtualMMAIntrinsic:
        yield str(member), iree_gpu.VirtualMMAIntrinsicAttr.get(member, None), iree_gpu.VirtualMMAAttr


def test_table_equals_irees_for_every_intrinsic():
    compared = []
    with ir.Context():
        for name, enum_attr, attr_class in iree_intrinsics():
            if not iree_gpu.get_single_subgroup_layout(enum_attr, 0).outer:
                with pytest.raises(ValueError, match="no documented lane layout"):
                    Intrinsic.named(name)
                continue
            ours = Intrinsic.named(name)
            theirs = attr_class(ours.to_attr())
            assert (ours.lhs_type, ours.rhs_type, ours.acc_type) == tuple(map(str, theirs.abc_element_types))
            shape = (ours.blocks, ours.m, ours.n) if ours.is_block else (ours.m, ours.n, ours.k)
            assert shape == tuple(theirs.mnk_shape), name
            acc_registers = math.prod(theirs.abc_vector_types[2].shape)
            assert ours.subgroup_size * acc_registers == ours.blocks * ours.m * ours.n, name
            for operand in range(3):
                layout, want = ours.layout(operand), iree_gpu.get_single_subgroup_layout(enum_attr, operand)
                strides = [s if n > 1 else 0 for n, s in zip(want.thread, want.tstrides, strict=True)]
                got = (layout.outer_tile, layout.thread_tile, layout.element_tile, layout.thread_strides)
                assert got == tuple(map(tuple, (want.outer, want.thread, want.element, strides))), name
            compared.append(name)
    assert len(compared) == 114
    assert set(compared) == {intrinsic.name for intrinsic in Intrinsic.all()}


@pytest.mark.parametrize("col_major", [False, True])
def test_attribute_round_trip(col_major):
    with ir.Context():
        for name in (intrinsic.name for intrinsic in Intrinsic.all()):
            intrinsic = Intrinsic.named(name, col_major)
            assert str(intrinsic.to_attr()) == str(intrinsic)
            assert Intrinsic.from_attr(intrinsic.to_attr()) == intrinsic


def test_every_accumulator_element_has_one_owner():
    for intrinsic in Intrinsic.all():
        layout = intrinsic.layout(2)
        held = [element for lane in range(intrinsic.subgroup_size) for element in layout.elements(0, lane)]
        assert len(held) == len(set(held)) == math.prod(layout.shape), intrinsic.name


def test_col_major_transposes_only_the_accumulator():
    plain, transposed = (Intrinsic.named("MFMA_F32_32x32x8_F16", flag) for flag in (False, True))
    assert transposed.layout(2) == plain.layout(2).project([1, 0]) != plain.layout(2)
    assert [transposed.layout(i) for i in (0, 1)] == [plain.layout(i) for i in (0, 1)]


def test_misspelt_name_suggests_the_nearest():
    with pytest.raises(ValueError, match="did you mean MFMA_F32_32x32x8_F16"):
        Intrinsic.named("mfma_f32_32x32x8_fp16")


@pytest.mark.shared
def test_layouts_equal_amds_lane_by_lane():
    # RDNA4 numbers K differently for 16-bit inputs, in A and B alike, which leaves the sum unchanged.
    rdna4_k = [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15]
    compared, relabelled = 0, 0
    for path in sorted(AMD_TABLES.glob("*.json")):
        for name, tables in json.loads(path.read_text()).items():
            intrinsic = Intrinsic.named(name)
            for operand, key in enumerate("ABC"):
                layout = intrinsic.layout(operand)
                ours = [list(map(list, layout.elements(0, lane))) for lane in range(intrinsic.subgroup_size)]
                if name.startswith("WMMAR4") and intrinsic.lhs_type in ("f16", "bf16") and key != "C":
                    relabelled += 1
                    for element in (element for lane in ours for element in lane):
                        element[1 - operand] = rdna4_k[element[1 - operand]]
                for lane, (got, want) in enumerate(zip(ours, tables[key], strict=True)):
                    assert got == want, f"{name} {key}, lane {lane}"
                compared += 1
    assert (compared, relabelled) == (43 * 3, 4 * 2)
